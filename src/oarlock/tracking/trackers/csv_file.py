"""Provides the `csv` tracker."""

import contextlib
import csv
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from oarlock.io.atomic import atomic_write
from oarlock.io.files import read_json_object
from oarlock.tracking.trackers.interface import TrackedRun, Tracker, Values

_FORMULA_STARTS = ("=", "+", "-", "@")
_MAX_CELL_CHARACTERS = 32_000  # About what a spreadsheet's cell holds.


class Csv(Tracker):
    """Writes `trackers/metrics.csv`, with a row for each step and a column for each name."""

    def start(self, run: TrackedRun) -> int:
        """Continues the file if it is just as `close` left it, and otherwise starts it anew.

        A kill may have cut a row short, or a spreadsheet may have saved the file in its own way.
        Returning 0 makes Oarlock send all the earlier steps again.
        """
        self._path = run.folder / "metrics.csv"
        self._state_file = run.folder / ".metrics.csv.left"
        self._columns = ["step"]
        self._last_step = 0
        self._is_intact = True
        with contextlib.suppress(OSError, KeyError, TypeError):
            state = read_json_object(self._state_file)
            if state["stamp"] == _stamp(self._path.stat()) and state["step"] <= run.step:
                self._columns = state["columns"]
                self._last_step = state["step"]
        self._state_file.unlink(missing_ok=True)
        self._file = _open(self._path, "a" if self._last_step else "w")
        return self._last_step

    def log(self, step: int, values: Values) -> None:
        """Appends a row. If it has new names, the file is first rewritten with more columns."""
        was_intact = self._is_intact
        self._is_intact = False  # It stays so if a write below fails.
        known = set(self._columns)
        new_columns = [name for name in values if name not in known]
        if new_columns:
            self._columns += new_columns
            self._rewrite(step)
        cells = (self._cell(values.get(name)) for name in self._columns[1:])
        csv.writer(self._file).writerow([step, *cells])
        self._file.flush()
        self._last_step = step
        self._is_intact = was_intact

    def rewind(self, step: int) -> bool:
        """Rewrites the file without the rows of later steps."""
        self._last_step = min(self._last_step, step)
        self._rewrite(step)
        return True

    def close(self, failed: bool) -> None:
        """Closes the file, and stores its size and mtime, by which `start` sees it is unchanged."""
        with self._file:
            # The open file is asked, not the path: a spreadsheet may have put another file there.
            status = os.fstat(self._file.fileno())
        if self._is_intact and self._last_step:
            state = {"stamp": _stamp(status), "step": self._last_step, "columns": self._columns}
            self._state_file.write_text(json.dumps(state))

    def _rewrite(self, until: int) -> None:
        """Replaces the file with one that has the present columns and the rows up to that step."""
        width = len(self._columns)
        with atomic_write(self._path) as partial:
            with _open(partial, "w") as file:
                writer = csv.writer(file)
                writer.writerow(map(_escape_text, self._columns))
                kept = (row for row in self._read_rows() if int(row[0]) <= until)
                writer.writerows(row + [""] * (width - len(row)) for row in kept)
            self._file.close()
        self._file = _open(self._path, "a")

    def _read_rows(self) -> Iterator[list[str]]:
        with contextlib.suppress(FileNotFoundError), _open(self._path, "r") as file:
            yield from itertools.islice(csv.reader(file), 1, None)

    def _cell(self, value: float | str | Path | None) -> float | str | None:
        """Returns a value as it goes in a cell. An image is given by its relative path."""
        if isinstance(value, Path):
            value = os.path.relpath(value, self._path.parent)
        return _escape_text(value) if isinstance(value, str) else value


def _escape_text(text: str) -> str:
    """Cuts text to fit a cell, and prefixes `'` if a spreadsheet would run it as a formula."""
    text = text.replace("\0", "\ufffd")[:_MAX_CELL_CHARACTERS]
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(_FORMULA_STARTS)
    return "'" + text if is_formula else text


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns]


def _open(path: Path, mode: str) -> IO[str]:
    return path.open(mode, encoding="utf-8", errors="replace", newline="")
