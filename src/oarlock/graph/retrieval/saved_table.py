"""Reads the vectors and the ids of one type of entity from a checkpoint."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

import oarlock
from oarlock import Ids
from oarlock.graph.model import table_name

_VALUES_PER_READ = 1 << 23


class EntityNames:
    """Translates between the ids of a type's entities and their rows.

    Args:
        ids: The text ids, or None if an entity's id is the number of its row.
        count: The number of entities.
    """

    def __init__(self, ids: Ids | None, count: int) -> None:
        self.ids = ids
        self.count = count

    def at(self, row: int) -> str | int:
        """Returns the id of a row."""
        return self.ids.at(row) if self.ids else row

    def rows_of(self, entities: Sequence[str | int]) -> NDArray[np.int64]:
        """Returns each entity's row, or -1 if it has none."""
        names = [str(entity) for entity in entities]
        rows: list[int | None]
        if self.ids is None:
            rows = [int(name[:30]) if name.isdecimal() else None for name in names]
        elif len(names) == 1:  # This spares sorting all the ids.
            rows = [self.ids.row_of(names[0])]
        else:
            return self.ids.rows_of(Ids.of(names))
        return np.array([-1 if row is None or row >= self.count else row for row in rows], np.int64)

    def rows_of_all(self, others: "EntityNames") -> NDArray[np.int64]:
        """Returns the row that each of the `others` has here, or -1 if it has none."""
        if self.ids is None and others.ids is None:
            rows = np.arange(others.count)
            return np.where(rows < self.count, rows, -1)
        own_ids = self.ids or Ids.of(range(self.count))
        return own_ids.rows_of(others.ids or Ids.of(range(others.count)))


class SavedTable:
    """The embedding table of one type of entity, which is read a part at a time.

    Args:
        normalise: Whether to scale each vector to a length of 1.

    Attributes:
        type: The name of the entities' type.
        names: Their ids.
        width: The size of a vector.
    """

    def __init__(
        self, saved: oarlock.SavedWeights, entity_type: str, count: int, normalise: bool
    ) -> None:
        self._saved = saved
        self._name = table_name(entity_type)
        self._normalise = normalise
        self.type = entity_type
        with saved:
            self.names = EntityNames(saved.ids(self._name), count)
            self._no_rows = self._convert(saved.rows(self._name, 0, 0))
        self.width = self._no_rows.shape[1]

    def __len__(self) -> int:
        return self.names.count

    def blocks(self) -> Iterator[tuple[int, Tensor]]:
        """Yields all vectors in blocks, each with the number of its first row."""
        with self._saved:
            for first_row, block in self._saved.blocks(self._name):
                yield first_row, self._convert(block)

    def vectors(self, rows: Tensor) -> Tensor:
        """Returns the vectors of these rows, and reads only the parts that hold them."""
        result = self._no_rows.new_empty(len(rows), self.width)
        ordered, places = rows.sort()
        part_of_row = ordered // max(1, _VALUES_PER_READ // self.width)
        counts = part_of_row.unique_consecutive(return_counts=True)[1].tolist()
        with self._saved:
            for part, own_places in zip(ordered.split(counts), places.split(counts), strict=True):
                start = int(part[0])
                block = self._saved.rows(self._name, start, int(part[-1]) + 1)
                result[own_places] = self._convert(block[part - start])
        return result

    def _convert(self, rows: Tensor) -> Tensor:
        if not rows.isfinite().all():
            raise oarlock.InputError(
                f"The table {self.type} has values that are not finite, so training has diverged. "
                "Use an earlier step."
            )
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        return F.normalize(rows, dim=-1) if self._normalise else rows
