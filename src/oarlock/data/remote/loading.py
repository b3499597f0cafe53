"""A rank's batches, from readers."""

import collections
import functools
import threading
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from oarlock.data.loader import Batches, Loader, MicroBatch
from oarlock.data.remote import facts
from oarlock.data.remote.pool import Pool
from oarlock.data.remote.protocol import Request
from oarlock.data.remote.threads import Fetchers
from oarlock.data.sources import Source

_MOST_WORKERS = 16


def _asked(pool: Pool, request: Request) -> Any:
    with Fetchers(1) as fetchers:
        return fetchers.submit(lambda: pool.ask(request, fetchers.closed)).result()[1]


def facts_from(pool: Pool, wanted: Iterable[str]) -> dict[str, Any]:
    return facts.unpacked(_asked(pool, Request(want="facts", facts=sorted(wanted))))


def share_of_workers(pool: Pool, ranks: int) -> int:
    """How many of the readers' workers each rank may keep busy."""
    assert pool.standard is not None
    return min(-(-pool.standard.greeting.workers * len(pool) // ranks), _MOST_WORKERS)


class Remote(Source):
    """An observer sees a digest in place of each sample."""

    size: int

    def __init__(self, pool: Pool, key: str) -> None:
        assert pool.standard is not None
        outline = pool.standard.greeting.datasets[key]
        super().__init__(None, key, 0, None)
        self.size, self.parts = outline.size, outline.parts
        self.given_fingerprint, self.pool = outline.fingerprint, pool

    def available(self, positions: range) -> range:
        return range(positions.start, min(positions.stop, self.size))

    def _request(self, positions: range) -> Request:
        start, size, is_observed = positions.start, len(positions), self.is_observed
        return Request(want="batch", key=self.key, start=start, size=size, with_digests=is_observed)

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
class RemoteLoader(Loader):
    """Threads ask for each micro-batch, as many steps ahead as local workers would load."""

    source: Remote

    def _load(self, spans: list[range], whole: bool) -> Generator[list[MicroBatch], None, None]:
        device = torch.accelerator.current_device_index() if self.pin_memory else None
        ahead = collections.deque[list[MicroBatch]]()
        # Two for each worker, so that it has the next request while an answer travels.
        with Fetchers(max(1, 2 * self.workers)) as fetchers:

            def ask(positions: range) -> Any:
                call = functools.partial(self.source.fetch, positions, fetchers.closed, device)
                return fetchers.submit(call)

            for micro_batches in Batches(self, spans, whole).every(ask):
                ahead.append(micro_batches)
                if len(ahead) > self.workers * self.prefetch:
                    yield _arrived(ahead.popleft())
            while ahead:
                yield _arrived(ahead.popleft())


def _arrived(asked: list[MicroBatch]) -> list[MicroBatch]:
    return [micro._replace(batch=micro.batch.result()) for micro in asked]
