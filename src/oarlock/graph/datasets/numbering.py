"""Turns the edges of files into numbers: a row for each entity, and an index for each relation.

An entity's row is its index in the embedding table of its type. If the files name their entities by
text, `TextIdNumbering` assigns the rows. If they are Parquet files that hold row numbers already,
`RowNumbering` only checks the numbers.
"""

import abc
import itertools
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

import oarlock
from oarlock.extras import import_extra
from oarlock.graph.datasets.columns import (
    COLUMNS_HINT,
    RELATION_NAMES,
    SAMPLE_ROWS,
    EdgeFileOptions,
    find_edge_columns,
)
from oarlock.graph.datasets.formats import edge_file_format
from oarlock.graph.datasets.named_edges import NamedEdge, read_named_edges
from oarlock.graph.schema import DeclaredSchema, Graph, Relation
from oarlock.io.records.arrow_files import unreadable_file_error
from oarlock.io.records.streams import ReadCallbacks

EdgeArray = NDArray[np.int64]
"""`[edges, 3]`, with the columns `lhs`, `rel` and `rhs`. An entity that has no row is -1."""

# pyarrow is an optional dependency, and has no type annotations.
_ArrowArray: TypeAlias = Any
_ArrowType: TypeAlias = Any
_ParquetFile: TypeAlias = Any

EDGES_PER_BLOCK = 1 << 18

_DEFAULT_RELATION = "edge"
_MAX_RELATIONS_SHOWN = 12
# Integers that would need a far larger table than there are edges are probably ids, and not rows.
_MAX_ROWS_PER_EDGE = 100
_TEXT_IDS_HINT = "If the ids are not row numbers, add data.train.ids=text"


def choose_numbering(
    first_file: Path, declared: DeclaredSchema, options: EdgeFileOptions
) -> "EdgeNumbering":
    """Returns the numbering that the settings ask for, or else the one that fits the first file."""
    has_rows = options.ids == "rows" if options.ids else _has_row_numbers(first_file, options)
    if has_rows:
        return RowNumbering(declared, options)
    return TextIdNumbering(declared, options)


class EdgeNumbering(abc.ABC):
    """Reads a graph's files one after another, and collects its entities and relations.

    The training files must be read first, because only they add text ids and relations.

    Attributes:
        ids: For each entity type, the row of each text id. It is empty in a `RowNumbering`.
    """

    def __init__(self, declared: DeclaredSchema, options: EdgeFileOptions) -> None:
        self._declared = declared
        self._options = options
        self._relations = list(declared.relations or ())
        self._relation_indices = {relation.name: n for n, relation in enumerate(self._relations)}
        self.ids: dict[str, dict[str, int]] = {}

    @abc.abstractmethod
    def read(self, path: Path, is_training: bool, callbacks: ReadCallbacks) -> Iterator[EdgeArray]:
        """Yields the numbered edges of a file, a block at a time."""

    @abc.abstractmethod
    def graph(self, training_edges: int) -> Graph:
        """Returns the graph, once all files have been read."""

    def _relation_index(self, name: str | None, is_training: bool) -> int | None:
        """Returns the index of a relation, or None if it is unknown.

        A training edge adds a relation that is new, unless the settings list the relations. An edge
        that names no relation (`name` is None) gets index 0 if the graph has only one relation.
        """
        if name is None and len(self._relations) == 1:
            return 0
        if name is None and not self._relations:
            name = _DEFAULT_RELATION
        may_add = is_training and self._declared.relations is None
        if name is not None and name not in self._relation_indices and may_add:
            (only_type,) = self._declared.entities
            self._relation_indices[name] = len(self._relations)
            self._relations.append(Relation(name, only_type, only_type))
        return self._relation_indices.get(name or "")

    def _unknown_relation_message(self, name: object) -> str:
        known = ", ".join(relation.name for relation in self._relations[:_MAX_RELATIONS_SHOWN])
        if len(self._relations) > _MAX_RELATIONS_SHOWN:
            known += ", ..."
        if name is None:
            return f"the edge names no relation, and there are several: {known}"
        source = "training edges" if self._declared.relations is None else "settings"
        return f"the relation {name!r} is unknown. The {source} have {known}"


class TextIdNumbering(EdgeNumbering):
    """Gives entities their rows in the order in which the training edges first name them."""

    def __init__(self, declared: DeclaredSchema, options: EdgeFileOptions) -> None:
        super().__init__(declared, options)
        for name, rows in declared.entities.items():
            if rows is not None:
                raise oarlock.InputError(
                    f"entities.{name}: these files have text ids, so they decide the number of "
                    "rows. Give null, or leave entities out."
                )
        self.ids = {name: {} for name in declared.entities}

    def read(self, path: Path, is_training: bool, callbacks: ReadCallbacks) -> Iterator[EdgeArray]:
        """Yields the numbered edges of a file of any format, a block at a time."""
        has_types = self._declared.relations is not None
        edges = read_named_edges(
            path, self._options, callbacks, is_training=is_training, has_types=has_types
        )
        numbered = (self._number_edge(edge, is_training, n == 0) for n, edge in enumerate(edges))
        while True:
            block = np.array(list(itertools.islice(numbered, EDGES_PER_BLOCK)), np.int64)
            if not len(block):
                return
            yield block

    def graph(self, training_edges: int) -> Graph:
        """Returns the graph. Having both the ids `7` and `7.0` is an error, unless `ids=text`."""
        for name, ids in self.ids.items():
            if not ids:
                raise oarlock.InputError(f"No training edge has an entity of type '{name}'.")
        if self._options.ids != "text":
            for ids in self.ids.values():
                twins = [name for name in ids if name[-2:] == ".0" and name[:-2] in ids]
                if twins:
                    raise oarlock.InputError(
                        f"The edges have both the ids {twins[0][:-2]} and {twins[0]}. If those are "
                        "one entity, write it one way. If they are two, add data.train.ids=text."
                    )
        return Graph({name: len(ids) for name, ids in self.ids.items()}, self._relations)

    def _number_edge(
        self, edge: NamedEdge, is_training: bool, is_first: bool
    ) -> tuple[int, int, int]:
        """Returns an edge as numbers. Only a training edge gives a row to a new entity."""
        rel = self._relation_index(edge.rel, is_training)
        if rel is None:
            rel = self._relation_by_position(edge)
        if rel is None:
            message = self._unknown_relation_message(edge.rel)
            if is_first:  # If the very first edge fails, the wrong column was probably read.
                message += f". {COLUMNS_HINT.removesuffix('.')}"
            raise edge.error(message)
        relation = self._relations[rel]
        source_rows = self.ids[relation.lhs]
        target_rows = self.ids[relation.rhs]
        if not is_training:
            return source_rows.get(edge.lhs, -1), rel, target_rows.get(edge.rhs, -1)
        lhs = source_rows.setdefault(edge.lhs, len(source_rows))
        rhs = target_rows.setdefault(edge.rhs, len(target_rows))
        return lhs, rel, rhs

    def _relation_by_position(self, edge: NamedEdge) -> int | None:
        """Reads a number in a Parquet or Arrow file as an index into the settings' relations."""
        is_index = edge.rel is not None and edge.rel.isdecimal() and edge.unit == "row"
        if not is_index or not self._declared.relations:
            return None
        index = int(edge.rel or 0)
        return index if index < len(self._relations) else None


class _BatchLocation(NamedTuple):
    """Where a batch of rows is in its file, for error messages."""

    path: Path
    first_row: int

    def error(self, cause: str, is_wrong: NDArray[np.bool_] | None = None) -> oarlock.InputError:
        """Returns an error that names the first row marked in `is_wrong`, or the batch's first."""
        offset = 0 if is_wrong is None else int(is_wrong.argmax())
        return oarlock.InputError(f"{self.path}, row {self.first_row + offset}: {cause}.")


class RowNumbering(EdgeNumbering):
    """Checks the edges of Parquet files whose `lhs` and `rhs` are row numbers.

    A type whose size is not declared gets rows up to the largest number in any split.
    """

    def __init__(self, declared: DeclaredSchema, options: EdgeFileOptions) -> None:
        super().__init__(declared, options)
        self._type_names = list(declared.entities)
        self._row_limits = np.array([rows or 2**63 - 1 for rows in declared.entities.values()])
        self._largest_rows = np.zeros(len(self._type_names), np.int64)

    def read(self, path: Path, is_training: bool, callbacks: ReadCallbacks) -> Iterator[EdgeArray]:
        """Yields the checked edges of a Parquet file, a block at a time."""
        pyarrow = _import_pyarrow(path)
        first_row = 1
        try:
            with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                names = _edge_column_names(file, self._options, path)
                partition = _partition_relation(path) if len(names) == 2 else None
                for batch in file.iter_batches(EDGES_PER_BLOCK, columns=names):
                    columns = {name: batch.column(name) for name in names}
                    if partition is not None:
                        lhs, rhs = columns.items()
                        columns = dict([lhs, ("rel", pyarrow.repeat(partition, len(batch))), rhs])
                    yield self._convert(columns, is_training, _BatchLocation(path, first_row))
                    first_row += len(batch)
                    callbacks.advance(path.stat().st_size * len(batch) // file.metadata.num_rows)
        except (pyarrow.ArrowException, OSError) as error:
            raise unreadable_file_error(path, "Parquet", error) from None

    def graph(self, training_edges: int) -> Graph:
        """Returns the graph. Numbers that seem too large to be rows are refused."""
        max_plausible_row = max(_MAX_ROWS_PER_EDGE * training_edges, 2**20)
        sizes = {}
        for name, largest in zip(self._type_names, self._largest_rows.tolist(), strict=True):
            declared_rows = self._declared.entities[name]
            if declared_rows is None and largest > max_plausible_row:
                raise oarlock.InputError(
                    f"The ids of {name} reach {largest:,} in {training_edges:,} edges. "
                    f"{_TEXT_IDS_HINT}. If they are, give the table's size, as in "
                    f"data.train.entities={{{name}: {largest + 1}}}."
                )
            sizes[name] = declared_rows or largest + 1
        return Graph(sizes, self._relations)

    def _convert(
        self, columns: dict[str, _ArrowArray], is_training: bool, location: _BatchLocation
    ) -> EdgeArray:
        """Checks a batch's columns (source, any relation, target), and returns them as edges."""
        for name, column in columns.items():
            is_null = column.is_null(nan_is_null=True)
            if is_null.true_count:
                raise location.error(f"'{name}' is null", is_null.to_numpy(zero_copy_only=False))
        lhs_name, *rel_names, rhs_name = columns
        rel_column = columns[rel_names[0]] if rel_names else None
        edges = np.empty((len(columns[lhs_name]), 3), np.int64)
        edges[:, 1] = self._convert_relations(rel_column, is_training, location)
        end_types = Graph(dict.fromkeys(self._type_names, 0), self._relations).end_types()
        for side, name in enumerate((lhs_name, rhs_name)):
            rows = _whole_numbers(columns[name], name, location)
            types = end_types[edges[:, 1], side]
            is_outside = (rows < 0) | (rows >= self._row_limits[types])
            if is_outside.any():
                type_name = self._type_names[types[is_outside][0]]
                size = self._declared.entities[type_name]
                if size:
                    problem = f"{type_name} has rows 0 to {size - 1:,}"
                else:
                    problem = f"{type_name} has no such row. {_TEXT_IDS_HINT}"
                cause = f"'{name}' is {rows[is_outside][0]}, but {problem}"
                raise location.error(cause, is_outside)
            edges[:, 2 * side] = rows
            np.maximum.at(self._largest_rows, types, edges[:, 2 * side])
        return edges

    def _convert_relations(
        self, column: _ArrowArray | None, is_training: bool, location: _BatchLocation
    ) -> NDArray[np.int64] | int:
        """Returns each edge's relation index, or a single index for all if `column` is None."""
        if column is None:
            only = self._relation_index(None, is_training)
            if only is None:
                raise location.error(self._unknown_relation_message(None))
            return only
        # Each distinct value is looked up once. `codes` says which of them each edge has.
        column = _decode_dictionary(column)
        if _is_numeric(column.type):
            numbers = _whole_numbers(column, "rel", location)
            distinct, codes = np.unique(numbers, return_inverse=True)
            values = distinct.tolist()
        else:
            if not str(column.type).endswith(("string", "binary", "string_view", "bool")):
                raise location.error(f"'rel' is {column.type}, not a name or a number")
            if "binary" in str(column.type):  # Hive and Impala store text as bytes.
                column = column.cast("string")
            encoded = column.dictionary_encode()
            values = encoded.dictionary.to_pylist()
            codes = encoded.indices.to_numpy()
        found = [self._relation_for_value(value, is_training) for value in values]
        indices = np.array([-1 if index is None else index for index in found])[codes]
        is_unknown = indices < 0
        if is_unknown.any():
            first_unknown = values[codes[is_unknown][0]]
            raise location.error(self._unknown_relation_message(first_unknown), is_unknown)
        return indices

    def _relation_for_value(self, value: str | float, is_training: bool) -> int | None:
        """Returns the index of the relation that a cell stands for, or None if it is unknown.

        If the settings list the relations, a number is an index into that list. Otherwise the
        number is the relation's name.
        """
        if isinstance(value, str):
            name = value.strip()
            return self._relation_index(name, is_training) if name else None
        if self._declared.relations is not None:
            return int(value) if 0 <= value < len(self._relations) else None
        return self._relation_index(str(int(value)), is_training) if value >= 0 else None


def _has_row_numbers(path: Path, options: EdgeFileOptions) -> bool:
    """Returns whether a file is Parquet whose sources and targets are numbers."""
    if edge_file_format(path) != "parquet":
        return False
    pyarrow = _import_pyarrow(path)
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = _edge_column_names(file, options, path)
            ends = names[0], names[-1]
            return all(_is_numeric(file.schema_arrow.field(name).type) for name in ends)
    except (pyarrow.ArrowException, OSError) as error:
        raise unreadable_file_error(path, "Parquet", error) from None


def _import_pyarrow(path: Path) -> ModuleType:
    """Returns `pyarrow`, with `pyarrow.parquet` imported too."""
    import_extra("pyarrow.parquet", "parquet", f"Reading {path.name}")
    return import_extra("pyarrow", "parquet", f"Reading {path.name}")


def _partition_relation(path: Path) -> int | str | None:
    """Returns the relation that a folder such as `rel=2` gives, as pandas and Spark write them."""
    for folder in reversed(path.parent.parts):
        name, _, value = folder.partition("=")
        if name.casefold() in RELATION_NAMES and value:
            return int(value) if value.isdecimal() else unquote(value)
    return None


def _edge_column_names(file: _ParquetFile, options: EdgeFileOptions, path: Path) -> list[str]:
    """Returns the names of the file's columns for the source, any relation, and the target."""
    names = file.schema_arrow.names

    def sample_values(index: int) -> set[str]:
        batch = next(file.iter_batches(SAMPLE_ROWS, columns=[names[index]]), None)
        if batch is None or _partition_relation(path) is not None:
            return set()
        return set(map(str, batch.column(0).to_pylist())) - {"None", ""}

    return [names[index] for index in find_edge_columns(names, options, sample_values, str(path))]


def _decode_dictionary(column: _ArrowArray) -> _ArrowArray:
    """Returns the plain values of a column, which may be dictionary-encoded."""
    return column.dictionary_decode() if hasattr(column, "dictionary_decode") else column


def _is_numeric(arrow_type: _ArrowType) -> bool:
    is_dictionary = hasattr(arrow_type, "index_type")
    name = str(arrow_type.value_type if is_dictionary else arrow_type)
    return name.startswith(("int", "uint", "float", "double"))


def _whole_numbers(column: _ArrowArray, name: str, location: _BatchLocation) -> NDArray[Any]:
    """Returns a column that must hold whole numbers, in its own dtype.

    Floats are accepted, because pandas turns integers into floats once a value has been missing.
    """
    if not _is_numeric(column.type):
        raise location.error(f"'{name}' is {column.type}, where the first file has row numbers")
    values = _decode_dictionary(column).to_numpy()
    if values.dtype.kind == "f":
        is_not_whole = np.isinf(values) | (values != np.floor(values))
        if is_not_whole.any():
            cause = f"'{name}' is {values[is_not_whole][0]}, which is no row number"
            raise location.error(cause, is_not_whole)
    return values
