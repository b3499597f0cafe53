"""Writes how a run failed into its run folder.

A rank that raises writes its own traceback to `train.log` at once, through `ErrorLogger`, because
the job may be ended a moment later. The process that learns how the whole job has ended then calls
`record_failure`. Printing the error and choosing the exit status are left to the launcher: see
`launch.failures`.
"""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import TracebackType

import torch.distributed as dist

from oarlock import compat
from oarlock.errors import InputError
from oarlock.tracking.log_file import append_error, append_lines, format_lines, is_run_log
from oarlock.tracking.run_folder import RunFolder

_POLL_SECONDS = 0.25
_DELIVERY_TIMEOUT_SECONDS = 3

_ExceptHook = Callable[[type[BaseException], BaseException, TracebackType | None], object]


def record_failure(folder: RunFolder, step: int, message: str, is_logged: bool) -> None:
    """Adds a `failure` event, and writes the message to `train.log` unless it `is_logged` already.

    Oarlock's launcher calls this. In a job that has no such launcher, a rank's watchdog does.
    """
    with contextlib.suppress(OSError):
        if folder.contains_run():
            folder.append_event("failure", step, message=message)
            if not is_logged:
                append_lines(folder.log, format_lines(message, None, "ERROR"))


def format_traceback(error: BaseException) -> str:
    """Returns an exception and its traceback, as Python would print them."""
    return "".join(traceback.format_exception(error)).rstrip()


class ErrorLogger:
    """Writes the exception that ends this rank to `train.log`, with its traceback.

    Args:
        take_warnings: Returns the levels and texts of this rank's warnings that have not reached
            the log. They are written with the error, which they may explain.
        before_writing: Is called just before an error is written, to flush any buffered messages.

    Attributes:
        is_mid_step: Whether a step has begun and not ended. If the training loop's generator is
            closed at such a time, the body of the user's loop may have raised an exception.
    """

    def __init__(
        self,
        folder: RunFolder,
        rank: int,
        ranks: int,
        take_warnings: Callable[[], list[tuple[int, str]]],
        before_writing: Callable[[], None],
    ) -> None:
        self._folder = folder
        self._rank = rank
        self._take_warnings = take_warnings
        self._before_writing = before_writing
        self._has_other_hosts = ranks > int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._is_on_other_host = ranks > 1 and rank != int(os.environ.get("LOCAL_RANK", 0))
        self._last_error: BaseException | None = None
        self._log_start = self._log_size()
        self._has_run_begun = False
        self.is_mid_step = False

    def _log_size(self) -> int:
        if not os.path.isfile(self._folder.log):  # noqa: PTH113
            return 0
        return self._folder.log.stat().st_size

    def begin_run(self) -> None:
        """Marks that the run has begun, after which an `InputError` is logged too."""
        self._has_run_begun = True
        self._log_start = self._log_size()

    @contextlib.contextmanager
    def capture_errors(self) -> Iterator[None]:
        """Logs an exception that leaves the block, or that the body of the user's loop raises.

        On the first rank, it also writes the errors that ranks on other hosts send meanwhile.
        """
        with contextlib.ExitStack() as stack:
            if self._rank == 0 and self._has_other_hosts:
                stack.enter_context(ErrorChannel().receive(self._write))
            hook = _LoggingExceptHook(self.log_error)
            sys.excepthook = hook
            keeps_hook = False
            try:
                yield
            except GeneratorExit:
                # The body of the user's loop may have raised. That exception reaches the hook only
                # after this generator is closed, so the hook has to stay installed.
                keeps_hook = self.is_mid_step
                raise
            except Exception as error:
                self.log_error(error)
                raise
            finally:
                self._last_error = None  # Its traceback holds the frames, and so the model.
                if sys.excepthook is hook and not keeps_hook:
                    sys.excepthook = hook.previous

    def log_error(self, error: BaseException) -> None:
        """Logs an exception, unless it was just logged or is an exit, such as `SystemExit`."""
        # Bad input before the run has begun is not logged, so that the folder stays untouched.
        is_refused = isinstance(error, InputError) and not self._has_run_begun
        if is_refused or not isinstance(error, Exception) or error is self._last_error:
            return
        # An error that only adds advice to the last one needs no traceback of its own.
        is_follow_up = self._last_error is not None and error.__cause__ is self._last_error
        description = str(error) if is_follow_up else format_traceback(error)
        self._last_error = error
        warnings = "".join(f"Before that: {text}\n" for _, text in self._take_warnings())
        lines = format_lines(f"The run failed.\n{warnings}{description}", self._rank, "ERROR")
        with contextlib.suppress(RuntimeError, ValueError):  # The job's store has gone.
            if self._is_on_other_host and ErrorChannel().send(lines):
                return
        self._write(lines)

    def _write(self, lines: str) -> None:
        """Appends to `train.log`, unless the folder has a user's own file of that name."""
        folder = self._folder
        with contextlib.suppress(OSError):  # A failure to write must not hide the error itself.
            if folder.contains_run() or is_run_log(folder.log) or not folder.log.exists():
                folder.path.mkdir(parents=True, exist_ok=True)
                self._before_writing()
                append_error(folder.log, lines, self._log_start)


class ErrorChannel:
    """Carries errors from other hosts to the first rank, through the job's key-value store.

    Those hosts may not see the run folder, and on a network file system two appends can overwrite
    each other. The store holds each error under its serial number, and the counters `sent` and
    `written`.
    """

    def __init__(self) -> None:
        # It has its own connection, because the usual one may be blocked by the failure itself.
        self._store = dist.PrefixStore("oarlock/errors", compat.default_store().clone())

    def send(self, lines: str) -> bool:
        """Sends lines of the log, and returns whether the first rank has written them in time."""
        number = self._store.add("sent", 1)
        self._store.set(str(number), lines.encode(errors="replace").decode())
        deadline = time.monotonic() + _DELIVERY_TIMEOUT_SECONDS
        while self._store.add("written", 0) < number:
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS / 5)
        return True

    @contextlib.contextmanager
    def receive(self, write: Callable[[str], None]) -> Iterator[None]:
        """Calls `write`, from a thread, with each error that arrives until the block ends."""
        has_ended = threading.Event()

        def poll() -> None:
            with contextlib.suppress(RuntimeError):  # The store's host has gone.
                is_last = False
                written = self._store.add("written", 0)
                while not is_last:
                    is_last = has_ended.wait(_POLL_SECONDS)
                    while self._store.check([str(written + 1)]):
                        write(self._store.get(str(written + 1)).decode())
                        written = self._store.add("written", 1)

        thread = threading.Thread(target=poll, name="oarlock-errors", daemon=True)
        thread.start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join(_DELIVERY_TIMEOUT_SECONDS)


class _LoggingExceptHook:
    """A `sys.excepthook` that logs an uncaught exception, and then calls the previous hook.

    The training loop is a generator, so it never sees what the body of the user's loop raises.
    """

    def __init__(self, log_error: Callable[[BaseException], None]) -> None:
        self._log_error = log_error
        self.previous: _ExceptHook = sys.excepthook
        if isinstance(self.previous, _LoggingExceptHook):  # An earlier run has left it behind.
            self.previous = self.previous.previous

    def __call__(
        self, kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        self._log_error(error)
        self.previous(kind, error, frames)
