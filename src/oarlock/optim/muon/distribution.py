"""Divides Muon's matrices among the ranks, so that exactly one rank orthogonalises each.

Orthogonalising needs a whole matrix, but a rank may hold only a shard of it. Two kinds of rank
share the work:

- The *members* hold the shards of one copy of a matrix. One member, the matrix's *owner*, is chosen
  to orthogonalise it. In two all-to-alls, the members send their shards to the owner and get their
  shards of the update back.
- The *replicas* hold the same shards. Each takes different matrices, and an all-reduce then gives
  every replica all the updates.

A step works through the matrices in *rounds*. In a round each rank orthogonalises only a few
matrices, so that it never holds many whole matrices at a time.
"""

import heapq
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from oarlock import compat
from oarlock.distributed.collectives import GroupInfo
from oarlock.distributed.layout import EXPERT_AXES, STAGE_AXES
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.shards import sharded_dims
from oarlock.optim.muon.selection import StackShape

ELEMENTS_AT_ONCE = 2**24
"""The most elements that a rank orthogonalises in a round, or sends in one all-reduce.

A single matrix that is larger than this is still handled whole.
"""

_Axes = tuple[str, ...]
_Box = tuple[range, ...]
"""The indices that a shard covers, in each dimension of the whole tensor."""

# The process groups are cached, because a rollback makes a new optimizer on the same mesh.
_process_groups: weakref.WeakKeyDictionary[Mesh, dict[_Axes, dist.ProcessGroup | None]] = (
    weakref.WeakKeyDictionary()
)


@dataclass(frozen=True, eq=False)
class MuonWorkItem:
    """A matrix, or some matrices of a stack, that one rank orthogonalises.

    Attributes:
        parameter: The parameter that the matrices belong to.
        group_index: The index of its parameter group in the optimizer.
        matrices: The item's shape as a stack of matrices.
        shape: The item's shape as a tensor, once the members' shards are joined.
        boxes: For each member, the part of `shape` that it holds.
        stack_slice: Which matrices of this rank's local stack the item covers. It is None if the
            item covers the parameter's entire local tensor.
    """

    parameter: Tensor
    group_index: int
    matrices: StackShape
    shape: Sequence[int]
    boxes: list[_Box]
    stack_slice: slice | None = None

    @property
    def numel(self) -> int:
        """The number of elements in the item's whole matrices."""
        return math.prod(self.matrices)

    @property
    def batch_key(self) -> tuple[int, int, int]:
        """A key that is equal for the items that can be orthogonalised in one batch."""
        return self.matrices.rows, self.matrices.columns, self.group_index

    @property
    def cost_per_matrix(self) -> int:
        """The number of multiplications in one Newton-Schulz step on one of the matrices."""
        short, long = sorted(self.matrices[1:])
        return short * short * (2 * long + short)

    def local_view(self, tensor: Tensor) -> Tensor:
        """Returns this rank's part of the item within `tensor`.

        `tensor` is the parameter, or is sharded in the same way, as its gradient and momentum are.
        """
        local = compat.local_tensor(tensor)
        return local if self.stack_slice is None else local[self.stack_slice]

    def local_gradient(self) -> Tensor:
        """Returns this rank's part of the item's gradient."""
        gradient = self.parameter.grad
        assert gradient is not None
        return self.local_view(gradient)

    def shard_shape(self, member: int) -> list[int]:
        """Returns the shape of the part that a member holds."""
        return [len(span) for span in self.boxes[member]]


Round = list[list[MuonWorkItem]]
"""For each rank of a `MuonGroup`, the items that it orthogonalises in one round."""

Orthogonalise = Callable[[list[MuonWorkItem], Tensor], None]
"""Orthogonalises, in place, a flat tensor that holds the items' whole matrices end to end."""


def split_flat(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Returns consecutive views of a flat tensor, with the given shapes."""
    pieces = flat.split([math.prod(shape) for shape in shapes])
    return [piece.view(*shape) for piece, shape in zip(pieces, shapes, strict=True)]


def _copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:  # PyTorch's foreach operators refuse empty lists.
        compat.foreach_copy_(targets, sources)


def _split_dim_by_axis(parameter: Tensor) -> dict[str, int]:
    """Returns the dimension that each mesh axis of several ranks splits, outermost axis first."""
    mesh = getattr(parameter, "device_mesh", None)
    return {
        mesh.mesh_dim_names[axis]: dim
        for axis, dim in sharded_dims(parameter).items()
        if mesh and mesh.size(axis) > 1
    }


def _has_whole_matrices(parameter: Tensor, matrices: StackShape) -> bool:
    """Returns whether no matrix is split between ranks, as when each has different experts."""
    is_stack = tuple(parameter.shape) == matrices
    return all(is_stack and dim == 0 for dim in _split_dim_by_axis(parameter).values())


def _whole_box(shape: Sequence[int]) -> _Box:
    return tuple(map(range, shape))


def _member_boxes(parameter: Tensor, mesh: Mesh) -> list[_Box]:
    """Returns the part of a parameter that each member holds, in the order of the ranks.

    Tensor parallelism stores the rows of a fused matrix in another order. They can stay in that
    order, because orthogonalising a matrix and reordering its rows commute.
    """
    split_dims = _split_dim_by_axis(parameter)
    sizes = [getattr(mesh.layout, axis) for axis in split_dims]
    ranks_by_axis = [[GroupInfo(size, rank) for rank in range(size)] for size in sizes]
    boxes = []
    for coordinates in itertools.product(*ranks_by_axis):
        box = [range(length) for length in parameter.shape]
        # The innermost axis splits first, and each outer axis then splits the resulting shard.
        for group, dim in reversed(list(zip(coordinates, split_dims.values(), strict=True))):
            shard = group.shard_range(len(box[dim]))
            box[dim] = box[dim][shard.start : shard.stop]
        boxes.append(tuple(box))
    return boxes


def _rank_and_size(group: dist.ProcessGroup | None) -> tuple[int, int]:
    return (0, 1) if group is None else (group.rank(), group.size())


class MuonGroup:
    """The ranks that share the work on matrices which are sharded and replicated in the same way.

    Args:
        members: The ranks that hold the shards of one copy, or None if this rank holds it whole.
        replicas: The ranks that hold the same shards as this rank, or None if no other does.
    """

    def __init__(
        self, members: dist.ProcessGroup | None, replicas: dist.ProcessGroup | None
    ) -> None:
        self._member_group = members
        self._replica_group = replicas
        self._member, self._member_count = _rank_and_size(members)
        self._replica, self._replica_count = _rank_and_size(replicas)
        self._items: list[MuonWorkItem] = []
        # The rounds are reused for as long as the same items have gradients.
        self._scheduled_items: list[MuonWorkItem] = []
        self._rounds: list[Round] = []

    def add(self, parameter: Tensor, group_index: int, matrices: StackShape, mesh: Mesh) -> None:
        """Adds the work items of a parameter."""
        if self._member_count > 1:
            boxes = _member_boxes(parameter, mesh)
            item = MuonWorkItem(parameter, group_index, matrices, parameter.shape, boxes)
            self._items.append(item)
            return
        shape = compat.local_tensor(parameter).shape
        is_stack = tuple(parameter.shape) == matrices
        if not is_stack:
            item = MuonWorkItem(parameter, group_index, matrices, shape, [_whole_box(shape)])
            self._items.append(item)
            return
        # A stack becomes several items, so that the replicas can share it and none is too large.
        _, rows, columns = matrices
        per_replica = -(-shape[0] // self._replica_count)
        per_item = max(1, min(per_replica, ELEMENTS_AT_ONCE // (rows * columns)))
        for first in range(0, shape[0], per_item):
            part = StackShape(min(per_item, shape[0] - first), rows, columns)
            stack_slice = slice(first, first + per_item)
            item = MuonWorkItem(parameter, group_index, part, part, [_whole_box(part)], stack_slice)
            self._items.append(item)

    def rounds(self) -> list[Round]:
        """Returns the rounds of this step, which cover the items that have gradients.

        All ranks agree on which parameters have gradients, and so they get the same rounds.
        """
        items = [item for item in self._items if item.parameter.grad is not None]
        if items != self._scheduled_items:
            self._scheduled_items = items
            self._rounds = list(_assign_rounds(items, self._member_count * self._replica_count))
        return self._rounds

    def local_shapes(self, items: Iterable[MuonWorkItem]) -> list[list[int]]:
        """Returns the shape of this rank's part of each item."""
        return [item.shard_shape(self._member) for item in items]

    def run_round(
        self,
        assigned: Round,
        make_directions: Callable[[list[MuonWorkItem]], Tensor],
        orthogonalise: Orthogonalise,
    ) -> Iterator[tuple[list[MuonWorkItem], Tensor]]:
        """Orthogonalises the items of one round. All ranks of the group call this together.

        Args:
            assigned: One round from the list that `rounds` returns.
            make_directions: Returns the values to orthogonalise for some items, as a flat tensor
                that holds this rank's parts of them end to end.
            orthogonalise: Is called on the items that this rank owns.

        Yields:
            Some items, and a flat tensor with this rank's parts of their orthogonalised updates.
            Each item of the round is yielded once.
        """
        by_member = assigned[self._replica :: self._replica_count]
        items = list(itertools.chain(*by_member))
        flat = make_directions(items)
        if self._member_count == 1:
            orthogonalise(items, flat)
        elif items:
            self._orthogonalise_on_owners(by_member, flat, orthogonalise)
        if self._replica_count == 1:
            yield items, flat
            return
        computed = dict(zip(items, split_flat(flat, self.local_shapes(items)), strict=True))
        for bucket in _make_buckets(itertools.chain(*assigned), self._member):
            yield bucket, self._share_with_replicas(bucket, computed, flat)

    def _orthogonalise_on_owners(
        self, by_member: list[list[MuonWorkItem]], flat: Tensor, orthogonalise: Orthogonalise
    ) -> None:
        """Sends the shards in `flat` to their owners, and replaces them with the results."""
        owned = by_member[self._member]
        members = range(self._member_count)
        send_sizes = [sum(map(math.prod, self.local_shapes(items))) for items in by_member]
        receive_sizes = [
            sum(math.prod(item.shard_shape(member)) for item in owned) for member in members
        ]
        received = flat.new_empty(sum(receive_sizes))
        joined = flat.new_empty(sum(receive_sizes))
        dist.all_to_all_single(received, flat, receive_sizes, send_sizes, self._member_group)

        # `received` is ordered by member, and `joined` by item. These two lists are matching views.
        wholes = split_flat(joined, [item.shape for item in owned])
        shard_shapes = [item.shard_shape(member) for member in members for item in owned]
        in_received = split_flat(received, shard_shapes)
        in_joined = [
            whole[tuple(slice(span.start, span.stop) for span in item.boxes[member])]
            for member in members
            for item, whole in zip(owned, wholes, strict=True)
        ]
        _copy_all(in_joined, in_received)
        orthogonalise(owned, joined)
        _copy_all(in_received, in_joined)
        dist.all_to_all_single(flat, received, send_sizes, receive_sizes, self._member_group)

    def _share_with_replicas(
        self, bucket: list[MuonWorkItem], computed: Mapping[MuonWorkItem, Tensor], like: Tensor
    ) -> Tensor:
        """Returns a flat tensor with the updates of the bucket's items, from all the replicas.

        `computed` has the updates that this replica made. The other replicas contribute zeros for
        those items, so the all-reduce adds no rounding error.
        """
        shapes = self.local_shapes(bucket)
        flat = like.new_zeros(sum(map(math.prod, shapes)))
        views = zip(bucket, split_flat(flat, shapes), strict=True)
        targets = {item: view for item, view in views if item in computed}
        _copy_all(list(targets.values()), [computed[item] for item in targets])
        if len(flat):
            dist.all_reduce(flat, group=self._replica_group)
        return flat


def _assign_rounds(items: list[MuonWorkItem], ranks: int) -> Iterator[Round]:
    """Assigns the items to ranks: the costliest item first, each to the rank with the least work.

    A round ends when the next item would take that rank past `ELEMENTS_AT_ONCE`.
    """
    by_cost = sorted(items, key=lambda item: (item.cost_per_matrix, item.batch_key), reverse=True)
    remaining = by_cost[::-1]  # The items are taken from the end.
    while remaining:
        assigned: Round = [[] for _ in range(ranks)]
        loads = [(0, rank, 0) for rank in range(ranks)]  # A heap of (cost, rank, elements).
        while remaining:
            cost, rank, elements = loads[0]
            item = remaining[-1]
            if elements and elements + item.numel > ELEMENTS_AT_ONCE:
                break
            assigned[rank].append(remaining.pop())
            cost += item.cost_per_matrix * item.matrices.stacked
            heapq.heapreplace(loads, (cost, rank, elements + item.numel))
        yield assigned


def _make_buckets(items: Iterable[MuonWorkItem], member: int) -> Iterator[list[MuonWorkItem]]:
    """Groups the items into buckets, each of which the replicas exchange in one all-reduce.

    The shards that `member` holds of a bucket's items add up to at most `ELEMENTS_AT_ONCE`
    elements, unless one item alone is larger.
    """
    bucket: list[MuonWorkItem] = []
    bucket_elements = 0
    for item in sorted(items, key=lambda item: item.batch_key):
        elements = math.prod(item.shard_shape(member))
        if bucket and bucket_elements + elements > ELEMENTS_AT_ONCE:
            yield bucket
            bucket = []
            bucket_elements = 0
        bucket.append(item)
        bucket_elements += elements
    yield bucket


def _member_and_replica_axes(
    parameter: Tensor, matrices: StackShape, mesh: Mesh
) -> tuple[_Axes, _Axes]:
    """Returns the mesh axes that split a parameter's matrices, and the axes that replicate them."""
    split_axes = tuple(_split_dim_by_axis(parameter))
    all_axes = EXPERT_AXES[1:] if "expert" in split_axes else STAGE_AXES
    replica_axes = tuple(
        axis for axis in all_axes if axis not in split_axes and getattr(mesh.layout, axis) > 1
    )
    member_axes = () if _has_whole_matrices(parameter, matrices) else split_axes
    return member_axes, replica_axes


def build_muon_groups(
    parameters: Mapping[str, tuple[Tensor, int, StackShape]], mesh: Mesh
) -> list[MuonGroup]:
    """Sorts this rank's matrices into `MuonGroup`s. All ranks call this together.

    `parameters` maps a name to the parameter, the index of its parameter group, and its shape as a
    stack of matrices.
    """
    layout = mesh.layout
    axes_by_name = {
        name: _member_and_replica_axes(parameter, matrices, mesh)
        for name, (parameter, _, matrices) in parameters.items()
    }
    # Every rank has to create every process group, also those that only other pipeline stages use.
    # The first rank of each stage reports for its stage.
    is_first_of_stage = mesh.rank % layout.stage_ranks == 0
    gathered = mesh.all_gather_object(axes_by_name if is_first_of_stage else {})
    by_stage = gathered[:: layout.stage_ranks]
    needed = {axes for stage in by_stage for pair in stage.values() for axes in pair}
    process_groups = _process_groups.setdefault(mesh, {(): None})
    for axes in sorted(needed):
        if axes not in process_groups:
            has_all_ranks = len(layout.groups(axes)) == 1
            process_groups[axes] = dist.group.WORLD if has_all_ranks else mesh.new_group(*axes)

    groups: dict[tuple[_Axes, _Axes, tuple[bool, ...]], MuonGroup] = {}
    for name in sorted(parameters):
        member_axes, replica_axes = axes_by_name[name]
        # Stages that share a weight must round its update alike, so they must put it in the same
        # batch. Weights are therefore grouped by the stages that hold them, too.
        holding_stages = tuple(name in stage for stage in by_stage)
        key = (member_axes, replica_axes, holding_stages)
        if key not in groups:
            groups[key] = MuonGroup(process_groups[member_axes], process_groups[replica_axes])
        groups[key].add(*parameters[name], mesh)
    return list(groups.values())
