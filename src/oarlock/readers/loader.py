"""The `DataSource` and the `BatchLoader` with which a trainer gets its batches from readers."""

import collections
import functools
import math
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch

from oarlock.data.batch_split import BatchSplit
from oarlock.data.cutting import BatchCutter, Cut, Parts
from oarlock.data.facts import unpack_facts
from oarlock.data.loader import BatchLoader, MicroBatch, StepBatches, StepIterator
from oarlock.data.sources import DataSource
from oarlock.data.traits import Traits
from oarlock.readers.client import DaemonExecutor
from oarlock.readers.pool import ReaderPool
from oarlock.readers.protocol import ReaderRequest

_MAX_WORKERS_PER_RANK = 16


def fetch_facts(pool: ReaderPool, wanted: Iterable[str]) -> dict[str, Any]:
    """Fetches the training dataset's facts, with None for each fact that is not `wanted`."""
    return unpack_facts(_request_and_wait(pool, ReaderRequest(want="facts", facts=sorted(wanted))))


def workers_per_rank(pool: ReaderPool, ranks: int) -> int:
    """Returns how many of the readers' workers each data-parallel rank may keep busy."""
    assert pool.reference is not None
    total = pool.reference.info.workers * len(pool)
    return min(math.ceil(total / ranks), _MAX_WORKERS_PER_RANK)


def _request_and_wait(pool: ReaderPool, request: ReaderRequest) -> Any:
    """Sends a request from a temporary thread, waits, and returns the answer's content.

    The main thread must not call a reader, because PyArrow would replace its signal handlers.
    """
    with DaemonExecutor(1) as executor:
        _, content = executor.submit(lambda: pool.request(request, executor.closed)).result()
        return content


class RemoteSource(DataSource):
    """A dataset that is loaded by readers. Its `observe` hook gets each sample's hash."""

    size: int

    def __init__(self, pool: ReaderPool, key: str) -> None:
        assert pool.reference is not None
        dataset = pool.reference.info.datasets[key]
        super().__init__(None, key, 0, None)
        self.size = dataset.size
        self.parts = dataset.parts
        self.known_fingerprint = dataset.fingerprint
        self.pool = pool

    def available(self, positions: range) -> range:
        """Returns those of the positions that lie within the first epoch."""
        return range(positions.start, min(positions.stop, self.size))

    def read(self, positions: Sequence[int]) -> Any:
        """Requests the batch at those positions from a reader, and waits until it arrives."""
        request = ReaderRequest(want="batch", key=self.key, parts=[list(positions)])
        return _request_and_wait(self.pool, request)[0]

    def traits(self, split: BatchSplit) -> Traits:
        """Has a reader try the dataset and the collate function, and returns what it found."""
        request = ReaderRequest(want="traits", key=self.key, split=split)
        return Traits(**_request_and_wait(self.pool, request))


class RemoteCutter(BatchCutter):
    """Has the readers cut the batches, so that only this rank's rows travel."""

    source: RemoteSource

    def read(self, positions: range, parts: Parts, split: BatchSplit | None = None) -> list[Any]:
        """Requests a batch for each part of a global batch, and waits until they arrive."""
        return _request_and_wait(self.source.pool, self.request(positions, parts, split))

    def request(self, positions: range, parts: Parts, split: BatchSplit | None) -> ReaderRequest:
        """Returns the request for parts of a global batch."""
        return ReaderRequest(
            want="batch",
            key=self.source.key,
            start=positions.start,
            size=len(positions),
            parts=[] if list(parts) == [positions] else [list(part) for part in parts],
            cut=self.cut,
            split=split,
            with_digests=self.source.is_observed,
        )

    def fetch(
        self, request: ReaderRequest, cancelled: threading.Event, device: int | None
    ) -> list[Any]:
        """Returns the batches that a request asks for. Call this from a background thread.

        Args:
            request: The request.
            cancelled: Once this event is set, the call stops retrying and raises `CancelledError`.
            device: The index of a GPU for which to page-lock the batches, or None.
        """
        if device is not None:
            torch.accelerator.set_device_index(device)  # A new thread would use the first GPU.
        digests, batches = self.source.pool.request(request, cancelled, pinned=device is not None)
        if digests:
            self.source.observe(list(digests), list(digests.values()))
        return batches


@dataclass(frozen=True)
class RemoteLoader(BatchLoader):
    """Requests micro-batches from readers in threads, up to `workers * prefetch` steps ahead."""

    cutter: RemoteCutter

    def _load_steps(self, steps: StepBatches, has_workers: bool) -> StepIterator:
        cutter = self.cutter
        device = torch.accelerator.current_device_index() if self.pin_memory else None
        # The steps that have been requested. The `batch` of each micro-batch is the future of a
        # request, and the number of the micro-batch in its answer.
        pending: collections.deque[list[MicroBatch]] = collections.deque()
        # With two threads for each of the readers' workers, a worker can start on its next request
        # while its last answer is still on the network.
        with DaemonExecutor(max(1, 2 * self.workers)) as executor:

            def submit(positions: range, parts: Parts, split: BatchSplit) -> list[Any]:
                # One request serves all the parts if a reader has to load the whole batch for any.
                groups = [parts] if cutter.cut > Cut.POSITIONS else [[part] for part in parts]
                answers: list[tuple[Future[Any], int]] = []
                for group in groups:
                    request = cutter.request(positions, group, split)
                    call = functools.partial(cutter.fetch, request, executor.closed, device)
                    future = executor.submit(call)
                    answers += [(future, number) for number in range(len(group))]
                return answers

            for micro_batches in steps.read_steps(submit):
                pending.append(micro_batches)
                if len(pending) > self.workers * self.prefetch:
                    yield _wait_for_batches(pending.popleft())
            while pending:
                yield _wait_for_batches(pending.popleft())


def _wait_for_batches(micro_batches: list[MicroBatch]) -> list[MicroBatch]:
    return [each._replace(batch=each.batch[0].result()[each.batch[1]]) for each in micro_batches]
