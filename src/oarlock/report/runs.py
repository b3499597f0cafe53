"""Reads a run's records into columns, at millions of numbers a second, while they are written.

Finds run folders, and reads what they hold now. It never writes in one, or locks it.
"""

import contextlib
import json
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from oarlock.errors import InputError
from oarlock.io.files import explain_os_errors
from oarlock.report.page import is_page
from oarlock.settings.reading.formats import read_settings_file
from oarlock.tracking.metrics_file import MAX_LINE_BYTES
from oarlock.tracking.run_folder import RunFolder

Numbers = NDArray[np.float64]

# So few that their objects stay in the cache, and are gone before the garbage collector wakes.
_BYTES_PER_READ = 1 << 16
_MOST_PARTS = 64  # Of a metric that is a list or a mapping. A confusion matrix is no set of curves.
_NUMBER_TYPES = {float, int, bool, type(None)}


@dataclass(frozen=True)
class Series:
    """Steps rise. A value that was not finite is NaN."""

    steps: Numbers
    values: Numbers

    def finite(self) -> "Series":
        kept = np.isfinite(self.values)
        return Series(self.steps[kept], self.values[kept])


def is_step(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**53


def read_lines(path: Path, notes: list[str]) -> Iterator[list[dict[str, Any]]]:
    """The lines that are objects with a step, some at a time. A last line may be half written."""
    damaged = 0
    try:
        with path.open("rb") as file:
            while block := file.read(_BYTES_PER_READ) + file.readline(MAX_LINE_BYTES):
                lines = block.removesuffix(b"\n").split(b"\n")
                objects = _parsed(lines)
                sound = [o for o in objects if type(o) is dict and is_step(o.get("step"))]
                is_cut = not block.endswith(b"\n")
                damaged += (
                    len(objects)
                    - len(sound)
                    - (is_cut and objects[-1:] == [None] and len(block) < MAX_LINE_BYTES)
                )
                yield sound
                if is_cut:  # If the rest has come by now, it is no line of its own.
                    break
    except FileNotFoundError:
        pass
    except OSError as error:
        notes.append(f"{path.name} cannot be read: {error.strerror}.")
    if damaged:
        lines_are = "line is" if damaged == 1 else "lines are"
        notes.append(f"In {path.name}, {damaged:,} {lines_are} damaged and left out.")


def _parsed(lines: list[bytes]) -> list[Any]:
    with contextlib.suppress(ValueError):
        objects = from_json(b"[" + b",".join(lines) + b"]")
        if len(objects) == len(lines):
            return objects
    return [_or_none(line) for line in lines if line.strip()]


def _or_none(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def read_records(path: Path, notes: list[str]) -> dict[str, dict[str, Series]]:
    """By split, then by name."""
    read: dict[tuple[str, str], tuple[bytearray, bytearray]]
    read = defaultdict(lambda: (bytearray(), bytearray()))
    too_wide: set[str] = set()
    for records in read_lines(path, notes):
        alike = defaultdict(list)
        for record in records:
            alike[str(record.pop("split", "train")), *record].append(record.values())
        for (split, *names), rows in alike.items():
            columns = dict(zip(names, zip(*rows, strict=True), strict=True))
            steps = np.array(columns.pop("step"), dtype=float)
            for name, column in columns.items():
                for part, series in _numbers(name, steps, column, too_wide).items():
                    read[split, part][0].extend(series.steps.tobytes())
                    read[split, part][1].extend(series.values.tobytes())
    notes += [f"{name} has over {_MOST_PARTS} parts, and is left out." for name in sorted(too_wide)]
    splits: dict[str, dict[str, Series]] = defaultdict(dict)
    for (split, name), buffers in read.items():
        splits[split][name] = _in_order(*map(np.frombuffer, buffers))
    return dict(splits)


def _numbers(
    name: str, steps: Numbers, column: tuple[Any, ...], too_wide: set[str]
) -> dict[str, Series]:
    if set(map(type, column)) <= _NUMBER_TYPES:
        with contextlib.suppress(OverflowError):
            return {name: Series(steps, np.array(column, dtype=float))}
    points = defaultdict(list)
    for step, value in zip(steps, column, strict=True):
        parts = dict(_parts(name, value))
        if len(parts) > _MOST_PARTS:
            too_wide.add(name)
            continue
        for part, number in parts.items():
            points[part].append((step, number))
    return {part: Series(*np.array(pairs, dtype=float).T) for part, pairs in points.items()}


def _parts(name: str, value: Any) -> Iterator[tuple[str, float | None]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _parts(f"{name}/{key}", item)
    elif not isinstance(value, str):
        yield name, value if value is None or abs(value) < 1e308 else None


def _in_order(steps: Numbers, values: Numbers) -> Series:
    values[np.isinf(values)] = math.nan
    if (np.diff(steps) > 0).all():
        return Series(steps, values)
    # Of a step that was recorded twice, the later record counts.
    steps, places = np.unique(steps[::-1], return_index=True)
    return Series(steps, values[::-1][places])


_CHECKPOINT = re.compile(r"step-(\d{8,15})")
_PHASE = "seconds/"


class RecordedRun:
    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.folder = RunFolder(path)
        with contextlib.suppress(OSError):
            self.folder.read_progress()  # It refuses a newer format.
        self.notes: list[str] = []
        """What the report had to leave out, and why."""
        self.settings = self._read_settings()
        self.splits = read_records(self.folder.metrics, self.notes)
        self.events = self._read_events()
        train = self.splits.get("train", {})
        self.phases = {n.removeprefix(_PHASE): s for n, s in train.items() if n.startswith(_PHASE)}
        """Seconds since the record before."""

    def _read_settings(self) -> dict[str, Any]:
        if not self.folder.settings.exists():
            self.notes.append(f"There is no {self.folder.settings.name}.")
            return {}
        try:
            return read_settings_file(self.folder.settings)
        except InputError as error:
            self.notes.append(str(error))
            return {}

    def _read_events(self) -> list[dict[str, Any]]:
        lines = [line for some in read_lines(self.folder.events, self.notes) for line in some]
        events = [event for event in lines if isinstance(event.get("event"), str)]
        if not any(event["event"] == "checkpoint" for event in events):
            names = (_CHECKPOINT.fullmatch(p.name) for p in self.folder.checkpoints.glob("step-*"))
            steps = sorted(int(name[1]) for name in names if name)
            events = [{"event": "checkpoint", "step": step} for step in steps] + events
        return events

    def series(self, split: str, name: str) -> Series | None:
        return self.splits.get(split, {}).get(name)

    def last_step(self) -> int:
        columns = (series for split in self.splits.values() for series in split.values())
        return int(max((series.steps[-1] for series in columns), default=0))

    def clock(self) -> Series | None:
        """The seconds that the run had taken at each record, from step 0."""
        if not self.phases:
            return None
        phases = [phase.finite() for phase in self.phases.values()]
        steps = np.concatenate([[0], *(phase.steps for phase in phases)]).astype(float)
        seconds = np.concatenate([[0], *(phase.values for phase in phases)])
        steps, places = np.unique(steps, return_inverse=True)
        return Series(steps, np.bincount(places, seconds).cumsum(dtype=float))


def find_runs(locations: Sequence[str | os.PathLike[str]]) -> dict[str, Path]:
    """By name. A folder that is no run stands for the runs inside it."""
    found: dict[Path, Path] = {}
    for location in locations:
        with explain_os_errors(f"Cannot read {location}"):
            for path in _runs_at(os.fspath(location)):
                found.setdefault(path.resolve(), path)
    if not found:
        raise InputError("Name at least one run folder.")
    return _named(list(found.values()))


def _runs_at(location: str) -> list[Path]:
    if "://" in location:
        raise InputError(f"{location} is a URL. A report reads run folders on this machine.")
    path = Path(os.path.normpath(Path(location).expanduser().absolute()))
    if not path.exists():
        raise InputError(f"There is no run folder {location}.")
    if path.is_file():
        if is_page(path):  # `runs/*` takes in an earlier report.
            return []
        if not _is_run(path.parent):
            raise InputError(f"{location} is a file. Name a run's folder.")
        return [path.parent]
    inside = [path] if _is_run(path) else sorted(filter(_is_run, path.iterdir()))
    if not inside:
        raise InputError(
            f"{location} is not a run folder, and holds none: there is no metrics.jsonl, "
            "and no config.yaml that Oarlock wrote."
        )
    return inside


def _is_run(path: Path) -> bool:
    folder = RunFolder(path)
    return folder.metrics.is_file() or folder.contains_run()


def _named(paths: list[Path]) -> dict[str, Path]:
    """Each takes as much of the end of its path as tells it from the others."""
    names = [path.name for path in paths]
    for depth in range(2, max(len(path.parts) for path in paths) + 1):
        uses = Counter(names)
        pairs = zip(names, paths, strict=True)
        names = [n if uses[n] == 1 else Path(*path.parts[-depth:]).as_posix() for n, path in pairs]
    return dict(zip(names, paths, strict=True))
