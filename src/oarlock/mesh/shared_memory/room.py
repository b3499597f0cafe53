"""Memory that the ranks of one Linux host share, with a barrier that sleeps."""

import ctypes
import errno
import mmap
import os
import secrets
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock.errors import OarlockError
from oarlock.mesh import objects
from oarlock.rank_waits import waits_for_ranks

if sys.platform == "linux":
    import fcntl

SLOT_BYTES = 1 << 20
"""What a rank shows at one time. It stays in the cache between the write and the reads."""

# A rank's head, in words: a semaphore, what it does in each of two turns, and its count of turns.
_DOING, _ENDED, _HEAD_WORDS = 16, 18, 32
_HEAD_BYTES = 8 * _HEAD_WORDS
_SECONDS_AWAKE, _SECONDS_ASLEEP = 5e-4, 0.25


def _neighbourhood() -> tuple[str, ...]:
    """Where it is equal, process numbers mean the same, and no network lies between."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    spaces = (str(Path(f"/proc/self/ns/{kind}").readlink()) for kind in ("pid", "net"))
    return socket.gethostname(), boot, *spaces


def open_room(group: dist.ProcessGroup, patience: float, spins: bool) -> "Room | None":
    """All the group's ranks ask together. They get none unless all can enter."""
    name, file, room, place = f"oarlock-{secrets.token_hex(8)}", None, None, None
    try:
        place = _neighbourhood()
        # It has no name to be left behind by a kill, and no limit from the size of /dev/shm.
        file = os.memfd_create(name) if group.rank() == 0 else None
    except (OSError, AttributeError):  # Some builds of Python have no memfd_create.
        place = None
    offers = objects.all_gather((place, name, f"/proc/{os.getpid()}/fd/{file}"), group)
    _, name, path = offers[0]
    try:
        is_near = place is not None and all(offer[0] == place for offer in offers)
        if is_near and name in str(Path(path).readlink()):
            file = os.open(path, os.O_RDWR) if file is None else file
            room = Room(file, group, patience, spins)
    except OSError:
        room = None
    if all(objects.all_gather(room is not None, group)):
        return room
    if file is not None:
        os.close(file)
    return None


class Room:
    """Each rank has two slots, for alternate turns, so that one barrier a turn is enough."""

    def __init__(self, file: int, group: dist.ProcessGroup, patience: float, spins: bool) -> None:
        self.rank, self.size = rank, size = group.rank(), group.size()
        self._file, self._patience, self._spins = file, patience, spins
        self._names = dist.get_process_group_ranks(group)
        os.ftruncate(file, size * (_HEAD_BYTES + 2 * SLOT_BYTES))
        memory = mmap.mmap(file, 0)
        # A rank's lock goes when it does, however it ends.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
        whole = torch.frombuffer(memory, dtype=torch.uint8)
        self._slots = whole[size * _HEAD_BYTES :].view(2, size, SLOT_BYTES)
        self._views: dict[tuple[int, torch.dtype, int], tuple[Tensor, ...]] = {}
        self._words, self._turn = memoryview(memory).cast("q"), 0
        starts = range(size * _HEAD_BYTES, len(memory), SLOT_BYTES)
        self._bytes = [memoryview(memory)[start : start + SLOT_BYTES] for start in starts]
        bells = [ctypes.c_void_p(whole.data_ptr() + n * _HEAD_BYTES) for n in range(size)]
        self._bell, self._others = bells.pop(rank), bells
        # A call into the second keeps Python's lock, which another thread might be slow to return.
        self._libc, self._quick = ctypes.CDLL(None, use_errno=True), ctypes.PyDLL(None)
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

    def meet(self, doing: int) -> None:
        """Ends the turn. Ranks that differ in `doing` would read each other's bytes wrongly."""
        words, first = self._words, _DOING + self._turn % 2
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
        wait, until = self._libc.sem_trywait, time.perf_counter() + _SECONDS_AWAKE * self._spins
        while time.perf_counter() < until:
            if not wait(self._bell):
                return
        wait, gone = self._libc.sem_timedwait, None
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
