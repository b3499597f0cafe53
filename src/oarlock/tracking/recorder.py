"""Sends a run's messages, records and outputs to the terminal and the run folder."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from oarlock.errors import OarlockError, Stopped
from oarlock.secrets import redacted
from oarlock.settings import Settings
from oarlock.tracking.failures import Failures
from oarlock.tracking.folder import RunFolder
from oarlock.tracking.log_file import LogFile, text_of
from oarlock.tracking.origin.record import Origin
from oarlock.tracking.outputs import Outputs
from oarlock.tracking.records import cut_after, to_json
from oarlock.tracking.speed.profiling import Profiler
from oarlock.tracking.terminal import Terminal, summary
from oarlock.tracking.trackers.feed import Trackers

log = logging.getLogger(__name__)

# A level and a text.
Message = tuple[int, str]

# Someone waits for a job that has failed or been told to stop.
_SECONDS_AFTER_A_FAILURE, _SECONDS_AFTER_A_SIGNAL = 3, 10
_MOST_MESSAGES = 100


@contextlib.contextmanager
def messages_to(*handlers: logging.Handler) -> Iterator[None]:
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
        self.messages: dict[Message, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING or hasattr(record, "is_own"):
            self.messages[record.levelno, text_of(record)] = None
            if len(self.messages) > _MOST_MESSAGES:
                del self.messages[next(iter(self.messages))]


class Recorder:
    """Keeps nothing."""

    profiler: Profiler | None = None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with messages_to(logging.NullHandler()):
            yield

    def prepare(self) -> None:
        """Once the settings are checked, and before anything slow is built."""

    def begin(self, done: int, steps: int) -> None:
        """From here on the folder is the run's to write in."""

    def begin_step(self) -> None:
        """The steps before it have recorded all that they will."""

    def advance(self, step: int) -> None:
        pass

    def rewind(self, step: int) -> None:
        """The run has gone back to this step, and will record the later ones again."""

    def event(self, event: str, step: int, **details: Any) -> None:
        """Any thread may call it."""

    def record(self, record: Mapping[str, Any]) -> None:
        pass

    def output(self, name: str, step: int, value: Any) -> None:
        pass

    def note_ending(self, kind: object, error: BaseException | None, frames: object) -> None:
        """For `ExitStack.push`: it logs an error at once, before another rank can end the job."""

    def take_messages(self) -> list[Message]:
        """Those for the first rank to `relay`."""
        return []

    def relay(self, messages: Sequence[list[Message]]) -> None:
        """Those of each rank."""


class RankRecorder(Recorder):
    """What every rank records: its warnings, its traces and the error that ends it."""

    def __init__(self, folder: RunFolder, settings: Settings, rank: int, ranks: int) -> None:
        self._failures, self._said = Failures(folder, rank, ranks), _Said()
        self._failures.unsaid = self.take_messages
        self.profiler = Profiler(settings.profile, folder, rank)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with messages_to(self._said), self._failures.watching():
            yield

    def begin(self, done: int, steps: int) -> None:
        self._failures.begin()

    def begin_step(self) -> None:
        self._failures.is_mid_step = True

    def advance(self, step: int) -> None:
        self._failures.is_mid_step = False

    def note_ending(self, kind: object, error: BaseException | None, frames: object) -> None:
        if error is not None:
            self._failures.tell(error)

    def take_messages(self) -> list[Message]:
        taken, self._said.messages = self._said.messages, {}
        return list(taken)


class FolderRecorder(RankRecorder):
    """The first rank's."""

    def __init__(self, folder: RunFolder, settings: Settings, ranks: int) -> None:
        super().__init__(folder, settings, 0, ranks)
        self._folder, self._settings, self._ranks = folder, settings, ranks
        self._terminal = Terminal(has_bar=settings.log.progress_bar)
        self._log, self._trackers = LogFile(folder.log, 0), Trackers(settings, folder)
        self._failures.before_writing = self._log.open
        self._origin: Origin | None = None
        self._files = contextlib.ExitStack()
        self._steps = 0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with self._files, messages_to(self._terminal, self._log, self._said):
            failed, patience = False, self._settings.log.wait_for_trackers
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

    def begin(self, done: int, steps: int) -> None:
        super().begin(done, steps)
        with self._folder.writing():
            self._log.open()
            self._metrics = self._files.enter_context(self._folder.metrics.open("ab", buffering=0))
        self._steps = steps
        self._outputs = Outputs(self._folder, done)
        if self._settings.log.origin:
            try:
                self._origin = Origin(self._folder, self._settings, done, self._ranks)
            except (OSError, ValueError) as error:
                log.warning("The run's origin is not recorded: %s", error)
        with self._folder.writing():
            self._trackers.start(done)
        self._terminal.start(done, steps)

    def begin_step(self) -> None:
        super().begin_step()
        self._trackers.hand_over()

    def advance(self, step: int) -> None:
        super().advance(step)
        self._terminal.advance(step)

    def rewind(self, step: int) -> None:
        cut_after(self._folder.metrics, step)
        self._outputs.rewind(step)
        self._trackers.rewind(step)

    def event(self, event: str, step: int, **details: Any) -> None:
        with self._folder.writing(OarlockError):
            self._folder.note_event(event, step, **details)

    def record(self, record: Mapping[str, Any]) -> None:
        line = f"{to_json(record)}\n".encode()
        try:
            while line:
                line = line[self._metrics.write(line) :]
        except OSError as error:
            raise OarlockError(f"Cannot write {self._folder.metrics}: {error.strerror}.") from None
        self._trackers.record(record)
        step, is_progress = record["step"], record["split"] == "train"
        parts = [f"step {step}/{self._steps}", record["split"], summary(record)]
        if is_progress:
            self._terminal.show_figures(record)
            parts = [parts[0], parts[2], self._terminal.time_left(step)]
        log.info("%s", "  ".join(filter(None, parts)), extra={"is_progress": is_progress})

    def output(self, name: str, step: int, value: Any) -> None:
        value = redacted(value) if isinstance(value, str) else value
        with self._folder.writing(OarlockError):
            label, path = self._outputs.write(name, step, value)
        self._trackers.add(step, {label: value if isinstance(value, str) else path})
        log.info("%s at step %d:\n%s", name, step, value if isinstance(value, str) else path)

    def take_messages(self) -> list[Message]:
        return []

    def relay(self, messages: Sequence[list[Message]]) -> None:
        """What several ranks say alike is written once."""
        for rank, theirs in enumerate(messages):
            for level, text in theirs:
                if (level, text) not in self._said.messages:
                    log.log(level, "%s", text, extra={"rank": rank, "is_own": True})


def recorder_for(folder: RunFolder, settings: Settings, rank: int, ranks: int) -> Recorder:
    if rank == 0:
        return FolderRecorder(folder, settings, ranks)
    return RankRecorder(folder, settings, rank, ranks)
