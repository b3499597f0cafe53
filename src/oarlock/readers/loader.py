"""The `DataSource` and the `BatchLoader` with which a trainer gets its batches from readers."""

import collections
import functools
import math
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch

from oarlock.data.facts import unpack_facts
from oarlock.data.loader import BatchLoader, MicroBatch, StepBatches, StepIterator
from oarlock.data.sources import DataSource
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

    def read(self, positions: range) -> Any:
        """Requests the batch at those positions from a reader, and waits until it arrives."""
        return _request_and_wait(self.pool, self._batch_request(positions))

    def fetch(self, positions: range, cancelled: threading.Event, device: int | None) -> Any:
        """Returns the batch at those positions. Call this from a background thread.

        Args:
            positions: The positions.
            cancelled: Once this event is set, the call stops retrying and raises `CancelledError`.
            device: The index of a GPU for which to page-lock the batch, or None.
        """
        if device is not None:
            torch.accelerator.set_device_index(device)  # A new thread would use the first GPU.
        request = self._batch_request(positions)
        digests, batch = self.pool.request(request, cancelled, pinned=device is not None)
        self.observe(positions, digests)
        return batch

    def _batch_request(self, positions: range) -> ReaderRequest:
        return ReaderRequest(
            want="batch",
            key=self.key,
            start=positions.start,
            size=len(positions),
            with_digests=self.is_observed,
        )


@dataclass(frozen=True)
class RemoteLoader(BatchLoader):
    """Requests micro-batches from readers in threads, up to `workers * prefetch` steps ahead."""

    source: RemoteSource

    def _load(self, spans: list[range], is_training: bool) -> StepIterator:
        device = torch.accelerator.current_device_index() if self.pin_memory else None
        # The steps that have been requested. Each micro-batch holds a future as its `batch`.
        pending: collections.deque[list[MicroBatch]] = collections.deque()
        # With two threads for each of the readers' workers, a worker can start on its next request
        # while its last answer is still on the network.
        with DaemonExecutor(max(1, 2 * self.workers)) as executor:

            def submit(positions: range) -> Future[Any]:
                call = functools.partial(self.source.fetch, positions, executor.closed, device)
                return executor.submit(call)

            for micro_batches in StepBatches(self, spans, is_training).read_steps(submit):
                pending.append(micro_batches)
                if len(pending) > self.workers * self.prefetch:
                    yield _wait_for_batches(pending.popleft())
            while pending:
                yield _wait_for_batches(pending.popleft())


def _wait_for_batches(micro_batches: list[MicroBatch]) -> list[MicroBatch]:
    return [each._replace(batch=each.batch.result()) for each in micro_batches]
