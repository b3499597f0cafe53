"""Guards a run against divergence: it counts skipped updates, and rolls back or gives up.

Whether an update is skipped is decided earlier and on the device, by `optim.skip_step`, so that a
step never waits for the host. The guard reads those decisions afterwards.
"""

import collections
import logging
import math
from typing import Literal

import torch
from torch import Tensor

from oarlock.checkpoint.metadata import GuardMetadata
from oarlock.distributed import scalars
from oarlock.engine.trainer import Trainer
from oarlock.errors import Diverged
from oarlock.io.atomic import write_atomically
from oarlock.optim.optimizer import UpdateResult
from oarlock.settings.reading.formats import dump_yaml
from oarlock.settings.schema.monitoring import GuardConfig
from oarlock.tracking.run_folder import RunFolder
from oarlock.tracking.run_logger import RunLogger

log = logging.getLogger(__name__)

SkipReason = Literal["passed over", "spike", "overflow", "not finite"]

# This many halvings take the fp16 loss scale from its default to its minimum.
_MAX_OVERFLOWS = 40
_ADVICE = (
    "`oarlock samples TARGET --step N` shows a step's samples. If they are sound, lower the "
    "learning rate, or set clip or guard.rollback."
)
_REPEAT_FILE_HEADER = b"# Repeats this run, with the decisions of its guard.\n"


class _PendingStep:
    """The results of a step's updates, while they are copied from the device to the host."""

    def __init__(self, step: int, positions: range, updates: list[UpdateResult]) -> None:
        self.step = step
        self.positions = positions
        values = [
            value
            for update in updates
            for value in (update.loss_total, update.grad_norm, update.skipped, update.stop_votes)
        ]
        self._values: Tensor | list[scalars.Scalar] = values
        self._copied = None
        if isinstance(values[0], Tensor):
            device = values[0].device
            self._values = scalars.stack(values, device).to("cpu", non_blocking=True)
            if device.type != "cpu":
                self._copied = torch.Event(device)
                self._copied.record()

    def wait(self) -> list[float]:
        """Returns the loss total, the gradient norm, whether it was skipped, and the stop votes.

        Of several updates it returns the first that was skipped, with the votes of the last.
        """
        if self._copied is not None:
            self._copied.synchronize()
        values = self._values.tolist() if isinstance(self._values, Tensor) else self._values
        starts = range(0, len(values), 4)
        start = next((start for start in starts if values[start + 2]), 0)
        return list(map(float, [*values[start : start + 3], values[-1]]))


class Guard:
    """Reviews each update. All ranks see the same loss and norm, so they all decide alike.

    Attributes:
        skipped_in_a_row: The number of updates that were skipped since the last good one.
        last_good_checkpoint: The step of the newest checkpoint that was saved while
            `skipped_in_a_row` was 0.
        rollback_reach: How many steps back a rollback may have to go, if the run can roll back.
        has_stop_vote: Whether any rank has asked to stop, after a signal or `timeout.run`. Each
            update's all-reduce carries these requests.
    """

    def __init__(self, trainer: Trainer, run_logger: RunLogger) -> None:
        config = trainer.settings.guard
        self.skipped_in_a_row = 0
        self.last_good_checkpoint: int | None = None
        self.rollback_reach = config.rollback + config.most_skipped if config.rollback else None
        self.has_stop_vote = False
        self._trainer = trainer
        self._run_logger = run_logger
        self._config = config
        self._pending: collections.deque[_PendingStep] = collections.deque()
        # On a GPU the review lags one step behind, so that the device never runs out of work.
        self._lag = 0 if scalars.is_free_to_read(trainer.mesh.device) else 1
        self._rollbacks = 0
        self._skip_counts = {"all": 0, "overflow": 0}
        # `_decided_steps` has the steps that were skipped by a judgment, for a spike in the
        # gradient norm or in a rollback, and not merely for being non-finite. `_rolled_back_steps`
        # has only those of rollbacks.
        self._decided_steps: set[int] = set()
        self._rolled_back_steps: set[int] = set()
        self._decisions_in_file: int | None = None

    def state_dict(self) -> GuardMetadata:
        """Returns the counts of skips and rollbacks, and the steps that the guard chose to skip."""
        return {
            "in_a_row": self.skipped_in_a_row,
            "rollbacks": self._rollbacks,
            "decided": sorted(self._decided_steps),
            "rolled_over": sorted(self._rolled_back_steps),
            "skips": dict(self._skip_counts),
        }

    def load_state_dict(self, state: GuardMetadata) -> None:
        """Loads the counts, and adds the saved steps to skip to those that are already known.

        They are added and not replaced, because a rollback loads a checkpoint that is older than
        the decision to roll back, and must not forget which steps to skip.
        """
        self._pending.clear()
        self.skipped_in_a_row = state["in_a_row"]
        self._skip_counts = dict(state.get("skips", {"all": 0, "overflow": 0}))
        self._rollbacks = max(self._rollbacks, state["rollbacks"])
        self._decided_steps.update(state["decided"])
        self._rolled_back_steps.update(state["rolled_over"])
        for optimizer in self._trainer.optimizers.values():
            optimizer.skip_policy.steps_to_skip |= self._rolled_back_steps

    def observe(self, updates: list[UpdateResult]) -> None:
        """Starts to copy the result of the step just finished to the host, without waiting."""
        trainer = self._trainer
        positions = range(trainer.position - trainer.data.batch_split.size, trainer.position)
        self._pending.append(_PendingStep(trainer.finished_steps, positions, updates))

    def review(self, wait: bool) -> range | None:
        """Reviews the observed updates, and returns the steps to skip if the run must roll back.

        On a GPU the newest update is left for the next review, unless `wait` is true.

        Raises:
            Diverged: If too many updates in a row were skipped, and no rollback is left.
        """
        while len(self._pending) > (0 if wait else self._lag):
            update = self._pending.popleft()
            loss, norm, skipped, stop_votes = update.wait()
            self.has_stop_vote |= stop_votes > 0
            if not skipped:
                self.skipped_in_a_row = 0
            elif steps_to_skip := self._handle_skip(update.step, update.positions, loss, norm):
                return steps_to_skip
        return None

    def _handle_skip(self, step: int, positions: range, loss: float, norm: float) -> range | None:
        """Logs and counts a skipped update. Returns the steps to skip if the run must roll back."""
        config = self._config
        reason = self._why_skipped(step, loss, norm)
        self._run_logger.log_event(
            "skipped",
            step,
            reason=reason,
            positions=[positions.start, positions.stop],
            grad_norm=norm if math.isfinite(norm) else None,
        )
        if reason == "passed over":
            return None
        cause = {
            "spike": f"its gradient norm of {norm:.4g} is over {config.spike}x the usual one",
            "overflow": "its gradient overflowed, so the loss scale is halved",
            "not finite": f"its {'gradient' if math.isfinite(loss) else 'loss'} is not finite",
        }[reason]
        log.log(
            logging.INFO if reason == "overflow" else logging.WARNING,
            "Step %d is skipped: %s. It had the samples at positions %d to %d.",
            step,
            cause,
            positions[0],
            positions[-1],
        )
        self.skipped_in_a_row += 1
        self._skip_counts["all"] += 1
        limit = config.most_skipped
        if reason == "overflow":
            self._skip_counts["overflow"] += 1
            limit += _MAX_OVERFLOWS
        elif reason == "spike":
            self._decided_steps.add(step)
        is_too_many = self.skipped_in_a_row >= limit
        if config.rollback and (is_too_many or reason == "spike"):
            return self._plan_rollback(step, config.rollback)
        if is_too_many:
            raise Diverged(
                f"The run has stopped at step {step}, after {self.skipped_in_a_row} skipped "
                f"updates in a row (guard.most_skipped). In the last, {cause}.\n"
                f"{self._advice(step - self.skipped_in_a_row + 1)}"
            )
        return None

    def _why_skipped(self, step: int, loss: float, norm: float) -> SkipReason:
        if step in self._config.pass_over or step in self._rolled_back_steps:
            return "passed over"
        if math.isfinite(norm):
            return "spike"
        is_loss_scaled = self._trainer.settings.precision == "fp16"
        return "overflow" if is_loss_scaled and math.isfinite(loss) else "not finite"

    def _plan_rollback(self, step: int, length: int) -> range:
        """Records a rollback that `step` has caused, and returns the steps whose updates it skips.

        They are the `length` steps that end with the first bad one, and all later ones up to
        `step`. With `length=3` and bad updates at steps 10 and 11, they are steps 8 to 11.
        """
        first_bad_step = step - min(self.skipped_in_a_row, self._config.most_skipped) + 1
        if self._rollbacks >= self._config.most_rollbacks:
            raise Diverged(
                f"The run has stopped at step {step}, after {self._rollbacks} rollbacks "
                f"(guard.most_rollbacks).\n{self._advice(first_bad_step)}"
            )
        steps_to_skip = range(max(1, first_bad_step - length + 1), step + 1)
        self._rollbacks += 1
        self._decided_steps.update(steps_to_skip)
        self._rolled_back_steps.update(steps_to_skip)
        return steps_to_skip

    def _advice(self, first_bad_step: int) -> str:
        text = f"The trouble began at step {first_bad_step}. "
        saved_step = self.last_good_checkpoint
        if saved_step is not None and saved_step < first_bad_step:
            text += f"The checkpoint of step {saved_step} is from before it. "
        return text + _ADVICE

    def refuse_if_mostly_skipped(self) -> None:
        """Raises `Diverged` at the end of a run in which most updates were skipped.

        Overflows count only if no update was made at all, because a short run in fp16 may spend
        many steps on finding its loss scale.
        """
        steps = self._trainer.finished_steps
        skipped = self._skip_counts["all"]
        if skipped == steps or 2 * (skipped - self._skip_counts["overflow"]) > steps:
            raise Diverged(
                f"The run has ended, but {skipped} of its {steps} updates were skipped, so it has "
                f"hardly trained. events.jsonl gives the cause of each. {_ADVICE}"
            )

    def write_repeat_file(self, folder: RunFolder) -> None:
        """Updates `repeat.yaml` if the guard has chosen to skip more steps.

        That file has settings for repeating the run. They list those steps under `guard.pass_over`,
        so a repeat skips the same ones even if rounding puts a norm on the other side of the spike
        threshold. Only the first rank calls this.
        """
        if len(self._decided_steps) == self._decisions_in_file:
            return
        self._decisions_in_file = len(self._decided_steps)
        file = folder.path / "repeat.yaml"
        if file.exists() and not file.read_bytes().startswith(_REPEAT_FILE_HEADER):
            if self._decided_steps:
                log.warning("%s is not the run's, so events.jsonl alone has the decisions.", file)
            return
        if not self._decided_steps:
            file.unlink(missing_ok=True)
            return
        pass_over = sorted({*self._config.pass_over, *self._decided_steps})
        config = GuardConfig(most_skipped=self._config.most_skipped, pass_over=pass_over)
        tree = {"extends": folder.settings.name, "guard": config.model_dump()}
        write_atomically(file, _REPEAT_FILE_HEADER + dump_yaml(tree).encode())
