"""`oarlock.Step`, which the loop hands to the body of the user's `for` loop."""

import contextlib
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from oarlock.checkpoint.manager import CheckpointManager
from oarlock.distributed.shards import gather_full_tensor
from oarlock.engine.metrics_logger import MetricsLogger
from oarlock.engine.trainer import Trainer, flatten_evaluation
from oarlock.optim.optimizer import UpdateResult
from oarlock.settings.schema import WeightsKind


class Step:
    """A training step whose update has been made.

    All ranks must call its methods together, except for `log`.
    """

    def __init__(
        self,
        trainer: Trainer,
        updates: list[UpdateResult],
        metrics_logger: MetricsLogger,
        checkpoints: CheckpointManager,
    ) -> None:
        self.number = trainer.finished_steps
        """The step's number, counted from 1."""
        self.steps = trainer.steps
        """The number of steps in the whole run."""
        self.rank = trainer.mesh.rank
        """This process's rank."""
        self.model: nn.Module = trainer.model.module
        """This rank's part of the model. It still has this step's gradients, after clipping."""
        self.validation: dict[str, Any] | None = None
        """The record that `evaluate` made at this step."""
        self._trainer = trainer
        self._updates = {update.name: update for update in updates}
        self._update = self._updates[trainer.settings.main_update]
        self._metrics_logger = metrics_logger
        self._checkpoints = checkpoints

    @property
    def loss(self) -> float:
        """This step's loss over the global batch. Reading it waits for the device."""
        return _mean_loss(self._update)

    @property
    def losses(self) -> dict[str, float]:
        """The loss of each entry of `updates` that this step has made, by its name."""
        return {name: _mean_loss(update) for name, update in self._updates.items() if name}

    @property
    def grad_norm(self) -> float:
        """The norm of the gradient before clipping. Reading it waits for the device."""
        return float(self._update.grad_norm)

    @property
    def lr(self) -> float:
        """This step's learning rate for the parameters outside all `parameter_groups`."""
        return self._trainer.learning_rates_at(self.number).get("lr", math.nan)

    def weights(self) -> dict[str, Tensor]:
        """Returns an unsharded CPU copy of every parameter. The model must fit in host memory.

        The task's own parameters follow the model's, under names such as `task.temperature`.
        """
        return self._gather_on_host(self._trainer.model.parameters.get)

    def gradients(self) -> dict[str, Tensor]:
        """Returns an unsharded CPU copy of each gradient of this step, after clipping.

        A parameter that has no gradient is left out. Of several updates, only the last counts.
        """
        return self._gather_on_host(self._trainer.model.gradient_of)

    def _gather_on_host(self, tensor_of: Callable[[str], Tensor | None]) -> dict[str, Tensor]:
        """Returns an unsharded CPU copy of `tensor_of(name)` for each parameter."""
        model = self._trainer.model
        mesh = self._trainer.mesh
        model.gradients.reshard()
        shards = {name: tensor_of(name) for name in model.parameters}
        tensors = {
            name: gather_full_tensor(shard, model.parameters[name]).to("cpu", copy=True)
            for name, shard in shards.items()
            if shard is not None
        }
        # Other pipeline stages have the remaining parameters. All ranks of one stage now have the
        # same tensors, so only the stage's first rank sends them.
        is_sender = mesh.layout.pipeline > 1 and mesh.rank % mesh.layout.stage_ranks == 0
        for stage_tensors in mesh.all_gather_object(tensors if is_sender else {}):
            tensors = stage_tensors | tensors
        return {name: tensors[name] for name in model.parameter_sizes if name in tensors}

    def using(self, weights: WeightsKind | None) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which the model has its `ema` weights, or its `trained` ones."""
        return self._trainer.use_weights(weights)

    def every(self, period: int | None) -> bool:
        """Returns whether the step's number is a multiple of `period`, or the step is the last."""
        return self.number == self.steps or (period is not None and self.number % period == 0)

    def log(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Adds numbers and metrics to the next training record, and saves text and images."""
        self._metrics_logger.log({**(values or {}), **named})

    def evaluate(self) -> dict[str, Any]:
        """Returns this step's validation record, with `NAME/loss` for named sets. It is logged."""
        if self.validation is None:
            self.validation = flatten_evaluation(self._metrics_logger.evaluate())
        return self.validation

    def finish(self) -> None:
        """Makes this step the last, so that the same command again trains no more."""
        self._trainer.finish_early("finish")
        self.steps = self._trainer.steps

    def save(self) -> None:
        """Saves a checkpoint when the loop's body ends, with your own state as it is then."""
        self._checkpoints.request_save()

    def export(
        self,
        to: str | os.PathLike[str],
        *,
        dtype: torch.dtype | None = None,
        weights: WeightsKind | None = None,
        plain: bool = False,
    ) -> None:
        """Writes the weights as safetensors now. The default is the weights that are evaluated."""
        trainer = self._trainer
        with self.using(weights):
            task = trainer.task.user_task
            self._checkpoints.export(trainer.finished_steps, task, Path(to), dtype, plain)


def _mean_loss(update: UpdateResult) -> float:
    count = float(update.count)
    return float(update.loss_total) / count if count else math.nan
