"""Sums over each edge's negatives. Each keeps one matrix, which turns into the gradient.

Autograd would keep and fill several, and that takes as long as the matrix products do.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_FAR = 1e30
# Its exponential is below rounding even in fp64. Lower ones would bring slow subnormal numbers.
_FLOOR = -40.0
_FOLDS = 3


def _scaled(ctx: Any, factors: Tensor) -> Tensor:
    (matrix,) = ctx.saved_tensors
    return matrix.mul_(factors[..., None])


class _SoftplusSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, bias: Tensor, barred: Tensor) -> Tensor:
        work = torch.add(scores, barred, alpha=-_FAR, out=barred.detach())
        chances = work.add_(bias[..., None]).clamp_(min=_FLOOR).sigmoid()
        ctx.save_for_backward(chances)
        # softplus(x) = relu(x) - log(sigmoid(|x|)), and one logarithm serves a product of many.
        sums = work.relu_().sum(-1)
        factors = torch.sub(chances, 0.5, out=work).abs_().add_(0.5)
        for _ in range(_FOLDS):
            if factors.shape[-1] % 2 == 0:
                factors = torch.mul(*factors.chunk(2, -1))
        return sums - factors.log().sum(-1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        found = _scaled(ctx, gradient)
        return found, found.sum(-1) if ctx.needs_input_grad[1] else None, None


class _LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, barred: Tensor | None) -> Tensor:
        work = (
            None if barred is None else torch.add(scores, barred, alpha=-_FAR, out=barred.detach())
        )
        scores = scores if work is None else work
        most = scores.amax(-1, keepdim=True)
        work = torch.sub(scores, most, out=work).clamp_(min=_FLOOR).exp_()
        ctx.save_for_backward(work)
        ctx.sums = work.sum(-1)
        return ctx.sums.log() + most[..., 0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _scaled(ctx, gradient / ctx.sums), None


def softplus_sum(scores: Tensor, bias: Tensor, barred: Tensor) -> Tensor:
    """Of each row's scores plus its bias. `barred` is 1 for those left out, and is used up."""
    return _SoftplusSum.apply(scores, bias, barred)


def logsumexp(scores: Tensor, barred: Tensor | None = None) -> Tensor:
    """Likewise. A row that is all barred gives a very low number."""
    return _LogSumExp.apply(scores, barred)
