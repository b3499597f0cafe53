"""Ends a child process when its parent ends, however that happens, and no sooner."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading

_SECONDS_OF_GRACE = 60


def exit_with_process(parent: int) -> bool:
    """Whether the system will see to it, which Linux does for a direct child."""
    if sys.platform != "linux" or parent != os.getppid():
        return False
    set_parent_death_signal = 1  # From prctl.h.
    ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
    if parent != os.getppid():
        os._exit(1)
    return True


def exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None and parent.pid is not None
    if exit_with_process(parent.pid):
        return

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def ignore_stop_signals() -> None:
    """A scheduler signals every process, but a rank needs its workers until it has saved."""
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, lambda number, frame: None)

    def end_later(number: int, frame: object) -> None:
        # Not never, because that is also how a parent ends a worker that it has lost track of.
        timer = threading.Timer(_SECONDS_OF_GRACE, os._exit, [0])
        timer.daemon = True
        timer.start()

    signal.signal(signal.SIGTERM, end_later)
