"""A progress bar on a terminal, and plain lines anywhere else."""

import contextlib
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from oarlock.tracking.secrets import redacted

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECONDS_BETWEEN_DRAWS = 0.1
_APART = ("step", "flops", "flops_per_second", "peak_flops_share", "peak_memory")
_DETAILS = ("seconds/", "weights/", "gradients/")


def printable(text: str) -> str:
    """Generated text may hold control characters, which a terminal would obey."""
    return _CONTROL.sub("\ufffd", text)


@contextlib.contextmanager
def results_only() -> Iterator[Callable[..., None]]:
    """Gives the one way to print to standard output. All else goes to standard error."""
    sys.stdout.flush()
    with open(os.dup(1), "w", encoding="utf-8") as results, contextlib.redirect_stdout(sys.stderr):
        os.dup2(2, 1)
        try:
            yield lambda text, end="\n": print(text, end=end, file=results, flush=True)
        finally:
            os.dup2(results.fileno(), 1)


def summary(record: Mapping[str, Any]) -> str:
    shown = {
        name.replace("_per_second", "/s"): value
        for name, value in record.items()
        if isinstance(value, int | float) and name not in _APART and not name.startswith(_DETAILS)
    }
    parts = [f"{name} {_number(value)}" for name, value in shown.items()]
    if "peak_flops_share" in record:
        parts.append(f"{record['peak_flops_share']:.1%} of peak FLOP/s")
    if record.get("peak_memory"):
        parts.append(f"{record['peak_memory'] / 2**30:.3g} GiB")
    return "  ".join([*parts, *([f"({record['weights']} weights)"] if "weights" in record else [])])


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 and abs(value) < 1e12 else f"{value:.4g}"


class Terminal(logging.Handler):
    def __init__(self, stderr: bool = False, has_bar: bool = True) -> None:
        super().__init__()
        self._has_bar = has_bar
        self._console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
        self._bar: Progress | None = None
        self._steps = self._step = self._first_step = 0
        self._first_time = self._drawn = 0.0
        self._figures = ""

    def emit(self, record: logging.LogRecord) -> None:
        if self._bar is not None and getattr(record, "is_progress", False):
            return
        is_warning = record.levelno >= logging.WARNING
        rank = f"rank {record.rank}: " if hasattr(record, "rank") else ""
        text = printable(("Warning: " if is_warning else "") + rank + redacted(record.getMessage()))
        encoding = self._console.encoding
        text = text.encode(encoding, "replace").decode(encoding)
        self._console.print(text, style="yellow" if is_warning else None, soft_wrap=True)

    def start(self, done: int, steps: int) -> None:
        self._steps = steps
        if self._has_bar and self._console.is_interactive:
            # Drawn from the loop: a thread might hold a lock when a data worker is forked.
            self._bar = Progress(
                MofNCompleteColumn(),
                BarColumn(bar_width=20),
                TextColumn("{task.description}", markup=False),
                console=self._console,
                auto_refresh=False,
            )
            self._task = self._bar.add_task("", total=steps, completed=done)
            self._bar.start()

    def advance(self, step: int) -> None:
        now = time.monotonic()
        # The first step also compiles and warms up. An earlier one follows a rollback.
        if not self._first_step or step < self._step:
            self._first_step, self._first_time = step, now
        self._step = step
        if self._bar and (now - self._drawn > _SECONDS_BETWEEN_DRAWS or step == self._steps):
            text = f"{self._figures}  {self.time_left(step)}"
            self._bar.update(self._task, completed=step, description=text, refresh=True)
            self._drawn = now

    def show_figures(self, record: Mapping[str, Any]) -> None:
        speeds = [name for name in record if name.endswith("_per_second")]
        self._figures = summary({name: record[name] for name in ("loss", *speeds[:1])})
        self._drawn = 0.0
        self.advance(record["step"])

    def time_left(self, step: int) -> str:
        if step <= self._first_step or step == self._steps:
            return ""
        pace = (time.monotonic() - self._first_time) / (step - self._first_step)
        return f"{timedelta(seconds=round(pace * (self._steps - step)))} left"

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None
        super().close()
