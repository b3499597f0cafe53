"""Shows the progress of a long read: a bar on a terminal, or else an occasional log line."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

log = logging.getLogger(__name__)

ProgressCallback = Callable[[int], None]

_SECONDS_BETWEEN_LINES = 15


@contextlib.contextmanager
def byte_progress(title: str, total: int | None) -> Iterator[ProgressCallback]:
    """Shows progress during the block, and yields a function that adds a number of bytes to it.

    Any thread may call that function. `total` is None if the size is not known.
    """
    from rich.console import Console
    from rich.progress import (
        BarColumn,
        DownloadColumn,
        Progress,
        TextColumn,
        TimeRemainingColumn,
        TransferSpeedColumn,
    )

    console = Console(stderr=True)
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        DownloadColumn(),
        TransferSpeedColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
    )
    task = bar.add_task(title, total=total)
    lock = threading.Lock()
    last_logged = time.monotonic()

    def advance(size: int) -> None:
        nonlocal last_logged
        bar.advance(task, size)
        with lock:
            if console.is_interactive or time.monotonic() <= last_logged + _SECONDS_BETWEEN_LINES:
                return
            last_logged = time.monotonic()
            out_of = f" of {total / 1e6:,.0f}" if total else ""
            log.info("%s: %s%s MB", title, f"{bar.tasks[0].completed / 1e6:,.0f}", out_of)

    with bar if console.is_interactive else contextlib.nullcontext():
        yield advance
