"""Brings the error that ends a rank to `train.log`, with its traceback."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from oarlock import compat
from oarlock.errors import InputError
from oarlock.tracking.log_file import append_error, is_a_runs_log, lines_of
from oarlock.tracking.run_folder import RunFolder

_SECONDS_BETWEEN_LOOKS = 0.25
_SECONDS_TO_BE_HEARD = 3


class ErrorChannel:
    """Takes errors from other hosts to the first rank, by way of the job's store.

    Those hosts may not see the run folder, and over a network two appends can overwrite each other.
    """

    def __init__(self) -> None:
        # A connection of its own, because the failure may be what the usual one is waiting for.
        self._store: Any = dist.PrefixStore("oarlock/errors", compat.default_store().clone())

    def send(self, lines: str) -> bool:
        """Whether the first rank has written them."""
        number = self._store.add("sent", 1)
        self._store.set(str(number), lines.encode(errors="replace"))
        deadline = time.monotonic() + _SECONDS_TO_BE_HEARD
        while not (is_written := self._store.add("written", 0) >= number):
            if time.monotonic() > deadline:
                break
            time.sleep(_SECONDS_BETWEEN_LOOKS / 5)
        return is_written

    @contextlib.contextmanager
    def emptied_into(self, write: Callable[[str], None]) -> Iterator[None]:
        has_ended = threading.Event()

        def watch() -> None:
            with contextlib.suppress(RuntimeError):  # The store's host has gone.
                is_last = False
                written = self._store.add("written", 0)
                while not is_last:
                    is_last = has_ended.wait(_SECONDS_BETWEEN_LOOKS)
                    while self._store.check([str(written + 1)]):
                        write(self._store.get(str(written + 1)).decode())
                        written = self._store.add("written", 1)

        thread = threading.Thread(target=watch, name="oarlock-errors", daemon=True)
        thread.start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join(_SECONDS_TO_BE_HEARD)


class _LastWords:
    """For an error that the loop never sees, because its own body has raised it."""

    def __init__(self, tell: Callable[[BaseException], None]) -> None:
        self._tell = tell
        self.before: Any = sys.excepthook
        if isinstance(self.before, _LastWords):
            self.before = self.before.before

    def __call__(self, kind: type[BaseException], error: BaseException, frames: Any) -> None:
        self._tell(error)
        self.before(kind, error, frames)


class ErrorLogger:
    def __init__(self, folder: RunFolder, rank: int, ranks: int) -> None:
        self._folder = folder
        self._rank = rank
        self._has_other_hosts = ranks > int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._is_remote = ranks > 1 and rank != int(os.environ.get("LOCAL_RANK", 0))
        self._told: BaseException | None = None
        self._since = self._log_size()
        self._has_begun = False
        self.is_mid_step = False
        self.before_writing: Callable[[], None] = lambda: None
        self.unsaid: Callable[[], list[tuple[int, str]]] = list
        """The warnings that have not reached the first rank."""

    def _log_size(self) -> int:
        return self._folder.log.stat().st_size if os.path.isfile(self._folder.log) else 0  # noqa: PTH113

    def begin(self) -> None:
        self._has_begun, self._since = True, self._log_size()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as watch:
            if self._rank == 0 and self._has_other_hosts:
                watch.enter_context(ErrorChannel().emptied_into(self._write))
            sys.excepthook = hook = _LastWords(self.tell)
            is_on_its_way = False
            try:
                yield
            except GeneratorExit:
                is_on_its_way = self.is_mid_step
                raise
            except Exception as error:
                self.tell(error)
                raise
            finally:
                self._told = None  # It holds the frames, and so the model.
                if sys.excepthook is hook and not is_on_its_way:
                    sys.excepthook = hook.before

    def tell(self, error: BaseException) -> None:
        # A run that is refused leaves its folder as it was.
        is_refused = isinstance(error, InputError) and not self._has_begun
        if is_refused or not isinstance(error, Exception) or error is self._told:
            return
        # What follows from an error that has been told, such as advice, needs no traceback.
        is_sequel = self._told is not None and error.__cause__ is self._told
        story = str(error) if is_sequel else "".join(traceback.format_exception(error)).rstrip()
        self._told = error
        warnings = "".join(f"Before that: {text}\n" for _, text in self.unsaid())
        lines = lines_of(f"The run failed.\n{warnings}{story}", self._rank, "ERROR")
        with contextlib.suppress(RuntimeError, ValueError):  # The job's store has gone.
            if self._is_remote and ErrorChannel().send(lines):
                return
        self._write(lines)

    def _write(self, lines: str) -> None:
        folder = self._folder
        with contextlib.suppress(OSError):  # It must not hide the error itself.
            if folder.contains_run() or is_a_runs_log(folder.log) or not folder.log.exists():
                folder.path.mkdir(parents=True, exist_ok=True)
                self.before_writing()
                append_error(folder.log, lines, self._since)
