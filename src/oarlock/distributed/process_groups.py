"""Starts `torch.distributed`, and creates the process groups of a run.

`init_distributed` connects the ranks through a store and creates the default group. The store is a
file if Oarlock's launcher has started all ranks on one host, and a TCP server otherwise.
`ProcessGroupPool` creates every other group, and reuses those of earlier runs in the same process.
"""

import atexit
import contextlib
import os
import socket
import time
import weakref
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

from oarlock import compat
from oarlock.distributed import launchers, objects
from oarlock.errors import InputError, OarlockError

_LOOPBACK_ADDRESS = "127.0.0.1"


def get_world_size() -> int:
    """Returns the number of ranks in the job, also before `torch.distributed` is initialised."""
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if launchers.is_launched_rank() else 1


def init_distributed(device: torch.device, timeout: timedelta) -> None:
    """Creates the default process group, unless there is one already.

    The group lasts as long as the process, because sharded weights outlive the training loop. It
    always has gloo for tensors on the host, and on an accelerator that device's backend too.
    """
    if dist.is_initialized():
        return
    size = get_world_size()
    rank = int(os.environ["RANK"]) if size > 1 else 0
    if size == 1 or launchers.STORE_FILE in os.environ:
        store = _open_local_store(size, timeout)
    else:
        store = _open_tcp_store(rank, size, timeout)
    is_cpu = device.type == "cpu"
    if is_cpu:
        backend = "gloo"
    else:
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    dist.init_process_group(
        backend,
        store=store,
        rank=rank,
        world_size=size,
        timeout=timeout,
        device_id=None if is_cpu else device,
    )
    atexit.register(_destroy_default_group)


def _destroy_default_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _open_local_store(size: int, timeout: timedelta) -> dist.Store:
    """Returns a store for ranks that are all on this host. It opens no port."""
    use_loopback_interface()
    file = os.environ.get(launchers.STORE_FILE)
    store = dist.FileStore(file, size) if file and size > 1 else dist.HashStore()
    store.set_timeout(timeout)
    return store


def _open_tcp_store(rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Connects to the store at `MASTER_ADDR`, which rank 0 serves unless a launcher does."""
    env = os.environ
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if not env.get(name)]
    if missing:
        raise InputError(
            f"This is rank {rank} of {size}, but the environment has no {' or '.join(missing)}. "
            "They say where the ranks meet: a host that has rank 0, and a free port there."
        )
    host = env["MASTER_ADDR"]
    port = int(env["MASTER_PORT"])
    if env.get("LOCAL_WORLD_SIZE"):
        is_one_host = int(env["LOCAL_WORLD_SIZE"]) == size
    else:
        # "localhost" proves nothing, because some operators give it to the first of many pods.
        is_one_host = host == _LOOPBACK_ADDRESS
    if is_one_host and "GLOO_SOCKET_IFNAME" not in env:
        use_loopback_interface()

    launcher_serves = launchers.ROUND in env or env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    try:
        if rank == 0 and not launcher_serves:
            store = start_store_server(host, port, timeout, is_one_host)
        else:
            store = dist.TCPStore(host, port, timeout=timeout)
    except (OSError, dist.DistError) as error:
        raise OarlockError(
            f"Rank {rank} cannot meet the others at {host}:{port}: {error}"
        ) from None
    prefix = env.get(launchers.ROUND) or _agree_on_prefix(store, rank, size, timeout)
    return dist.PrefixStore(prefix, store)


def _agree_on_prefix(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """Returns a key prefix that is the same on all ranks, and new after a restart.

    torchrun's store outlives restarts, and still holds the addresses of the dead workers.
    torchrun's count of restarts cannot serve as the prefix, because the count differs between
    hosts. So rank 0 picks the prefix. Every other rank takes a ticket number from a counter in the
    store, and rank 0 writes the prefix under a key with that number.
    """

    def increment(counter: str) -> int:
        return store.add(f"oarlock/{counter}", 1)

    def read(counter: str) -> int:
        return store.add(f"oarlock/{counter}", 0)

    if rank != 0:
        ticket = increment("tickets")
        prefix = store.get(f"oarlock/answer/{ticket}").decode()
        increment(f"arrived/{prefix}")
        return prefix

    prefix = f"round{increment('rounds')}"
    deadline = time.monotonic() + timeout.total_seconds()
    while True:
        arrived = read(f"arrived/{prefix}") + 1
        if arrived >= size:
            return prefix
        for _ in range(read("tickets") - read("answered")):
            ticket = increment("answered")
            store.set(f"oarlock/answer/{ticket}", prefix)
        if time.monotonic() > deadline:
            raise OarlockError(f"Only {arrived} of {size} ranks have come within timeout.start.")
        time.sleep(0.01)


def start_store_server(host: str, port: int, timeout: timedelta, is_local: bool) -> dist.TCPStore:
    """Starts a `TCPStore` server on `port`.

    `is_local` says that all ranks are on this host. If so, and `host` is a loopback address, the
    server listens on loopback alone, and other hosts cannot reach it. Otherwise it listens on every
    interface. The socket is opened here because PyTorch's server would always do the latter.
    """
    loopback_only = is_local and host in (_LOOPBACK_ADDRESS, "localhost")
    is_dual_stack = not loopback_only and socket.has_dualstack_ipv6()
    listener = socket.create_server(
        (_LOOPBACK_ADDRESS if loopback_only else "", port),
        family=socket.AF_INET6 if is_dual_stack else socket.AF_INET,
        backlog=socket.SOMAXCONN,
        dualstack_ipv6=is_dual_stack,
    )
    return dist.TCPStore(
        _LOOPBACK_ADDRESS,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def use_loopback_interface() -> None:
    """Makes gloo and NCCL open their sockets on the loopback interface."""
    names = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
    if names:
        os.environ["GLOO_SOCKET_IFNAME"] = names[0]
        os.environ["NCCL_SOCKET_IFNAME"] = names[0]


def interface_towards(address: str) -> str | None:
    """Returns the name of the network interface by which this host reaches an IPv4 address."""
    import fcntl

    get_address = 0x8915  # SIOCGIFADDR, on Linux.
    with socket.socket(type=socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
        probe.connect((address, 9))  # Connecting a UDP socket chooses a route, and sends nothing.
        own_address = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, get_address, name.encode().ljust(64, b"\0"))
                if reply[20:24] == own_address:
                    return name
    return None


@dataclass(frozen=True)
class _Partition:
    """A set of disjoint process groups that all ranks have created in one call.

    Attributes:
        number: Identifies the partition, and is the same on every rank.
        members: The ranks of each group.
        backend: The backend that was asked for, or None for the default one.
        group: This rank's group. It is None on a rank that is in none of the groups.
    """

    number: int
    members: list[list[int]]
    backend: str | None
    group: dist.ProcessGroup


@dataclass
class _JobPartitions:
    """Counts the `_Partition`s that this process has created, and holds the ones not in use."""

    created: int = 0
    idle: dict[int, _Partition] = field(default_factory=dict)


# The key is the job's default group, because destroying the default group destroys every other
# process group too.
_partitions_by_job = weakref.WeakKeyDictionary[dist.ProcessGroup, _JobPartitions]()


class ProcessGroupPool:
    """Hands out the process groups of one run, reusing those that earlier runs have released.

    A group costs sockets, threads and, under NCCL, device memory. It cannot be destroyed when its
    run ends, because the model outlives the loop and still uses it. So the next run in this process
    reuses the group.

    All ranks must construct the pool together, and ask for the same groups in the same order.
    """

    def __init__(self, timeout: timedelta) -> None:
        assert dist.group.WORLD is not None
        self._timeout = timeout
        self._job = _partitions_by_job.setdefault(dist.group.WORLD, _JobPartitions())
        self._in_use: list[_Partition] = []
        self._spare = [self._job.idle.pop(number) for number in self._idle_on_all_ranks()]

    def _idle_on_all_ranks(self) -> list[int]:
        """Returns the numbers of the partitions that every rank has released.

        The ranks have to compare, because an earlier run may have failed on only some of them.
        """
        if not self._job.created:
            return []
        idle = objects.all_gather_object(set(self._job.idle), dist.group.WORLD)
        return sorted(set.intersection(*idle))

    def acquire(self, members: list[list[int]], backend: str | None = None) -> dist.ProcessGroup:
        """Returns this rank's process group, which no other caller gets until `release`.

        Args:
            members: The global ranks of each of several disjoint groups, as in `[[0, 1], [2, 3]]`.
            backend: The groups' backend, or None for that of the default group.
        """
        partition = self._take_spare(members, backend)
        if partition is None:
            group, _ = dist.new_subgroups_by_enumeration(members, self._timeout, backend=backend)
            partition = _Partition(self._job.created, members, backend, group)
            self._job.created += 1
        elif partition.group is not None:
            compat.set_timeout(partition.group, self._timeout)
        self._in_use.append(partition)
        return partition.group

    def _take_spare(self, members: list[list[int]], backend: str | None) -> _Partition | None:
        for partition in self._spare:
            if partition.members == members and partition.backend == backend:
                self._spare.remove(partition)
                return partition
        return None

    def release(self) -> None:
        """Offers the groups to later runs. No collective may be unfinished in any of them."""
        for partition in self._in_use + self._spare:
            self._job.idle[partition.number] = partition
        self._in_use = []
        self._spare = []
