"""What the commands print, to whatever is there: a terminal, a closed pipe or a full disk."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterator

from oarlock.errors import InputError
from oarlock.tracking.terminal import TerminalHandler, replace_control_characters, reserve_stdout


def is_first_rank() -> bool:
    return "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"


def open_closed_streams() -> None:
    """After `>&-`, the next file to be opened would get all that is printed."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(nowhere := os.open(os.devnull, os.O_RDWR), number)
            if nowhere != number:
                os.close(nowhere)
            setattr(sys, name, open(number, "w" if number else "r", closefd=False))  # noqa: SIM115


def say(text: str, stderr: bool = False, end: str = "\n") -> None:
    """Prints text as text, in any locale. If nobody reads it, the command goes on."""
    stream = sys.stderr if stderr else sys.stdout
    encoding = stream.encoding or "utf-8"
    text = replace_control_characters(text).encode(encoding, "backslashreplace").decode(encoding)
    try:
        print(text, end=end, file=stream, flush=True)
    except OSError as error:
        with open(os.devnull, "wb") as nowhere:  # Python would try again as it exits.
            os.dup2(nowhere.fileno(), stream.fileno())
        if not stderr:
            _refuse_unless_unread(error)


def _refuse_unless_unread(error: OSError) -> None:
    if not isinstance(error, BrokenPipeError):
        raise InputError(f"Cannot write to standard output: {error.strerror}.") from None


@contextlib.contextmanager
def messages(stderr: bool = False) -> Iterator[None]:
    """Shows what the first rank logs."""
    from oarlock.tracking.run_logger import route_logs_to

    with route_logs_to(TerminalHandler(stderr) if is_first_rank() else logging.NullHandler()):
        yield


@contextlib.contextmanager
def results() -> Iterator[Callable[..., None]]:
    """Gives the first rank the one way to standard output. The block ends when nobody reads it."""
    failures: list[OSError] = []

    def show(text: str, end: str = "\n") -> None:
        try:
            if is_first_rank():
                write(text.encode(errors="backslashreplace").decode(), end)
        except OSError as error:
            failures.append(error)
            raise

    try:
        with reserve_stdout() as write:
            yield show
    except OSError:
        if not failures:
            raise
        _refuse_unless_unread(failures[0])
