"""What one rank holds of a tensor, as boxes within the plain model's whole tensor."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from oarlock import compat
from oarlock.distributed.collectives import GroupInfo

_ORDER = "oarlock_row_order"


class ShardPiece(NamedTuple):
    offsets: tuple[int, ...]
    tensor: Tensor

    def view_in(self, whole: Tensor) -> Tensor:
        for dimension, (start, size) in enumerate(
            zip(self.offsets, self.tensor.shape, strict=True)
        ):
            whole = whole.narrow(dimension, start, size)
        return whole


@dataclass(frozen=True)
class LocalShard:
    shape: tuple[int, ...]
    local: Tensor
    pieces: list[ShardPiece]
    """Views of `local`. A rank may have none."""

    def copy_from(self, whole: Tensor) -> None:
        for piece in self.pieces:
            piece.tensor.copy_(piece.view_in(whole))


class RowSegment(NamedTuple):
    """Rows that are stored from `stored` on, and stand from `start` on in the plain model."""

    stored: int
    start: int
    length: int


def set_row_order(parameter: Tensor, segments: list[RowSegment]) -> None:
    vars(parameter)[_ORDER] = segments


def sharded_dims(tensor: Any) -> dict[int, int]:
    """For each axis of its device mesh that splits the tensor, the dimension that it splits."""
    placements = enumerate(getattr(tensor, "placements", ()))
    return {axis: placement.dim for axis, placement in placements if hasattr(placement, "dim")}


def _offsets(tensor: Any) -> tuple[int, ...]:
    """FSDP cuts what the inner axes have cut. DTensor's own sums go wrong where both are uneven."""
    offsets = [0] * tensor.ndim
    sizes = list(tensor.shape)
    for axis, dim in reversed(sharded_dims(tensor).items()):
        mesh = tensor.device_mesh
        share = GroupInfo(mesh.size(axis), mesh.get_local_rank(axis)).shard_range(sizes[dim])
        offsets[dim] = offsets[dim] + share.start
        sizes[dim] = len(share)
    return tuple(offsets)


def local_shard(tensor: Tensor, like: Tensor | None = None) -> LocalShard:
    """With `like`, the tensor is laid out as that parameter is, and may be just its local part."""
    like = tensor if like is None else like
    local = compat.local_tensor(tensor).detach()
    offsets = _offsets(like)
    pieces = [ShardPiece(offsets, local)]
    if segments := getattr(like, _ORDER, None):
        first = offsets[0]
        pieces = []
        for stored, start, length in segments:
            low = max(stored, first)
            high = min(stored + length, first + len(local))
            if low < high:
                pieces.append(
                    ShardPiece(
                        (start + low - stored, *offsets[1:]), local[low - first : high - first]
                    )
                )
    return LocalShard(tuple(like.shape), local, [piece for piece in pieces if piece.tensor.numel()])


def gather_full_tensor(tensor: Any, like: Any = None) -> Tensor:
    """The ranks that hold its parts call this together."""
    part = local_shard(tensor, like)
    whole = part.local.new_zeros(part.shape)
    for piece in part.pieces:
        piece.view_in(whole).copy_(piece.tensor)
    laid_out = tensor if like is None else like
    for axis in sharded_dims(laid_out):
        dist.all_reduce(whole, group=laid_out.device_mesh.get_group(axis))
    return whole
