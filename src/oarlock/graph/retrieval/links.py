"""Numbers the edges of one relation in a dataset as a trained run numbers its entities."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import oarlock
from oarlock.graph.datasets.edges import EdgeSplit
from oarlock.graph.datasets.ranges import expand_ranges
from oarlock.graph.retrieval.saved_table import EntityNames
from oarlock.graph.schema import Relation


class Links:
    """The candidates to which each entity has an edge, in a dataset that may be newer than the run.

    Entities are matched by id. One that the run does not have gets a number beyond the run's rows.

    Args:
        reverse: Whether the entities are the edges' targets, and the candidates their sources.
        entities: The run's ids of the entities.
        candidates: The run's ids of the candidates.

    Attributes:
        entities: Each edge's entity, in increasing order. No edge is there twice.
        candidates: The row of each edge's candidate, or -1 if the run does not have it.
    """

    def __init__(
        self,
        edges: EdgeSplit,
        relation: Relation,
        reverse: bool,
        entities: EntityNames,
        candidates: EntityNames,
    ) -> None:
        graph = edges.graph
        if relation not in graph.relations:
            raise oarlock.InputError(
                f"The edges have no relation '{relation.name}' from {relation.lhs} to "
                f"{relation.rhs}."
            )
        rel = graph.relations.index(relation)
        pairs = np.concatenate([block[block[:, 1] == rel][:, ::2] for block in edges.blocks()])
        ids = graph.ids()
        names = [EntityNames(ids.get(name), graph.entities[name]) for name in relation[1:]]
        if reverse:
            pairs = pairs[:, ::-1]
            names.reverse()
        # Held-out edges have -1 for every entity without a row, so such edges are no repeats.
        pairs = pairs[pairs[:, 0] >= 0]
        has_row = pairs[:, 1] >= 0
        pairs = np.concatenate([np.unique(pairs[has_row], axis=0), pairs[~has_row]])

        self._own_names = names[0]
        self._first_new = entities.count
        rows = entities.rows_of_all(names[0])[pairs[:, 0]]
        numbers = np.where(rows < 0, self._first_new + pairs[:, 0], rows)
        order = numbers.argsort(kind="stable")
        self.entities = numbers[order]
        self.candidates = np.append(candidates.rows_of_all(names[1]), -1)[pairs[order, 1]]

    def numbers_of_new(self, entities: Sequence[str | int]) -> NDArray[np.int64]:
        """Returns the numbers of entities that the run lacks, or -1 if the edges lack them too."""
        rows = self._own_names.rows_of(entities)
        return np.where(rows < 0, -1, self._first_new + rows)

    def of(self, entities: Tensor) -> Tensor:
        """Returns `[pairs, 2]`: an index into `entities`, and the row of one of its candidates."""
        starts = self.entities.searchsorted(entities.numpy())
        stops = self.entities.searchsorted(entities.numpy(), "right")
        owners, positions = expand_ranges(starts, stops)
        pairs = np.stack([owners, self.candidates[positions]], 1)
        return torch.from_numpy(pairs[pairs[:, 1] >= 0])
