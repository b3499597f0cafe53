"""Shows how far a long read has come: a bar on a terminal, and a line now and then elsewhere."""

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
    """Gives a function that any thread can call with a number of bytes."""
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
    columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn()
    bar = Progress(
        *columns, TransferSpeedColumn(), TimeRemainingColumn(), console=console, transient=True
    )
    task = bar.add_task(title, total=total)
    lock = threading.Lock()
    shown = time.monotonic()

    def advance(size: int) -> None:
        nonlocal shown
        bar.advance(task, size)
        with lock:
            if not console.is_interactive and time.monotonic() > shown + _SECONDS_BETWEEN_LINES:
                shown = time.monotonic()
                whole = f" of {total / 1e6:,.0f}" if total else ""
                log.info("%s: %s%s MB", title, f"{bar.tasks[0].completed / 1e6:,.0f}", whole)

    with bar if console.is_interactive else contextlib.nullcontext():
        yield advance
