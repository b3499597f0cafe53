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
) -> Iterator[Record]:
    """The records of a JSON, CSV, Parquet or Arrow file.

    Reads the first of the `choices` of fields that the file has, in any letter case.

    A null in one of them is an error. Text that is not JSON is read as a table. Without a `header`,
    its columns are the fields of the first choice. `hint` follows the error for a missing field.
    """
    file = file if isinstance(file, File) else File(Path(file), format_of(Path(file)))
    path, wanted = file.path, Wanted(choices, optional, hint)
    if file.format == "tokens":
        raise oarlock.InputError(f"{path} holds token ids, not records.")
    if file.format == "json":
        records = json_records(path, wanted, watcher)
    elif file.format in ("parquet", "arrow"):
        records = arrow_records(path, wanted, watcher, file.format == "parquet")
    else:
        records = csv_records(path, wanted, watcher, header)
    record = None
    for record in records:
        for name, value in record.values.items():
            if value is None and name not in optional:
                raise record.error(f"'{name}' is null")
        yield record
    if record is None:
        watcher.warn(f"{path} has no records.")
