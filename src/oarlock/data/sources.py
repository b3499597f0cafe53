"""Reads and collates the samples at given positions.

A `DataSource` is all that the loader sees of the user's dataset. That of an iterable dataset is in
`streams`.
"""

import abc
import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.utils.data import Subset, default_collate

from oarlock.data.digest import Fingerprint
from oarlock.data.fetching import SampleFetcher, index_tensor_dataset, is_tensor_dataset
from oarlock.data.isolation import seeded_device
from oarlock.data.rows import Rebatch
from oarlock.data.sampling import InterleavedOrder, Mixture, SampleOrder, WeightedOrder
from oarlock.data.transfer import copy_arrays
from oarlock.errors import InputError
from oarlock.random.seeds import (
    derive_key,
    generator_fingerprint,
    seed_generators,
)

Collate = Callable[[Any], Any]

_OWN_DATASET_MODULES = ("oarlock.text.", "oarlock.graph.", "oarlock.recipes.")
_OTHER_SEEDS = 1 << 30


def is_collated(samples: object, count: int) -> bool:
    """Returns whether `__getitems__` gave a finished batch of `count`, not a list of samples."""
    if isinstance(samples, tuple):
        return all(isinstance(field, Tensor) and field.shape[:1] == (count,) for field in samples)
    return isinstance(samples, Mapping | Tensor)


def has_state_methods(item: object) -> bool:
    """Returns whether an object has the methods `state_dict` and `load_state_dict`."""
    return all(callable(getattr(item, name, None)) for name in ("state_dict", "load_state_dict"))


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
        is_read_in_parts: Whether a rank can read its samples of a stream without all the others.
        context: The context in which the dataset's code runs.
    """

    size: int | None
    parts: Sequence[int] = ()
    known_fingerprint: Fingerprint | None = None
    fails_in_workers = False
    is_read_in_parts = False
    context: AbstractContextManager[object] = contextlib.nullcontext()
    _has_getitems = False

    def __init__(self, dataset: Any, key: str, seed: int, collate: Collate | None) -> None:
        self.dataset = dataset
        self.key = key
        self.collate = collate
        self.observe: Callable[[Any, Any], None] = _no_observer
        self._draws: set[str] | None = None
        self._seed = derive_key(seed, key) >> 1

    @property
    def is_built_in(self) -> bool:
        """Whether the dataset is one of Oarlock's own, whose samples never change."""
        return type(self.dataset).__module__.startswith(_OWN_DATASET_MODULES)

    @property
    def is_inert(self) -> bool:
        """Whether reading is known to change nothing in the dataset."""
        return self.is_built_in or (is_tensor_dataset(self.dataset) and self.collate is None)

    @property
    def is_observed(self) -> bool:
        """Whether an `observe` hook has been set."""
        return self.observe is not _no_observer

    @property
    def user_objects(self) -> list[object]:
        """The user's objects that reading may change."""
        return [self.collate] if self.is_inert else [self.dataset, self.collate]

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

    def for_trial(self, count: int, reseed: bool = False) -> "DataSource":
        """Returns a source that can read the first `count` positions in any order, unobserved.

        With `reseed`, its samples get other random draws.
        """
        source = copy.copy(self)
        source.observe = _no_observer
        source._draws = None
        source._seed += _OTHER_SEEDS if reseed else 0
        return source

    def collator(self, positions: Sequence[int], samples: Any = None) -> Rebatch:
        """Returns a function that collates any of these samples, given by their numbers.

        It reads them once, unless the `samples` are given.
        If `__getitems__` has made a batch of them, the function always collates all of that.
        """
        source = self
        if samples is None:
            source = self.for_trial(max(positions) + 1)
            samples = source.fetch(positions)

        def collate(numbers: Sequence[int]) -> Any:
            chosen = [samples[n] for n in numbers] if isinstance(samples, list) else samples
            seed_generators(self._seed)
            return source.to_batch(copy_arrays(chosen), len(numbers))

        return collate

    def rebatcher(self, positions: range, samples: Any = None) -> Rebatch:
        """Returns a function like that of `collator`, but which calls any `__getitems__` anew."""
        if not self._has_getitems:
            return self.collator(positions, samples)
        source = self.for_trial(positions.stop)
        return lambda numbers: source.read([positions[number] for number in numbers])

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
        self,
        dataset: Any,
        key: str,
        seed: int,
        collate: Collate | None,
        shuffle: bool,
        weights: Any = None,
    ) -> None:
        super().__init__(dataset, key, seed, collate)
        if len(dataset) == 0:
            raise InputError(f"{key}: the dataset is empty.")
        self.order: SampleOrder | InterleavedOrder | WeightedOrder
        if weights is not None:
            if isinstance(dataset, Mixture) and dataset.has_rates:
                raise InputError(
                    "data.weights: the mixture has rates of its own. Keep one of them."
                )
            self.order = WeightedOrder(weights, len(dataset), seed)
        elif isinstance(dataset, Mixture):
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
        with self.context:
            if self._has_getitems:
                seed_generators(self._seed + positions[0])
                samples, has_drawn = self._call(self.dataset.__getitems__, indices)
                if has_drawn and self._draws is not None:
                    self._draws.add("samples" if isinstance(samples, list) else "batch")
            else:
                samples = self._fetcher.fetch(indices, [self._seed + each for each in positions])
        self.observe(positions, samples)
        return samples

    def for_trial(self, count: int, reseed: bool = False) -> DataSource:
        """Returns a source that can read any positions in any order, unobserved."""
        source = super().for_trial(count, reseed)
        assert isinstance(source, IndexedSource)
        source._fetcher = SampleFetcher(self.dataset)
        return source

    def in_index_order(self) -> "IndexedSource":
        """Returns a source for a trial whose positions are the dataset's indices."""
        source = self.for_trial(0)
        assert isinstance(source, IndexedSource)
        source.order = SampleOrder(len(self.dataset), 0, shuffle=False)
        return source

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


class ListedSource(IndexedSource):
    """Samples in memory, of which the first is at the position `start`. They repeat both ways.

    It hands out copies, since a collate function may change its samples.
    """

    def __init__(
        self, samples: list[Any], key: str, collate: Collate | None, start: int = 0
    ) -> None:
        turn = -start % max(len(samples), 1)
        super().__init__(_Copies(samples[turn:] + samples[:turn]), key, 0, collate, shuffle=False)


class _Copies:
    def __init__(self, samples: list[Any]) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Any:
        return copy_arrays(self._samples[index])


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
