"""Makes the dropout between the layers of `nn.LSTM`, `nn.GRU` and `nn.RNN` a call of `F.dropout`.

PyTorch runs all the layers in one kernel, which draws the masks itself. The stand-ins here call
that kernel once for each layer, and call `F.dropout` in between, where it can be keyed. Its input
is always `[batch, length, features]`, with the sequences in the order of the caller's batch.
"""

import functools
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from oarlock.compat import interception
from oarlock.patching import Patch

_Kernel = Callable[..., tuple[Tensor, ...]]
# An LSTM's state is a pair of tensors, and that of the other layers is one tensor.
_State = Tensor | Sequence[Tensor]

_KERNEL_NAMES = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def recurrent_patches() -> list[Patch]:
    """Returns the patches under which recurrent layers call `F.dropout` for their dropout."""
    # cuDNN copies one layer's weights out of the buffer that holds those of all the layers. It
    # advises `flatten_parameters`, which would not help.
    warnings.filterwarnings(
        "ignore", "RNN module weights are not part of single", module=re.escape(__name__)
    )
    return [
        Patch(interception.recurrent_kernels, name, _make_layerwise(getattr(torch, name)))
        for name in _KERNEL_NAMES
    ]


def _make_layerwise(kernel: _Kernel) -> _Kernel:
    """Returns a stand-in for the kernel, which has one signature for packed input and one not."""

    @interception.run_uncompiled
    def layerwise(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        if kwargs:  # PyTorch's layers pass none.
            return kernel(*args, **kwargs)
        is_packed = isinstance(args[3], list | tuple)
        layers, p, training = args[5:8] if is_packed else args[4:7]
        if not training or p == 0 or layers == 1:
            return kernel(*args)
        return (_run_packed if is_packed else _run_padded)(kernel, *args)

    return layerwise


def _run_padded(
    kernel: _Kernel,
    x: Tensor,
    state: _State,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    p: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    def run_layer(x: Tensor, state: _State, weights: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return kernel(x, state, weights, has_biases, 1, 0.0, training, bidirectional, batch_first)

    def drop(x: Tensor) -> Tensor:
        if batch_first:
            return F.dropout(x, p, True)
        return F.dropout(x.transpose(0, 1), p, True).transpose(0, 1)

    return _run_layers(run_layer, drop, x, state, weights, layers)


def _run_packed(
    kernel: _Kernel,
    data: Tensor,
    batch_sizes: Tensor,
    state: _State,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    p: float,
    training: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    def run_layer(x: Tensor, state: _State, weights: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return kernel(x, batch_sizes, state, weights, has_biases, 1, 0.0, training, bidirectional)

    packed = interception.packed_input_of_caller(batch_sizes) or PackedSequence(data, batch_sizes)
    drop = functools.partial(_drop_packed, packed=packed, p=p)
    return _run_layers(run_layer, drop, data, state, weights, layers)


def _drop_packed(data: Tensor, packed: PackedSequence, p: float) -> Tensor:
    """Applies dropout to data that is packed in the same way as `packed`."""
    # Given the indices, `pad_packed_sequence` would wait for the device to copy them to the host.
    padded, lengths = pad_packed_sequence(PackedSequence(data, packed.batch_sizes), True)
    if packed.sorted_indices is None or packed.unsorted_indices is None:
        dropped = F.dropout(padded, p, True)
    else:
        unsorted = padded.index_select(0, packed.unsorted_indices)
        dropped = F.dropout(unsorted, p, True).index_select(0, packed.sorted_indices)
    return pack_padded_sequence(dropped, lengths, batch_first=True).data


def _run_layers(
    run_layer: _Kernel,
    drop: Callable[[Tensor], Tensor],
    x: Tensor,
    state: _State,
    weights: Sequence[Tensor],
    layers: int,
) -> tuple[Tensor, ...]:
    """Returns the last layer's output, followed by each part of the final state of all layers."""
    states: Sequence[_State]
    if isinstance(state, Tensor):
        states = state.chunk(layers)
    else:
        states = list(zip(*(part.chunk(layers) for part in state), strict=True))
    weights_per_layer = len(weights) // layers
    final_states = []
    for layer in range(layers):
        if layer > 0:
            x = drop(x)
        first = layer * weights_per_layer
        x, *final_state = run_layer(x, states[layer], weights[first : first + weights_per_layer])
        final_states.append(final_state)
    return x, *(torch.cat(parts) for parts in zip(*final_states, strict=True))
