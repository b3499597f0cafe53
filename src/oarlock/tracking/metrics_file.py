"""`metrics.jsonl`. Its records are in the order of their steps, so few have to be read."""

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

Record = dict[str, Any]


def to_json(record: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity, so they are written as null."""

    def finite(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: finite(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    try:
        return _STRICT_JSON.encode(record)
    except (ValueError, TypeError):
        return json.dumps(finite(record))


def read_records_by_step(path: Path, after: int, until: int) -> Iterator[tuple[int, list[Record]]]:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(_end_of_step(file, after))
        records = takewhile(lambda r: r["step"] <= until, filter(None, _lines(file)))
        for step, same in groupby(records, lambda r: r["step"]):
            yield step, list(same)


def truncate_after(path: Path, step: int) -> None:
    """Those steps will be run, and recorded, again. If more than they would go, a copy stays."""
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        end = file.seek(_end_of_step(file, step))
        if not all(record and record["step"] > step for record in _lines(file)):
            _copy_aside(path)
        file.truncate(end)
        file.seek(max(end - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            file.write(b"\n")


def _copy_aside(path: Path) -> None:
    names = (path.with_name(f"{path.name}.before-{number}") for number in count(1))
    copy = shutil.copyfile(path, next(name for name in names if not name.exists()))
    log.warning("%s has lines that are no records, or out of order. It is kept as %s.", path, copy)


def _lines(file: BinaryIO) -> Iterator[Record | None]:
    """From here on, with None for what is no record. A last one that was cut short is left out."""
    while line := file.readline(MAX_LINE_BYTES):
        try:
            found = json.loads(line)
        except (ValueError, RecursionError):
            found = None
        if isinstance(found, dict) and isinstance(found.get("step"), int | float):
            yield found
        elif line.endswith(b"\n"):
            yield from [None] if line.strip() else []
        elif len(line) == MAX_LINE_BYTES or line.count(b'"step"') > 1:
            yield None
            return


def _end_of_step(file: BinaryIO, step: int) -> int:
    """Where the records up to this step end."""
    low = 0
    high = file.seek(0, os.SEEK_END)
    while low < high:
        middle = (low + high) // 2
        file.seek(max(middle - 1, 0))
        if middle:
            file.readline(MAX_LINE_BYTES)
        found = next(filter(None, _lines(file)), None)
        if found and found["step"] <= step:
            low = file.tell()
        else:
            high = middle
    return low
