"""What a launcher does with the signals that it gets."""

import contextlib
import os
import signal
from collections.abc import Callable
from types import FrameType
from typing import Self

from oarlock.distributed import launchers


class LauncherSignals:
    """The first is noted, for the launcher to pass on. A second Ctrl-C is raised."""

    def __init__(self, saves: bool = True) -> None:
        self.first = 0
        self._saves = saves
        self.pause: Callable[[int], None] = lambda number: None
        """Gets SIGSTOP at a Ctrl-Z, and SIGCONT afterwards."""
        self._restore = contextlib.ExitStack()

    def __enter__(self) -> Self:
        handlers = dict.fromkeys(launchers.STOP_SIGNALS, self._note)
        handlers |= {signal.SIGTSTP: self._suspend}
        for number, handler in handlers.items():
            if signal.getsignal(number) != signal.SIG_IGN:
                self._restore.callback(signal.signal, number, signal.signal(number, handler))
        return self

    def __exit__(self, *_: object) -> None:
        self._restore.close()

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.first:
            raise KeyboardInterrupt
        if number == signal.SIGINT and self._saves:
            launchers.announce_stop()
        self.first = self.first or number

    def _suspend(self, number: int, frame: FrameType | None) -> None:
        self.pause(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        self.pause(signal.SIGCONT)
