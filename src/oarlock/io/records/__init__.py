"""Finds users' files, and reads their text or records. Nothing here knows of tokens.

The records of a file of any format.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import oarlock
from oarlock.io.records.arrow_files import read_arrow_records
from oarlock.io.records.csv_files import read_csv_records
from oarlock.io.records.fields import FieldSelector, Record
from oarlock.io.records.formats import DataFile, format_of
from oarlock.io.records.json_files import read_json_records
from oarlock.io.records.streams import ReadCallbacks


def read_records(
    file: DataFile | str | os.PathLike[str],
    *choices: Sequence[str],
    optional: Sequence[str] = (),
    header: bool = True,
    hint: str = "",
    watcher: ReadCallbacks = ReadCallbacks(),  # noqa: B008
    encoding: str | None = None,
) -> Iterator[Record]:
    """The records of a JSON, CSV, Parquet or Arrow file.

    Reads the first of the `choices` of fields that the file has, in any letter case.

    A null in one of them is an error. Text that is not JSON is read as a table. Without a `header`,
    its columns are the fields of the first choice. `hint` follows the error for a missing field.
    """
    if not isinstance(file, DataFile):
        file = DataFile(Path(file), format_of(Path(file)), encoding=encoding)
    for record in read_nullable_records(
        file, FieldSelector(choices, optional, hint), watcher, header
    ):
        for name, value in record.values.items():
            if value is None and name not in optional:
                raise record.error(f"'{name}' is null")
        yield record


def read_nullable_records(
    file: DataFile, wanted: FieldSelector, watcher: ReadCallbacks, header: bool
) -> Iterator[Record]:
    """Yields them with any nulls that they have."""
    if file.format == "tokens":
        raise oarlock.InputError(f"{file.path} holds token ids, not records.")
    if file.format == "json":
        records = read_json_records(file, wanted, watcher)
    elif file.format in ("parquet", "arrow"):
        records = read_arrow_records(file.path, wanted, watcher, file.format == "parquet")
    else:
        records = read_csv_records(file, wanted, watcher, header)
    record = None
    for record in records:
        yield record
    if record is None:
        watcher.warn(f"{file.path} has no records.")
