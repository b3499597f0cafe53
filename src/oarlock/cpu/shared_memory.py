"""Collectives among the CPU ranks of one Linux host, through shared memory in place of gloo.

The ranks of a group map one file, in which each rank has a slot. A collective proceeds in turns:
every rank writes to its own slot, waits at a barrier, and then reads the others' slots. A tensor
that is larger than a slot takes several turns.

Callers go on using `torch.distributed`, whose operators `cpu.collective_routing` sends here.
"""

import contextlib
import ctypes
import errno
import itertools
import mmap
import os
import secrets
import socket
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock.errors import OarlockError
from oarlock.rank_waits import waits_for_ranks

if sys.platform == "linux":
    import fcntl

Value = TypeVar("Value")
ReduceFn = Callable[..., Tensor]
"""An elementwise function of two tensors that takes `out=`, such as `torch.add`."""

SLOT_BYTES = 1 << 20
"""The size of a slot. It is small enough to stay in the cache between the write and the reads."""

# The file starts with a header for each rank, in 8-byte words. A header has the rank's semaphore,
# then its `barrier` tags for even and for odd turns, and then the number of turns that it has
# finished.
_TAG_WORD = 16
_TURNS_WORD = 18
_HEADER_WORDS = 32
_HEADER_BYTES = 8 * _HEADER_WORDS

_SPIN_SECONDS = 5e-4
_NAP_SECONDS = 0.25
# Below this size, each rank reduces the whole tensor itself, which saves a barrier.
_MIN_BYTES_TO_DIVIDE_REDUCTION = 1 << 16

_ALL_REDUCE, _ALL_GATHER, _REDUCE_SCATTER, _ALL_TO_ALL = range(4)
_BYTES_TAG = -1


class AllGatherObject(Protocol):
    """Gathers a Python value from each rank of a group, by some other way than shared memory."""

    def __call__(self, value: Value, group: dist.ProcessGroup, /) -> list[Value]: ...


class SharedMemoryCommunicator:
    """The shared slots and the barrier of one process group. `open_communicator` creates it.

    Each rank has two slots, which it uses in alternate turns. A fast rank thus never overwrites
    what a slow one is still reading, and one barrier a turn is enough.

    Args:
        file: The descriptor of the shared file, which the communicator takes over.
        group: The ranks that share the file.
        timeout: The seconds to wait for another rank before raising.
        spins: Whether a rank busy-waits briefly before it sleeps, which needs a core for each rank.
    """

    def __init__(self, file: int, group: dist.ProcessGroup, timeout: float, spins: bool) -> None:
        self.rank = group.rank()
        self.size = group.size()
        self._file = file
        self._timeout = timeout
        self._spin_seconds = _SPIN_SECONDS if spins else 0
        self._global_ranks = dist.get_process_group_ranks(group)
        self._turn = 0

        slots_start = self.size * _HEADER_BYTES
        os.ftruncate(file, slots_start + 2 * self.size * SLOT_BYTES)
        memory = mmap.mmap(file, 0)
        # Each rank locks one byte of the file. The kernel releases the lock when the process ends,
        # even by a kill, which is how `_find_departed_rank` can tell that a rank has left.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self.rank)
        as_tensor = torch.frombuffer(memory, dtype=torch.uint8)
        self._slots = as_tensor[slots_start:].view(2, self.size, SLOT_BYTES)
        self._cached_views: dict[tuple[int, torch.dtype, int], tuple[Tensor, ...]] = {}
        self._words = memoryview(memory).cast("q")
        starts = range(slots_start, len(memory), SLOT_BYTES)
        self._byte_slots = [memoryview(memory)[start : start + SLOT_BYTES] for start in starts]

        addresses = [as_tensor.data_ptr() + rank * _HEADER_BYTES for rank in range(self.size)]
        semaphores = [ctypes.c_void_p(address) for address in addresses]
        self._own_semaphore = semaphores.pop(self.rank)
        self._other_semaphores = semaphores
        self._libc = ctypes.CDLL(None, use_errno=True)
        # Calls that cannot block keep the GIL, because another thread might be slow to return it.
        self._libc_with_gil = ctypes.PyDLL(None)
        if self._libc.sem_init(self._own_semaphore, 1, 0):
            raise OSError(ctypes.get_errno(), "sem_init")

    def close(self) -> None:
        """Closes the file, which tells any rank that still waits that this one has left."""
        os.close(self._file)

    def slots(self, dtype: torch.dtype, length: int) -> tuple[Tensor, ...]:
        """Returns every rank's slot for the coming turn, as a vector of `length` elements.

        Write to this rank's slot, call `barrier`, and then read any of them.
        """
        parity = self._turn % 2
        key = parity, dtype, length
        if key not in self._cached_views:
            if len(self._cached_views) > 256:  # All-to-all exchanges come in every length.
                self._cached_views.clear()
            with torch.inference_mode(False):
                self._cached_views[key] = self._slots[parity].view(dtype)[:, :length].unbind()
        return self._cached_views[key]

    def slots_as_bytes(self) -> list[memoryview]:
        """Returns every rank's slot for the coming turn, as raw bytes."""
        first = self._turn % 2 * self.size
        return self._byte_slots[first : first + self.size]

    def barrier(self, tag: int) -> None:
        """Ends the turn, and waits until every rank has written its slot.

        `tag` identifies the kind of collective, and the size and type of its tensor (see `_tag`).
        Ranks with different tags would misread each other's bytes, so a difference raises an error.
        """
        words = self._words
        tag_word = _TAG_WORD + self._turn % 2
        words[tag_word + self.rank * _HEADER_WORDS] = tag
        for semaphore in self._other_semaphores:
            self._libc_with_gil.sem_post(semaphore)
        self._turn += 1
        words[_TURNS_WORD + self.rank * _HEADER_WORDS] = self._turn
        for _ in self._other_semaphores:
            if self._libc_with_gil.sem_trywait(self._own_semaphore) != 0:
                self._wait_for_one_rank()
        for rank in range(self.size):
            if words[tag_word + rank * _HEADER_WORDS] != tag:
                raise OarlockError(
                    f"Ranks {self._global_ranks[self.rank]} and {self._global_ranks[rank]} are in "
                    "different collectives, or give them tensors of different sizes or types. All "
                    "ranks must make the same calls in the same order."
                )

    @waits_for_ranks
    def _wait_for_one_rank(self) -> None:
        """Blocks until one more rank reaches the barrier. Raises on a timeout or a lost rank."""
        try_wait = self._libc.sem_trywait
        spin_until = time.perf_counter() + self._spin_seconds
        while time.perf_counter() < spin_until:
            if try_wait(self._own_semaphore) == 0:
                return
        departed = None
        # The timeout is counted in naps, so that a job suspended by Ctrl-Z does not use it up.
        for _ in range(int(self._timeout / _NAP_SECONDS) + 1):
            seconds, fraction = divmod(time.time() + _NAP_SECONDS, 1)
            deadline = (ctypes.c_long * 2)(int(seconds), int(fraction * 1e9))
            if self._libc.sem_timedwait(self._own_semaphore, deadline) == 0:
                return
            if ctypes.get_errno() not in (errno.ETIMEDOUT, errno.EINTR):
                raise OSError(ctypes.get_errno(), "sem_timedwait")
            # The error comes one nap after a rank was found to have left, because that rank may
            # have posted the semaphore just before it left.
            if departed is not None:
                raise RuntimeError(f"Rank {departed} has left in the middle of a collective.")
            departed = self._find_departed_rank()
        raise RuntimeError(f"A collective of ranks {self._global_ranks} has timed out.")

    def _find_departed_rank(self) -> int | None:
        """Returns the global rank of a member that has left without reaching the barrier."""
        for rank in range(self.size):
            if self._words[_TURNS_WORD + rank * _HEADER_WORDS] < self._turn:
                try:
                    fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
                except OSError:  # The rank still holds its lock.
                    continue
                return self._global_ranks[rank]
        return None


def open_communicator(
    group: dist.ProcessGroup, all_gather_object: AllGatherObject, timeout: float, spins: bool
) -> SharedMemoryCommunicator | None:
    """Sets up shared memory for the group, all of whose ranks have to call this together.

    The first rank creates the file, and the others open it through `/proc`. If any rank fails, as
    happens when the group spans hosts, every rank gets None.
    """
    name = f"oarlock-{secrets.token_hex(8)}"
    file = None
    try:
        host = _host_identity()
        # A memfd has no name that a kill could leave behind, and /dev/shm does not limit its size.
        if group.rank() == 0:
            file = os.memfd_create(name)
    except (OSError, AttributeError):  # Some builds of Python have no memfd_create.
        host = None
    offers = all_gather_object((host, name, f"/proc/{os.getpid()}/fd/{file}"), group)
    _, name, path = offers[0]
    is_one_host = host is not None and all(offer[0] == host for offer in offers)

    communicator = None
    with contextlib.suppress(OSError):
        if is_one_host and name in str(Path(path).readlink()):
            if file is None:
                file = os.open(path, os.O_RDWR)
            communicator = SharedMemoryCommunicator(file, group, timeout, spins)
    if all(all_gather_object(communicator is not None, group)):
        return communicator
    if file is not None:
        os.close(file)
    return None


def _host_identity() -> tuple[str, ...]:
    """Returns a value that two processes share only if they see the same process ids and network.

    The value includes the pid and network namespaces, because containers on one host may have
    different ones.
    """
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
    namespaces = [str(Path(f"/proc/self/ns/{kind}").readlink()) for kind in ("pid", "net")]
    return socket.gethostname(), boot_id, *namespaces


def all_reduce(comm: SharedMemoryCommunicator, flat: Tensor, reduce: ReduceFn) -> None:
    """Reduces a flat tensor over the ranks, in place."""
    tag = _tag(_ALL_REDUCE, flat, flat.numel())
    for chunk in _chunks(flat, SLOT_BYTES // flat.element_size()):
        slots = comm.slots(chunk.dtype, chunk.numel())
        slots[comm.rank].copy_(chunk)
        comm.barrier(tag)
        if comm.size == 2 or chunk.nbytes < _MIN_BYTES_TO_DIVIDE_REDUCTION:
            _reduce_in_rank_order(reduce, slots, chunk)
            continue
        # Each rank reduces one part of the chunk, and shares its result in a second turn.
        results = [slot.tensor_split(comm.size) for slot in comm.slots(chunk.dtype, chunk.numel())]
        terms = [slot.tensor_split(comm.size)[comm.rank] for slot in slots]
        _reduce_in_rank_order(reduce, terms, results[comm.rank][comm.rank])
        comm.barrier(tag)
        torch.cat([parts[rank] for rank, parts in enumerate(results)], out=chunk)


def all_gather(comm: SharedMemoryCommunicator, outs: Sequence[Tensor], flat: Tensor) -> None:
    """Copies each rank's flat tensor into `outs[rank]` on every rank."""
    tag = _tag(_ALL_GATHER, flat, flat.numel())
    capacity = SLOT_BYTES // flat.element_size()
    chunked = [_chunks(tensor, capacity) for tensor in (flat, *outs)]
    for chunk, *targets in zip(*chunked, strict=True):
        slots = comm.slots(chunk.dtype, chunk.numel())
        slots[comm.rank].copy_(chunk)
        comm.barrier(tag)
        for target, slot in zip(targets, slots, strict=True):
            target.copy_(slot)


def all_gather_bytes(comm: SharedMemoryCommunicator, content: bytes) -> list[bytearray]:
    """Returns every rank's bytes, whose lengths may differ.

    It needs no tensor and no operator, so it is far quicker than a collective of gloo's.
    """
    unsent = memoryview(content)
    capacity = SLOT_BYTES - 8  # A slot starts with the number of bytes that were still unsent.
    received = [bytearray() for _ in range(comm.size)]
    while True:
        slots = comm.slots_as_bytes()
        chunk = unsent[:capacity]
        slots[comm.rank][:8] = len(unsent).to_bytes(8)
        slots[comm.rank][8 : 8 + len(chunk)] = chunk
        unsent = unsent[capacity:]
        comm.barrier(_BYTES_TAG)
        lengths = [int.from_bytes(slot[:8]) for slot in slots]
        for buffer, slot, length in zip(received, slots, lengths, strict=True):
            buffer += slot[8 : 8 + length]
        if max(lengths) <= capacity:
            return received


def reduce_scatter(
    comm: SharedMemoryCommunicator, out: Tensor, flat: Tensor, reduce: ReduceFn
) -> None:
    """Reduces a flat tensor over the ranks, and writes this rank's equal part of it to `out`."""
    tag = _tag(_REDUCE_SCATTER, flat, flat.numel())
    capacity = SLOT_BYTES // flat.element_size() // comm.size
    rows = flat.view(comm.size, out.numel())
    for target, chunk in zip(_chunks(out, capacity), _chunks(rows, capacity), strict=True):
        slots = [slot.view(chunk.shape) for slot in comm.slots(chunk.dtype, chunk.numel())]
        slots[comm.rank].copy_(chunk)
        comm.barrier(tag)
        _reduce_in_rank_order(reduce, [slot[comm.rank] for slot in slots], target)


def all_to_all(
    comm: SharedMemoryCommunicator, out: Tensor, rows: Tensor, received: list[int], sent: list[int]
) -> None:
    """Sends `sent[rank]` rows to each rank, and fills `out` with `received[rank]` from each.

    An empty list of counts means equal counts. Every rank writes all its rows to its slot, over as
    many turns as that takes, and each receiver copies out the span that is meant for it.
    """

    def element_counts(tensor: Tensor, row_counts: list[int]) -> list[int]:
        row_counts = row_counts or [len(tensor) // comm.size] * comm.size
        return [count * tensor.shape[1:].numel() for count in row_counts]

    flat = rows.view(-1)
    capacity = SLOT_BYTES // rows.element_size()
    # `bounds[sender, receiver]` is where the receiver's span starts in the sender's flat tensor.
    bounds = torch.empty(comm.size, comm.size + 1, dtype=torch.int64, device="cpu")
    own_bounds = torch.tensor([0, *itertools.accumulate(element_counts(rows, sent))], device="cpu")
    all_gather(comm, bounds.unbind(), own_bounds)
    spans = [range(starts[comm.rank], starts[comm.rank + 1]) for starts in bounds.tolist()]
    expected = element_counts(out, received)
    if [len(span) for span in spans] != expected:
        raise RuntimeError("An all-to-all expects other sizes than the ranks send.")
    targets = out.view(-1).split(expected)
    for start in range(0, int(bounds.max()), capacity):
        slots = comm.slots(flat.dtype, capacity)
        chunk = flat[start : start + capacity]
        slots[comm.rank][: len(chunk)].copy_(chunk)
        comm.barrier(_tag(_ALL_TO_ALL, flat, start))
        for target, slot, span in zip(targets, slots, spans, strict=True):
            low = max(span.start, start)
            high = min(span.stop, start + capacity)
            if low < high:
                target[low - span.start : high - span.start] = slot[low - start : high - start]


def _tag(collective: int, tensor: Tensor, length: int) -> int:
    """Packs the kind of collective, a length and the tensor's type into a tag for `barrier`."""
    return (length * 8 + collective) * 64 + tensor.element_size() * 2 + tensor.is_floating_point()


def _chunks(tensor: Tensor, capacity: int) -> Sequence[Tensor]:
    """Splits the last dimension into chunks of at most `capacity` elements."""
    return (tensor,) if tensor.shape[-1] <= capacity else tensor.split(capacity, -1)


def _reduce_in_rank_order(reduce: ReduceFn, terms: Sequence[Tensor], out: Tensor) -> None:
    """Reduces the terms in a fixed order, so that all ranks get the same bits on every run."""
    reduce(terms[0], terms[1], out=out)
    for term in terms[2:]:
        reduce(out, term, out=out)
