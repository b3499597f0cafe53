"""The losses that train the true entity at each end of an edge to outscore its negatives.

The batch is cut into chunks of consecutive edges, and the edges of a chunk share their negatives.
One matrix product then scores a whole chunk against all of them. Tensors here therefore start with
two dimensions: the chunk, and the edge within the chunk.

The sums over negatives are custom autograd functions. Each saves one matrix, which its backward
pass turns into the gradient in place. Plain autograd would save and fill several such matrices, and
that takes as long as the matrix products do.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from oarlock.graph.scoring import score_all

End = Mapping[str, Tensor]
"""The model's output for one end of the edges. `outputs.EdgeOutput` lists the keys."""
MaskedScores = tuple[Tensor, Tensor]
"""The scores of a pool of negatives, and their `exclusion_mask`."""

_MAX_EXACT_IN_FP32 = 2**24
_EXCLUSION_PENALTY = 1e30
# Exponents are clamped to this. Adding exp(-40) to 1 changes nothing even in fp64, and much lower
# exponents would give subnormal numbers, which are slow.
_MIN_EXPONENT = -40.0
# `_SoftplusSum` multiplies its factors in pairs this many times before it takes their logarithms.
# Each time halves the number of logarithms.
_PRODUCT_ROUNDS = 3


class NegativePool(NamedTuple):
    """Entities that serve as negatives for one end of a chunk's edges.

    Attributes:
        scores: The score of each edge with each entity, as `[chunks, edges, entities]`. It does not
            include the edge's bias.
        ids: Each entity's row in its table, as `[chunks, entities]`.
        types: The index of each entity's type, as `[chunks, entities]`.
    """

    scores: Tensor
    ids: Tensor
    types: Tensor


def in_batch_negatives(lhs: End, rhs: End, is_distance: bool) -> tuple[NegativePool, NegativePool]:
    """Returns a pool for each end, made of the entities at that end of the chunk's own edges."""
    target_scores = score_all(rhs["query"], rhs["answer"], is_distance)
    if "shifts" in lhs:
        # With source s, relation r and target t, s . t = (s + r) . t - r . t. The first term is in
        # `target_scores` and the second in `shifts`, so the sources need no product of their own.
        shifts = lhs["shifts"]
        one_hot = shifts.new_zeros(shifts.shape).scatter_(-1, lhs["rel"][..., None], 1)
        with torch.autocast(shifts.device.type, enabled=False):
            source_scores = torch.baddbmm(target_scores, one_hot, -shifts.mT).mT
    else:
        source_scores = score_all(lhs["query"], lhs["answer"], is_distance)
    sources = NegativePool(source_scores, lhs["id"], lhs["type"])
    targets = NegativePool(target_scores, rhs["id"], rhs["type"])
    return sources, targets


def uniform_negatives(end: End, is_distance: bool) -> NegativePool:
    """Returns a pool of all the entities that the chunk's edges drew at random for this end."""
    scores = score_all(end["query"], end["drawn"].flatten(1, 2), is_distance)
    types = end["type"].repeat_interleave(end["drawn"].shape[2], 1)
    return NegativePool(scores, end["drawn_ids"].flatten(1), types)


def exclusion_mask(end: End, pool: NegativePool, sizes: Mapping[str, int]) -> Tensor:
    """Returns a mask that is 1 where a pool's entity must not be a negative for an edge, else 0.

    The edge's true entity is excluded, and so is every entity of another type. The mask has the
    shape and the dtype of the pool's scores.

    Args:
        sizes: The number of rows of each entity type.
    """

    def compare(operator: Callable[..., Tensor], own: Tensor, pooled: Tensor, limit: int) -> Tensor:
        # A comparison is several times faster when its inputs have the dtype of its result.
        if limit <= _MAX_EXACT_IN_FP32:
            own = own.to(pool.scores.dtype)
            pooled = pooled.to(pool.scores.dtype)
        return operator(own[..., None], pooled[:, None], out=torch.empty_like(pool.scores))

    mask = compare(torch.eq, end["id"], pool.ids, max(sizes.values()))
    if len(sizes) > 1:
        is_other_type = compare(torch.ne, end["type"], pool.types, len(sizes))
        torch.maximum(mask, is_other_type, out=mask)
    return mask


def full_softmax_loss(end: End, smoothing: float) -> Tensor:
    """Returns, for each edge or question, the cross-entropy of its answers among all entities.

    With `smoothing`, that share of the target is spread evenly over all the entities.
    """
    target_score = end["score"] - end["bias"]
    if smoothing:
        target_score = target_score.lerp(end["mean_score"], smoothing)
    return end["normaliser"] - target_score


def softmax_loss(end: End, pools: list[MaskedScores], smoothing: float) -> Tensor:
    """Returns, for each edge, the cross-entropy of its true entity among the negatives.

    With `smoothing`, that share of the target is spread evenly over the true entity and the
    negatives.
    """
    true_score = end["score"] - end["bias"]
    smoothing_term: Tensor | float = 0.0
    if smoothing:
        mean_score = (true_score + _sum_negatives(pools)) / (1 + _count_negatives(pools))
        smoothing_term = smoothing * (true_score - mean_score)
    negatives = torch.stack([logsumexp(scores, mask) for scores, mask in pools]).logsumexp(0)
    return smoothing_term - F.logsigmoid(true_score - negatives)


def logistic_loss(end: End, pools: list[MaskedScores], smoothing: float) -> Tensor:
    """Returns, for each edge, the binary cross-entropy of its true entity and of the negatives.

    The true entity gets half of the weight, and the negatives share the other half. The loss is 0
    for an edge that is left without negatives. With `smoothing`, the labels are `smoothing / 2` and
    `1 - smoothing / 2`.
    """
    counts = _count_negatives(pools)
    smoothing_term: Tensor | float = 0.0
    if smoothing:
        # The cross-entropy of a score x with a label y is softplus(x) - y * x.
        mean_negative = _sum_negatives(pools) / counts.clamp(min=1) + end["bias"]
        smoothing_term = smoothing / 2 * (end["score"] - mean_negative)
    sums = torch.stack([softplus_sum(scores, end["bias"], mask) for scores, mask in pools]).sum(0)
    losses = sums / counts.clamp(min=1) - F.logsigmoid(end["score"])
    return (losses + smoothing_term) * (counts > 0) / 2


def _count_negatives(pools: list[MaskedScores]) -> Tensor:
    """Returns how many negatives each edge has. Call it before the masks are overwritten."""
    return torch.stack([mask.shape[-1] - mask.sum(-1) for _, mask in pools]).sum(0)


def _sum_negatives(pools: list[MaskedScores]) -> Tensor:
    """Returns each edge's sum of its negatives' scores. Call it before masks are overwritten."""
    return torch.stack([(scores * (1 - mask)).sum(-1) for scores, mask in pools]).sum(0)


def softplus_sum(scores: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    """Returns each row's sum of `softplus(scores + bias)`, leaving out entries whose `mask` is 1.

    The mask is overwritten, because its memory serves as scratch space.
    """
    return _SoftplusSum.apply(scores, bias, mask)


def logsumexp(scores: Tensor, mask: Tensor | None = None) -> Tensor:
    """Returns each row's log-sum-exp, leaving out entries whose `mask` is 1.

    The mask is overwritten. A row that is masked throughout gives a very low, finite number.
    """
    return _LogSumExp.apply(scores, mask)


class _SoftplusSum(torch.autograd.Function):
    """Implements `softplus_sum`. It saves only the sigmoids, which are the derivatives."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
        scratch = torch.add(scores, mask, alpha=-_EXCLUSION_PENALTY, out=mask.detach())
        sigmoids = scratch.add_(bias[..., None]).clamp_(min=_MIN_EXPONENT).sigmoid()
        ctx.save_for_backward(sigmoids)
        # softplus(x) = relu(x) - log(sigmoid(|x|)). The sum of the logarithms is the logarithm of a
        # product, so multiplying factors first saves most of the logarithms.
        relu_sums = scratch.relu_().sum(-1)
        factors = torch.sub(sigmoids, 0.5, out=scratch).abs_().add_(0.5)  # sigmoid(|x|)
        for _ in range(_PRODUCT_ROUNDS):
            if factors.shape[-1] % 2 == 0:
                factors = torch.mul(*factors.chunk(2, -1))
        return relu_sums - factors.log().sum(-1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (sigmoids,) = ctx.saved_tensors
        scores_grad = sigmoids.mul_(grad_output[..., None])
        bias_grad = scores_grad.sum(-1) if ctx.needs_input_grad[1] else None
        return scores_grad, bias_grad, None


class _LogSumExp(torch.autograd.Function):
    """Implements `logsumexp`. It saves only the exponentials and their sums."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, mask: Tensor | None) -> Tensor:
        scratch = None
        if mask is not None:
            scratch = torch.add(scores, mask, alpha=-_EXCLUSION_PENALTY, out=mask.detach())
            scores = scratch
        maxima = scores.amax(-1, keepdim=True)
        exponentials = torch.sub(scores, maxima, out=scratch).clamp_(min=_MIN_EXPONENT).exp_()
        ctx.save_for_backward(exponentials)
        ctx.sums = exponentials.sum(-1)
        return ctx.sums.log() + maxima[..., 0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        factors = grad_output / ctx.sums
        (exponentials,) = ctx.saved_tensors
        return exponentials.mul_(factors[..., None]), None
