"""Prepares files of star graphs once, into the cache.

The lines are parsed and checked a block at a time, so a file may be larger than memory. The cache
then holds each split as a table of token ids, which all ranks map into memory. A row of the table
has the two nodes of each edge, and then the nodes of the path.
"""

import contextlib
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import oarlock
from oarlock.recipes.stargraph.graphs import IntArray, is_held_out
from oarlock.recipes.stargraph.notation import LABEL_DIGITS, GraphLine, format_nodes
from oarlock.text import find_files, read_lines

Split = Literal["train", "validation"]

_SPLITS: tuple[Split, ...] = ("train", "validation")
# Raise this number with any change that makes the same files give another entry in the cache.
_CACHE_VERSION = 1
_BLOCK_LINES = 4096
_DIGITS = b"0123456789"
_SEPARATORS_TO_SPACES = bytes.maketrans(b",|/=\n", b"     ")


@dataclass(frozen=True)
class GraphTable:
    """The graphs of one split, in the cache.

    Attributes:
        file: The file that holds the table.
        labels: The sorted labels of both splits. A label's token id is its index here.
        edge_count: The number of edges in a graph.
        path_length: The number of nodes in a path.
        count: The number of graphs.
    """

    file: Path
    labels: IntArray
    edge_count: int
    path_length: int
    count: int

    @functools.cached_property
    def _rows(self) -> NDArray[Any]:
        shape = self.count, 2 * self.edge_count + self.path_length
        return np.memmap(self.file, _id_dtype(self.labels), "r", shape=shape)

    def __getstate__(self) -> dict[str, object]:
        """Returns the state without the memory map, which pickling would copy in full."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def read(self, indices: IntArray) -> tuple[IntArray, IntArray]:
        """Returns the token ids of the edges, as `[graphs, edges, 2]`, and those of the paths."""
        return _edges_and_paths(np.asarray(self._rows[indices], np.int64), self.edge_count)

    def fingerprint(self, count: int) -> str:
        """Returns a hash of the labels and of the first `count` graphs."""
        if count == self.count:
            return self.file.with_suffix(".sha256").read_text()
        return self.compute_fingerprint(count)

    def compute_fingerprint(self, count: int) -> str:
        """Computes `fingerprint` from the graphs. Checkpoints store it, so it must not change."""
        digest = hashlib.sha256(self.labels.tobytes())
        edge_columns = 2 * self.edge_count
        for columns in (slice(edge_columns), slice(edge_columns, None)):
            for start in range(0, count, _BLOCK_LINES):
                stop = min(start + _BLOCK_LINES, count)
                digest.update(self._rows[start:stop, columns].astype(np.int64, "C").data)
        return digest.hexdigest()


def prepare_graphs(path: Path, held_out: float) -> dict[Split, GraphTable]:
    """Returns both splits of the graphs in a file or a folder, which is read only the first time.

    `held_out` is the share of the graphs for validation, unless the files' names give the splits.
    """
    found = find_files(path, "text")
    files = [file.path for file in (*found.train, *found.validation)]
    splits: list[Split | None] = [None] * len(files)
    if found.validation:
        splits = ["train" if n < len(found.train) else "validation" for n in range(len(files))]
    key = ["star graphs", _CACHE_VERSION, splits, None if found.validation else held_out]

    def build(folder: Path, advance: Callable[[int], None]) -> None:
        reader = _GraphReader(advance)
        _write_tables(folder, reader, list(zip(files, splits, strict=True)), held_out)

    return _open_tables(oarlock.cached(f"Reading the graphs in {path}", key, files, build))


def _open_tables(folder: Path) -> dict[Split, GraphTable]:
    sizes = json.loads((folder / "sizes.json").read_text())
    labels = np.load(folder / "labels.npy")
    return {
        split: GraphTable(folder / f"{split}.bin", labels, sizes["edges"], sizes["nodes"], count)
        for split, count in sizes["counts"].items()
    }


def _write_tables(
    folder: Path, reader: "_GraphReader", files: list[tuple[Path, Split | None]], held_out: float
) -> None:
    """Fills an entry of the cache. A file whose split is None is divided by `held_out`.

    A label's token id is known only after the last line, so the blocks wait in a scratch file.
    """
    labels = np.zeros(0, np.int64)
    block_splits: list[Split] = []
    counts = dict.fromkeys(_SPLITS, 0)
    scratch_file = folder / "blocks"
    with scratch_file.open("w+b") as scratch, contextlib.ExitStack() as stack:
        for file, file_split in files:
            for rows in reader.read(file):
                new_labels = rows[~np.isin(rows, labels)]
                if len(new_labels):
                    labels = np.union1d(labels, new_labels)
                is_validation = np.full(len(rows), file_split == "validation")
                if file_split is None:
                    edges, _ = _edges_and_paths(rows, reader.edge_count)
                    is_validation = is_held_out(edges, held_out)
                narrow_rows = rows.astype(np.min_scalar_type(labels[-1]))
                for split in _SPLITS:
                    np.save(scratch, narrow_rows[is_validation == (split == "validation")])
                    block_splits.append(split)

        scratch.seek(0)
        tables = {
            split: stack.enter_context((folder / f"{split}.bin").open("wb")) for split in _SPLITS
        }
        for split in block_splits:
            rows = np.load(scratch)
            if labels[-1] != len(labels) - 1:  # Otherwise each label is its own id.
                rows = labels.searchsorted(rows.astype(np.int64))
            tables[split].write(rows.astype(_id_dtype(labels)).tobytes())
            counts[split] += len(rows)
    scratch_file.unlink()

    np.save(folder / "labels.npy", labels)
    sizes = {"edges": reader.edge_count, "nodes": reader.path_length, "counts": counts}
    (folder / "sizes.json").write_text(json.dumps(sizes))
    for table in _open_tables(folder).values():
        table.file.with_suffix(".sha256").write_text(table.compute_fingerprint(table.count))


def _id_dtype(labels: IntArray) -> np.dtype[Any]:
    return np.min_scalar_type(len(labels) - 1).newbyteorder("<")


def _edges_and_paths(rows: IntArray, edge_count: int) -> tuple[IntArray, IntArray]:
    edges, paths = np.split(rows, [2 * edge_count], 1)
    return edges.reshape(len(rows), edge_count, 2), paths


class _GraphReader:
    """Reads files whose graphs must all have the size of the first one.

    Args:
        advance: Is called with the number of bytes that have been read, for a progress bar.
    """

    def __init__(self, advance: Callable[[int], None]) -> None:
        self._advance = advance
        self.edge_count = 0
        self.path_length = 0

    def read(self, file: Path) -> Iterator[IntArray]:
        """Yields the labels of a file's graphs, in blocks that have a row for each graph."""
        lines = read_lines(file)
        unreported_bytes = file.stat().st_size
        first_number = 1
        has_graphs = False
        while block := list(itertools.islice(lines, _BLOCK_LINES)):
            text = "\n".join(filter(None, map(str.strip, block)))
            if text:
                has_graphs = True
                rows = self._parse_at_once(text) if self.edge_count else None
                yield self._parse_each(block, file, first_number) if rows is None else rows
            first_number += len(block)
            # The text of a compressed file is longer than the file.
            read_bytes = min(len(text) + 1, unreported_bytes)
            self._advance(read_bytes)
            unreported_bytes -= read_bytes
        if not has_graphs:
            raise oarlock.InputError(f"{file} holds no graphs.")

    def _parse_at_once(self, text: str) -> IntArray | None:
        """Parses and checks many lines with array operations.

        It returns None if any line is wrong, or has spaces within it. `_parse_each` handles those.
        """
        data = f"{text}\n".encode()
        count = data.count(b"\n")
        separators = b"|".join([b","] * self.edge_count) + b"/,=" + b"," * (self.path_length - 1)
        if data.translate(None, _DIGITS) != (separators + b"\n") * count:
            return None
        numbers = np.fromstring(data.translate(_SEPARATORS_TO_SPACES), np.int64, sep=" ")
        if len(numbers) != count * (len(separators) + 1) or numbers.max() >= 10**LABEL_DIGITS:
            return None
        edge_columns = 2 * self.edge_count
        lines = numbers.reshape(count, -1)
        source_and_goal = lines[:, edge_columns : edge_columns + 2]
        rows = np.delete(lines, [edge_columns, edge_columns + 1], 1)
        edges, paths = _edges_and_paths(rows, self.edge_count)
        is_right = np.array_equal(source_and_goal, paths[:, [0, -1]])
        return rows if is_right and _paths_follow_edges(edges, paths) else None

    def _parse_each(self, lines: Sequence[str], file: Path, first_number: int) -> IntArray:
        """Parses the lines one by one, and refuses a wrong one with its number and the cause."""
        rows = []
        for number, text in enumerate(lines, first_number):
            if not text.strip():
                continue
            try:
                line = GraphLine.parse(text)
                self._check(line)
            except oarlock.InputError as error:
                raise oarlock.InputError(f"{file}, line {number}: {error}.") from None
            rows.append([*itertools.chain(*line.edges), *line.path])
        return np.array(rows, np.int64)

    def _check(self, line: GraphLine) -> None:
        """Checks that a line's answer is right, and that its graph has the size of the first."""
        if line.answer != line.path:
            answer = format_nodes(line.answer)
            problem = f"the path is {answer:.60}" if answer else "it has no path after an '='"
            raise oarlock.InputError(f"{problem}, but the edges give {format_nodes(line.path)}")
        if not self.edge_count:
            self.edge_count = len(line.edges)
            self.path_length = len(line.path)
        if (len(line.edges), len(line.path)) != (self.edge_count, self.path_length):
            raise oarlock.InputError(
                f"it has {len(line.edges)} edges and a path of {len(line.path)} nodes, but the "
                f"first graph has {self.edge_count} and {self.path_length}. All must be of one size"
            )


def _paths_follow_edges(edges: IntArray, paths: IntArray) -> bool:
    """Returns whether every path is the one that `GraphLine.parse` would work out.

    That needs each node to have at most one parent, each step of the path to be an edge, and the
    path not to return to its source.
    """
    parents = edges[..., 0]
    children = edges[..., 1]
    has_two_parents = np.diff(np.sort(children), axis=1) == 0
    is_step = (parents[:, None] == paths[:, :-1, None]) & (children[:, None] == paths[:, 1:, None])
    returns = paths[:, 1:] == paths[:, :1]
    return bool(is_step.any(2).all() and not has_two_parents.any() and not returns.any())
