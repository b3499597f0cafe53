"""Reads an iterable dataset by position, and chooses the kind of source for a dataset."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from oarlock.data.digest import Digest, DigestSummary, summaries_differ
from oarlock.data.isolation import seeded_device
from oarlock.data.sources import Collate, DataSource, IndexedSource
from oarlock.data.transfer import copy_arrays
from oarlock.errors import InputError
from oarlock.random.seeds import (
    seed_generators,
    snapshot_generators,
)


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

    def __init__(
        self,
        dataset: Any,
        key: str,
        seed: int,
        collate: Collate | None,
        context: AbstractContextManager[object] | None = None,
    ) -> None:
        super().__init__(dataset, key, seed, collate)
        self.context = context or self.context
        try:
            with self.context:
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

    @property
    def position(self) -> int:
        """The position of the next sample that the stream will yield."""
        return self._next_position

    def skip_to(self, position: int) -> None:
        """Reads on to a position, from the beginning if the stream has passed it."""
        if position < self._next_position:
            self._rewind()
        while self._next_position < position:
            self._next_training_sample()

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
        self.skip_to(position)
        return StreamDigest(position, self._digest.summary(), self._has_changed)

    def fetch(self, positions: Sequence[int]) -> Any:
        """Returns the samples at consecutive positions, from the buffer or by reading on."""
        start = positions[0]
        if start in self._buffered:
            seed_generators(self._seed + start)
            return [self._buffered.get(position, self._buffered[0]) for position in positions]
        self.skip_to(start)
        samples = [self._next_training_sample() for _ in positions]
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

    def first_samples(self, count: int) -> list[Any]:
        """Returns the stream's first samples, by reading it anew unless they have been kept."""
        if self._kept:
            return self._kept[:count]
        fresh = copy.copy(self)
        fresh._rewind()
        # The samples are copied, because a stream may fill one buffer again and again.
        each = (sample for _ in range(count) for sample in fresh._advance(repeat=False))
        return list(map(copy_arrays, each))

    def for_trial(self, count: int, reseed: bool = False) -> DataSource:
        """Returns a source that can read the first `count` positions in any order, unobserved."""
        samples = _Copies(self.first_samples(count))
        return IndexedSource(samples, self.key, 0, self.collate, shuffle=False)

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
        sample = self._advance(repeat=True)[0]
        if self._keeps_digest:
            self._digest.add(sample)
            expected = self._expected_digest
            if expected and expected.position == self._next_position:
                self._has_changed = summaries_differ(expected.summary, self._digest.summary())
        return sample

    def _advance(self, repeat: bool) -> list[Any]:
        """Returns a list with the stream's next sample.

        At the end of an epoch, it begins a new epoch if `repeat` is set, and otherwise returns an
        empty list.
        """
        seed_generators(self._seed + self._next_position)
        with self.context:
            found = list(itertools.islice(self._iterator or (), 1))
            if not found and self._iterator is not None and not repeat:
                return []
            if not found:
                # A dataset may be its own iterator, and start again at each call of `__iter__`. The
                # chain makes that call once, however many loops read from it.
                self._iterator = itertools.chain(self.dataset)
                found = list(itertools.islice(self._iterator, 1))
        if found:
            self._next_position += 1
            return found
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
    dataset: object,
    key: str,
    seed: int,
    collate: Collate | None,
    shuffle: bool,
    stream_context: AbstractContextManager[object] | None = None,
) -> DataSource:
    """Wraps the user's dataset in an `IndexedSource` if it is map-style, or a `StreamSource`."""
    if isinstance(dataset, DataLoader):
        raise InputError(f"{key}: give the dataset itself, not a DataLoader. Oarlock batches it.")
    is_indexable = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    if is_indexable and hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset):
        return IndexedSource(dataset, key, seed, collate, shuffle)
    if isinstance(dataset, Iterable):
        return StreamSource(dataset, key, seed, collate, stream_context)
    raise InputError(
        f"{key}: a {type(dataset).__name__} is not a dataset. "
        "It needs __len__ and __getitem__, or __iter__."
    )
