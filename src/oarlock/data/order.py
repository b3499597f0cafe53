"""The index of the sample at each position of the run."""

import math

import numpy as np
from numpy.typing import NDArray

from oarlock.random.seeds import derive, keys_for, mix

_ROUNDS = 10
_WINDOW = 4096


class Order:
    """Each epoch is a keyed permutation, computed where it is needed and never stored."""

    def __init__(self, size: int, seed: int, shuffle: bool) -> None:
        self.size, self._key, self._shuffle = size, derive(seed, "order"), shuffle
        self._window, self._indices = range(0), np.empty(0, np.uint64)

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
        height, width = np.uint64(side), np.uint64(self.size // side + 1)
        row, column = np.divmod(cells, width)
        for _ in range(_ROUNDS):
            keys = mix(keys + np.uint64(1))
            row, column = column, (row + mix(keys + column) % height) % height
            height, width = width, height
        return row * width + column
