"""Turns signals and the time budget into a wish to stop after this step."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

from oarlock.distributed import launchers
from oarlock.errors import Stopped

_OUT_OF_TIME = -1


class StopListener:
    def __init__(self, seconds: float | None) -> None:
        self._end = None if seconds is None else launchers.start_time() + seconds
        self._signal = 0
        self._process = os.getpid()

    @contextlib.contextmanager
    def handle_signals(self) -> Iterator[None]:
        """A signal that the program handles or ignores is left to it."""
        with contextlib.ExitStack() as restore:
            is_main = threading.current_thread() is threading.main_thread()
            for number in launchers.STOP_SIGNALS if is_main else ():
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    restore.callback(signal.signal, number, signal.signal(number, self._note))
            yield

    def _note(self, number: int, frame: FrameType | None) -> None:
        # Oarlock's launcher counts the Ctrl-Cs itself, and a forked worker is not asked.
        if number == signal.SIGINT and not launchers.folder() and os.getpid() == self._process:
            if self._signal:
                raise KeyboardInterrupt
            if os.environ.get("RANK", "0") == "0":
                launchers.announce_stop()
        self._signal = self._signal or number

    def stop_requested(self) -> int:
        """Nothing, a signal's number, or below that if time is up."""
        is_late = self._end is not None and time.time() >= self._end
        return self._signal or (_OUT_OF_TIME if is_late else 0)


def reason_for(wish: int) -> str:
    return "timeout.run" if wish == _OUT_OF_TIME else signal.Signals(wish).name


def exit_for(wish: int) -> None:
    """After a signal, what follows the loop must not take the run for finished."""
    if wish != _OUT_OF_TIME:
        raise Stopped(wish)
