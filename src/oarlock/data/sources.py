"""Reads and collates the samples at given positions, from a map-style or an iterable dataset.

`open_source` wraps the user's dataset in a `DataSource`, which is all that the loader sees of it.
"""

import abc
import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

from oarlock.data.digest import Digest, DigestSummary, Fingerprint, summaries_differ
from oarlock.data.fetching import SampleFetcher, index_tensor_dataset, is_tensor_dataset
from oarlock.data.isolation import seeded_device
from oarlock.data.rows import Rebatch
from oarlock.data.sampling import Mixture, SampleOrder
from oarlock.data.transfer import copy_arrays
from oarlock.errors import InputError
from oarlock.random.seeds import (
    derive_key,
    generator_fingerprint,
    seed_generators,
    snapshot_generators,
)

Collate = Callable[[Any], Any]


def is_collated(samples: object, count: int) -> bool:
    """Returns whether `__getitems__` gave a finished batch of `count`, not a list of samples."""
    if isinstance(samples, tuple):
        return all(isinstance(field, Tensor) and field.shape[:1] == (count,) for field in samples)
    return isinstance(samples, Mapping | Tensor)


def _no_observer(positions: Sequence[int], samples: object) -> None:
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
    """

    size: int | None
    parts: Sequence[int] = ()
    known_fingerprint: Fingerprint | None = None
    fails_in_workers = False
    _has_getitems = False

    def __init__(self, dataset: Any, key: str, seed: int, collate: Collate | None) -> None:
        self.dataset = dataset
        self.key = key
        self.collate = collate
        self.observe: Callable[[Any, Any], None] = _no_observer
        self._draws: set[str] | None = None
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

    @property
    def user_objects(self) -> list[object]:
        """The user's objects that decide the batches."""
        return [self.dataset, self.collate]

    @property
    def has_batch_code(self) -> bool:
        """Whether code of the user's sees several samples at once."""
        return self.collate is not None or self._has_getitems

    @property
    def batch_code_name(self) -> str:
        """The name of that code, for a message."""
        return "data.collate" if self.collate is not None else f"{self.key}: __getitems__"

    def read(self, positions: Sequence[int]) -> Any:
        """Returns the samples at those positions, collated into a batch."""
        return self.to_batch(self.fetch(positions), len(positions))

    def fetch(self, positions: Sequence[int]) -> Any:
        """Returns the samples at those positions, or the batch that `__getitems__` made of them."""
        raise NotImplementedError

    @abc.abstractmethod
    def available(self, positions: range) -> range:
        """Returns those of the positions that lie within the first epoch."""

    def peek(self, count: int) -> Any:
        """Returns a batch of the first `count` samples, without consuming them."""
        return self.read(range(count))

    def for_trial(self, count: int) -> "DataSource":
        """Returns a source that can read the first `count` positions in any order, unobserved."""
        source = copy.copy(self)
        source.observe = _no_observer
        return source

    def rebatcher(self, positions: range) -> Rebatch:
        """Returns a function that makes a batch of any of these samples, given by their numbers."""
        source = self.for_trial(positions.stop)
        samples = [] if self._has_getitems else source.fetch(positions)

        def rebatch(numbers: Sequence[int]) -> Any:
            if self._has_getitems:
                return source.read([positions[number] for number in numbers])
            seed_generators(self._seed)
            return source.to_batch([copy_arrays(samples[n]) for n in numbers], len(numbers))

        return rebatch

    def to_batch(self, samples: Any, count: int) -> Any:
        """Collates what `fetch` has returned for `count` positions."""
        if self.collate is not None:
            batch, has_drawn = self._call(self.collate, samples)
            if has_drawn and self._draws is not None:
                self._draws.add("batch")
            return batch
        if is_collated(samples, count):
            return samples
        try:
            return default_collate(samples)
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"{self.key}: PyTorch cannot stack these samples into a batch: {error}\n"
                "Give data.collate a function that does, for example by padding them."
            ) from error

    @contextlib.contextmanager
    def noting_draws(self) -> Iterator[set[str]]:
        """Yields a set that notes draws from the global generators for several samples at once.

        It gets "samples" if a list of samples was made with such draws, and "batch" if a batch was.
        """
        self._draws = set()
        try:
            yield self._draws
        finally:
            self._draws = None

    def _call(self, function: Callable[[Any], Any], argument: Any) -> tuple[Any, bool]:
        """Returns the function's result, and whether `noting_draws` has seen it draw."""
        if self._draws is None:
            return function(argument), False
        before = generator_fingerprint(seeded_device())
        result = function(argument)
        return result, generator_fingerprint(seeded_device()) != before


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

    def read(self, positions: Sequence[int]) -> Any:
        """Returns the batch at those positions, by the fastest way that the dataset offers."""
        if self._is_tensor_dataset and self.collate is None and not self.is_observed:
            return index_tensor_dataset(self.dataset, self._indices(positions))
        return super().read(positions)

    def fetch(self, positions: Sequence[int]) -> Any:
        """Returns the samples at those positions, or the batch that `__getitems__` made of them."""
        indices = self._indices(positions)
        if self._has_getitems:
            seed_generators(self._seed + positions[0])
            samples, has_drawn = self._call(self.dataset.__getitems__, indices)
            if has_drawn and self._draws is not None:
                self._draws.add("samples" if isinstance(samples, list) else "batch")
        else:
            samples = self._fetcher.fetch(indices, [self._seed + each for each in positions])
        self.observe(positions, samples)
        return samples

    def _indices(self, positions: Sequence[int]) -> list[int]:
        if isinstance(positions, range) and positions.step == 1:
            return self.order.indices(positions)
        return [self.order.indices(range(each, each + 1))[0] for each in positions]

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

    def read(self, positions: Sequence[int]) -> None:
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
        self._kept: list[Any] = []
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

    def fetch(self, positions: Sequence[int]) -> Any:
        """Returns the samples at consecutive positions, from the buffer or by reading on."""
        start = positions[0]
        if start in self._buffered:
            seed_generators(self._seed + start)
            return [self._buffered.get(position, self._buffered[0]) for position in positions]
        if start < self._next_position:  # The run has been rolled back.
            self._rewind()
        samples = []
        while self._next_position <= positions[-1]:
            is_wanted = self._next_position >= start
            sample = self._next_training_sample()
            if is_wanted:
                samples.append(sample)
        self.observe(positions, samples)
        return samples

    def keep_first(self, count: int) -> None:
        """Keeps the first samples of an iterator for trials, which could not read them again."""
        if self._kept or not isinstance(self.dataset, Iterator):
            return
        restore_own = snapshot_generators(seeded_device())
        samples = [sample for _ in range(count) for sample in self._advance(repeat=False)]
        self._kept = copy_arrays(samples)
        restore_last = snapshot_generators(seeded_device())
        restore_own()

        def replay() -> Iterator[Any]:
            yield from samples[:-1]
            restore_last()  # The collate function draws on from where the last sample left off.
            yield samples[-1]

        self._iterator = itertools.chain(replay(), self._iterator or ())
        self._next_position = 0

    def for_trial(self, count: int) -> DataSource:
        """Returns a source that can read the first `count` positions in any order, unobserved."""
        samples = self._kept
        if not samples:
            fresh = copy.copy(self)
            fresh._rewind()
            samples = [sample for _ in range(count) for sample in fresh._advance(repeat=False)]
        return IndexedSource(_Copies(samples), self.key, 0, self.collate, shuffle=False)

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
        return self.to_batch(samples, len(samples))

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


class _Copies:
    """A dataset that returns copies of its samples, since a collate function may change them."""

    def __init__(self, samples: list[Any]) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Any:
        return copy_arrays(self._samples[index])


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
