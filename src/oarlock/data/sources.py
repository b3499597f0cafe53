"""Reads the samples at given positions from an indexable or an iterable dataset."""

import abc
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate, get_worker_info

from oarlock.data.digest import Digest, summaries_differ
from oarlock.data.fetching import OneByOne, is_columns, rows_of
from oarlock.data.sampling import Mixture, SampleOrder
from oarlock.errors import InputError
from oarlock.random.seeds import derive_key, generator_fingerprint, seed_generators

log = logging.getLogger(__name__)

Collate = Callable[[Any], Any]


def is_collated(samples: Any, count: int) -> bool:
    """Whether `__getitems__` has given a finished batch, and not a list of samples."""
    if isinstance(samples, tuple):
        return all(isinstance(field, Tensor) and field.shape[:1] == (count,) for field in samples)
    return isinstance(samples, Mapping | Tensor)


def _ignore(positions: range, samples: Any) -> None:
    pass


class DataSource(abc.ABC):
    """A dataset by position. The global generators are seeded by position before it is called."""

    size: int | None
    """Samples in one epoch, if that is known."""
    parts: Sequence[int] = ()
    """The sizes of consecutive parts that are evaluated in batches of their own."""
    given_fingerprint: dict[str, Any] | None = None
    """That of a dataset which is not at hand."""
    fails_in_workers = False
    """Whether it has turned out to need this process, as a dataset that uses a GPU does."""
    unsaid: str | None = None
    """A worker's warning, which goes with its next batch to the process that has the log."""

    def __init__(self, dataset: Any, key: str, seed: int, collate: Collate | None) -> None:
        self.dataset = dataset
        self.key = key
        self.collate = collate
        self.observe: Callable[[range, Any], None] = _ignore
        """Sees the samples of each read, before they are collated."""
        self._collate_is_checked = False
        self._seed = derive_key(seed, key) >> 1

    @property
    def has_state(self) -> bool:
        """Whether reading may change what a checkpoint holds. A worker would keep that back."""
        items: list[Any] = [self.collate, self.dataset if isinstance(self, IndexedSource) else None]
        return any(
            hasattr(item, "load_state_dict") and item.state_dict()
            for item in items
            if item is not None
        )

    @property
    def is_observed(self) -> bool:
        return self.observe is not _ignore

    @abc.abstractmethod
    def read(self, positions: range) -> Any:
        """The collated samples."""

    @abc.abstractmethod
    def available(self, positions: range) -> range:
        """Those of the positions that the first epoch has."""

    def peek(self, count: int) -> Any:
        """The first samples, without using them up."""
        return self.read(range(count))

    def _collated(self, samples: Any) -> Any:
        if self.collate is not None and self._collate_is_checked:
            return self.collate(samples)
        if self.collate is not None:
            return self._collated_watchfully(self.collate, samples)
        try:
            return default_collate(samples)
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"{self.key}: PyTorch cannot stack these samples into a batch: {error}\n"
                "Give data.collate a function that does, for example by padding them."
            ) from error

    def _collated_watchfully(self, collate: Collate, samples: Any) -> Any:
        before = generator_fingerprint(torch.device("cpu"))
        batch = collate(samples)
        self._collate_is_checked = True
        if self.key == "data.train" and generator_fingerprint(torch.device("cpu")) != before:
            warning = (
                "data.collate draws random numbers, which repeat on the same layout only. "
                "Those drawn in __getitem__ are the same on every layout."
            )
            if get_worker_info():
                self.unsaid = warning
            else:
                log.warning("%s", warning)
        return batch


class IndexedSource(DataSource):
    size: int

    def __init__(
        self, dataset: Any, key: str, seed: int, collate: Collate | None, shuffle: bool
    ) -> None:
        super().__init__(dataset, key, seed, collate)
        if len(dataset) == 0:
            raise InputError(f"{key}: the dataset is empty.")
        if isinstance(dataset, Mixture):
            self.order = dataset.order(seed, shuffle)
            self.parts = dataset.consecutive_parts
        else:
            self.order = SampleOrder(len(dataset), seed, shuffle)
        self.size = self.order.size
        self._fetcher = OneByOne(dataset)
        self._is_columns = is_columns(dataset)
        # A Subset has `__getitems__` even where it only calls `__getitem__` in a loop.
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        self._in_one_call = callable(getattr(dataset, "__getitems__", None))

    def read(self, positions: range) -> Any:
        indices = self.order.indices(positions)
        if self._in_one_call:
            seed_generators(self._seed + positions.start)
            samples = self.dataset.__getitems__(indices)
            self.observe(positions, samples)
            is_batch = self.collate is None and is_collated(samples, len(indices))
            return samples if is_batch else self._collated(samples)
        if self._is_columns and self.collate is None and not self.is_observed:
            return rows_of(self.dataset, indices)
        samples = self._fetcher.fetch(indices, self._seed + positions.start)
        self.observe(positions, samples)
        return self._collated(samples)

    def sample(self, index: int) -> Any:
        return self.dataset.__getitems__([index]) if self._in_one_call else self.dataset[index]

    def available(self, positions: range) -> range:
        return range(positions.start, min(positions.stop, self.size))


class PositionsOnlySource(DataSource):
    """For a rank that needs the positions of its samples, and not the samples."""

    def __init__(self, size: int | None, parts: Sequence[int] = ()) -> None:
        super().__init__(None, "", 0, None)
        self.size = size
        self.parts = parts

    def read(self, positions: range) -> None:
        return None

    def available(self, positions: range) -> range:
        return range(positions.start, min(positions.stop, self.size or 0))


class StreamDigest(NamedTuple):
    """What a stream has given before a position."""

    position: int
    summary: dict[str, Any]
    has_changed: bool = False
    """Whether it has given something else than it had when the run was saved."""


class StreamSource(DataSource):
    """Every rank reads the whole stream and keeps its own positions. To go back it starts anew."""

    def __init__(self, dataset: Any, key: str, seed: int, collate: Collate | None) -> None:
        super().__init__(dataset, key, seed, collate)
        try:
            self.size = len(dataset)
        except TypeError:
            self.size = None
        self._is_digested = False
        self._expected: StreamDigest | None = None
        self._has_changed = False
        self._rewind()

    def enable_digest(self, expected: StreamDigest | None) -> None:
        """Call it before the first read."""
        self._is_digested = True
        self._expected = expected

    def given(self, position: int) -> StreamDigest | None:
        """Reads on to that position, past the samples of other ranks."""
        if not self._is_digested:
            return None
        while self._next_position < position:
            self._take()
        return StreamDigest(position, self._digest.summary(), self._has_changed)

    def _take(self) -> Any:
        sample = next(self._advance(repeat=True))
        if self._is_digested:
            self._digest.add(sample)
            if self._expected and self._expected.position == self._next_position:
                self._has_changed = summaries_differ(self._expected.summary, self._digest.summary())
        return sample

    def _rewind(self) -> None:
        self._epoch: Iterator[Any] | None = None
        self._next_position = 0
        self._held: dict[int, Any] = {}
        self._digest = Digest()

    def peek(self, count: int) -> Any:
        samples = [sample for _ in range(count) for sample in self._advance(repeat=False)]
        self._epoch = itertools.chain(samples, self._epoch or ())
        self._next_position = 0
        return self._collated(samples)

    def _advance(self, repeat: bool) -> Iterator[Any]:
        """Yields the next sample, or nothing at the end of the only epoch."""
        seed_generators(self._seed + self._next_position)
        for fresh in (self._epoch is None, True):
            if fresh:
                self._epoch = iter(self.dataset)
            for sample in self._epoch or ():
                self._next_position += 1
                yield sample
                return
            if fresh:
                again = " a second time. Give an object that can be iterated again"
                problem = again if self._next_position else ""
                raise InputError(f"{self.key}: the dataset gave no samples{problem}.")
            if not repeat:
                return

    def read(self, positions: range) -> Any:
        if positions.start in self._held:
            seed_generators(self._seed + positions.start)
            return self._collated([self._held.get(n, self._held[0]) for n in positions])
        if positions.start < self._next_position:  # After a rollback.
            self._rewind()
        samples = []
        while (position := self._next_position) < positions.stop:
            sample = self._take()
            if position >= positions.start:
                samples.append(sample)
        self.observe(positions, samples)
        return self._collated(samples)

    def available(self, positions: range) -> range:
        if positions.start == 0:
            self._rewind()
        # The first sample stays, for a rank that has none of its own to pass through the model.
        self._held = {0: self._held[0]} if self._held else {}
        while (position := self._next_position) < positions.stop:
            for sample in self._advance(repeat=False):
                if position >= positions.start or position == 0:
                    self._held[position] = sample
            if position == self._next_position:
                break
        return range(positions.start, self._next_position)


def open_source(
    dataset: Any, key: str, seed: int, collate: Collate | None, shuffle: bool
) -> DataSource:
    if isinstance(dataset, DataLoader):
        raise InputError(f"{key}: give the dataset itself, not a DataLoader. Oarlock batches it.")
    indexable = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    if indexable and hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset):
        return IndexedSource(dataset, key, seed, collate, shuffle)
    if isinstance(dataset, Iterable):
        return StreamSource(dataset, key, seed, collate)
    raise InputError(
        f"{key}: a {type(dataset).__name__} is not a dataset. "
        "It needs __len__ and __getitem__, or __iter__."
    )
