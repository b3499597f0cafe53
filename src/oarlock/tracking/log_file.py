"""`train.log`, which has the messages of the first rank and the errors of all."""

import contextlib
import logging
import os
import re
import time
from pathlib import Path
from typing import BinaryIO

from oarlock.secrets import redact
from oarlock.tracking.terminal import print_to_stderr, replace_control_characters

_HEAD = re.compile(rb"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} (rank \d+|job) [A-Z]+ ", re.MULTILINE)
_BYTES_SEARCHED = 1 << 16
_FORMATTER = logging.Formatter()


def lines_of(text: str, rank: int | None, level: str, when: float | None = None) -> str:
    """Each has the whole head, so that a search for a rank finds all of its traceback."""
    when = time.time() if when is None else when
    clock = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))
    speaker = "job" if rank is None else f"rank {rank}"
    head = f"{clock},{int(when % 1 * 1000):03d} {speaker} {level} "
    return "".join(
        f"{head}{line}\n" for line in replace_control_characters(redact(text)).split("\n")
    )


def is_a_runs_log(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return _HEAD.match(file.readline(200)) is not None
    return False


def append(path: Path, lines: str) -> None:
    """In one write, so that processes on one host do not mix their lines."""
    with path.open("ab", buffering=0) as file:
        file.write(lines.encode(errors="replace"))


def append_error(path: Path, lines: str, since: int) -> None:
    """Ranks often fail alike. What the log has had since that offset is only named."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(since, file.seek(0, os.SEEK_END) - _BYTES_SEARCHED))
        if _HEAD.sub(b"", lines.encode(errors="replace")) in _HEAD.sub(b"", file.read()):
            lines = lines.partition("\n")[0].removesuffix(".") + ", with an error that is above.\n"
    append(path, lines)


def text_of(record: logging.LogRecord) -> str:
    return _FORMATTER.format(record)


class LogFileHandler(logging.Handler):
    """Holds the messages of the start, until there is a file for them."""

    def __init__(self, path: Path, rank: int) -> None:
        super().__init__()
        self._path = path
        self._rank = rank
        self._held: list[str] | None = []
        self._file: BinaryIO | None = None
        self._has_failed = False

    def emit(self, record: logging.LogRecord) -> None:
        rank = getattr(record, "rank", self._rank)
        lines = lines_of(text_of(record), rank, record.levelname, record.created)
        if self._held is not None:
            self._held.append(lines)
            return
        try:
            self._file = self._file or self._path.open("ab", buffering=0)
            self._file.write(lines.encode(errors="replace"))
        except OSError as error:
            if not self._has_failed:
                print_to_stderr(f"Warning: Cannot write {self._path}: {error.strerror}.")
            self._has_failed = True

    def open(self) -> None:
        held = self._held
        self._held = None
        append(self._path, "".join(held or ()))

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None
        super().close()
