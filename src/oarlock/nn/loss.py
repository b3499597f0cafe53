"""An output layer fused with its cross-entropy, which never holds all the logits at once."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oarlock import compat, host_copies
from oarlock.cpu import tiled_loss
from oarlock.distributed.collectives import all_reduce
from oarlock.logits import chunked, kernels
from oarlock.logits.kernels import Classes, Kernel
from oarlock.nn.fused import Fused
from oarlock.split.local import to_local
from oarlock.split.state import state
from oarlock.split.tensor import SplitTensor


class LinearCrossEntropy(nn.Linear, Fused):
    """An output layer without a bias. It gives logits, or with labels their summed cross-entropy.

    Args:
        width: The size of an input row.
        classes: The number of classes, such as the size of the vocabulary.
        ignore_index: The label of the rows that are not scored.
        chunk: The most rows whose logits exist at one time. It changes only memory and speed.
    """

    def __init__(
        self, width: int, classes: int, ignore_index: int = -100, chunk: int | None = None
    ) -> None:
        super().__init__(width, classes, bias=False)
        self.ignore_index = ignore_index
        self.chunk = chunk
        self._compiled: Kernel | None = None

    def forward(self, input: Tensor, labels: Tensor | None = None) -> Tensor:
        """Returns the logits of all classes, or with `labels` the sum of the rows' losses."""
        if labels is None:
            return F.linear(input, self.weight)
        if labels.shape != input.shape[:-1]:
            raise ValueError(f"Labels of shape {labels.shape} do not fit inputs of {input.shape}.")
        weight: Tensor = self.weight
        classes = Classes(self.out_features)
        if isinstance(weight, SplitTensor) and state.tensor.size > 1:
            weight = to_local(weight, 0)
            first = state.tensor.shard_range(self.out_features).start
            classes = classes._replace(group=state.tensor, first=first)
        splits_tokens = state.context.size > 1 and labels.ndim > 0
        if splits_tokens or state.tensor.size > 1:
            tokens_dim = int(labels.ndim > 1) if splits_tokens else None
            input = to_local(input, None, tokens_dim)
            labels = to_local(labels, None, tokens_dim)
        hidden, labels = self._drop_ignored_rows(input, labels)
        is_scored = labels != self.ignore_index
        matrix = weight.detach().to(chunked.logits_dtype(weight))
        weights = is_scored.to(torch.promote_types(matrix.dtype, torch.float32))
        kernel = self._choose_kernel(hidden)
        layer = chunked.OutputLayer(weight, None, matrix, classes, kernel, self.chunk)
        total = chunked.summed_losses(hidden, (labels * is_scored).long(), weights, layer)
        return all_reduce(total, state.context) if splits_tokens else total

    def compile_kernels(self, compile: Callable[[Any], Callable[..., Any]]) -> None:
        """Compiles the kernel that turns a chunk's logits into its losses and its gradient."""
        compiled = compile(kernels.cross_entropy)

        def for_any_rows(logits: Tensor, labels: Tensor, weights: Tensor, classes: Classes) -> Any:
            for tensor in (logits, labels, weights):
                compat.mark_dynamic(compat.base_of(tensor), 0)
                compat.mark_dynamic(tensor, 0)
            return compiled(logits, labels, weights, classes)

        self._compiled = for_any_rows

    def _drop_ignored_rows(self, input: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the rows and their labels. It leaves out ignored ones if the host knows them."""
        hidden = input.reshape(-1, input.shape[-1])
        if torch.compiler.is_compiling() or not host_copies.is_on_host(labels):
            return hidden, labels.flatten()
        scored = (host_copies.on_host(labels).flatten() != self.ignore_index).nonzero().squeeze(1)
        if len(scored) == len(hidden):
            return hidden, labels.flatten()
        scored = scored.to(hidden.device, non_blocking=True)
        return hidden.index_select(0, scored), labels.flatten()[scored]

    def _choose_kernel(self, hidden: Tensor) -> Kernel:
        if torch.compiler.is_compiling():  # The layer is part of a larger compiled graph.
            return kernels.cross_entropy
        # On a CPU the in-place kernel, which works in tiles, is faster than the compiled kernel.
        # Evaluation also avoids the compiled kernel, because a short last batch would recompile it.
        if self._compiled and torch.is_grad_enabled() and not tiled_loss.applies_to(hidden):
            return self._compiled
        return kernels.cross_entropy_in_place

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_compiled": None}  # Compiled code cannot be pickled.
