"""Finds run folders, and reads their settings, metrics and events.

A run may still be writing, so nothing here locks a folder or writes in it, and a half-written last
line is expected. Damaged content is left out, with a note for the reader of the report.

A *record* is one line of `metrics.jsonl`: the metrics of one split at one step. That file can be
very long, so it is parsed many lines at a time, straight into NumPy columns, at millions of numbers
a second.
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
from oarlock.report.page import is_report
from oarlock.settings.reading.formats import read_settings_file
from oarlock.tracking.metrics_file import MAX_LINE_BYTES
from oarlock.tracking.run_folder import RunFolder

FloatArray = NDArray[np.float64]
JsonObject = dict[str, Any]
"""A line of `metrics.jsonl` or `events.jsonl`. It has a valid `step`, and any other keys."""

# This is small, so that the parsed objects stay in the CPU's cache, and are freed again before the
# garbage collector runs.
_BYTES_PER_READ = 1 << 16
# A metric that is a list or a mapping gets a curve for each element, up to this many. A larger one,
# such as a confusion matrix, is not meant as curves.
_MAX_PARTS = 64
_SCALAR_TYPES = {float, int, bool, type(None)}
_CHECKPOINT_NAME = re.compile(r"step-(\d{8,15})")
_PHASE_PREFIX = "seconds/"


@dataclass(frozen=True)
class Series:
    """The values of one metric, at increasing steps. A value that was not finite is NaN."""

    steps: FloatArray
    values: FloatArray

    def finite(self) -> "Series":
        """Returns the series without its NaNs."""
        is_finite = np.isfinite(self.values)
        return Series(self.steps[is_finite], self.values[is_finite])


class RecordedRun:
    """What a run folder holds at the moment when it is read.

    Attributes:
        notes: Sentences that say what the report has to leave out, and why.
        settings: The content of `config.yaml`, or `{}` if that cannot be read.
        splits: The metrics, by split (such as `train`) and then by name.
        events: The lines of `events.jsonl`.
        phases: For each phase of the loop (such as `compute`), the seconds that it took between
            one record and the next.
    """

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.folder = RunFolder(path)
        with contextlib.suppress(OSError):
            self.folder.read_progress()  # This raises if the folder's format is too new to read.
        self.notes: list[str] = []
        self.settings = self._read_settings()
        self.splits = read_records(self.folder.metrics, self.notes)
        self.events = self._read_events()
        self.phases = {
            metric.removeprefix(_PHASE_PREFIX): series
            for metric, series in self.splits.get("train", {}).items()
            if metric.startswith(_PHASE_PREFIX)
        }

    def series(self, split: str, name: str) -> Series | None:
        """Returns one metric, or None if the run has not recorded it."""
        return self.splits.get(split, {}).get(name)

    def last_step(self) -> int:
        """Returns the step of the latest record, or 0 if there is none."""
        all_series = (series for split in self.splits.values() for series in split.values())
        return int(max((series.steps[-1] for series in all_series), default=0))

    def cumulative_seconds(self) -> Series | None:
        """Returns the seconds that the run had taken at step 0 and at each record, if known."""
        if not self.phases:
            return None
        phases = [phase.finite() for phase in self.phases.values()]
        steps = np.concatenate([[0], *(phase.steps for phase in phases)]).astype(float)
        seconds = np.concatenate([[0], *(phase.values for phase in phases)])
        distinct_steps, step_indices = np.unique(steps, return_inverse=True)
        return Series(distinct_steps, np.bincount(step_indices, seconds).cumsum(dtype=float))

    def _read_settings(self) -> dict[str, Any]:
        if not self.folder.settings.exists():
            self.notes.append(f"There is no {self.folder.settings.name}.")
            return {}
        try:
            return read_settings_file(self.folder.settings)
        except InputError as error:
            self.notes.append(str(error))
            return {}

    def _read_events(self) -> list[JsonObject]:
        """Returns the lines of `events.jsonl`.

        If they mention no checkpoint, an event is added for each checkpoint in the run's folder.
        """
        events = []
        for objects in _read_json_lines(self.folder.events, self.notes):
            events += [event for event in objects if isinstance(event.get("event"), str)]
        if any(event["event"] == "checkpoint" for event in events):
            return events
        paths = self.folder.checkpoints.glob("step-*")
        matches = (_CHECKPOINT_NAME.fullmatch(path.name) for path in paths)
        steps = sorted(int(match[1]) for match in matches if match)
        return [{"event": "checkpoint", "step": step} for step in steps] + events


def find_runs(locations: Sequence[str | os.PathLike[str]]) -> dict[str, Path]:
    """Returns the run folders at these locations, each under a short name that is unique.

    A folder that is not a run stands for the runs directly inside it, and a file in a run folder
    stands for that run.
    """
    by_real_path: dict[Path, Path] = {}
    for location in locations:
        with explain_os_errors(f"Cannot read {location}"):
            for path in _runs_at(os.fspath(location)):
                by_real_path.setdefault(path.resolve(), path)
    if not by_real_path:
        raise InputError("Name at least one run folder.")
    return _name_runs(list(by_real_path.values()))


def _runs_at(location: str) -> list[Path]:
    if "://" in location:
        raise InputError(f"{location} is a URL. A report reads run folders on this machine.")
    path = Path(os.path.normpath(Path(location).expanduser().absolute()))
    if not path.exists():
        raise InputError(f"There is no run folder {location}.")
    if path.is_file():
        if is_report(path):  # The shell expands `runs/*` to an earlier report too.
            return []
        if not _is_run(path.parent):
            raise InputError(f"{location} is a file. Name a run's folder.")
        return [path.parent]
    runs = [path] if _is_run(path) else sorted(filter(_is_run, path.iterdir()))
    if not runs:
        raise InputError(
            f"{location} is not a run folder, and holds none: there is no metrics.jsonl, "
            "and no config.yaml that Oarlock wrote."
        )
    return runs


def _is_run(path: Path) -> bool:
    folder = RunFolder(path)
    return folder.metrics.is_file() or folder.contains_run()


def _name_runs(paths: list[Path]) -> dict[str, Path]:
    """Names each run after its folder, and adds parent folders until the name is unique.

    For example, `runs/a/seed1` and `runs/b/seed1` are named `a/seed1` and `b/seed1`.
    """
    names = [path.name for path in paths]
    for depth in range(2, max(len(path.parts) for path in paths) + 1):
        uses = Counter(names)
        for index, path in enumerate(paths):
            if uses[names[index]] > 1:
                names[index] = Path(*path.parts[-depth:]).as_posix()
    return dict(zip(names, paths, strict=True))


def read_records(path: Path, notes: list[str]) -> dict[str, dict[str, Series]]:
    """Reads a `metrics.jsonl`, and returns its metrics by split and then by name.

    If lines or metrics have to be left out, sentences that say so are appended to `notes`.
    """
    # For each split and metric, the bytes of its steps and of its values, as float64.
    buffers: dict[tuple[str, str], tuple[bytearray, bytearray]]
    buffers = defaultdict(lambda: (bytearray(), bytearray()))
    too_wide: set[str] = set()
    for records in _read_json_lines(path, notes):
        # Records with the same keys form a table, which is transposed into columns in one go.
        tables = defaultdict(list)
        for record in records:
            split = str(record.pop("split", "train"))
            tables[split, *record].append(record.values())
        for (split, *names), rows in tables.items():
            columns = dict(zip(names, zip(*rows, strict=True), strict=True))
            steps = np.array(columns.pop("step"), dtype=float)
            for name, column in columns.items():
                for part, series in _column_to_series(name, steps, column, too_wide).items():
                    step_bytes, value_bytes = buffers[split, part]
                    step_bytes.extend(series.steps.tobytes())
                    value_bytes.extend(series.values.tobytes())
    notes += [f"{name} has over {_MAX_PARTS} parts, and is left out." for name in sorted(too_wide)]
    splits: dict[str, dict[str, Series]] = defaultdict(dict)
    for (split, name), (step_bytes, value_bytes) in buffers.items():
        splits[split][name] = _sorted_series(np.frombuffer(step_bytes), np.frombuffer(value_bytes))
    return dict(splits)


def _read_json_lines(path: Path, notes: list[str]) -> Iterator[list[JsonObject]]:
    """Yields the lines of a file that are JSON objects with a valid step, several at a time.

    Other lines are counted in a note, except for a last line that is still being written.
    """
    damaged = 0
    try:
        with path.open("rb") as file:
            while block := file.read(_BYTES_PER_READ) + file.readline(MAX_LINE_BYTES):
                parsed = _parse_lines(block.removesuffix(b"\n").split(b"\n"))
                valid = [line for line in parsed if type(line) is dict and _has_step(line)]
                damaged += len(parsed) - len(valid)
                ends_mid_line = not block.endswith(b"\n")
                if ends_mid_line and parsed[-1:] == [None] and len(block) < MAX_LINE_BYTES:
                    damaged -= 1  # That line is unfinished, and not damaged.
                yield valid
                # Stop here, or the rest of the unfinished line could be read as a line of its own.
                if ends_mid_line:
                    break
    except FileNotFoundError:
        pass
    except OSError as error:
        notes.append(f"{path.name} cannot be read: {error.strerror}.")
    if damaged:
        lines_are = "line is" if damaged == 1 else "lines are"
        notes.append(f"In {path.name}, {damaged:,} {lines_are} damaged and left out.")


def _has_step(line: JsonObject) -> bool:
    step = line.get("step")
    return type(step) is int and 0 <= step < 2**53


def _parse_lines(lines: list[bytes]) -> list[object]:
    """Parses lines of JSON. A line that is not valid gives None, and a blank line nothing."""
    with contextlib.suppress(ValueError):  # Parsing them as one array is much faster.
        parsed = from_json(b"[" + b",".join(lines) + b"]")
        if len(parsed) == len(lines):
            return parsed
    return [_parse_or_none(line) for line in lines if line.strip()]


def _parse_or_none(line: bytes) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _column_to_series(
    name: str, steps: FloatArray, column: tuple[Any, ...], too_wide: set[str]
) -> dict[str, Series]:
    """Returns a metric's series, or for lists and mappings one series for each element.

    If a value has too many elements, it is left out, and the metric's name is added to `too_wide`.
    """
    if set(map(type, column)) <= _SCALAR_TYPES:
        with contextlib.suppress(OverflowError):
            return {name: Series(steps, np.array(column, dtype=float))}
    points = defaultdict(list)
    for step, value in zip(steps, column, strict=True):
        parts = dict(_flatten_numbers(name, value))
        if len(parts) > _MAX_PARTS:
            too_wide.add(name)
            continue
        for part, number in parts.items():
            points[part].append((step, number))
    return {part: Series(*np.array(pairs, dtype=float).T) for part, pairs in points.items()}


def _flatten_numbers(name: str, value: Any) -> Iterator[tuple[str, float | None]]:
    """Yields the numbers in a value, under names such as `recall/0`. Text is passed over."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            yield from _flatten_numbers(f"{name}/{key}", item)
    elif not isinstance(value, str):
        fits_a_float = value is not None and abs(value) < 1e308
        yield name, value if fits_a_float else None


def _sorted_series(steps: FloatArray, values: FloatArray) -> Series:
    """Returns the series in order of steps. If a step was logged twice, its later value is kept."""
    values[np.isinf(values)] = math.nan
    if (np.diff(steps) > 0).all():
        return Series(steps, values)
    distinct_steps, indices = np.unique(steps[::-1], return_index=True)
    return Series(distinct_steps, values[::-1][indices])
