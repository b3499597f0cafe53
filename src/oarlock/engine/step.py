"""What the loop hands to its body."""

import contextlib
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from oarlock.checkpoint.writer import AsyncWriter
from oarlock.distributed.shards import gather_full_tensor
from oarlock.engine.metrics_logger import MetricsLogger
from oarlock.engine.trainer import Trainer
from oarlock.inference.export import export_live
from oarlock.optim.optimizer import UpdateResult
from oarlock.settings.schema import WeightsKind


class Step:
    """A step whose update is made. All ranks must call its methods together, but for `log`."""

    def __init__(
        self,
        trainer: Trainer,
        journal: MetricsLogger,
        update: UpdateResult,
        saver: AsyncWriter,
        scratch: Path,
        ask_to_save: Callable[[], None],
    ) -> None:
        self.number = trainer.finished_steps
        """From 1."""
        self.steps = trainer.steps
        """The run's length."""
        self.rank = trainer.mesh.rank
        """This process's rank."""
        self.model: nn.Module = trainer.model.module
        """As this rank has it. Its parameters still have this step's gradients, after clipping."""
        self.validation: dict[str, Any] | None = None
        """The record that `evaluate` made at this step."""
        self._update = update
        self._ask_to_save = ask_to_save
        self._trainer = trainer
        self._journal = journal
        self._saver = saver
        self._scratch = scratch

    @property
    def loss(self) -> float:
        """This step's, over the global batch. Reading it waits for the device."""
        count = float(self._update.count)
        return float(self._update.loss_total) / count if count else math.nan

    @property
    def grad_norm(self) -> float:
        """Before clipping. Reading it waits for the device."""
        return float(self._update.grad_norm)

    @property
    def lr(self) -> float:
        """The learning rate of the ungrouped parameters at this step."""
        return self._trainer.optimizer.learning_rates_at(self.number).get("lr", math.nan)

    def weights(self) -> dict[str, Tensor]:
        """Every parameter, whole and on the host, on any layout. For models that fit there."""
        return self._whole(self._trainer.model.parameters.get)

    def gradients(self) -> dict[str, Tensor]:
        """The same for this step's gradients, after clipping. A parameter may have none."""
        return self._whole(self._trainer.model.gradient_of)

    def _whole(self, choose: Callable[[str], Tensor | None]) -> dict[str, Tensor]:
        model = self._trainer.model
        mesh = self._trainer.mesh
        model.gradients.reshard()
        chosen = {name: (choose(name), p) for name, p in model.parameters.items()}
        mine = {
            n: gather_full_tensor(t, p).to("cpu", copy=True)
            for n, (t, p) in chosen.items()
            if t is not None
        }
        # The ranks of a stage now have the same, so one of them speaks for it.
        speaks = mesh.layout.pipeline > 1 and mesh.rank % mesh.layout.stage_ranks == 0
        for theirs in mesh.all_gather_object(mine if speaks else {}):
            mine = theirs | mine
        return {name: mine[name] for name in model.parameter_sizes if name in mine}

    def using(self, weights: WeightsKind | None) -> contextlib.AbstractContextManager[None]:
        """Within it the model has the `ema` weights, or the `trained` ones."""
        return self._trainer.use_weights(weights)

    def every(self, period: int | None) -> bool:
        """Whether something with this period is due. Everything is, at the last step."""
        return self.number == self.steps or (period is not None and self.number % period == 0)

    def log(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Numbers and metrics join the next training record. Text and images become files."""
        self._journal.log({**(values or {}), **named})

    def evaluate(self) -> dict[str, Any]:
        """The validation record of this step, which is also logged."""
        if self.validation is None:
            with self._journal.clock_stopped():
                self.validation = self._trainer.evaluate()
        return self.validation

    def save(self) -> None:
        """Saves a checkpoint when the body ends, with the body's state as it is then."""
        self._ask_to_save()

    def export(
        self,
        to: str | os.PathLike[str],
        *,
        dtype: torch.dtype | None = None,
        weights: WeightsKind | None = None,
        plain: bool = False,
    ) -> None:
        """Writes the weights as safetensors, now: by default those that the run evaluates."""
        with self.using(weights):
            export_live(self._trainer, self._saver, self._scratch, Path(to), dtype, plain)
