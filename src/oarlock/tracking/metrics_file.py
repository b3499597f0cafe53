"""Encodes, searches and truncates `metrics.jsonl`, which has a line of JSON for each record.

A record holds the metrics of one split at one step. The records are in the order of their steps, so
a resume finds its step by binary search and parses only a few lines of a long file. Lines that a
crash or an editor has damaged are skipped.
"""

import contextlib
import json
import logging
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from itertools import count, groupby, takewhile
from pathlib import Path
from typing import Any, BinaryIO

log = logging.getLogger(__name__)

MAX_LINE_BYTES = 16 << 20
_STRICT_JSON = json.JSONEncoder(allow_nan=False)

MetricsRecord = dict[str, Any]
"""What was measured at one step: `step`, `split`, and each metric under its name."""


def to_json(record: Mapping[str, Any]) -> str:
    """Returns a record as strict JSON, in which NaN and infinity are written as null."""
    try:
        return _STRICT_JSON.encode(record)
    except (ValueError, TypeError):
        return json.dumps(_replace_non_finite(record))


def _replace_non_finite(value: object) -> object:
    if isinstance(value, Mapping):
        return {name: _replace_non_finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def read_records_by_step(
    path: Path, after: int, until: int
) -> Iterator[tuple[int, list[MetricsRecord]]]:
    """Yields each recorded step with `after < step <= until`, together with its records."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(_offset_after_step(file, after))
        records = filter(None, _parse_lines(file))
        in_range = takewhile(lambda record: record["step"] <= until, records)
        for step, group in groupby(in_range, lambda record: record["step"]):
            yield step, list(group)


def truncate_after(path: Path, step: int) -> None:
    """Removes the records of later steps, which the run is about to repeat.

    If damaged lines or out-of-order records would be cut off too, the whole file is first copied to
    `metrics.jsonl.before-N`.
    """
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        end = file.seek(_offset_after_step(file, step))
        if not all(record and record["step"] > step for record in _parse_lines(file)):
            _back_up(path)
        file.truncate(end)
        file.seek(max(end - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            file.write(b"\n")


def _back_up(path: Path) -> None:
    names = (path.with_name(f"{path.name}.before-{number}") for number in count(1))
    copy = shutil.copyfile(path, next(name for name in names if not name.exists()))
    log.warning("%s has lines that are no records, or out of order. It is kept as %s.", path, copy)


def _parse_lines(file: BinaryIO) -> Iterator[MetricsRecord | None]:
    """Yields the records from the file's position on, and None for each line that is not one.

    Blank lines yield nothing, and neither does a last record that a crash has cut short.
    """
    while line := file.readline(MAX_LINE_BYTES):
        try:
            parsed = json.loads(line)
        except (ValueError, RecursionError):
            parsed = None
        if isinstance(parsed, dict) and isinstance(parsed.get("step"), int | float):
            yield parsed
        elif line.endswith(b"\n"):
            if line.strip():
                yield None
        elif len(line) == MAX_LINE_BYTES or line.count(b'"step"') > 1:
            # This is more than one unfinished record: the file has lost its line ends.
            yield None
            return


def _offset_after_step(file: BinaryIO, step: int) -> int:
    """Returns the offset at which the records up to and including `step` end."""
    low = 0
    high = file.seek(0, os.SEEK_END)
    while low < high:
        middle = (low + high) // 2
        file.seek(max(middle - 1, 0))
        if middle:
            # Moves to the first line that starts at or after `middle`.
            file.readline(MAX_LINE_BYTES)
        record = next(filter(None, _parse_lines(file)), None)
        if record and record["step"] <= step:
            low = file.tell()
        else:
            high = middle
    return low
