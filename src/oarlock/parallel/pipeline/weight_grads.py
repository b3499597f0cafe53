"""Defers the weight gradients of linear layers, for zero-bubble pipeline schedules.

The previous stage needs only the gradient of a stage's input. So the backward pass computes that
alone, and stores each linear layer's input and output gradient. The weight gradients are computed
from those later, at times when the schedule would otherwise leave the rank idle.
"""

import contextlib
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock.parallel.overlap import leaf_of
from oarlock.patching import patch


class PendingWeightGrad(NamedTuple):
    """A weight gradient still to be computed, which is `output_gradients.T @ inputs`."""

    weight: Tensor
    inputs: Tensor
    output_gradients: Tensor


PendingWeightGrads = list[PendingWeightGrad]


class WeightGradStore:
    """Collects the weight gradients that backward passes have deferred."""

    def __init__(self) -> None:
        self.pending: PendingWeightGrads = []

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """Replaces `F.linear` for a `with` block, with one that defers its weight's gradient."""
        plain_linear = F.linear

        def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            if not _can_defer(input, weight):
                return plain_linear(input, weight, bias)
            matrix = weight.detach()
            device_type = input.device.type
            if torch.is_autocast_enabled(device_type) and weight.dtype != torch.float64:
                dtype = torch.get_autocast_dtype(device_type)
                input = input.to(dtype)
                matrix = matrix.to(dtype)
                if bias is not None:
                    bias = bias.to(dtype)
            # Within a tuple, the weight does not become an input of the autograd node.
            return _DeferredLinear.apply(input, matrix, bias, (self, weight))

        with patch(F, linear=linear):
            yield

    def take(self) -> PendingWeightGrads:
        """Removes and returns the gradients that have been deferred since the last call."""
        taken = self.pending
        self.pending = []
        return taken


def compute_weight_grads(pending: PendingWeightGrads, leaves: Set[Tensor] | None = None) -> None:
    """Computes deferred gradients, adds them to their parameters, and removes them from `pending`.

    Given `leaves`, it computes only the gradients that may be accumulated in one of those tensors.
    """
    for index in reversed(range(len(pending))):
        if leaves is None or _may_reach(pending[index].weight, leaves):
            weight, inputs, output_gradients = pending.pop(index)
            weight.backward((output_gradients.T @ inputs).to(weight.dtype))


class _DeferredLinear(torch.autograd.Function):
    """A linear layer whose backward pass leaves the weight's gradient in a `WeightGradStore`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        matrix: Tensor,
        bias: Tensor | None,
        store_and_weight: tuple[WeightGradStore, Tensor],
    ) -> Tensor:
        ctx.save_for_backward(x, matrix)
        ctx.store_and_weight = store_and_weight
        # The output is not a view, so the model may change it in place.
        output = x.new_empty(*x.shape[:-1], len(matrix))
        input_rows = x.reshape(-1, x.shape[-1])
        output_rows = output.view(-1, len(matrix))
        if bias is None:
            torch.mm(input_rows, matrix.T, out=output_rows)
        else:
            torch.addmm(bias, input_rows, matrix.T, out=output_rows)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, matrix = ctx.saved_tensors
        store, weight = ctx.store_and_weight
        gradient_rows = gradient.reshape(-1, len(matrix))
        input_rows = x.detach().reshape(-1, x.shape[-1])
        store.pending.append(PendingWeightGrad(weight, input_rows, gradient_rows))
        input_gradient = gradient @ matrix
        bias_gradient = gradient_rows.sum(0) if ctx.needs_input_grad[2] else None
        return input_gradient, None, bias_gradient, None


def _can_defer(input: Tensor, weight: Tensor) -> bool:
    """Returns whether a call of `F.linear` has a weight gradient that can wait.

    The weight must be a parameter, or the local shard of a DTensor parameter. The gradient of a
    weight that the model computed cannot wait, because the backward pass has to go on through it.
    """
    if not (torch.is_grad_enabled() and input.requires_grad and weight.requires_grad):
        return False
    if weight.ndim != 2 or not weight.is_floating_point():
        return False
    return weight.is_leaf or type(weight.grad_fn).__name__ == "_ToTorchTensorBackward"


def _may_reach(weight: Tensor, leaves: Set[Tensor]) -> bool:
    """Returns whether a weight's gradient goes to one of `leaves`, or True if that is unknown."""
    if weight.grad_fn is None:
        return weight in leaves
    parent, _ = weight.grad_fn.next_functions[0]
    leaf = None if parent is None else leaf_of(parent)
    return leaf is None or leaf in leaves
