"""Tells a `break` from an exception. A generator gets the same `GeneratorExit` for both."""

import dis
import gc
import inspect
import sys
from types import FrameType, TracebackType


def caller_is_raising() -> bool:
    """Call it from the generator that is being closed."""
    frame: FrameType | None = inspect.currentframe()
    while frame and (frame.f_globals["__name__"].startswith("oarlock.") or _is_being_closed(frame)):
        frame = frame.f_back
    if frame is None:  # The interpreter is exiting.
        return hasattr(sys, "last_value")
    if dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RERAISE":
        return True
    # An exception's traceback reaches a frame before that frame lets go of its iterators.
    tracebacks = (item for item in gc.get_referrers(frame) if isinstance(item, TracebackType))
    return any(t.tb_frame is frame and t.tb_lasti == frame.f_lasti for t in tracebacks)


def _is_being_closed(frame: FrameType) -> bool:
    """Such as the generator in a progress bar that wraps the loop."""
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)
