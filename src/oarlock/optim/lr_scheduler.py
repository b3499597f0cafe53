"""Computes a parameter group's learning rate for each step.

The `schedule` setting gives either an `oarlock.Schedule` or a PyTorch scheduler. `GroupScheduler`
puts both behind one method, which maps a step to the options that the group should have.
"""

import inspect
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from oarlock import compat
from oarlock.errors import InputError
from oarlock.optim.schedule import Schedule
from oarlock.optim.validation_history import ValidationHistory
from oarlock.settings import TypeBlock
from oarlock.settings.blocks import Signature

SCHEDULED_OPTIONS = ("lr", "momentum", "betas")
"""The options of a parameter group that a scheduler may change."""

# The arguments by which schedulers take the run's length. Oarlock sets any that the user omits.
_LENGTH_ARGUMENTS = ("T_max", "total_steps", "total_num_steps")


def takes_optimizer(block: TypeBlock) -> bool:
    """Returns whether a `schedule` block makes a PyTorch scheduler from an optimizer."""
    if not block.is_factory():
        return False
    target = block.target()
    if inspect.isclass(target):
        return issubclass(target, LRScheduler)
    required = Signature(target).required()
    return bool(required) and required[0] in ("optimizer", "optim", "opt")


def missing_length_arguments(block: TypeBlock) -> list[str]:
    """Returns the `_LENGTH_ARGUMENTS` that the scheduler accepts and the settings do not give."""
    if "steps_per_epoch" in block.arguments:
        return []
    accepted = Signature(block.target()).parameters
    return [name for name in _LENGTH_ARGUMENTS if name in accepted and name not in block.arguments]


class Plateau(ReduceLROnPlateau):
    """Multiplies the rate by `factor` once a validation metric has stopped improving.

    Args:
        optimizer: The optimizer, which the run passes.
        lowest: The metric that should fall. The default is the loss.
        highest: The metric that should rise, in place of that.
        factor: As in `ReduceLROnPlateau`, and so are the other arguments.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        lowest: str | None = None,
        highest: str | None = None,
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0.0,
    ) -> None:
        if lowest and highest:
            raise InputError("it may have lowest or highest, not both.")
        self.metric = lowest or highest or "loss"
        mode: Literal["min", "max"] = "max" if highest else "min"
        super().__init__(optimizer, mode, factor, patience, threshold, "rel", cooldown, min_lr)


class GroupScheduler:
    """The learning-rate schedule of one parameter group.

    The rate depends only on the step and on past evaluations, so there is no state to save.
    After a resume, a PyTorch scheduler is stepped forward from the start.

    Args:
        block: The `schedule` setting, or None for a constant rate.
        options: The group's options before any scheduling.
        steps: The length of the run.
    """

    def __init__(self, block: TypeBlock | None, options: Mapping[str, Any], steps: int) -> None:
        self._options = options
        self._scheduler: LRScheduler | None = None
        self._step = 1
        if block is not None and takes_optimizer(block):
            self._scheduler = _build_torch_scheduler(block, options, steps)
            return
        schedule = block.build() if block else Schedule()
        if block and not isinstance(schedule, Schedule):
            raise InputError(
                f"{block.key}: {block.name} is not a schedule. Give an oarlock.Schedule, a "
                "PyTorch scheduler's class, or a function of 'optimizer' that makes a scheduler."
            )
        try:
            self._multiplier = schedule.over(steps)
        except InputError as error:
            raise InputError(f"{block.key if block else 'schedule'}: {error}") from None

    @property
    def metric(self) -> str | None:
        """The validation metric on which the rate depends, if there is one."""
        if not isinstance(self._scheduler, ReduceLROnPlateau):
            return None
        return getattr(self._scheduler, "metric", "loss")

    def options_at(self, step: int, history: ValidationHistory | None) -> dict[str, Any]:
        """Returns the options to set for a step: `lr`, and momentum if the scheduler moves it.

        `step` counts from 1, and must not be lower than in the previous call.
        """
        if self._scheduler is None:
            rate = self._options.get("lr")
            return {} if rate is None else {"lr": rate * self._multiplier(step)}
        for finished in range(self._step, step):
            if not isinstance(self._scheduler, ReduceLROnPlateau):
                self._scheduler.step()
            elif history and (value := history.value_at(finished, self.metric or "")) is not None:
                self._scheduler.step(value)
        self._step = step
        group = self._scheduler.optimizer.param_groups[0]
        return {name: group[name] for name in SCHEDULED_OPTIONS if name in group}


def _build_torch_scheduler(block: TypeBlock, options: Mapping[str, Any], steps: int) -> LRScheduler:
    """Builds a PyTorch scheduler on a dummy optimizer, so that each group can have its own."""
    optimizer = _DummyOptimizer([torch.zeros((), device="cpu")], dict(options))
    lengths: dict[str, Any] = dict.fromkeys(missing_length_arguments(block), steps)
    scheduler = block.build(optimizer, **lengths)
    if not hasattr(scheduler, "optimizer"):
        raise InputError(f"{block.key}: {block.name} did not give a PyTorch scheduler.")
    length = getattr(scheduler, "total_steps", steps)
    if length < steps:
        raise InputError(f"{block.key}: it ends after {length} of the run's {steps} steps.")
    optimizer.step()
    return scheduler


class _DummyOptimizer(compat.without_dynamo_wrappers(torch.optim.Optimizer)):  # type: ignore[misc]
    """Holds one group's options, for a PyTorch scheduler to change."""

    def step(self, closure: object = None) -> None:
        """Does nothing. Schedulers only check that it has been called before their own `step`."""
