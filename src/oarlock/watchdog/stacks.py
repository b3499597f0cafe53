"""Finds out from another thread's Python stack whether it waits, compiles or is being debugged."""

import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from oarlock import compat, rank_waits

_DEBUGGER_FILES = ("bdb.py", "pydevd.py")
_MAX_FRAMES = 16


def current_frame(thread_id: int) -> FrameType | None:
    """Returns the innermost frame of a thread of this process, or None if the thread has ended."""
    return sys._current_frames().get(thread_id)


def is_waiting_for_ranks(frame: FrameType | None) -> bool:
    """Returns whether the thread with this innermost frame is waiting for other ranks.

    It is if the frame is in one of PyTorch's collectives, or in a function that is marked with
    `waits_for_ranks`. A wait for a thread or a data worker counts as the rank's own work.
    """
    # A functional collective blocks in an operator, behind the frames of PyTorch's dispatcher.
    while frame is not None and frame.f_code.co_filename.endswith(compat.DISPATCHER_FILES):
        frame = frame.f_back
    if frame is None:
        return False
    code = frame.f_code
    return code.co_filename.endswith(compat.COLLECTIVE_FILES) or rank_waits.is_marked(code)


def is_compiling() -> bool:
    """Returns whether any thread of this process is in the compiler of `torch.compile`.

    All threads are checked, because on a GPU the backward pass compiles in autograd's own thread.
    """
    frames = sys._current_frames()
    # With this very frame in it, the dict would be part of a reference cycle. It would then keep
    # the other threads' variables, and so a pass's activations, until garbage is next collected.
    frames.pop(threading.get_ident(), None)
    files = (file for frame in frames.values() for file in _stack_files(frame))
    return any(file.endswith(compat.COMPILER_FILES) for file in files)


def is_being_debugged(frame: FrameType | None) -> bool:
    """Returns whether the stack has a frame of a debugger, as it does at a breakpoint."""
    return any(Path(file).name in _DEBUGGER_FILES for file in _stack_files(frame))


def format_stack(frame: FrameType | None) -> str:
    """Returns the innermost frames of the stack, as a traceback would show them."""
    return "".join(traceback.format_stack(frame, _MAX_FRAMES)).rstrip() if frame else ""


def _stack_files(frame: FrameType | None) -> Iterator[str]:
    while frame is not None:
        yield frame.f_code.co_filename
        frame = frame.f_back
