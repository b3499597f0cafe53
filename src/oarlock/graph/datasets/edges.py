"""The edges that a run trains on.

The edges that a run is evaluated on, each with the other true answers to its two questions.
"""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import oarlock
from oarlock.graph.datasets import preparation
from oarlock.graph.datasets.columns import EdgeFileOptions
from oarlock.graph.datasets.numbering import EdgeArray
from oarlock.graph.datasets.planted import Planted
from oarlock.graph.datasets.preparation import SPLITS, blocks_of, edges_of
from oarlock.graph.schema import Declared, Graph

log = logging.getLogger(__name__)


class EdgeSplit:
    """A prepared graph's edges, as batches of `lhs`, `rel` and `rhs`."""

    def __init__(self, graph: Graph, split: str) -> None:
        if graph.folder is None:
            raise oarlock.InputError("graph has no edges. Give ${facts.graph}.")
        self.graph = graph
        self._folder = graph.folder
        self._split = split

    @functools.cached_property
    def _edges(self) -> EdgeArray:
        return preparation.edges_of(self._folder, self._split)

    def __getstate__(self) -> dict[str, Any]:
        """Without the cached properties: a data worker maps the files itself."""
        return {name: value for name, value in vars(self).items() if not hasattr(type(self), name)}

    def __len__(self) -> int:
        return len(self._edges)

    def __getitems__(self, indices: Sequence[int]) -> dict[str, Tensor]:
        edges = self._edges.take(np.asarray(indices, np.int64), axis=0)
        return dict(zip(("lhs", "rel", "rhs"), torch.from_numpy(edges.T.copy()), strict=True))

    def describe(self, sample: Mapping[str, Any]) -> str:
        relation = self.graph.relations[int(sample["rel"])]
        ids = self.graph.ids()
        lhs, rhs = (
            f"{kind} {ids[kind].at(int(row)) if ids else int(row)}"
            for kind, row in ((relation.lhs, sample["lhs"]), (relation.rhs, sample["rhs"]))
        )
        return f"{lhs}\t{relation.name}\t{rhs}"


class Edges(EdgeSplit):
    """The dataset of a graph's training edges.

    From the files at `path`, or else from a graph that is generated as `planted` says.

    `entities` gives each type's rows, and `relations` lists `{name, lhs, rhs}`. Without them there
    is one type, and the files name the relations. `held_out` is the share that is set aside where
    no file is for validation.
    """

    def __init__(
        self,
        path: Path | None = None,
        *,
        entities: dict[str, int | None] | list[str] | None = None,
        relations: list[dict[str, Any]] | None = None,
        columns: list[str] | None = None,
        header: bool | None = None,
        ids: Literal["rows", "text"] | None = None,
        encoding: str | None = None,
        held_out: float = 0.02,
        planted: dict[str, int | float] | None = None,
    ) -> None:
        if not 0 <= held_out < 1:
            raise oarlock.InputError(f"held_out is {held_out}. Give a share from 0 to below 1.")
        if path is None:
            if any(v is not None for v in (entities, relations, columns, header, ids, encoding)):
                raise oarlock.InputError("data.path is missing: say where the edges are.")
            graph = preparation.from_planted(_planted(planted or {}), held_out)
        elif planted:
            raise oarlock.InputError("planted has no effect, because data.path gives the edges.")
        else:
            declared = Declared.checked(entities, relations)
            layout = EdgeFileOptions(columns, header, ids, encoding)
            layout.check()
            graph = preparation.from_files(path, declared, layout, held_out)
        super().__init__(graph, "train")
        sizes = ", ".join(f"{name} {rows:,}" for name, rows in graph.entities.items())
        log.info(
            "Graph   edges %s; relations %d; %s", f"{len(self):,}", len(graph.relations), sizes
        )
        self.facts = {"graph": graph}
        self.fingerprint = preparation.digest_of_training(self._folder)


def _planted(given: Mapping[str, Any]) -> Planted:
    for name, value in given.items():
        if name not in Planted._fields:
            raise oarlock.InputError(f"planted has {', '.join(Planted._fields)}, but no {name}.")
        if not (0 <= value <= 1 if name == "noise" else type(value) is int and value > 0):
            raise oarlock.InputError(f"planted.{name} cannot be {value}.")
    return Planted(**given)


_COLUMNS = {"lhs": 0, "rhs": 2}


class HeldOut(EdgeSplit):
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
        self._candidates = candidates
        self._filtered = filtered
        key = ["answers 1", self._folder.name, self._split, filtered]
        self._found = oarlock.cached("Finding the true answers", key, [], self._build)
        if unseen := int(self._index["unseen"].sum()):
            log.info(
                "%d of %d %s edges name an entity that is in no training edge. "
                "They count as misses, or under task.unseen=skip not at all.",
                *(unseen, len(self), self._split),
            )

    def _questions(self, edges: EdgeArray, end: str) -> NDArray[np.int64]:
        """One number for the relation and the end that is given."""
        return edges[:, 2 - _COLUMNS[end]] * len(self.graph.relations) + edges[:, 1]

    def _entities(self, edges: EdgeArray) -> NDArray[np.int64]:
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

    def _others(self, edges: EdgeArray, end: str) -> NDArray[np.int64]:
        """Pairs of an edge's place in the batch, and another entity that is true at this end."""
        (questions, answers) = self._index[end]
        asked = self._questions(edges, end)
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
