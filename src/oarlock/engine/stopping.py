"""Turns signals and the time budget into a request to stop after the current step.

A request is an integer: the number of a signal, `OUT_OF_TIME`, or `NO_STOP`, which is false.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

from oarlock.distributed import launchers
from oarlock.errors import Stopped

NO_STOP = 0
OUT_OF_TIME = -1


class StopListener:
    """Remembers the first stop signal that arrives, and watches the clock for `timeout.run`."""

    def __init__(self, time_budget_seconds: float | None) -> None:
        self._deadline = None
        if time_budget_seconds is not None:
            self._deadline = launchers.start_time() + time_budget_seconds
        self._signal = NO_STOP
        self._pid = os.getpid()

    @contextlib.contextmanager
    def handle_signals(self) -> Iterator[None]:
        """Handles the stop signals, except those that the program handles or ignores itself."""
        with contextlib.ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for number in launchers.STOP_SIGNALS:
                    if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                        previous_handler = signal.signal(number, self._on_signal)
                        restore.callback(signal.signal, number, previous_handler)
            yield

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        # The first Ctrl-C prints a notice, and a second one interrupts at once. Neither applies
        # under Oarlock's launcher, which counts Ctrl-Cs itself, or in a forked data worker, which
        # has only inherited this handler.
        if number == signal.SIGINT and not launchers.folder() and os.getpid() == self._pid:
            if self._signal:
                raise KeyboardInterrupt
            if os.environ.get("RANK", "0") == "0":
                launchers.announce_stop()
        self._signal = self._signal or number

    def stop_requested(self) -> int:
        """Returns this rank's request to stop, or `NO_STOP`."""
        if self._signal:
            return self._signal
        if self._deadline is not None and time.time() >= self._deadline:
            return OUT_OF_TIME
        return NO_STOP


def describe_request(request: int) -> str:
    """Returns the cause of a request to stop, such as `SIGTERM` or `timeout.run`."""
    return "timeout.run" if request == OUT_OF_TIME else signal.Signals(request).name


def raise_if_signal(request: int) -> None:
    """Raises `Stopped` if the request came from a signal, and returns for `timeout.run`.

    After a signal, the user's code behind the loop must not run as if training had finished.
    """
    if request != OUT_OF_TIME:
        raise Stopped(request)
