"""What one rank holds of a tensor, as boxes within the plain model's whole tensor."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from oarlock import compat
from oarlock.mesh.collectives import Team

_ORDER = "oarlock_row_order"


class Piece(NamedTuple):
    offsets: tuple[int, ...]
    tensor: Tensor

    def within(self, whole: Tensor) -> Tensor:
        for dimension, (start, size) in enumerate(
            zip(self.offsets, self.tensor.shape, strict=True)
        ):
            whole = whole.narrow(dimension, start, size)
        return whole


@dataclass(frozen=True)
class Part:
    shape: tuple[int, ...]
    local: Tensor
    pieces: list[Piece]
    """Views of `local`. A rank may have none."""

    def copy_from(self, whole: Tensor) -> None:
        for piece in self.pieces:
            piece.tensor.copy_(piece.within(whole))


class Segment(NamedTuple):
    """Rows that are stored from `stored` on, and stand from `start` on in the plain model."""

    stored: int
    start: int
    length: int


def note_row_order(parameter: Tensor, segments: list[Segment]) -> None:
    vars(parameter)[_ORDER] = segments


def split_dimensions(tensor: Any) -> dict[int, int]:
    """For each axis of its device mesh that splits the tensor, the dimension that it splits."""
    placements = enumerate(getattr(tensor, "placements", ()))
    return {axis: placement.dim for axis, placement in placements if hasattr(placement, "dim")}


def _offsets(tensor: Any) -> tuple[int, ...]:
    """FSDP cuts what the inner axes have cut. DTensor's own sums go wrong where both are uneven."""
    offsets, sizes = [0] * tensor.ndim, list(tensor.shape)
    for axis, dim in reversed(split_dimensions(tensor).items()):
        mesh = tensor.device_mesh
        share = Team(mesh.size(axis), mesh.get_local_rank(axis)).share(sizes[dim])
        offsets[dim], sizes[dim] = offsets[dim] + share.start, len(share)
    return tuple(offsets)


def part_of(tensor: Tensor, like: Tensor | None = None) -> Part:
    """With `like`, the tensor is laid out as that parameter is, and may be just its local part."""
    like = tensor if like is None else like
    local, offsets = compat.local(tensor).detach(), _offsets(like)
    pieces = [Piece(offsets, local)]
    if segments := getattr(like, _ORDER, None):
        first, pieces = offsets[0], []
        for stored, start, length in segments:
            low, high = max(stored, first), min(stored + length, first + len(local))
            if low < high:
                pieces.append(
                    Piece((start + low - stored, *offsets[1:]), local[low - first : high - first])
                )
    return Part(tuple(like.shape), local, [piece for piece in pieces if piece.tensor.numel()])


def whole_of(tensor: Any, like: Any = None) -> Tensor:
    """The ranks that hold its parts call this together."""
    part = part_of(tensor, like)
    whole = part.local.new_zeros(part.shape)
    for piece in part.pieces:
        piece.within(whole).copy_(piece.tensor)
    laid_out = tensor if like is None else like
    for axis in split_dimensions(laid_out):
        dist.all_reduce(whole, group=laid_out.device_mesh.get_group(axis))
    return whole
