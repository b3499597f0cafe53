"""Reads on the host what became of each update, and decides whether the run can go on."""

import collections
import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from oarlock.distributed import scalars
from oarlock.engine.trainer import Trainer
from oarlock.errors import Diverged
from oarlock.optim.optimizer import UpdateResult
from oarlock.tracking.run_logger import RunLogger

log = logging.getLogger(__name__)

# As many halvings as take a loss scale from its default to its least.
_MOST_OVERFLOWS = 40
_ADVICE = (
    "`oarlock samples TARGET --step N` shows a step's samples. If they are sound, lower the "
    "learning rate, or set clip or guard.rollback."
)


class _Readout:
    """An update's figures on their way to the host."""

    def __init__(self, step: int, positions: range, update: UpdateResult) -> None:
        self.step = step
        self.positions = positions
        self._figures: Any = [
            update.loss_total,
            update.grad_norm,
            update.skipped,
            update.stop_votes,
        ]
        self._arrival = None
        if isinstance(update.loss_total, Tensor):
            device = update.loss_total.device
            self._figures = scalars.stack(self._figures, device).to("cpu", non_blocking=True)
            if device.type != "cpu":
                self._arrival = torch.Event(device)
                self._arrival.record()

    def read(self) -> list[float]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._figures.tolist() if isinstance(self._figures, Tensor) else self._figures


class Guard:
    """All ranks read the same figures, so they decide alike."""

    def __init__(self, trainer: Trainer, recorder: RunLogger) -> None:
        self._trainer = trainer
        self._recorder = recorder
        self._settings = trainer.settings.guard
        self._pending: collections.deque[_Readout] = collections.deque()
        # An accelerator is asked about the step before, so that it never runs out of work.
        self._lag = 0 if scalars.is_free_to_read(trainer.mesh.device) else 1
        self.in_a_row = self._rollbacks = 0
        self._skips = {"all": 0, "overflow": 0}
        self.sound_checkpoint: int | None = None
        """The last step that was saved after a good update."""
        self.decided: set[int] = set()
        """The steps whose updates it has left out, though they were finite."""
        self._rolled_over: set[int] = set()
        self.is_asked_to_stop = False

    @property
    def reach(self) -> int | None:
        """A rollback may need the state of this many steps ago."""
        return self._settings.rollback and self._settings.rollback + self._settings.most_skipped

    def state(self) -> dict[str, Any]:
        lists = {"decided": sorted(self.decided), "rolled_over": sorted(self._rolled_over)}
        skips = {"skips": dict(self._skips)}
        return {"in_a_row": self.in_a_row, "rollbacks": self._rollbacks, **lists} | skips

    def load(self, state: Mapping[str, Any]) -> None:
        """Adds to its decisions, because a rollback loads a state from before some of them."""
        self._pending.clear()
        self.in_a_row = state["in_a_row"]
        self._skips = dict(state.get("skips", {"all": 0, "overflow": 0}))
        self._rollbacks = max(self._rollbacks, state["rollbacks"])
        self.decided.update(state["decided"])
        self._rolled_over.update(state["rolled_over"])
        self._trainer.optimizer.skip_policy.steps_to_skip |= self._rolled_over

    def note(self, update: UpdateResult) -> None:
        trainer = self._trainer
        positions = range(trainer.position - trainer.data.batch_split.size, trainer.position)
        self._pending.append(_Readout(trainer.finished_steps, positions, update))

    def review(self, up_to_now: bool) -> range | None:
        """The steps to pass over, if the run has to roll back."""
        while len(self._pending) > (0 if up_to_now else self._lag):
            readout = self._pending.popleft()
            loss, norm, skipped, votes = readout.read()
            self.is_asked_to_stop |= votes > 0
            if not skipped:
                self.in_a_row = 0
            elif rollback := self._skipped(readout.step, readout.positions, loss, norm):
                return rollback
        return None

    def _skipped(self, step: int, positions: range, loss: float, norm: float) -> range | None:
        settings = self._settings
        reason = self._reason(step, loss, norm)
        bounds = [positions.start, positions.stop]
        shown = norm if math.isfinite(norm) else None
        self._recorder.log_event("skipped", step, reason=reason, positions=bounds, grad_norm=shown)
        if reason == "passed over":
            return None
        causes = {
            "spike": f"its gradient norm of {norm:.4g} is over {settings.spike}x the usual one",
            "overflow": "its gradient overflowed, so the loss scale is halved",
            "not finite": f"its {'gradient' if math.isfinite(loss) else 'loss'} is not finite",
        }
        log.log(
            logging.INFO if reason == "overflow" else logging.WARNING,
            "Step %d is skipped: %s. It had the samples at positions %d to %d.",
            *(step, causes[reason], positions[0], positions[-1]),
        )
        self.in_a_row += 1
        self._skips["all"] += 1
        self._skips["overflow"] += reason == "overflow"
        if reason == "spike":
            self.decided.add(step)
        allowed = settings.most_skipped + (_MOST_OVERFLOWS if reason == "overflow" else 0)
        is_too_many = self.in_a_row >= allowed
        if settings.rollback and (is_too_many or reason == "spike"):
            return self._rollback(step, settings.rollback)
        if is_too_many:
            raise Diverged(
                f"The run has stopped at step {step}, after {self.in_a_row} skipped updates in a "
                f"row (guard.most_skipped). In the last, {causes[reason]}.\n"
                f"{self._advice(step - self.in_a_row + 1)}"
            )
        return None

    def _reason(self, step: int, loss: float, norm: float) -> str:
        if step in self._trainer.optimizer.skip_policy.steps_to_skip:
            return "passed over"
        if math.isfinite(norm):
            return "spike"
        is_scaled = self._trainer.settings.precision == "fp16"
        return "overflow" if is_scaled and math.isfinite(loss) else "not finite"

    def _rollback(self, step: int, length: int) -> range:
        first_bad = step - min(self.in_a_row, self._settings.most_skipped) + 1
        if self._rollbacks >= self._settings.most_rollbacks:
            raise Diverged(
                f"The run has stopped at step {step}, after {self._rollbacks} rollbacks "
                f"(guard.most_rollbacks).\n{self._advice(first_bad)}"
            )
        steps = range(max(1, first_bad - length + 1), step + 1)
        self._rollbacks += 1
        self.decided.update(steps)
        self._rolled_over.update(steps)
        return steps

    def refuse_if_mostly_skipped(self) -> None:
        """At the end. A short run in fp16 may spend many steps on finding its loss scale."""
        steps = self._trainer.finished_steps
        skipped = self._skips["all"]
        if skipped == steps or 2 * (skipped - self._skips["overflow"]) > steps:
            raise Diverged(
                f"The run has ended, but {skipped} of its {steps} updates were skipped, so it has "
                f"hardly trained. events.jsonl gives the cause of each. {_ADVICE}"
            )

    def _advice(self, first_bad: int) -> str:
        saved = self.sound_checkpoint
        is_saved = saved is not None and saved < first_bad
        before = f"The checkpoint of step {saved} is from before it. " if is_saved else ""
        return f"The trouble began at step {first_bad}. {before}{_ADVICE}"
