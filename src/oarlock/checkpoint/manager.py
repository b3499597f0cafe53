"""The training loop's interface to checkpoints: it resumes, saves, rolls back and exports.

A save goes from `CheckpointManager.save` to `writer.AsyncWriter`, which commits the checkpoint once
every rank has written its file.
"""

import functools
import logging
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from oarlock.checkpoint.export import export_live_model
from oarlock.checkpoint.manifest import CorruptCheckpoint
from oarlock.checkpoint.ownership import take_over_folder
from oarlock.checkpoint.reader import Checkpoint, open_on_all_ranks
from oarlock.checkpoint.resume import ResumePoint
from oarlock.checkpoint.retention import RetentionPolicy
from oarlock.checkpoint.run_state import RunState
from oarlock.checkpoint.saved_facts import save_facts
from oarlock.checkpoint.storage import CheckpointStore
from oarlock.checkpoint.writer import AsyncWriter
from oarlock.distributed.mesh import Mesh
from oarlock.errors import Diverged
from oarlock.io.atomic import sync_file
from oarlock.tracking.run_folder import RunFolder

log = logging.getLogger(__name__)

_MAX_STEPS_BETWEEN_CLOCK_CHECKS = 100
_LAST_WRITE_TIMEOUT_SECONDS = 300


class CheckpointManager:
    """Decides when a run saves, and does the saving and restoring.

    All ranks call each method together, unless its docstring says otherwise.

    Attributes:
        resume: The checkpoint that the run continues from, and the checks that it may do so.
    """

    def __init__(
        self, state: RunState, folder: RunFolder, store: CheckpointStore, resume: ResumePoint
    ) -> None:
        self.resume = resume
        self._state = state
        self._folder = folder
        self._store = store
        self._settings = state.trainer.settings
        self._mesh = state.trainer.mesh
        config = self._settings.checkpoint
        self._period = config.every
        self._timer: _SaveTimer | None = None
        self._retention = RetentionPolicy(config, store, state.guard.rollback_reach)
        self._writer = AsyncWriter(self._mesh)
        self._last_saved_step: int | None = None
        self._corrupt_steps: set[int] = set()
        self._is_save_requested = False

    def restore(self) -> Checkpoint | None:
        """Restores the run from its newest intact checkpoint, if it has one, and returns that."""
        self.resume.restore(self._state)
        if self.resume.checkpoint is not None:
            self._continue_from(self.resume.checkpoint, self.resume.corrupt)
        # The timer starts only now, so that a slow restore does not count toward its first period.
        if minutes := self._settings.checkpoint.minutes:
            self._timer = _SaveTimer(minutes, self._mesh)
        return self.resume.checkpoint

    def _continue_from(self, checkpoint: Checkpoint, corrupt_steps: Collection[int]) -> None:
        self._note_saved(checkpoint.step)
        self._corrupt_steps = set(corrupt_steps)
        self._retention.load_state_dict(checkpoint.metadata, checkpoint.step)

    def take_over_folder(self, facts: Mapping[str, Any], tokenizer: Any) -> None:
        """Readies the run folder and the store for training. Only the first rank calls this.

        The dataset's `facts` and a `transformers` model's `tokenizer` are saved in the folder, so
        that the run can be exported without its data.
        """
        checkpoint = self.resume.checkpoint
        take_over_folder(
            self._folder,
            self._store,
            self._settings,
            resumed_at=checkpoint.step if checkpoint else None,
            data_ranks=self._mesh.layout.data_ranks,
            overwrite=self.resume.overwrite,
        )
        save_facts(self._folder, self._settings, facts, tokenizer)

    def request_save(self) -> None:
        """Makes a checkpoint due after the current step."""
        self._is_save_requested = True

    def is_due(self, step: int, is_last: bool = False) -> bool:
        """Returns whether to save after `step`. Call it exactly once for each step.

        Each call advances the timer for `checkpoint.minutes`, and consumes a `request_save`. It
        also raises the error of an earlier save that has failed in the background.
        """
        self._writer.raise_if_failed()
        if step == 0:
            # A rollback to the first steps needs the state before any training.
            return self._retention.is_permanent(0) or bool(self._state.guard.rollback_reach)
        is_time = self._timer is not None and self._timer.is_due()
        is_periodic = self._period is not None and step % self._period == 0
        is_requested = self._is_save_requested
        self._is_save_requested = False
        is_permanent = self._retention.is_permanent(step)
        return is_last or is_time or is_periodic or is_requested or is_permanent

    def record_validation(self, step: int, record: Mapping[str, object]) -> None:
        """Takes a validation record into account for `checkpoint.keep_lowest` or `keep_highest`."""
        self._retention.record_validation(step, record)

    def is_best(self, step: int) -> bool:
        """Returns whether `step` has the best validation record so far, and so has to be saved."""
        return self._retention.is_best(step)

    def save(self, step: int, wait: bool = False, evaluation_failed: bool = False) -> None:
        """Saves the run's present state as the checkpoint of `step`, unless it is saved already.

        Args:
            step: The number of finished steps.
            wait: Whether to return only once the checkpoint is committed. Otherwise the state is
                copied, and is written in the background while training goes on.
            evaluation_failed: Whether a resume has to repeat this step's evaluation.
        """
        if step == self._last_saved_step:
            if wait:
                self._writer.wait()
            return
        snapshot = self._state.snapshot(self._retention.state_dict(step), evaluation_failed)
        # While updates are being skipped, no checkpoint is deleted. The run may be diverging, and
        # the older checkpoints may be the only good ones.
        is_diverging = self._state.guard.skipped_in_a_row > 0
        protected = None if is_diverging else self._retention.protected_steps(step)
        self._corrupt_steps.discard(step)
        corrupt = set(self._corrupt_steps)
        self._writer.save(
            self._store,
            step,
            snapshot,
            wait,
            before_commit=functools.partial(sync_file, self._folder.metrics),
            after_commit=functools.partial(self._after_commit, step, protected, corrupt),
            earlier=self._last_saved_step,
        )
        self._note_saved(step)
        if self._timer:
            self._timer.restart()

    def _after_commit(self, step: int, protected: set[int] | None, corrupt: set[int]) -> None:
        """Records a new checkpoint and prunes old ones, in the first rank's writing thread."""
        self._folder.update_progress(saved=step)
        self._folder.append_event("checkpoint", step)
        log.debug("Saved step %d", step)
        self._retention.note_saved(step)
        if protected is not None:
            self._retention.prune(step, protected, corrupt)

    def _note_saved(self, step: int) -> None:
        self._last_saved_step = step
        guard = self._state.guard
        if not guard.skipped_in_a_row:
            guard.last_good_checkpoint = step

    def roll_back_before(self, step: int) -> Checkpoint:
        """Restores the newest intact checkpoint before `step`, and deletes all later ones.

        Going back further than necessary costs time but does not change the result, because the
        steps between the checkpoint and `step` are repeated exactly.
        """
        self._writer.wait()
        checkpoint = self._restore_before(step)
        self._continue_from(checkpoint, corrupt_steps=())

        def remove_later_checkpoints() -> None:
            self._folder.update_progress(saved=checkpoint.step)
            self._retention.remove_after(checkpoint.step)

        self._mesh.run_on_main(remove_later_checkpoints)
        return checkpoint

    def _restore_before(self, step: int) -> Checkpoint:
        earlier_steps = [s for s in self._mesh.run_on_main(self._store.steps) if s < step]
        for candidate in reversed(earlier_steps):
            try:
                checkpoint = open_on_all_ranks(self._store, candidate, self._mesh)
                self._state.trainer.reset_for_rollback()
                self._state.restore(checkpoint)
                return checkpoint
            except CorruptCheckpoint as error:
                log.warning("%s", error)
        raise Diverged(
            f"guard.rollback: the run has to go back to before step {step}, but "
            f"{self._store.location} has no whole checkpoint that early. Lower guard.rollback, or "
            "take it out."
        )

    def export(
        self, step: int, task: object, to: Path, dtype: torch.dtype | None, plain: bool
    ) -> None:
        """Writes the model's present weights to the folder `to`, as `Step.export` describes."""
        export_live_model(
            self._state.trainer, task, step, self._writer, self._folder, to, dtype, plain
        )

    def try_barrier(self, seconds: float) -> bool:
        """Returns whether all ranks get here in time, in which case they can save together."""
        return self._writer.try_barrier(seconds)

    def wait_on_exit(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Lets a background save finish when the run ends, as a callback for `ExitStack.push`."""
        self._writer.wait(1 if error_type is KeyboardInterrupt else _LAST_WRITE_TIMEOUT_SECONDS)


class _SaveTimer:
    """Says when `checkpoint.minutes` have passed, at the same step on all ranks.

    All ranks go by the first rank's clock, and reading it costs a broadcast. To avoid one at every
    step, each broadcast also says how many steps to wait before the next: at most half of the steps
    that fit in the time left.
    """

    def __init__(self, minutes: float, mesh: Mesh) -> None:
        self._mesh = mesh
        self._period_seconds = minutes * 60
        self._start_time = time.monotonic()
        self._last_check_time = self._start_time
        self._steps_between_checks = 1
        self._steps_since_check = 1

    def restart(self) -> None:
        """Starts a new period, after a save."""
        self._start_time = time.monotonic()
        self._steps_between_checks = self._steps_since_check + 1

    def is_due(self) -> bool:
        """Returns whether the period is over. All ranks call this once a step."""
        if self._steps_since_check < self._steps_between_checks:
            self._steps_since_check += 1
            return False
        now = time.monotonic()
        seconds_left = self._start_time + self._period_seconds - now
        seconds_per_step = (now - self._last_check_time) / self._steps_since_check
        steps_to_wait = min(
            seconds_left / 2 / max(seconds_per_step, 1e-6),
            2 * self._steps_since_check,
            _MAX_STEPS_BETWEEN_CLOCK_CHECKS,
        )
        answer = (seconds_left <= 0, max(1, int(steps_to_wait)))
        is_due, self._steps_between_checks = self._mesh.broadcast_object(answer)
        self._last_check_time = now
        self._steps_since_check = 1
        return is_due
