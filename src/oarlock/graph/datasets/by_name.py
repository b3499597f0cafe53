"""Numbers the edges of files that name their entities by text."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import oarlock
from oarlock.graph.datasets.columns import COLUMNS_HINT, Layout
from oarlock.graph.datasets.named_edges import Named, named_edges
from oarlock.graph.datasets.numbering import BLOCK, Block, Numbering
from oarlock.graph.schema import Declared, Graph
from oarlock.text.readers.streams import Watcher


class ByName(Numbering):
    """Entities get rows in the order in which the training edges name them."""

    def __init__(self, declared: Declared, layout: Layout) -> None:
        super().__init__(declared, layout)
        if sized := [name for name, rows in declared.entities.items() if rows is not None]:
            raise oarlock.InputError(
                f"entities.{sized[0]}: these files have text ids, so they decide the number of "
                "rows. Give null, or leave entities out."
            )
        self.ids = {name: {} for name in declared.entities}

    def read(self, path: Path, is_training: bool, watcher: Watcher) -> Iterator[Block]:
        has_types = self._declared.relations is not None
        edges = named_edges(
            path, self._layout, watcher, is_training=is_training, has_types=has_types
        )
        numbered = (self._edge(edge, is_training, n == 0) for n, edge in enumerate(edges))
        while len(block := np.array(list(itertools.islice(numbered, BLOCK)), np.int64)):
            yield block

    def _edge(self, edge: Named, is_training: bool, is_first: bool) -> tuple[int, int, int]:
        number = self._relation(edge.rel, is_training)
        is_number = edge.rel is not None and edge.rel.isdecimal() and edge.unit == "row"
        if number is None and self._declared.relations and is_number:
            place = int(edge.rel or 0)
            number = place if place < len(self._relations) else None
        if number is None:
            hint = f". {COLUMNS_HINT[:-1]}" if is_first else ""
            raise edge.error(self._unknown(edge.rel) + hint)
        left, right = self.ids[self._relations[number].lhs], self.ids[self._relations[number].rhs]
        if is_training:
            lhs = left.setdefault(edge.lhs, len(left))
            return lhs, number, right.setdefault(edge.rhs, len(right))
        return left.get(edge.lhs, -1), number, right.get(edge.rhs, -1)

    def graph(self, edges: int) -> Graph:
        if empty := [name for name, ids in self.ids.items() if not ids]:
            raise oarlock.InputError(f"No training edge has an entity of type '{empty[0]}'.")
        if self._layout.ids != "text":
            for ids in self.ids.values():
                if twins := [name for name in ids if name[-2:] == ".0" and name[:-2] in ids]:
                    raise oarlock.InputError(
                        f"The edges have both the ids {twins[0][:-2]} and {twins[0]}. If those are "
                        "one entity, write it one way. If they are two, add data.train.ids=text."
                    )
        return Graph({name: len(ids) for name, ids in self.ids.items()}, self._relations)
