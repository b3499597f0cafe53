"""Makes a run's process groups, and keeps them for later runs in the same processes.

A group costs sockets, threads and, under NCCL, device memory. It cannot be destroyed when its run
ends, because the model outlives the loop and still uses it. So the next run takes it over.
"""

import weakref
from dataclasses import dataclass, field
from datetime import timedelta

import torch.distributed as dist

from oarlock import compat
from oarlock.mesh import objects


@dataclass(frozen=True)
class _Partition:
    """Disjoint groups that all ranks have made together."""

    number: int
    """The same on every rank."""
    members: list[list[int]]
    backend: str | None
    group: dist.ProcessGroup
    """This rank's. It is None on a rank that is in none of them."""


@dataclass
class _Pool:
    made: int = 0
    idle: dict[int, _Partition] = field(default_factory=dict)


# By the job's default group, with which all the others are destroyed.
_pools = weakref.WeakKeyDictionary[dist.ProcessGroup, _Pool]()


class ProcessGroups:
    """The groups of one run. All ranks construct it together, and ask for the same groups."""

    def __init__(self, timeout: timedelta) -> None:
        assert dist.group.WORLD is not None
        self._timeout = timeout
        self._pool = _pools.setdefault(dist.group.WORLD, _Pool())
        self._in_use: list[_Partition] = []
        self._spare = [self._pool.idle.pop(number) for number in self._idle_on_all_ranks()]

    def _idle_on_all_ranks(self) -> list[int]:
        """Returns the partitions' numbers. An earlier run may have failed on only some ranks."""
        if not self._pool.made:
            return []
        idle = objects.all_gather(set(self._pool.idle), dist.group.WORLD)
        return sorted(set.intersection(*idle))

    def acquire(self, members: list[list[int]], backend: str | None = None) -> dist.ProcessGroup:
        """Returns this rank's group among `members`, which nothing else in any open run has."""
        alike = (p for p in self._spare if p.members == members and p.backend == backend)
        if partition := next(alike, None):
            self._spare.remove(partition)
            if partition.group is not None:
                compat.set_timeout(partition.group, self._timeout)
        else:
            group, _ = dist.new_subgroups_by_enumeration(members, self._timeout, backend=backend)
            partition = _Partition(self._pool.made, members, backend, group)
            self._pool.made += 1
        self._in_use.append(partition)
        return partition.group

    def release(self) -> None:
        """Offers the groups to later runs. No collective may be unfinished in any of them."""
        self._pool.idle |= {p.number: p for p in self._in_use + self._spare}
        self._in_use = []
        self._spare = []
