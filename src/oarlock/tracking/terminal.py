"""Shows a run's messages and progress: with a bar on a terminal, and as plain lines elsewhere.

The command line imports this module before it has parsed its arguments, so it has no slow imports.
"""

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

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECONDS_BETWEEN_DRAWS = 0.2
# With one of these variables set, rich may treat a pipe as a terminal.
_FORCE_TERMINAL_VARIABLES = ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE")
# `format_record` leaves these keys out, or formats them specially.
_SPECIAL_KEYS = ("step", "flops", "flops_per_second", "peak_flops_share", "peak_memory")
_DETAIL_PREFIXES = ("seconds/", "weights/", "gradients/")


def replace_control_characters(text: str) -> str:
    """Replaces the control characters that a terminal would obey. Generated text may hold some."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text)


def print_to_stderr(message: str) -> None:
    """Prints a message from code that has no log to write to, such as a launcher."""
    print(replace_control_characters(message), file=sys.stderr, flush=True)


@contextlib.contextmanager
def reserve_stdout() -> Iterator[Callable[..., None]]:
    """Keeps standard output for a command's results, and yields the function that prints them.

    During the block, all other output goes to standard error, even that of native libraries.
    """
    sys.stdout.flush()
    with open(os.dup(1), "w", encoding="utf-8") as results, contextlib.redirect_stdout(sys.stderr):
        os.dup2(2, 1)
        try:
            yield lambda text, end="\n": print(text, end=end, file=results, flush=True)
        finally:
            os.dup2(results.fileno(), 1)


def format_record(record: Mapping[str, Any]) -> str:
    """Returns a record's main numbers as one line, such as "loss 2.31  samples/s 1,200"."""
    parts = []
    for name, value in record.items():
        label = _label(name)
        if label and isinstance(value, int | float):
            parts.append(f"{label} {_format_number(value)}")
    if "peak_flops_share" in record:
        parts.append(f"{record['peak_flops_share']:.1%} of peak FLOP/s")
    if record.get("peak_memory"):
        parts.append(f"{record['peak_memory'] / 2**30:.3g} GiB")
    if "weights" in record:
        parts.append(f"({record['weights']} weights)")
    return "  ".join(parts)


@functools.lru_cache(maxsize=4096)
def _label(name: str) -> str | None:
    """Returns the label of a record's key, or None if the key is not shown as "label value"."""
    if name in _SPECIAL_KEYS or name.startswith(_DETAIL_PREFIXES):
        return None
    return name.replace("_per_second", "/s")


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


class TerminalHandler(logging.Handler):
    """Prints log messages, and keeps a progress bar below them if the stream is a terminal.

    While the bar is shown, it takes the place of the messages that are marked `is_progress`.
    """

    def __init__(self, stderr: bool = False, has_bar: bool = True) -> None:
        super().__init__()
        self._is_stderr = stderr
        self._has_bar = has_bar
        self._bar: Progress | None = None
        self._total_steps = 0
        self._step = 0
        # The time left is estimated from the pace since the end of this step.
        self._first_step = 0
        self._first_step_time = 0.0
        self._last_draw_time = 0.0
        self._last_record_time = 0.0
        self._record: Mapping[str, Any] = {}

    @property
    def _stream(self) -> TextIO | None:
        return sys.stderr if self._is_stderr else sys.stdout

    @functools.cached_property
    def _console(self) -> "Console | None":
        """A rich console, or None for a file or a pipe: rich is slow to import and to print."""
        is_terminal = getattr(self._stream, "isatty", lambda: False)()
        if not is_terminal and not any(map(os.environ.get, _FORCE_TERMINAL_VARIABLES)):
            return None
        from rich.console import Console

        return Console(stderr=self._is_stderr, markup=False, emoji=False, highlight=False)

    def emit(self, record: logging.LogRecord) -> None:
        """Prints a message, without secrets, control characters or what the stream can't encode."""
        if self._bar is not None and getattr(record, "is_progress", False):
            return
        is_warning = record.levelno >= logging.WARNING
        stream = self._stream
        level = "Warning: " if is_warning else ""
        rank = f"rank {record.rank}: " if hasattr(record, "rank") else ""
        text = replace_control_characters(level + rank + redact(record.getMessage()))
        encoding = getattr(stream, "encoding", None) or "utf-8"
        text = text.encode(encoding, "replace").decode(encoding)
        try:
            if self._console:
                self._console.print(text, style="yellow" if is_warning else None, soft_wrap=True)
            elif stream:
                stream.write(text + "\n")
                stream.flush()
        except OSError:
            # If the output is piped to `tee`, Ctrl-C ends `tee` at once and breaks the pipe. A disk
            # may also be full. The run still has to save, so further output is discarded.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), (stream or nowhere).fileno())

    def start(self, done: int, steps: int) -> None:
        """Starts to show the progress of a run that has finished `done` of its `steps`."""
        self._total_steps = steps
        if self._has_bar and self._console and self._console.is_interactive:
            from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

            # The training loop redraws the bar. Rich's own refresh thread might hold a lock at the
            # moment when a data worker is forked, and the worker could then deadlock.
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
        """Moves the bar to a finished step, and redraws it unless it was drawn a moment ago."""
        now = time.monotonic()
        # The pace leaves out the first step, which compiles and warms up. A rollback restarts it.
        if not self._first_step or step < self._step:
            self._first_step = step
            self._first_step_time = now
        self._step = step
        is_stale = now - self._last_draw_time > _SECONDS_BETWEEN_DRAWS
        if self._bar and (is_stale or step == self._total_steps):
            self._draw(self._bar)

    def show_metrics(self, record: Mapping[str, Any]) -> None:
        """Puts a record's loss and speed on the bar.

        If records arrive in quick succession, the redraw is left to the next `advance`.
        """
        if not self._bar:
            return
        now = time.monotonic()
        is_infrequent = now - self._last_record_time > _SECONDS_BETWEEN_DRAWS
        self._last_record_time = now
        self._record = record
        if is_infrequent or self._step == self._total_steps:
            self._draw(self._bar)

    def _draw(self, bar: "Progress") -> None:
        record = self._record
        speeds = [name for name in record if name.endswith("_per_second")]
        metrics = format_record({name: record.get(name) for name in ("loss", *speeds[:1])})
        text = f"{metrics}  {self.time_left(self._step)}"
        bar.update(self._task, completed=self._step, description=text, refresh=True)
        self._last_draw_time = time.monotonic()

    def time_left(self, step: int) -> str:
        """Returns an estimate such as "0:12:30 left", or "" at the first step and at the last."""
        if step <= self._first_step or step == self._total_steps:
            return ""
        pace = (time.monotonic() - self._first_step_time) / (step - self._first_step)
        return f"{timedelta(seconds=round(pace * (self._total_steps - step)))} left"

    def close(self) -> None:
        """Draws the bar a last time, and gives the cursor back."""
        if self._bar:
            if self._step:
                self._draw(self._bar)
            self._bar.stop()
            self._bar = None
        super().close()
