"""Says where a rank's shard of a tensor lies within the full tensor of the unsplit model.

A shard is described as a list of pieces, each a rectangular block of the full tensor. Checkpoints,
exports and initialisation work on pieces, so they need not know which axes have split the tensor.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from oarlock import compat
from oarlock.distributed.collectives import GroupInfo

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_ORDER_ATTRIBUTE = "oarlock_index_order"


class ShardPiece(NamedTuple):
    """A rectangular block of a full tensor, and the index at which it starts in each dimension."""

    offsets: tuple[int, ...]
    tensor: Tensor

    def view_in(self, full: Tensor) -> Tensor:
        """Returns the view of the full tensor that this piece covers."""
        for dim, (start, size) in enumerate(zip(self.offsets, self.tensor.shape, strict=True)):
            full = full.narrow(dim, start, size)
        return full


@dataclass(frozen=True)
class LocalShard:
    """The part of a tensor that this rank holds.

    Attributes:
        shape: The shape of the full tensor.
        local: This rank's memory, detached from autograd.
        pieces: Views of `local`, with their positions in the full tensor. There may be none.
    """

    shape: tuple[int, ...]
    local: Tensor
    pieces: list[ShardPiece]

    def copy_from(self, full: Tensor) -> None:
        """Fills this rank's shard from the full tensor."""
        for piece in self.pieces:
            piece.tensor.copy_(piece.view_in(full))


class Segment(NamedTuple):
    """Consecutive indices that a parameter stores in another place than the unsplit model does.

    Attributes:
        stored: The segment's first index in the reordered parameter.
        start: That index in the unsplit model.
        length: The number of indices.
    """

    stored: int
    start: int
    length: int


class IndexOrder(NamedTuple):
    """The order in which a parameter stores the indices of one dimension."""

    dim: int
    segments: list[Segment]


def set_index_order(parameter: Tensor, order: IndexOrder) -> None:
    """Records on a parameter that it is reordered, so that `local_shard` can undo that.

    For example, tensor parallelism reorders a fused QKV weight, so that each rank's consecutive
    rows hold some of the queries, some of the keys and some of the values.
    """
    vars(parameter)[_ORDER_ATTRIBUTE] = order


def sharded_dims(tensor: Tensor) -> dict[int, int]:
    """Maps each device mesh axis that shards the tensor to the tensor dimension that it shards.

    The result is empty for a plain tensor.
    """
    placements = enumerate(getattr(tensor, "placements", ()))
    return {axis: placement.dim for axis, placement in placements if hasattr(placement, "dim")}


def _device_mesh_of(dtensor: Any) -> "DeviceMesh":
    """Returns a DTensor's mesh. Naming the class for `isinstance` would cost a slow import."""
    return dtensor.device_mesh


def _global_offsets(tensor: Tensor) -> tuple[int, ...]:
    """Returns the index at which this rank's shard starts in each dimension.

    FSDP cuts up the shards that an inner axis, such as `tensor`, has made, so the axes are applied
    from the innermost to the outermost. The offsets that DTensor computes are wrong if two axes
    both split one dimension unevenly.
    """
    offsets = [0] * tensor.ndim
    sizes = list(tensor.shape)
    for axis, dim in reversed(sharded_dims(tensor).items()):
        mesh = _device_mesh_of(tensor)
        indices = GroupInfo(mesh.size(axis), mesh.get_local_rank(axis)).shard_range(sizes[dim])
        offsets[dim] += indices.start
        sizes[dim] = len(indices)
    return tuple(offsets)


def local_shard(tensor: Tensor, like: Tensor | None = None) -> LocalShard:
    """Returns this rank's shard of a DTensor. A plain tensor is a single piece.

    Args:
        tensor: The tensor to describe.
        like: A parameter whose sharding `tensor` shares, as its gradient or optimizer state does.
            `tensor` may then be just the local tensor.
    """
    like = tensor if like is None else like
    local = compat.local_tensor(tensor).detach()
    offsets = _global_offsets(like)
    order = getattr(like, _ORDER_ATTRIBUTE, None)
    if order is not None:
        pieces = _reordered_pieces(local, offsets, order)
    else:
        pieces = [ShardPiece(offsets, local)]
    return LocalShard(tuple(like.shape), local, [piece for piece in pieces if piece.tensor.numel()])


def _reordered_pieces(
    local: Tensor, offsets: tuple[int, ...], order: IndexOrder
) -> list[ShardPiece]:
    """Returns a piece for each segment that overlaps this rank's shard."""
    dim = order.dim
    first = offsets[dim]
    pieces = []
    for stored, start, length in order.segments:
        low = max(stored, first)
        high = min(stored + length, first + local.shape[dim])
        if low < high:
            corner = (*offsets[:dim], start + low - stored, *offsets[dim + 1 :])
            pieces.append(ShardPiece(corner, local.narrow(dim, low - first, high - low)))
    return pieces


def gather_full_tensor(tensor: Tensor, like: Tensor | None = None) -> Tensor:
    """Returns the full tensor, as the unsplit model has it. `like` is as for `local_shard`.

    All ranks that hold a shard of the tensor have to call this together.
    """
    shard = local_shard(tensor, like)
    full = shard.local.new_zeros(shard.shape)
    for piece in shard.pieces:
        piece.view_in(full).copy_(piece.tensor)
    like = tensor if like is None else like
    for axis in sharded_dims(like):
        dist.all_reduce(full, group=_device_mesh_of(like).get_group(axis))
    return full
