"""Examples as samples: truncated, and packed if asked."""

import bisect
import itertools
import logging

import numpy as np
from numpy.typing import NDArray

import oarlock
from oarlock.text.datasets.base import IGNORED, Row, shifted
from oarlock.text.datasets.chat.examples import Examples

log = logging.getLogger(__name__)


class Rows:
    """One split of a source: an example in each sample, or as many as fit."""

    def __init__(
        self, examples: Examples, numbers: NDArray[np.int64], length: int, pack: bool, name: str
    ) -> None:
        index = examples.index.whole()[numbers]
        is_kept = index["first"] <= length
        if not is_kept.any():
            cause = f"answers within {length} tokens. Raise length" if len(index) else "is left"
            raise oarlock.InputError(f"{name}: no example {cause}.")
        self.truncated = int((index["last"] > length).sum())
        if self.truncated:
            lost = len(index) - int(is_kept.sum())
            log.warning(
                "%s",
                f"{name}: {self.truncated:,} of {len(index):,} examples are truncated to {length} "
                f"tokens. The longest has {index['last'].max():,}."
                + (f" {lost:,} of them have no answer left, and are left out." if lost else ""),
            )
        self._examples, self._length, self._is_packed = examples, length, pack
        self._numbers, sizes = numbers[is_kept], np.minimum(index["last"][is_kept], length)
        self._tokens, self._bounds = int(sizes.sum()), np.arange(len(sizes) + 1)
        if pack:
            rows = _best_fit(sizes.tolist(), length)
            self._numbers = self._numbers[np.argsort(rows, kind="stable")]
            self._bounds = np.append(0, np.bincount(rows).cumsum())

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> Row:
        rows = []
        for number in self._numbers[self._bounds[index] : self._bounds[index + 1]]:
            ids, scored = self._examples.read(number, self._length + 1)
            rows.append(shifted(ids))
            rows[-1]["labels"][~scored[1:]] = IGNORED
            if self._is_packed:
                rows[-1]["documents"] = np.full(len(ids) - 1, len(rows) - 1)
                rows[-1]["positions"] = np.arange(len(ids) - 1)
        return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}

    def fingerprint(self) -> str:
        return f"{self._examples.digest}, {len(self._numbers)} in {len(self)} of {self._length}"

    def summary(self) -> str:
        packed = f" in {len(self):,} samples" if self._is_packed else ""
        return (
            f"{len(self._numbers):,} examples{packed} "
            f"({self._tokens:,} tokens, {self.truncated:,} truncated)"
        )


def _best_fit(sizes: list[int], length: int) -> list[int]:
    """Each example's row: of those so far, the one that it leaves the least room in."""
    rows_with_room: dict[int, list[int]] = {}
    rooms: list[int] = []
    new_rows, rows = itertools.count(), []
    for size in sizes:
        place = bisect.bisect_left(rooms, size)
        if place == len(rooms):
            row, room = next(new_rows), length
        else:
            room = rooms[place]
            row = rows_with_room[room].pop()
            if not rows_with_room[room]:
                del rooms[place]
        rows.append(row)
        if not rows_with_room.setdefault(room - size, []):
            bisect.insort(rooms, room - size)
        rows_with_room[room - size].append(row)
    return rows
