"""The index of the sample at each position of the run.

Several datasets as one, each drawn at a rate of its own.
"""

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.errors import InputError
from oarlock.random.seeds import derive_key, keys_for, mix64

_ROUNDS = 10
_WINDOW = 4096


class SampleOrder:
    """Each epoch is a keyed permutation, computed where it is needed and never stored."""

    def __init__(self, size: int, seed: int, shuffle: bool) -> None:
        self.size = size
        self._key = derive_key(seed, "order")
        self._shuffle = shuffle
        self._window = range(0)
        self._indices = np.empty(0, np.uint64)

    def indices(self, positions: range) -> list[int]:
        if not self._shuffle:
            return [position % self.size for position in positions]
        if positions.start < self._window.start or positions.stop > self._window.stop:
            # NumPy's cost is per call, so small batches share one.
            self._window = range(positions.start, max(positions.stop, positions.start + _WINDOW))
            self._indices = self._shuffled(np.arange(self._window.start, self._window.stop))
        start = positions.start - self._window.start
        return self._indices[start : start + len(positions)].tolist()

    def _shuffled(self, positions: NDArray[np.int64]) -> NDArray[np.uint64]:
        epochs, places = np.divmod(positions, self.size)
        is_one_epoch = epochs[0] == epochs[-1]  # Then one key serves all, and halves the work.
        keys = keys_for(self._key, epochs[:1] if is_one_epoch else epochs)
        indices = places.astype(np.uint64)
        # The grid has a few cells to spare. Permuting those again until they land keeps it 1-to-1.
        outside = np.ones(len(indices), bool)
        while outside.any():
            theirs = keys if is_one_epoch else keys[outside]
            indices[outside] = self._permuted(indices[outside], theirs)
            outside = indices >= self.size
        return indices

    def _permuted(self, cells: NDArray[np.uint64], keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """A Feistel network on a grid that is nearly square."""
        side = math.isqrt(self.size) + 1
        height = np.uint64(side)
        width = np.uint64(self.size // side + 1)
        row, column = np.divmod(cells, width)
        for _ in range(_ROUNDS):
            keys = mix64(keys + np.uint64(1))
            row, column = column, (row + mix64(keys + column) % height) % height
            height, width = width, height
        return row * width + column


class Mixture:
    """Several datasets as one, each drawn at a rate of its own.

    Indexes the datasets one after another. A run draws from them as `weights` or `repeats` say.

    A weight is a dataset's share of the samples, and an epoch is then as long as all the datasets
    together. A repeat factor is the number of passes over a dataset in an epoch. Either way, each
    is gone through in full, in a fresh order, before any of its samples comes again. With neither,
    an evaluation gives each dataset batches of its own.
    """

    def __init__(
        self,
        datasets: Mapping[str, Any],
        weights: Sequence[float] | None = None,
        repeats: Sequence[float] | None = None,
    ) -> None:
        self.names = list(datasets)
        self.datasets = list(datasets.values())
        self._sizes = [len(dataset) for dataset in self.datasets]
        self._starts = list(itertools.accumulate(self._sizes, initial=0))
        self.check(self.names, weights, repeats)
        if 0 in self._sizes:
            raise InputError(f"The dataset {self.names[self._sizes.index(0)]} is empty.")
        self._counts, self._epoch = None, len(self)
        if weights is not None:
            exact = [Fraction(str(weight)) for weight in weights]
            scale = math.lcm(*(weight.denominator for weight in exact))
            self._counts = [int(weight * scale) for weight in exact]
        elif repeats is not None:
            passes = zip(repeats, self._sizes, strict=True)
            self._counts = [math.ceil(Fraction(str(factor)) * size) for factor, size in passes]
            self._epoch = sum(self._counts)

    @staticmethod
    def check(
        names: Sequence[str], weights: Sequence[float] | None, repeats: Sequence[float] | None
    ) -> None:
        """For callers that want to know before they open the datasets."""
        if weights is not None and repeats is not None:
            raise InputError("weights and repeats both say how to mix. Keep one of them.")
        key, numbers = ("repeats", repeats) if weights is None else ("weights", weights)
        if numbers is not None and len(numbers) != len(names):
            raise InputError(f"{key} needs a number for each of: {', '.join(names)}.")
        if numbers is not None and not (any(numbers) and all(0 <= n < math.inf for n in numbers)):
            raise InputError(f"{key} should be 0 or more, and not all 0.")

    def __len__(self) -> int:
        return self._starts[-1]

    def locate(self, index: int) -> tuple[int, int]:
        """The number of the dataset that holds a sample, and its index there."""
        index = range(len(self))[index]
        number = bisect.bisect_right(self._starts, index) - 1
        return number, index - self._starts[number]

    def __getitem__(self, index: int) -> Any:
        number, index = self.locate(index)
        return self.datasets[number][index]

    @property
    def shares(self) -> list[float]:
        """Each dataset's fraction of a run's samples."""
        counts = self._counts or self._sizes
        return [count / sum(counts) for count in counts]

    @property
    def consecutive_parts(self) -> list[int]:
        return [] if self._counts else self._sizes

    def order(self, seed: int, shuffle: bool) -> "SampleOrder | Interleaving":
        if self._counts is None:
            return SampleOrder(len(self), seed, shuffle)
        orders = [
            SampleOrder(size, derive_key(seed, "dataset", number) >> 1, shuffle)
            for number, size in enumerate(self._sizes)
        ]
        return Interleaving(orders, self._counts, self._epoch)


class Interleaving:
    """Takes from each order in turn, evenly, `counts[n]` times in each `sum(counts)` positions."""

    def __init__(self, orders: list[SampleOrder], counts: list[int], size: int) -> None:
        self.size = size
        self._orders = orders
        self._before = list(itertools.accumulate(counts, initial=0))
        self._starts = list(itertools.accumulate((order.size for order in orders), initial=0))

    def indices(self, positions: range) -> list[int]:
        return [self._index(position) for position in positions]

    def _index(self, position: int) -> int:
        """Halves the datasets until one is left, and counts the positions that its half has had."""
        low = 0
        high = len(self._orders)
        while high - low > 1:
            middle = (low + high) // 2
            left, both = (self._before[end] - self._before[low] for end in (middle, high))
            taken, with_this = ((n * left + both // 2) // both for n in (position, position + 1))
            if with_this > taken:
                high = middle
                position = taken
            else:
                low = middle
                position = position - taken
        return self._starts[low] + self._orders[low].indices(range(position, position + 1))[0]
