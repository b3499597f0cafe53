"""Feeds the loop its batches, and does what is due after each step."""

import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from oarlock.data.loader import MicroBatch
from oarlock.data.sources import StreamSource
from oarlock.engine import stopping
from oarlock.engine.components import Assembly
from oarlock.engine.step import Step
from oarlock.errors import OarlockError
from oarlock.optim.optimizer import UpdateResult

log = logging.getLogger(__name__)

_SECONDS_FOR_ALL_TO_BREAK = 600
_SECONDS_FOR_ALL_TO_EXIT = 20
_SECONDS_FOR_ALL_TO_FAIL = 5
_BATCHES_BETWEEN_LOOKS = 4


class _Interrupted(Exception):
    """An evaluation may take longer than a scheduler allows after its signal."""


class TrainingLoop:
    """The folder is not written to until the first batch has been read and found to fit."""

    def __init__(self, parts: Assembly) -> None:
        self._parts = parts
        self._stopper = parts.stopper
        self._stopped_by = 0
        self._settings = parts.settings
        self._folder = parts.folder
        self._cleanup = parts.cleanup
        self.trainer = parts.trainer
        self.journal = parts.journal
        self._mesh = parts.mesh
        self._keeper = parts.keeper
        self._recorder = parts.recorder
        self._guard = parts.guard
        self._pulse = parts.oversight.heartbeat
        self._is_quiet = parts.is_quiet
        self.trainer.stop_requested = self._stopper.stop_requested

    def batches(self) -> Iterator[list[MicroBatch]]:
        """Those of the steps that are left, until the run is stopped."""
        trainer = self.trainer
        pulse = self._pulse
        if trainer.finished_steps < trainer.steps:
            self._begin()
        while trainer.finished_steps < trainer.steps and not self._stopped_by:
            pulse.step = number = trainer.finished_steps + 1
            self.journal.begin_step(number)
            is_first = number == self._first_step  # It starts workers, compiles and tunes.
            pulse.enter_phase("data", is_first)
            micro_batches = next(self._batches)
            self._parts.state.given = micro_batches[0].stream_digest
            pulse.enter_phase("compute", is_first)
            yield micro_batches
            self.journal.end_step(number)

    def _open_batches(self) -> None:
        trainer = self.trainer
        self._first_step = trainer.finished_steps + 1
        self._loading = trainer.data.train_batches(
            trainer.position, trainer.steps - trainer.finished_steps
        )
        self._batches: Iterator[list[MicroBatch]] = self._loading

    def _begin(self) -> None:
        trainer = self.trainer
        if self._mesh.is_main and isinstance(
            source := trainer.data.train_loader.source, StreamSource
        ):
            source.enable_digest(self._parts.state.given)
        self._open_batches()
        self._cleanup.callback(lambda: self._loading.close())
        with self._mesh.sync_errors():
            first = next(self._batches)
            if first[0].stream_digest and first[0].stream_digest.has_changed:
                self._parts.resume.refuse_another_stream()
            self.journal.introduce(first[0].batch)
            self._parts.resume.report(trainer)
        self._batches = itertools.chain([first], self._batches)
        if not self._is_quiet:
            self._cleanup.enter_context(self._stopper.handle_signals())
        self._take_over_folder()
        if trainer.finished_steps == 0 and (self._keeper.is_due(0) or self._guard.reach):
            self._keeper.save(0)
        self.journal.start_clock()

    def _take_over_folder(self) -> None:
        self._parts.take_over_folder()
        checkpoint = self._parts.resume.checkpoint
        recorded = self.journal.latest.get("validation", {})
        if checkpoint and checkpoint.metadata["evaluation_failed"]:
            if recorded.get("step") != checkpoint.step:
                self._evaluate(None)
            elif recorded.get("loss") is not None:  # An earlier resume made it, and saved nothing.
                self._note_validation(recorded)

    def make_step(self, update: UpdateResult) -> Step:
        self._guard.note(update)
        self._pulse.enter_phase("body")
        self._update = update
        self._body_saves = False
        saver = self._keeper.saver
        scratch = self._folder.scratch
        return Step(self.trainer, self.journal, update, saver, scratch, self._ask_to_save)

    def _ask_to_save(self) -> None:
        self._body_saves = True

    def after(self, step: Step, is_leaving: bool = False) -> None:
        settings = self._settings
        self._pulse.enter_phase(
            "compute", step.number == self._first_step
        )  # It waits for the device.
        self._recorder.end_step(step.number)
        self._parts.oversight.warn_of_stragglers(self._recorder)
        logs = step.every(settings.log.every)
        evaluates = step.validation is not None or step.every(settings.evaluate.every)
        saves = step.every(settings.checkpoint.every) or self._body_saves or is_leaving
        saves |= self._keeper.is_due(step.number)
        if not self._review(up_to_now=logs or evaluates or saves):
            return
        wishes = self._guard.is_asked_to_stop or (
            self._mesh.size == 1 and self._stopper.stop_requested()
        )
        stops = bool(wishes) and step.number < step.steps
        if stops and not self._review(up_to_now=True):
            return
        if logs:
            self.journal.record_training(self._update)
        if evaluates and not self._evaluate_or_save(step, may_stop=not is_leaving):
            return
        if saves or stops or self._keeper.is_best(step.number):
            self._pulse.enter_phase("save")
            self._keeper.save(step.number, wait=is_leaving or stops or step.number == step.steps)
        if stops and not is_leaving:
            self._stopped_by = self._agreed_wish()

    def _agreed_wish(self) -> int:
        return max(
            filter(None, self._mesh.all_gather_object(self._stopper.stop_requested())), default=0
        )

    def _review(self, up_to_now: bool) -> bool:
        """Whether the step stands. If not, the run has gone back to a checkpoint."""
        rollback = self._guard.review(up_to_now)
        if rollback is not None:
            self._pulse.enter_phase("save")
            self._loading.close()
            self._parts.roll_back(rollback)
            self._open_batches()
            self.journal.start_clock()
        self._parts.record_decisions()
        return rollback is None

    def _evaluate_or_save(self, step: Step, may_stop: bool) -> bool:
        """Whether it got to the end. If not, the step is saved, and a resume evaluates it."""

        def stop_if_asked(batch: int) -> None:
            if may_stop and batch % _BATCHES_BETWEEN_LOOKS == 0 and (wish := self._agreed_wish()):
                raise _Interrupted(wish)

        try:
            self._evaluate(step.validation, stop_if_asked)
            return True
        except _Interrupted as stop:
            self._pulse.enter_phase("save")
            self._keeper.save(step.number, wait=True, evaluation_failed=True)
            (self._stopped_by,) = stop.args
            return False
        except Exception:
            # The training is sound. If all ranks have failed alike, they can still save it.
            self._pulse.enter_phase("save")
            if self._keeper.saver.try_barrier(_SECONDS_FOR_ALL_TO_FAIL):
                self._keeper.save(step.number, wait=True, evaluation_failed=True)
            raise

    def _evaluate(
        self, record: dict[str, Any] | None, *before_batch: Callable[[int], None]
    ) -> None:
        trainer = self.trainer
        self._pulse.enter_phase("evaluate")
        with self.journal.clock_stopped():
            record = record or (
                trainer.evaluate(*before_batch) if trainer.data.has_validation else None
            )
            self.journal.record_evaluation(record)
        if record is not None:
            self._note_validation(self.journal.latest["validation"])

    def _note_validation(self, record: dict[str, Any]) -> None:
        self.trainer.optimizer.record_validation(self.trainer.finished_steps, record)
        self._keeper.note_validation(record)

    def leave(self, step: Step, is_exiting: bool) -> None:
        """After a `break`, or a `sys.exit`, which one rank may well have called alone."""
        patience = _SECONDS_FOR_ALL_TO_EXIT if is_exiting else _SECONDS_FOR_ALL_TO_BREAK
        if not self._keeper.saver.try_barrier(patience):
            raise OarlockError(
                f"Rank {self._mesh.rank} left the loop at step {step.number}, and others did not. "
                "Nothing was saved. All ranks must break at the same step."
            )
        self.after(step, is_leaving=True)
        if self.is_finished:
            self.finish()
        else:
            self._keeper.save(self.trainer.finished_steps, wait=True)
            self._note_stop("break")

    @property
    def is_finished(self) -> bool:
        return self.trainer.finished_steps >= self.trainer.steps and not self._stopped_by

    def _note_stop(self, reason: str) -> None:
        step = self.trainer.finished_steps
        by = "" if reason == "break" else f" by {reason}"
        self._recorder.log_event("stop", step, reason=reason)
        log.info("Stopped%s at step %d, and saved. The same command resumes.", by, step)

    def finish(self) -> None:
        trainer = self.trainer
        folder = self._folder
        checkpoint = self._parts.resume.checkpoint
        self._pulse.enter_phase("finish")
        if self._stopped_by:
            self._note_stop(stopping.reason_for(self._stopped_by))
            stopping.exit_for(self._stopped_by)
            return
        has_not_trained = checkpoint is not None and checkpoint.step == trainer.finished_steps
        if (
            checkpoint is not None
            and has_not_trained
            and not checkpoint.metadata["evaluation_failed"]
        ):
            self._parts.resume.refuse_idle_changes()
        self._guard.refuse_if_mostly_skipped()
        if checkpoint is not None and has_not_trained:
            # It may have been cut off between its last save and the task's `finish`.
            is_open = (
                self._mesh.is_main and folder.contains_run() and not folder.read_progress().finished
            )
            if (
                not self._mesh.broadcast_object(is_open)
                or checkpoint.step != checkpoint.metadata["steps"]
            ):
                log.info(
                    "The run in %s is already finished, at step %d. Raise steps to extend it, "
                    "or add --overwrite to start anew.",
                    *(folder.path, trainer.finished_steps),
                )
                return
            self._take_over_folder()
        self.journal.log(trainer.call_task_hook("finish"))
        if self._mesh.is_main:
            folder.update_progress(finished=True)
        self._recorder.log_event("finish", trainer.finished_steps)
        log.info("Finished. The run is in %s", folder.path)
