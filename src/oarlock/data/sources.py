"""Reads and collates the samples at given positions, from a map-style or an iterable dataset.

`open_source` wraps the user's dataset in a `DataSource`, which is all that the loader sees of it.
"""

import abc
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate, get_worker_info

from oarlock.data.digest import Digest, DigestSummary, Fingerprint, summaries_differ
from oarlock.data.fetching import SampleFetcher, index_tensor_dataset, is_tensor_dataset
from oarlock.data.sampling import Mixture, SampleOrder
from oarlock.errors import InputError
from oarlock.random.seeds import derive_key, generator_fingerprint, seed_generators

log = logging.getLogger(__name__)

Collate = Callable[[Any], Any]


def is_collated(samples: object, count: int) -> bool:
    """Returns whether `__getitems__` gave a finished batch of `count`, not a list of samples."""
    if isinstance(samples, tuple):
        return all(isinstance(field, Tensor) and field.shape[:1] == (count,) for field in samples)
    return isinstance(samples, Mapping | Tensor)


def _no_observer(positions: range, samples: object) -> None:
    pass


class DataSource(abc.ABC):
    """A dataset that is read by position in the run.

    The global generators are seeded from the position before the dataset is called, so random
    augmentation gives the same sample on any rank and in any worker.

    Attributes:
        dataset: The user's dataset, or None if this process has not opened it.
        key: The dataset's key in the settings, such as `data.train`.
        collate: The user's collate function, or None for PyTorch's.
        observe: A hook that gets the positions and the samples of each read, before collation.
        size: The number of samples in one epoch, if it is known.
        parts: The sizes of consecutive parts of the dataset, such as the datasets of a `Mixture`,
            that an evaluation keeps in separate batches. It is empty if there are none.
        known_fingerprint: The fingerprint of a dataset that another process has opened.
        fails_in_workers: Whether the dataset has turned out to work only in the main process, as a
            dataset that uses a GPU does.
        pending_warning: A warning that arose in a worker process, which cannot write to the run's
            log. The loader sends it to the main process with the batches.
    """

    size: int | None
    parts: Sequence[int] = ()
    known_fingerprint: Fingerprint | None = None
    fails_in_workers = False
    pending_warning: str | None = None

    def __init__(self, dataset: Any, key: str, seed: int, collate: Collate | None) -> None:
        self.dataset = dataset
        self.key = key
        self.collate = collate
        self.observe: Callable[[range, Any], None] = _no_observer
        self._has_checked_collate = False
        self._seed = derive_key(seed, key) >> 1

    @property
    def has_state(self) -> bool:
        """Whether the dataset or the collate function has state for a checkpoint to hold.

        A worker process would change only its own copy of that state.
        """
        owners: list[Any] = [self.collate]
        if isinstance(self, IndexedSource):
            owners.append(self.dataset)
        return any(hasattr(owner, "load_state_dict") and owner.state_dict() for owner in owners)

    @property
    def is_observed(self) -> bool:
        """Whether an `observe` hook has been set."""
        return self.observe is not _no_observer

    @abc.abstractmethod
    def read(self, positions: range) -> Any:
        """Returns the samples at those positions, collated into a batch."""

    @abc.abstractmethod
    def available(self, positions: range) -> range:
        """Returns those of the positions that lie within the first epoch."""

    def peek(self, count: int) -> Any:
        """Returns a batch of the first `count` samples, without consuming them."""
        return self.read(range(count))

    def _collate(self, samples: Any) -> Any:
        if self.collate is not None and self._has_checked_collate:
            return self.collate(samples)
        if self.collate is not None:
            return self._collate_and_check(self.collate, samples)
        try:
            return default_collate(samples)
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"{self.key}: PyTorch cannot stack these samples into a batch: {error}\n"
                "Give data.collate a function that does, for example by padding them."
            ) from error

    def _collate_and_check(self, collate: Collate, samples: Any) -> Any:
        """Collates the first batch, and warns if the collate function draws random numbers."""
        before = generator_fingerprint(torch.device("cpu"))
        batch = collate(samples)
        self._has_checked_collate = True
        if self.key == "data.train" and generator_fingerprint(torch.device("cpu")) != before:
            warning = (
                "data.collate draws random numbers, which repeat on the same layout only. "
                "Those drawn in __getitem__ are the same on every layout."
            )
            if get_worker_info():
                self.pending_warning = warning
            else:
                log.warning("%s", warning)
        return batch


class IndexedSource(DataSource):
    """A map-style dataset. Its `order` maps each position to an index."""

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
        self._fetcher = SampleFetcher(dataset)
        self._is_tensor_dataset = is_tensor_dataset(dataset)
        # A `Subset` has `__getitems__` even where that only calls `__getitem__` in a loop.
        innermost = dataset
        while isinstance(innermost, Subset):
            innermost = innermost.dataset
        self._has_getitems = callable(getattr(innermost, "__getitems__", None))

    def read(self, positions: range) -> Any:
        """Returns the batch at those positions, by the fastest way that the dataset offers."""
        indices = self.order.indices(positions)
        if self._has_getitems:
            seed_generators(self._seed + positions.start)
            samples = self.dataset.__getitems__(indices)
            self.observe(positions, samples)
            is_batch = self.collate is None and is_collated(samples, len(indices))
            return samples if is_batch else self._collate(samples)
        if self._is_tensor_dataset and self.collate is None and not self.is_observed:
            return index_tensor_dataset(self.dataset, indices)
        samples = self._fetcher.fetch(indices, self._seed + positions.start)
        self.observe(positions, samples)
        return self._collate(samples)

    def sample(self, index: int) -> Any:
        """Returns what the dataset gives for one index, without seeding or collating."""
        return self.dataset.__getitems__([index]) if self._has_getitems else self.dataset[index]

    def available(self, positions: range) -> range:
        """Returns those of the positions that lie within the first epoch."""
        return range(positions.start, min(positions.stop, self.size))


class PositionsOnlySource(DataSource):
    """A source with positions but no samples, such as a middle pipeline stage needs."""

    def __init__(self, size: int | None, parts: Sequence[int] = ()) -> None:
        super().__init__(None, "", 0, None)
        self.size = size
        self.parts = parts

    def read(self, positions: range) -> None:
        """Returns None in place of a batch."""
        return None

    def available(self, positions: range) -> range:
        """Returns those of the positions that lie within the first epoch."""
        return range(positions.start, min(positions.stop, self.size or 0))


class StreamDigest(NamedTuple):
    """A digest of all the samples that a stream has yielded before `position`."""

    position: int
    summary: DigestSummary
    has_changed: bool = False
    """Whether, on a resume, the stream's samples differed from the digest in the checkpoint."""


class StreamSource(DataSource):
    """An iterable dataset.

    Every rank iterates the whole stream, and keeps the samples at its own positions. In training, a
    stream that ends is iterated again. To read an earlier position, the source iterates the stream
    again from its beginning.
    """

    def __init__(self, dataset: Any, key: str, seed: int, collate: Collate | None) -> None:
        super().__init__(dataset, key, seed, collate)
        try:
            self.size = len(dataset)
        except TypeError:
            self.size = None
        self._keeps_digest = False
        self._expected_digest: StreamDigest | None = None
        self._has_changed = False
        self._rewind()

    def _rewind(self) -> None:
        self._iterator: Iterator[Any] | None = None
        self._next_position = 0
        self._buffered: dict[int, Any] = {}  # The samples that `available` has read ahead.
        self._digest = Digest()

    def enable_digest(self, expected: StreamDigest | None) -> None:
        """Starts to digest every sample. Call this before the first read.

        Args:
            expected: The digest in the checkpoint of a resumed run, or None. When the stream
                reaches `expected.position`, its own digest is compared with this one.
        """
        self._keeps_digest = True
        self._expected_digest = expected

    def digest_at(self, position: int) -> StreamDigest | None:
        """Reads on to `position`, past other ranks' samples, and returns the digest so far.

        Unless `enable_digest` has been called, it reads nothing and returns None.
        """
        if not self._keeps_digest:
            return None
        while self._next_position < position:
            self._next_training_sample()
        return StreamDigest(position, self._digest.summary(), self._has_changed)

    def read(self, positions: range) -> Any:
        """Returns the batch at those positions, from the buffer or by reading on to them."""
        if positions.start in self._buffered:
            seed_generators(self._seed + positions.start)
            buffered = self._buffered
            return self._collate([buffered.get(position, buffered[0]) for position in positions])
        if positions.start < self._next_position:  # The run has been rolled back.
            self._rewind()
        samples = []
        while self._next_position < positions.stop:
            is_wanted = self._next_position >= positions.start
            sample = self._next_training_sample()
            if is_wanted:
                samples.append(sample)
        self.observe(positions, samples)
        return self._collate(samples)

    def available(self, positions: range) -> range:
        """Reads ahead to find which of the positions exist, and buffers their samples."""
        if positions.start == 0:
            self._rewind()
        # The first sample stays, as the dummy batch of a rank that has no samples of its own.
        self._buffered = {0: self._buffered[0]} if self._buffered else {}
        while self._next_position < positions.stop:
            position = self._next_position
            for sample in self._advance(repeat=False):
                if position >= positions.start or position == 0:
                    self._buffered[position] = sample
            if position == self._next_position:  # The stream has ended.
                break
        return range(positions.start, self._next_position)

    def peek(self, count: int) -> Any:
        """Returns a batch of the first samples, and puts them back in front of the stream."""
        samples = [sample for _ in range(count) for sample in self._advance(repeat=False)]
        self._iterator = itertools.chain(samples, self._iterator or ())
        self._next_position = 0
        return self._collate(samples)

    def _next_training_sample(self) -> Any:
        """Returns the next sample, from a new epoch if need be, and adds it to the digest."""
        sample = next(self._advance(repeat=True))
        if self._keeps_digest:
            self._digest.add(sample)
            expected = self._expected_digest
            if expected and expected.position == self._next_position:
                self._has_changed = summaries_differ(expected.summary, self._digest.summary())
        return sample

    def _advance(self, repeat: bool) -> Iterator[Any]:
        """Yields the stream's next sample, and no more than that one.

        At the end of an epoch, it begins a new epoch if `repeat` is set, and otherwise yields
        nothing.
        """
        seed_generators(self._seed + self._next_position)
        if self._iterator is not None:
            for sample in self._iterator:
                self._next_position += 1
                yield sample
                return
            if not repeat:
                return
        # A dataset may be its own iterator, and start again at each call of `__iter__`. The chain
        # makes that call once, however many loops read from it.
        self._iterator = itertools.chain(self.dataset)
        for sample in self._iterator:
            self._next_position += 1
            yield sample
            return
        message = f"{self.key}: the dataset gave no samples"
        if self._next_position:
            message += " a second time. Give an object that can be iterated again"
        raise InputError(f"{message}.")


def open_source(
    dataset: object, key: str, seed: int, collate: Collate | None, shuffle: bool
) -> DataSource:
    """Wraps the user's dataset in an `IndexedSource` if it is map-style, or a `StreamSource`."""
    if isinstance(dataset, DataLoader):
        raise InputError(f"{key}: give the dataset itself, not a DataLoader. Oarlock batches it.")
    is_indexable = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    if is_indexable and hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset):
        return IndexedSource(dataset, key, seed, collate, shuffle)
    if isinstance(dataset, Iterable):
        return StreamSource(dataset, key, seed, collate)
    raise InputError(
        f"{key}: a {type(dataset).__name__} is not a dataset. "
        "It needs __len__ and __getitem__, or __iter__."
    )
