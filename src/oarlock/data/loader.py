"""Yields a rank's micro-batches step by step, from this process or from background workers.

The workers are those of a PyTorch `DataLoader`, but its sampling and batching are not used. Each
item that a worker produces is the list of micro-batches for one whole step.
"""

import contextlib
import functools
import itertools
import logging
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from threading import current_thread, main_thread
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from oarlock import compat
from oarlock.data.batch_sizes import BatchSizes
from oarlock.data.batch_split import BatchSplit, split_evenly
from oarlock.data.cutting import BatchCutter, Cut, Parts
from oarlock.data.isolation import run_without_trace, unshare_open_files
from oarlock.data.lengths import length_of
from oarlock.data.regrouping import Regrouping
from oarlock.data.sample_exchange import SampleExchange, Share
from oarlock.data.sources import DataSource, IndexedSource
from oarlock.data.state import DataState
from oarlock.data.streams import StreamDigest, StreamSource
from oarlock.data.transfer import map_tensors, pin_batch, to_host
from oarlock.distributed import objects
from oarlock.distributed.child_processes import exit_with_parent, ignore_stop_signals
from oarlock.errors import InputError

log = logging.getLogger(__name__)

Item = TypeVar("Item")

_WORKER_SHUTDOWN_SECONDS = 1
# Workers are not started again for data that has changed twice within this many steps, until it has
# stayed the same for the second number of steps.
_MIN_STEPS_BETWEEN_FORKS = 10
_QUIET_STEPS = 100


class MicroBatch(NamedTuple):
    """The input of one forward pass, with the positions of its samples in the run.

    Attributes:
        start: The position of its first sample.
        size: Its number of samples. It is 0 for a dummy batch, which a rank with no samples left
            runs only to take part in the other ranks' collectives.
        batch: The collated samples.
        splits_groups: Whether the task needs these samples together with samples of other passes or
            ranks, as a contrastive loss does. See `BatchSplit`.
        dummy_size: The number of samples that `batch` holds if it is a dummy.
        stream_digest: For an iterable dataset, the digest of its samples up to the end of this
            step. Only a step's first micro-batch has it, and not on every rank.
        regrouped: The position of each sample, if the batch has been regrouped by length.
        length: In that case, the length of its longest sample. Otherwise it is 0.
        batch_size: On a step's first micro-batch from the loader, the size of the global batch.
    """

    start: int
    size: int
    batch: Any
    splits_groups: bool = False
    dummy_size: int = 1
    stream_digest: StreamDigest | None = None
    regrouped: tuple[int, ...] = ()
    length: int = 0
    batch_size: int = 0

    @classmethod
    def of_regrouped(
        cls, parts: Parts, batches: list[Any], lengths: Mapping[int, int]
    ) -> list["MicroBatch"]:
        """Returns the micro-batches at these positions, given each sample's length by position."""
        return [
            cls(
                part[0],
                len(part),
                batch,
                regrouped=tuple(part),
                length=max(lengths[position] for position in part),
            )
            for part, batch in zip(parts, batches, strict=True)
        ]

    @property
    def positions(self) -> Sequence[int]:
        """A position for each sample in `batch`, even if it is a dummy."""
        return self.regrouped or range(self.start, self.start + (self.size or self.dummy_size))

    def pin_memory(self) -> "MicroBatch":
        """Returns a copy in page-locked memory. A `DataLoader` calls this in its pinning thread."""
        return self._replace(batch=pin_batch(self.batch))


class Uncollated(NamedTuple):
    """Stands for the batch of a micro-batch whose samples the task has yet to prepare."""

    samples: list[Any]


class _StateAppeared(InputError):
    """Reading has changed state that a worker or a part of a batch cannot keep. It has its name."""


# Yields one list of micro-batches for each step. Closing it ends any workers.
StepIterator = Generator[list[MicroBatch], None, None]
# Yields the positions of each batch, given how many batches are finished and where the next begins.
Batches = Callable[[int, int], Iterator[range]]
# Returns a batch for each part of a global batch, as `BatchCutter.read` does.
ReadParts = Callable[[range, list[range], BatchSplit], list[Any]]


@dataclass(frozen=True)
class BatchLoader:
    """Loads one rank's share of each batch from a `DataSource`.

    Attributes:
        cutter: Reads parts of batches from the dataset.
        batch_split: How each batch is divided among the ranks and their passes.
        rank: This rank's index among the data-parallel ranks.
        workers: The number of worker processes. With 0, this process loads the data.
        prefetch: The number of steps that each worker loads ahead.
        pin_memory: Whether to put the batches in page-locked memory.
        state: What has changed in the dataset, or None if that is not watched.
        data_group: The gloo group of the data-parallel ranks, if they may have to trade samples.
        sizes: The sizes of the training batches, if they vary.
        split_for: In that case, returns how a training batch of a given size is divided.
        collates: Whether the samples are collated. If not, each micro-batch has `Uncollated` ones.
    """

    cutter: BatchCutter
    batch_split: BatchSplit
    rank: int
    workers: int = 0
    prefetch: int = 2
    pin_memory: bool = False
    state: DataState | None = None
    data_group: dist.ProcessGroup | None = None
    sizes: BatchSizes | None = None
    split_for: Callable[[int], BatchSplit] | None = None
    collates: bool = True

    @property
    def source(self) -> DataSource:
        """The dataset."""
        return self.cutter.source

    @property
    def has_workers(self) -> bool:
        """Whether worker processes load the batches."""
        if self.state and (self.state.depends_on or self.state.has_history):
            return False
        return self.workers > 0 and self.source.dataset is not None

    def training_batches(self, position: int, steps: int, first_step: int = 1) -> StepIterator:
        """Yields `steps` full batches from `position` on, continuing across the ends of epochs."""

        def batches(finished: int, start: int) -> Iterator[range]:
            return itertools.islice(self._sized(first_step + finished, start), steps - finished)

        return self._load(position, batches, is_training=True)

    def _sized(self, step: int, start: int) -> Iterator[range]:
        """Yields the positions of each batch, given the first one's step and first position."""
        if self.sizes is not None:
            return self.sizes.batches(step, start)
        size = self.batch_split.size
        return (range(first, first + size) for first in itertools.count(start, size))

    def split_of(self, positions: range) -> BatchSplit:
        """Returns how the batch at these positions is divided."""
        return (self.split_for or self.batch_split.for_size)(len(positions))

    def epoch_batches(self, most: int | None) -> StepIterator:
        """Yields this rank's micro-batches for one epoch, or for at most `most` samples in all.

        Each sample goes to exactly one rank. Every rank gets the same number of micro-batches, some
        of which may be dummies. No batch has samples from two of the source's `parts`.
        """
        spans = _part_spans(self.source.parts or [sys.maxsize], most or sys.maxsize)
        return self._load_spans(spans)

    def epoch_batches_from(self, start: int, most: int | None) -> StepIterator:
        """Yields the rest of one epoch, from the batch that contains the position `start`.

        It stops at the position `most`, if that is given. A batch may mix the source's `parts`.
        """
        first = start // self.batch_split.size * self.batch_split.size
        if self.state:
            self.state.begin_within_epoch(first)
        return self._load_spans([range(first, most or sys.maxsize)])

    def _load_spans(self, spans: list[range]) -> StepIterator:
        size = self.batch_split.size

        def batches(finished: int, _: int) -> Iterator[range]:
            cut = (span[n : n + size] for span in spans for n in range(0, len(span), size))
            return itertools.islice(cut, finished, None)

        return self._load(spans[0].start, batches, is_training=False)

    def run_in_worker(self, function: Callable[[DataSource], Item]) -> Item:
        """Returns `function(source)`, which runs in a worker process if this loader uses any.

        This keeps the dataset from opening a file in the main process. Workers that are forked
        later would all inherit that file, and share its read offset.
        """
        is_forked = self.has_workers and sys.platform == "linux"
        if not is_forked or not isinstance(self.source, IndexedSource):
            return function(self.source)
        (result,) = _raise_errors(self._iterate(_SingleCall(lambda: function(self.source)), 1))
        return result

    def run_without_trace(self, function: Callable[[DataSource], Item]) -> Item:
        """Returns `function(source)`, and leaves the data and the generators as they were."""
        source = self.source
        return run_without_trace(lambda: function(source), source.user_objects, self.has_workers)

    def _load(self, position: int, batches: Batches, is_training: bool) -> StepIterator:
        """Yields the micro-batches of each of the `batches`, of which the first is at `position`.

        What has been loaded ahead is dropped whenever the data, or the way to cut it, changes.
        """
        state = self.state
        finished = 0
        changed_at = -_QUIET_STEPS
        changes_often = False
        if state:
            state.position = position
            state.replay(position, self._sized(1, 0))
        while True:
            has_workers = self.has_workers and not changes_often
            if state:
                if state.depends_on:
                    self.cutter.follow_state(state.depends_on)
                state.watch(has_workers)
            cut = self.cutter.cut, self.cutter.regrouping
            steps = StepBatches(self, functools.partial(batches, finished, position), is_training)
            try:
                with contextlib.closing(self._load_steps(steps, has_workers)) as items:
                    for micro_batches in items:
                        if isinstance(micro_batches[0].batch, Share):
                            micro_batches = self._trade(micro_batches[0])
                            steps.check_state(micro_batches)
                        finished += 1
                        position += micro_batches[0].batch_size
                        if state:
                            state.position = position
                        yield micro_batches
                        if state and state.has_changed_from_outside():
                            changes_often |= finished - changed_at < _MIN_STEPS_BETWEEN_FORKS
                            changed_at = finished
                            source = self.source
                            if isinstance(source, StreamSource) and (
                                has_workers or source.is_on_copy
                            ):
                                changes_often = True
                                state.catch_up_with_worker()
                            if has_workers:
                                break
                        if changes_often and self._can_fork_again(finished - changed_at):
                            changes_often = False
                            break
                        if (self.cutter.cut, self.cutter.regrouping) != cut:
                            break
                    else:
                        return
            except _StateAppeared as appeared:
                self._follow_late_state(str(appeared))

    def _trade(self, loaded: MicroBatch) -> list[MicroBatch]:
        """Returns this rank's micro-batches of a regrouped batch, with all the data ranks."""
        share: Share = loaded.batch
        regrouping = self.cutter.regrouping
        assert regrouping is not None and self.data_group is not None
        exchange = SampleExchange(share, self.data_group)
        by_rank = regrouping.arrange(share.batch, exchange.lengths, self.split_of(share.batch))
        parts = by_rank[self.rank]
        batches = self.cutter.collate_regrouped(
            share.batch, exchange.trade(by_rank), parts, by_rank
        )
        batches = list(map(pin_batch, batches)) if self.pin_memory else batches
        lengths = dict(zip(share.batch, exchange.lengths, strict=True))
        return in_place_of([loaded], MicroBatch.of_regrouped(parts, batches, lengths))

    def _can_fork_again(self, quiet_steps: int) -> bool:
        """Returns whether to go back to workers, which must not inherit what reading has opened."""
        assert self.state is not None
        is_quiet = quiet_steps == _QUIET_STEPS and isinstance(self.source, IndexedSource)
        return is_quiet and self.has_workers and not self.state.was_changed_by_reads

    def _follow_late_state(self, name: str) -> None:
        """Goes on in this process with whole batches, after state has appeared during the run."""
        assert self.state is not None
        if self.batch_split.ranks > 1 and self.cutter.cut == Cut.POSITIONS:
            raise InputError(
                f"{self.source.key}: reading has begun to change {name}, and later batches depend "
                "on it. Each rank has seen only its own samples, and so has another value. Make "
                "each sample depend only on its index and the global generators, or change that "
                "state for every sample from the first on, or add `layout_independent: false`."
            )
        self.state.depends_on = name
        log.info("%s is loaded without workers from now on, because of %s.", self.source.key, name)

    def _load_steps(self, steps: "StepBatches", has_workers: bool) -> StepIterator:
        workers = self.workers if has_workers else 0
        # Every worker would have to read the whole of a stream, so more than one is no faster.
        workers = min(workers, 1) if isinstance(self.source, StreamSource) else workers
        with contextlib.closing(self._iterate(steps, workers)) as items:
            yield from _raise_errors(items)

    def _iterate(
        self, items: IterableDataset[Item | InputError], workers: int
    ) -> Generator[Item | InputError, None, None]:
        """Yields the items from worker processes, or from this process if they need a GPU.

        If the workers fail on the first item while CUDA is initialized, the items are loaded here
        instead. Once that has worked, this source uses no workers again.
        """
        has_cpu_default = torch.get_default_device().type == "cpu"
        if not workers or not has_cpu_default or self.source.fails_in_workers:
            yield from self._iterate_here(items)
            return
        from_workers = self._iterate_in_workers(items, workers)
        try:
            first = list(_raise_errors(itertools.islice(from_workers, 1)))
        except Exception as error:
            if isinstance(error, _StateAppeared) or not torch.cuda.is_initialized():
                raise
        else:
            yield from itertools.chain(first, from_workers)
            return
        finally:
            from_workers.close()
        # A forked process cannot use CUDA. If the error had another cause, it is raised again here.
        from_here = self._iterate_here(items)
        first = list(_raise_errors(itertools.islice(from_here, 1)))
        self.source.fails_in_workers = True
        log.info("%s is loaded without workers, which cannot use a GPU.", self.source.key)
        yield from itertools.chain(first, from_here)

    def _iterate_here(self, items: IterableDataset[Any]) -> Iterator[Any]:
        pins = self.pin_memory and isinstance(items, StepBatches)
        for item in items:
            if pins and isinstance(item, list):
                yield [micro_batch.pin_memory() for micro_batch in item]
            else:
                yield item

    def _iterate_in_workers(
        self, items: IterableDataset[Item], workers: int
    ) -> Generator[Item, None, None]:
        # On Linux, `exit_with_parent` kills a worker when the thread that started it ends. That is
        # safe only for the main thread, since another thread may end before the run does.
        can_exit_with_parent = current_thread() is main_thread()
        loader = DataLoader(
            _CpuOnly(items),
            batch_size=None,
            collate_fn=_identity,
            num_workers=workers,
            prefetch_factor=self.prefetch,
            pin_memory=self.pin_memory,
            worker_init_fn=_init_worker if can_exit_with_parent else None,
            generator=torch.Generator(),  # Otherwise it draws a seed from the global generator.
            multiprocessing_context="fork" if sys.platform == "linux" else None,
        )
        iterator = iter(loader)
        try:
            yield from iterator
        finally:
            compat.shutdown_dataloader_workers(iterator, _WORKER_SHUTDOWN_SECONDS)


class StepBatches(IterableDataset[list[MicroBatch] | InputError]):
    """Reads a rank's micro-batches of each of the `batches`, which are ranges of positions.

    Workers take the steps in turn, which is the order in which `DataLoader` collects their items.
    In training every batch is full. Otherwise the batches stop at the end of the first epoch.
    """

    def __init__(
        self, loader: BatchLoader, batches: Callable[[], Iterator[range]], is_training: bool
    ) -> None:
        self._loader = loader
        self._batches = batches
        self._is_training = is_training

    def __iter__(self) -> Iterator[list[MicroBatch] | InputError]:
        worker = get_worker_info()
        first = worker.id if worker else 0
        stride = worker.num_workers if worker else 1
        try:
            read = self._loader.cutter.read if self._loader.collates else self._fetch
            for micro_batches in self.read_steps(read, first, stride):
                self.check_state(micro_batches)
                yield micro_batches
            self.check_state([])
        except InputError as error:
            yield error  # If a worker raised it, `DataLoader` would wrap it in a traceback.

    def _fetch(self, positions: range, parts: list[range], split: BatchSplit) -> list[Uncollated]:
        return list(map(Uncollated, self._loader.cutter.read_uncollated(positions, parts, split)))

    def check_state(self, micro_batches: list[MicroBatch]) -> None:
        """Raises `_StateAppeared` if these micro-batches have to be read again, in another way."""
        loader = self._loader
        state = loader.state
        if state is None or not state.note_read_changes(each.positions for each in micro_batches):
            return
        if get_worker_info():
            raise _StateAppeared(state.depends_on)
        if loader.batch_split.is_cut and loader.cutter.cut == Cut.POSITIONS:
            if loader.batch_split.ranks == 1:
                state.undo_latest()
            raise _StateAppeared(state.depends_on)
        loader.cutter.follow_state(state.depends_on)

    def read_steps(
        self, read: ReadParts, first: int = 0, stride: int = 1
    ) -> Iterator[list[MicroBatch]]:
        """Yields the micro-batches of every `stride`th step, beginning with the step `first`.

        The `batch` of each micro-batch is whatever `read` returns for it.
        """
        source = self._loader.source
        for positions in itertools.islice(self._batches(), first, None, stride):
            if not self._is_training:
                positions = source.available(positions)
            if not positions:
                return
            split = self._loader.split_of(positions)
            regrouping = self._loader.cutter.regrouping
            if regrouping is not None and self._is_training:
                micro_batches = self._read_regrouped(positions, regrouping)
            else:
                parts = split.micro_batches(positions, self._loader.rank)
                micro_batches = [
                    MicroBatch(part.start, len(part), batch, split.splits_groups, split.unit)
                    for part, batch in zip(parts, read(positions, parts, split), strict=True)
                ]
            digest = None
            if self._is_training and isinstance(source, StreamSource):
                digest = source.digest_at(positions.stop)
            first_micro = micro_batches[0]
            micro_batches[0] = first_micro._replace(stream_digest=digest, batch_size=len(positions))
            yield micro_batches

    def _read_regrouped(self, positions: range, regrouping: Regrouping) -> list[MicroBatch]:
        """Returns this rank's micro-batches, or one that holds the `Share` which it is to trade."""
        loader = self._loader
        split = loader.split_of(positions)
        shares = split_evenly(positions, split.ranks, split.unit)
        own = positions if regrouping.reach == "batch" else shares[loader.rank]
        samples = loader.cutter.load(own, split).samples
        if regrouping.reach == "exchange":
            share = Share.of(positions, own, samples, regrouping.rule)
            return [MicroBatch(own.start, len(own), share)]
        lengths = [length_of(sample, regrouping.rule) for sample in samples]
        by_rank: Sequence[Parts] = regrouping.arrange(own, lengths, split)
        if regrouping.reach == "share":
            (parts,) = by_rank
            by_rank = [split.micro_batches(positions, rank) for rank in range(split.ranks)]
        else:
            parts = by_rank[loader.rank]
        by_position = dict(zip(own, samples, strict=True))
        batches = loader.cutter.collate_regrouped(positions, by_position, parts, by_rank)
        return MicroBatch.of_regrouped(parts, batches, dict(zip(own, lengths, strict=True)))


def in_place_of(loaded: list[MicroBatch], others: list[MicroBatch]) -> list[MicroBatch]:
    """Returns other micro-batches of a step, with what the loader has noted on its first."""
    first = others[0]._replace(
        stream_digest=loaded[0].stream_digest, batch_size=loaded[0].batch_size
    )
    return [first, *others[1:]]


def broadcast_batches(
    batches: Iterator[list[MicroBatch]] | None,
    group: dist.ProcessGroup,
    positions_only: bool = False,
) -> StepIterator:
    """Yields each step's micro-batches on every rank of a process group, sent by its first rank.

    Args:
        batches: This rank's own batches, or None to receive them from the group's first rank. The
            first rank cannot pass None.
        group: The process group. All of its ranks must iterate together.
        positions_only: Whether to send the micro-batches with `batch=None`, without their samples.
    """
    while True:
        own = None if batches is None else next(batches, None)
        outgoing = None
        if own is not None:
            outgoing = [
                micro_batch._replace(batch=None if positions_only else to_host(micro_batch.batch))
                for micro_batch in own
            ]
        received = objects.broadcast_object(outgoing, group, name="batch")
        micro_batches = received if batches is None else own
        if micro_batches is None:
            return
        yield micro_batches


def _part_spans(sizes: Sequence[int], limit: int) -> list[range]:
    """Returns a range at the start of each consecutive part, with at most `limit` positions in all.

    The parts share the limit as evenly as their `sizes` allow. For example, sizes of 2 and 100 with
    a limit of 10 give `range(0, 2)` and `range(2, 10)`.
    """
    spans = []
    smallest_first = sorted(zip(sizes, itertools.accumulate(sizes, initial=0), strict=False))
    for number, (size, start) in enumerate(smallest_first):
        parts_left = len(smallest_first) - number
        length = min(size, limit // parts_left)
        spans.append(range(start, start + length))
        limit -= length
    return sorted(spans, key=lambda span: span.start)


def _raise_errors(items: Iterable[Item | InputError]) -> Iterator[Item]:
    """Yields the items, and raises any `InputError` that a worker has sent as an item."""
    for item in items:
        if isinstance(item, InputError):
            raise item
        yield item


def _init_worker(worker_id: int) -> None:
    exit_with_parent()
    ignore_stop_signals()
    unshare_open_files()


def _identity(item: Item) -> Item:
    return item


class _CpuOnly(IterableDataset[Item]):
    """Wraps a worker's items, and raises an error if an item holds a tensor that is not on the CPU.

    Without this check, the worker would silently fail to send the item.
    """

    def __init__(self, items: IterableDataset[Item]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Item]:
        for item in self._items:
            map_tensors(self._check, item)
            yield item

    @staticmethod
    def _check(tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:
            raise RuntimeError(f"A sample is on {tensor.device}. Set data.workers=0.")
        return tensor


class _SingleCall(IterableDataset[Item | InputError]):
    """A dataset whose only item is the result of a function, so that a worker can run it."""

    def __init__(self, function: Callable[[], Item]) -> None:
        self._function = function

    def __iter__(self) -> Iterator[Item | InputError]:
        try:
            yield self._function()
        except InputError as error:
            yield error
