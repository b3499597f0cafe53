"""Writes `train.log`, which has the first rank's messages and every rank's warnings and errors.

Every line starts with the time, the rank and the level, so that a search for a rank finds all of
its traceback:

    2025-01-31 12:00:00,000 rank 1 ERROR The run failed.
"""

import contextlib
import logging
import os
import re
import time
from pathlib import Path
from typing import BinaryIO

from oarlock.secrets import redact
from oarlock.tracking.terminal import print_to_stderr, replace_control_characters

_PREFIX = re.compile(rb"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} (rank \d+|job) [A-Z]+ ", re.MULTILINE)
_BYTES_SEARCHED = 1 << 16
_FORMATTER = logging.Formatter()


def format_lines(text: str, rank: int | None, level: str, when: float | None = None) -> str:
    """Returns a message as lines of the log, without secrets. A `rank` of None means the job."""
    when = time.time() if when is None else when
    clock = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))
    source = "job" if rank is None else f"rank {rank}"
    prefix = f"{clock},{int(when % 1 * 1000):03d} {source} {level} "
    lines = replace_control_characters(redact(text)).split("\n")
    return "".join(f"{prefix}{line}\n" for line in lines)


def format_message(record: logging.LogRecord) -> str:
    """Returns a log record's message, followed by its traceback if it has one."""
    return _FORMATTER.format(record)


def is_run_log(path: Path) -> bool:
    """Returns whether a file begins as Oarlock's log does, and so is not one of the user's."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return _PREFIX.match(file.readline(200)) is not None
    return False


def append_lines(path: Path, lines: str) -> None:
    """Appends to the log in one write, so that processes on one host do not mix their lines."""
    with path.open("ab", buffering=0) as file:
        file.write(lines.encode(errors="replace"))


def append_error(path: Path, lines: str, since: int) -> None:
    """Appends an error's lines to the log, or a one-line reference if the error is already there.

    Many ranks often fail with the same traceback, which is then written only once. Only the log
    after the byte offset `since` is searched, so that an earlier start's errors do not count.
    """
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(since, size - _BYTES_SEARCHED))
        recent = _PREFIX.sub(b"", file.read())
        if _PREFIX.sub(b"", lines.encode(errors="replace")) in recent:
            first_line = lines.partition("\n")[0].removesuffix(".")
            lines = f"{first_line}, with an error that is above.\n"
    append_lines(path, lines)


class LogFileHandler(logging.Handler):
    """Writes log messages to `train.log`.

    It keeps them in memory until `open` is called, because a run that fails on bad input before it
    begins must leave the run folder untouched.
    """

    def __init__(self, path: Path, rank: int) -> None:
        super().__init__()
        self._path = path
        self._rank = rank
        self._buffered: list[str] | None = []
        self._file: BinaryIO | None = None
        self._has_warned = False

    def emit(self, record: logging.LogRecord) -> None:
        """Writes or buffers a message. If the log cannot be written, it warns once and goes on."""
        rank = getattr(record, "rank", self._rank)
        lines = format_lines(format_message(record), rank, record.levelname, record.created)
        if self._buffered is not None:
            self._buffered.append(lines)
            return
        try:
            if self._file is None:
                self._file = self._path.open("ab", buffering=0)
            self._file.write(lines.encode(errors="replace"))
        except OSError as error:
            if not self._has_warned:
                print_to_stderr(f"Warning: Cannot write {self._path}: {error.strerror}.")
            self._has_warned = True

    def open(self) -> None:
        """Writes the buffered messages. Later ones go straight to the file."""
        buffered = self._buffered or []
        self._buffered = None
        append_lines(self._path, "".join(buffered))

    def close(self) -> None:
        """Closes the file. Messages that are still buffered are not written."""
        if self._file:
            self._file.close()
            self._file = None
        super().close()
