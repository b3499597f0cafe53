"""The loop."""

import contextlib
import itertools
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oarlock.engine import caveats
from oarlock.engine.checks import check_settings
from oarlock.engine.garbage import collecting_every
from oarlock.engine.journal import Journal
from oarlock.engine.step import Step
from oarlock.engine.trainer import Trainer
from oarlock.errors import InputError, OarlockError
from oarlock.mesh import Mesh
from oarlock.mesh.devices import process_switches
from oarlock.optim.optimizer import Update
from oarlock.settings import Settings, load_settings, to_yaml
from oarlock.settings.layers import default_folder
from oarlock.tracking.folder import RunFolder
from oarlock.tracking.recorder import FolderRecorder, Recorder

log = logging.getLogger(__name__)


def train(
    target: str | os.PathLike[str] | None = None,
    /,
    *overrides: str,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> "Run":
    """A run to iterate over. Keywords go over the `target`'s settings, and overrides over both."""
    return Run(load_settings(target, overrides, settings), out or default_folder(target), overwrite)


class Run:
    """Trains as it is iterated, and yields each `Step` on every rank."""

    def __init__(
        self, settings: Settings, out: str | os.PathLike[str], overwrite: bool = False
    ) -> None:
        self._has_started = False
        self.settings, self._folder, self._overwrite = settings, RunFolder(out), overwrite
        self.records: dict[str, dict[str, Any]] = {}
        """The last record of each split."""

    @property
    def folder(self) -> Path:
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
        return self._loop()

    def __del__(self) -> None:
        if not self._has_started and sys.exc_info()[0] is None:
            advice = "Loop over it, or call .finish() on it."
            warnings.warn(f"oarlock.train(...) has trained nothing. {advice}", stacklevel=2)

    def _loop(self) -> Iterator[Step]:
        with contextlib.ExitStack() as cleanup:
            batches = self._start(cleanup)
            collect_garbage = cleanup.enter_context(
                collecting_every(self.settings.runtime.collect_garbage_every)
            )
            for micro_batches in batches:
                update = self._trainer.step(micro_batches)
                step = Step(self._trainer, self._journal, update)
                yield step
                self._after(step, update)
                collect_garbage(step.number)
            self._journal.log(self._trainer.ask_task("finish"))
            log.info("Finished. The run is in %s", self.folder)

    def _after(self, step: Step, update: Update) -> None:
        trainer, journal = self._trainer, self._journal
        self._recorder.advance(step.number)
        if trainer.draws_unkeyed:
            trainer.draws_unkeyed = False
            caveats.warn_of_unkeyed_draws()
        if step.every(self.settings.log.every):
            journal.record_training(update)
        if step.validation is not None or step.every(self.settings.evaluate.every):
            record = step.evaluate() if trainer.data.validation else None
            journal.record_evaluation(record)
            if record is not None:
                trainer.optimizer.note_validation(step.number, record)

    def _start(self, cleanup: contextlib.ExitStack) -> Iterator[Any]:
        """The folder is not written to until the first batch has been read and found to fit."""
        settings, folder = self.settings, self._folder
        mesh = Mesh(settings)
        cleanup.enter_context(process_switches(settings, mesh.device))
        self._recorder = FolderRecorder(folder) if mesh.is_main else Recorder()
        with mesh.together():
            if mesh.is_main:
                cleanup.enter_context(folder.claimed())
            cleanup.enter_context(self._recorder.listening())
            check_settings(settings, mesh.size)
            if mesh.is_main and folder.holds_a_run() and not self._overwrite:
                raise InputError(f"{folder.path} holds a run. Pass --overwrite, or another --out.")
        self._trainer = trainer = Trainer(settings, mesh)
        cleanup.callback(trainer.model.close)
        self._journal = Journal(trainer, self._recorder)
        self.records = self._journal.latest
        batches = trainer.data.train.training(
            trainer.position, trainer.steps - trainer.finished_steps
        )
        cleanup.callback(batches.close)
        with mesh.together():
            first = next(batches)
            self._journal.introduce(first[0].batch)
        if mesh.is_main:
            folder.clear()
            folder.write_settings(to_yaml(settings))
        self._recorder.begin(trainer.finished_steps, trainer.steps)
        self._journal.restart_clock()
        return itertools.chain([first], batches)
