"""The edges that a run trains on."""

import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

import oarlock
from oarlock.graph.datasets import preparation
from oarlock.graph.datasets.columns import Layout
from oarlock.graph.datasets.numbering import Block
from oarlock.graph.datasets.planted import Planted
from oarlock.graph.schema import Declared, Graph

log = logging.getLogger(__name__)


class Split:
    """A prepared graph's edges, as batches of `lhs`, `rel` and `rhs`."""

    def __init__(self, graph: Graph, split: str) -> None:
        if graph.folder is None:
            raise oarlock.InputError("graph has no edges. Give ${facts.graph}.")
        self.graph, self._folder, self._split = graph, graph.folder, split

    @functools.cached_property
    def _edges(self) -> Block:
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
        relation, ids = self.graph.relations[int(sample["rel"])], self.graph.ids()
        lhs, rhs = (
            f"{kind} {ids[kind].at(int(row)) if ids else int(row)}"
            for kind, row in ((relation.lhs, sample["lhs"]), (relation.rhs, sample["rhs"]))
        )
        return f"{lhs}\t{relation.name}\t{rhs}"


class Edges(Split):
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
            layout = Layout(columns, header, ids, encoding)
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
