"""Finds the files of a graph's splits.

Writes a graph's edges once, as files of numbers that every run maps into memory.
"""

import hashlib
import itertools
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import oarlock
from oarlock.graph.datasets.columns import EdgeFileOptions
from oarlock.graph.datasets.numbering import BLOCK, ByName, ByRow, EdgeArray, has_row_numbers
from oarlock.graph.datasets.planted import Planted
from oarlock.graph.schema import Declared, Graph, save_ids
from oarlock.io.records.listing import list_files
from oarlock.io.records.splits import log_unused_files, select_data_files, splits_from_names
from oarlock.io.records.streams import ReadCallbacks

SPLITS = ("train", "validation", "test")

# Published graphs come with lists of their entities, with false edges, and with scripts.
_NO_EDGES = re.compile(
    r".*\.(dict|py|sh|ipynb|md|pdf|ya?ml|zip|tgz|tar(\.\w+)?)"
    r"|(.*[\W_])?neg(atives?)?([\W_].*)?"
    r"|(entit(y|ies)|relations?|nodes?|vertices)([2_-]?(ids?|names?|labels?|text|types?))?\..*"
    r"|(notes|stats?|info|meta(data)?)\..*",
    re.IGNORECASE,
)


def find_splits(source: str | os.PathLike[str]) -> dict[str, list[Path]]:
    """Returns the files of each split in a file, a folder or a glob.

    If no file is named for training, those that are named for no split are.
    """
    if Path(source).is_file():
        return {"train": [Path(source)]}
    paths = list_files(source)
    # Tools that write tables keep their notes in files that start with an underscore.
    data = [path for path in select_data_files(paths) if not path.name.startswith("_")]
    edges = [path for path in data if not _NO_EDGES.fullmatch(path.name)] or data
    named: dict[str | None, list[Path]] = {}
    for path, split in splits_from_names(edges, paths).items():
        named.setdefault(split, []).append(path)
    doubtful = named.get(None, []) if "train" in named else sorted({*data} - {*edges})
    if doubtful:
        raise oarlock.InputError(
            f"Does {doubtful[0]} hold edges to train on? If so, start the names of all such files "
            "with 'train'. If not, move it, or give data.path a glob that leaves it out."
        )
    if not named.setdefault("train", named.get(None, [])):
        raise oarlock.InputError(f"{source} has no file of training edges, such as train.txt.")
    splits = {split: named[split] for split in SPLITS if split in named}
    log_unused_files(source, paths, itertools.chain(*splits.values()))
    return splits


log = logging.getLogger(__name__)

_FORMAT = "edges 2"
_DESCRIPTION = "graph.json"
_DIGEST = "train.sha256"
_EDGE_BYTES = 24
MOST_HELD_OUT = 10_000


def from_files(
    source: str | os.PathLike[str],
    declared: Declared,
    layout: EdgeFileOptions,
    held_out: float,
) -> Graph:
    splits = find_splits(source)

    def build(folder: Path, advance: Callable[[int], None]) -> None:
        by_row = layout.ids == "rows" if layout.ids else has_row_numbers(splits["train"][0], layout)
        numbering = (ByRow if by_row else ByName)(declared, layout)
        watcher = ReadCallbacks(advance)
        for split, paths in splits.items():
            blocks = (b for path in paths for b in numbering.read(path, split == "train", watcher))
            _write(folder, split, blocks)
            if not (edges := len(edges_of(folder, "train"))):
                raise oarlock.InputError(f"{paths[0]} has no edges.")
        for number, names in enumerate(numbering.ids.values()):
            save_ids(folder, number, oarlock.Ids.of(names))
        _finish(folder, numbering.graph(edges), held_out)

    files = [path for paths in splits.values() for path in paths]
    counts = {split: len(paths) for split, paths in splits.items()}
    partitions = [part for file in files for part in file.parent.parts if "=" in part]
    key = [
        _FORMAT,
        counts,
        partitions,
        list(declared.entities.items()),
        declared.relations,
        layout,
    ]
    return _opened(oarlock.cached("Numbering the edges", [*key, held_out], files, build))


def from_planted(planted: Planted, held_out: float) -> Graph:
    def build(folder: Path, advance: Callable[[int], None]) -> None:
        _write(folder, "train", [planted.edges()])
        _finish(folder, planted.graph(), held_out)

    return _opened(oarlock.cached("Generating a graph", [_FORMAT, planted, held_out], [], build))


def _file(folder: Path, split: str) -> Path:
    return folder / f"{split}.edges"


def _write(folder: Path, split: str, blocks: Iterable[EdgeArray]) -> None:
    with _file(folder, split).open("wb") as file:
        for block in blocks:
            file.write(block.tobytes())


def _finish(folder: Path, graph: Graph, held_out: float) -> None:
    given = [split for split in ("validation", "test") if len(edges_of(folder, split))]
    if held_out and not given:
        _hold_out(folder, held_out)
        _drop_repeats(folder, "validation")
        _drop_from_training(folder, "validation", "Set held_out=0.")
    for split in given:
        if repeats := _drop_repeats(folder, split):
            log.info("%d %s edges repeat others, and are scored once.", repeats, split)
        if leaks := _drop_from_training(folder, split, "Give other edges to hold out."):
            log.info("%d training edges are %s edges too, and are not trained on.", leaks, split)
    with _file(folder, "train").open("rb") as file:
        (folder / _DIGEST).write_text(hashlib.file_digest(file, "sha256").hexdigest())
    (folder / _DESCRIPTION).write_text(json.dumps(graph.as_data()))


def _hold_out(folder: Path, fraction: float) -> None:
    """The last edges move into the gaps, so that the file is not written again."""
    edges = np.memmap(_file(folder, "train"), np.int64, "r+").reshape(-1, 3)
    count = min(max(round(fraction * len(edges)), 1), MOST_HELD_OUT, len(edges) - 1)
    chosen = np.random.default_rng(0).choice(len(edges), count, replace=False)
    _write(folder, "validation", [edges[chosen]])
    kept = len(edges) - count
    edges[chosen[chosen < kept]] = edges[np.setdiff1d(np.arange(kept, len(edges)), chosen)]
    del edges
    os.truncate(_file(folder, "train"), kept * _EDGE_BYTES)


def _are_among(edges: EdgeArray, others: EdgeArray) -> NDArray[np.bool_]:
    found = np.isin(edges[:, 0], others[:, 0]) & np.isin(edges[:, 2], others[:, 2])
    whole, theirs = (
        np.ascontiguousarray(e).view(f"V{_EDGE_BYTES}")[:, 0] for e in (edges[found], others)
    )
    found[found] = np.isin(whole, theirs)
    return found


def _drop_repeats(folder: Path, split: str) -> int:
    """Keeps the first copy of each edge, and returns how many went. Unseen ends may differ."""
    edges = np.array(edges_of(folder, split))
    is_kept = edges.min(1) < 0
    is_kept[np.unique(edges, return_index=True, axis=0)[1]] = True
    _write(folder, split, [edges[is_kept]])
    return int((~is_kept).sum())


def _drop_from_training(folder: Path, split: str, advice: str) -> int:
    """Takes every copy of the split's edges out of those for training, and returns how many."""
    held = np.array(edges_of(folder, split))
    before = len(edges_of(folder, "train"))
    kept = 0
    with _file(folder, "train").open("r+b") as file:
        for block in blocks_of(folder, "train"):
            kept += file.write(block[~_are_among(block, held)].tobytes())
        file.truncate(kept)
    if not kept:
        raise oarlock.InputError(
            f"Every training edge is a {split} edge too, so none is left to train on. {advice}"
        )
    return before - kept // _EDGE_BYTES


def _opened(folder: Path) -> Graph:
    return Graph.from_data(json.loads((folder / _DESCRIPTION).read_bytes()), folder)


def digest_of_training(folder: Path) -> str:
    return (folder / _DIGEST).read_text()


def edges_of(folder: Path, split: str) -> EdgeArray:
    file = _file(folder, split)
    if not file.exists() or not file.stat().st_size:
        return np.empty((0, 3), np.int64)
    return np.asarray(np.memmap(file, np.int64, "r")).reshape(-1, 3)


def blocks_of(folder: Path, split: str) -> Iterator[EdgeArray]:
    """Read and not mapped, so that a pass over them leaves nothing resident."""
    for start in range(0, len(edges_of(folder, split)), BLOCK):
        block = np.fromfile(_file(folder, split), np.int64, 3 * BLOCK, offset=start * _EDGE_BYTES)
        yield block.reshape(-1, 3)
