"""The `Mesh`, which gives a rank its device, its position in the layout and its process groups.

The mesh also has the collectives on Python objects with which the engine keeps the ranks in step.
The collectives on activations, which layers call, are in `distributed.collectives`.
"""

import contextlib
import copy
import functools
import math
import socket
import zlib
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock import compat, wire
from oarlock.cpu import shared_memory
from oarlock.cpu.collective_routing import CollectiveRouter, route_through_shared_memory
from oarlock.cpu.shared_memory import SharedMemoryCommunicator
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

# Collectives time out this much later than the watchdog, which can say which rank is behind.
_WATCHDOG_HEAD_START_SECONDS = 60


class Mesh:
    """One rank's view of a job's layout, with collectives over all ranks.

    With several ranks, the constructor initialises `torch.distributed`. Every method that creates a
    group or runs a collective has to be called by all ranks, in the same order. With one rank the
    collectives return at once, and no process group is created unless `device_mesh` is called.

    Attributes:
        layout: The number of ranks along each axis.
        device: This rank's device.
        size: The number of ranks in the job.
        rank: This process's global rank.
        coordinates: This rank's index along each axis, as in `coordinates["pipeline"]`.
        data_rank: This rank's data-parallel index, which says which part of each batch it gets.
        host_group: A gloo group of all ranks, or None with one rank. It carries Python values,
            because a collective on it does not wait for the device's queued work.
    """

    def __init__(self, settings: Settings) -> None:
        self.layout = Layout.fit(settings.mesh, get_world_size())
        self.device = select_device(settings.runtime.device)
        self.size = self.layout.ranks
        longest = max(settings.timeout.start, settings.timeout.step)
        self._timeout = timedelta(seconds=min(longest, 1e9) + _WATCHDOG_HEAD_START_SECONDS)
        if self.size > 1:
            init_distributed(self.device, self._timeout)
        self.rank = dist.get_rank() if self.size > 1 else 0
        self.coordinates = self.layout.coordinates(self.rank)
        replica = self.coordinates["replicate"]
        self.data_rank = replica * self.layout.shard + self.coordinates["shard"]
        self._device_meshes: dict[tuple[str, ...], DeviceMesh] = {}
        self.host_group = self.new_host_group() if self.size > 1 else None
        self._settings = settings
        self._router: CollectiveRouter | None = None

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    @contextlib.contextmanager
    def configure_process(self) -> Iterator[None]:
        """Sets the process up for the run, and restores it afterwards. All ranks enter together.

        It applies the process-wide PyTorch settings, and routes the collectives of CPU ranks
        through shared memory. On exit, it releases the run's process groups, so that a later run in
        this process can reuse them.
        """
        with contextlib.ExitStack() as restore:
            restore.enter_context(apply_process_settings(self._settings, self.device))
            is_shared = self.device.type == "cpu" and self._settings.runtime.cpu.shared_memory
            if is_shared and self.size > 1:
                routing = route_through_shared_memory(
                    objects.all_gather_object,
                    timeout=self._timeout.total_seconds(),
                    spins=has_a_core_for_each_rank(),
                )
                self._router = restore.enter_context(routing)
                restore.callback(setattr, self, "_router", None)
            restore.push(self._release_groups)
            yield

    # Process groups

    @functools.cached_property
    def _pool(self) -> ProcessGroupPool:
        return ProcessGroupPool(self._timeout)

    def _release_groups(self, error: type[BaseException] | None, *_: object) -> None:
        """Frees the process groups for reuse, unless an error may have cut a collective short."""
        has_groups = "_pool" in vars(self)
        if has_groups and error in (None, GeneratorExit):
            self._pool.release()

    def new_group(self, *axes: str) -> dist.ProcessGroup:
        """Returns a new group of the ranks that differ from this one only along these axes."""
        return self.new_group_among(self.layout.groups(axes))

    def new_group_among(self, groups: list[list[int]]) -> dist.ProcessGroup:
        """Creates disjoint groups with the job's timeout, and returns the one with this rank."""
        return self._pool.acquire(groups)

    def new_group_with_info(self, *axes: str) -> tuple[dist.ProcessGroup, GroupInfo]:
        """Returns `new_group(*axes)`, together with its description for use inside a model."""
        group = self.new_group(*axes)
        return group, GroupInfo(group.size(), group.rank(), group.group_name)

    def new_host_group(self, *axes: str) -> dist.ProcessGroup:
        """Returns a new gloo group over these axes, or over all ranks if no axis is given."""
        groups = self.layout.groups(axes) if axes else [list(range(self.size))]
        return self._pool.acquire(groups, backend="gloo")

    def device_mesh(self, *axes: str) -> "DeviceMesh":
        """Returns PyTorch's `DeviceMesh` over these axes, which must be of one family.

        The first call for a family (see `distributed.layout`) creates the groups of all its axes,
        so all ranks have to make that call together.
        """
        from torch.distributed.device_mesh import DeviceMesh

        init_distributed(self.device, self._timeout)
        family = axis_family(axes)
        if family not in self._device_meshes:
            # An axis of one rank is left out unless FSDP will need it, because groups cost memory.
            names = tuple(
                axis for axis in family if getattr(self.layout, axis) > 1 or axis.endswith("shard")
            )
            shape = tuple(getattr(self.layout, axis) for axis in names)
            # `init_device_mesh` would split NCCL's default group. Up to torch 2.13 it names each
            # new group by how many groups the rank is already in, and so hangs if that number
            # differs between ranks.
            self._device_meshes[family] = DeviceMesh.from_group(
                [self._group_along(axis) for axis in names],
                self.device.type,
                torch.arange(math.prod(shape), device="cpu").view(shape),
                mesh_dim_names=names,
            )
        return self._device_meshes[family][axes]

    def _group_along(self, axis: str) -> dist.ProcessGroup:
        """Returns a group for one axis of a device mesh.

        An axis that has all ranks gets the default group, which saves a communicator.
        """
        world = dist.group.WORLD
        if world is None or getattr(self.layout, axis) < self.size:
            return self.new_group(axis)
        compat.set_timeout(world, self._timeout)
        return world

    def group_info(self, axis: str) -> GroupInfo:
        """Describes the device mesh's group along the axis, for `distributed.collectives`."""
        if getattr(self.layout, axis) == 1:
            return GroupInfo()
        group = self.device_mesh(axis).get_group()
        return GroupInfo(group.size(), group.rank(), group.group_name)

    def make_dtensor(self, axis: str, local: Tensor, shape: torch.Size, dim: int) -> Tensor:
        """Wraps this rank's shard in a DTensor of `shape`, whose `dim` is sharded over the axis."""
        from torch.distributed.tensor import DTensor, Shard

        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(
            local, self.device_mesh(axis), [Shard(dim)], shape=shape, stride=stride
        )

    def uses_shared_memory(self, group: dist.ProcessGroup | None) -> bool:
        """Returns whether the group's blocking collectives go through shared memory.

        If so, a blocking collective is far cheaper than an asynchronous one. All ranks of the group
        have to ask together.
        """
        return self._communicator_for(group) is not None

    def _communicator_for(self, group: dist.ProcessGroup | None) -> SharedMemoryCommunicator | None:
        if self._router is None or group is None:
            return None
        return self._router.communicator_for(group)

    def copy_for_thread(self) -> "Mesh":
        """Returns a copy of the mesh, on which another thread can run the object collectives.

        Two threads cannot share a process group, so the copy gets a new `host_group`.
        """
        mesh = copy.copy(self)
        mesh.host_group = self.new_host_group() if self.size > 1 else None
        return mesh

    # Collectives over all ranks

    def all_reduce_scalars(self, values: Sequence[Scalar]) -> Sequence[Scalar]:
        """Sums each scalar over all ranks, in one collective that does not wait for the device."""
        if scalars.is_free_to_read(self.device):
            if self.size == 1:
                return values
            if self.uses_shared_memory(self.host_group):
                by_rank = self.all_gather_object([float(value) for value in values])
                return [sum(terms) for terms in zip(*by_rank, strict=True)]
        vector = scalars.stack(values, self.device)
        if self.size > 1:
            dist.all_reduce(vector)
        return scalars.unstack(vector)

    def all_gather_object(self, value: Value) -> list[Value]:
        """Returns every rank's value, in the order of the ranks. The values travel on the host."""
        if self.size == 1:
            return [value]
        return self._all_gather_in(self.host_group, value)

    def all_gather_distinct(
        self, value: Value, host_group: dist.ProcessGroup | None = None
    ) -> list[Value]:
        """Returns the different values that all ranks, or those of a host group, have.

        Where the ranks mostly agree, this is cheap enough for every step of a large job: they
        first compare hashes, in a number of exchanges that grows with the logarithm of the ranks.
        """
        group = host_group or self.host_group
        if group is None:
            return [value]
        text = repr(value).encode()
        communicator = self._communicator_for(group)
        if communicator is None:
            is_same = objects.equal_on_all_ranks([zlib.crc32(text)], group)[0]
        else:
            is_same = all(
                each == text for each in shared_memory.all_gather_bytes(communicator, text)
            )
        if is_same:
            return [value]
        by_text = {repr(each): each for each in self._all_gather_in(group, value)}
        return list(by_text.values())

    def _all_gather_in(self, host_group: dist.ProcessGroup | None, value: Value) -> list[Value]:
        communicator = self._communicator_for(host_group)
        if communicator is None:
            return objects.all_gather_object(value, host_group)
        content = wire.to_bytes(value, "What the ranks exchange")
        by_rank = shared_memory.all_gather_bytes(communicator, content)
        return [wire.from_bytes(theirs) for theirs in by_rank]

    def broadcast_object(self, value: Value) -> Value:
        """Returns rank 0's value on every rank."""
        return objects.broadcast_object(value, self.host_group) if self.size > 1 else value

    def gather_object(self, value: Value) -> list[Value]:
        """Returns every rank's value on rank 0, and an empty list on the other ranks."""
        return objects.gather_object(value, self.host_group) if self.size > 1 else [value]

    def scatter_object(self, values: list[Value]) -> Value:
        """Returns this rank's item of the list that rank 0 passes."""
        return objects.scatter_object(values, self.host_group) if self.size > 1 else values[0]

    def try_barrier(self, seconds: float) -> bool:
        """Waits for all ranks, and returns False if some have not arrived within `seconds`."""
        try:
            if self.size > 1:
                dist.monitored_barrier(self.host_group, timedelta(seconds=seconds))
        except RuntimeError:
            return False
        return True

    @contextlib.contextmanager
    def sync_errors(self) -> Iterator[None]:
        """Waits for all ranks to run the body, and raises on all if any raised an `OarlockError`.

        A rank that failed raises its own error, and the others raise that of the lowest failed
        rank. Any other exception passes straight through, without the wait.
        """
        own_error = None
        try:
            yield
        except OarlockError as error:
            own_error = error
        errors = [error for error in self.all_gather_object(own_error) if error is not None]
        if errors:
            raise own_error or errors[0]

    def run_on_main(self, action: Callable[[], Value]) -> Value:
        """Calls `action` on rank 0, and gives every rank its result or its `OarlockError`."""
        with self.sync_errors():
            result: Any = action() if self.is_main else None
        return self.broadcast_object(result)

    def run_local_main_first(self, action: Callable[[], None] | None) -> None:
        """Calls `action` on one rank of each host, and afterwards on the host's other ranks.

        That way only one rank downloads or fills a cache, and the other ranks find it ready. A rank
        that has nothing to do passes None, but still has to make this call.
        """
        hosts = self.all_gather_object(None if action is None else socket.gethostname())
        is_first = hosts.index(hosts[self.rank]) == self.rank
        with self.sync_errors():
            if action is not None and is_first:
                action()
        with self.sync_errors():
            if action is not None and not is_first:
                action()
