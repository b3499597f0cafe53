"""What the two ways of numbering edges share: their blocks, and the numbers of relations.

Numbers the edges of files that name their entities by text.

Checks the edges of Parquet files that give their entities' rows.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

import oarlock
from oarlock.extras import import_extra
from oarlock.graph.datasets.columns import (
    COLUMNS_HINT,
    RELATIONS,
    SAMPLE,
    EdgeFileOptions,
    edge_places,
)
from oarlock.graph.datasets.named_edges import Named, named_edges
from oarlock.graph.schema import Declared, Graph, Relation
from oarlock.io.records.arrow_files import unreadable_file_error
from oarlock.io.records.formats import format_of
from oarlock.io.records.streams import ReadCallbacks

EdgeArray = NDArray[np.int64]
"""Edges as `[lhs, rel, rhs]`. An entity that has no row is -1."""

BLOCK = 1 << 18
_ONLY_RELATION = "edge"


class Numbering:
    """The training files are read first, and only they add entities and relations."""

    def __init__(self, declared: Declared, layout: EdgeFileOptions) -> None:
        self._declared = declared
        self._layout = layout
        self._relations = list(declared.relations or ())
        self._numbers = {relation.name: n for n, relation in enumerate(self._relations)}
        self.ids: dict[str, dict[str, int]] = {}

    def _relation(self, name: str | None, is_training: bool) -> int | None:
        if name is None and len(self._relations) == 1:
            return 0
        name = _ONLY_RELATION if name is None and not self._relations else name
        may_add = is_training and self._declared.relations is None
        if name is not None and name not in self._numbers and may_add:
            (only,) = self._declared.entities
            self._numbers[name] = len(self._relations)
            self._relations.append(Relation(name, only, only))
        return self._numbers.get(name or "")

    def _unknown(self, name: object) -> str:
        known = ", ".join(relation.name for relation in self._relations[:12])
        known += ", ..." * (len(self._relations) > 12)
        if name is None:
            return f"the edge names no relation, and there are several: {known}"
        source = "training edges" if self._declared.relations is None else "settings"
        return f"the relation {name!r} is unknown. The {source} have {known}"


class ByName(Numbering):
    """Entities get rows in the order in which the training edges name them."""

    def __init__(self, declared: Declared, layout: EdgeFileOptions) -> None:
        super().__init__(declared, layout)
        if sized := [name for name, rows in declared.entities.items() if rows is not None]:
            raise oarlock.InputError(
                f"entities.{sized[0]}: these files have text ids, so they decide the number of "
                "rows. Give null, or leave entities out."
            )
        self.ids = {name: {} for name in declared.entities}

    def read(self, path: Path, is_training: bool, watcher: ReadCallbacks) -> Iterator[EdgeArray]:
        has_types = self._declared.relations is not None
        edges = named_edges(
            path, self._layout, watcher, is_training=is_training, has_types=has_types
        )
        numbered = (self._edge(edge, is_training, n == 0) for n, edge in enumerate(edges))
        while len(block := np.array(list(itertools.islice(numbered, BLOCK)), np.int64)):
            yield block

    def _edge(self, edge: Named, is_training: bool, is_first: bool) -> tuple[int, int, int]:
        number = self._relation(edge.rel, is_training)
        is_number = edge.rel is not None and edge.rel.isdecimal() and edge.unit == "row"
        if number is None and self._declared.relations and is_number:
            place = int(edge.rel or 0)
            number = place if place < len(self._relations) else None
        if number is None:
            hint = f". {COLUMNS_HINT[:-1]}" if is_first else ""
            raise edge.error(self._unknown(edge.rel) + hint)
        left = self.ids[self._relations[number].lhs]
        right = self.ids[self._relations[number].rhs]
        if is_training:
            lhs = left.setdefault(edge.lhs, len(left))
            return lhs, number, right.setdefault(edge.rhs, len(right))
        return left.get(edge.lhs, -1), number, right.get(edge.rhs, -1)

    def graph(self, edges: int) -> Graph:
        if empty := [name for name, ids in self.ids.items() if not ids]:
            raise oarlock.InputError(f"No training edge has an entity of type '{empty[0]}'.")
        if self._layout.ids != "text":
            for ids in self.ids.values():
                if twins := [name for name in ids if name[-2:] == ".0" and name[:-2] in ids]:
                    raise oarlock.InputError(
                        f"The edges have both the ids {twins[0][:-2]} and {twins[0]}. If those are "
                        "one entity, write it one way. If they are two, add data.train.ids=text."
                    )
        return Graph({name: len(ids) for name, ids in self.ids.items()}, self._relations)


_TEXT_HINT = "If the ids are not row numbers, add data.train.ids=text"
_MOST_ROWS_FOR_AN_EDGE = 100
_FIRST = np.ones(1, bool)


class ByRow(Numbering):
    """Parquet of row numbers. A type of no given size ends at the largest of any split."""

    def __init__(self, declared: Declared, layout: EdgeFileOptions) -> None:
        super().__init__(declared, layout)
        self._types = list(declared.entities)
        self._limits = np.array([rows or 2**63 - 1 for rows in declared.entities.values()])
        self._largest = np.zeros(len(self._types), np.int64)

    def read(self, path: Path, is_training: bool, watcher: ReadCallbacks) -> Iterator[EdgeArray]:
        pyarrow = _pyarrow(path)
        first = 1
        try:
            with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                names = _columns(file, self._layout, path)
                given = _partition(path) if len(names) == 2 else None
                for batch in file.iter_batches(BLOCK, columns=names):
                    columns = {name: batch.column(name) for name in names}
                    if given is not None:
                        lhs, rhs = columns.items()
                        columns = dict([lhs, ("rel", pyarrow.repeat(given, len(batch))), rhs])
                    yield self._block(columns, is_training, _Place(path, first))
                    first += len(batch)
                    watcher.advance(path.stat().st_size * len(batch) // file.metadata.num_rows)
        except (pyarrow.ArrowException, OSError) as error:
            raise unreadable_file_error(path, "Parquet", error) from None

    def _block(self, columns: dict[str, Any], is_training: bool, place: "_Place") -> EdgeArray:
        for name, column in columns.items():
            if (nulls := column.is_null(nan_is_null=True)).true_count:
                raise place.error(nulls.to_numpy(zero_copy_only=False), f"'{name}' is null")
        lhs, *rel, rhs = columns
        block = np.empty((len(columns[lhs]), 3), np.int64)
        block[:, 1] = self._relations_of(columns[rel[0]] if rel else None, is_training, place)
        ends = Graph(dict.fromkeys(self._types, 0), self._relations).types_of_ends()
        for side, name in enumerate((lhs, rhs)):
            rows = _whole_numbers(columns[name], name, place)
            types = ends[block[:, 1], side]
            if (is_stray := (rows < 0) | (rows >= self._limits[types])).any():
                kind = self._types[types[is_stray][0]]
                size = self._declared.entities[kind]
                span = f"has rows 0 to {size - 1:,}" if size else f"has no such row. {_TEXT_HINT}"
                raise place.error(is_stray, f"'{name}' is {rows[is_stray][0]}, but {kind} {span}")
            block[:, 2 * side] = rows
            np.maximum.at(self._largest, types, block[:, 2 * side])
        return block

    def _relations_of(self, column: Any, is_training: bool, place: "_Place") -> Any:
        if column is None:
            if (only := self._relation(None, is_training)) is None:
                raise place.error(_FIRST, self._unknown(None))
            return only
        column = _decoded(column)
        if _is_number(column.type):
            values, places = np.unique(_whole_numbers(column, "rel", place), return_inverse=True)
            names = values.tolist()
        else:
            if not str(column.type).endswith(("string", "binary", "string_view", "bool")):
                raise place.error(_FIRST, f"'rel' is {column.type}, not a name or a number")
            # Hive and Impala keep text as bytes.
            coded = (
                column.cast("string") if "binary" in str(column.type) else column
            ).dictionary_encode()
            names = coded.dictionary.to_pylist()
            places = coded.indices.to_numpy()
        found = [self._relation_of(name, is_training) for name in names]
        numbers = np.array([-1 if number is None else number for number in found])[places]
        if (is_unknown := numbers < 0).any():
            raise place.error(is_unknown, self._unknown(names[places[is_unknown][0]]))
        return numbers

    def _relation_of(self, value: Any, is_training: bool) -> int | None:
        """A number is a place in the settings' list, if there is one."""
        if isinstance(value, str):
            return self._relation(value.strip(), is_training) if value.strip() else None
        if self._declared.relations is not None:
            return int(value) if 0 <= value < len(self._relations) else None
        return self._relation(str(int(value)), is_training) if value >= 0 else None

    def graph(self, edges: int) -> Graph:
        sizes = {}
        for (name, rows), largest in zip(
            self._declared.entities.items(), self._largest.tolist(), strict=True
        ):
            if rows is None and largest > max(_MOST_ROWS_FOR_AN_EDGE * edges, 2**20):
                raise oarlock.InputError(
                    f"The ids of {name} reach {largest:,} in {edges:,} edges. {_TEXT_HINT}. "
                    "If they are, give the table's size, as in "
                    f"data.train.entities={{{name}: {largest + 1}}}."
                )
            sizes[name] = rows or largest + 1
        return Graph(sizes, self._relations)


class _Place:
    def __init__(self, path: Path, first: int) -> None:
        self._path = path
        self._first = first

    def error(self, is_wrong: NDArray[np.bool_], cause: str) -> oarlock.InputError:
        return oarlock.InputError(f"{self._path}, row {self._first + is_wrong.argmax()}: {cause}.")


def _pyarrow(path: Path) -> Any:
    import_extra("pyarrow.parquet", "parquet", f"Reading {path.name}")
    return import_extra("pyarrow", "parquet", f"Reading {path.name}")


def _partition(path: Path) -> int | str | None:
    """The relation, where it is a folder such as `rel=2`, as pandas and Spark write them."""
    for name, _, value in (folder.partition("=") for folder in reversed(path.parent.parts)):
        if name.casefold() in RELATIONS and value:
            return int(value) if value.isdecimal() else unquote(value)
    return None


def _columns(file: Any, layout: EdgeFileOptions, path: Path) -> list[str]:
    names = file.schema_arrow.names

    def values_at(place: int) -> set[str]:
        batch = next(file.iter_batches(SAMPLE, columns=[names[place]]), None)
        if batch is None or _partition(path) is not None:
            return set()
        return set(map(str, batch.column(0).to_pylist())) - {"None", ""}

    return [names[place] for place in edge_places(names, layout, values_at, str(path))]


def _decoded(column: Any) -> Any:
    return column.dictionary_decode() if hasattr(column, "dictionary_decode") else column


def _is_number(arrow_type: Any) -> bool:
    is_coded = hasattr(arrow_type, "index_type")
    name = str(arrow_type.value_type if is_coded else arrow_type)
    return name.startswith(("int", "uint", "float", "double"))


def _whole_numbers(column: Any, name: str, place: _Place) -> NDArray[Any]:
    """pandas keeps a column of integers as floats, once it has had a gap."""
    if not _is_number(column.type):
        cause = f"'{name}' is {column.type}, where the first file has row numbers"
        raise place.error(_FIRST, cause)
    values = _decoded(column).to_numpy()
    if (
        values.dtype.kind == "f"
        and (is_split := np.isinf(values) | (values != np.floor(values))).any()
    ):
        raise place.error(is_split, f"'{name}' is {values[is_split][0]}, which is no row number")
    return values


def has_row_numbers(path: Path, layout: EdgeFileOptions) -> bool:
    if format_of(path) != "parquet":
        return False
    pyarrow = _pyarrow(path)
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = _columns(file, layout, path)
            return all(_is_number(file.schema_arrow.field(names[n]).type) for n in (0, -1))
    except (pyarrow.ArrowException, OSError) as error:
        raise unreadable_file_error(path, "Parquet", error) from None
