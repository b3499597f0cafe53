"""Runs the user's data code in a trial that leaves no trace in this process.

Undoing the trial with an `ObjectSnapshot` is cheapest, but cannot rewind an iterator or an object
of a library. Where the data holds such things, the trial runs in a forked copy of the process.
"""

import contextlib
import os
import pickle
import select
import signal
import stat
import sys
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NoReturn, TypeVar

import torch

from oarlock.distributed.child_processes import exit_with_process, ignore_stop_signals
from oarlock.object_state import ObjectSnapshot
from oarlock.random.seeds import snapshot_generators

Result = TypeVar("Result")

# A copy that uses no processor time for this long waits for a thread that the fork left behind.
_IDLE_SECONDS = 10

_is_forked_trial = False


def run_without_trace(
    function: Callable[[], Result], roots: Iterable[object], has_workers: bool
) -> Result:
    """Returns `function()`, and leaves the `roots` and the global generators as they were.

    With `has_workers` it always tries a fork, so that no library opens a file in this process. The
    function runs here if it fails in a fork, as it does if it needs a GPU or a connection.
    """
    snapshot = ObjectSnapshot(roots)
    if sys.platform == "linux" and (has_workers or not snapshot.is_complete):
        answer = _answer_from_fork(function)
        snapshot.restore()  # The copy may have written to shared memory.
        if answer:
            with contextlib.suppress(Exception):
                return pickle.loads(answer)
    restore_generators = snapshot_generators(seeded_device())
    try:
        return function()
    finally:
        snapshot.restore()
        restore_generators()


def is_forked_trial() -> bool:
    """Returns whether this process is a copy that `run_without_trace` has made."""
    return _is_forked_trial


def seeded_device() -> torch.device:
    """Returns the device whose generator is seeded for a sample, along with the host's."""
    if torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def unshare_open_files() -> None:
    """Gives a forked process its own offset in each file that its parent had open for reading."""
    if sys.platform != "linux":
        return
    import fcntl

    for descriptor in _open_descriptors():
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if stat.S_ISREG(os.fstat(descriptor).st_mode) and flags & os.O_ACCMODE == os.O_RDONLY:
                offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                os.lseek(own, offset, os.SEEK_SET)
                os.dup2(own, descriptor, inheritable=False)
                os.close(own)


def _open_descriptors() -> list[int]:
    with contextlib.suppress(OSError):
        return [int(entry.name) for entry in Path("/proc/self/fd").iterdir()]
    return []


def _answer_from_fork(function: Callable[[], object]) -> bytes:
    """Returns the function's pickled result from a forked process, or no bytes if that fails."""
    parent = os.getpid()
    reading_end, writing_end = os.pipe()
    with open(reading_end, "rb") as answers:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python warns of a fork beside other threads.
                child = os.fork()
            if not child:
                _answer_and_exit(function, writing_end, parent)
        except OSError:
            return b""
        finally:
            os.close(writing_end)
        try:
            waiting = select.poll()
            waiting.register(answers, select.POLLIN)
            used = None
            while not waiting.poll(1000 * _IDLE_SECONDS):
                used_before = used
                used = _processor_time(child)
                if used == used_before:
                    return b""
            return answers.read(int.from_bytes(answers.read(8), "little"))
        finally:
            with contextlib.suppress(OSError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def _processor_time(process: int) -> list[str]:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[11:13]
    return []


def _answer_and_exit(function: Callable[[], object], pipe: int, parent: int) -> NoReturn:
    global _is_forked_trial
    try:
        _is_forked_trial = True
        exit_with_process(parent)
        ignore_stop_signals()
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        unshare_open_files()
        _disconnect(keep=pipe)
        answer = pickle.dumps(function())
        with open(pipe, "wb") as stream:
            stream.write(len(answer).to_bytes(8, "little"))
            stream.write(answer)
    finally:
        os._exit(0)


def _disconnect(keep: int) -> None:
    """Cuts a forked process off from its parent's output, pipes and connections.

    What it took from one of them, its parent would miss. Reading from any of them now fails.
    """
    null = os.open(os.devnull, os.O_WRONLY)
    for descriptor in _open_descriptors():
        with contextlib.suppress(OSError):
            mode = os.fstat(descriptor).st_mode
            if descriptor != keep and (
                descriptor < 3 or stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode)
            ):
                os.dup2(null, descriptor)
