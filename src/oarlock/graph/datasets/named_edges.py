"""Reads the edges of a file of any format, with their entities and relations as text."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import oarlock
from oarlock.graph.datasets.columns import FIELDS, SAMPLE_ROWS, EdgeFileOptions, find_edge_columns
from oarlock.graph.datasets.edge_lists import EdgeListReader, NumberedRow
from oarlock.graph.datasets.formats import edge_file_format
from oarlock.io.records import read_nullable_records, read_records
from oarlock.io.records.fields import FieldSelector, Record
from oarlock.io.records.formats import DataFile
from oarlock.io.records.streams import ReadCallbacks

_TEXT_IDS_HINT = "If the ids are text that only looks like numbers, add data.train.ids=text"
_INTEGER = re.compile(r"(-?\d+)(\.0+)?")
# An integer that has been through a float, and was too long to keep all its digits.
_ROUNDED_INTEGER = re.compile(r"-?\d(\.\d+)?[eE]\+\d+|-?\d{17,}\.0+")


class NamedEdge(NamedTuple):
    """An edge as a file spells it, and where in the file it stands.

    Attributes:
        rel: The relation's name, or None if the file has no column for it.
        number: The number of the edge's line or row.
        unit: `row` in Parquet and Arrow files, and `line` in all others.
    """

    lhs: str
    rel: str | None
    rhs: str
    path: Path
    number: int
    unit: str

    def error(self, cause: str) -> oarlock.InputError:
        """Returns an error that names the edge's file and its line or row."""
        return Record({}, self.path, self.number, self.unit).error(cause)


def read_named_edges(
    path: Path,
    options: EdgeFileOptions,
    callbacks: ReadCallbacks,
    *,
    is_training: bool,
    has_types: bool,
) -> Iterator[NamedEdge]:
    """Yields the edges of a file.

    In a column of integers, `7.0` is read as `7`, unless the settings say that the ids are text.

    Args:
        is_training: Whether these are training edges. A text file is checked for an ambiguous
            header or column order only then, because held-out files are often too small to judge.
        has_types: Whether the settings list the relations with their entity types.
    """
    file = DataFile(path, edge_file_format(path), encoding=options.encoding)
    unit = "row" if file.format in ("parquet", "arrow") else "line"
    if file.format in ("text", "csv"):
        reader = EdgeListReader(file, options, callbacks)
        if is_training:
            reader.check_unambiguous(has_types)
        rows = iter(reader)
    else:
        rows = _read_record_rows(file, options, callbacks)
    sample = list(itertools.islice(rows, SAMPLE_ROWS))
    columns = zip(*(cells for _, cells in sample), strict=True)
    integer_columns = [n for n, column in enumerate(columns) if all(map(_is_integer, column))]
    for number, cells in itertools.chain(sample, rows):
        has_relation = len(cells) == 3
        if not all(cells):
            fields = FIELDS if has_relation else ("lhs", "rhs")
            raise Record({}, path, number, unit).error(f"'{fields[cells.index('')]}' is empty")
        if options.ids != "text":
            for n in integer_columns:
                if not cells[n].isdecimal():
                    cells[n] = _normalise_integer(cells[n], Record({}, path, number, unit))
        yield NamedEdge(cells[0], cells[1] if has_relation else None, cells[-1], path, number, unit)


def _is_integer(cell: str) -> bool:
    return bool(_INTEGER.fullmatch(cell) or _ROUNDED_INTEGER.fullmatch(cell))


def _normalise_integer(cell: str, record: Record) -> str:
    """Drops the `.0` that pandas gives a column of integers once a value has been missing."""
    if _ROUNDED_INTEGER.fullmatch(cell):
        raise record.error(
            f"the id {cell} was saved as a float, which loses the last digits. Save the ids as "
            f"integers or as text. {_TEXT_IDS_HINT}"
        )
    match = _INTEGER.fullmatch(cell)
    return match[1] if match else cell


def _read_record_rows(
    file: DataFile, options: EdgeFileOptions, callbacks: ReadCallbacks
) -> Iterator[NumberedRow]:
    """Yields the edges of a file whose records have named fields, such as JSON Lines or Parquet."""
    sample = _sample_records(file)
    if not sample:
        return
    names = list(dict.fromkeys(name for record in sample for name in record.values))

    def sample_values(index: int) -> set[str]:
        return {str(record.values.get(names[index])) for record in sample} - {"None", ""}

    fields = [names[n] for n in find_edge_columns(names, options, sample_values, sample[0].where)]
    for record in read_records(file, fields, watcher=callbacks):
        yield record.number, [_field_as_text(record, field) for field in fields]


def _sample_records(file: DataFile) -> list[Record]:
    """Returns the first records of a file, with all of their fields."""
    all_fields = FieldSelector([()], takes_all=True)
    records = read_nullable_records(file, all_fields, ReadCallbacks(), header=True)
    return list(itertools.islice(records, SAMPLE_ROWS))


def _field_as_text(record: Record, field: str) -> str:
    """Returns a field as text. A float that is a whole number is spelled as an integer."""
    value = record.values[field]
    if isinstance(value, float) and value.is_integer():
        if abs(value) > 2**53:
            raise record.error(f"'{field}' is the float {value}, which has lost its last digits")
        return str(int(value))
    return record.as_text(value, f"'{field}'").strip()
