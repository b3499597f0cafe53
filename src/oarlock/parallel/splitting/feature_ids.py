"""The arithmetic of `feature_trace`: arrays of feature ids, and the sets that they fall into.

An array of ids has as many dimensions as its tensor, and is broadcast against it. A dimension along
which the ids do not vary has the size 1, so the arrays stay small for any batch. `NONE` marks an
element that is no feature of any weight.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]

NONE = -1
_MAX_IDS = 1 << 22


def compact(ids: Ids) -> Ids | None:
    """Shrinks each dimension along which the ids do not vary. Returns None if they vary nowhere."""
    if ids.size < 2:
        return None
    ids = ids[tuple(slice(None if stride else 1) for stride in ids.strides)]
    for dim, size in enumerate(ids.shape):
        first = ids[(slice(None),) * dim + (slice(1),)]
        if size > 1 and (ids == first).all():
            ids = first
    return ids if ids.size > 1 else None


def varying_dims(ids: Ids) -> list[int]:
    """Returns the dimensions along which compact ids vary."""
    return [dim for dim, size in enumerate(ids.shape) if size > 1]


def with_ndim(ids: Ids, ndim: int) -> Ids:
    """Adds leading dimensions, as broadcasting does."""
    return ids.reshape((1,) * (ndim - ids.ndim) + ids.shape)


def reshaped(ids: Ids, old: Sequence[int], new: Sequence[int]) -> Ids | None:
    """Returns the ids after their tensor has been reshaped."""
    # The dimensions fall into groups that have the same number of elements before and after.
    old_ends = [math.prod(old[: dim + 1]) for dim in range(len(old))]
    new_ends = [math.prod(new[: dim + 1]) for dim in range(len(new))]
    bounds = sorted(set(old_ends) & set(new_ends))
    old_groups = np.searchsorted(bounds, old_ends).tolist()
    new_groups = np.searchsorted(bounds, new_ends).tolist()
    varying = {old_groups[dim] for dim in varying_dims(ids)}
    before = [size if group in varying else 1 for size, group in zip(old, old_groups, strict=True)]
    after = [size if group in varying else 1 for size, group in zip(new, new_groups, strict=True)]
    if math.prod(before) > _MAX_IDS:
        return None
    return compact(np.broadcast_to(ids, before).reshape(after))


class FeatureSets:
    """Tracks which features have to be on the same rank, as a union-find structure.

    Args:
        ranks: The number of ranks among which the sets are to be divided.
    """

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._parents = np.zeros(1024, np.int64)
        self._count = 0

    def new_ids(self, count: int) -> Ids:
        """Returns the ids of new features, each of which is a set of its own."""
        ids = np.arange(self._count, self._count + count)
        self._count += count
        if self._count > len(self._parents):
            self._parents = np.resize(self._parents, 2 * self._count)
        self._parents[ids] = ids
        return ids

    def roots(self, ids: Ids) -> Ids:
        """Returns the smallest id of each feature's set."""
        is_feature = ids != NONE
        features = ids[is_feature]
        found = self._parents[features]
        while ((above := self._parents[found]) != found).any():
            self._parents[found] = self._parents[above]
            found = above
        self._parents[features] = found
        roots = np.full(ids.shape, NONE)
        roots[is_feature] = found
        return roots

    def unite(self, first: Ids, second: Ids) -> None:
        """Puts each pair of features into one set."""
        first, second = np.broadcast_arrays(first, second)
        are_features = (first != NONE) & (second != NONE)
        first = first[are_features]
        second = second[are_features]
        while len(first):
            first = self.roots(first)
            second = self.roots(second)
            np.minimum.at(self._parents, np.maximum(first, second), np.minimum(first, second))
            differ = first != second
            first = first[differ]
            second = second[differ]

    def merged(self, ids: Ids, dims: Sequence[int]) -> Ids | None:
        """Unites the features along some dimensions, which an operation has mixed."""
        representatives = ids.max(tuple(dims), keepdims=True)
        self.unite(ids, representatives)
        return compact(representatives)

    def in_step(self, operands: Sequence[Ids]) -> list[bool]:
        """Says which of an operation's operands are to be split together, such as by heads.

        The others are shared by too many heads, as the keys are in multi-query attention. They are
        better computed whole than allowed to tie all the heads together.
        """
        dim = min(varying_dims(ids)[0] for ids in operands)
        counts = []
        for ids in operands:
            slices = np.moveaxis(ids, dim, 0).reshape(ids.shape[dim], -1)
            counts.append(len(np.unique(self.roots(slices.max(1)))))
        return [count == max(counts) or count % self._ranks == 0 for count in counts]

    def combined(self, operands: Sequence[Ids]) -> Ids | None:
        """Returns the ids of an elementwise result, and unites the features that meet in it."""
        if len(operands) < 2:
            return operands[0] if operands else None
        first, *others = (
            ids for ids, is_kept in zip(operands, self.in_step(operands), strict=True) if is_kept
        )
        for other in others:
            if math.prod(np.broadcast_shapes(first.shape, other.shape)) <= _MAX_IDS:
                self.unite(first, other)
                first = np.where(first == NONE, other, first)
        return compact(first)
