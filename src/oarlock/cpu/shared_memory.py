"""Collectives of CPU ranks on one host, through shared memory in place of gloo.

Memory that the ranks of one Linux host share, with a barrier that sleeps.

The collectives themselves, a slot at a time. Tensors are flat, but for those of `all_to_all`.
"""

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
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock import wire
from oarlock.distributed import objects
from oarlock.errors import OarlockError
from oarlock.rank_waits import waits_for_ranks

if sys.platform == "linux":
    import fcntl

SLOT_BYTES = 1 << 20
"""What a rank shows at one time. It stays in the cache between the write and the reads."""

# A rank's head, in words: a semaphore, what it does in each of two turns, and its count of turns.
_DOING = 16
_ENDED = 18
_HEAD_WORDS = 32
_HEAD_BYTES = 8 * _HEAD_WORDS
_SECONDS_AWAKE = 5e-4
_SECONDS_ASLEEP = 0.25


def _neighbourhood() -> tuple[str, ...]:
    """Where it is equal, process numbers mean the same, and no network lies between."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    spaces = (str(Path(f"/proc/self/ns/{kind}").readlink()) for kind in ("pid", "net"))
    return socket.gethostname(), boot, *spaces


def open_communicator(
    group: dist.ProcessGroup, patience: float, spins: bool
) -> "SharedMemoryCommunicator | None":
    """All the group's ranks ask together. They get none unless all can enter."""
    name = f"oarlock-{secrets.token_hex(8)}"
    file = None
    room = None
    place = None
    try:
        place = _neighbourhood()
        # It has no name to be left behind by a kill, and no limit from the size of /dev/shm.
        file = os.memfd_create(name) if group.rank() == 0 else None
    except (OSError, AttributeError):  # Some builds of Python have no memfd_create.
        place = None
    offers = objects.all_gather_object((place, name, f"/proc/{os.getpid()}/fd/{file}"), group)
    _, name, path = offers[0]
    try:
        is_near = place is not None and all(offer[0] == place for offer in offers)
        if is_near and name in str(Path(path).readlink()):
            file = os.open(path, os.O_RDWR) if file is None else file
            room = SharedMemoryCommunicator(file, group, patience, spins)
    except OSError:
        room = None
    if all(objects.all_gather_object(room is not None, group)):
        return room
    if file is not None:
        os.close(file)
    return None


class SharedMemoryCommunicator:
    """Each rank has two slots, for alternate turns, so that one barrier a turn is enough."""

    def __init__(self, file: int, group: dist.ProcessGroup, patience: float, spins: bool) -> None:
        self.rank, self.size = rank, size = group.rank(), group.size()
        self._file = file
        self._patience = patience
        self._spins = spins
        self._names = dist.get_process_group_ranks(group)
        os.ftruncate(file, size * (_HEAD_BYTES + 2 * SLOT_BYTES))
        memory = mmap.mmap(file, 0)
        # A rank's lock goes when it does, however it ends.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
        whole = torch.frombuffer(memory, dtype=torch.uint8)
        self._slots = whole[size * _HEAD_BYTES :].view(2, size, SLOT_BYTES)
        self._views: dict[tuple[int, torch.dtype, int], tuple[Tensor, ...]] = {}
        self._words = memoryview(memory).cast("q")
        self._turn = 0
        starts = range(size * _HEAD_BYTES, len(memory), SLOT_BYTES)
        self._bytes = [memoryview(memory)[start : start + SLOT_BYTES] for start in starts]
        bells = [ctypes.c_void_p(whole.data_ptr() + n * _HEAD_BYTES) for n in range(size)]
        self._bell = bells.pop(rank)
        self._others = bells
        # A call into the second keeps Python's lock, which another thread might be slow to return.
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._quick = ctypes.PyDLL(None)
        if self._libc.sem_init(self._bell, 1, 0):
            raise OSError(ctypes.get_errno(), "sem_init")

    def close(self) -> None:
        os.close(self._file)

    def slots(self, dtype: torch.dtype, length: int) -> tuple[Tensor, ...]:
        """Every rank's, for the next turn. Write this rank's, `meet`, and read any."""
        key = self._turn % 2, dtype, length
        if key not in self._views:
            if len(self._views) > 256:  # Exchanges come in every length.
                self._views.clear()
            with torch.inference_mode(False):
                self._views[key] = self._slots[key[0]].view(dtype)[:, :length].unbind()
        return self._views[key]

    def slots_as_bytes(self) -> list[memoryview]:
        first = self._turn % 2 * self.size
        return self._bytes[first : first + self.size]

    def barrier(self, doing: int) -> None:
        """Ends the turn. Ranks that differ in `doing` would read each other's bytes wrongly."""
        words = self._words
        first = _DOING + self._turn % 2
        words[first + self.rank * _HEAD_WORDS] = doing
        for bell in self._others:
            self._quick.sem_post(bell)
        words[_ENDED + self.rank * _HEAD_WORDS] = self._turn = self._turn + 1
        for _ in self._others:
            if self._quick.sem_trywait(self._bell):
                self._await_one()
        for rank in range(self.size):
            if words[first + rank * _HEAD_WORDS] != doing:
                raise OarlockError(
                    f"Ranks {self._names[self.rank]} and {self._names[rank]} are in different "
                    "collectives, or give them tensors of different sizes or types. All ranks "
                    "must make the same calls in the same order."
                )

    @waits_for_ranks
    def _await_one(self) -> None:
        wait = self._libc.sem_trywait
        until = time.perf_counter() + _SECONDS_AWAKE * self._spins
        while time.perf_counter() < until:
            if not wait(self._bell):
                return
        wait = self._libc.sem_timedwait
        gone = None
        # In naps, so that Ctrl-Z uses up no patience.
        for _ in range(int(self._patience / _SECONDS_ASLEEP) + 1):
            seconds, fraction = divmod(time.time() + _SECONDS_ASLEEP, 1)
            if not wait(self._bell, (ctypes.c_long * 2)(int(seconds), int(fraction * 1e9))):
                return
            if ctypes.get_errno() not in (errno.ETIMEDOUT, errno.EINTR):
                raise OSError(ctypes.get_errno(), "sem_timedwait")
            if gone is not None:  # After one more nap, because it may have rung as it left.
                raise RuntimeError(f"Rank {gone} has left in the middle of a collective.")
            gone = self._gone()
        raise RuntimeError(f"A collective of ranks {self._names} has timed out.")

    def _gone(self) -> int | None:
        """A rank that has not come, and never will."""
        for rank in range(self.size):
            if self._words[_ENDED + rank * _HEAD_WORDS] < self._turn:
                try:
                    fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
                except OSError:
                    continue
                return self._names[rank]
        return None


Combine = Callable[..., Tensor]
# Below this, each rank adds everything up itself, to save a barrier.
_LEAST_BYTES_SHARED_OUT = 1 << 16


def _doing(kind: int, tensor: Tensor, length: int) -> int:
    return (length * 8 + kind) * 64 + tensor.element_size() * 2 + tensor.is_floating_point()


def _pieces(flat: Tensor, most: int) -> Sequence[Tensor]:
    return (flat,) if flat.shape[-1] <= most else flat.split(most, -1)


def _fold(combine: Combine, terms: Sequence[Tensor], out: Tensor) -> None:
    """In the order of the ranks, so that all get the same bits, on every run."""
    combine(terms[0], terms[1], out=out)
    for term in terms[2:]:
        combine(out, term, out=out)


def all_reduce(room: SharedMemoryCommunicator, flat: Tensor, combine: Combine) -> None:
    doing = _doing(0, flat, flat.numel())
    for piece in _pieces(flat, SLOT_BYTES // flat.element_size()):
        slots = room.slots(piece.dtype, piece.numel())
        slots[room.rank].copy_(piece)
        room.barrier(doing)
        if room.size == 2 or piece.nbytes < _LEAST_BYTES_SHARED_OUT:
            _fold(combine, slots, piece)
            continue
        sums = [slot.tensor_split(room.size) for slot in room.slots(piece.dtype, piece.numel())]
        terms = [slot.tensor_split(room.size)[room.rank] for slot in slots]
        _fold(combine, terms, sums[room.rank][room.rank])
        room.barrier(doing)
        torch.cat([theirs[rank] for rank, theirs in enumerate(sums)], out=piece)


def all_gather(room: SharedMemoryCommunicator, outs: Sequence[Tensor], flat: Tensor) -> None:
    doing = _doing(1, flat, flat.numel())
    most = SLOT_BYTES // flat.element_size()
    for piece, *places in zip(*(_pieces(t, most) for t in (flat, *outs)), strict=True):
        slots = room.slots(piece.dtype, piece.numel())
        slots[room.rank].copy_(piece)
        room.barrier(doing)
        for place, slot in zip(places, slots, strict=True):
            place.copy_(slot)


def gather_objects(room: SharedMemoryCommunicator, value: Any) -> list[Any]:
    """Without a tensor or an operator, it is far quicker than a collective of gloo's."""
    left = memoryview(wire.to_bytes(value, "What the ranks exchange"))
    most = SLOT_BYTES - 8
    found = [bytearray() for _ in range(room.size)]
    lengths = [most + 1]
    while max(lengths) > most:
        slots = room.slots_as_bytes()
        piece = left[:most]
        slots[room.rank][:8] = len(left).to_bytes(8)
        slots[room.rank][8 : 8 + len(piece)] = piece
        left = left[most:]
        room.barrier(-1)
        lengths = [int.from_bytes(slot[:8]) for slot in slots]
        for theirs, slot, length in zip(found, slots, lengths, strict=True):
            theirs += slot[8 : 8 + length]
    return list(map(wire.from_bytes, found))


def reduce_scatter(
    room: SharedMemoryCommunicator, out: Tensor, flat: Tensor, combine: Combine
) -> None:
    doing = _doing(2, flat, flat.numel())
    most = SLOT_BYTES // flat.element_size() // room.size
    rows = flat.view(room.size, out.numel())
    for place, piece in zip(_pieces(out, most), _pieces(rows, most), strict=True):
        slots = [slot.view(piece.shape) for slot in room.slots(piece.dtype, piece.numel())]
        slots[room.rank].copy_(piece)
        room.barrier(doing)
        _fold(combine, [slot[room.rank] for slot in slots], place)


def all_to_all(
    room: SharedMemoryCommunicator, out: Tensor, rows: Tensor, received: list[int], sent: list[int]
) -> None:
    def lengths(tensor: Tensor, counts: list[int]) -> list[int]:
        counts = counts or [len(tensor) // room.size] * room.size
        return [count * tensor.shape[1:].numel() for count in counts]

    flat = rows.view(-1)
    most = SLOT_BYTES // rows.element_size()
    bounds = torch.empty(room.size, room.size + 1, dtype=torch.int64, device="cpu")
    mine = torch.tensor([0, *itertools.accumulate(lengths(rows, sent))], device="cpu")
    all_gather(room, bounds.unbind(), mine)
    spans = [range(*theirs[room.rank : room.rank + 2]) for theirs in bounds.tolist()]
    if list(map(len, spans)) != lengths(out, received):
        raise RuntimeError("An all-to-all expects other sizes than the ranks send.")
    places = out.view(-1).split(lengths(out, received))
    for start in range(0, int(bounds.max()), most):
        slots = room.slots(flat.dtype, most)
        piece = flat[start : start + most]
        slots[room.rank][: len(piece)].copy_(piece)
        room.barrier(_doing(3, flat, start))
        for place, slot, span in zip(places, slots, spans, strict=True):
            low = max(span.start, start)
            high = min(span.stop, start + most)
            if low < high:
                place[low - span.start : high - span.start] = slot[low - start : high - start]
