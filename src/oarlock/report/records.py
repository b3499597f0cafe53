"""Reads a run's records into columns, at millions of numbers a second, while they are written."""

import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from oarlock.tracking.records import MOST_BYTES_IN_A_LINE

Numbers = NDArray[np.float64]

# So few that their objects stay in the cache, and are gone before the garbage collector wakes.
_BYTES_AT_ONCE = 1 << 16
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
            while block := file.read(_BYTES_AT_ONCE) + file.readline(MOST_BYTES_IN_A_LINE):
                lines = block.removesuffix(b"\n").split(b"\n")
                objects = _parsed(lines)
                sound = [o for o in objects if type(o) is dict and is_step(o.get("step"))]
                is_cut = not block.endswith(b"\n")
                damaged += (
                    len(objects)
                    - len(sound)
                    - (is_cut and objects[-1:] == [None] and len(block) < MOST_BYTES_IN_A_LINE)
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
