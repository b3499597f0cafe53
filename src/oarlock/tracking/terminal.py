"""A progress bar on a terminal, and plain lines anywhere else."""

import contextlib
import functools
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TextIO

from oarlock.secrets import redact

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECONDS_BETWEEN_DRAWS = 0.2
_AS_IF_A_TERMINAL = ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE")
_APART = ("step", "flops", "flops_per_second", "peak_flops_share", "peak_memory")
_DETAILS = ("seconds/", "weights/", "gradients/")


def replace_control_characters(text: str) -> str:
    """Generated text may hold control characters, which a terminal would obey."""
    return _CONTROL.sub("\ufffd", text)


def print_to_stderr(message: str) -> None:
    """For what has no log, such as a launcher."""
    print(replace_control_characters(message), file=sys.stderr, flush=True)


@contextlib.contextmanager
def reserve_stdout() -> Iterator[Callable[..., None]]:
    """Gives the one way to print to standard output. All else goes to standard error."""
    sys.stdout.flush()
    with open(os.dup(1), "w", encoding="utf-8") as results, contextlib.redirect_stdout(sys.stderr):
        os.dup2(2, 1)
        try:
            yield lambda text, end="\n": print(text, end=end, file=results, flush=True)
        finally:
            os.dup2(results.fileno(), 1)


@functools.lru_cache(maxsize=4096)
def _label(name: str) -> str | None:
    is_shown = name not in _APART and not name.startswith(_DETAILS)
    return name.replace("_per_second", "/s") if is_shown else None


def format_record(record: Mapping[str, Any]) -> str:
    parts = [
        f"{label} {_number(value)}"
        for name, value in record.items()
        if (label := _label(name)) and isinstance(value, int | float)
    ]
    if "peak_flops_share" in record:
        parts.append(f"{record['peak_flops_share']:.1%} of peak FLOP/s")
    if record.get("peak_memory"):
        parts.append(f"{record['peak_memory'] / 2**30:.3g} GiB")
    return "  ".join([*parts, *([f"({record['weights']} weights)"] if "weights" in record else [])])


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


class TerminalHandler(logging.Handler):
    def __init__(self, stderr: bool = False, has_bar: bool = True) -> None:
        super().__init__()
        self._is_stderr = stderr
        self._has_bar = has_bar
        self._bar: Progress | None = None
        self._steps = self._step = self._first_step = 0
        self._first_time = self._drawn = self._recorded = 0.0
        self._record: Mapping[str, Any] = {}

    @property
    def _stream(self) -> TextIO | None:
        return sys.stderr if self._is_stderr else sys.stdout

    @functools.cached_property
    def _console(self) -> "Console | None":
        """None for a file or a pipe: rich is slow to import, and slow for each line."""
        is_terminal = getattr(self._stream, "isatty", bool)()
        if not is_terminal and not any(map(os.environ.get, _AS_IF_A_TERMINAL)):
            return None
        from rich.console import Console

        return Console(stderr=self._is_stderr, markup=False, emoji=False, highlight=False)

    def emit(self, record: logging.LogRecord) -> None:
        if self._bar is not None and getattr(record, "is_progress", False):
            return
        is_warning = record.levelno >= logging.WARNING
        stream = self._stream
        rank = f"rank {record.rank}: " if hasattr(record, "rank") else ""
        text = replace_control_characters(
            ("Warning: " if is_warning else "") + rank + redact(record.getMessage())
        )
        encoding = getattr(stream, "encoding", None) or "utf-8"
        text = text.encode(encoding, "replace").decode(encoding)
        try:
            if self._console:
                self._console.print(text, style="yellow" if is_warning else None, soft_wrap=True)
            elif stream:
                stream.write(text + "\n")
                stream.flush()
        except OSError:  # Ctrl-C ends `tee` at once, or its disk fills. The run has yet to save.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), (stream or nowhere).fileno())

    def start(self, done: int, steps: int) -> None:
        self._steps = steps
        if self._has_bar and self._console and self._console.is_interactive:
            from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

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
            self._first_step = step
            self._first_time = now
        self._step = step
        if self._bar and (now - self._drawn > _SECONDS_BETWEEN_DRAWS or step == self._steps):
            self._draw(self._bar)

    def show_metrics(self, record: Mapping[str, Any]) -> None:
        """Where records come fast, the next step that draws will show them."""
        if self._bar:
            before = self._recorded
            self._recorded = time.monotonic()
            self._record = record
            if self._recorded - before > _SECONDS_BETWEEN_DRAWS or self._step == self._steps:
                self._draw(self._bar)

    def _draw(self, bar: "Progress") -> None:
        record = self._record
        speeds = [name for name in record if name.endswith("_per_second")]
        figures = format_record({name: record.get(name) for name in ("loss", *speeds[:1])})
        text = f"{figures}  {self.time_left(self._step)}"
        bar.update(self._task, completed=self._step, description=text, refresh=True)
        self._drawn = time.monotonic()

    def time_left(self, step: int) -> str:
        if step <= self._first_step or step == self._steps:
            return ""
        pace = (time.monotonic() - self._first_time) / (step - self._first_step)
        return f"{timedelta(seconds=round(pace * (self._steps - step)))} left"

    def close(self) -> None:
        if self._bar:
            if self._step:
                self._draw(self._bar)
            self._bar.stop()
            self._bar = None
        super().close()
