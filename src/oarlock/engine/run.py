"""`oarlock.train` and the `Run` that it returns, which wraps the loop of `engine.loop`."""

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

from oarlock.engine.components import build
from oarlock.engine.loop import TrainingLoop
from oarlock.engine.loop_exit import raise_in_caller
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
    """Returns a run, which trains as you iterate over it.

    Args:
        target: A settings file, or the name of a recipe.
        *overrides: Settings as on the command line, such as `"optimizer.lr=1e-3"`. They take
            precedence over both the target and the keywords.
        out: The run folder. If it already holds this run, the run resumes.
        overwrite: Whether to delete the run in that folder and start anew.
        state: Dicts, or objects with a `state_dict`, that are saved and restored with the run.
        **settings: Settings as Python values, which take precedence over the target's.
    """
    loaded = load_settings(target, overrides, settings)
    return Run(loaded, out or default_run_folder(target), overwrite, state)


class Run:
    """Trains as it is iterated, and yields each `Step` on every rank."""

    model: nn.Module
    """The model, once the loop has started. An already finished run loads its final weights."""

    def __init__(
        self,
        settings: Settings,
        out: str | os.PathLike[str],
        overwrite: bool = False,
        state: Mapping[str, Any] | None = None,
    ) -> None:
        self._has_started = False
        self._was_left = False
        self._settings = settings
        self._folder = RunFolder(out)
        self._overwrite = overwrite
        self._user_objects = state
        self.records: dict[str, dict[str, Any]] = {}
        """The latest logged metrics of each split, under `train` and `validation`."""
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
        iterator = self._iterate()
        # A strong reference would keep `break` from closing the generator.
        self._iterator = weakref.ref(iterator)
        return iterator

    def __del__(self) -> None:
        if not self._has_started and sys.exc_info()[0] is None:
            advice = "Loop over it, or call .finish() on it."
            warnings.warn(f"oarlock.train(...) has trained nothing. {advice}", stacklevel=2)

    def _iterate(self) -> Generator[Step, None, None]:
        """Yields the steps, and makes sure that an error after a `break` reaches the caller."""
        try:
            with contextlib.ExitStack() as cleanup:
                yield from self._build_and_train(cleanup)
        except Exception as error:
            if not self._was_left:
                raise
            raise_in_caller(error)

    def _build_and_train(self, cleanup: contextlib.ExitStack) -> Generator[Step, None, None]:
        parts = build(self._settings, self._folder, cleanup, self._overwrite, self._user_objects)
        self.model = parts.trainer.model.module
        self.records = parts.metrics_logger.latest
        # If the user keeps the iterator in a variable, `break` does not close it. It is then closed
        # when the interpreter exits, so that the run still saves.
        atexit.register(self._close)
        cleanup.callback(atexit.unregister, self._close)
        loop = TrainingLoop(parts)
        try:
            yield from loop.steps()
        finally:
            self._was_left = loop.was_left
            self.is_finished = loop.is_finished

    def _close(self) -> None:
        iterator = self._iterator()
        if iterator is not None:
            iterator.close()
