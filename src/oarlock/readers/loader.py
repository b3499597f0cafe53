"""A rank's batches, from readers."""

import collections
import functools
import threading
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from oarlock.data import facts
from oarlock.data.loader import BatchLoader, MicroBatch, StepBatches
from oarlock.data.sources import DataSource
from oarlock.readers.client import Fetchers
from oarlock.readers.pool import ReaderPool
from oarlock.readers.protocol import ReaderRequest

_MOST_WORKERS = 16


def _asked(pool: ReaderPool, request: ReaderRequest) -> Any:
    with Fetchers(1) as fetchers:
        return fetchers.submit(lambda: pool.ask(request, fetchers.closed)).result()[1]


def fetch_facts(pool: ReaderPool, wanted: Iterable[str]) -> dict[str, Any]:
    return facts.unpack_facts(_asked(pool, ReaderRequest(want="facts", facts=sorted(wanted))))


def workers_per_rank(pool: ReaderPool, ranks: int) -> int:
    """How many of the readers' workers each rank may keep busy."""
    assert pool.reference is not None
    return min(-(-pool.reference.greeting.workers * len(pool) // ranks), _MOST_WORKERS)


class RemoteSource(DataSource):
    """An observer sees a digest in place of each sample."""

    size: int

    def __init__(self, pool: ReaderPool, key: str) -> None:
        assert pool.reference is not None
        outline = pool.reference.greeting.datasets[key]
        super().__init__(None, key, 0, None)
        self.size = outline.size
        self.parts = outline.parts
        self.given_fingerprint = outline.fingerprint
        self.pool = pool

    def available(self, positions: range) -> range:
        return range(positions.start, min(positions.stop, self.size))

    def _request(self, positions: range) -> ReaderRequest:
        start = positions.start
        size = len(positions)
        is_observed = self.is_observed
        return ReaderRequest(
            want="batch", key=self.key, start=start, size=size, with_digests=is_observed
        )

    def read(self, positions: range) -> Any:
        return _asked(self.pool, self._request(positions))

    def fetch(self, positions: range, closed: threading.Event, device: int | None) -> Any:
        """Into page-locked memory, if there is a device."""
        if device is not None:
            torch.accelerator.set_device_index(device)  # A new thread would take the first.
        digests, batch = self.pool.ask(self._request(positions), closed, device is not None)
        self.observe(positions, digests)
        return batch


@dataclass(frozen=True)
class RemoteLoader(BatchLoader):
    """Threads ask for each micro-batch, as many steps ahead as local workers would load."""

    source: RemoteSource

    def _load(self, spans: list[range], whole: bool) -> Generator[list[MicroBatch], None, None]:
        device = torch.accelerator.current_device_index() if self.pin_memory else None
        ahead = collections.deque[list[MicroBatch]]()
        # Two for each worker, so that it has the next request while an answer travels.
        with Fetchers(max(1, 2 * self.workers)) as fetchers:

            def ask(positions: range) -> Any:
                call = functools.partial(self.source.fetch, positions, fetchers.closed, device)
                return fetchers.submit(call)

            for micro_batches in StepBatches(self, spans, whole).every(ask):
                ahead.append(micro_batches)
                if len(ahead) > self.workers * self.prefetch:
                    yield _arrived(ahead.popleft())
            while ahead:
                yield _arrived(ahead.popleft())


def _arrived(asked: list[MicroBatch]) -> list[MicroBatch]:
    return [micro._replace(batch=micro.batch.result()) for micro in asked]
