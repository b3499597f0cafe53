"""Decides how many samples each step has: by a schedule, or by a budget of tokens.

The sizes depend only on the settings and the data, so they are the same on every layout.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from oarlock.data.fingerprint import compute_fingerprint
from oarlock.data.lengths import LengthRule, learn_token_rule, length_of
from oarlock.data.sources import DataSource, IndexedSource
from oarlock.data.streams import StreamSource
from oarlock.errors import InputError
from oarlock.io.cache import cached
from oarlock.settings.schema import BatchConfig

SAMPLES_FOR_THE_RULE = 64
# The lengths of a smaller dataset are measured at each start, and not kept in the cache.
_MIN_SAMPLES_CACHED = 10_000
_WINDOW_SIZE = 4096


class Order(Protocol):
    """Maps positions to a dataset's indices."""

    def indices(self, positions: range) -> list[int]:
        """Returns the index for each position."""


class BatchSizes:
    """A fixed size, or one that follows `batch.schedule`.

    Attributes:
        typical: The size that stands for all, and that validation batches have.
        unit: The number of which every size has to be a multiple.
    """

    def __init__(self, config: BatchConfig) -> None:
        self.typical = config.size
        self.unit = 1
        self._varies = config.varies
        self._steps = [change.step for change in config.schedule]
        self._sizes = [config.size, *(change.size for change in config.schedule)]

    def batches(self, step: int, position: int) -> Iterator[range]:
        """Yields the positions of each batch, given the first one's step and first position."""
        for number in itertools.count(step):
            size = self._sizes[bisect.bisect_right(self._steps, number)]
            yield range(position, position + size)
            position += size

    def steps_until(self, stop: int, step: int, position: int) -> int:
        """Returns how many batches, from a step and its position on, reach the position `stop`."""
        if not self._varies:
            return -((position - stop) // self.typical)
        batches = self.batches(step, position)
        return sum(1 for _ in itertools.takewhile(lambda batch: batch.start < stop, batches))

    def batch_of(self, step: int) -> range:
        """Returns the positions of a step's batch."""
        if not self._varies:
            return range((step - 1) * self.typical, step * self.typical)
        return next(itertools.islice(self.batches(1, 0), step - 1, None))

    def extremes(self, steps: int, enough: int) -> list[int]:
        """Returns sizes that a layout has to take, in a run of this many steps.

        If no batch can be smaller than `enough`, the smallest need not be found exactly.
        """
        return self._sizes


class TokenBudget(BatchSizes):
    """Each batch has as many consecutive samples as fit in `batch.tokens`, and at least one unit.

    Args:
        lengths: The number of tokens in each sample of a dataset, or in the first ones of a stream.
    """

    def __init__(self, config: BatchConfig, lengths: NDArray[np.int64]) -> None:
        super().__init__(config)
        assert config.tokens is not None
        self._tokens = config.tokens
        self._most = config.size
        self._lengths = lengths
        self.typical = min(self._most, max(1, round(self._tokens / lengths.mean())))

    def _lengths_from(self, start: int) -> Iterator[int]:
        raise NotImplementedError

    def batches(self, step: int, position: int) -> Iterator[range]:
        """Yields the positions of each batch, given the first one's step and first position."""
        while True:
            totals = itertools.accumulate(
                itertools.islice(self._lengths_from(position), self._most)
            )
            count = sum(1 for _ in itertools.takewhile(self._tokens.__ge__, totals))
            size = max(count // self.unit, 1) * self.unit
            yield range(position, position + size)
            position += size

    def _size_for(self, length: int) -> int:
        return max(min(self._most, self._tokens // int(length)) // self.unit, 1) * self.unit


class IndexedTokenBudget(TokenBudget):
    """The budget of a dataset whose lengths are all known."""

    def __init__(self, config: BatchConfig, lengths: NDArray[np.int64], order: Order) -> None:
        super().__init__(config, lengths)
        self._order = order
        self._window_start = 0
        self._window: list[int] = []

    def _lengths_from(self, start: int) -> Iterator[int]:
        for position in itertools.count(start):
            if not 0 <= position - self._window_start < len(self._window):
                indices = self._order.indices(range(position, position + _WINDOW_SIZE))
                self._window = self._lengths[indices].tolist()
                self._window_start = position
            yield self._window[position - self._window_start]

    def extremes(self, steps: int, enough: int) -> list[int]:
        """Returns the size of the run's smallest batch, and the most that a batch could have."""
        smallest = self._size_for(self._lengths.max())
        if smallest < enough:
            smallest = min(map(len, itertools.islice(self.batches(1, 0), max(steps, 1))))
        return [smallest, self._size_for(self._lengths.min())]


class StreamTokenBudget(TokenBudget):
    """The budget of a stream, which is read ahead to find where each batch ends."""

    def __init__(
        self, config: BatchConfig, lengths: NDArray[np.int64], rule: LengthRule, source: DataSource
    ) -> None:
        super().__init__(config, lengths)
        self._rule = rule
        self._source = source

    def _lengths_from(self, start: int) -> Iterator[int]:
        assert isinstance(self._source, StreamSource)
        for position in itertools.count(start):
            yield length_of(self._source.look_ahead(start, position), self._rule)

    def steps_until(self, stop: int, step: int, position: int) -> int:
        """Refuses, because the whole stream would have to be read for that."""
        raise InputError("epochs: with batch.tokens, a stream's steps are not known. Give steps.")

    def extremes(self, steps: int, enough: int) -> list[int]:
        """Returns the typical size, and the most that a batch could have."""
        return [max(self.typical // self.unit, 1) * self.unit, self._size_for(1)]


def measure_lengths(source: DataSource) -> tuple[NDArray[np.int64], LengthRule]:
    """Returns the samples' numbers of tokens, or those of a stream's first, and how they count."""
    if isinstance(source, StreamSource):
        samples = source.first_samples(SAMPLES_FOR_THE_RULE)
        rule = learn_token_rule(samples)
        return np.array([length_of(sample, rule) for sample in samples]), rule
    assert isinstance(source, IndexedSource)
    size = len(source.dataset)
    given = getattr(source.dataset, "lengths", None)
    if given is not None:
        lengths = np.asarray(given() if callable(given) else given, np.int64)
        if lengths.shape != (size,):
            raise InputError(f"{source.key}: its lengths should have a number for each sample.")
        return lengths.clip(min=1), {}

    by_index = source.in_index_order()

    def read(indices: Sequence[int]) -> Iterator[Any]:
        batches = (by_index.fetch([index]) for index in indices)
        return (batch[0] if isinstance(batch, list) else batch for batch in batches)

    rule = learn_token_rule(list(read(range(0, size, -(-size // SAMPLES_FOR_THE_RULE)))))

    def measure() -> NDArray[np.int64]:
        return np.fromiter((length_of(sample, rule) for sample in read(range(size))), np.int64)

    if size < _MIN_SAMPLES_CACHED:
        return measure(), rule
    fingerprint = compute_fingerprint(source)
    if not fingerprint.keys() & {"own", "exact"}:
        return measure(), rule
    folder = cached(
        "Measuring the samples",
        [fingerprint, rule],
        [],
        lambda folder, _: np.save(folder / "lengths.npy", measure()),
    )
    return np.load(folder / "lengths.npy"), rule
