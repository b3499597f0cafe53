"""The updates of a step. Each runs the batch through the model, and steps its own optimizer.

Most runs have one update, whose name is "". A GAN has two, with a loss and parameters each.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from oarlock.data.loader import MicroBatch
from oarlock.engine.batch_runner import Batch
from oarlock.engine.building.model import ParallelModel
from oarlock.engine.independence.check import LayoutCheck
from oarlock.errors import InputError
from oarlock.optim.optimizer import Optimizer
from oarlock.optim.row_optimizer import RowOptimizer
from oarlock.optim.validation_history import ValidationHistory
from oarlock.settings import Settings
from oarlock.settings.schema.updates import UpdateConfig


class Update:
    """One update. All ranks call each method together.

    Args:
        name: Its name in `updates`, or "".
        settings: The settings as this update has them.
        layout_check: Runs its batches. Each update has its own, because each loss needs a trial.

    Attributes:
        optimizer: Its optimizer, once `create_optimizer` has been called.
    """

    optimizer: Optimizer

    def __init__(self, name: str, settings: Settings, layout_check: LayoutCheck) -> None:
        self.name = name
        self.config = settings.updates.get(name, UpdateConfig())
        self.layout_check = layout_check
        self._settings = settings
        self._runner = layout_check.runner
        self._model = model = layout_check.runner.model
        self._others = set().union(*model.updated.values()) - model.updated[name]
        self._thawing = [group for group in model.parameter_groups[name] if group.thaw > 1]
        if sum(len(group.parameters) for group in self._thawing) == len(model.updated[name]):
            first = min(group.thaw for group in self._thawing)
            if first > self.config.start:
                raise InputError(
                    f"parameter_groups: nothing is left to train before the thaw at step {first}."
                )

    def create_optimizer(self, steps: int, history: ValidationHistory) -> None:
        """Creates the optimizer of a run with this many steps."""
        model = self._model
        tables = {
            name: RowOptimizer(name, config, model.tables.rows.get(name), self._settings)
            for name, config in model.tables.entries.items()
            if name in model.updated[self.name]
        }
        self.optimizer = Optimizer(
            model.parameter_groups[self.name],
            model.parameters,
            model.gradients.replica_counts,
            tables,
            self._settings,
            steps,
            self._runner.mesh,
            history,
        )

    def batch(self, step: int, micro_batches: list[MicroBatch], samples: int) -> Batch:
        """Returns a step's batch, with this update's loss scale."""
        return Batch("train", step, step, micro_batches, samples, self.optimizer.loss_scaler.factor)

    @contextlib.contextmanager
    def selected(self, step: int, repetition: int = 0) -> Iterator[None]:
        """Wraps passes of this update, and freezes the parameters that it does not train."""
        if not self.name and not self._thawing:
            yield
            return
        waiting = (name for each in self._thawing if step < each.thaw for name in each.parameters)
        passes = self._runner.objective.passes
        passes.select_update(self.name, repetition)
        try:
            with self._model.freezing({*self._others, *waiting}):
                yield
        finally:
            passes.select_update("")


def refusing_own_optimizers(model: ParallelModel) -> Callable[[], Any]:
    """Returns a function that gives a context in which the user's code may step no optimizer.

    Such an optimizer would see only one pass's samples. One that is made and used within a pass,
    on tensors of its own, is left alone, as in a search for adversarial inputs.
    """
    first_passes: weakref.WeakKeyDictionary[torch.optim.Optimizer, object]
    first_passes = weakref.WeakKeyDictionary()

    def check(optimizer: torch.optim.Optimizer, *_: object) -> None:
        this_pass = model.scope.pass_frame
        known = {*map(id, model.parameters.values()), *map(id, model.module.parameters())}
        stepped = (tensor for group in optimizer.param_groups for tensor in group["params"])
        is_lasting = first_passes.setdefault(optimizer, this_pass) is not this_pass
        if is_lasting or not known.isdisjoint(map(id, stepped)):
            raise InputError(
                f"The task or the model steps an optimizer of its own, {type(optimizer).__name__}. "
                "That would see only the samples of one pass on one rank, so the ranks would drift "
                "apart. Return each loss under a name, and list those names under 'updates', as "
                "in:\nupdates: {critic: {match: task.critic}, generator: {match: generator}}"
            )

    return functools.partial(register_optimizer_step_pre_hook, check)
