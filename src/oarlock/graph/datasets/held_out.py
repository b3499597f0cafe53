"""The edges that a run is evaluated on, each with the other true answers to its two questions."""

import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import oarlock
from oarlock.graph.datasets.edges import Split
from oarlock.graph.datasets.files import SPLITS
from oarlock.graph.datasets.numbering import Block
from oarlock.graph.datasets.preparation import blocks_of, edges_of
from oarlock.graph.schema import Graph

log = logging.getLogger(__name__)

_COLUMNS = {"lhs": 0, "rhs": 2}


class HeldOut(Split):
    """The dataset of a graph's validation or test edges.

    With `candidates`, each end is ranked among at most that many entities of its type.
    """

    def __init__(
        self,
        graph: Graph,
        split: Literal["validation", "test"] = "validation",
        candidates: int | None = None,
        filtered: bool = True,
    ) -> None:
        super().__init__(graph, split)
        if split == "validation" and not len(edges_of(self._folder, split)):
            self._split = "test"
        if not len(self):
            raise oarlock.InputError(
                f"There are no {split} edges. Put a file such as {split}.txt beside the training "
                "ones, or train without evaluation: data.validation=null."
            )
        if self._split != split:
            log.warning("There are no validation edges, so the test edges stand in for them.")
        if candidates is not None and candidates < 1:
            raise oarlock.InputError(f"candidates is {candidates}. Give at least 1, or null.")
        if candidates is not None and candidates >= max(graph.entities.values()):
            candidates = None
        self._candidates, self._filtered = candidates, filtered
        key = ["answers 1", self._folder.name, self._split, filtered]
        self._found = oarlock.cached("Finding the true answers", key, [], self._build)
        if unseen := int(self._index["unseen"].sum()):
            log.info(
                "%d of %d %s edges name an entity that is in no training edge. "
                "They count as misses, or under task.unseen=skip not at all.",
                *(unseen, len(self), self._split),
            )

    def _questions(self, edges: Block, end: str) -> NDArray[np.int64]:
        """One number for the relation and the end that is given."""
        return edges[:, 2 - _COLUMNS[end]] * len(self.graph.relations) + edges[:, 1]

    def _entities(self, edges: Block) -> NDArray[np.int64]:
        return edges[:, ::2] * len(self.graph.entities) + self.graph.types_of_ends()[edges[:, 1]]

    def _build(self, folder: Path, advance: Callable[[int], None]) -> None:
        """One pass over all edges, which keeps only what concerns those held out."""
        named = np.unique(self._entities(self._edges))
        is_seen = np.zeros(len(named), bool)
        ends = _COLUMNS if self._filtered else {}
        asked = {end: np.unique(self._questions(self._edges, end)) for end in ends}
        answers: dict[str, list[NDArray[np.int64]]] = {end: [] for end in ends}
        for split in SPLITS:
            for block in blocks_of(self._folder, split):
                if split == "train":
                    places, is_named = _find(self._entities(block), named)
                    is_seen[places[is_named]] = True
                block = block[(block >= 0).all(1)]
                for end, column in ends.items():
                    pairs = np.stack([self._questions(block, end), block[:, column]], 1)
                    answers[end].append(pairs[_find(pairs[:, 0], asked[end])[1]])
        places, _ = _find(self._entities(self._edges), named)
        np.save(folder / "unseen.npy", ~is_seen[places].all(1))
        for end, parts in answers.items():
            np.save(folder / f"{end}.npy", np.unique(np.concatenate(parts), axis=0).T.copy())

    @functools.cached_property
    def _index(self) -> dict[str, NDArray[Any]]:
        return {file.stem: np.load(file, "r") for file in self._found.glob("*.npy")}

    def __getitems__(self, indices: Sequence[int]) -> dict[str, Tensor]:
        batch = {name: ids.clamp(min=0) for name, ids in super().__getitems__(indices).items()}
        batch["unseen"] = torch.tensor(self._index["unseen"][list(indices)], device="cpu")
        for end in _COLUMNS if self._filtered else ():
            batch[f"other_{end}"] = torch.from_numpy(self._others(self._edges[list(indices)], end))
        if self._candidates is not None:
            batch["candidates"] = torch.tensor(self._candidates, device="cpu")
        return batch

    def _others(self, edges: Block, end: str) -> NDArray[np.int64]:
        """Pairs of an edge's place in the batch, and another entity that is true at this end."""
        (questions, answers), asked = self._index[end], self._questions(edges, end)
        starts = questions.searchsorted(asked)
        counts = questions.searchsorted(asked, "right") - starts
        places = np.arange(len(edges)).repeat(counts)
        found = answers[np.arange(len(places)) + (starts - counts.cumsum() + counts)[places]]
        return np.stack([places, found], 1)[found != edges[places, _COLUMNS[end]].clip(0)]


def _find(
    values: NDArray[np.int64], ordered: NDArray[np.int64]
) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    places = ordered.searchsorted(values).clip(max=len(ordered) - 1)
    return places, ordered[places] == values
