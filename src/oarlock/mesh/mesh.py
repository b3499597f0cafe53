"""This rank's place in the layout, and its process groups."""

import contextlib
import copy
import functools
import math
import socket
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock import compat
from oarlock.errors import OarlockError
from oarlock.mesh import figures, objects
from oarlock.mesh.collectives import Team
from oarlock.mesh.devices import claim_device, has_a_core_for_each_rank, process_switches
from oarlock.mesh.figures import Figure
from oarlock.mesh.groups import ProcessGroups
from oarlock.mesh.layout import Layout, family_of
from oarlock.mesh.meeting import job_size, join_job
from oarlock.mesh.shared_memory.collectives import gather_objects
from oarlock.mesh.shared_memory.room import Room
from oarlock.mesh.shared_memory.routing import Routes, through_shared_memory
from oarlock.settings import Settings

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Value = TypeVar("Value")

# The watchdog must come first, because it can say which rank is behind.
_SECONDS_FOR_THE_WATCHDOG = 60


class Mesh:
    """With one rank every collective here does nothing, and no process group is made."""

    def __init__(self, settings: Settings) -> None:
        self.layout = Layout.fit(settings.mesh, job_size())
        self.device = claim_device(settings.runtime.device)
        self.size = self.layout.ranks
        longest = max(settings.timeout.start, settings.timeout.step)
        self._patience = timedelta(seconds=min(longest, 1e9) + _SECONDS_FOR_THE_WATCHDOG)
        if self.size > 1:
            join_job(self.device, self._patience)
        self.rank = dist.get_rank() if self.size > 1 else 0
        self.place = self.layout.coordinates(self.rank)
        self.data_rank = self.place["replicate"] * self.layout.shard + self.place["shard"]
        self._device_meshes: dict[tuple[str, ...], DeviceMesh] = {}
        # For what the host must know: waiting on this group is not waiting for the device.
        self.host = self.new_host_group() if self.size > 1 else None
        self._settings = settings
        self._routes: Routes | None = None

    @contextlib.contextmanager
    def tuned(self) -> Iterator[None]:
        """Sets the process up for the run, and back afterwards. All ranks enter together."""
        with contextlib.ExitStack() as restore:
            restore.enter_context(process_switches(self._settings, self.device))
            is_shared = self.device.type == "cpu" and self._settings.runtime.cpu.shared_memory
            if is_shared and self.size > 1:
                how = self._patience.total_seconds(), has_a_core_for_each_rank()
                self._routes = restore.enter_context(through_shared_memory(*how))
                restore.callback(setattr, self, "_routes", None)
            restore.push(self._release_groups)
            yield

    @functools.cached_property
    def _groups(self) -> ProcessGroups:
        return ProcessGroups(self._patience)

    def _release_groups(self, error: type[BaseException] | None, *_: object) -> None:
        """Leaves them to the next run, unless an error may have cut a collective short."""
        if error in (None, GeneratorExit) and "_groups" in vars(self):
            self._groups.release()

    def shares_memory(self, group: dist.ProcessGroup | None) -> bool:
        """If so, a collective that blocks is far cheaper than one that does not. Ask together."""
        return self._room_of(group) is not None

    def _room_of(self, group: dist.ProcessGroup | None) -> Room | None:
        return self._routes.room_of(group) if self._routes and group else None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def new_host_group(self, *axes: str) -> dist.ProcessGroup:
        """A gloo group of its own, over these axes or over all ranks."""
        groups = self.layout.groups(axes) if axes else [list(range(self.size))]
        return self._groups.acquire(groups, backend="gloo")

    def new_group(self, *axes: str) -> dist.ProcessGroup:
        """The ranks that differ from this one only along these axes. All ranks ask together."""
        return self.new_group_among(self.layout.groups(axes))

    def new_group_among(self, groups: list[list[int]]) -> dist.ProcessGroup:
        """The one of these that has this rank, with the job's timeout. All ranks ask together."""
        return self._groups.acquire(groups)

    def new_team(self, *axes: str) -> tuple[dist.ProcessGroup, Team]:
        group = self.new_group(*axes)
        return group, Team(group.size(), group.rank(), group.group_name)

    def device_mesh(self, *axes: str) -> "DeviceMesh":
        """All ranks ask together, the first time that any needs one of these axes' family."""
        from torch.distributed.device_mesh import DeviceMesh

        join_job(self.device, self._patience)
        family = family_of(axes)
        if family not in self._device_meshes:
            # An axis of one rank is left out unless FSDP will need it, because groups cost memory.
            kept = tuple(a for a in family if getattr(self.layout, a) > 1 or a.endswith("shard"))
            shape = tuple(getattr(self.layout, axis) for axis in kept)
            # `init_device_mesh` would split NCCL's default group. Up to torch 2.13 it names the
            # parts by how many groups a rank is in, and hangs where that differs between ranks.
            self._device_meshes[family] = DeviceMesh.from_group(
                [self._group_along(axis) for axis in kept],
                self.device.type,
                torch.arange(math.prod(shape), device="cpu").view(shape),
                mesh_dim_names=kept,
            )
        return self._device_meshes[family][axes]

    def _group_along(self, axis: str) -> dist.ProcessGroup:
        """Returns the default group for an axis that has all ranks, which saves a communicator."""
        world = dist.group.WORLD
        if world is None or getattr(self.layout, axis) < self.size:
            return self.new_group(axis)
        compat.set_timeout(world, self._patience)
        return world

    def team(self, axis: str) -> Team:
        if getattr(self.layout, axis) == 1:
            return Team()
        group = self.device_mesh(axis).get_group()
        return Team(group.size(), group.rank(), group.group_name)

    def distribute(self, axis: str, mine: Tensor, shape: torch.Size, dim: int) -> Tensor:
        """A DTensor of this shape, split along `dim` over the axis."""
        from torch.distributed.tensor import DTensor, Shard

        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(
            mine, self.device_mesh(axis), [Shard(dim)], shape=shape, stride=stride
        )

    def sum_figures(self, mine: Sequence[Figure]) -> Sequence[Figure]:
        """Each over all ranks, in one collective on the device."""
        if figures.is_free_to_read(self.device):
            if self.size == 1:
                return mine
            if self.shares_memory(self.host):
                return list(map(sum, zip(*self.gather(list(map(float, mine))), strict=True)))
        together = figures.stacked(mine, self.device)
        if self.size > 1:
            dist.all_reduce(together)
        return figures.parted(together)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, by way of the host."""
        if room := self._room_of(self.host):
            return gather_objects(room, value)
        return objects.all_gather(value, self.host) if self.size > 1 else [value]

    def from_main(self, value: Value) -> Value:
        return objects.broadcast(value, self.host) if self.size > 1 else value

    def gather_on_main(self, value: Value) -> list[Value]:
        """Empty on the other ranks."""
        return objects.gather(value, self.host) if self.size > 1 else [value]

    def scatter(self, values: list[Value]) -> Value:
        """This rank's, of the values that the first rank has."""
        return objects.scatter(values, self.host) if self.size > 1 else values[0]

    def for_another_thread(self) -> "Mesh":
        """A twin whose collectives on the host are independent of this one's."""
        twin = copy.copy(self)
        twin.host = self.new_host_group() if self.size > 1 else None
        return twin

    def meet(self, seconds: float) -> bool:
        """A barrier that gives up."""
        try:
            if self.size > 1:
                dist.monitored_barrier(self.host, timedelta(seconds=seconds))
        except RuntimeError:
            return False
        return True

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Waits for all ranks to run the body. A named error on any of them is raised on all."""
        mine = None
        try:
            yield
        except OarlockError as error:
            mine = error
        first = next(filter(None, self.gather(mine)), None)
        if first is not None:
            raise mine or first

    def on_main(self, action: Callable[[], Value]) -> Value:
        """The first rank acts, and all get its result or its named error."""
        with self.together():
            result: Any = action() if self.is_main else None
        return self.from_main(result)

    def one_rank_first(self, action: Callable[[], None] | None) -> None:
        """On each host one rank acts before the others, so that it alone fills caches."""
        hosts = self.gather(action and socket.gethostname())
        is_first = hosts.index(hosts[self.rank]) == self.rank
        for is_turn in (is_first, not is_first):
            with self.together():
                if action and is_turn:
                    action()
