"""Computes a tensor's initial values a tile at a time, so that a rank can compute just its shard.

A *tile* is a small rectangular piece of a tensor. The tiles depend only on the shape of the whole
tensor, and each tile has its own seed. So the values are the same however the tensor is split.
`sharded_init` records the writes that this module replays.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Box = tuple[range, ...]
"""A rectangular part of a tensor, given as the indices that it covers in each dimension."""
TileOperation = Callable[[Tensor, torch.Generator], object]
"""Changes a tensor in place, and takes any random numbers from the generator."""

_TILE_WIDTH = 512
_TILE_ELEMENTS = 1 << 15


class TileWrite(NamedTuple):
    """An elementwise, in-place change to a box of a tensor, such as `normal_` or `mul_`.

    Attributes:
        box: The part of the whole tensor that is changed.
        apply: Makes the change on any part of that box.
        seed: The seed of the first tile, or None if the change draws no random numbers.
    """

    box: Box
    apply: TileOperation
    seed: int | None


def box_at(offsets: Sequence[int], shape: Sequence[int]) -> Box:
    """Returns the box of this shape that starts at `offsets`."""
    return tuple(range(start, start + size) for start, size in zip(offsets, shape, strict=True))


def whole_box(shape: Sequence[int]) -> Box:
    """Returns the box that covers a whole tensor of this shape."""
    return tuple(map(range, shape))


def box_of_view(view: Tensor, shape: Sequence[int]) -> Box | None:
    """Returns the box that a view covers in a contiguous tensor of this `shape`.

    Returns None if the view's elements do not form a box, as with `x[::2]`.
    """
    if view.numel() == math.prod(shape) and view.is_contiguous():
        return whole_box(shape)
    if not view.numel():
        return None
    # Each of the view's dimensions must run along the tensor's dimension of the same stride.
    unmatched = [pair for pair in zip(view.stride(), view.shape, strict=True) if pair[1] > 1]
    box = []
    for dimension, size in enumerate(shape):
        stride = math.prod(shape[dimension + 1 :])
        start = view.storage_offset() // stride % size
        length = 1
        matches = [pair for pair in unmatched if pair[0] == stride and size > 1]
        if matches:
            _, length = matches[0]
            unmatched.remove(matches[0])
        if start + length > size:
            return None
        box.append(range(start, start + length))
    return None if unmatched else tuple(box)


def unwritten_tensor(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns a host tensor of NaN, so that elements which are never written can be found.

    A dtype that has no NaN gets zeros.
    """
    blank = math.nan if dtype.is_floating_point else 0
    return torch.full(tuple(shape), blank, dtype=dtype, device="cpu")


def replay_writes(
    box: Box, writes: list[TileWrite], shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """Returns the values that the writes leave in one box of a tensor of this shape."""
    values = torch.empty([len(span) for span in box], dtype=dtype, device="cpu")
    tile_shape = _tile_shape(shape)
    generator = torch.Generator()
    tile_starts = [
        range(span.start // size * size, span.stop, size)
        for span, size in zip(box, tile_shape, strict=True)
    ]
    for offsets in itertools.product(*tile_starts):
        index = _tile_index(offsets, tile_shape, shape)
        tile = _intersect(box_at(offsets, tile_shape), whole_box(shape))
        tile_values = unwritten_tensor([len(span) for span in tile], dtype)
        for write in writes:
            written = _intersect(tile, write.box)
            if all(written):  # It is not empty in any dimension.
                if write.seed is not None:
                    generator.manual_seed(write.seed + index)
                write.apply(_narrow(tile_values, tile, written), generator)
        wanted = _intersect(tile, box)
        _narrow(values, box, wanted).copy_(_narrow(tile_values, tile, wanted))
    return values


def _intersect(first: Box, second: Box) -> Box:
    return tuple(
        range(max(a.start, b.start), min(a.stop, b.stop))
        for a, b in zip(first, second, strict=True)
    )


def _narrow(values: Tensor, box: Box, inner: Box) -> Tensor:
    """Given the `values` of `box`, returns a view of the values of the smaller box `inner`."""
    for dimension, (outer, wanted) in enumerate(zip(box, inner, strict=True)):
        if outer != wanted:
            values = values.narrow(dimension, wanted.start - outer.start, len(wanted))
    return values


def _tile_shape(shape: Sequence[int]) -> list[int]:
    """Returns the shape of the tiles of a tensor.

    Tiles have few rows and a limited width, because FSDP splits the rows finely and tensor
    parallelism may split the columns. A rank then computes little beyond its own shard.
    """
    sizes: list[int] = []
    for size in reversed(shape):
        is_width = len(shape) > 1 and not sizes
        limit = _TILE_WIDTH if is_width else _TILE_ELEMENTS // math.prod(sizes)
        sizes.insert(0, max(1, min(size, limit)))
    return sizes


def _tile_index(offsets: Sequence[int], tile_shape: Sequence[int], shape: Sequence[int]) -> int:
    """Returns the number of the tile at `offsets`, counting the tensor's tiles row by row."""
    index = 0
    for start, tile_size, size in zip(offsets, tile_shape, shape, strict=True):
        index = index * math.ceil(size / tile_size) + start // tile_size
    return index
