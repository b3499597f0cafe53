"""Decides which checkpoints to keep, and deletes the others after each save."""

import bisect
import logging
import math
from collections.abc import Mapping

from oarlock.checkpoint.metadata import BestStep, RetentionMetadata
from oarlock.checkpoint.storage import CheckpointStore
from oarlock.errors import suggest
from oarlock.optim.validation_history import metric_key
from oarlock.settings.schema import CheckpointConfig

log = logging.getLogger(__name__)


class RetentionPolicy:
    """Keeps the newest checkpoints, the best, those in `keep_steps`, and any a rollback may need.

    Args:
        config: The `checkpoint` settings.
        store: Where the checkpoints are.
        rollback_reach: How many steps back a rollback may have to go, if the run can roll back.
    """

    def __init__(
        self, config: CheckpointConfig, store: CheckpointStore, rollback_reach: int | None
    ) -> None:
        self._store = store
        self._keep_newest = config.keep
        self._rollback_reach = rollback_reach
        self._metric = config.keep_lowest or config.keep_highest
        self._is_lowest = config.keep_lowest is not None
        self._permanent_steps = set(config.keep_steps)
        self._best: BestStep | None = None
        self._recent_best_steps: list[int] = []
        # The steps that the store is known to hold. This is empty until the store has been listed.
        self._stored_steps: list[int] = []

    def state_dict(self, step: int) -> RetentionMetadata:
        """Returns the best step and the permanent steps, to be saved with `step`."""
        kept_steps = sorted(kept for kept in self._permanent_steps if kept <= step)
        return {"best": self._best, "kept_steps": kept_steps}

    def load_state_dict(self, state: RetentionMetadata, step: int) -> None:
        """Restores the best step and the permanent steps from the checkpoint of `step`.

        If `keep_lowest` or `keep_highest` has changed since then, the checkpoint that was best
        under the old setting becomes permanent, and the search for the best starts anew.
        """
        self._recent_best_steps = [best for best in self._recent_best_steps if best <= step]
        self._permanent_steps |= set(state["kept_steps"])
        best = state["best"]
        criterion = (self._metric, self._is_lowest)
        if best and self._metric and (best["metric"], best["is_lowest"]) != criterion:
            self._permanent_steps.add(best["step"])
        else:
            self._best = best

    def record_validation(self, step: int, record: Mapping[str, object]) -> None:
        """Makes `step` the best one if its validation record beats all earlier ones."""
        if self._metric is None:
            return
        value = record.get(metric_key(self._metric))
        if not isinstance(value, int | float):
            hint = suggest(self._metric, [name for name in record if name not in ("step", "split")])
            log.warning(
                "No best checkpoint is kept: validation gave no '%s'. %s", self._metric, hint
            )
        elif math.isfinite(value) and self._beats_best(value):
            self._best = BestStep(
                metric=self._metric, is_lowest=self._is_lowest, step=step, value=value
            )

    def _beats_best(self, value: float) -> bool:
        if self._best is None:
            return True
        return value < self._best["value"] if self._is_lowest else value > self._best["value"]

    def is_best(self, step: int) -> bool:
        """Returns whether `step` has the best validation record so far."""
        return self._best is not None and self._best["step"] == step

    def is_permanent(self, step: int) -> bool:
        """Returns whether `step` is to be saved and never deleted."""
        return step in self._permanent_steps

    def protected_steps(self, step: int) -> set[int]:
        """Returns the steps to keep, however old they are, once `step` is saved.

        They are the permanent steps, the best step, and the earlier best steps that a rollback
        would make the best again.
        """
        best_steps = self._recent_best_steps
        if self._best and self._best["step"] not in best_steps:
            best_steps.append(self._best["step"])
        furthest_back = step - (self._rollback_reach or 0)
        out_of_reach = sum(best <= furthest_back for best in best_steps)
        del best_steps[: max(0, out_of_reach - 1)]
        return {*self.state_dict(step)["kept_steps"], *best_steps}

    def note_saved(self, step: int) -> None:
        """Notes that the store now holds the checkpoint of `step`."""
        if self._stored_steps:
            self._stored_steps.append(step)

    def prune(self, newest: int, protected: set[int], corrupt: set[int]) -> None:
        """Deletes the checkpoints that are no longer kept. Only the first rank calls this.

        `newest` is the step that was just saved, and the `protected` steps are never deleted. The
        `corrupt` steps do not count toward `checkpoint.keep`. Age goes by step, never by file time.
        """
        # Listing a bucket with thousands of checkpoints is slow, so the store is listed only when a
        # checkpoint may have to be deleted.
        if self._stored_steps and not self._surplus_steps(newest, protected, corrupt):
            return
        self._stored_steps = self._store.steps()  # The user may have moved some away.
        for step in self._surplus_steps(newest, protected, corrupt):
            self._store.remove(step)
            self._stored_steps.remove(step)

    def _surplus_steps(self, newest: int, protected: set[int], corrupt: set[int]) -> list[int]:
        """Returns the steps to delete: the unprotected ones that are older than all needed ones.

        The newest `checkpoint.keep` intact checkpoints are needed, and so is everything back to the
        checkpoint that the furthest possible rollback would restore.
        """
        steps = sorted({*self._stored_steps, newest})
        intact = [step for step in steps if step <= newest and step not in corrupt]
        oldest_kept = intact[-self._keep_newest :][0]
        if self._rollback_reach:
            early_enough = bisect.bisect_right(intact, newest - self._rollback_reach)
            oldest_kept = min(oldest_kept, intact[max(0, early_enough - 1)])
        return [step for step in steps[: steps.index(oldest_kept)] if step not in protected]

    def remove_after(self, step: int) -> None:
        """Deletes all checkpoints later than `step`, after a rollback.

        The newest goes first, so that a run that is killed meanwhile resumes from an earlier state.
        """
        self._stored_steps = []
        for stored in reversed(self._store.steps()):
            if stored > step:
                self._store.remove(stored)
