"""The loop."""

import atexit
import contextlib
import os
import sys
import warnings
import weakref
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from oarlock.engine.components import Assembly
from oarlock.engine.garbage import collect_garbage_every
from oarlock.engine.loop import TrainingLoop
from oarlock.engine.loop_exit import how_loop_was_left, raise_in_caller
from oarlock.engine.step import Step
from oarlock.errors import OarlockError
from oarlock.settings import Settings, load_settings
from oarlock.settings.reading.sources import default_run_folder
from oarlock.tracking.run_folder import RunFolder


def train(
    target: str | os.PathLike[str] | None = None,
    /,
    *overrides: str,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    state: Mapping[str, Any] | None = None,
    **settings: Any,
) -> "Run":
    """A run to iterate over. Keywords go over the `target`'s settings, and overrides over both.

    `state` names dicts, or objects with a `state_dict`, that are saved and restored with the run.
    """
    loaded = load_settings(target, overrides, settings)
    return Run(loaded, out or default_run_folder(target), overwrite, state)


class Run:
    """Trains as it is iterated, and yields each `Step` on every rank."""

    model: nn.Module
    """Once the loop has started. A run that was already finished has its last weights."""

    def __init__(
        self,
        settings: Settings,
        out: str | os.PathLike[str],
        overwrite: bool = False,
        state: Mapping[str, Any] | None = None,
    ) -> None:
        self._has_started = False
        self._is_left = False
        self._settings = settings
        self._folder = RunFolder(out)
        self._overwrite = overwrite
        self._state = state or {}
        self.records: dict[str, dict[str, Any]] = {}
        """The last record of each split."""
        self.is_finished = False
        """Whether the loop has ended at the last step, and not by `break` or `timeout.run`."""

    @property
    def folder(self) -> Path:
        """The run folder."""
        return self._folder.path

    def finish(self) -> dict[str, dict[str, Any]]:
        """Runs every step, for when the loop needs no body. Returns `records`."""
        for _ in self:
            pass
        return self.records

    def __iter__(self) -> Iterator[Step]:
        if self._has_started:
            raise OarlockError("A run can be iterated once. Call oarlock.train again to go on.")
        self._has_started = True
        loop = self._loop()
        self._running = weakref.ref(loop)
        return loop

    def __del__(self) -> None:
        if not self._has_started and sys.exc_info()[0] is None:
            advice = "Loop over it, or call .finish() on it."
            warnings.warn(f"oarlock.train(...) has trained nothing. {advice}", stacklevel=2)

    def _loop(self) -> Generator[Step, None, None]:
        try:
            yield from self._steps()
        except Exception as error:
            if not self._is_left:
                raise
            raise_in_caller(error)

    def _steps(self) -> Generator[Step, None, None]:
        with contextlib.ExitStack() as cleanup:
            job = self._start(cleanup)
            period = self._settings.runtime.collect_garbage_every
            collect_garbage = cleanup.enter_context(collect_garbage_every(period))
            for micro_batches in job.batches():
                step = job.make_step(job.trainer.step(micro_batches))
                try:
                    yield step
                except GeneratorExit:
                    # After an exception the body's own state may be half changed.
                    if (way := how_loop_was_left()) != "exception":
                        self._is_left = True
                        job.leave(step, is_exiting=way == "exit")
                        self.is_finished = job.is_finished
                    raise
                job.after(step)
                collect_garbage(step.number)
            job.finish()
            self.is_finished = job.is_finished

    def _start(self, cleanup: contextlib.ExitStack) -> TrainingLoop:
        job = TrainingLoop(
            Assembly(self._settings, self._folder, self._overwrite, self._state, cleanup)
        )
        self.model = job.trainer.model.module
        self.records = job.journal.latest
        # An iterator that is kept in a variable is not closed by `break`.
        atexit.register(self._close)
        cleanup.callback(atexit.unregister, self._close)
        return job

    def _close(self) -> None:
        if (loop := self._running()) is not None:
            loop.close()
