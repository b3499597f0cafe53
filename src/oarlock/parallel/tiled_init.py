"""Initial values that are made a tile at a time, so that a rank can make only those that it holds.

The tiles depend on the whole tensor's shape alone, and each has its own seed. So the values are the
same however the tensor is split.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Box = tuple[range, ...]
"""The indices that a part of a tensor has, in each dimension."""
TileOperation = Callable[[Tensor, torch.Generator], object]
"""It changes a tensor in place, with any draws from the generator."""

_TILE_WIDTH = 512
_TILE_ELEMENTS = 1 << 15


class TileWrite(NamedTuple):
    """A change in place that treats each element of a box alike."""

    box: Box
    apply: TileOperation
    seed: int | None
    """None where it draws nothing."""


def box_at(offsets: Sequence[int], shape: Sequence[int]) -> Box:
    return tuple(range(start, start + size) for start, size in zip(offsets, shape, strict=True))


def box_of_view(view: Tensor, shape: Sequence[int]) -> Box | None:
    """Returns the box that a view covers of a contiguous tensor, or None if it is no box."""
    if view.numel() == math.prod(shape) and view.is_contiguous():
        return tuple(map(range, shape))
    if not view.numel():
        return None
    spans = [span for span in zip(view.stride(), view.shape, strict=True) if span[1] > 1]
    box = []
    for dimension, size in enumerate(shape):
        stride = math.prod(shape[dimension + 1 :])
        start = view.storage_offset() // stride % size
        span = next((span for span in spans if span[0] == stride and size > 1), (stride, 1))
        if start + span[1] > size:
            return None
        if span in spans:
            spans.remove(span)
        box.append(range(start, start + span[1]))
    return None if spans else tuple(box)


def _overlap(first: Box, second: Box) -> Box:
    return tuple(
        range(max(a.start, b.start), min(a.stop, b.stop))
        for a, b in zip(first, second, strict=True)
    )


def _narrowed(values: Tensor, box: Box, inner: Box) -> Tensor:
    """Returns the part `inner` of the values of `box`."""
    for dimension, (outer, wanted) in enumerate(zip(box, inner, strict=True)):
        if outer != wanted:
            values = values.narrow(dimension, wanted.start - outer.start, len(wanted))
    return values


def _tile_shape(shape: Sequence[int]) -> list[int]:
    """Tiles are flat and narrow, because FSDP cuts rows finely and tensor parallel cuts columns."""
    sizes: list[int] = []
    for size in reversed(shape):
        most = _TILE_WIDTH if len(shape) > 1 and not sizes else _TILE_ELEMENTS // math.prod(sizes)
        sizes.insert(0, max(1, min(size, most)))
    return sizes


def unwritten(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns a tensor on the host in which what is never written shows, as NaN."""
    blank = math.nan if dtype.is_floating_point else 0
    return torch.full(tuple(shape), blank, dtype=dtype, device="cpu")


def values_of(
    box: Box, writes: list[TileWrite], shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """Returns what the writes leave in a box of a tensor of this shape."""
    values = torch.empty([len(span) for span in box], dtype=dtype, device="cpu")
    sizes = _tile_shape(shape)
    generator = torch.Generator()
    starts = [
        range(span.start // size * size, span.stop, size)
        for span, size in zip(box, sizes, strict=True)
    ]
    for offsets in itertools.product(*starts):
        number = 0
        for start, size, whole in zip(offsets, sizes, shape, strict=True):
            number = number * math.ceil(whole / size) + start // size
        tile = _overlap(box_at(offsets, sizes), tuple(map(range, shape)))
        made = unwritten([len(span) for span in tile], dtype)
        for write in writes:
            if all(written := _overlap(tile, write.box)):
                if write.seed is not None:
                    generator.manual_seed(write.seed + number)
                write.apply(_narrowed(made, tile, written), generator)
        kept = _overlap(tile, box)
        _narrowed(values, box, kept).copy_(_narrowed(made, tile, kept))
    return values
