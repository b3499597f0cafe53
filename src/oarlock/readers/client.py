"""A trainer's connection to one reader.

Threads that wait on the network, and that a stuck call cannot keep from ending the process.
"""

import atexit
import os
import queue
import re
import ssl
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

from oarlock.errors import InputError, OarlockError
from oarlock.readers.protocol import (
    GREET,
    INSTANCE,
    ReaderInfo,
    ReaderRequest,
    Signer,
    flight_library,
    pem_content,
    token,
)
from oarlock.settings.schema.readers import TOKEN_VARIABLE

_users_of_grpc: set[int] = set()


class Unanswered(Exception):
    """The reader is down, or cannot be reached."""


class Refused(Unanswered):
    """It is up, but not for this job."""


def read_certificates(path: str | None) -> bytes | None:
    if path is None:
        return None
    try:
        content = pem_content(Path(path))
        ssl.create_default_context(cafile=path)
    except InputError as error:
        raise InputError(f"data.readers.certificate: {error}") from None
    except ssl.SSLError:
        raise InputError(f"data.readers.certificate: {path} is not a PEM certificate.") from None
    return content


def refuse_if_forked() -> None:
    """There gRPC would hang."""
    if _users_of_grpc - {os.getpid()}:
        raise OarlockError(
            "This process was forked from one that had used data.readers, and gRPC does not "
            "survive that. Start it with multiprocessing's 'spawn' or 'forkserver'."
        )


class Link:
    """Not for the main thread, where PyArrow would replace the signal handlers during a call."""

    def __init__(self, address: str, certificates: bytes | None) -> None:
        _users_of_grpc.add(os.getpid())
        self._flight = flight_library()
        self._is_encrypted = certificates is not None
        self._client = self._flight.connect(
            f"grpc+{'tls' if certificates else 'tcp'}://{address}",
            tls_root_certs=certificates,
            # A proxy for the internet is no way to the next rack.
            generic_options=[("grpc.enable_http_proxy", 0)],
        )

    def _options(self, seconds: float) -> Any:
        return self._flight.FlightCallOptions(timeout=seconds)

    def greet(self, seconds: float) -> ReaderInfo:
        try:
            (result,) = self._client.do_action(INSTANCE, self._options(seconds))
            self._signer = Signer(result.body.to_pybytes().decode())
            action = GREET, self._signer.signed(b"")
            (result,) = self._client.do_action(action, self._options(seconds))
            return ReaderInfo.model_validate_json(result.body.to_pybytes())
        except Exception as error:  # PyArrow's have no base in common.
            problem = self._problem(error, seconds)
            if isinstance(error, ValueError | LookupError | NotImplementedError):
                problem = Refused("it is not a reader of this version of Oarlock")
            raise problem from None

    def get(self, request: ReaderRequest) -> list[memoryview]:
        ticket = self._flight.Ticket(self._signer.signed(request.model_dump_json().encode()))
        try:
            table = self._client.do_get(ticket, self._options(request.seconds)).read_all()
            return [memoryview(part.buffers()[1])[: len(part)] for part in table.column(0).chunks]
        except Exception as error:
            raise self._problem(error, request.seconds) from None

    def _problem(self, error: Exception, seconds: float) -> Unanswered:
        if isinstance(error, self._flight.FlightUnauthenticatedError):
            return Refused(f"its {TOKEN_VARIABLE} is not " + ("ours" if token() else "set here"))
        if isinstance(error, self._flight.FlightTimedOutError):
            return Unanswered(f"it did not answer within {seconds:g} s")
        text = re.sub(r"(?s)^.*(with message|last error): |\.? (gRPC|Detail:).*", "", str(error))
        if "Connection refused" in text:
            return Unanswered("nothing listens there")
        if not self._is_encrypted and "failed to connect" in str(error) and "closed" in text:
            text += " (if it uses TLS, set data.readers.certificate)"
        return Unanswered(text)


_SECONDS_TO_END = 1
_fetchers: "weakref.WeakSet[Fetchers]" = weakref.WeakSet()
_started: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()


def in_background(function: Callable[..., None], *arguments: Any) -> None:
    thread = threading.Thread(target=function, args=arguments, name="oarlock-readers", daemon=True)
    thread.start()
    _started.add(thread)


class Fetchers:
    """Runs calls in the order given. After `close`, those that have not begun never do."""

    def __init__(self, count: int) -> None:
        self.closed = threading.Event()
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        _fetchers.add(self)
        for _ in range(count):
            in_background(self._run)

    def submit(self, call: Callable[[], Any]) -> Future[Any]:
        self._calls.put((future := Future[Any](), call))
        return future

    def _run(self) -> None:
        while (entry := self._calls.get()) and not self.closed.is_set():
            future, call = entry
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
            del entry, future  # Or a batch would stay until the next one is asked for.
        self._calls.put(None)

    def close(self) -> None:
        self.closed.set()
        self._calls.put(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@atexit.register
def _let_calls_end() -> None:
    """One that returned from gRPC while Python shuts down would abort the process."""
    for fetchers in list(_fetchers):
        fetchers.close()
    deadline = time.monotonic() + _SECONDS_TO_END
    for thread in list(_started):
        thread.join(max(0, deadline - time.monotonic()))
