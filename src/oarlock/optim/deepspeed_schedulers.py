"""DeepSpeed's learning-rate schedules, as PyTorch schedulers that match them step for step.

They let a translated DeepSpeed configuration train as it did there. The classes and their arguments
have DeepSpeed's names, but the highest rate is the optimizer's `lr`, and not an argument.
"""

import math
from typing import Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from oarlock.errors import InputError

WarmupType = Literal["log", "linear"]


class _ClosedFormScheduler(LRScheduler):
    """A scheduler whose rate is a function of the base rate and the number of finished steps."""

    def rate(self, base_lr: float, finished: int) -> float:
        """Returns the rate of the step that follows `finished` steps."""
        raise NotImplementedError

    def get_lr(self) -> list[float]:  # type: ignore[override]
        """Returns the current rate of each parameter group."""
        return [self.rate(float(base_lr), self.last_epoch) for base_lr in self.base_lrs]


def _refuse_negative(**arguments: float | None) -> None:
    for name, value in arguments.items():
        if value is not None and value < 0:
            raise InputError(f"{name} is {value}, but it cannot be below 0.")


class WarmupLR(_ClosedFormScheduler):
    """Rises from `warmup_min_lr` to the optimizer's rate, and then stays there.

    A `warmup_num_steps` below 1 is a fraction of the run.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: float = 0.0,
        warmup_num_steps: float = 1000,
        warmup_type: WarmupType = "log",
    ) -> None:
        _refuse_negative(warmup_min_lr=warmup_min_lr, warmup_num_steps=warmup_num_steps)
        steps = warmup_num_steps * total_num_steps if warmup_num_steps < 1 else warmup_num_steps
        self._warmup_steps = max(2, round(steps))
        self._total_steps = total_num_steps
        self._min_lr = warmup_min_lr
        self._is_log = warmup_type == "log"
        super().__init__(optimizer)

    def rate(self, base_lr: float, finished: int) -> float:
        return self._min_lr + (base_lr - self._min_lr) * self._height(finished)

    def _height(self, finished: int) -> float:
        """Returns where the rate is between its minimum (0) and the base rate (1)."""
        # DeepSpeed's clock starts after the first step, so two steps have the lowest rate.
        clock = max(finished - 1, 0)
        if clock >= self._warmup_steps:
            return self._height_after_warmup(self._decay_progress(clock), clock)
        if self._is_log:
            return math.log(clock + 1, self._warmup_steps)
        return clock / self._warmup_steps

    def _decay_progress(self, clock: int) -> float:
        """Returns the fraction of the steps after the warm-up that have passed."""
        return (clock - self._warmup_steps) / max(1, self._total_steps - self._warmup_steps)

    def _height_after_warmup(self, progress: float, clock: int) -> float:
        return 1.0


class WarmupDecayLR(WarmupLR):
    """Warms up as `WarmupLR` does, and then falls in a straight line to `warmup_min_lr`."""

    def _height_after_warmup(self, progress: float, clock: int) -> float:
        return 1 - progress if clock < self._total_steps else 0.0


class WarmupCosineLR(WarmupLR):
    """Warms up from `warmup_min_ratio`, and then falls along a cosine to `cos_min_ratio`.

    Both are fractions of the optimizer's rate. As in DeepSpeed, the first step has a rate of 0.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: float = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: WarmupType = "log",
    ) -> None:
        _refuse_negative(warmup_min_ratio=warmup_min_ratio, cos_min_ratio=cos_min_ratio)
        self._start_ratio = warmup_min_ratio
        self._end_ratio = cos_min_ratio
        super().__init__(optimizer, total_num_steps, 0.0, warmup_num_steps, warmup_type)

    def rate(self, base_lr: float, finished: int) -> float:
        if finished <= self._warmup_steps:
            ratio = self._start_ratio + (1 - self._start_ratio) * self._height(finished)
            return base_lr * ratio * (finished > 0)
        progress = min(1, self._decay_progress(finished))
        cosine = 1 + math.cos(math.pi * progress)
        return base_lr * (self._end_ratio + (1 - self._end_ratio) * cosine / 2)


class OneCycle(_ClosedFormScheduler):
    """Rises from `cycle_min_lr` to the optimizer's rate, falls back, and then decays further.

    With `cycle_momentum`, Adam's first beta moves the opposite way.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: float,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: float = 0.8,
        cycle_max_mom: float = 0.9,
        decay_mom_rate: float = 0.0,
    ) -> None:
        if cycle_first_step_size < 1:
            raise InputError(f"cycle_first_step_size is {cycle_first_step_size}, not 1 or more.")
        _refuse_negative(cycle_min_lr=cycle_min_lr, cycle_second_step_size=cycle_second_step_size)
        if cycle_second_step_size is None:
            cycle_second_step_size = cycle_first_step_size
        if cycle_second_stair_count is None:
            cycle_second_stair_count = cycle_first_stair_count
        # Each half of the cycle has a number of steps, and a number of stairs (0 for a ramp).
        self._rise = (cycle_first_step_size, cycle_first_stair_count)
        self._fall = (cycle_second_step_size, cycle_second_stair_count)
        self._length = cycle_first_step_size + cycle_second_step_size
        self._min_lr = cycle_min_lr
        self._decay = decay_lr_rate
        self._decay_steps = decay_step_size
        self._momenta = (cycle_min_mom, cycle_max_mom, decay_mom_rate) if cycle_momentum else None
        super().__init__(optimizer)

    def _height(self, finished: int) -> float:
        """Returns where the rate is between its minimum (0) and the base rate (1)."""
        if finished >= self._length:
            return 0.0
        is_rising = finished <= self._rise[0]
        steps, stairs = self._rise if is_rising else self._fall
        distance = finished if is_rising else self._length - finished
        if stairs > 0:
            return distance * stairs // steps / stairs
        return distance / steps

    def _decay_periods(self, finished: int) -> float:
        """Returns how many periods of `decay_step_size` have passed since the cycle ended."""
        return max(0, finished - self._length) / self._decay_steps if self._decay_steps else 0.0

    def rate(self, base_lr: float, finished: int) -> float:
        rate = self._min_lr + (base_lr - self._min_lr) * self._height(finished)
        return rate / (1 + self._decay * self._decay_periods(finished))

    def get_lr(self) -> list[float]:  # type: ignore[override]
        """Returns the current rate of each parameter group, and sets its betas."""
        if self._momenta and "betas" in self.optimizer.defaults:
            low, high, growth = self._momenta
            finished = self.last_epoch
            beta1 = high - (high - low) * self._height(finished) if finished else low
            for group in self.optimizer.param_groups:  # DeepSpeed always sets beta2 to 0.99.
                group["betas"] = (beta1 * (1 + growth * self._decay_periods(finished)), 0.99)
        return super().get_lr()


class LRRangeTest(_ClosedFormScheduler):
    """Starts at the optimizer's rate and rises steadily, to show which rates are too high."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
    ) -> None:
        if lr_range_test_step_size < 1:
            raise InputError(
                f"lr_range_test_step_size is {lr_range_test_step_size}, not 1 or more."
            )
        self._period = lr_range_test_step_size
        self._growth = lr_range_test_step_rate
        self._has_stairs = lr_range_test_staircase
        super().__init__(optimizer)

    def rate(self, base_lr: float, finished: int) -> float:
        periods = finished // self._period if self._has_stairs else finished / self._period
        return base_lr * (1 + self._growth * periods)
