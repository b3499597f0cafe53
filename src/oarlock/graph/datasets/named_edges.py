"""The edges of a file of any format, with their entities and relations as text."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import oarlock
from oarlock.graph.datasets.columns import FIELDS, SAMPLE, EdgeFileOptions, edge_places
from oarlock.graph.datasets.edge_lists import EdgeList
from oarlock.io.records import read_nullable_records, read_records
from oarlock.io.records.fields import FieldSelector, Record
from oarlock.io.records.formats import DataFile, format_of
from oarlock.io.records.streams import ReadCallbacks

_TEXT_IDS = "If the ids are text that only looks like numbers, add data.train.ids=text"
_INTEGER = re.compile(r"(-?\d+)(\.0+)?")
_ROUNDED = re.compile(r"-?\d(\.\d+)?[eE]\+\d+|-?\d{17,}\.0+")


class Named(NamedTuple):
    lhs: str
    rel: str | None
    rhs: str
    path: Path
    number: int
    unit: str

    def error(self, cause: str) -> oarlock.InputError:
        return Record({}, self.path, self.number, self.unit).error(cause)


def named_edges(
    path: Path,
    layout: EdgeFileOptions,
    watcher: ReadCallbacks,
    *,
    is_training: bool,
    has_types: bool,
) -> Iterator[Named]:
    """Held-out files are often too small to judge, so only training files raise doubts."""
    file = DataFile(path, format_of(path), encoding=layout.encoding)
    unit = "row" if file.format in ("parquet", "arrow") else "line"
    if file.format in ("text", "csv"):
        edge_list = EdgeList(file, layout, watcher)
        if is_training:
            edge_list.refuse_doubts(has_types)
        rows = iter(edge_list)
    else:
        rows = _from_records(file, layout, watcher)
    sample = list(itertools.islice(rows, SAMPLE))
    columns = zip(*(names for _, names in sample), strict=True)
    integers = [n for n, column in enumerate(columns) if all(map(_is_integer, column))]
    for number, names in itertools.chain(sample, rows):
        if not all(names):
            field = (FIELDS if len(names) == 3 else FIELDS[::2])[names.index("")]
            raise Record({}, path, number, unit).error(f"'{field}' is empty")
        if layout.ids != "text":
            for n in integers:
                if not names[n].isdecimal():
                    names[n] = _as_integer(names[n], Record({}, path, number, unit))
        yield Named(names[0], names[1] if len(names) == 3 else None, names[-1], path, number, unit)


def _is_integer(name: str) -> bool:
    return bool(_INTEGER.fullmatch(name) or _ROUNDED.fullmatch(name))


def _as_integer(name: str, place: Record) -> str:
    """pandas writes a column of integers as floats, once it has had a gap."""
    if _ROUNDED.fullmatch(name):
        raise place.error(
            f"the id {name} was saved as a float, which loses the last digits. Save the ids as "
            f"integers or as text. {_TEXT_IDS}"
        )
    return integer[1] if (integer := _INTEGER.fullmatch(name)) else name


def _from_records(
    file: DataFile, layout: EdgeFileOptions, watcher: ReadCallbacks
) -> Iterator[tuple[int, list[str]]]:
    everything = FieldSelector([()], takes_all=True)
    sample = list(
        itertools.islice(
            read_nullable_records(file, everything, ReadCallbacks(), header=True), SAMPLE
        )
    )
    if not sample:
        return
    names = list(dict.fromkeys(name for record in sample for name in record.values))

    def values_at(place: int) -> set[str]:
        return {str(record.values.get(names[place])) for record in sample} - {"None", ""}

    fields = [names[n] for n in edge_places(names, layout, values_at, sample[0].where)]
    for record in read_records(file, fields, watcher=watcher):
        yield record.number, [_name(record, record.values[field], field) for field in fields]


def _name(record: Record, value: Any, field: str) -> str:
    if isinstance(value, float) and value.is_integer():
        if abs(value) > 2**53:
            raise record.error(f"'{field}' is the float {value}, which has lost its last digits")
        return str(int(value))
    return record.as_text(value, f"'{field}'").strip()
