"""The training loop. `TrainingLoop.steps` is all of it, and the other methods are its actions."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

from oarlock.checkpoint.reader import Checkpoint
from oarlock.data.loader import MicroBatch
from oarlock.data.streams import StreamSource
from oarlock.engine import stopping
from oarlock.engine.components import Components
from oarlock.engine.garbage import collect_garbage_every
from oarlock.engine.loop_exit import how_loop_was_left
from oarlock.engine.memory_fit import StepDoesNotFit
from oarlock.engine.step import Step
from oarlock.engine.summary import log_run_summary
from oarlock.engine.trainer import flatten_evaluation
from oarlock.errors import OarlockError
from oarlock.object_state import ObjectSnapshot, preserve_state
from oarlock.optim.optimizer import UpdateResult

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# How long a rank that has left the loop, or whose evaluation has failed, waits for the other ranks
# before it gives up on saving. The wait is long after a `break`, which all ranks should make
# together. It is short after `sys.exit` or an error, which may well be on one rank alone.
_BREAK_TIMEOUT_SECONDS = 600
_EXIT_TIMEOUT_SECONDS = 20
_FAILURE_TIMEOUT_SECONDS = 5
_VALIDATION_BATCHES_BETWEEN_STOP_CHECKS = 4


class _EvaluationInterrupted(Exception):
    """Raised between validation batches to end an evaluation when the run is asked to stop.

    A full evaluation may take longer than a job scheduler waits between its signal and the kill.
    """


class TrainingLoop:
    """Trains a run's components on one rank. Every rank runs the same loop.

    Attributes:
        was_left: Whether the user's code has left the loop by `break` or `sys.exit`.
        is_finished: Whether the loop has ended at the run's last step.
    """

    def __init__(self, parts: Components) -> None:
        self.was_left = False
        self.is_finished = False
        self._parts = parts
        self._collect_garbage: Callable[[int], None] | None = None
        # The signal or the timeout that all ranks have agreed to stop for. It ends `_fetch`.
        self._stop_request = stopping.NO_STOP
        # The first step after a start or a rollback starts workers, compiles and tunes.
        self._first_step = 0
        self._has_folder = False

    def steps(self) -> Generator[Step, None, None]:
        """Trains until the last step or a stop, and yields each step after its update."""
        settings = self._parts.settings
        trainer = self._parts.trainer
        checkpoints = self._parts.checkpoints

        if self._has_steps_left():
            self._start()

        for micro_batches in self._fetch():
            updates = self._until_it_fits(trainer.step, micro_batches)

            step = self._make_step(updates)
            try:
                yield step
            except GeneratorExit:
                # The user's code has left the loop. After a `break`, this step is still logged and
                # saved below, and `was_left` then ends `_fetch`.
                if not self._agree_to_leave(step):
                    raise
            self._end_body(step)

            is_last = step.number == step.steps or self.was_left
            should_log = step.every(settings.log.every)
            should_evaluate = step.every(settings.evaluate.every) or step.validation is not None
            should_save = checkpoints.is_due(step.number, is_last)

            # Nothing is logged or saved before the guard has seen this step's loss and norm.
            if self._guard_rolls_back(wait=should_log or should_evaluate or should_save):
                continue
            should_stop = self._is_stop_requested(step)
            if should_stop and self._guard_rolls_back(wait=True):
                continue

            if should_log:
                self._parts.metrics_logger.log_training(updates)

            if should_evaluate and not self._try_to_evaluate(step):
                break

            if trainer.ended_early:  # The evaluation may have just finished the run.
                is_last = True
                should_save = True
                if not should_log:
                    self._parts.metrics_logger.log_training(updates)

            if should_save or should_stop or checkpoints.is_best(step.number):
                self._save(step.number, wait=is_last or should_stop)

            if should_stop and not self.was_left:
                self._stop_request = self._agree_on_stop_request()

        self._finish()

    def _has_steps_left(self) -> bool:
        trainer = self._parts.trainer
        return trainer.finished_steps < trainer.steps

    def _fetch(self) -> Iterator[list[MicroBatch]]:
        """Yields this rank's micro-batches for each step, until the run ends or is stopped."""
        parts = self._parts
        heartbeat = parts.watchdog.heartbeat
        while self._has_steps_left() and not self._stop_request and not self.was_left:
            number = parts.trainer.finished_steps + 1
            is_first = number == self._first_step
            heartbeat.step = number
            parts.metrics_logger.begin_step(number)
            heartbeat.enter_phase("data", is_first)
            if parts.trainer.memory_fit.apply(number):
                self._loader.close()
                self._open_batches()
            micro_batches = next(self._batches)
            heartbeat.enter_phase("compute", is_first)
            yield parts.trainer.begin_step(micro_batches)
            if self._collect_garbage:
                self._collect_garbage(number)
            parts.metrics_logger.end_step(number)

    def _until_it_fits(
        self, action: Callable[[list[MicroBatch]], Result], micro_batches: list[MicroBatch]
    ) -> Result:
        """Calls `action` on a step's micro-batches, and on smaller ones if memory runs out."""
        while True:
            with contextlib.suppress(StepDoesNotFit):
                return action(micro_batches)
            self._parts.watchdog.heartbeat.enter_phase("compute", is_patient=True)
            self._loader.close()
            self._parts.trainer.data.train_loader.cutter.repeat_latest()
            self._open_batches()
            micro_batches = self._parts.trainer.begin_step(next(self._batches))

    def _open_batches(self) -> None:
        """Starts loading from the trainer's position, at the start and after a rollback."""
        trainer = self._parts.trainer
        steps_left = trainer.steps - trainer.finished_steps
        self._first_step = trainer.finished_steps + 1
        self._loader = trainer.data.train_batches(trainer.position, steps_left, self._first_step)
        self._batches: Iterator[list[MicroBatch]] = self._loader

    def _start(self) -> None:
        """Checks the run on its first batch, and only then begins to write in the run folder."""
        parts = self._parts
        trainer = parts.trainer
        checkpoints = parts.checkpoints
        if not parts.is_trial:
            period = parts.settings.runtime.collect_garbage_every
            self._collect_garbage = parts.cleanup.enter_context(collect_garbage_every(period))
        source = trainer.data.train_loader.source
        if parts.mesh.is_main and isinstance(source, StreamSource):
            source.enable_digest(trainer.stream_digest)
        saves_start = trainer.finished_steps == 0 and checkpoints.is_due(0)
        unread_data = ObjectSnapshot(source.user_objects if saves_start else [])
        trainer.memory_fit.apply(trainer.finished_steps + 1)
        self._open_batches()
        parts.cleanup.callback(lambda: self._loader.close())
        # A rank that waits for a failed one's samples would never come to share its error.
        with contextlib.nullcontext() if trainer.data.loads_together else parts.mesh.sync_errors():
            first_micro_batches = next(self._batches)
        with parts.mesh.sync_errors():
            digest = first_micro_batches[0].stream_digest
            if digest and digest.has_changed:
                checkpoints.resume.refuse_changed_stream()
        first_micro_batches = trainer.begin_step(first_micro_batches)
        with parts.mesh.sync_errors():
            first = first_micro_batches[0]
            if first.batch is not None:  # Some pipeline stages read no data.
                log_run_summary(trainer, first.batch)
                parts.metrics_logger.count_flops(first.batch, first.size)
                trainer.check_model()
            checkpoints.resume.log_summary(trainer.learning_rates_at)
        first_micro_batches = self._until_it_fits(trainer.check_layout, first_micro_batches)
        self._batches = itertools.chain([first_micro_batches], self._batches)
        if not parts.is_trial:
            parts.cleanup.enter_context(parts.stop_listener.handle_signals())
        self._take_over_folder()
        if saves_start:
            with preserve_state(*source.user_objects):
                unread_data.restore()  # The checkpoint is of the data before its first batch.
                checkpoints.save(0, wait=True)
        parts.metrics_logger.start_clock()

    def _take_over_folder(self) -> None:
        """Begins to write in the run folder, and completes an evaluation that is still owed.

        One is owed if the run resumes from a step whose evaluation failed or was cut short.
        """
        parts = self._parts
        parts.take_over_folder()
        self._has_folder = True
        checkpoint = parts.checkpoints.resume.checkpoint
        if checkpoint is None or not checkpoint.metadata["evaluation_failed"]:
            return
        records = parts.metrics_logger.validation_records_at(checkpoint.step)
        logged = {record["split"] for record in records}
        if not records or not logged.issuperset(parts.trainer.data.validation_splits):
            self._evaluate()
        else:
            # An earlier resume has logged this evaluation, but ended before its next checkpoint.
            self._use_validation(checkpoint.step)

    def _make_step(self, updates: list[UpdateResult]) -> Step:
        """Hands the updates to the guard, and returns the `Step` for the user's loop."""
        parts = self._parts
        parts.guard.observe(updates)
        parts.watchdog.heartbeat.enter_phase("body")
        return Step(parts.trainer, updates, parts.metrics_logger, parts.checkpoints)

    def _agree_to_leave(self, step: Step) -> bool:
        """Returns whether to complete and save the step at which the user's code left the loop.

        It returns True after `break` or `sys.exit`, once all ranks have left the loop too, and
        raises an error if they do not in time. It returns False after an exception, because the
        user's own state may be half changed, and in a trial of `oarlock check`.
        """
        if self._parts.is_trial:
            return False
        how = how_loop_was_left()
        if how == "exception":
            return False
        self.was_left = True
        timeout = _EXIT_TIMEOUT_SECONDS if how == "exit" else _BREAK_TIMEOUT_SECONDS
        if not self._parts.checkpoints.try_barrier(timeout):
            raise OarlockError(
                f"Rank {self._parts.mesh.rank} left the loop at step {step.number}, and others did "
                "not. Nothing was saved. All ranks must break at the same step."
            )
        return True

    def _end_body(self, step: Step) -> None:
        """Tells the watchdog and the log that the body of the user's loop is over."""
        parts = self._parts
        # The guard may now wait for the device, which counts as compute.
        parts.watchdog.heartbeat.enter_phase("compute", step.number == self._first_step)
        parts.run_logger.end_step(step.number)
        parts.watchdog.warn_of_stragglers(parts.run_logger)

    def _guard_rolls_back(self, wait: bool) -> bool:
        """Has the guard review the updates, and returns whether the run was rolled back.

        With `wait`, the review includes the newest update, and waits for the device to finish it.
        """
        parts = self._parts
        steps_to_skip = parts.guard.review(wait)
        if steps_to_skip is not None:
            self._roll_back(steps_to_skip)
        if parts.mesh.is_main:
            parts.guard.write_repeat_file(parts.folder)
        return steps_to_skip is not None

    def _roll_back(self, steps_to_skip: range) -> None:
        """Restores a checkpoint from before `steps_to_skip`, whose updates will then be skipped."""
        parts = self._parts
        first = steps_to_skip[0]
        last = steps_to_skip[-1]
        parts.watchdog.heartbeat.enter_phase("save")
        self._loader.close()
        checkpoint = parts.checkpoints.roll_back_before(first)
        parts.run_logger.rewind(checkpoint.step)
        parts.run_logger.log_event(
            "rollback", last, to=checkpoint.step, passed_over=list(steps_to_skip)
        )
        log.warning(
            "Going back to step %d, and passing over steps %d to %d.", checkpoint.step, first, last
        )
        parts.metrics_logger.reload_latest_records(parts.folder, checkpoint)
        self._open_batches()
        parts.metrics_logger.start_clock()

    def _try_to_evaluate(self, step: Step) -> bool:
        """Evaluates, and returns False if a request to stop cut that short.

        If the evaluation is cut short, or fails on all ranks, the step is saved, and a resume
        evaluates it.
        """

        def stop_if_requested(batch_number: int) -> None:
            if not self.was_left and batch_number % _VALIDATION_BATCHES_BETWEEN_STOP_CHECKS == 0:
                self._stop_request = self._agree_on_stop_request()
                if self._stop_request:
                    raise _EvaluationInterrupted

        try:
            self._evaluate(stop_if_requested)
        except _EvaluationInterrupted:
            self._save(step.number, wait=True, evaluation_failed=True)
            return False
        except Exception:
            # Only the evaluation has failed, so the trained state is worth saving. A save needs
            # every rank, and so is made only if the evaluation has failed on all of them.
            self._parts.watchdog.heartbeat.enter_phase("save")
            if self._parts.checkpoints.try_barrier(_FAILURE_TIMEOUT_SECONDS):
                self._save(step.number, wait=True, evaluation_failed=True)
            raise
        return True

    def _evaluate(self, before_batch: Callable[[int], None] | None = None) -> None:
        """Logs this step's validation records, which `Step.evaluate` may have computed already."""
        parts = self._parts
        parts.watchdog.heartbeat.enter_phase("evaluate")
        has_validation = parts.trainer.data.has_validation
        records = parts.metrics_logger.evaluate(before_batch) if has_validation else []
        parts.metrics_logger.log_validation(records)
        self._use_validation(parts.trainer.finished_steps)

    def _use_validation(self, step: int) -> None:
        """Gives a step's evaluation to the schedules, to `stop` and to the checkpoint manager."""
        parts = self._parts
        if parts.trainer.data.has_validation:
            metrics = flatten_evaluation(parts.metrics_logger.validation_records_at(step))
            parts.trainer.record_validation(metrics)
            parts.checkpoints.record_validation(step, metrics)

    def _save(self, number: int, wait: bool, evaluation_failed: bool = False) -> None:
        self._parts.watchdog.heartbeat.enter_phase("save")
        self._parts.checkpoints.save(number, wait, evaluation_failed)

    def _is_stop_requested(self, step: Step) -> bool:
        """Returns whether a signal or `timeout.run` asks for a stop before the last step.

        With several ranks, each adds its own request to the all-reduce of every update. So all
        ranks learn of a request at the same step, even if only one got the signal. The guard holds
        the sum of those votes, because it is the guard that reads each update from the device.
        """
        parts = self._parts
        is_requested = parts.guard.has_stop_vote
        if parts.mesh.size == 1 and parts.stop_listener.stop_requested():
            is_requested = True
        return is_requested and step.number < step.steps

    def _agree_on_stop_request(self) -> int:
        """Returns one of the ranks' requests to stop, the same on all ranks, or `NO_STOP`."""
        requests = self._parts.mesh.all_gather_object(self._parts.stop_listener.stop_requested())
        return max(filter(None, requests), default=stopping.NO_STOP)

    def _finish(self) -> None:
        """Ends the run as stopped, after a stop request or an early `break`, or as finished."""
        parts = self._parts
        if self.was_left and self._has_steps_left():
            parts.checkpoints.save(parts.trainer.finished_steps, wait=True)
            self._log_stop("break")
            return
        parts.watchdog.heartbeat.enter_phase("finish")
        if self._stop_request:
            self._log_stop(stopping.describe_request(self._stop_request))
            stopping.raise_if_signal(self._stop_request)
            return
        self._complete()
        self.is_finished = True

    def _log_stop(self, reason: str) -> None:
        number = self._parts.trainer.finished_steps
        self._parts.run_logger.log_event("stop", number, reason=reason)
        cause = "" if reason == "break" else f" by {reason}"
        log.info("Stopped%s at step %d, and saved. The same command resumes.", cause, number)

    def _complete(self) -> None:
        """Calls the task's `finish` and marks the run as finished, unless it is marked already."""
        parts = self._parts
        trainer = parts.trainer
        folder = parts.folder
        checkpoint = parts.checkpoints.resume.checkpoint
        if checkpoint is not None and checkpoint.step == trainer.finished_steps:
            if not self._reopen_run_with_no_steps_left(checkpoint):
                return
        else:
            parts.guard.refuse_if_mostly_skipped()
        parts.metrics_logger.log(trainer.call_task_hook("finish"))
        if parts.mesh.is_main:
            folder.update_progress(finished=True)
        parts.run_logger.log_event("finish", trainer.finished_steps)
        stop = parts.settings.stop
        if stop and trainer.ended_early and trainer.ended_early["by"] == "stop":
            log.info("%s has had no new best in %d evaluations.", stop.metric, stop.patience)
        log.info("Finished. The run is in %s", folder.path)

    def _reopen_run_with_no_steps_left(self, checkpoint: Checkpoint) -> bool:
        """Takes over a run that resumed at its last step, or returns False if it is finished.

        A run is left unfinished if it is killed between its last save and the end of the task's
        `finish`.
        """
        parts = self._parts
        folder = parts.folder
        mesh = parts.mesh
        if self._has_folder:  # The evaluation that was owed has finished the run.
            return True
        if not checkpoint.metadata["evaluation_failed"]:
            parts.checkpoints.resume.refuse_changes_to_finished_run()
        parts.guard.refuse_if_mostly_skipped()
        is_open = mesh.is_main and folder.contains_run() and not folder.read_progress().finished
        if mesh.broadcast_object(is_open) and checkpoint.step == checkpoint.metadata["steps"]:
            self._take_over_folder()
            return True
        ended = parts.trainer.ended_early
        log.info(
            "The run in %s is already finished, at step %d. Raise %s to extend it, "
            "or add --overwrite to start anew.",
            folder.path,
            checkpoint.step,
            "stop.patience" if ended and ended["by"] == "stop" else "steps",
        )
        return False
