"""The records of a file of any format."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import oarlock
from oarlock.text.readers.arrow_files import arrow_records
from oarlock.text.readers.csv_files import csv_records
from oarlock.text.readers.formats import File, format_of
from oarlock.text.readers.json_files import json_records
from oarlock.text.readers.records import Record, Wanted
from oarlock.text.readers.streams import Watcher


def read_records(
    file: File | str | os.PathLike[str],
    *choices: Sequence[str],
    optional: Sequence[str] = (),
    header: bool = True,
    hint: str = "",
    watcher: Watcher = Watcher(),  # noqa: B008
    encoding: str | None = None,
) -> Iterator[Record]:
    """The records of a JSON, CSV, Parquet or Arrow file.

    Reads the first of the `choices` of fields that the file has, in any letter case.

    A null in one of them is an error. Text that is not JSON is read as a table. Without a `header`,
    its columns are the fields of the first choice. `hint` follows the error for a missing field.
    """
    if not isinstance(file, File):
        file = File(Path(file), format_of(Path(file)), encoding=encoding)
    for record in records_of(file, Wanted(choices, optional, hint), watcher, header):
        for name, value in record.values.items():
            if value is None and name not in optional:
                raise record.error(f"'{name}' is null")
        yield record


def records_of(file: File, wanted: Wanted, watcher: Watcher, header: bool) -> Iterator[Record]:
    """Yields them with any nulls that they have."""
    if file.format == "tokens":
        raise oarlock.InputError(f"{file.path} holds token ids, not records.")
    if file.format == "json":
        records = json_records(file, wanted, watcher)
    elif file.format in ("parquet", "arrow"):
        records = arrow_records(file.path, wanted, watcher, file.format == "parquet")
    else:
        records = csv_records(file, wanted, watcher, header)
    record = None
    for record in records:
        yield record
    if record is None:
        watcher.warn(f"{file.path} has no records.")
