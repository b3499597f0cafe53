"""Describes which indices of a dimension each rank holds.

A split names the *owner* of every index, one byte each. That covers even chunks, the parts of a
fused weight and the zigzag of context parallelism, and whatever slicing, concatenating and
reshaping make of those. A rank stores its indices in ascending order.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock.distributed.collectives import GroupInfo

MAX_RANKS = 256
"""The most ranks that an axis can have, because an owner is one byte."""

_MAX_OWNERS = 1 << 24
_cached = functools.lru_cache(maxsize=1024)


@dataclass(frozen=True)
class Axis(GroupInfo):
    """The ranks of the tensor or the context axis."""

    kind: Literal["tensor", "context"] = "tensor"


class Split(NamedTuple):
    """One axis's split of one dimension. `owners[i]` is the rank that holds index `i`."""

    axis: Axis
    dim: int
    owners: bytes

    def moved(self, dim: int) -> "Split":
        """Returns the same split of another dimension."""
        return Split(self.axis, dim, self.owners)


Layout = tuple[Split, ...]
"""A tensor's splits: at most one for each axis. Two axes may split the same dimension."""


def as_array(owners: bytes) -> NDArray[np.uint8]:
    """Returns the owners as an array that cannot be written to."""
    return np.frombuffer(owners, np.uint8)


@_cached
def even(length: int, ranks: int) -> bytes:
    """Gives each rank one chunk, of the size that a DTensor's shard has."""
    return (np.arange(length) // -(-length // ranks)).astype(np.uint8).tobytes() if length else b""


@_cached
def zigzag(length: int, ranks: int) -> bytes:
    """Gives each rank an early and a late chunk, which evens out the work of causal attention.

    With 2 ranks, rank 0 has the first and the last quarter. Any length is accepted.
    """
    if not length:
        return b""
    chunks = 2 * ranks if length >= 2 * ranks else ranks
    chunk = np.arange(length) * chunks // length
    return np.minimum(chunk, 2 * ranks - 1 - chunk).astype(np.uint8).tobytes()


@_cached
def within(outer: bytes, ranks: int) -> bytes:
    """Divides each owner's indices evenly among the ranks of another axis."""
    owners = np.zeros(len(outer), np.uint8)
    for rank in set(outer):
        indices = indices_of(outer, rank)
        owners[indices] = np.arange(len(indices)) * ranks // len(indices)
    return owners.tobytes()


@_cached
def indices_of(owners: bytes, rank: int) -> NDArray[np.int64]:
    """Returns the indices that a rank holds."""
    return np.flatnonzero(as_array(owners) == rank)


@_cached
def counts_of(owners: bytes, ranks: int) -> list[int]:
    """Returns how many indices each rank holds."""
    return np.bincount(as_array(owners), minlength=ranks).tolist()


@_cached
def runs_of(owners: bytes) -> list[tuple[int, range]]:
    """Returns each run of consecutive indices that have one owner, with that owner."""
    bounds = [0, *(np.flatnonzero(np.diff(as_array(owners))) + 1).tolist(), len(owners)]
    spans = map(range, bounds, bounds[1:])
    return [(owners[span.start], span) for span in spans if span]


@_cached
def granularity(owners: bytes) -> int:
    """Returns the largest number that divides the length of every run."""
    return math.gcd(*(len(span) for _, span in runs_of(owners)))


@_cached
def local_owners(split: Split, layout: Layout) -> bytes:
    """Returns the owners of the indices that the other axes of `layout` have left to this rank."""
    for other in layout:
        if other.dim == split.dim and other.axis != split.axis:
            return as_array(split.owners)[indices_of(other.owners, other.axis.rank)].tobytes()
    return split.owners


@_cached
def held_indices(layout: Layout, dim: int) -> NDArray[np.int64]:
    """Returns this rank's indices along a dimension that is split."""
    masks = [as_array(split.owners) == split.axis.rank for split in layout if split.dim == dim]
    return np.flatnonzero(np.all(masks, 0))


@_cached
def held_spans(layout: Layout, dim: int) -> list[range]:
    """Returns this rank's runs of consecutive indices along a dimension that is split."""
    indices = held_indices(layout, dim)
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    return [range(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]


@_cached
def is_shared_by_all(layout: Layout) -> bool:
    """Returns whether every rank holds something. Kernels may fail on an empty tensor."""
    for dim in {split.dim for split in layout}:
        splits = [split for split in layout if split.dim == dim]
        sizes = [split.axis.size for split in splits]
        holders = np.ravel_multi_index([as_array(split.owners) for split in splits], sizes)
        if not np.bincount(holders, minlength=math.prod(sizes)).all():
            return False
    return True


def split_dims(layout: Layout) -> set[int]:
    """Returns the dimensions that are split."""
    return {split.dim for split in layout}


def local_shape(shape: Sequence[int], layout: Layout) -> list[int]:
    """Returns the shape of this rank's part of a tensor."""
    sizes = list(shape)
    for split in layout:
        sizes[split.dim] = len(held_indices(layout, split.dim))
    return sizes


def reshaped(split: Split, old: Sequence[int], new: Sequence[int]) -> Split | None:
    """Returns the split after a reshape, or None if no single dimension would show the owners."""
    pattern, run_length = _pattern(split.owners)
    # In the flattened tensor, the owner changes every `unit` elements, and `pattern` repeats.
    unit = run_length * math.prod(old[split.dim + 1 :])
    period = unit * len(pattern)
    stride = 1
    for dim in reversed(range(len(new))):
        if unit % stride:
            return None
        if new[dim] * stride % period == 0:
            if new[dim] > _MAX_OWNERS:
                return None
            owners = _tiled(pattern, int(unit // stride), int(new[dim] * stride // period))
            return Split(split.axis, dim, owners)
        stride *= new[dim]
    return None


@_cached
def _pattern(owners: bytes) -> tuple[bytes, int]:
    """Returns the shortest pattern that gives the owners, and how many indices an entry covers."""
    period = (owners + owners).find(owners, 1)
    run_length = math.gcd(granularity(owners), period)
    return owners[:period:run_length], run_length


@_cached
def _tiled(pattern: bytes, run_length: int, repeats: int) -> bytes:
    return as_array(pattern).repeat(run_length).tobytes() * repeats
