"""What the two ways of numbering edges share: their blocks, and the numbers of relations."""

import numpy as np
from numpy.typing import NDArray

from oarlock.graph.datasets.columns import Layout
from oarlock.graph.schema import Declared, Relation

Block = NDArray[np.int64]
"""Edges as `[lhs, rel, rhs]`. An entity that has no row is -1."""

BLOCK = 1 << 18
_ONLY_RELATION = "edge"


class Numbering:
    """The training files are read first, and only they add entities and relations."""

    def __init__(self, declared: Declared, layout: Layout) -> None:
        self._declared, self._layout = declared, layout
        self._relations = list(declared.relations or ())
        self._numbers = {relation.name: n for n, relation in enumerate(self._relations)}
        self.ids: dict[str, dict[str, int]] = {}

    def _relation(self, name: str | None, is_training: bool) -> int | None:
        if name is None and len(self._relations) == 1:
            return 0
        name = _ONLY_RELATION if name is None and not self._relations else name
        may_add = is_training and self._declared.relations is None
        if name is not None and name not in self._numbers and may_add:
            (only,) = self._declared.entities
            self._numbers[name] = len(self._relations)
            self._relations.append(Relation(name, only, only))
        return self._numbers.get(name or "")

    def _unknown(self, name: object) -> str:
        known = ", ".join(relation.name for relation in self._relations[:12])
        known += ", ..." * (len(self._relations) > 12)
        if name is None:
            return f"the edge names no relation, and there are several: {known}"
        source = "training edges" if self._declared.relations is None else "settings"
        return f"the relation {name!r} is unknown. The {source} have {known}"
