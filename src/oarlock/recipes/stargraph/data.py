"""The datasets of the `stargraph` recipe, whose graphs are generated on demand or read from files.

The settings name the function `star_graphs`, which returns the right kind of dataset.
"""

import abc
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import oarlock
from oarlock.recipes.stargraph.files import GraphTable, Split, prepare_graphs
from oarlock.recipes.stargraph.graphs import IntArray, StarGraphGenerator
from oarlock.recipes.stargraph.notation import Notation

_DEFAULT_COUNTS = {"train": 2**30, "validation": 2000}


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
) -> "StarGraphDataset":
    """Returns one split of the graphs in `path`, or without a path, of random graphs.

    Args:
        path: A file or a folder of files that have a graph on each line. If it is given, `arms`,
            `path_length`, `labels` and `seed` are not used.
        split: Which split to return.
        arms: The number of arms of a random graph.
        path_length: The number of nodes from the source to the end of an arm, counting both.
        labels: The nodes of a random graph get distinct labels from 0 to `labels - 1`.
        held_out: The fraction of all graphs that is for validation. It is not used if the names of
            the files give the splits.
        count: The size of the dataset. By default it has all the files' graphs of the split, or
            2**30 random graphs for training and 2,000 for validation.
        seed: Decides the random graphs.
    """
    if not 0 <= held_out < 1 or (count is not None and count < 1) or not 0 <= seed < 2**64:
        raise ValueError("held_out should be from 0 to below 1, count above 0, and seed 0 or more")
    if path is not None:
        return _load_split(path, split, held_out, count)
    generator = StarGraphGenerator(arms, path_length, labels)
    return _GeneratedGraphs(generator, split, held_out, count or _DEFAULT_COUNTS[split], seed)


class StarGraphDataset(abc.ABC):
    """A dataset whose samples are the `tokens` of a graph's line, and their next-token `labels`.

    Attributes:
        facts: What the settings pass on to the model and the task. `context_length` is the number
            of tokens up to the `=`, which makes the model train on the answer alone.
    """

    def __init__(self, notation: Notation, count: int) -> None:
        self._notation = notation
        self._count = count
        # All lines have the same length, so the first graph gives the sizes.
        edges, paths = self._get_graphs(np.zeros(1, np.int64))
        line = notation.encode_graphs(edges, paths)[0].tolist()
        context_length = len(line) - paths.shape[1] - 2  # Less the path and two end-of-texts.
        self.facts = {
            "tokenizer": notation,
            "vocabulary": notation.size,
            "end_of_text": notation.end_of_text,
            "length": len(line) - 1,
            "context_length": context_length,
            "prompt": notation.decode(line[1 : 1 + context_length]),
        }

    @abc.abstractmethod
    def _get_graphs(self, indices: IntArray) -> tuple[IntArray, IntArray]:
        """Returns the edges and the paths of the graphs at these indices, as token ids."""

    def __len__(self) -> int:
        return self._count

    def __getitems__(self, indices: list[int]) -> dict[str, Tensor]:
        """Returns a whole batch at once, which is faster than collating single samples."""
        edges, paths = self._get_graphs(np.array(indices))
        lines = torch.from_numpy(self._notation.encode_graphs(edges, paths))
        return {"tokens": lines[:, :-1].contiguous(), "labels": lines[:, 1:].contiguous()}

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        index = range(self._count)[index]  # This checks the bounds, and resolves a negative index.
        batch = self.__getitems__([index])
        return {name: field[0] for name, field in batch.items()}

    def describe(self, sample: Mapping[str, Tensor]) -> str:
        """Returns the sample's line as a file would have it. `oarlock samples` prints this."""
        return self._notation.decode(sample["tokens"][1:].tolist())


class _GeneratedGraphs(StarGraphDataset):
    """Random graphs, which are generated when they are asked for."""

    def __init__(
        self, generator: StarGraphGenerator, split: Split, held_out: float, count: int, seed: int
    ) -> None:
        self._generator = generator
        self._seed = seed
        self._is_validation = split == "validation"
        self._held_out = held_out
        super().__init__(Notation(range(generator.labels)), count)

    def _get_graphs(self, indices: IntArray) -> tuple[IntArray, IntArray]:
        return self._generator.generate(indices, self._seed, self._is_validation, self._held_out)


class _StoredGraphs(StarGraphDataset):
    """The first `count` graphs of a table that was prepared from files."""

    def __init__(self, table: GraphTable, count: int) -> None:
        self._table = table
        super().__init__(Notation(table.labels.tolist()), count)

    def _get_graphs(self, indices: IntArray) -> tuple[IntArray, IntArray]:
        return self._table.read(indices)

    def fingerprint(self) -> str:
        """Returns a hash of the graphs, by which a resumed run can tell that its data changed."""
        return self._table.fingerprint(len(self))


def _load_split(path: Path, split: Split, held_out: float, count: int | None) -> StarGraphDataset:
    """Returns up to `count` graphs of one split of the files in `path`."""
    tables = prepare_graphs(path, held_out)
    table = tables[split]
    if not table.count:
        total = sum(each.count for each in tables.values())
        raise oarlock.InputError(
            f"None of the {total} graphs in {path} falls in the {split} split. Give more, "
            "change vars.held_out, or give a folder with files named train and validation."
        )
    return _StoredGraphs(table, min(count or table.count, table.count))
