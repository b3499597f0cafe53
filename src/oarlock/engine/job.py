"""Starts a run on this rank, and does what is due after each step."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from oarlock.checkpoint.storage import open_store
from oarlock.data.loader import MicroBatch
from oarlock.engine.checks import check_settings
from oarlock.engine.journal import Journal
from oarlock.engine.keeper import Keeper
from oarlock.engine.kept_facts import keep_facts
from oarlock.engine.pulse import Pulse
from oarlock.engine.resume import Resume
from oarlock.engine.run_state import RunState
from oarlock.engine.step import Step
from oarlock.engine.takeover import take_over
from oarlock.engine.trainer import Trainer
from oarlock.errors import OarlockError
from oarlock.mesh import Mesh
from oarlock.mesh.devices import process_switches
from oarlock.optim.optimizer import Update
from oarlock.settings import Settings
from oarlock.tracking.folder import RunFolder
from oarlock.tracking.recorder import Recorder, recorder_for

log = logging.getLogger(__name__)

_SECONDS_FOR_ALL_TO_BREAK = 600
_SECONDS_FOR_ALL_TO_FAIL = 5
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
        is_quiet: bool = False,
    ) -> None:
        self._settings, self._folder, self._cleanup = settings, folder, cleanup
        self._mesh = mesh = Mesh(settings)
        cleanup.enter_context(process_switches(settings, mesh.device))
        self._recorder = (
            Recorder() if is_quiet else recorder_for(folder, settings, mesh.rank, mesh.size)
        )
        self.pulse = Pulse()
        with mesh.together():
            if mesh.is_main:
                cleanup.enter_context(folder.claimed())
            cleanup.enter_context(self._recorder.listening())
            check_settings(settings, mesh.size)
            self._store = open_store(settings.checkpoint.path or folder.checkpoints)
        self._resume = resume = Resume(settings, mesh, folder, self._store, anew=overwrite)
        self.trainer = trainer = Trainer(settings, mesh, resume.has_all_weights)
        cleanup.callback(trainer.close)
        trainer.create_optimizer(is_new_run=resume.checkpoint is None)
        self.journal = Journal(trainer, self._recorder, self.pulse)
        cleanup.callback(self.journal.close)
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
            self._keeper.save(0, None)
        self.journal.start_clock()
        return self._paced(itertools.chain([first], batches), left)

    def _paced(self, batches: Iterator[list[MicroBatch]], count: int) -> Iterator[list[MicroBatch]]:
        for _ in range(count):
            self.pulse.step = number = self.trainer.finished_steps + 1
            self.journal.begin_step(number)
            self.pulse.enter("data")
            micro_batches = next(batches)
            self.pulse.enter("compute")
            yield micro_batches
            self.journal.end_step(number)

    def _take_over_folder(self) -> None:
        checkpoint, mesh = self._resume.checkpoint, self._mesh
        with mesh.together():
            if mesh.is_main:
                resumed_at = checkpoint.step if checkpoint else None
                take_over(
                    self._folder, self._store, self._settings, resumed_at, mesh.layout.data_ranks
                )
                keep_facts(self._folder.facts, self._settings, self.trainer.data.facts)
            self._recorder.begin(self.trainer.finished_steps, self.trainer.steps)
        recorded = self.journal.latest.get("validation", {}).get("step")
        if checkpoint and checkpoint.run["evaluation_failed"] and recorded != checkpoint.step:
            self._evaluate(None)

    def make_step(self, update: Update) -> Step:
        self.pulse.enter("body")
        return Step(self.trainer, self.journal, update, self._keeper.saver, self._folder.scratch)

    def after(self, step: Step, is_leaving: bool = False) -> None:
        journal, settings = self.journal, self._settings
        self.pulse.enter("compute")  # A record waits for the device.
        self._recorder.advance(step.number)
        if step.every(settings.log.every):
            journal.record_training(step.update)
        if step.validation is not None or step.every(settings.evaluate.every):
            try:
                self._evaluate(step.validation)
            except Exception:
                # The training is sound. If all ranks have failed alike, they can still save it.
                if self._keeper.saver.meet(_SECONDS_FOR_ALL_TO_FAIL):
                    self._keeper.save(step.number, step.update, wait=True, evaluation_failed=True)
                raise
        is_asked = step.every(settings.checkpoint.every) or step.wants_saving or is_leaving
        if self._keeper.is_due(step.number) or is_asked:
            self.pulse.enter("save")
            self._keeper.save(
                step.number, step.update, wait=is_leaving or step.number == step.steps
            )

    def _evaluate(self, record: dict[str, Any] | None) -> None:
        trainer = self.trainer
        self.pulse.enter("evaluate")
        with self.journal.clock_stopped():
            record = record or (trainer.evaluate() if trainer.data.has_validation else None)
            self.journal.record_evaluation(record)
        if record is not None:
            trainer.optimizer.note_validation(trainer.finished_steps, record)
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
            is_open = self._mesh.is_main and folder.holds_a_run() and not folder.progress().finished
            if not self._mesh.from_main(is_open) or checkpoint.step != checkpoint.run["steps"]:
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
