"""Shuffles a stream, in an order that lets each rank read only some of its shards.

In each epoch the shards are shuffled, and dealt out to a fixed number of *lanes*. A lane reads its
shards one after the other, in blocks that it shuffles. The lanes contribute equally to each batch,
whose samples are sorted by lane. So a rank's consecutive share of a batch comes from few lanes, and
the order does not depend on how many ranks there are.
"""

import collections
import contextlib
import copy
import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from oarlock.data.bookmarks import Bookmark, Bookmarks, opened_at, position_of
from oarlock.data.digest import Digest, summaries_differ
from oarlock.data.sources import Collate, has_state_methods
from oarlock.data.streams import StreamDigest, StreamSource
from oarlock.data.transfer import copy_arrays
from oarlock.errors import InputError
from oarlock.random.seeds import derive_key, keys_for, seed_generators

# One process has a shard open for each lane.
_MAX_LANES = 64
_MAX_EMPTY_EPOCHS = 100


def _shuffled(count: int, *key: object) -> list[int]:
    return np.argsort(keys_for(derive_key(*key), np.arange(count)), kind="stable").tolist()


class _Shards:
    """Opens the shards of a stream. A stream without `num_shards` and `shard` is one shard."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._is_sharded = hasattr(dataset, "num_shards") and callable(getattr(dataset, "shard", 0))
        self.count: int = dataset.num_shards if self._is_sharded else 1
        is_copied = has_state_methods(dataset) and not isinstance(dataset, Iterator)
        self.can_reopen = self._is_sharded or is_copied

    def open(self, number: int, epoch: int) -> Any:
        """Returns an iterable of one shard's samples."""
        shard = self._dataset
        if self._is_sharded:
            shard = shard.shard(self.count, number)
        elif self.can_reopen:
            shard = copy.deepcopy(shard)
        if hasattr(shard, "set_epoch"):
            shard.set_epoch(epoch)
        return shard


class _Place(NamedTuple):
    """Where a lane is: in which of its shards of an epoch, and after how many samples of that."""

    epoch: int = 0
    turn: int = 0
    offset: int = 0
    shard_state: Any = None


class _Block(NamedTuple):
    start: int
    place: _Place
    samples: list[Any]


class _Lane:
    """The endless sequence of one lane's samples. It keeps the latest, and can go back further.

    Args:
        block_size: The number of samples that are shuffled together.
        reach: How far before its furthest read a lane has to go back without reading anew.
    """

    def __init__(
        self, shards: _Shards, number: int, lanes: int, key: int, block_size: int, reach: int
    ) -> None:
        self.has_changed = False
        self.saved: Bookmark | None = None
        self._shards = shards
        self._number = number
        self._lanes = lanes
        self._key = key
        self._block_size = block_size
        self._reach = reach
        self._bookmarks: dict[int, Bookmark] = {}
        self._go_to(0, _Place())

    def _go_to(self, start: int, place: _Place) -> None:
        self._blocks: collections.deque[_Block] = collections.deque()
        self._stop = start
        self._place = place
        self._shard: Any = None
        self._iterator: Iterator[Any] = iter(())

    def sample(self, ordinal: int) -> Any:
        """Returns the lane's sample with this number."""
        if ordinal < (self._blocks[0].start if self._blocks else self._stop):
            self._go_to(0, _Place())
        saved = self.saved
        if saved is not None and self._stop <= saved.start <= ordinal:
            self._resume(saved)
        while ordinal >= self._stop:
            self._read_block(ordinal)
        block = next(block for block in reversed(self._blocks) if block.start <= ordinal)
        return block.samples[ordinal - block.start]

    def bookmark(self, ordinal: int) -> Bookmark | None:
        """Returns a bookmark from which to read on at `ordinal`, if the lane has been read."""
        block = next((block for block in reversed(self._blocks) if block.start <= ordinal), None)
        if block is None:
            return self.saved
        if block.start not in self._bookmarks:
            digest = Digest()
            for sample in block.samples:
                digest.add(sample)
            stop = block.start + len(block.samples)
            bookmark = Bookmark(block.start, stop, digest.summary(), list(block.place))
            self._bookmarks = {block.start: bookmark}
        return self._bookmarks[block.start]

    def _resume(self, saved: Bookmark) -> None:
        """Reads the saved block: from the shard's own state, its start, or the lane's start."""
        place = _Place(*saved.state)
        if place.shard_state is not None:
            with contextlib.suppress(Exception):
                if self._reads_as_saved(saved, saved.start, place):
                    return
        if self._shards.can_reopen:
            is_same = self._reads_as_saved(saved, saved.start, place._replace(shard_state=None))
        else:
            is_same = self._reads_as_saved(saved, 0, _Place())
        self.has_changed = not is_same

    def _reads_as_saved(self, saved: Bookmark, start: int, place: _Place) -> bool:
        self._go_to(start, place)
        self._bookmarks = {}
        while self._stop <= saved.start:
            self._read_block(saved.start)
        found = self.bookmark(saved.start)
        return found is not None and not summaries_differ(saved.summary, found.summary)

    def _read_block(self, wanted: int) -> None:
        """Reads the next block, which ends with its epoch at the latest."""
        for _ in range(_MAX_EMPTY_EPOCHS):
            place = self._place
            if self._shard is not None and self._shards.can_reopen:
                place = place._replace(shard_state=position_of(self._shard))
            samples = list(itertools.islice(self._rest_of_epoch(), self._block_size))
            if samples:
                order = _shuffled(len(samples), self._key, self._number, self._stop)
                self._blocks.append(_Block(self._stop, place, [samples[n] for n in order]))
                self._stop += len(samples)
                while len(self._blocks) > 1 and self._blocks[1].start <= wanted - self._reach:
                    self._blocks.popleft()
                return
        again = " a second time. Give an object that can be iterated again" if self._stop else ""
        raise InputError(f"data.train: the dataset gave no samples{again}.")

    def _rest_of_epoch(self) -> Iterator[Any]:
        epoch = self._place.epoch
        numbers = _shuffled(self._shards.count, self._key, epoch)[self._number :: self._lanes]
        while self._place.turn < len(numbers):
            turn = self._place.turn
            if self._shard is None:
                self._open(numbers[turn])
            for sample in self._iterator:
                self._place = _Place(epoch, turn, self._place.offset + 1)
                yield copy_arrays(sample)  # A stream may fill one buffer again and again.
            self._shard = None
            self._place = _Place(epoch, turn + 1)
        self._place = _Place(epoch + 1)

    def _open(self, number: int) -> None:
        epoch, _, offset, state = self._place
        seed = derive_key(self._key, "shard", epoch, number) >> 2
        seed_generators(seed)
        self._shard = self._shards.open(number, epoch)
        if state is not None:
            self._shard = opened_at(self._shard, state)
        first = 0 if state is None else offset
        self._iterator = itertools.islice(_seeded(self._shard, seed + first), offset - first, None)


def _seeded(stream: Any, seed: int) -> Iterator[Any]:
    """Yields a stream's samples, each of which gets its own seed for the global generators."""
    seed_generators(seed)
    for number, sample in enumerate(stream, 1):
        yield sample
        seed_generators(seed + number)


class ShuffledStreamSource(StreamSource):
    """A training stream that is shuffled. Only the lanes whose samples are asked for are read.

    Args:
        buffer: The number of samples that the blocks of all lanes hold together.
        period: The number of samples that are sorted by lane together, which should be the size of
            a batch. A resumed run keeps the period of its first start.
    """

    def __init__(
        self,
        dataset: Any,
        key: str,
        seed: int,
        collate: Collate | None,
        context: AbstractContextManager[object] | None,
        buffer: int,
        period: int,
    ) -> None:
        super().__init__(dataset, key, seed, collate, context)
        with self.context:
            self._shards = _Shards(dataset)
        self._buffer = buffer
        self._set_period(period)

    def _set_period(self, period: int) -> None:
        self._period = period
        self._lanes = self._new_lanes()
        self._first: list[Any] = []
        self.is_read_in_parts = self._shards.count > 1

    def _new_lanes(self) -> list[_Lane]:
        count = min(self._shards.count, self._period, _MAX_LANES)
        block_size = -(-self._buffer // count)
        reach = -(-2 * self._period // count)
        return [_Lane(self._shards, n, count, self._seed, block_size, reach) for n in range(count)]

    @property
    def is_inert(self) -> bool:
        """Whether reading changes nothing in the dataset, because only its shards are iterated."""
        return self._shards.can_reopen

    def _sample(self, lanes: list[_Lane], position: int) -> Any:
        batch, slot = divmod(position, self._period)
        ordinal, lane = divmod(_by_lane(batch, self._period, len(lanes))[slot], len(lanes))
        with self.context:
            return copy_arrays(lanes[lane].sample(ordinal))

    def fetch(self, positions: Sequence[int]) -> Any:
        """Returns the samples at any positions that are not far behind the latest."""
        samples = [self._sample(self._lanes, position) for position in positions]
        seed_generators(self._seed + positions[0])
        self.observe(positions, samples)
        return samples

    def look_ahead(self, start: int, position: int) -> Any:
        """Returns the sample at a position."""
        return self._sample(self._lanes, position)

    def skip_to(self, position: int) -> None:
        """Does nothing, because a lane is read on only when its samples are asked for."""

    def keep_first(self, count: int) -> None:
        """Keeps the first samples of an iterator for trials, which could not read them again."""
        if isinstance(self.dataset, Iterator) and not self._first:
            self._first = [self._sample(self._lanes, position) for position in range(2 * count)]

    def first_samples(self, count: int) -> list[Any]:
        """Returns the stream's first samples, and leaves the lanes where they are."""
        if len(self._first) < count and not isinstance(self.dataset, Iterator):
            lanes = self._new_lanes()
            wanted = range(max(count, 2 * self._period))
            self._first = [self._sample(lanes, position) for position in wanted]
        return copy_arrays(self._first[:count])

    def peek(self, count: int) -> Any:
        """Returns a batch of the first samples."""
        self.keep_first(count)
        return self.to_batch(self.first_samples(count), count)

    def load_bookmarks(self, bookmarks: Bookmarks) -> None:
        """Lets each lane begin at its bookmark."""
        if bookmarks.get("period", self._period) != self._period:
            self._set_period(bookmarks["period"])
        for number, lane in enumerate(self._lanes):
            lane.saved = Bookmark(*bookmarks[number]) if number in bookmarks else None

    def digest_at(self, position: int) -> StreamDigest:
        """Returns the bookmarks of the lanes that this rank reads, for going on at `position`."""
        first_ordinal = position // self._period * self._period // len(self._lanes)
        found = {number: lane.bookmark(first_ordinal) for number, lane in enumerate(self._lanes)}
        bookmarks: Bookmarks = {number: list(mark) for number, mark in found.items() if mark}
        has_changed = any(lane.has_changed for lane in self._lanes)
        return StreamDigest(position, None, has_changed, bookmarks | {"period": self._period})


@functools.lru_cache(maxsize=4)
def _by_lane(batch: int, period: int, lanes: int) -> list[int]:
    """Returns the turns of a batch, sorted by lane. Turn `n` is that of the lane `n % lanes`."""
    return sorted(range(batch * period, (batch + 1) * period), key=lambda turn: turn % lanes)
