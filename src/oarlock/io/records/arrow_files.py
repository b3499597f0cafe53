"""Parquet and Arrow files. Values go straight to Python, so that large integers stay exact."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import oarlock
from oarlock.extras import import_extra
from oarlock.io.records.fields import FieldSelector, JsonObject, Record
from oarlock.io.records.streams import (
    LFS_POINTER_ADVICE,
    LFS_POINTER_PREFIX,
    MOST_CHARACTERS,
    ReadCallbacks,
    record_too_long_error,
    require_regular_file,
)

_BATCH_BYTES = 1 << 22
_MOST_ROWS = 1024
_MOST_BYTES = 4 * MOST_CHARACTERS

_Batches = Iterator[tuple[Any, float]]
"""Record batches, each with the fraction of the file that has been read."""


def _parquet(path: Path, wanted: FieldSelector) -> _Batches:
    parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {path.name}")
    with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        names = file.schema_arrow.names
        done = 0
        columns = [names[n] for n in wanted.locate_fields(names, str(path)).values()]
        for group in range(file.num_row_groups):
            sizes = file.metadata.row_group(group)
            chunks = map(sizes.column, range(sizes.num_columns))
            unpacked = (c.total_uncompressed_size for c in chunks if c.path_in_schema in columns)
            if max(unpacked, default=0) > _MOST_BYTES * max(sizes.num_rows, 1):
                raise record_too_long_error(
                    f"{path}, row {done + 1}" + " or later" * (sizes.num_rows > 1)
                )
            rows = sizes.num_rows * _BATCH_BYTES // max(1, sizes.total_byte_size)
            for batch in file.iter_batches(min(max(rows, 1), _MOST_ROWS), [group], columns):
                done += len(batch)
                yield batch, done / file.metadata.num_rows


def _arrow(path: Path, pyarrow: Any) -> _Batches:
    with pyarrow.OSFile(str(path)) as file:
        is_indexed = file.read(6) == b"ARROW1"
        file.seek(0)
        if is_indexed:
            reader = pyarrow.ipc.open_file(file)
            for number in range(reader.num_record_batches):
                yield reader.get_batch(number), (number + 1) / reader.num_record_batches
        else:
            for batch in pyarrow.ipc.open_stream(file):
                yield batch, file.tell() / file.size()


def _values_of(column: Any) -> list[Any]:
    values = column.to_pylist()
    return (
        [_decoded(v, column.type) for v in values] if "arrow.json" in str(column.type) else values
    )


def _decoded(value: Any, kind: Any) -> Any:
    """`datasets` keeps objects of unlike keys as JSON text, at any depth."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value, object_hook=JsonObject)
    if isinstance(value, dict):
        return {name: _decoded(item, kind.field(name).type) for name, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in value]
    return value


def read_arrow_records(
    path: Path, wanted: FieldSelector, watcher: ReadCallbacks, is_parquet: bool
) -> Iterator[Record]:
    pyarrow = import_extra("pyarrow", "parquet", f"Reading {path.name}")
    row = read = 0
    require_regular_file(path)
    try:
        size = path.stat().st_size
        for batch, fraction in _parquet(path, wanted) if is_parquet else _arrow(path, pyarrow):
            places = wanted.locate_fields(batch.schema.names, str(path))
            for values in zip(*(_values_of(batch.column(n)) for n in places.values()), strict=True):
                row += 1
                if any(isinstance(v, str | bytes) and len(v) > MOST_CHARACTERS for v in values):
                    raise record_too_long_error(f"{path}, row {row}")
                yield Record(dict(zip(places, values, strict=True)), path, row, "row")
            watcher.advance(int(size * fraction) - read)
            read = int(size * fraction)
    except (pyarrow.ArrowException, OSError, OverflowError, ValueError) as error:
        kind = "Parquet" if is_parquet else "Arrow"
        raise unreadable_file_error(path, kind + f" after row {row}" * bool(row), error) from None


def unreadable_file_error(path: Path, kind: str, error: Exception) -> oarlock.InputError:
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(len(LFS_POINTER_PREFIX)) == LFS_POINTER_PREFIX:
            return oarlock.InputError(f"{path} is {LFS_POINTER_ADVICE}.")
    return oarlock.InputError(f"Cannot read {path} as {kind}: {error}")
