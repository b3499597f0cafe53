"""The schedule `warmup_decay`, whose steps are fixed, whatever the length of the run.

nanoGPT, Megatron and `transformers` give their schedules in this form. A run may end before the
decay does, which the phases of an `oarlock.Schedule` do not allow.
"""

import math
from typing import Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from oarlock.errors import InputError


def warmup_decay(
    optimizer: Optimizer,
    warmup: int = 0,
    until: int | None = None,
    end: float = 0.0,
    curve: Literal["cosine", "linear"] = "cosine",
    delay: int = 0,
    count_from: Literal[0, 1] = 0,
) -> LambdaLR:
    """Returns a scheduler that rises from 0 in a straight line, falls to `end`, and stays there.

    Args:
        optimizer: The optimizer, which the run passes.
        warmup: The number of steps in which the rate rises.
        until: The step at which the rate has fallen to `end`. Without it, the rate does not fall.
        end: The last rate, as a fraction of the highest.
        curve: The shape of the decay.
        delay: The number of steps at a rate of 0 before the warm-up.
        count_from: The number of the first step. With 0, a warm-up begins at a rate of 0.
    """
    if min(warmup, delay, until or 0) < 0 or not 0 <= end < math.inf:
        raise InputError("warmup, until, end and delay should be 0 or more.")
    peak = delay + warmup

    def multiplier(finished: int) -> float:
        step = finished + count_from
        if delay and step <= delay:
            return 0.0
        if warmup and step <= peak:
            return (step - delay) / warmup
        if until is None:
            return 1.0
        if step >= until:
            return end
        progress = (step - peak) / (until - peak)
        left = (1 + math.cos(math.pi * progress)) / 2 if curve == "cosine" else 1 - progress
        return end + (1 - end) * left

    return LambdaLR(optimizer, multiplier)
