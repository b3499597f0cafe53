"""Writes a graph's edges into the cache once, as binary files that every run maps into memory.

The prepared folder holds:

    <split>.edges   The edges of `train`, `validation` or `test`, as three int64 for each.
    graph.json      The entity types and the relations.
    ids-*.npy       The entities' text ids, if the user's files had any.
    train.sha256    A hash of the training edges.

The training edges are handled a block at a time, so they need not fit in memory. No edge of the
validation or the test split is left among them.
"""

import hashlib
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import oarlock
from oarlock.graph.datasets.columns import EdgeFileOptions
from oarlock.graph.datasets.numbering import EDGES_PER_BLOCK, EdgeArray, choose_numbering
from oarlock.graph.datasets.planted import PlantedGraph
from oarlock.graph.datasets.remote import local_copy
from oarlock.graph.schema import DeclaredSchema, Graph, save_ids
from oarlock.io.records.listing import list_files
from oarlock.io.records.splits import log_unused_files, select_data_files, splits_from_names
from oarlock.io.records.streams import ReadCallbacks

log = logging.getLogger(__name__)

SPLITS = ("train", "validation", "test")

_CACHE_FORMAT = "edges 2"
_DIGEST_FILE = "train.sha256"
_BYTES_PER_EDGE = 24
_MAX_HELD_OUT = 10_000
# Published graphs come with scripts, with false edges, and with lists of their entities.
_NOT_AN_EDGE_FILE = re.compile(
    r".*\.(dict|py|sh|ipynb|md|pdf|ya?ml|zip|tgz|tar(\.\w+)?)"
    r"|(.*[\W_])?neg(atives?)?([\W_].*)?"
    r"|(entit(y|ies)|relations?|nodes?|vertices)([2_-]?(ids?|names?|labels?|text|types?))?\..*"
    r"|(notes|stats?|info|meta(data)?)\..*",
    re.IGNORECASE,
)


def prepare_files(
    source: str | os.PathLike[str],
    declared: DeclaredSchema,
    options: EdgeFileOptions,
    held_out: float,
) -> Graph:
    """Prepares the edges of a file, a folder or a glob, unless the cache has them already."""
    splits = find_splits(source)

    def build(folder: Path, advance: Callable[[int], None]) -> None:
        numbering = choose_numbering(splits["train"][0], declared, options)
        callbacks = ReadCallbacks(advance)
        for split, paths in splits.items():
            by_file = (numbering.read(path, split == "train", callbacks) for path in paths)
            _write_edges(folder, split, itertools.chain.from_iterable(by_file))
            training_count = len(map_edges(folder, "train"))
            if not training_count:
                raise oarlock.InputError(f"{paths[0]} has no edges.")
        for type_number, ids in enumerate(numbering.ids.values()):
            save_ids(folder, type_number, oarlock.Ids.of(ids))
        _finish(folder, numbering.graph(training_count), held_out)

    files = [path for paths in splits.values() for path in paths]
    file_counts = {split: len(paths) for split, paths in splits.items()}
    # A folder such as `rel=2` gives the relation of its files, so its name is in the cache key.
    partitions = [part for file in files for part in file.parent.parts if "=" in part]
    key = [
        _CACHE_FORMAT,
        file_counts,
        partitions,
        list(declared.entities.items()),
        declared.relations,
        options,
        held_out,
    ]
    return Graph.load(oarlock.cached("Numbering the edges", key, files, build))


def prepare_planted(planted: PlantedGraph, held_out: float) -> Graph:
    """Generates and prepares a graph, unless the cache has it already."""

    def build(folder: Path, advance: Callable[[int], None]) -> None:
        _write_edges(folder, "train", [planted.edges()])
        _finish(folder, planted.graph(), held_out)

    key = [_CACHE_FORMAT, planted, held_out]
    return Graph.load(oarlock.cached("Generating a graph", key, [], build))


def find_splits(source: str | os.PathLike[str]) -> dict[str, list[Path]]:
    """Returns the files of each split in a file, a folder, a glob or a URL, with `train` first.

    The names of the files give their splits. If no file is named for training, the training files
    are those that are named for no split. If it is unclear whether a file holds training edges, as
    for an `extra.txt` beside `train.txt`, an `InputError` asks the user to rename or move it.
    """
    local = local_copy(os.fspath(source)) if "://" in os.fspath(source) else source
    if Path(local).is_file():
        return {"train": [Path(local)]}
    paths = list_files(local)
    # Tools that write tables keep their metadata in files whose names start with an underscore.
    data_files = [path for path in select_data_files(paths) if not path.name.startswith("_")]
    edge_files = [path for path in data_files if not _NOT_AN_EDGE_FILE.fullmatch(path.name)]
    if not edge_files:
        edge_files = data_files
    by_split: dict[str | None, list[Path]] = {}
    for path, split in splits_from_names(edge_files, paths).items():
        by_split.setdefault(split, []).append(path)

    without_split = by_split.get(None, [])
    if "train" in by_split:
        doubtful = without_split
    else:
        doubtful = sorted(set(data_files) - set(edge_files))
        by_split["train"] = without_split
    if doubtful:
        raise oarlock.InputError(
            f"Does {doubtful[0]} hold edges to train on? If so, start the names of all such files "
            "with 'train'. If not, move it, or give data.path a glob that leaves it out."
        )
    if not by_split["train"]:
        raise oarlock.InputError(f"{source} has no file of training edges, such as train.txt.")
    splits = {split: by_split[split] for split in SPLITS if split in by_split}
    log_unused_files(source, paths, itertools.chain(*splits.values()))
    return splits


def map_edges(folder: Path, split: str) -> EdgeArray:
    """Maps the edges of a prepared split into memory. A split without a file has no edges."""
    file = _edge_file(folder, split)
    if not file.exists() or not file.stat().st_size:
        return np.empty((0, 3), np.int64)
    return np.asarray(np.memmap(file, np.int64, "r")).reshape(-1, 3)


def read_edge_blocks(folder: Path, split: str) -> Iterator[EdgeArray]:
    """Yields the edges of a prepared split, a block at a time.

    The blocks are read and not memory-mapped, because mapped pages would stay in the process's
    resident memory after a pass over the split.
    """
    file = _edge_file(folder, split)
    for start in range(0, len(map_edges(folder, split)), EDGES_PER_BLOCK):
        block = np.fromfile(file, np.int64, 3 * EDGES_PER_BLOCK, offset=start * _BYTES_PER_EDGE)
        yield block.reshape(-1, 3)


def read_training_digest(folder: Path) -> str:
    """Returns the SHA-256 of a prepared graph's training edges."""
    return (folder / _DIGEST_FILE).read_text()


def _edge_file(folder: Path, split: str) -> Path:
    return folder / f"{split}.edges"


def _write_edges(folder: Path, split: str, blocks: Iterable[EdgeArray]) -> None:
    with _edge_file(folder, split).open("wb") as file:
        for block in blocks:
            file.write(block.tobytes())


def _finish(folder: Path, graph: Graph, held_out: float) -> None:
    """Separates the held-out edges from the training edges, and writes the remaining files."""
    given_splits = [split for split in ("validation", "test") if len(map_edges(folder, split))]
    if held_out and not given_splits:
        _hold_out(folder, held_out)
        _drop_repeats(folder, "validation")
        _drop_from_training(folder, "validation", "Set held_out=0.")
    for split in given_splits:
        repeats = _drop_repeats(folder, split)
        if repeats:
            log.info("%d %s edges repeat others, and are scored once.", repeats, split)
        leaks = _drop_from_training(folder, split, "Give other edges to hold out.")
        if leaks:
            log.info("%d training edges are %s edges too, and are not trained on.", leaks, split)
    with _edge_file(folder, "train").open("rb") as file:
        (folder / _DIGEST_FILE).write_text(hashlib.file_digest(file, "sha256").hexdigest())
    graph.save(folder)


def _hold_out(folder: Path, share: float) -> None:
    """Moves a random share of the training edges to the validation split.

    The edges at the end of the training file are moved into the gaps that this leaves, so the file
    only has to be truncated, and not rewritten.
    """
    edges = np.memmap(_edge_file(folder, "train"), np.int64, "r+").reshape(-1, 3)
    count = min(max(round(share * len(edges)), 1), _MAX_HELD_OUT, len(edges) - 1)
    chosen = np.random.default_rng(0).choice(len(edges), count, replace=False)
    _write_edges(folder, "validation", [edges[chosen]])
    remaining = len(edges) - count
    holes = chosen[chosen < remaining]
    unchosen_tail = np.setdiff1d(np.arange(remaining, len(edges)), chosen)
    edges[holes] = edges[unchosen_tail]
    del edges  # The file must be unmapped before it is truncated.
    os.truncate(_edge_file(folder, "train"), remaining * _BYTES_PER_EDGE)


def _drop_repeats(folder: Path, split: str) -> int:
    """Keeps only the first copy of each edge of a split, and returns how many were dropped.

    An edge that has a -1 is always kept. Every entity without a row is -1, so two such edges may
    look equal and still be about different entities.
    """
    edges = np.array(map_edges(folder, split))
    is_kept = edges.min(1) < 0
    _, first_copies = np.unique(edges, return_index=True, axis=0)
    is_kept[first_copies] = True
    _write_edges(folder, split, [edges[is_kept]])
    return int((~is_kept).sum())


def _drop_from_training(folder: Path, split: str, advice: str) -> int:
    """Removes every copy of a split's edges from the training edges, and returns how many went."""
    held_out = np.array(map_edges(folder, split))
    count_before = len(map_edges(folder, "train"))
    bytes_kept = 0
    # The file is compacted in place, since the writes never get ahead of the reads.
    with _edge_file(folder, "train").open("r+b") as file:
        for block in read_edge_blocks(folder, "train"):
            bytes_kept += file.write(block[~_is_among(block, held_out)].tobytes())
        file.truncate(bytes_kept)
    if not bytes_kept:
        raise oarlock.InputError(
            f"Every training edge is a {split} edge too, so none is left to train on. {advice}"
        )
    return count_before - bytes_kept // _BYTES_PER_EDGE


def _is_among(edges: EdgeArray, others: EdgeArray) -> NDArray[np.bool_]:
    """Returns whether each of `edges` is also in `others`."""

    def as_scalars(array: EdgeArray) -> NDArray[np.void]:
        return np.ascontiguousarray(array).view(f"V{_BYTES_PER_EDGE}")[:, 0]

    # A cheap test of the two ends comes first, so that few whole edges have to be compared.
    is_match = np.isin(edges[:, 0], others[:, 0]) & np.isin(edges[:, 2], others[:, 2])
    is_match[is_match] = np.isin(as_scalars(edges[is_match]), as_scalars(others))
    return is_match
