"""Reads records from Parquet and Arrow files.

Values go straight from Arrow to Python objects, so large integers stay exact. `pyarrow` is an
optional dependency without type annotations, so its objects are typed as `Any`.
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from oarlock.errors import InputError
from oarlock.extras import import_extra
from oarlock.io.records.fields import FieldSelector, JsonObject, Record
from oarlock.io.records.streams import (
    LFS_POINTER_ADVICE,
    LFS_POINTER_PREFIX,
    MAX_RECORD_CHARACTERS,
    ReadCallbacks,
    record_too_long_error,
    require_regular_file,
)

_BATCH_BYTES = 1 << 22
_MAX_BATCH_ROWS = 1024
_MAX_RECORD_BYTES = 4 * MAX_RECORD_CHARACTERS

_RecordBatches = Iterator[tuple[Any, float]]
"""Arrow record batches, each with the fraction of the file that has been read so far."""


def read_arrow_records(
    path: Path, selector: FieldSelector, callbacks: ReadCallbacks, is_parquet: bool
) -> Iterator[Record]:
    """Yields the selected fields of each row of a Parquet or Arrow file."""
    pyarrow = import_extra("pyarrow", "parquet", f"Reading {path.name}")
    row = 0
    bytes_read = 0
    require_regular_file(path)
    try:
        size = path.stat().st_size
        batches = _parquet_batches(path, selector) if is_parquet else _arrow_batches(path, pyarrow)
        for batch, fraction in batches:
            indices = selector.locate_fields(batch.schema.names, str(path))
            # Unlike a list, a generator does not keep these values while the next batch is read.
            columns = (_to_python(batch.column(index)) for index in indices.values())
            for values in zip(*columns, strict=True):
                row += 1
                if any(
                    isinstance(value, str | bytes) and len(value) > MAX_RECORD_CHARACTERS
                    for value in values
                ):
                    raise record_too_long_error(f"{path}, row {row}")
                yield Record(dict(zip(indices, values, strict=True)), path, row, "row")
            callbacks.advance(int(size * fraction) - bytes_read)
            bytes_read = int(size * fraction)
    except (pyarrow.ArrowException, OSError, OverflowError, ValueError) as error:
        kind = "Parquet" if is_parquet else "Arrow"
        if row:
            kind += f" after row {row}"
        raise unreadable_file_error(path, kind, error) from None


def unreadable_file_error(path: Path, kind: str, error: Exception) -> InputError:
    """Returns the error for a file that cannot be read as `kind`, such as "Parquet".

    If the file is only a Git LFS pointer, the message says so instead.
    """
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(len(LFS_POINTER_PREFIX)) == LFS_POINTER_PREFIX:
            return InputError(f"{path} is {LFS_POINTER_ADVICE}.")
    return InputError(f"Cannot read {path} as {kind}: {error}")


def _parquet_batches(path: Path, selector: FieldSelector) -> _RecordBatches:
    """Yields the selected columns of a Parquet file, in batches of about `_BATCH_BYTES` at most.

    Each batch comes with the fraction of the file that has been read.
    """
    parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {path.name}")
    with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        names = file.schema_arrow.names
        columns = [names[index] for index in selector.locate_fields(names, str(path)).values()]
        rows_read = 0
        for group in range(file.num_row_groups):
            metadata = file.metadata.row_group(group)
            # The sizes in the metadata reveal an oversized record before it is decompressed.
            chunks = map(metadata.column, range(metadata.num_columns))
            sizes = (c.total_uncompressed_size for c in chunks if c.path_in_schema in columns)
            if max(sizes, default=0) > _MAX_RECORD_BYTES * max(metadata.num_rows, 1):
                or_later = " or later" if metadata.num_rows > 1 else ""
                raise record_too_long_error(f"{path}, row {rows_read + 1}{or_later}")
            batch_rows = metadata.num_rows * _BATCH_BYTES // max(1, metadata.total_byte_size)
            batch_rows = min(max(batch_rows, 1), _MAX_BATCH_ROWS)
            for batch in file.iter_batches(batch_rows, [group], columns):
                rows_read += len(batch)
                yield batch, rows_read / file.metadata.num_rows


def _arrow_batches(path: Path, pyarrow: ModuleType) -> _RecordBatches:
    """Yields the batches of an Arrow file, in either the file format or the streaming format."""
    with pyarrow.OSFile(str(path)) as file:
        is_file_format = file.read(6) == b"ARROW1"
        file.seek(0)
        if is_file_format:
            reader = pyarrow.ipc.open_file(file)
            for index in range(reader.num_record_batches):
                yield reader.get_batch(index), (index + 1) / reader.num_record_batches
        else:
            for batch in pyarrow.ipc.open_stream(file):
                yield batch, file.tell() / file.size()


def _to_python(column: Any) -> list[object]:
    values = column.to_pylist()
    if "arrow.json" in str(column.type):
        return [_parse_nested_json(value, column.type) for value in values]
    return values


def _parse_nested_json(value: Any, arrow_type: Any) -> object:
    """Parses the JSON text in a value, at any depth.

    The `datasets` library stores objects as JSON text where their keys differ from row to row.
    """
    if value is None:
        return None
    if getattr(arrow_type, "extension_name", None) == "arrow.json":
        return json.loads(value, object_hook=JsonObject)
    if isinstance(value, dict):
        return {
            name: _parse_nested_json(item, arrow_type.field(name).type)
            for name, item in value.items()
        }
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_parse_nested_json(item, arrow_type.value_type) for item in value]
    return value
