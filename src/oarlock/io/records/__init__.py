"""Finds users' data files, and reads their text or their records.

The text and graph datasets both build on this package, which knows nothing of tokens or edges.

- `splits.find_files` turns a path, a glob or a name on the hub into training and validation files.
- `streams.read_lines` reads a text file, which may be compressed.
- `read_records`, below, reads the rows of a JSON, CSV, Parquet or Arrow file.

Every problem with a file is raised as an `InputError` that names the file, and its line or row
where there is one.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from oarlock.errors import InputError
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
    """Yields the records of a JSON, CSV, Parquet or Arrow file.

    For example, `read_records(path, ["question", "answer"], ["text"])` reads the fields `question`
    and `answer` if the file has both, and otherwise `text`. Names match in any letter case. A text
    file that is not named as JSON is read as a table.

    Args:
        file: A path, or one of the files that `find_files` returns.
        choices: Alternative lists of fields. The first list for which the file has every field is
            read. A null in one of those fields is an error.
        optional: Further fields to read, which may be absent or null.
        header: Whether a CSV or TSV file has a header. Without one, its columns are named by the
            first list in `choices`.
        hint: Advice to add to the error for a missing field.
        watcher: Receives the progress and the warnings.
        encoding: The encoding of a text file that is given as a path.
    """
    if not isinstance(file, DataFile):
        file = DataFile(Path(file), format_of(Path(file)), encoding=encoding)
    selector = FieldSelector(choices, optional, hint)
    for record in read_nullable_records(file, selector, watcher, header):
        for name, value in record.values.items():
            if value is None and name not in optional:
                raise record.error(f"'{name}' is null")
        yield record


def read_nullable_records(
    file: DataFile, selector: FieldSelector, callbacks: ReadCallbacks, header: bool
) -> Iterator[Record]:
    """Yields a file's records as `read_records` does, but allows a null in any field."""
    if file.format == "tokens":
        raise InputError(f"{file.path} holds token ids, not records.")
    if file.format == "json":
        records = read_json_records(file, selector, callbacks)
    elif file.format in ("parquet", "arrow"):
        records = read_arrow_records(file.path, selector, callbacks, file.format == "parquet")
    else:
        records = read_csv_records(file, selector, callbacks, header)
    record = None
    for record in records:
        yield record
    if record is None:
        callbacks.warn(f"{file.path} has no records.")
