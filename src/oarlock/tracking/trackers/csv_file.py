"""A CSV file with a row for each step."""

import contextlib
import csv
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from oarlock.io.files import read_json_object
from oarlock.tracking.trackers.interface import TrackedRun, Tracker, Values

_FORMULA_STARTS = ("=", "+", "-", "@")
_MOST_CHARACTERS = 32_000  # What a spreadsheet's cell holds.


def _as_text(text: str) -> str:
    """After an apostrophe, a spreadsheet takes nothing for a formula."""
    text = text.replace("\0", "\ufffd")[:_MOST_CHARACTERS]
    is_live = text.startswith(("\t", "\r")) or text.lstrip().startswith(_FORMULA_STARTS)
    return "'" + text if is_live else text


def _opened(path: Path, mode: str) -> IO[str]:
    return path.open(mode, encoding="utf-8", errors="replace", newline="")


class Csv(Tracker):
    def start(self, run: TrackedRun) -> int:
        """Anew unless it is as it was left: a kill may cut a row short, and a spreadsheet saves
        it its own way."""
        self._path = run.folder / "metrics.csv"
        self._note = run.folder / ".metrics.csv.left"
        self._columns = ["step"]
        self._last = 0
        self._is_whole = True
        with contextlib.suppress(OSError, KeyError, TypeError):
            left = read_json_object(self._note)
            if left["stamp"] == self._stamp() and left["step"] <= run.step:
                self._columns = left["columns"]
                self._last = left["step"]
        self._note.unlink(missing_ok=True)
        self._file = _opened(self._path, "a" if self._last else "w")
        return self._last

    def _stamp(self) -> list[int]:
        status = self._path.stat()
        return [status.st_size, status.st_mtime_ns]

    def _rows(self) -> Iterator[list[str]]:
        with contextlib.suppress(FileNotFoundError), _opened(self._path, "r") as file:
            yield from itertools.islice(csv.reader(file), 1, None)

    def _rewrite(self, until: int) -> None:
        partial = self._path.with_name(".metrics.csv.partial")
        width = len(self._columns)
        with _opened(partial, "w") as file:
            writer = csv.writer(file)
            writer.writerow(map(_as_text, self._columns))
            kept = (row for row in self._rows() if int(row[0]) <= until)
            writer.writerows(row + [""] * (width - len(row)) for row in kept)
        self._file.close()
        partial.replace(self._path)
        self._file = _opened(self._path, "a")

    def _cell(self, value: Any) -> Any:
        if isinstance(value, Path):
            value = os.path.relpath(value, self._path.parent)
        return _as_text(value) if isinstance(value, str) else value

    def log(self, step: int, values: Values) -> None:
        known = set(self._columns)
        was_whole = self._is_whole
        self._is_whole = False
        if new := [name for name in values if name not in known]:
            self._columns += new
            self._rewrite(step)
        cells = (self._cell(values.get(name)) for name in self._columns[1:])
        csv.writer(self._file).writerow([step, *cells])
        self._file.flush()
        self._last = step
        self._is_whole = was_whole

    def rewind(self, step: int) -> bool:
        self._last = min(self._last, step)
        self._rewrite(step)
        return True

    def close(self, failed: bool) -> None:
        """A spreadsheet that saves the file during the run puts another in its place."""
        with self._file:
            ours = os.fstat(self._file.fileno())
        if self._is_whole and self._last:
            stamp = [ours.st_size, ours.st_mtime_ns]
            left = {"stamp": stamp, "step": self._last, "columns": self._columns}
            self._note.write_text(json.dumps(left))
