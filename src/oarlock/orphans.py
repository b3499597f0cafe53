"""Ends a child process when its parent ends, however that happens."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading


def end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    if sys.platform == "linux" and parent.pid == os.getppid():
        set_parent_death_signal = 1  # From prctl.h.
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
        if parent.pid != os.getppid():
            os._exit(1)
        return

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
