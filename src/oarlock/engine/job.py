"""Starts a run on this rank, and does what is due after each step."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from oarlock.checkpoint.storage import open_store
from oarlock.data.loader import MicroBatch
from oarlock.engine import caveats
from oarlock.engine.checks import check_settings
from oarlock.engine.journal import Journal
from oarlock.engine.keeper import Keeper
from oarlock.engine.resume import Resume
from oarlock.engine.run_state import RunState
from oarlock.engine.step import Step
from oarlock.engine.trainer import Trainer
from oarlock.errors import InputError, OarlockError
from oarlock.mesh import Mesh
from oarlock.mesh.devices import process_switches
from oarlock.optim.optimizer import Update
from oarlock.settings import Settings, to_yaml
from oarlock.tracking.folder import RunFolder
from oarlock.tracking.recorder import FolderRecorder, Recorder

log = logging.getLogger(__name__)

_SECONDS_FOR_ALL_TO_BREAK = 600
_SECONDS_FOR_A_LAST_WRITE = 300


class Job:
    """The folder is not written to until the first batch has been read and found to fit."""

    def __init__(
        self,
        settings: Settings,
        folder: RunFolder,
        overwrite: bool,
        objects: Mapping[str, Any],
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._settings, self._folder, self._overwrite, self._cleanup = (
            settings,
            folder,
            overwrite,
            cleanup,
        )
        self._mesh = mesh = Mesh(settings)
        cleanup.enter_context(process_switches(settings, mesh.device))
        self._recorder = FolderRecorder(folder) if mesh.is_main else Recorder()
        with mesh.together():
            if mesh.is_main:
                cleanup.enter_context(folder.claimed())
            cleanup.enter_context(self._recorder.listening())
            check_settings(settings, mesh.size)
            self._store = open_store(settings.checkpoint.path or folder.checkpoints)
        self._resume = resume = Resume(settings, mesh, folder, self._store, anew=overwrite)
        self.trainer = trainer = Trainer(settings, mesh, resume.has_all_weights)
        cleanup.callback(trainer.model.close)
        trainer.create_optimizer(is_new_run=resume.checkpoint is None)
        self.journal = Journal(trainer, self._recorder)
        state = RunState(trainer, self.journal, objects)
        resume.restore(trainer, state)
        self._keeper = Keeper(settings.checkpoint, mesh, folder, self._store, state)
        cleanup.callback(self._keeper.saver.wait, _SECONDS_FOR_A_LAST_WRITE)
        if resume.checkpoint is not None:
            self._keeper.continue_from(resume.checkpoint.run, resume.damaged)
            self.journal.latest |= mesh.from_main(
                folder.last_records(trainer.finished_steps) if mesh.is_main else {}
            )

    def batches(self) -> Iterator[list[MicroBatch]]:
        """Those of the steps that are left."""
        trainer, left = self.trainer, self.trainer.steps - self.trainer.finished_steps
        if left <= 0:
            return iter(())
        batches = trainer.data.training(trainer.position, left)
        self._cleanup.callback(batches.close)
        with self._mesh.together():
            first = next(batches)
            self.journal.introduce(first[0].batch)
            self._resume.report(trainer)
        self._take_over_folder()
        if trainer.finished_steps == 0 and self._keeper.is_due(0):
            self._keeper.save(0)
        self.journal.start_clock()
        return itertools.chain([first], batches)

    def _take_over_folder(self) -> None:
        folder, store, done = self._folder, self._store, self.trainer.finished_steps
        with self._mesh.together():
            if self._mesh.is_main:
                store.check_writable()
                if self._resume.checkpoint is None:
                    self._delete_earlier_run()
                store.sweep()
                folder.cut_records_after(done)
                folder.write_settings(to_yaml(self._settings))
                data_ranks = self._mesh.layout.data_ranks
                folder.note_progress(location=store.location, data_ranks=data_ranks, finished=False)
            self._recorder.begin(done, self.trainer.steps)

    def _delete_earlier_run(self) -> None:
        folder, steps = self._folder, self._store.steps()
        if steps and not (
            folder.holds_a_run() and folder.progress().location == self._store.location
        ):
            raise InputError(
                f"{self._store.location} has checkpoints, but not of a run in {folder.path}. "
                "--overwrite leaves them alone: delete them, or choose another place."
            )
        if folder.holds_a_run():
            folder.note_progress(saved=None)
            for store in {
                s.location: s for s in (self._store, open_store(folder.checkpoints))
            }.values():
                for step in store.steps():
                    store.remove(step)
        folder.clear()

    def make_step(self, update: Update) -> Step:
        return Step(self.trainer, self.journal, update, self._keeper.saver, self._folder.scratch)

    def after(self, step: Step, is_leaving: bool = False) -> None:
        trainer, journal, settings = self.trainer, self.journal, self._settings
        self._recorder.advance(step.number)
        if trainer.draws_unkeyed:
            trainer.draws_unkeyed = False
            caveats.warn_of_unkeyed_draws()
        if step.every(settings.log.every):
            journal.record_training(step.update)
        is_due = step.every(settings.checkpoint.every) | step.wants_saving | is_leaving
        if step.validation is not None or step.every(settings.evaluate.every):
            self._evaluate(step)
        if self._keeper.is_due(step.number) | is_due:
            self._keeper.save(step.number, wait=is_leaving or step.number == step.steps)

    def _evaluate(self, step: Step) -> None:
        record = step.evaluate() if self.trainer.data.has_validation else None
        self.journal.record_evaluation(record)
        if record is not None:
            self.trainer.optimizer.note_validation(step.number, record)
            self._keeper.note_validation(self.journal.latest["validation"])

    def leave(self, step: Step) -> None:
        """After a `break`."""
        if not self._keeper.saver.meet(_SECONDS_FOR_ALL_TO_BREAK):
            raise OarlockError(
                f"Rank {self._mesh.rank} left the loop at step {step.number}, and others did not. "
                "Nothing was saved. All ranks must break at the same step."
            )
        self.after(step, is_leaving=True)
        if step.number == step.steps:
            self.finish()
        else:
            log.info("Stopped at step %d, and saved. The same command resumes.", step.number)

    def finish(self) -> None:
        trainer, folder, checkpoint = self.trainer, self._folder, self._resume.checkpoint
        if checkpoint is not None and checkpoint.step == trainer.finished_steps:
            # It may have been cut off between its last save and the task's `finish`.
            was_cut_off = (
                self._mesh.is_main and folder.holds_a_run() and not folder.progress().finished
            )
            if (
                not self._mesh.from_main(was_cut_off)
                or trainer.finished_steps != checkpoint.run["steps"]
            ):
                log.info(
                    "The run in %s is already finished, at step %d. Raise steps to extend it, "
                    "or add --overwrite to start anew.",
                    *(folder.path, trainer.finished_steps),
                )
                return
            self._take_over_folder()
        self.journal.log(trainer.ask_task("finish"))
        if self._mesh.is_main:
            folder.note_progress(finished=True)
        log.info("Finished. The run is in %s", folder.path)
