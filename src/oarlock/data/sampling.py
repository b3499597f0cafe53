"""Maps each position of a run to an index of the dataset, for one dataset or for a mixture.

An index is computed from the position and the seed alone. No permutation is stored and no
generator advances, so any rank or worker can jump straight to any position.
"""

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oarlock.errors import InputError
from oarlock.random.seeds import derive_key, keys_for, mix64

_FEISTEL_ROUNDS = 10
# NumPy's cost is mostly per call, so this many indices are computed at once for small batches.
_WINDOW_SIZE = 4096


class SampleOrder:
    """The order of one dataset's samples. With `shuffle`, each epoch has its own permutation."""

    def __init__(self, size: int, seed: int, shuffle: bool) -> None:
        self.size = size
        self._key = derive_key(seed, "order")
        self._shuffle = shuffle
        self._window = range(0)  # The positions whose indices are cached.
        self._window_indices = np.empty(0, np.uint64)

    def indices(self, positions: range) -> list[int]:
        """Returns the dataset's index for each position."""
        if not self._shuffle:
            return [position % self.size for position in positions]
        if positions.start < self._window.start or positions.stop > self._window.stop:
            stop = max(positions.stop, positions.start + _WINDOW_SIZE)
            self._window = range(positions.start, stop)
            self._window_indices = self._shuffled_indices(np.arange(positions.start, stop))
        start = positions.start - self._window.start
        return self._window_indices[start : start + len(positions)].tolist()

    def _shuffled_indices(self, positions: NDArray[np.int64]) -> NDArray[np.uint64]:
        epochs, offsets = np.divmod(positions, self.size)
        is_one_epoch = epochs[0] == epochs[-1]  # Then one key serves all, which halves the work.
        keys = keys_for(self._key, epochs[:1] if is_one_epoch else epochs)
        indices = offsets.astype(np.uint64)
        # The permutation is over a grid with a few more cells than the dataset has samples. An
        # index that lands outside is permuted again (cycle walking), which keeps the map 1-to-1.
        outside = np.ones(len(indices), bool)
        while outside.any():
            outside_keys = keys if is_one_epoch else keys[outside]
            indices[outside] = self._permute(indices[outside], outside_keys)
            outside = indices >= self.size
        return indices

    def _permute(self, cells: NDArray[np.uint64], keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """Permutes the cells of a nearly square grid with a Feistel network."""
        side = math.isqrt(self.size) + 1
        height = np.uint64(side)
        width = np.uint64(self.size // side + 1)
        row, column = np.divmod(cells, width)
        for _ in range(_FEISTEL_ROUNDS):
            keys = mix64(keys + np.uint64(1))
            shifted_row = (row + mix64(keys + column) % height) % height
            row = column
            column = shifted_row
            height, width = width, height
        return row * width + column


class WeightedOrder:
    """Draws each position's sample independently, with a chance in proportion to its weight."""

    def __init__(self, weights: Any, size: int, seed: int) -> None:
        self.size = size
        self._key = derive_key(seed, "weighted order")
        if isinstance(weights, Tensor):
            weights = weights.detach().to("cpu", torch.float64)
        try:
            values = np.asarray(weights, np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"data.weights: they should be numbers. {error}") from None
        if values.shape != (size,):
            raise InputError(
                f"data.weights: the dataset has {size:,} samples, and each needs one weight, but "
                f"the weights have the shape {list(values.shape)}."
            )
        wrong = np.flatnonzero(~(np.isfinite(values) & (values >= 0)))
        if len(wrong):
            raise InputError(
                f"data.weights: that of sample {wrong[0]} is {values[wrong[0]]}, and should be a "
                "finite number of 0 or more."
            )
        if not values.any():
            raise InputError("data.weights: all of them are 0.")
        self._bounds = np.cumsum(values / values.max())
        self._bounds /= self._bounds[-1]

    def indices(self, positions: range) -> list[int]:
        """Returns the dataset's index for each position."""
        bits = keys_for(self._key, np.arange(positions.start, positions.stop)) >> np.uint64(11)
        return np.searchsorted(self._bounds, bits * 2.0**-53, side="right").tolist()


class InterleavedOrder:
    """The order of a mixture, which interleaves the orders of its datasets evenly.

    Out of every `sum(counts)` positions, dataset `n` gets `counts[n]`. The indices that it returns
    are those of the datasets laid end to end.
    """

    def __init__(self, orders: list[SampleOrder], counts: list[int], size: int) -> None:
        self.size = size
        self._orders = orders
        self._count_sums = list(itertools.accumulate(counts, initial=0))
        self._starts = list(itertools.accumulate((order.size for order in orders), initial=0))

    def indices(self, positions: range) -> list[int]:
        """Returns the mixture's index for each position."""
        return [self._index(position) for position in positions]

    def _index(self, position: int) -> int:
        """Finds a position's dataset by bisection, and then its index in that dataset.

        At each level, the positions are dealt out between two halves of the datasets, in proportion
        to their counts. The search goes on in the half that gets this position, and `position`
        becomes the number of earlier positions that went to the same half.
        """
        low = 0
        high = len(self._orders)
        while high - low > 1:
            middle = (low + high) // 2
            left = self._count_sums[middle] - self._count_sums[low]
            total = self._count_sums[high] - self._count_sums[low]
            left_before = (position * left + total // 2) // total
            left_after = ((position + 1) * left + total // 2) // total
            if left_after > left_before:
                high = middle
                position = left_before
            else:
                low = middle
                position -= left_before
        return self._starts[low] + self._orders[low].indices(range(position, position + 1))[0]


class Mixture:
    """Several datasets as one, each drawn at a rate of its own.

    Indexing a mixture goes through the datasets one after another, as `ConcatDataset` does. A run
    draws from them at the rates that `weights` or `repeats` give. It goes through each dataset in
    full, in a fresh order, before any sample of that dataset comes again. If neither `weights` nor
    `repeats` is given, the mixture is shuffled as one dataset, and in an evaluation no batch has
    samples from two datasets.

    Args:
        datasets: The datasets by name. Each needs `__len__` and `__getitem__`.
        weights: Each dataset's relative share of the samples. An epoch is then as long as all the
            datasets together.
        repeats: The number of passes over each dataset in one epoch, which may be fractional.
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
        self._counts: list[int] | None = None  # The datasets' rates, as whole numbers.
        self._epoch_size = len(self)
        if weights is not None:
            exact = [Fraction(str(weight)) for weight in weights]
            scale = math.lcm(*(weight.denominator for weight in exact))
            self._counts = [int(weight * scale) for weight in exact]
        elif repeats is not None:
            self._counts = [
                math.ceil(Fraction(str(factor)) * size)
                for factor, size in zip(repeats, self._sizes, strict=True)
            ]
            self._epoch_size = sum(self._counts)

    @staticmethod
    def check(
        names: Sequence[str], weights: Sequence[float] | None, repeats: Sequence[float] | None
    ) -> None:
        """Validates `weights` and `repeats`, for callers that have not opened the datasets yet."""
        if weights is not None and repeats is not None:
            raise InputError("weights and repeats both say how to mix. Keep one of them.")
        key = "repeats" if weights is None else "weights"
        numbers = repeats if weights is None else weights
        if numbers is None:
            return
        if len(numbers) != len(names):
            raise InputError(f"{key} needs a number for each of: {', '.join(names)}.")
        if not (any(numbers) and all(0 <= number < math.inf for number in numbers)):
            raise InputError(f"{key} should be 0 or more, and not all 0.")

    @property
    def has_rates(self) -> bool:
        """Whether `weights` or `repeats` were given."""
        return self._counts is not None

    def __len__(self) -> int:
        return self._starts[-1]

    def locate(self, index: int) -> tuple[int, int]:
        """Returns the number of the dataset that holds a sample, and the sample's index there."""
        index = range(len(self))[index]  # Wraps a negative index, and checks the bounds.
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
        """The datasets' sizes, by which an evaluation keeps their samples in separate batches.

        The list is empty if `weights` or `repeats` interleave the datasets.
        """
        return [] if self._counts else self._sizes

    def order(self, seed: int, shuffle: bool) -> SampleOrder | InterleavedOrder:
        """Returns the order in which a run draws this mixture's samples."""
        if self._counts is None:
            return SampleOrder(len(self), seed, shuffle)
        orders = [
            SampleOrder(size, derive_key(seed, "dataset", number) >> 1, shuffle)
            for number, size in enumerate(self._sizes)
        ]
        return InterleavedOrder(orders, self._counts, self._epoch_size)
