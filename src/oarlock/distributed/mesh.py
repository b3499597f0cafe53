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
from oarlock.cpu.collective_routing import CollectiveRouter, route_through_shared_memory
from oarlock.cpu.shared_memory import SharedMemoryCommunicator, gather_objects
from oarlock.distributed import objects, scalars
from oarlock.distributed.collectives import GroupInfo
from oarlock.distributed.devices import (
    apply_process_settings,
    has_a_core_for_each_rank,
    select_device,
)
from oarlock.distributed.layout import Layout, axis_family
from oarlock.distributed.process_groups import ProcessGroupPool, get_world_size, init_distributed
from oarlock.distributed.scalars import Scalar
from oarlock.errors import OarlockError
from oarlock.settings import Settings

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Value = TypeVar("Value")

# The watchdog must come first, because it can say which rank is behind.
_SECONDS_FOR_THE_WATCHDOG = 60


class Mesh:
    """With one rank every collective here does nothing, and no process group is made."""

    def __init__(self, settings: Settings) -> None:
        self.layout = Layout.fit(settings.mesh, get_world_size())
        self.device = select_device(settings.runtime.device)
        self.size = self.layout.ranks
        longest = max(settings.timeout.start, settings.timeout.step)
        self._patience = timedelta(seconds=min(longest, 1e9) + _SECONDS_FOR_THE_WATCHDOG)
        if self.size > 1:
            init_distributed(self.device, self._patience)
        self.rank = dist.get_rank() if self.size > 1 else 0
        self.coordinates = self.layout.coordinates(self.rank)
        self.data_rank = (
            self.coordinates["replicate"] * self.layout.shard + self.coordinates["shard"]
        )
        self._device_meshes: dict[tuple[str, ...], DeviceMesh] = {}
        # For what the host must know: waiting on this group is not waiting for the device.
        self.host_group = self.new_host_group() if self.size > 1 else None
        self._settings = settings
        self._routes: CollectiveRouter | None = None

    @contextlib.contextmanager
    def configure_process(self) -> Iterator[None]:
        """Sets the process up for the run, and back afterwards. All ranks enter together."""
        with contextlib.ExitStack() as restore:
            restore.enter_context(apply_process_settings(self._settings, self.device))
            is_shared = self.device.type == "cpu" and self._settings.runtime.cpu.shared_memory
            if is_shared and self.size > 1:
                how = self._patience.total_seconds(), has_a_core_for_each_rank()
                self._routes = restore.enter_context(route_through_shared_memory(*how))
                restore.callback(setattr, self, "_routes", None)
            restore.push(self._release_groups)
            yield

    @functools.cached_property
    def _groups(self) -> ProcessGroupPool:
        return ProcessGroupPool(self._patience)

    def _release_groups(self, error: type[BaseException] | None, *_: object) -> None:
        """Leaves them to the next run, unless an error may have cut a collective short."""
        if error in (None, GeneratorExit) and "_groups" in vars(self):
            self._groups.release()

    def uses_shared_memory(self, group: dist.ProcessGroup | None) -> bool:
        """If so, a collective that blocks is far cheaper than one that does not. Ask together."""
        return self._room_of(group) is not None

    def _room_of(self, group: dist.ProcessGroup | None) -> SharedMemoryCommunicator | None:
        return self._routes.communicator_for(group) if self._routes and group else None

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

    def new_group_with_info(self, *axes: str) -> tuple[dist.ProcessGroup, GroupInfo]:
        group = self.new_group(*axes)
        return group, GroupInfo(group.size(), group.rank(), group.group_name)

    def device_mesh(self, *axes: str) -> "DeviceMesh":
        """All ranks ask together, the first time that any needs one of these axes' family."""
        from torch.distributed.device_mesh import DeviceMesh

        init_distributed(self.device, self._patience)
        family = axis_family(axes)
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

    def group_info(self, axis: str) -> GroupInfo:
        if getattr(self.layout, axis) == 1:
            return GroupInfo()
        group = self.device_mesh(axis).get_group()
        return GroupInfo(group.size(), group.rank(), group.group_name)

    def make_dtensor(self, axis: str, mine: Tensor, shape: torch.Size, dim: int) -> Tensor:
        """A DTensor of this shape, split along `dim` over the axis."""
        from torch.distributed.tensor import DTensor, Shard

        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(
            mine, self.device_mesh(axis), [Shard(dim)], shape=shape, stride=stride
        )

    def all_reduce_scalars(self, mine: Sequence[Scalar]) -> Sequence[Scalar]:
        """Each over all ranks, in one collective on the device."""
        if scalars.is_free_to_read(self.device):
            if self.size == 1:
                return mine
            if self.uses_shared_memory(self.host_group):
                return list(
                    map(sum, zip(*self.all_gather_object(list(map(float, mine))), strict=True))
                )
        together = scalars.stack(mine, self.device)
        if self.size > 1:
            dist.all_reduce(together)
        return scalars.unstack(together)

    def all_gather_object(self, value: Value) -> list[Value]:
        """Every rank's value, by way of the host."""
        if room := self._room_of(self.host_group):
            return gather_objects(room, value)
        return objects.all_gather_object(value, self.host_group) if self.size > 1 else [value]

    def broadcast_object(self, value: Value) -> Value:
        return objects.broadcast_object(value, self.host_group) if self.size > 1 else value

    def gather_object(self, value: Value) -> list[Value]:
        """Empty on the other ranks."""
        return objects.gather_object(value, self.host_group) if self.size > 1 else [value]

    def scatter_object(self, values: list[Value]) -> Value:
        """This rank's, of the values that the first rank has."""
        return objects.scatter_object(values, self.host_group) if self.size > 1 else values[0]

    def copy_for_thread(self) -> "Mesh":
        """A twin whose collectives on the host are independent of this one's."""
        twin = copy.copy(self)
        twin.host_group = self.new_host_group() if self.size > 1 else None
        return twin

    def try_barrier(self, seconds: float) -> bool:
        """A barrier that gives up."""
        try:
            if self.size > 1:
                dist.monitored_barrier(self.host_group, timedelta(seconds=seconds))
        except RuntimeError:
            return False
        return True

    @contextlib.contextmanager
    def sync_errors(self) -> Iterator[None]:
        """Waits for all ranks to run the body. A named error on any of them is raised on all."""
        mine = None
        try:
            yield
        except OarlockError as error:
            mine = error
        first = next(filter(None, self.all_gather_object(mine)), None)
        if first is not None:
            raise mine or first

    def run_on_main(self, action: Callable[[], Value]) -> Value:
        """The first rank acts, and all get its result or its named error."""
        with self.sync_errors():
            result: Any = action() if self.is_main else None
        return self.broadcast_object(result)

    def run_local_main_first(self, action: Callable[[], None] | None) -> None:
        """On each host one rank acts before the others, so that it alone fills caches."""
        hosts = self.all_gather_object(action and socket.gethostname())
        is_first = hosts.index(hosts[self.rank]) == self.rank
        for is_turn in (is_first, not is_first):
            with self.sync_errors():
                if action and is_turn:
                    action()
