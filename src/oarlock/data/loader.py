"""Yields a rank's micro-batches step by step, from this process or from background workers.

Passes one rank's batches on to others.
"""

import contextlib
import itertools
import logging
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from threading import current_thread, main_thread
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from oarlock import compat
from oarlock.data.batch_split import BatchSplit
from oarlock.data.sources import DataSource, IndexedSource, StreamDigest, StreamSource
from oarlock.data.transfer import map_tensors, pin_batch, to_host
from oarlock.distributed import objects
from oarlock.distributed.child_processes import exit_with_parent, ignore_stop_signals
from oarlock.errors import InputError

log = logging.getLogger(__name__)

Value = TypeVar("Value")

_SECONDS_FOR_A_WORKER_TO_END = 1


class MicroBatch(NamedTuple):
    start: int
    size: int
    """Zero for a stand-in, which a rank with no samples runs only to keep step with the others."""
    batch: Any
    splits_groups: bool = False
    """Whether the task needs its samples together with those of other passes."""
    dummy_size: int = 1
    """How many samples a stand-in has."""
    stream_digest: StreamDigest | None = None
    """On the first rank, what a stream has given up to the end of this step."""
    warning: str | None = None

    @property
    def positions(self) -> range:
        return range(self.start, self.start + (self.size or self.dummy_size))

    def pin_memory(self) -> "MicroBatch":
        """A `DataLoader` calls this from its pinning thread."""
        return self._replace(batch=pin_batch(self.batch))


@dataclass(frozen=True)
class BatchLoader:
    source: DataSource
    batch_split: BatchSplit
    rank: int
    workers: int = 0
    prefetch: int = 2
    pin_memory: bool = False

    def training_batches(
        self, position: int, steps: int
    ) -> Generator[list[MicroBatch], None, None]:
        """The batches of this many steps, from the run's sample `position` on."""
        size = self.batch_split.size
        return self._load([range(position, position + steps * size)], whole=True)

    def epoch_batches(self, most: int | None) -> Generator[list[MicroBatch], None, None]:
        """Each sample once, over all ranks. Every rank gets the same number of micro-batches."""
        spans = _spans(self.source.parts or [sys.maxsize], most or sys.maxsize)
        return self._load(spans, whole=False)

    def epoch_batches_from(
        self, start: int, most: int | None
    ) -> Generator[list[MicroBatch], None, None]:
        """The same, from the batch that has the position `start`, and with no regard to parts."""
        first = start // self.batch_split.size * self.batch_split.size
        return self._load([range(first, most or sys.maxsize)], whole=False)

    def _load(self, spans: list[range], whole: bool) -> Generator[list[MicroBatch], None, None]:
        batches = StepBatches(self, spans, whole)
        workers = min(self.workers, 1) if isinstance(self.source, StreamSource) else self.workers
        warnings: set[str | None] = {None}
        with contextlib.closing(self._read(batches, workers)) as items:
            for micro_batches in _raising(items):
                if (warning := micro_batches[0].warning) not in warnings:
                    warnings.add(warning)
                    log.warning("%s", warning)
                yield micro_batches

    def run_in_worker(self, read: Callable[[DataSource], Value]) -> Value:
        """In a worker, if there are any. They would all share a file that a read here opened."""
        if (
            not self.workers
            or not isinstance(self.source, IndexedSource)
            or sys.platform != "linux"
        ):
            return read(self.source)
        (value,) = _raising(self._read(_Once(lambda: read(self.source)), 1))
        return value

    def _read(self, items: IterableDataset[Any], workers: int) -> Generator[Any, None, None]:
        """Yields the items from workers, or from this process if they need its GPU."""
        has_host_default = torch.get_default_device().type == "cpu"
        if not workers or not has_host_default or self.source.fails_in_workers:
            yield from self._here(items)
            return
        from_workers = self._in_workers(_OnHost(items), workers)
        try:
            first = list(_raising(itertools.islice(from_workers, 1)))
        except Exception:
            if not torch.cuda.is_initialized():
                raise
        else:
            yield from itertools.chain(first, from_workers)
            return
        finally:
            from_workers.close()
        # A fork cannot use CUDA. If the cause was another, this process meets it as well.
        from_here = self._here(items)
        first = list(_raising(itertools.islice(from_here, 1)))
        self.source.fails_in_workers = True
        log.info("%s is loaded without workers, which cannot use a GPU.", self.source.key)
        yield from itertools.chain(first, from_here)

    def _here(self, items: IterableDataset[Any]) -> Iterator[Any]:
        for item in items:
            is_pinned = (
                self.pin_memory and isinstance(items, StepBatches) and isinstance(item, list)
            )
            yield [micro.pin_memory() for micro in item] if is_pinned else item

    def _in_workers(self, items: IterableDataset[Any], workers: int) -> Generator[Any, None, None]:
        # Linux would end them with the thread that made them, which may be brief.
        is_lasting = current_thread() is main_thread()
        loader = DataLoader(
            items,
            batch_size=None,
            collate_fn=_as_it_is,
            num_workers=workers,
            prefetch_factor=self.prefetch,
            pin_memory=self.pin_memory,
            worker_init_fn=_start_worker if is_lasting else None,
            generator=torch.Generator(),  # Or it would draw from the global one.
            multiprocessing_context="fork" if sys.platform == "linux" else None,
        )
        batches = iter(loader)
        try:
            yield from batches
        finally:
            compat.shutdown_dataloader_workers(batches, _SECONDS_FOR_A_WORKER_TO_END)


def _raising(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, InputError):
            raise item
        yield item


def _spans(sizes: Sequence[int], most: int) -> list[range]:
    """The start of each part. They share `most` evenly, as far as their sizes allow."""
    spans = []
    parts = sorted(zip(sizes, itertools.accumulate(sizes, initial=0), strict=False))
    for number, (size, start) in enumerate(parts):
        spans.append(range(start, start + min(size, most // (len(parts) - number))))
        most -= len(spans[-1])
    return sorted(spans, key=lambda span: span.start)


def _start_worker(_: int) -> None:
    exit_with_parent()
    ignore_stop_signals()


def _as_it_is(item: Any) -> Any:
    return item


class _OnHost(IterableDataset[Any]):
    """Refuses a device's tensor, which a worker would fail to send without anyone being told."""

    def __init__(self, items: IterableDataset[Any]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        for item in self._items:
            map_tensors(self._check, item)
            yield item

    @staticmethod
    def _check(tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:
            raise RuntimeError(f"A sample is on {tensor.device}. Set data.workers=0.")
        return tensor


class _Once(IterableDataset[Any]):
    def __init__(self, work: Callable[[], Any]) -> None:
        self._work = work

    def __iter__(self) -> Iterator[Any]:
        try:
            yield self._work()
        except InputError as error:
            yield error


class StepBatches(IterableDataset[Any]):
    """Workers take batches in turn, which is the order in which DataLoader collects them."""

    def __init__(self, loader: BatchLoader, spans: list[range], whole: bool) -> None:
        self._loader = loader
        self._spans = spans
        self._whole = whole

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        try:
            yield from self.every(self._loader.source.read, first, stride)
        except InputError as error:
            yield error  # Raised in a worker, it would arrive wrapped in a traceback.

    def every(
        self, read: Callable[[range], Any], first: int = 0, stride: int = 1
    ) -> Iterator[list[MicroBatch]]:
        source = self._loader.source
        shares = self._loader.batch_split
        size = shares.size
        batches = (span[n : n + size] for span in self._spans for n in range(0, len(span), size))
        for positions in itertools.islice(batches, first, None, stride):
            if not self._whole:
                positions = source.available(positions)
            if not positions:
                return
            needed = shares.for_size(len(positions))
            how = needed.splits_groups, needed.unit
            micro_batches = [
                MicroBatch(part.start, len(part), read(part or range(needed.unit)), *how)
                for part in needed.micro_batches(positions, self._loader.rank)
            ]
            if self._whole and isinstance(source, StreamSource):
                micro_batches[0] = micro_batches[0]._replace(
                    stream_digest=source.given(positions.stop)
                )
            if source.unsaid:
                micro_batches[0] = micro_batches[0]._replace(warning=source.unsaid)
            yield micro_batches


def _sent(micro: MicroBatch, positions_only: bool) -> MicroBatch:
    return micro._replace(batch=None if positions_only else to_host(micro.batch))


def broadcast_batches(
    batches: Iterator[list[MicroBatch]] | None,
    group: dist.ProcessGroup,
    positions_only: bool = False,
) -> Generator[list[MicroBatch], None, None]:
    """Ranks with no `batches` of their own get those of the group's first."""
    while True:
        mine = None if batches is None else next(batches, None)
        sent = mine and [_sent(micro, positions_only) for micro in mine]
        sent = objects.broadcast_object(sent, group, name="batch")
        micro_batches = sent if batches is None else mine
        if micro_batches is None:
            return
        yield micro_batches
