"""A reader's Flight server, which passes each request to a worker."""

import threading
from collections.abc import Iterator
from typing import Any

from oarlock.errors import InputError
from oarlock.extras import import_extra
from oarlock.readers.endpoint import Endpoint
from oarlock.readers.protocol import (
    GREET,
    INSTANCE,
    ReaderInfo,
    ReaderRequest,
    Restarted,
    Verifier,
    flight_library,
)
from oarlock.readers.workers import ReaderWorkers, reply

flight = flight_library()
pa = import_extra("pyarrow", "readers", "A reader")

_MESSAGE_BYTES = 1 << 22


class ReaderServer(flight.FlightServerBase):  # type: ignore[misc, name-defined]
    """It serves from the moment that it is made."""

    def __init__(self, listening: Endpoint, greeting: ReaderInfo, workers: ReaderWorkers) -> None:
        self._greeting = greeting
        self._workers = workers
        self._free = threading.Semaphore(workers.count)
        self._is_stuck = self.is_stopping = False
        self._verifier = Verifier(greeting.instance)
        try:
            super().__init__(listening.location, tls_certificates=listening.tls)
        except (pa.ArrowException, flight.FlightError, OSError) as error:
            raise InputError(f"Cannot listen at {listening.location}: {error}") from None

    def do_action(self, context: Any, action: Any) -> Iterator[bytes]:
        if action.type not in (INSTANCE, GREET) or self.is_stopping:
            raise flight.FlightUnavailableError("It does not take that action now.")
        if action.type == INSTANCE:
            return iter([self._greeting.instance.encode()])
        self._verified(action.body.to_pybytes())
        return iter([self._greeting.model_dump_json().encode()])

    def _verified(self, message: bytes) -> bytes:
        try:
            content = self._verifier.content_of(message)
        except Restarted:
            raise flight.FlightUnavailableError("it was restarted") from None
        if content is None:
            raise flight.FlightUnauthenticatedError("The token is wrong or missing.")
        return content

    def do_get(self, context: Any, ticket: Any) -> Any:
        try:
            request = ReaderRequest.model_validate_json(self._verified(ticket.ticket))
        except ValueError:
            raise flight.FlightServerError("That is not a request for a reader.") from None
        content = pa.py_buffer(self._answer(request))
        column = pa.Array.from_buffers(pa.uint8(), content.size, [None, content])
        parts = [column.slice(n, _MESSAGE_BYTES) for n in range(0, len(column), _MESSAGE_BYTES)]
        batches = [pa.RecordBatch.from_arrays([part], ["bytes"]) for part in parts]
        return flight.RecordBatchStream(pa.Table.from_batches(batches))

    def _answer(self, request: ReaderRequest) -> bytes | memoryview:
        if request.instance != self._greeting.instance:
            return b"".join(reply("lost", "it was restarted"))
        # Were requests to wait here until they time out, a busy reader would finish none of them.
        if not self._free.acquire(timeout=request.seconds / 4):
            return b"".join(reply("lost", "its workers hang") if self._is_stuck else reply("busy"))
        try:
            answer = self._workers.request(request)
            self._is_stuck = False
            return answer
        except OSError:
            self._is_stuck = True
            return b"".join(reply("lost", "it is stopping") if self.is_stopping else reply("died"))
        finally:
            self._free.release()
