"""Sends a run's messages, records and outputs to the terminal and the run folder."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from oarlock.errors import OarlockError, Stopped
from oarlock.secrets import redact
from oarlock.settings import Settings
from oarlock.tracking.error_logger import ErrorLogger
from oarlock.tracking.log_file import LogFileHandler, text_of
from oarlock.tracking.metrics_file import to_json, truncate_after
from oarlock.tracking.origin import OriginRecorder
from oarlock.tracking.outputs import OutputWriter
from oarlock.tracking.profiler import StepProfiler
from oarlock.tracking.run_folder import RunFolder
from oarlock.tracking.terminal import TerminalHandler, format_record
from oarlock.tracking.trackers.dispatch import TrackerDispatcher

log = logging.getLogger(__name__)

# A level and a text.
LogMessage = tuple[int, str]

# Someone waits for a job that has failed or been told to stop.
_SECONDS_AFTER_A_FAILURE = 3
_SECONDS_AFTER_A_SIGNAL = 10
_MOST_MESSAGES = 100


@contextlib.contextmanager
def route_logs_to(*handlers: logging.Handler) -> Iterator[None]:
    """Oarlock's messages go to these handlers, and not to the root logger's as well."""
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


class _Said(logging.Handler):
    """A rank's warnings, and what else only it can say."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: dict[LogMessage, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING or hasattr(record, "is_own"):
            self.messages[record.levelno, text_of(record)] = None
            if len(self.messages) > _MOST_MESSAGES:
                del self.messages[next(iter(self.messages))]


class RunLogger:
    """Keeps nothing."""

    profiler: StepProfiler | None = None

    @contextlib.contextmanager
    def capture_logs(self) -> Iterator[None]:
        with route_logs_to(logging.NullHandler()):
            yield

    def prepare(self) -> None:
        """Once the settings are checked, and before anything slow is built."""

    def begin_run(self, done: int, steps: int) -> None:
        """From here on the folder is the run's to write in."""

    def begin_step(self) -> None:
        """The steps before it have recorded all that they will."""

    def end_step(self, step: int) -> None:
        pass

    def rewind(self, step: int) -> None:
        """The run has gone back to this step, and will record the later ones again."""

    def log_event(self, event: str, step: int, **details: Any) -> None:
        """Any thread may call it."""

    def log_metrics(self, record: Mapping[str, Any]) -> None:
        pass

    def log_output(self, name: str, step: int, value: Any) -> None:
        pass

    def log_error_on_exit(self, kind: object, error: BaseException | None, frames: object) -> None:
        """For `ExitStack.push`: it logs an error at once, before another rank can end the job."""

    def take_messages(self) -> list[LogMessage]:
        """Those for the first rank to `relay`."""
        return []

    def relay_messages(self, messages: Sequence[list[LogMessage]]) -> None:
        """Those of each rank."""


class RankLogger(RunLogger):
    """What every rank records: its warnings, its traces and the error that ends it."""

    def __init__(self, folder: RunFolder, settings: Settings, rank: int, ranks: int) -> None:
        self._failures = ErrorLogger(folder, rank, ranks)
        self._said = _Said()
        self._failures.unsaid = self.take_messages
        self.profiler = StepProfiler(settings.profile, folder, rank)

    @contextlib.contextmanager
    def capture_logs(self) -> Iterator[None]:
        with route_logs_to(self._said), self._failures.watching():
            yield

    def begin_run(self, done: int, steps: int) -> None:
        self._failures.begin()

    def begin_step(self) -> None:
        self._failures.is_mid_step = True

    def end_step(self, step: int) -> None:
        self._failures.is_mid_step = False

    def log_error_on_exit(self, kind: object, error: BaseException | None, frames: object) -> None:
        if error is not None:
            self._failures.tell(error)

    def take_messages(self) -> list[LogMessage]:
        taken = self._said.messages
        self._said.messages = {}
        return list(taken)


class MainRankLogger(RankLogger):
    """The first rank's."""

    def __init__(self, folder: RunFolder, settings: Settings, ranks: int) -> None:
        super().__init__(folder, settings, 0, ranks)
        self._folder = folder
        self._settings = settings
        self._ranks = ranks
        self._terminal = TerminalHandler(has_bar=settings.log.progress_bar)
        self._log = LogFileHandler(folder.log, 0)
        self._trackers = TrackerDispatcher(settings, folder)
        self._failures.before_writing = self._log.open
        self._origin: OriginRecorder | None = None
        self._files = contextlib.ExitStack()
        self._steps = 0

    @contextlib.contextmanager
    def capture_logs(self) -> Iterator[None]:
        with self._files, route_logs_to(self._terminal, self._log, self._said):
            failed = False
            patience = self._settings.log.wait_for_trackers
            try:
                with self._failures.watching():
                    yield
            except Stopped:
                patience = min(patience, _SECONDS_AFTER_A_SIGNAL)
                raise
            except BaseException as error:
                failed = not isinstance(error, GeneratorExit) or self._failures.is_mid_step
                raise
            finally:
                patience = min(patience, _SECONDS_AFTER_A_FAILURE) if failed else patience
                deadline = time.monotonic() + patience
                self._trackers.close(failed, deadline)
                if self._origin:
                    self._origin.wait(deadline)

    def prepare(self) -> None:
        self._trackers.prepare()

    def begin_run(self, done: int, steps: int) -> None:
        super().begin_run(done, steps)
        with self._folder.explain_write_errors():
            self._log.open()
            self._metrics = self._files.enter_context(self._folder.metrics.open("ab", buffering=0))
        self._steps = steps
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
        self._trackers.hand_over()

    def end_step(self, step: int) -> None:
        super().end_step(step)
        self._terminal.advance(step)

    def rewind(self, step: int) -> None:
        truncate_after(self._folder.metrics, step)
        self._outputs.rewind(step)
        self._trackers.rewind(step)

    def log_event(self, event: str, step: int, **details: Any) -> None:
        with self._folder.explain_write_errors(OarlockError):
            self._folder.append_event(event, step, **details)

    def log_metrics(self, record: Mapping[str, Any]) -> None:
        line = f"{to_json(record)}\n".encode()
        try:
            while line:
                line = line[self._metrics.write(line) :]
        except OSError as error:
            raise OarlockError(f"Cannot write {self._folder.metrics}: {error.strerror}.") from None
        self._trackers.record(record)
        step = record["step"]
        is_progress = record["split"] == "train"
        parts = [f"step {step}/{self._steps}", record["split"], format_record(record)]
        if is_progress:
            self._terminal.show_metrics(record)
            parts = [parts[0], parts[2], self._terminal.time_left(step)]
        log.info("%s", "  ".join(filter(None, parts)), extra={"is_progress": is_progress})

    def log_output(self, name: str, step: int, value: Any) -> None:
        value = redact(value) if isinstance(value, str) else value
        with self._folder.explain_write_errors(OarlockError):
            label, path = self._outputs.write(name, step, value)
        self._trackers.add(step, {label: value if isinstance(value, str) else path})
        log.info("%s at step %d:\n%s", name, step, value if isinstance(value, str) else path)

    def take_messages(self) -> list[LogMessage]:
        return []

    def relay_messages(self, messages: Sequence[list[LogMessage]]) -> None:
        """What several ranks say alike is written once."""
        for rank, theirs in enumerate(messages):
            for level, text in theirs:
                if (level, text) not in self._said.messages:
                    log.log(level, "%s", text, extra={"rank": rank, "is_own": True})


def create_run_logger(folder: RunFolder, settings: Settings, rank: int, ranks: int) -> RunLogger:
    if rank == 0:
        return MainRankLogger(folder, settings, ranks)
    return RankLogger(folder, settings, rank, ranks)
