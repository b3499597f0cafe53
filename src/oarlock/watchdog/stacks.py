"""What the Python stacks of this process tell of it."""

import functools
import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from oarlock import compat

_WAITS = re.compile(r"\b(wait|wait_tensor|\w*barrier)\(")
_DEBUGGERS = ("bdb.py", "pydevd.py")
_MOST_FRAMES = 16


def _files(frame: FrameType | None) -> Iterator[str]:
    while frame is not None:
        yield frame.f_code.co_filename
        frame = frame.f_back


def frame_of(thread: int) -> FrameType | None:
    return sys._current_frames().get(thread)


@functools.lru_cache(maxsize=4096)
def _waits_at(file: str, line: int) -> bool:
    return bool(_WAITS.search(linecache.getline(file, line)))


def is_waiting(frame: FrameType | None) -> bool:
    """Whether it waits for other ranks. A wait for a thread or a data worker is its own work."""
    while frame is not None and frame.f_code.co_filename.endswith(compat.DISPATCHER_FILES):
        frame = frame.f_back
    if (
        frame is None
        or frame.f_globals.get("__name__", "").split(".")[0] in sys.stdlib_module_names
    ):
        return False
    return _waits_at(frame.f_code.co_filename, frame.f_lineno or 0)


def is_compiling() -> bool:
    """Any thread, because on a GPU the backward pass has its own."""
    frames = sys._current_frames().values()
    return any(file.endswith(compat.COMPILER_FILES) for frame in frames for file in _files(frame))


def is_being_debugged(frame: FrameType | None) -> bool:
    return any(Path(file).name in _DEBUGGERS for file in _files(frame))


def stack_text(frame: FrameType | None) -> str:
    return "".join(traceback.format_stack(frame, _MOST_FRAMES)).rstrip() if frame else ""
