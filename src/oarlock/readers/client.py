"""A trainer's connection to one reader, and the background threads that use such connections.

The threads are daemons, unlike those of `ThreadPoolExecutor`, so a call that is stuck on the
network cannot keep the process from exiting.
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
from typing import Any, Self, TypeVar

from oarlock.errors import InputError, OarlockError
from oarlock.readers.protocol import (
    GREET_ACTION,
    INSTANCE_ACTION,
    ReaderInfo,
    ReaderRequest,
    Signer,
    import_flight,
    read_pem,
    shared_token,
)
from oarlock.settings.schema.readers import TOKEN_VARIABLE

Result = TypeVar("Result")

_EXIT_WAIT_SECONDS = 1

# The ids of the processes that have used gRPC: this one, or one from which it was forked.
_grpc_process_ids: set[int] = set()
_executors: "weakref.WeakSet[DaemonExecutor]" = weakref.WeakSet()
_threads: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()


class ReaderUnavailable(Exception):
    """The reader is down, or cannot be reached."""


class ReaderMismatch(ReaderUnavailable):
    """The reader is up, but has another token, version, code or data than this job."""


def read_certificates(path: str | None) -> bytes | None:
    """Returns the validated content of `data.readers.certificate`, or None if it is not set."""
    if path is None:
        return None
    try:
        content = read_pem(Path(path))
        ssl.create_default_context(cafile=path)
    except InputError as error:
        raise InputError(f"data.readers.certificate: {error}") from None
    except ssl.SSLError:
        raise InputError(f"data.readers.certificate: {path} is not a PEM certificate.") from None
    return content


def check_not_forked() -> None:
    """Raises an error if this process was forked from a process that had used gRPC.

    gRPC does not survive a fork, so a call to a reader would hang.
    """
    if _grpc_process_ids - {os.getpid()}:
        raise OarlockError(
            "This process was forked from one that had used data.readers, and gRPC does not "
            "survive that. Start it with multiprocessing's 'spawn' or 'forkserver'."
        )


class ReaderClient:
    """A connection to one reader. Its calls raise `ReaderUnavailable` when they fail.

    Do not use it in the main thread, where PyArrow replaces the signal handlers during a call.
    """

    def __init__(self, address: str, certificates: bytes | None) -> None:
        _grpc_process_ids.add(os.getpid())
        self._flight = import_flight()
        self._is_encrypted = certificates is not None
        self._client = self._flight.connect(
            f"grpc+{'tls' if certificates else 'tcp'}://{address}",
            tls_root_certs=certificates,
            # Ignore any HTTP proxy: one that is meant for the internet cannot reach the readers.
            generic_options=[("grpc.enable_http_proxy", 0)],
        )

    def handshake(self, timeout: float) -> ReaderInfo:
        """Starts a signed session, and returns the reader's description. Call this first."""
        try:
            options = self._flight.FlightCallOptions(timeout=timeout)
            (result,) = self._client.do_action(INSTANCE_ACTION, options)
            self._signer = Signer(result.body.to_pybytes().decode())
            (result,) = self._client.do_action((GREET_ACTION, self._signer.sign(b"")), options)
            return ReaderInfo.model_validate_json(result.body.to_pybytes())
        except (ValueError, LookupError, NotImplementedError):
            raise ReaderMismatch("it is not a reader of this version of Oarlock") from None
        except Exception as error:  # PyArrow's errors have no common base class.
            raise self._translate_error(error, timeout) from None

    def get(self, request: ReaderRequest) -> list[memoryview]:
        """Sends a request, and returns the pieces of the encoded answer."""
        ticket = self._flight.Ticket(self._signer.sign(request.model_dump_json().encode()))
        try:
            options = self._flight.FlightCallOptions(timeout=request.seconds)
            chunks = self._client.do_get(ticket, options).read_all().column(0).chunks
            return [memoryview(chunk.buffers()[1])[: len(chunk)] for chunk in chunks]
        except Exception as error:
            raise self._translate_error(error, request.seconds) from None

    def _translate_error(self, error: Exception, timeout: float) -> ReaderUnavailable:
        if isinstance(error, self._flight.FlightUnauthenticatedError):
            problem = "is not ours" if shared_token() else "is not set here"
            return ReaderMismatch(f"its {TOKEN_VARIABLE} {problem}")
        if isinstance(error, self._flight.FlightTimedOutError):
            return ReaderUnavailable(f"it did not answer within {timeout:g} s")
        return ReaderUnavailable(_summarize_grpc_message(str(error), self._is_encrypted))


def _summarize_grpc_message(message: str, is_encrypted: bool) -> str:
    """Returns the cause of a failed call, which gRPC gives only inside a long message."""
    cause = re.sub(r"(?s)^.*(with message|last error): |\.? (gRPC|Detail:).*", "", message)
    if "Connection refused" in cause:
        return "nothing listens there"
    if not is_encrypted and "failed to connect" in message and "closed" in cause:
        return f"{cause} (if it uses TLS, set data.readers.certificate)"
    return cause


def start_daemon_thread(function: Callable[..., None], *arguments: object) -> None:
    """Calls a function in a daemon thread, for which the process waits briefly when it exits."""
    thread = threading.Thread(target=function, args=arguments, name="oarlock-readers", daemon=True)
    thread.start()
    _threads.add(thread)


class DaemonExecutor:
    """A pool of daemon threads, which start the submitted calls in order.

    Attributes:
        closed: An event that `close` sets. A call that has not started by then never runs. A
            running call can watch this event to give up early.
    """

    def __init__(self, threads: int) -> None:
        self.closed = threading.Event()
        # A None tells the threads to end.
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], object]] | None] = (
            queue.SimpleQueue()
        )
        _executors.add(self)
        for _ in range(threads):
            start_daemon_thread(self._run_calls)

    def submit(self, call: Callable[[], Result]) -> Future[Result]:
        """Queues a call, and returns the future of its result."""
        future: Future[Result] = Future()
        self._calls.put((future, call))
        return future

    def close(self) -> None:
        """Tells the threads to end, and does not wait for them."""
        self.closed.set()
        self._calls.put(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run_calls(self) -> None:
        while True:
            entry = self._calls.get()
            if entry is None or self.closed.is_set():
                break
            future, call = entry
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
            del entry, future  # Otherwise the batch stays in memory until the next call arrives.
        self._calls.put(None)  # This ends the next thread.


@atexit.register
def _wait_for_threads() -> None:
    """Closes the executors when Python exits, and waits briefly for their threads to end.

    If a daemon thread returned from a gRPC call while the interpreter was shutting down, the whole
    process would abort.
    """
    for executor in list(_executors):
        executor.close()
    deadline = time.monotonic() + _EXIT_WAIT_SECONDS
    for thread in list(_threads):
        thread.join(max(0, deadline - time.monotonic()))
