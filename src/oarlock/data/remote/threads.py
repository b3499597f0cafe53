"""Threads that wait on the network, and that a stuck call cannot keep from ending the process."""

import atexit
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self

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
