"""Handles the signals that a launcher gets, so that it can pass them on to its ranks."""

import contextlib
import os
import signal
from collections.abc import Callable
from types import FrameType
from typing import Self

from oarlock.distributed import launchers


class LauncherSignals:
    """Catches the stop signals and Ctrl-Z during a `with` block. Ignored signals stay ignored.

    A stop signal is only recorded, so that the ranks can finish their step and save. A Ctrl-C after
    an earlier signal raises `KeyboardInterrupt`.

    Args:
        saves: Whether the ranks save a checkpoint when they stop. If so, the first Ctrl-C prints a
            message that tells the user so.

    Attributes:
        received: The number of the first stop signal, or 0 if there has been none.
        on_suspend: Is called with SIGSTOP at a Ctrl-Z, and with SIGCONT when the job continues.
    """

    def __init__(self, saves: bool = True) -> None:
        self.received = 0
        self.on_suspend: Callable[[int], None] = lambda number: None
        self._saves = saves
        self._restore = contextlib.ExitStack()

    def __enter__(self) -> Self:
        handlers = dict.fromkeys(launchers.STOP_SIGNALS, self._handle_stop)
        handlers |= {signal.SIGTSTP: self._handle_suspend}
        for number, handler in handlers.items():
            if signal.getsignal(number) != signal.SIG_IGN:
                previous = signal.signal(number, handler)
                self._restore.callback(signal.signal, number, previous)
        return self

    def __exit__(self, *_: object) -> None:
        self._restore.close()

    def _handle_stop(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.received:
            raise KeyboardInterrupt
        if number == signal.SIGINT and self._saves:
            launchers.announce_stop()
        if not self.received:
            self.received = number

    def _handle_suspend(self, number: int, frame: FrameType | None) -> None:
        self.on_suspend(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        self.on_suspend(signal.SIGCONT)
