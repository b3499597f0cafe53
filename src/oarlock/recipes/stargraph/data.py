"""Star graphs as a dataset: made on the fly, or read from files."""

import abc
import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

import oarlock
from oarlock.recipes.stargraph.graphs import Nodes, Stars, is_held_out
from oarlock.recipes.stargraph.notation import Notation, read_graphs
from oarlock.text import find_files

Split = Literal["train", "validation"]

_COUNTS = {"train": 2**30, "validation": 2000}


class Graphs(abc.ABC):
    """Publishes the sizes that the model needs in order to be scored on the answer alone."""

    def __init__(self, notation: Notation, count: int) -> None:
        self._notation = notation
        self._count = count
        edges, paths = self._graphs(np.zeros(1, np.int64))
        sample = notation.samples(edges, paths)[0].tolist()
        context_length = len(sample) - paths.shape[1] - 2
        self.facts = {
            "tokenizer": notation,
            "vocabulary": notation.size,
            "end_of_text": notation.end_of_text,
            "length": len(sample) - 1,
            "context_length": context_length,
            "prompt": notation.decode(sample[1 : 1 + context_length]),
        }

    @abc.abstractmethod
    def _graphs(self, numbers: Nodes) -> tuple[Nodes, Nodes]:
        """Their edges and paths, as token ids."""

    def __len__(self) -> int:
        return self._count

    def __getitems__(self, indices: list[int]) -> dict[str, Tensor]:
        samples = torch.from_numpy(self._notation.samples(*self._graphs(np.array(indices))))
        return {"tokens": samples[:, :-1].contiguous(), "labels": samples[:, 1:].contiguous()}

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        batch = self.__getitems__([range(self._count)[index]])
        return {name: field[0] for name, field in batch.items()}

    def describe(self, sample: Mapping[str, Tensor]) -> str:
        """Its line, as a file would have it."""
        return self._notation.decode(sample["tokens"][1:].tolist())


class _Generated(Graphs):
    def __init__(self, stars: Stars, split: Split, held_out: float, count: int, seed: int) -> None:
        self._stars = stars
        self._choice = (seed, split == "validation", held_out)
        super().__init__(Notation(range(stars.labels)), count)

    def _graphs(self, numbers: Nodes) -> tuple[Nodes, Nodes]:
        return self._stars.draw(numbers, *self._choice)


class _Stored(Graphs):
    def __init__(self, labels: Nodes, edges: Nodes, paths: Nodes) -> None:
        self._edges = labels.searchsorted(edges)
        self._paths = labels.searchsorted(paths)
        super().__init__(Notation(labels.tolist()), len(paths))

    def _graphs(self, numbers: Nodes) -> tuple[Nodes, Nodes]:
        return self._edges[numbers], self._paths[numbers]

    def fingerprint(self) -> str:
        arrays = self._notation.labels, self._edges, self._paths
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


@functools.lru_cache(maxsize=1)
def _read(files: tuple[Path, ...], _changed: object) -> list[tuple[Nodes, Nodes]]:
    """Remembered, because both splits ask for it."""
    return read_graphs(files)


def _from_files(path: Path, split: Split, held_out: float, count: int | None) -> Graphs:
    splits = find_files(path, "text")
    files = tuple(file.path for file in (*splits.train, *splits.validation))
    parts = _read(files, tuple((s.st_mtime_ns, s.st_size) for s in map(Path.stat, files)))
    edges, paths = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    is_validation = is_held_out(edges, held_out)
    if splits.validation:
        is_validation = np.arange(len(paths)) >= sum(len(p) for _, p in parts[: len(splits.train)])
    chosen = np.flatnonzero(is_validation == (split == "validation"))[:count]
    if not len(chosen):
        raise oarlock.InputError(
            f"None of the {len(paths)} graphs in {path} falls in the {split} split. Give more, "
            "change vars.held_out, or give a folder with files named train and validation."
        )
    return _Stored(np.unique(edges), edges[chosen], paths[chosen])


def star_graphs(
    path: Path | None = None,
    split: Split = "train",
    *,
    arms: int = 2,
    path_length: int = 4,
    labels: int = 10,
    held_out: float = 0.1,
    count: int | None = None,
    seed: int = 0,
) -> Graphs:
    """Those in `path`, or without one, `count` random ones of G(arms, path_length).

    A share `held_out` of all graphs is for validation, unless the files' names give the splits.
    """
    if not 0 <= held_out < 1 or (count is not None and count < 1) or not 0 <= seed < 2**64:
        raise ValueError("held_out should be from 0 to below 1, count above 0, and seed 0 or more")
    if path is not None:
        return _from_files(path, split, held_out, count)
    stars = Stars(arms, path_length, labels)
    return _Generated(stars, split, held_out, count or _COUNTS[split], seed)
