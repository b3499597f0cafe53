"""Reads an iterable dataset by position, in the order in which it yields its samples."""

import collections
import contextlib
import copy
import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from oarlock.data.bookmarks import Bookmark, Bookmarks, opened_at, position_of
from oarlock.data.digest import Digest, DigestSummary, summaries_differ
from oarlock.data.isolation import seeded_device
from oarlock.data.sources import Collate, DataSource, ListedSource, has_state_methods
from oarlock.data.transfer import copy_arrays
from oarlock.errors import InputError
from oarlock.random.seeds import (
    seed_generators,
    snapshot_generators,
)


class StreamDigest(NamedTuple):
    """A digest of all the samples that a stream has yielded before `position`."""

    position: int
    summary: DigestSummary | None
    has_changed: bool = False
    """Whether, on a resume, the stream's samples differed from the digest in the checkpoint."""
    bookmarks: Bookmarks | None = None
    """Where a resume can go on without reading the earlier samples. `summary` is then empty."""


class StreamSource(DataSource):
    """An iterable dataset.

    Every rank iterates the whole stream, and keeps the samples at its own positions. In training, a
    stream that ends is iterated again. To read an earlier position, the source iterates the stream
    again from its beginning. A resume does that too, unless it has a bookmark that proves right.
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
        self._bookmark: Bookmark | None = None
        self._is_bookmark_usable = True
        self._rewind()

    def _rewind(self) -> None:
        self._iterator: Iterator[Any] | None = None
        self._next_position = 0
        self._buffered: dict[int, Any] = {}  # The samples that `available` has read ahead.
        self._ahead: collections.deque[Any] = collections.deque()  # Those of `look_ahead`.
        self._digest = Digest()
        # The object that is being iterated, which after a bookmark is a copy of the dataset.
        self._open = self.dataset
        # The position at which the digest begins, with the stream's own state there.
        self._digest_start: tuple[int, Any] = (0, None)

    @property
    def is_on_copy(self) -> bool:
        """Whether a copy of the dataset is being read, which would miss a change to the dataset."""
        return self._open is not self.dataset

    def load_bookmarks(self, bookmarks: Bookmarks) -> None:
        """Lets later reads begin at a bookmark. Without one they read the dataset itself anew."""
        self._bookmark = Bookmark(*bookmarks[0]) if bookmarks else None
        self._is_bookmark_usable = True
        if self.is_on_copy:
            self._rewind()

    def give_up_bookmark(self) -> None:
        """Has later reads go through the dataset itself, from its beginning."""
        self._is_bookmark_usable = False
        if self.is_on_copy:
            self._rewind()

    @property
    def position(self) -> int:
        """The position of the next sample that the stream will yield."""
        return self._next_position - len(self._ahead)

    def skip_to(self, position: int) -> None:
        """Reads on to a position, from the beginning if the stream has passed it."""
        if position < self.position:
            self._rewind()
        bookmark = self._bookmark
        if bookmark is not None and self.position <= bookmark.start < bookmark.stop <= position:
            self._pass_bookmark(bookmark)
        while self.position < position:
            self._next_training_sample()

    def _pass_bookmark(self, bookmark: Bookmark) -> None:
        """Goes to a bookmark's end: by its state if that gives its samples, and else by reading."""
        if self._is_bookmark_usable and bookmark.state is not None:
            self._rewind()
            with contextlib.suppress(Exception), self.context:
                self._open = opened_at(self.dataset, bookmark.state)
                self._iterator = itertools.chain(self._open)
                self._next_position = bookmark.start
                if self._reads_as_saved(bookmark):
                    return
            self.give_up_bookmark()
        self._has_changed = not self._reads_as_saved(bookmark)

    def _reads_as_saved(self, bookmark: Bookmark) -> bool:
        while self.position < bookmark.start:
            self._next_training_sample()
        digest = Digest()
        while self.position < bookmark.stop:
            digest.add(self._next_training_sample())
        self._begin_digest()
        return not summaries_differ(bookmark.summary, digest.summary())

    def _begin_digest(self) -> None:
        with self.context:
            self._digest_start = (self._next_position, position_of(self._open))
        self._digest = Digest()

    def look_ahead(self, start: int, position: int) -> Any:
        """Returns the sample at a position, and keeps the samples from `start` on to be read."""
        self.skip_to(start)
        while self._next_position <= position:
            self._ahead.append(copy_arrays(self._advance(repeat=True)[0]))
        return self._ahead[position - start]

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
        if not has_state_methods(self.dataset) or isinstance(self.dataset, Iterator):
            return StreamDigest(position, self._digest.summary(), self._has_changed)
        start, state = self._digest_start
        if start < position:
            self._latest = Bookmark(start, position, self._digest.summary(), state)
            self._begin_digest()
        return StreamDigest(position, None, self._has_changed, {0: list(self._latest)})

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
        return ListedSource(self.first_samples(count), self.key, self.collate)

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
        sample = self._ahead.popleft() if self._ahead else self._advance(repeat=True)[0]
        if self._keeps_digest:
            # Samples that were looked at ahead come before the state at the digest's start.
            if self.position > self._digest_start[0]:
                self._digest.add(sample)
            expected = self._expected_digest
            if expected and expected.summary and expected.position == self.position:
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
            if not found and self.is_on_copy:
                self._leave_copy()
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

    def _leave_copy(self) -> None:
        """Goes back to the dataset itself, once the copy has finished its epoch.

        The dataset may count its epochs, so it is read as far as an unbroken run has read it. The
        streams of the `datasets` library are known to keep no such state.
        """
        self._open = self.dataset
        if type(self.dataset).__module__.startswith("datasets."):
            return
        position = self._next_position
        self._iterator = None
        self._next_position = 0
        while self._next_position < position:
            self._advance(repeat=True)
        seed_generators(self._seed + position)
        next(self._iterator or iter(()), None)
