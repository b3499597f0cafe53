"""How the ranks of a job find each other.

Makes a run's process groups, and keeps them for later runs in the same processes.

A group costs sockets, threads and, under NCCL, device memory. It cannot be destroyed when its run
ends, because the model outlives the loop and still uses it. So the next run takes it over.
"""

import atexit
import contextlib
import functools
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

_LOOPBACK = ("127.0.0.1", "localhost")


def get_world_size() -> int:
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if launchers.is_launched_rank() else 1


def use_loopback_interface() -> None:
    names = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
    if names:
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = names[0]


def start_store_server(host: str, port: int, timeout: timedelta, is_local: bool) -> dist.TCPStore:
    """Left to itself, PyTorch's server listens on every interface, whatever the address."""
    is_local = is_local and host in _LOOPBACK
    has_both = not is_local and socket.has_dualstack_ipv6()
    listener = socket.create_server(
        (_LOOPBACK[0] if is_local else "", port),
        family=socket.AF_INET6 if has_both else socket.AF_INET,
        backlog=socket.SOMAXCONN,
        dualstack_ipv6=has_both,
    )
    return dist.TCPStore(
        _LOOPBACK[0], port, None, True, timeout, False, master_listen_fd=listener.detach()
    )


def init_distributed(device: torch.device, patience: timedelta) -> None:
    """The job's default group lasts as long as the process: sharded weights outlive the loop."""
    if dist.is_initialized():
        return
    size = get_world_size()
    rank = int(os.environ["RANK"]) if size > 1 else 0
    store: dist.Store
    if size == 1 or launchers.STORE_FILE in os.environ:
        use_loopback_interface()
        file = os.environ.get(launchers.STORE_FILE)
        store = dist.FileStore(file, size) if file and size > 1 else dist.HashStore()
        store.set_timeout(patience)
    else:
        store = _store_on_network(rank, size, patience)
    on_host = device.type == "cpu"
    own = "" if on_host else f",{device.type}:{dist.get_default_backend_for_device(device)}"
    dist.init_process_group(
        "gloo" if on_host else f"cpu:gloo{own}",
        store=store,
        rank=rank,
        world_size=size,
        timeout=patience,
        device_id=None if on_host else device,
    )
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def _store_on_network(rank: int, size: int, patience: timedelta) -> dist.Store:
    given = os.environ
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not given.get(name)]:
        raise InputError(
            f"This is rank {rank} of {size}, but the environment has no {' or '.join(missing)}. "
            "They say where the ranks meet: a host that has rank 0, and a free port there."
        )
    host = given["MASTER_ADDR"]
    port = int(given["MASTER_PORT"])
    # Not by "localhost", which some operators give to the first of many pods.
    is_local = int(given.get("LOCAL_WORLD_SIZE") or size * (host == _LOOPBACK[0])) == size
    if is_local and "GLOO_SOCKET_IFNAME" not in given:
        use_loopback_interface()
    is_served = launchers.ROUND in given or given.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    try:
        if rank == 0 and not is_served:
            store = start_store_server(host, port, patience, is_local)
        else:
            store = dist.TCPStore(host, port, timeout=patience)
    except (OSError, dist.DistError) as error:
        raise OarlockError(
            f"Rank {rank} cannot meet the others at {host}:{port}: {error}"
        ) from None
    name = given.get(launchers.ROUND) or _new_round(store, rank, size, patience)
    return dist.PrefixStore(name, store)


def _new_round(store: dist.Store, rank: int, size: int, patience: timedelta) -> str:
    """torchrun's store outlives restarts, and still holds the dead workers' addresses.

    Its count of restarts differs between hosts, so each rank draws a ticket for rank 0 to answer.
    """
    count = functools.partial(_count, store)
    if rank:
        name = store.get(f"oarlock/answer/{count('tickets', 1)}").decode()
        count(f"arrived/{name}", 1)
        return name
    name = f"round{count('rounds', 1)}"
    end = time.monotonic() + patience.total_seconds()
    while (arrived := count(f"arrived/{name}") + 1) < size:
        for _ in range(count("tickets") - count("answered")):
            store.set(f"oarlock/answer/{count('answered', 1)}", name)
        if time.monotonic() > end:
            raise OarlockError(f"Only {arrived} of {size} ranks have come within timeout.start.")
        time.sleep(0.01)
    return name


def _count(store: dist.Store, name: str, more: int = 0) -> int:
    return store.add(f"oarlock/{name}", more)


def interface_towards(address: str) -> str | None:
    """The name of the network interface by which this host reaches an IPv4 address."""
    import fcntl

    get_address = 0x8915  # SIOCGIFADDR, on Linux.
    with socket.socket(type=socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
        probe.connect((address, 9))  # That chooses a route, and sends nothing.
        own = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                if fcntl.ioctl(probe, get_address, name.encode().ljust(64, b"\0"))[20:24] == own:
                    return name
    return None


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


class ProcessGroupPool:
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
        idle = objects.all_gather_object(set(self._pool.idle), dist.group.WORLD)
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
