"""The negatives that a chunk of edges shares, and the losses over them.

Tensors here begin with two dimensions: the chunk, and the edge within it.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock.graph.scoring import crossed
from oarlock.graph.sums import logsumexp, softplus_sum

End = Mapping[str, Tensor]
"""What the model gives for one end of the edges."""

_EXACT_IN_FP32 = 2**24


class Pool(NamedTuple):
    scores: Tensor
    """Of every edge with each of the entities, without the edge's bias."""
    ids: Tensor
    types: Tensor


def from_batch(lhs: End, rhs: End, is_distance: bool) -> tuple[Pool, Pool]:
    targets = crossed(rhs["query"], rhs["answer"], is_distance)
    if "shifts" in lhs:
        # source . target = (source + t) . target - t . target, so one product serves both ends.
        shifts = lhs["shifts"]
        relations = shifts.new_zeros(shifts.shape).scatter_(-1, lhs["rel"][..., None], 1)
        with torch.autocast(shifts.device.type, enabled=False):
            sources = torch.baddbmm(targets, relations, -shifts.mT).mT
    else:
        sources = crossed(lhs["query"], lhs["answer"], is_distance)
    return Pool(sources, lhs["id"], lhs["type"]), Pool(targets, rhs["id"], rhs["type"])


def from_draws(end: End, is_distance: bool) -> Pool:
    scores = crossed(end["query"], end["drawn"].flatten(1, 2), is_distance)
    types = end["type"].repeat_interleave(end["drawn"].shape[2], 1)
    return Pool(scores, end["drawn_ids"].flatten(1), types)


def barred(end: End, pool: Pool, sizes: Mapping[str, int]) -> Tensor:
    """1 where the entity is the edge's own or of another type, else 0."""

    def compared(how: Callable[..., Tensor], own: Tensor, theirs: Tensor, most: int) -> Tensor:
        if most <= _EXACT_IN_FP32:  # Several times faster, when inputs and result are of one type.
            own, theirs = own.to(pool.scores.dtype), theirs.to(pool.scores.dtype)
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
