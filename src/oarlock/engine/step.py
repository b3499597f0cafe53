"""What the loop hands to its body."""

import math
import time
from collections.abc import Mapping
from typing import Any

from torch import nn

from oarlock.engine.journal import Journal
from oarlock.engine.trainer import Trainer
from oarlock.optim.optimizer import Update


class Step:
    """A step whose update is made. Ranks must call `evaluate` together."""

    def __init__(self, trainer: Trainer, journal: Journal, update: Update) -> None:
        self.number = trainer.finished_steps
        """From 1."""
        self.steps = trainer.steps
        """The run's length."""
        self.rank = trainer.mesh.rank
        self.model: nn.Module = trainer.model.module
        """Its parameters still have this step's gradients, after clipping."""
        self.validation: dict[str, Any] | None = None
        """The record that `evaluate` made at this step."""
        self._trainer, self._journal, self._update = trainer, journal, update

    @property
    def loss(self) -> float:
        """This step's, over the global batch. Reading it waits for the device."""
        count = self._update.count.item()
        return self._update.total.item() / count if count else math.nan

    @property
    def grad_norm(self) -> float:
        """Before clipping. Reading it waits for the device."""
        return self._update.grad_norm.item()

    @property
    def lr(self) -> float:
        return self._trainer.optimizer.learning_rates().get("lr", math.nan)

    def every(self, period: int | None) -> bool:
        """Whether something with this period is due. Everything is, at the last step."""
        return self.number == self.steps or (period is not None and self.number % period == 0)

    def log(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Numbers and metrics join the next training record. Text and images become files."""
        self._journal.log({**(values or {}), **named})

    def evaluate(self) -> dict[str, Any]:
        """The validation record of this step, which is also logged."""
        if self.validation is None:
            started = time.perf_counter()
            self.validation = self._trainer.evaluate()
            self._journal.leave_out(time.perf_counter() - started)
        return self.validation
