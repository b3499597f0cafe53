"""Sends a run's messages, metrics and outputs to the terminal, the run folder and the trackers.

The training loop calls a `RunLogger` on every rank, and the subclass decides what happens.
`MainRankLogger`, on the first rank, writes everything. `RankLogger`, on the other ranks, handles
only its own rank's warnings, profiler traces and errors. The base class discards it all.
"""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from oarlock.errors import OarlockError, Stopped
from oarlock.secrets import redact
from oarlock.settings import Settings
from oarlock.tracking.error_logger import ErrorLogger
from oarlock.tracking.log_file import LogFileHandler, format_message
from oarlock.tracking.metrics_file import to_json, truncate_after
from oarlock.tracking.origin import OriginRecorder
from oarlock.tracking.outputs import OutputWriter
from oarlock.tracking.profiler import StepProfiler
from oarlock.tracking.run_folder import RunFolder
from oarlock.tracking.terminal import TerminalHandler, format_record
from oarlock.tracking.trackers.dispatch import TrackerDispatcher

log = logging.getLogger(__name__)

LogMessage = tuple[int, str]
"""A message's logging level and its text."""

# After a failure or a stop signal, the job should end soon, so these cap `log.wait_for_trackers`.
_SECONDS_AFTER_A_FAILURE = 3
_SECONDS_AFTER_A_SIGNAL = 10
_MAX_BUFFERED_MESSAGES = 100


class RunLogger:
    """The calls that the training loop makes to log a run. This base class ignores them all.

    Attributes:
        profiler: Traces the steps that the settings choose, or None if nothing is logged.
    """

    profiler: StepProfiler | None = None

    @contextlib.contextmanager
    def capture_logs(self) -> Iterator[None]:
        """Takes Oarlock's log messages and errors during the block, which spans the whole run."""
        with route_logs_to(logging.NullHandler()):
            yield

    def prepare(self) -> None:
        """Builds the trackers early, so that a mistake in their settings is reported at once."""

    def begin_run(self, done: int, steps: int) -> None:
        """Starts to write in the run folder, for a run that has finished `done` of its `steps`."""

    def begin_step(self) -> None:
        """Marks the start of a step. Nothing more will be logged for the earlier ones."""

    def end_step(self, step: int) -> None:
        """Marks that a step and the body of the user's loop have ended."""

    def rewind(self, step: int) -> None:
        """Forgets what was logged after `step`, because the run has gone back to that step."""

    def log_event(self, event: str, step: int, **details: object) -> None:
        """Adds an event, such as a rollback, to `events.jsonl`. Any thread may call this."""

    def log_metrics(self, record: Mapping[str, Any]) -> None:
        """Logs a record, which has `step`, `split`, and each metric under its name."""

    def log_output(self, name: str, step: int, value: Any) -> None:
        """Logs a text or an image."""

    def log_error_on_exit(self, kind: object, error: BaseException | None, frames: object) -> None:
        """Logs the error that is ending the run, if there is one. Give this to `ExitStack.push`.

        It should run before any slow cleanup, during which another rank might end the job.
        """

    def take_messages(self) -> list[LogMessage]:
        """Returns, and forgets, the messages of this rank that the first rank should log for it."""
        return []

    def relay_messages(self, messages: Sequence[list[LogMessage]]) -> None:
        """Logs what `take_messages` has returned on each rank, given in the order of the ranks."""


class RankLogger(RunLogger):
    """Logs what only this rank knows: its warnings, its traces and the error that ends it."""

    def __init__(self, folder: RunFolder, settings: Settings, rank: int, ranks: int) -> None:
        self._errors = ErrorLogger(folder, rank, ranks, self.take_messages, self._flush_log)
        self._warnings = _WarningBuffer()
        self.profiler = StepProfiler(settings.profile, folder, rank)

    def _flush_log(self) -> None:
        """Writes the messages that are buffered for `train.log`. Only the first rank has any."""

    @contextlib.contextmanager
    def capture_logs(self) -> Iterator[None]:
        """Buffers this rank's warnings for the first rank, and logs the error that ends it."""
        with route_logs_to(self._warnings), self._errors.capture_errors():
            yield

    def begin_run(self, done: int, steps: int) -> None:
        self._errors.begin_run()

    def begin_step(self) -> None:
        self._errors.is_mid_step = True

    def end_step(self, step: int) -> None:
        self._errors.is_mid_step = False

    def log_error_on_exit(self, kind: object, error: BaseException | None, frames: object) -> None:
        if error is not None:
            self._errors.log_error(error)

    def take_messages(self) -> list[LogMessage]:
        taken = self._warnings.messages
        self._warnings.messages = {}
        return list(taken)


class MainRankLogger(RankLogger):
    """The first rank's logger, which writes to the terminal, the run folder and the trackers."""

    def __init__(self, folder: RunFolder, settings: Settings, ranks: int) -> None:
        super().__init__(folder, settings, 0, ranks)
        self._folder = folder
        self._settings = settings
        self._ranks = ranks
        self._terminal = TerminalHandler(has_bar=settings.log.progress_bar)
        self._log_file = LogFileHandler(folder.log, 0)
        self._trackers = TrackerDispatcher(settings, folder)
        self._origin: OriginRecorder | None = None
        self._open_files = contextlib.ExitStack()
        self._total_steps = 0

    def _flush_log(self) -> None:
        self._log_file.open()

    @contextlib.contextmanager
    def capture_logs(self) -> Iterator[None]:
        """Shows and writes Oarlock's messages, and at the end lets background threads finish."""
        with self._open_files, route_logs_to(self._terminal, self._log_file, self._warnings):
            failed = False
            timeout = self._settings.log.wait_for_trackers
            try:
                with self._errors.capture_errors():
                    yield
            except Stopped:
                timeout = min(timeout, _SECONDS_AFTER_A_SIGNAL)
                raise
            except BaseException as error:
                failed = not isinstance(error, GeneratorExit) or self._errors.is_mid_step
                if failed:
                    timeout = min(timeout, _SECONDS_AFTER_A_FAILURE)
                raise
            finally:
                deadline = time.monotonic() + timeout
                self._trackers.close(failed, deadline)
                if self._origin:
                    self._origin.finish(deadline)

    def prepare(self) -> None:
        self._trackers.build()

    def begin_run(self, done: int, steps: int) -> None:
        super().begin_run(done, steps)
        with self._folder.explain_write_errors():
            self._log_file.open()
            metrics_file = self._folder.metrics.open("ab", buffering=0)
            self._metrics_file = self._open_files.enter_context(metrics_file)
        self._total_steps = steps
        self._outputs = OutputWriter(self._folder, done)
        if self._settings.log.origin:
            try:
                self._origin = OriginRecorder(self._folder, self._settings, done, self._ranks)
            except (OSError, ValueError) as error:
                log.warning("The run's origin is not recorded: %s", error)
        with self._folder.explain_write_errors():
            self._trackers.start(done)
        self._terminal.start(done, steps)

    def begin_step(self) -> None:
        super().begin_step()
        self._trackers.flush()

    def end_step(self, step: int) -> None:
        super().end_step(step)
        self._terminal.advance(step)

    def rewind(self, step: int) -> None:
        truncate_after(self._folder.metrics, step)
        self._outputs.rewind(step)
        self._trackers.rewind(step)

    def log_event(self, event: str, step: int, **details: object) -> None:
        with self._folder.explain_write_errors(OarlockError):
            self._folder.append_event(event, step, **details)

    def log_metrics(self, record: Mapping[str, Any]) -> None:
        unwritten = f"{to_json(record)}\n".encode()
        try:
            while unwritten:  # An unbuffered write may take only a part.
                count = self._metrics_file.write(unwritten)
                unwritten = unwritten[count:]
        except OSError as error:
            raise OarlockError(f"Cannot write {self._folder.metrics}: {error.strerror}.") from None
        self._trackers.add_record(record)
        step = record["step"]
        position = f"step {step}/{self._total_steps}"
        is_progress = record["split"] == "train"
        if is_progress:
            self._terminal.show_metrics(record)
            parts = [position, format_record(record), self._terminal.time_left(step)]
        else:
            parts = [position, record["split"], format_record(record)]
        log.info("%s", "  ".join(filter(None, parts)), extra={"is_progress": is_progress})

    def log_output(self, name: str, step: int, value: Any) -> None:
        is_text = isinstance(value, str)
        if is_text:
            value = redact(value)
        with self._folder.explain_write_errors(OarlockError):
            label, path = self._outputs.write(name, step, value)
        shown = value if is_text else path
        self._trackers.add_values(step, {label: shown})
        log.info("%s at step %d:\n%s", name, step, shown)

    def take_messages(self) -> list[LogMessage]:
        """Returns nothing, because this rank logs its own messages."""
        return []

    def relay_messages(self, messages: Sequence[list[LogMessage]]) -> None:
        """Logs the other ranks' messages. One that several ranks have sent is logged only once."""
        # The first rank never empties its `_warnings`, so they hold the latest messages that it has
        # logged or relayed. A message that is among them is skipped.
        for rank, rank_messages in enumerate(messages):
            for level, text in rank_messages:
                if (level, text) not in self._warnings.messages:
                    log.log(level, "%s", text, extra={"rank": rank, "is_rank_specific": True})


def create_run_logger(folder: RunFolder, settings: Settings, rank: int, ranks: int) -> RunLogger:
    """Returns the logger for this rank of a job that has `ranks` in all."""
    if rank == 0:
        return MainRankLogger(folder, settings, ranks)
    return RankLogger(folder, settings, rank, ranks)


@contextlib.contextmanager
def route_logs_to(*handlers: logging.Handler) -> Iterator[None]:
    """Sends Oarlock's log messages to these handlers alone during the block, then closes them."""
    logger = logging.getLogger("oarlock")
    with contextlib.ExitStack() as restore:
        restore.callback(logger.setLevel, logger.level)
        restore.callback(setattr, logger, "propagate", logger.propagate)
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False
        for handler in handlers:
            restore.callback(handler.close)
            restore.callback(logger.removeHandler, handler)
            logger.addHandler(handler)
        yield


class _WarningBuffer(logging.Handler):
    """Keeps the latest distinct warnings, and the messages that are marked `is_rank_specific`."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: dict[LogMessage, None] = {}  # An ordered set.

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING or hasattr(record, "is_rank_specific"):
            self.messages[record.levelno, format_message(record)] = None
            if len(self.messages) > _MAX_BUFFERED_MESSAGES:
                oldest = next(iter(self.messages))
                del self.messages[oldest]
