"""DeepSpeed's rate schedules, step for step. The highest rate is the optimizer's own."""

import math
from typing import Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from oarlock.errors import InputError

WarmupType = Literal["log", "linear"]


class _Formula(LRScheduler):
    """A rate that follows from the group's own, and from the number of finished steps."""

    def rate(self, own: float, finished: int) -> float:
        raise NotImplementedError

    def get_lr(self) -> list[float]:  # type: ignore[override]
        return [self.rate(float(own), self.last_epoch) for own in self.base_lrs]


def _refuse_negative(**arguments: float | None) -> None:
    for name, value in arguments.items():
        if value is not None and value < 0:
            raise InputError(f"{name} is {value}, but it cannot be below 0.")


class WarmupLR(_Formula):
    """A `warmup_num_steps` below 1 is a fraction of the run."""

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
        self._warmup = max(2, round(steps))
        self._total = total_num_steps
        self._lowest = warmup_min_lr
        self._is_log = warmup_type == "log"
        super().__init__(optimizer)

    def rate(self, own: float, finished: int) -> float:
        return self._lowest + (own - self._lowest) * self._height(finished)

    def _height(self, finished: int) -> float:
        # DeepSpeed's clock starts after the first step, so two steps have the lowest rate.
        clock = max(finished - 1, 0)
        if clock >= self._warmup:
            return self._decayed((clock - self._warmup) / max(1, self._total - self._warmup), clock)
        return math.log(clock + 1, self._warmup) if self._is_log else clock / self._warmup

    def _decayed(self, progress: float, clock: int) -> float:
        return 1.0


class WarmupDecayLR(WarmupLR):
    def _decayed(self, progress: float, clock: int) -> float:
        return 1 - progress if clock < self._total else 0.0


class WarmupCosineLR(WarmupLR):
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
        self._first = warmup_min_ratio
        self._last = cos_min_ratio
        super().__init__(optimizer, total_num_steps, 0.0, warmup_num_steps, warmup_type)

    def rate(self, own: float, finished: int) -> float:
        if finished <= self._warmup:
            return own * (self._first + (1 - self._first) * self._height(finished)) * (finished > 0)
        progress = min(1, (finished - self._warmup) / max(1, self._total - self._warmup))
        return own * (self._last + (1 - self._last) * (1 + math.cos(math.pi * progress)) / 2)


class OneCycle(_Formula):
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
        self._rise = (cycle_first_step_size, cycle_first_stair_count)
        self._fall = (
            cycle_first_step_size if cycle_second_step_size is None else cycle_second_step_size,
            cycle_first_stair_count
            if cycle_second_stair_count is None
            else cycle_second_stair_count,
        )
        self._length = self._rise[0] + self._fall[0]
        self._lowest = cycle_min_lr
        self._decay = decay_lr_rate
        self._decay_steps = decay_step_size
        self._momenta = (cycle_min_mom, cycle_max_mom, decay_mom_rate) if cycle_momentum else None
        super().__init__(optimizer)

    def _height(self, finished: int) -> float:
        if finished >= self._length:
            return 0.0
        is_rising = finished <= self._rise[0]
        steps, stairs = self._rise if is_rising else self._fall
        distance = finished if is_rising else self._length - finished
        return distance * stairs // steps / stairs if stairs > 0 else distance / steps

    def _periods_after(self, finished: int) -> float:
        return max(0, finished - self._length) / self._decay_steps if self._decay_steps else 0.0

    def rate(self, own: float, finished: int) -> float:
        rate = self._lowest + (own - self._lowest) * self._height(finished)
        return rate / (1 + self._decay * self._periods_after(finished))

    def get_lr(self) -> list[float]:  # type: ignore[override]
        if self._momenta and "betas" in self.optimizer.defaults:
            (low, high, growth) = self._momenta
            finished = self.last_epoch
            first = high - (high - low) * self._height(finished) if finished else low
            for group in self.optimizer.param_groups:  # DeepSpeed fixes the second beta too.
                group["betas"] = (first * (1 + growth * self._periods_after(finished)), 0.99)
        return super().get_lr()


class LRRangeTest(_Formula):
    """It starts at the optimizer's rate."""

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

    def rate(self, own: float, finished: int) -> float:
        periods = finished // self._period if self._has_stairs else finished / self._period
        return own * (1 + self._growth * periods)
