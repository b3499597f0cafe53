"""Sums over each edge's negatives. Each keeps one matrix, which turns into the gradient.

Autograd would keep and fill several, and that takes as long as the matrix products do.

The negatives that a chunk of edges shares, and the losses over them.

Tensors here begin with two dimensions: the chunk, and the edge within it.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from oarlock.graph.scoring import crossed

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


End = Mapping[str, Tensor]
"""What the model gives for one end of the edges."""

_EXACT_IN_FP32 = 2**24


class NegativePool(NamedTuple):
    scores: Tensor
    """Of every edge with each of the entities, without the edge's bias."""
    ids: Tensor
    types: Tensor


def from_batch(lhs: End, rhs: End, is_distance: bool) -> tuple[NegativePool, NegativePool]:
    targets = crossed(rhs["query"], rhs["answer"], is_distance)
    if "shifts" in lhs:
        # source . target = (source + t) . target - t . target, so one product serves both ends.
        shifts = lhs["shifts"]
        relations = shifts.new_zeros(shifts.shape).scatter_(-1, lhs["rel"][..., None], 1)
        with torch.autocast(shifts.device.type, enabled=False):
            sources = torch.baddbmm(targets, relations, -shifts.mT).mT
    else:
        sources = crossed(lhs["query"], lhs["answer"], is_distance)
    return NegativePool(sources, lhs["id"], lhs["type"]), NegativePool(
        targets, rhs["id"], rhs["type"]
    )


def from_draws(end: End, is_distance: bool) -> NegativePool:
    scores = crossed(end["query"], end["drawn"].flatten(1, 2), is_distance)
    types = end["type"].repeat_interleave(end["drawn"].shape[2], 1)
    return NegativePool(scores, end["drawn_ids"].flatten(1), types)


def exclusion_mask(end: End, pool: NegativePool, sizes: Mapping[str, int]) -> Tensor:
    """1 where the entity is the edge's own or of another type, else 0."""

    def compared(how: Callable[..., Tensor], own: Tensor, theirs: Tensor, most: int) -> Tensor:
        if most <= _EXACT_IN_FP32:  # Several times faster, when inputs and result are of one type.
            own = own.to(pool.scores.dtype)
            theirs = theirs.to(pool.scores.dtype)
        return how(own[..., None], theirs[:, None], out=torch.empty_like(pool.scores))

    found = compared(torch.eq, end["id"], pool.ids, max(sizes.values()))
    if len(sizes) > 1:
        torch.maximum(found, compared(torch.ne, end["type"], pool.types, len(sizes)), out=found)
    return found


def softmax(end: End, pools: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Each pool is its scores, and which of them are barred."""
    others = torch.stack([logsumexp(*pool) for pool in pools]).logsumexp(0)
    return -F.logsigmoid(end["score"] - end["bias"] - others)


def logistic(end: End, pools: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Half for the edge, and half for its negatives. An end that has none counts for nothing."""
    counts = torch.stack([bars.shape[-1] - bars.sum(-1) for _, bars in pools]).sum(0)
    sums = torch.stack([softplus_sum(scores, end["bias"], bars) for scores, bars in pools]).sum(0)
    return (sums / counts.clamp(min=1) - F.logsigmoid(end["score"])) * (counts > 0) / 2
