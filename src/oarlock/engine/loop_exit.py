"""Tells whether the user's `for` loop was left by `break`, by `sys.exit` or by an exception.

The run saves after the first two, and must not after the third. But Python closes a generator with
the same `GeneratorExit` in all three cases, so this module inspects the frame that has the loop.
"""

import builtins
import contextlib
import dis
import gc
import inspect
import os
import sys
from types import FrameType, TracebackType
from typing import Literal


def how_loop_was_left() -> Literal["break", "exit", "exception"]:
    """Returns how the caller left its loop. Call it from the generator that is being closed."""
    frame = _find_loop_frame()
    if frame is None:  # The interpreter is exiting, and sets `last_value` after an uncaught error.
        return "exception" if hasattr(sys, "last_value") else "break"
    is_reraising = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RERAISE"
    # If an exception is passing through the frame, its traceback already refers to the frame by the
    # time that the frame drops the loop's iterator and so closes the generator.
    tracebacks = [
        item
        for item in gc.get_referrers(frame)
        if isinstance(item, TracebackType) and (is_reraising or item.tb_lasti == frame.f_lasti)
    ]
    if any(map(_is_from_system_exit, tracebacks)):
        return "exit"
    return "exception" if tracebacks or is_reraising else "break"


def raise_in_caller(error: Exception) -> None:
    """Raises an error in the frame that has the loop, at that frame's next instruction.

    Python only prints an error from a generator that a `break` closes, and the script goes on as
    if the last save had worked. So the error is raised from a trace function instead.
    """
    frame = _find_loop_frame()
    if frame is None:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            print(f"Error: {error}", file=sys.stderr, flush=True)
        os._exit(1)

    def raise_error(*_: object) -> None:
        raise error

    frame.f_trace = raise_error
    frame.f_trace_opcodes = True
    sys.settrace(lambda *_: None)


def _find_loop_frame() -> FrameType | None:
    """Returns the frame that has the user's loop, or None if the interpreter is exiting.

    It skips Oarlock's own frames and those of all generators. A generator that wraps the run, such
    as a progress bar's, is being closed too, so the loop that was left is further up the stack.
    """
    frame = inspect.currentframe()
    while frame is not None:
        is_oarlocks = frame.f_globals["__name__"].startswith("oarlock.")
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if not is_oarlocks and not is_generator:
            break
        frame = frame.f_back
    return frame


def _is_from_system_exit(traceback: TracebackType) -> bool:
    """Returns whether a traceback began at a call of `sys.exit` or at a raise of `SystemExit`.

    The exception itself is out of reach. So this finds the instructions that loaded the function or
    the class, such as `sys` and then `.exit`, and looks those names up again.
    """
    while traceback.tb_next:
        traceback = traceback.tb_next
    frame = traceback.tb_frame
    executed = [i for i in dis.get_instructions(frame.f_code) if i.offset <= traceback.tb_lasti]
    position = executed[-1].positions
    if position is None or position.col_offset is None:
        return False
    column = position.col_offset
    if executed[-1].opname == "RAISE_VARARGS":
        column += len("raise ")
    names = vars(builtins) | frame.f_globals | dict(frame.f_locals)
    loaded: object = None
    for instruction in executed:
        start = instruction.positions
        if not start or (start.lineno, start.col_offset) != (position.lineno, column):
            continue
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            loaded = inspect.getattr_static(loaded, instruction.argval, None)
        elif instruction.opname.startswith(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")):
            loaded = names.get(instruction.argval)
    loaded_type = loaded if isinstance(loaded, type) else type(loaded)
    return loaded is sys.exit or issubclass(loaded_type, SystemExit)
