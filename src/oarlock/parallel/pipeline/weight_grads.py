"""Puts off the weight gradients of linear layers, for zero-bubble schedules to fill gaps with."""

import contextlib
from collections.abc import Iterator, Set
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock.parallel.overlap import leaf_of

PendingWeightGrads = list[tuple[Tensor, Tensor, Tensor]]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, bias: Tensor | None, note: Any) -> Tensor:
        ctx.save_for_backward(x, matrix)
        ctx.note = note
        output = x.new_empty(
            *x.shape[:-1], len(matrix)
        )  # Not a view, so it may be changed in place.
        rows = x.reshape(-1, x.shape[-1])
        into = output.view(-1, len(matrix))
        if bias is None:
            torch.mm(rows, matrix.T, out=into)
        else:
            torch.addmm(bias, rows, matrix.T, out=into)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, matrix) = ctx.saved_tensors
        (deferral, weight) = ctx.note
        rows = gradient.reshape(-1, len(matrix))
        deferral.pending.append((weight, x.detach().reshape(-1, x.shape[-1]), rows))
        return gradient @ matrix, None, rows.sum(0) if ctx.needs_input_grad[2] else None, None


def _is_parameter(weight: Tensor) -> bool:
    """Or a rank's part of one. A weight that the model computed cannot wait."""
    return weight.is_leaf or type(weight.grad_fn).__name__ == "_ToTorchTensorBackward"


class WeightGradStore:
    def __init__(self) -> None:
        self.pending: PendingWeightGrads = []

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        plain = F.linear

        def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            both = torch.is_grad_enabled() and input.requires_grad and weight.requires_grad
            if not (
                both and weight.ndim == 2 and weight.is_floating_point() and _is_parameter(weight)
            ):
                return plain(input, weight, bias)
            kind = input.device.type
            matrix = weight.detach()
            if torch.is_autocast_enabled(kind) and weight.dtype != torch.float64:
                dtype = torch.get_autocast_dtype(kind)
                input = input.to(dtype)
                matrix = matrix.to(dtype)
                bias = None if bias is None else bias.to(dtype)
            return _Linear.apply(input, matrix, bias, (self, weight))

        vars(F)["linear"] = linear
        try:
            yield
        finally:
            vars(F)["linear"] = plain

    def take(self) -> PendingWeightGrads:
        taken = self.pending
        self.pending = []
        return taken


def compute_weight_grads(pending: PendingWeightGrads, leaves: Set[Tensor] | None = None) -> None:
    """Computes the gradients that were put off: all, or only those that may reach `leaves`."""
    for number in reversed(range(len(pending))):
        if leaves is None or _may_reach(pending[number][0], leaves):
            weight, inputs, gradients = pending.pop(number)
            weight.backward((gradients.T @ inputs).to(weight.dtype))


def _may_reach(weight: Tensor, leaves: Set[Tensor]) -> bool:
    leaf = weight if weight.grad_fn is None else leaf_of(weight.grad_fn.next_functions[0][0])
    return leaf is None or leaf in leaves
