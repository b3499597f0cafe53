"""Decides when to save, and which checkpoints to keep.

Takes a live run back to a checkpoint, and records how to repeat what the guard decided.
"""

import bisect
import functools
import logging
import math
import time
from collections.abc import Collection, Mapping
from typing import Any

from oarlock.checkpoint.manifest import CorruptCheckpoint
from oarlock.checkpoint.reader import Checkpoint, open_on_all_ranks
from oarlock.checkpoint.run_state import RunState
from oarlock.checkpoint.storage import CheckpointStore
from oarlock.checkpoint.writer import AsyncWriter
from oarlock.distributed.mesh import Mesh
from oarlock.engine.trainer import Trainer
from oarlock.errors import Diverged, suggest
from oarlock.io.atomic import sync_file, write_atomically
from oarlock.settings import Settings, schema
from oarlock.settings.reading.formats import dump_yaml
from oarlock.tracking.run_folder import RunFolder

log = logging.getLogger(__name__)

_MOST_STEPS_UNCHECKED = 100


class _Timer:
    """Ranks go by the first one's clock. They ask it only as often as they may be due."""

    def __init__(self, minutes: float, mesh: Mesh) -> None:
        self._seconds = minutes * 60
        self._mesh = mesh
        self._started = self._asked = time.monotonic()
        self._wait = self._waited = 1

    def restart(self) -> None:
        self._started = time.monotonic()
        self._wait = self._waited + 1

    def is_due(self) -> bool:
        """Call it once a step."""
        if self._waited < self._wait:
            self._waited += 1
            return False
        now = time.monotonic()
        left = self._started + self._seconds - now
        pace = (now - self._asked) / self._waited
        steps = min(left / 2 / max(pace, 1e-6), 2 * self._waited, _MOST_STEPS_UNCHECKED)
        is_due, self._wait = self._mesh.broadcast_object((left <= 0, max(1, int(steps))))
        self._asked = now
        self._waited = 1
        return is_due


class CheckpointManager:
    def __init__(
        self,
        settings: schema.CheckpointConfig,
        mesh: Mesh,
        folder: RunFolder,
        store: CheckpointStore,
        state: RunState,
    ) -> None:
        self._settings = settings
        self._folder = folder
        self._store = store
        self._state = state
        self.saver = AsyncWriter(mesh)
        self._timer = _Timer(settings.minutes, mesh) if settings.minutes else None
        self._metric = settings.keep_lowest or settings.keep_highest
        self._best: dict[str, Any] | None = None
        self._bests: list[int] = []
        self._for_good = set(settings.keep_steps)
        self._damaged: set[int] = set()
        self._saved: int | None = None
        self._stored: list[int] = []

    def continue_from(self, run: Mapping[str, Any], damaged: Collection[int]) -> None:
        self._note_saved(run["step"])
        self._damaged = set(damaged)
        self._bests = [best for best in self._bests if best <= run["step"]]
        self._for_good |= set(run["kept_steps"])
        best = run["best"]
        is_lowest = self._settings.keep_lowest is not None
        if (
            best
            and self._metric
            and (best["metric"], best["is_lowest"]) != (self._metric, is_lowest)
        ):
            self._for_good.add(best["step"])
        else:
            self._best = best

    def _note_saved(self, step: int) -> None:
        self._saved = step
        if not self._state.guard.in_a_row:
            self._state.guard.sound_checkpoint = step

    def note_validation(self, record: Mapping[str, Any]) -> None:
        if self._metric is None:
            return
        value = record.get(self._metric)
        is_lowest = self._settings.keep_lowest is not None
        if not isinstance(value, int | float):
            hint = suggest(self._metric, [name for name in record if name not in ("step", "split")])
            log.warning(
                "No best checkpoint is kept: validation gave no '%s'. %s", self._metric, hint
            )
        elif math.isfinite(value):
            before = self._best["value"] if self._best else None
            if before is None or (value < before if is_lowest else value > before):
                self._best = {"metric": self._metric, "is_lowest": is_lowest}
                self._best |= {"step": record["step"], "value": value}

    def is_due(self, step: int) -> bool:
        """Apart from the period in steps."""
        self.saver.raise_if_failed()
        is_time = self._timer is not None and step > 0 and self._timer.is_due()
        return is_time or step in self._for_good

    def is_best(self, step: int) -> bool:
        return step == (self._best or {}).get("step")

    def save(self, step: int, wait: bool = False, evaluation_failed: bool = False) -> None:
        if step == self._saved:
            if wait:
                self.saver.wait()
            return
        kept = sorted(kept for kept in self._for_good if kept <= step)
        snapshot = self._state.capture(
            best=self._best, kept_steps=kept, evaluation_failed=evaluation_failed
        )
        # A run that is diverging would prune all that it could go back to.
        spared = None if self._state.guard.in_a_row else {*kept, *self._recent_bests(step)}
        self._damaged.discard(step)
        after_commit = functools.partial(self._prune, step, spared, set(self._damaged))
        before_commit = functools.partial(sync_file, self._folder.metrics)
        self.saver.save(self._store, step, snapshot, wait, before_commit, after_commit, self._saved)
        self._note_saved(step)
        if self._timer:
            self._timer.restart()

    def _recent_bests(self, step: int) -> list[int]:
        """The best step, and those that a rollback would make the best again."""
        if self._best and self._best["step"] not in self._bests:
            self._bests.append(self._best["step"])
        oldest = step - (self._state.guard.reach or 0)
        del self._bests[: max(0, sum(best <= oldest for best in self._bests) - 1)]
        return self._bests

    def _prune(self, newest: int, spared: set[int] | None, damaged: set[int]) -> None:
        """By step, never by file time. A damaged checkpoint does not count as one that is kept."""
        self._folder.update_progress(saved=newest)
        self._folder.append_event("checkpoint", newest)
        log.debug("Saved step %d", newest)
        # A run may keep thousands, in a bucket, so they are listed only when one may have to go.
        if self._stored:
            self._stored.append(newest)
        if spared is None or (self._stored and not self._surplus(newest, spared, damaged)):
            return
        self._stored = self._store.steps()  # The user may have moved some away.
        for step in self._surplus(newest, spared, damaged):
            self._store.remove(step)
            self._stored.remove(step)

    def _surplus(self, newest: int, spared: set[int], damaged: set[int]) -> list[int]:
        steps = sorted({*self._stored, newest})
        reach = self._state.guard.reach
        whole = [step for step in steps if step <= newest and step not in damaged]
        oldest = whole[-self._settings.keep :][0]
        if reach:
            oldest = min(oldest, whole[max(0, bisect.bisect_right(whole, newest - reach) - 1)])
        return [step for step in steps[: steps.index(oldest)] if step not in spared]

    def remove_after(self, step: int) -> None:
        """The newest first, so that a run that is killed meanwhile has an earlier state left."""
        self._folder.update_progress(saved=step)
        self._stored = []
        for later in reversed([later for later in self._store.steps() if later > step]):
            self._store.remove(later)


_MARK = b"# Repeats this run, with the decisions of its guard.\n"


def restore_before(
    first: int, trainer: Trainer, state: RunState, store: CheckpointStore
) -> Checkpoint:
    """Which checkpoint it is changes nothing: the steps up to `first` come out as they did."""
    mesh = trainer.mesh
    for step in reversed([step for step in mesh.run_on_main(store.steps) if step < first]):
        try:
            checkpoint = open_on_all_ranks(store, step, mesh)
            trainer.forget()
            state.restore(checkpoint)
            return checkpoint
        except CorruptCheckpoint as error:
            log.warning("%s", error)
    raise Diverged(
        f"guard.rollback: the run has to go back to before step {first}, but {store.location} has "
        "no whole checkpoint that early. Lower guard.rollback, or take it out."
    )


def write_repeat(folder: RunFolder, settings: Settings, decided: set[int]) -> None:
    """Settings that make the same decisions, even where rounding would tip one."""
    file = folder.path / "repeat.yaml"
    if file.exists() and not file.read_bytes().startswith(_MARK):
        if decided:
            log.warning("%s is not the run's, so events.jsonl alone has the decisions.", file)
        return
    if not decided:
        file.unlink(missing_ok=True)
        return
    given = settings.guard
    guard = type(given)(
        most_skipped=given.most_skipped, pass_over=sorted({*given.pass_over, *decided})
    )
    tree = {"extends": folder.settings.name, "guard": guard.model_dump()}
    write_atomically(file, _MARK + dump_yaml(tree).encode())
