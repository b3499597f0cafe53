"""Prints for the commands, and copes with any output: a terminal, a closed pipe or a full disk.

A pipe whose reader has gone, as in `oarlock samples lm | head`, is not an error.
"""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterator

from oarlock.errors import InputError
from oarlock.tracking.terminal import TerminalHandler, replace_control_characters, reserve_stdout


def is_first_rank() -> bool:
    """Returns whether this process is rank 0, or is not part of a distributed job."""
    return "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"


def reopen_closed_streams() -> None:
    """Points any standard stream that was closed at the start, as by `>&-`, at the null device.

    Otherwise the next file to be opened would get that descriptor, and prints would end up in it.
    """
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is not None:
            continue
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, descriptor)
        if null != descriptor:
            os.close(null)
        mode = "r" if name == "stdin" else "w"
        setattr(sys, name, open(descriptor, mode, closefd=False))  # noqa: SIM115


def echo(text: str, stderr: bool = False, end: str = "\n") -> None:
    """Prints text, without its control characters and in whatever encoding the stream has.

    If the stream is a pipe that nobody reads any more, the command goes on.
    """
    stream = sys.stderr if stderr else sys.stdout
    encoding = stream.encoding or "utf-8"
    text = replace_control_characters(text).encode(encoding, "backslashreplace").decode(encoding)
    try:
        print(text, end=end, file=stream, flush=True)
    except OSError as error:
        # Discard what is left in the buffer, or Python would try to flush it again as it exits.
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), stream.fileno())
        if not stderr:
            _raise_unless_broken_pipe(error)


def _raise_unless_broken_pipe(error: OSError) -> None:
    if not isinstance(error, BrokenPipeError):
        raise InputError(f"Cannot write to standard output: {error.strerror}.") from None


@contextlib.contextmanager
def show_logs(stderr: bool = False) -> Iterator[None]:
    """Prints what the first rank logs during the block. The other ranks' logs are dropped."""
    from oarlock.tracking.run_logger import route_logs_to

    with route_logs_to(TerminalHandler(stderr) if is_first_rank() else logging.NullHandler()):
        yield


@contextlib.contextmanager
def results_printer() -> Iterator[Callable[..., None]]:
    """Reserves standard output for results, and yields the function that prints them.

    That function prints only on the first rank. All other output of the block goes to standard
    error. If the reader of the results closes the pipe, the block ends without an error.
    """
    failures: list[OSError] = []

    def print_result(text: str, end: str = "\n") -> None:
        try:
            if is_first_rank():
                write(text.encode(errors="backslashreplace").decode(), end)
        except OSError as error:
            failures.append(error)
            raise

    try:
        with reserve_stdout() as write:
            yield print_result
    except OSError:
        if not failures:  # The error did not come from printing.
            raise
        _raise_unless_broken_pipe(failures[0])
