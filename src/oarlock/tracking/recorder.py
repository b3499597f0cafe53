"""Sends a run's messages, records and outputs to the terminal and the run folder."""

import contextlib
import json
import logging
import logging.handlers
import math
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from oarlock.settings import Settings
from oarlock.tracking.folder import RunFolder
from oarlock.tracking.outputs import write_output
from oarlock.tracking.terminal import Terminal, summary

log = logging.getLogger(__name__)


def to_json(record: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity, so they are written as null."""

    def finite(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: finite(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(record))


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


class Recorder:
    """Keeps nothing. It serves every rank but the first."""

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with messages_to(logging.NullHandler()):
            yield

    def prepare(self) -> None:
        """Once the settings are checked, and before anything slow is built."""

    def begin(self, done: int, steps: int) -> None:
        """From here on the folder is the run's to write in."""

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


class FolderRecorder(Recorder):
    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        self._folder, self._terminal = folder, Terminal(has_bar=settings.log.progress_bar)
        # Holds the messages of the start, until there is a file for them.
        self._log = logging.handlers.MemoryHandler(capacity=1)
        self._files = contextlib.ExitStack()
        self._steps = 0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with self._files, messages_to(self._terminal, self._log):
            try:
                yield
            except Exception:
                failure = {
                    "msg": f"The run failed.\n{traceback.format_exc()}",
                    "levelname": "ERROR",
                }
                self._log.handle(logging.makeLogRecord({**failure, "levelno": logging.ERROR}))
                raise

    def begin(self, done: int, steps: int) -> None:
        file = logging.FileHandler(self._folder.log, encoding="utf-8", errors="replace")
        file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._files.callback(file.close)
        self._log.setTarget(file)
        self._log.flush()
        self._metrics = self._files.enter_context(self._folder.metrics.open("a", encoding="utf-8"))
        self._steps = steps
        self._terminal.start(done, steps)

    def advance(self, step: int) -> None:
        self._terminal.advance(step)

    def rewind(self, step: int) -> None:
        self._folder.cut_records_after(step)

    def event(self, event: str, step: int, **details: Any) -> None:
        self._folder.note_event(event, step, **details)

    def record(self, record: Mapping[str, Any]) -> None:
        self._metrics.write(to_json(record) + "\n")
        self._metrics.flush()
        step, is_progress = record["step"], record["split"] == "train"
        parts = [f"step {step}/{self._steps}", record["split"], summary(record)]
        if is_progress:
            self._terminal.show_figures(record)
            parts = [parts[0], parts[2], self._terminal.time_left(step)]
        log.info("%s", "  ".join(filter(None, parts)), extra={"is_progress": is_progress})

    def output(self, name: str, step: int, value: Any) -> None:
        path = write_output(self._folder.outputs, name, step, value)
        log.info("%s at step %d:\n%s", name, step, value if isinstance(value, str) else path)


def recorder_for(folder: RunFolder, settings: Settings, rank: int, ranks: int) -> Recorder:
    return FolderRecorder(folder, settings) if rank == 0 else Recorder()
