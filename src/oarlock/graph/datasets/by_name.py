"""Numbers the edges of files that name their entities by text."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import oarlock
from oarlock.graph.datasets.files import COLUMNS_HINT, Layout, Named, named_edges
from oarlock.graph.datasets.numbering import BLOCK, NO_RELATIONS, Block, Numbering
from oarlock.graph.schema import Declared, Graph
from oarlock.text.readers.streams import Watcher

_EDGES_FOR_EACH_RELATION = 3
"""With fewer, a relation that stands once is no sign of a header."""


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
        edges = named_edges(path, self._layout, watcher)
        first = next(edges, None)
        if first is None:
            return
        if first.rel is None and self._declared.relations is None and self._layout.columns is None:
            watcher.warn(f"{path} {NO_RELATIONS}")
        numbered = (
            self._edge(edge, is_training, first) for edge in itertools.chain([first], edges)
        )
        may_be_header = is_training and not any(self.ids.values()) and self._layout == (None, None)
        while len(block := np.array(list(itertools.islice(numbered, BLOCK)), np.int64)):
            if may_be_header and self._looks_like_a_header(first, block):
                names = ", ".join(repr(name) for name in first[:3] if name)
                raise first.record.error(
                    f"is {names} a header? {COLUMNS_HINT} "
                    "If it is an edge, add data.train.header=false"
                )
            may_be_header = False
            yield block

    def _looks_like_a_header(self, first: Named, block: Block) -> bool:
        """What it names stands nowhere else, or it is words above numbers."""
        if first.record.unit != "line" or first.record.number > 1:
            return False
        if len(block) < _EDGES_FOR_EACH_RELATION * len(self._relations):
            return False
        if first.rel is None:
            words = {name for ids in self.ids.values() for name in ids if not name.isdecimal()}
            is_odd = words == {first.lhs, first.rhs}
        else:
            is_odd = self._declared.relations is None and (block[:, 1] == block[0, 1]).sum() == 1
        return bool(is_odd and not (block[1:, ::2] == block[0, ::2]).any())

    def _edge(self, edge: Named, is_training: bool, first: Named) -> tuple[int, int, int]:
        number = self._relation(edge.rel, is_training)
        is_number = edge.rel is not None and edge.rel.isdecimal() and edge.record.unit == "row"
        if number is None and self._declared.relations and is_number:
            place = int(edge.rel or 0)
            number = place if place < len(self._relations) else None
        if number is None:
            hint = f". {COLUMNS_HINT[:-1]}" if edge is first else ""
            raise edge.record.error(self._unknown(edge.rel) + hint)
        left, right = self.ids[self._relations[number].lhs], self.ids[self._relations[number].rhs]
        if is_training:
            lhs = left.setdefault(edge.lhs, len(left))
            return lhs, number, right.setdefault(edge.rhs, len(right))
        return left.get(edge.lhs, -1), number, right.get(edge.rhs, -1)

    def graph(self, edges: int) -> Graph:
        if empty := [name for name, ids in self.ids.items() if not ids]:
            raise oarlock.InputError(f"No training edge has an entity of type '{empty[0]}'.")
        return Graph({name: len(ids) for name, ids in self.ids.items()}, self._relations)
