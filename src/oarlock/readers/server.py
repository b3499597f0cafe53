"""A reader's Flight server, which verifies each request and passes it to a worker process.

Importing this module imports PyArrow. `protocol` describes the calls that the server offers.
"""

import threading
from collections.abc import Iterator
from typing import Any

from oarlock.errors import InputError
from oarlock.extras import import_extra
from oarlock.readers.endpoint import Endpoint
from oarlock.readers.protocol import (
    GREET_ACTION,
    INSTANCE_ACTION,
    Outcome,
    ReaderInfo,
    ReaderRequest,
    ReaderRestarted,
    Verifier,
    import_flight,
)
from oarlock.readers.workers import ReaderWorkers, encode_failure

flight = import_flight()
pa = import_extra("pyarrow", "readers", "A reader")

# An answer is sent as record batches of at most this size.
_CHUNK_BYTES = 1 << 22


class ReaderServer(flight.FlightServerBase):  # type: ignore[misc, name-defined]
    """The server, which starts to serve in gRPC's threads as soon as it is constructed.

    Attributes:
        is_stopping: Set this before ending the workers, so that trainers turn to other readers and
            do not take the workers' end for a crash.
    """

    def __init__(self, endpoint: Endpoint, info: ReaderInfo, workers: ReaderWorkers) -> None:
        self.is_stopping = False
        self._info = info
        self._workers = workers
        self._free_workers = threading.Semaphore(workers.count)
        self._last_request_failed = False
        self._verifier = Verifier(info.instance)
        try:
            super().__init__(endpoint.location, tls_certificates=endpoint.tls)
        except (pa.ArrowException, flight.FlightError, OSError) as error:
            raise InputError(f"Cannot listen at {endpoint.location}: {error}") from None

    def do_action(self, context: object, action: Any) -> Iterator[bytes]:
        """Answers the two actions of a trainer's handshake."""
        if action.type not in (INSTANCE_ACTION, GREET_ACTION) or self.is_stopping:
            raise flight.FlightUnavailableError("It does not take that action now.")
        if action.type == INSTANCE_ACTION:
            return iter([self._info.instance.encode()])
        self._verify(action.body.to_pybytes())
        return iter([self._info.model_dump_json().encode()])

    def do_get(self, context: object, ticket: Any) -> object:
        """Answers a `ReaderRequest` with a table that has one column of bytes."""
        try:
            request = ReaderRequest.model_validate_json(self._verify(ticket.ticket))
        except ValueError:
            raise flight.FlightServerError("That is not a request for a reader.") from None
        content = pa.py_buffer(self._answer(request))
        column = pa.Array.from_buffers(pa.uint8(), content.size, [None, content])
        batches = [
            pa.RecordBatch.from_arrays([column.slice(start, _CHUNK_BYTES)], ["bytes"])
            for start in range(0, len(column), _CHUNK_BYTES)
        ]
        return flight.RecordBatchStream(pa.Table.from_batches(batches))

    def _verify(self, message: bytes) -> bytes:
        """Returns a signed message's content, or raises the Flight error that the trainer gets."""
        try:
            content = self._verifier.verify(message)
        except ReaderRestarted:
            raise flight.FlightUnavailableError("it was restarted") from None
        if content is None:
            raise flight.FlightUnauthenticatedError("The token is wrong or missing.")
        return content

    def _answer(self, request: ReaderRequest) -> bytes | memoryview:
        """Returns a worker's encoded answer, or the reason why there is none."""
        if request.instance != self._info.instance:
            return _failure("lost", "it was restarted")
        # The wait is limited. Otherwise, on an overloaded reader, every request would spend its
        # whole timeout in the queue, and none would be answered in time.
        if not self._free_workers.acquire(timeout=request.seconds / 4):
            if self._last_request_failed:
                return _failure("lost", "its workers hang")
            return _failure("busy")
        try:
            answer = self._workers.request(request)
            self._last_request_failed = False
            return answer
        except OSError:
            self._last_request_failed = True
            return _failure("lost", "it is stopping") if self.is_stopping else _failure("died")
        finally:
            self._free_workers.release()


def _failure(outcome: Outcome, text: str = "") -> bytes:
    return b"".join(encode_failure(outcome, text))
