"""Ties the life of a child process, such as a rank or a data worker, to that of its parent.

The child calls these functions itself. It then exits when its parent does, even if the parent is
killed, and does not exit early on a signal that asks the parent to save and stop.
"""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading

_SIGTERM_GRACE_SECONDS = 60
_PR_SET_PDEATHSIG = 1  # From prctl.h.


def exit_with_process(parent: int) -> bool:
    """Asks the kernel to kill this process when the process with the id `parent` ends.

    Returns whether the kernel will do so. Only Linux does, and only for a direct child.
    """
    if sys.platform != "linux" or parent != os.getppid():
        return False
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if parent != os.getppid():  # The parent ended just before the request.
        os._exit(1)
    return True


def exit_with_parent() -> None:
    """Makes a `multiprocessing` child exit when its parent ends, on any operating system."""
    parent = multiprocessing.parent_process()
    assert parent is not None and parent.pid is not None
    if exit_with_process(parent.pid):
        return

    def wait_for_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()


def ignore_stop_signals() -> None:
    """Keeps a data worker alive through the signals that ask its rank to stop.

    A scheduler signals every process of a job, but a rank needs its workers until it has saved.
    So SIGINT, SIGUSR1 and SIGHUP are ignored. After SIGTERM the worker exits a minute later,
    because a parent also sends SIGTERM to end a worker that it has lost track of.
    """
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, lambda number, frame: None)

    def exit_later(number: int, frame: object) -> None:
        timer = threading.Timer(_SIGTERM_GRACE_SECONDS, os._exit, [0])
        timer.daemon = True
        timer.start()

    signal.signal(signal.SIGTERM, exit_later)
