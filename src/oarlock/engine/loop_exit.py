"""Tells how the loop was left. A generator gets the same `GeneratorExit` for every way."""

import builtins
import contextlib
import dis
import gc
import inspect
import os
import sys
from types import FrameType, TracebackType
from typing import Any, Literal


def _caller() -> FrameType | None:
    """Returns the frame that has the loop, or None if the interpreter is exiting."""
    frame = inspect.currentframe()
    while frame and (frame.f_globals["__name__"].startswith("oarlock.") or _is_being_closed(frame)):
        frame = frame.f_back
    return frame


def how_loop_was_left() -> Literal["break", "exit", "exception"]:
    """Call it from the generator that is being closed."""
    frame = _caller()
    if frame is None:
        return "exception" if hasattr(sys, "last_value") else "break"
    is_reraising = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RERAISE"
    # An exception's traceback reaches a frame before that frame lets go of its iterators.
    tracebacks = [
        item
        for item in gc.get_referrers(frame)
        if isinstance(item, TracebackType) and (is_reraising or item.tb_lasti == frame.f_lasti)
    ]
    if any(map(_ends_at_an_exit, tracebacks)):
        return "exit"
    return "exception" if tracebacks or is_reraising else "break"


def _ends_at_an_exit(traceback: TracebackType) -> bool:
    """The exception itself is out of reach, so this looks up what was called or raised."""
    while traceback.tb_next:
        traceback = traceback.tb_next
    frame = traceback.tb_frame
    done = [i for i in dis.get_instructions(frame.f_code) if i.offset <= traceback.tb_lasti]
    last = done[-1].positions
    if last is None or last.col_offset is None:
        return False
    start = last.lineno, last.col_offset + len("raise ") * (done[-1].opname == "RAISE_VARARGS")
    names = vars(builtins) | frame.f_globals | dict(frame.f_locals)
    found: Any = None
    for each in done:
        if each.positions and (each.positions.lineno, each.positions.col_offset) == start:
            if each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                found = inspect.getattr_static(found, each.argval, None)
            elif each.opname.startswith(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")):
                found = names.get(each.argval)
    kind = found if isinstance(found, type) else type(found)
    return found is sys.exit or issubclass(kind, SystemExit)


def raise_in_caller(error: Exception) -> None:
    """Python only prints an error from a generator that a `break` closes, and the script goes on.

    So the error is raised from a trace function, at the caller's next instruction.
    """
    frame = _caller()
    if frame is None:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            print(f"Error: {error}", file=sys.stderr, flush=True)
        os._exit(1)

    def raise_it(*_: object) -> None:
        raise error

    frame.f_trace = raise_it
    frame.f_trace_opcodes = True
    sys.settrace(lambda *_: None)


def _is_being_closed(frame: FrameType) -> bool:
    """Such as the generator in a progress bar that wraps the loop."""
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)
