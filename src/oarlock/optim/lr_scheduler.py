"""Sets a parameter group's rate for each step, from phases or from a PyTorch scheduler."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from oarlock import compat
from oarlock.errors import InputError
from oarlock.optim.schedule import Schedule
from oarlock.settings import TypeBlock
from oarlock.settings.blocks import Signature

SCHEDULED = ("lr", "momentum", "betas")
# Schedulers' names for the run's length, which Oarlock fills in where they are not given.
_LENGTH_ARGUMENTS = ("T_max", "total_steps", "total_num_steps")


def takes_optimizer(block: TypeBlock) -> bool:
    if not block.is_factory():
        return False
    target = block.target()
    if inspect.isclass(target):
        return issubclass(target, LRScheduler)
    return bool(set(Signature(target).required()[:1]) & {"optimizer", "optim", "opt"})


def missing_length_arguments(block: TypeBlock) -> list[str]:
    if "steps_per_epoch" in block.arguments:
        return []
    taken = Signature(block.target()).parameters
    return [name for name in _LENGTH_ARGUMENTS if name in taken and name not in block.arguments]


class GroupScheduler:
    """A function of the step and of past validation losses, so it has no state to save."""

    def __init__(self, block: TypeBlock | None, options: Mapping[str, Any], steps: int) -> None:
        self._options = options
        self._scheduler: LRScheduler | None = None
        if block is not None and takes_optimizer(block):
            # Each group has a stand-in optimizer, so that groups can have different schedulers.
            stand_in = _StandIn([torch.zeros((), device="cpu")], dict(self._options))
            lengths: dict[str, Any] = dict.fromkeys(missing_length_arguments(block), steps)
            self._scheduler = block.build(stand_in, **lengths)
            self._step = 1
            self._check_length(block, steps)
            stand_in.step()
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

    def _check_length(self, block: TypeBlock, steps: int) -> None:
        if not hasattr(self._scheduler, "optimizer"):
            raise InputError(f"{block.key}: {block.name} did not give a PyTorch scheduler.")
        if (length := getattr(self._scheduler, "total_steps", steps)) < steps:
            raise InputError(f"{block.key}: it ends after {length} of the run's {steps} steps.")

    @property
    def needs_validation(self) -> bool:
        return isinstance(self._scheduler, ReduceLROnPlateau)

    def options_at(self, step: int, validation_losses: Mapping[int, float]) -> dict[str, Any]:
        """The options to set. Steps must not go back. Some schedulers move momentum too."""
        if self._scheduler is None:
            rate = self._options.get("lr")
            return {} if rate is None else {"lr": rate * self._multiplier(step)}
        for finished in range(self._step, step):
            if not isinstance(self._scheduler, ReduceLROnPlateau):
                self._scheduler.step()
            elif finished in validation_losses:
                self._scheduler.step(validation_losses[finished])
        self._step = step
        group = self._scheduler.optimizer.param_groups[0]
        return {name: group[name] for name in SCHEDULED if name in group}


class _StandIn(compat.without_dynamo_wrappers(torch.optim.Optimizer)):  # type: ignore[misc]
    def step(self, closure: Any = None) -> Any:
        """Nothing to update. Schedulers only check that it has been called."""
