"""A linear layer and cross-entropy in one, which never holds all the logits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oarlock.nn.fused import Fused

# Logits in a chunk: about what a CPU's cache holds, and enough to keep a GPU busy.
_CHUNK_LOGITS_ON_CPU, _CHUNK_LOGITS = 2**22, 2**27


def _losses(logits: Tensor, labels: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    """A chunk's summed loss, and its gradient with respect to the logits."""
    exact = logits.to(torch.promote_types(logits.dtype, torch.float32))
    scored = (labels != ignored).unsqueeze(1)
    targets = torch.where(scored, labels.unsqueeze(1), 0)
    largest = exact.amax(1, keepdim=True)
    weights = (exact - largest).exp_()
    mass = weights.sum(1, keepdim=True)
    total = torch.where(scored, mass.log() + largest - exact.gather(1, targets), 0).sum()
    if torch.compiler.is_compiling():  # The comparison fuses into the loop. A scatter would not.
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets
        gradient = weights * (scored / mass) - (is_target & scored).to(exact.dtype)
    else:
        gradient = weights.mul_(scored / mass).scatter_add_(1, targets, -scored.to(exact.dtype))
    return total, gradient.to(logits.dtype)


class _ChunkedLoss(torch.autograd.Function):
    """The sum's gradient is known but for a factor, so it is made while the logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, layer: Any, wanted: list[bool]
    ) -> Tensor:
        device = hidden.device.type
        mixed = torch.is_autocast_enabled(device) and weight.dtype != torch.float64
        dtype = torch.get_autocast_dtype(device) if mixed else weight.dtype
        exact = torch.promote_types(dtype, torch.float32)
        inputs, matrix = hidden.to(dtype), weight.to(dtype)
        total = hidden.new_zeros((), dtype=exact)
        to_hidden = torch.empty_like(inputs) if wanted[0] else None
        to_weight = torch.zeros_like(weight, dtype=exact) if wanted[1] else None
        losses, rows = layer.losses if any(wanted) else _losses, layer.rows_in_chunk(hidden)
        for start in range(0, len(inputs), rows):
            part = slice(start, start + rows)
            loss, to_logits = losses(inputs[part] @ matrix.T, labels[part], layer.ignore_index)
            total += loss
            if to_hidden is not None:
                torch.mm(to_logits, matrix, out=to_hidden[part])
            if to_weight is not None and dtype == exact:
                to_weight.addmm_(to_logits.T, inputs[part])
            elif to_weight is not None:
                to_weight += to_logits.T @ inputs[part]
        ctx.save_for_backward(to_hidden, to_weight)
        ctx.dtypes = hidden.dtype, weight.dtype
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [
            None if gradient is None else (gradient.to(factor.dtype) * factor).to(dtype)
            for gradient, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        ]
        return *gradients, None, None, None


class LinearCrossEntropy(nn.Linear, Fused):
    """An output layer without a bias. It gives logits, or with labels their summed cross-entropy.

    `chunk` is the number of rows whose logits exist at one time. It changes memory and speed only.
    """

    def __init__(
        self, width: int, classes: int, ignore_index: int = -100, chunk: int | None = None
    ) -> None:
        super().__init__(width, classes, bias=False)
        self.ignore_index, self.chunk = ignore_index, chunk
        self.losses: Callable[..., tuple[Tensor, Tensor]] = _losses

    def compile_kernels(self, compile: Callable[[Any], Callable[..., Any]]) -> None:
        self.losses = compile(_losses)

    def rows_in_chunk(self, hidden: Tensor) -> int:
        """Equal chunks where the rows divide, so that one compiled kernel serves them all."""
        logits = _CHUNK_LOGITS_ON_CPU if hidden.is_cpu else _CHUNK_LOGITS
        most = self.chunk or max(128, logits // self.out_features)
        chunks = max(1, -(-len(hidden) // most))
        return max(1, -(-len(hidden) // chunks))

    def forward(self, input: Tensor, labels: Tensor | None = None) -> Tensor:
        if labels is None:
            return F.linear(input, self.weight)
        if labels.shape != input.shape[:-1]:
            raise ValueError(f"Labels of shape {labels.shape} do not fit inputs of {input.shape}.")
        wanted = [torch.is_grad_enabled() and t.requires_grad for t in (input, self.weight)]
        rows = input.reshape(-1, input.shape[-1])
        return _ChunkedLoss.apply(rows, self.weight, labels.reshape(-1).long(), self, wanted)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "losses": _losses}  # Compiled code cannot be pickled.
