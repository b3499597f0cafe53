"""Shares Muon's matrices out, so that one rank orthogonalises each.

The ranks that hold the parts of one copy of a matrix send them to its owner, and get their parts of
the update back. Replicas take different matrices, and then tell each other. It goes in rounds, so
that no rank has more than a few matrices whole.
"""

import heapq
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from oarlock import compat
from oarlock.distributed.collectives import GroupInfo
from oarlock.distributed.layout import EXPERT_AXES, STAGE_AXES
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.shards import sharded_dims
from oarlock.optim.muon.selection import StackShape

ELEMENTS_AT_ONCE = 2**24
"""The most that a rank orthogonalises in a round, or sends at once, but for a larger matrix."""

Box = tuple[range, ...]
# A rollback makes a new optimizer, which should not make new process groups.
_groups: weakref.WeakKeyDictionary[Mesh, dict[tuple[str, ...], Any]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class MuonWorkItem:
    """What one rank orthogonalises: a matrix, or some of a stack."""

    parameter: Tensor
    group: int
    matrices: StackShape
    shape: Sequence[int]
    boxes: list[Box]
    """For each of the ranks that share a copy, what it holds of that shape."""
    within: slice | None = None
    """Where it is in this rank's part of a stack."""

    @property
    def size(self) -> int:
        return math.prod(self.matrices)

    @property
    def kind(self) -> tuple[int, ...]:
        """Units of one kind make one batch."""
        return *self.matrices[1:], self.group

    @property
    def cost(self) -> int:
        """Of one of its matrices."""
        short, long = sorted(self.matrices[1:])
        return short * short * (2 * long + short)

    def of(self, tensor: Any) -> Tensor:
        """This rank's part, of a tensor that is laid out as the parameter is."""
        return (
            compat.local_tensor(tensor)
            if self.within is None
            else compat.local_tensor(tensor)[self.within]
        )

    def held_by(self, member: int) -> list[int]:
        return [len(span) for span in self.boxes[member]]


def views(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    pieces = flat.split([math.prod(shape) for shape in shapes])
    return [piece.view(*shape) for piece, shape in zip(pieces, shapes, strict=True)]


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        compat.foreach_copy_(targets, sources)


def _cuts(parameter: Any) -> dict[str, int]:
    """The dimension that each axis of several ranks splits, from the outermost axis on."""
    mesh = getattr(parameter, "device_mesh", None)
    cuts = sharded_dims(parameter).items()
    return {mesh.mesh_dim_names[a]: dim for a, dim in cuts if mesh and mesh.size(a) > 1}


def _is_whole_here(parameter: Tensor, matrices: StackShape) -> bool:
    """Whether no matrix is cut, as when ranks have different experts."""
    is_stack = tuple(parameter.shape) == matrices
    return all(is_stack and dim == 0 for dim in _cuts(parameter).values())


def _boxes(parameter: Tensor, mesh: Mesh) -> list[Box]:
    """In the order of the ranks. A fused matrix keeps its stored order of rows, because
    orthogonalising and reordering rows commute."""
    cuts = _cuts(parameter)
    boxes = []
    sizes = [getattr(mesh.layout, axis) for axis in cuts]
    for place in itertools.product(*([GroupInfo(n, rank) for rank in range(n)] for n in sizes)):
        box = [range(length) for length in parameter.shape]
        for team, dim in reversed(list(zip(place, cuts.values(), strict=True))):
            share = team.shard_range(len(box[dim]))
            box[dim] = box[dim][share.start : share.stop]
        boxes.append(tuple(box))
    return boxes


def _place_in(group: dist.ProcessGroup | None) -> tuple[int, int]:
    return (0, 1) if group is None else (group.rank(), group.size())


class MuonGroup:
    """The ranks that hold some matrices: `members` share each of `replicas` copies."""

    def __init__(self, members: Any, replicas: Any) -> None:
        """Both are process groups, or None for this rank alone."""
        self._members = members
        self._replicas = replicas
        self.member, self.members = _place_in(members)
        self.replica, self.replicas = _place_in(replicas)
        self.units: list[MuonWorkItem] = []
        self._rounds: tuple[list[MuonWorkItem], list[list[list[MuonWorkItem]]]] = [], []

    def add(self, parameter: Tensor, group: int, matrices: StackShape, mesh: Mesh) -> None:
        if self.members > 1:
            boxes = _boxes(parameter, mesh)
            self.units.append(MuonWorkItem(parameter, group, matrices, parameter.shape, boxes))
            return
        shape = compat.local_tensor(parameter).shape
        (_, rows, columns) = matrices
        if tuple(parameter.shape) != matrices:
            self.units.append(
                MuonWorkItem(parameter, group, matrices, shape, [tuple(map(range, shape))])
            )
            return
        most = max(1, min(-(-shape[0] // self.replicas), ELEMENTS_AT_ONCE // (rows * columns)))
        for first in range(0, shape[0], most):
            some = StackShape(min(most, shape[0] - first), rows, columns)
            within = slice(first, first + most)
            self.units.append(
                MuonWorkItem(parameter, group, some, some, [tuple(map(range, some))], within)
            )

    def rounds(self) -> list[list[list[MuonWorkItem]]]:
        """For each round and owner, its units. All ranks agree on which have gradients."""
        used = [unit for unit in self.units if unit.parameter.grad is not None]
        if used != self._rounds[0]:
            self._rounds = used, list(_dealt(used, self.members * self.replicas))
        return self._rounds[1]

    def updates(
        self,
        hands: list[list[MuonWorkItem]],
        directions: Callable[[list[MuonWorkItem]], Tensor],
        orthogonalise: Callable[[list[MuonWorkItem], Tensor], None],
    ) -> Iterator[tuple[list[MuonWorkItem], Tensor]]:
        """Does a round. A tensor here has this rank's parts of some units, end to end."""
        by_replica = [hands[replica :: self.replicas] for replica in range(self.replicas)]
        ours = list(itertools.chain(*by_replica[self.replica]))
        flat = directions(ours)
        if self.members == 1:
            orthogonalise(ours, flat)
        elif ours:
            self._by_owners(by_replica[self.replica], flat, orthogonalise)
        if self.replicas == 1:
            yield ours, flat
            return
        done = dict(zip(ours, views(flat, self.shapes(ours)), strict=True))
        for bucket in _buckets(itertools.chain(*hands), self.member):
            shapes = self.shapes(bucket)
            joint = flat.new_zeros(sum(map(math.prod, shapes)))
            mine = {u: v for u, v in zip(bucket, views(joint, shapes), strict=True) if u in done}
            _copy(list(mine.values()), [done[unit] for unit in mine])
            if len(joint):
                dist.all_reduce(joint, group=self._replicas)  # Adding zeros rounds nothing.
            yield bucket, joint

    def shapes(self, units: Iterable[MuonWorkItem]) -> list[list[int]]:
        return [unit.held_by(self.member) for unit in units]

    def _by_owners(
        self,
        hands: list[list[MuonWorkItem]],
        flat: Tensor,
        work: Callable[[list[MuonWorkItem], Tensor], None],
    ) -> None:
        mine = hands[self.member]
        members = range(self.members)
        sent = [sum(map(math.prod, self.shapes(hand))) for hand in hands]
        received = [sum(math.prod(unit.held_by(member)) for unit in mine) for member in members]
        arrived = flat.new_empty(sum(received))
        joined = flat.new_empty(sum(received))
        dist.all_to_all_single(arrived, flat, received, sent, self._members)
        wholes = views(joined, [unit.shape for unit in mine])
        parts = views(arrived, [unit.held_by(member) for member in members for unit in mine])
        places = [
            whole[tuple(slice(span.start, span.stop) for span in unit.boxes[member])]
            for member in members
            for unit, whole in zip(mine, wholes, strict=True)
        ]
        _copy(places, parts)
        work(mine, joined)
        _copy(parts, places)
        dist.all_to_all_single(flat, arrived, sent, received, self._members)


def _dealt(units: list[MuonWorkItem], owners: int) -> Iterator[list[list[MuonWorkItem]]]:
    """The dearest first, each to the owner with least to do, until that one's hands are full."""
    left = sorted(units, key=lambda unit: (unit.cost, unit.kind), reverse=True)[::-1]
    while left:
        hands: list[list[MuonWorkItem]] = [[] for _ in range(owners)]
        loads = [(0, owner, 0) for owner in range(owners)]
        while left:
            (cost, owner, size) = loads[0]
            unit = left[-1]
            if size and size + unit.size > ELEMENTS_AT_ONCE:
                break
            hands[owner].append(left.pop())
            heapq.heapreplace(
                loads, (cost + unit.cost * unit.matrices.stacked, owner, size + unit.size)
            )
        yield hands


def _buckets(units: Iterable[MuonWorkItem], member: int) -> Iterator[list[MuonWorkItem]]:
    bucket: list[MuonWorkItem] = []
    size = 0
    for unit in sorted(units, key=lambda unit: unit.kind):
        held = math.prod(unit.held_by(member))
        if bucket and size + held > ELEMENTS_AT_ONCE:
            yield bucket
            bucket = []
            size = 0
        bucket.append(unit)
        size += held
    yield bucket


def build_muon_groups(
    held: Mapping[str, tuple[Tensor, int, StackShape]], mesh: Mesh
) -> list[MuonGroup]:
    """From each parameter with its group and its matrices. All ranks call this together."""
    layout = mesh.layout
    teams = {}
    for name, (parameter, _, matrices) in held.items():
        cuts = tuple(_cuts(parameter))
        family = EXPERT_AXES[1:] if "expert" in cuts else STAGE_AXES
        others = tuple(axis for axis in family if axis not in cuts and getattr(layout, axis) > 1)
        teams[name] = () if _is_whole_here(parameter, matrices) else cuts, others
    # The first rank of a stage speaks for it.
    by_stage = mesh.all_gather_object(teams if mesh.rank % layout.stage_ranks == 0 else {})
    groups = _groups.setdefault(mesh, {(): None})
    for axes in sorted({axes for theirs in by_stage for pair in theirs.values() for axes in pair}):
        if axes not in groups:
            is_all = len(layout.groups(axes)) == 1
            groups[axes] = dist.group.WORLD if is_all else mesh.new_group(*axes)
    crews: dict[Any, MuonGroup] = {}
    for name in sorted(held):
        # Stages that share a weight must round alike, so they put it in the same batch.
        stages = tuple(name in theirs for theirs in by_stage[:: layout.stage_ranks])
        crew = crews.setdefault((teams[name], stages), MuonGroup(*(groups[a] for a in teams[name])))
        crew.add(*held[name], mesh)
    return list(crews.values())
