"""The report's plot of the learning rate, for schedules that have not run."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from oarlock.errors import InputError
from oarlock.optim.schedule import Schedule
from oarlock.report import charts
from oarlock.report.page import Page, colour, render
from oarlock.report.records import Series
from oarlock.settings import Block

# Phases are a function of the step, so a longer run is sampled. A scheduler has to be stepped.
_MOST_STEPS = 200_000


def plot_schedule(
    *schedules: Any, steps: int, lr: float | None = None, names: Sequence[str] | None = None
) -> Page:
    """A page that draws learning-rate schedules.

    The rate at each step of a run of this length, or without `lr` the multiplier.

    A schedule is whatever the `schedule` setting takes: an `oarlock.Schedule`, a preset's name, a
    `type` block, a list of phases, a PyTorch scheduler's class, or a function that makes one.
    """
    if not schedules:
        raise InputError("Give at least one schedule to plot.")
    if isinstance(steps, bool) or not isinstance(steps, Integral) or steps < 1:
        raise InputError(f"steps is {steps!r}, but it should be a whole number above 0.")
    if lr is not None and not (isinstance(lr, Real) and 0 < lr < math.inf):
        raise InputError(f"lr is {lr!r}, but it should be a number above 0.")
    if names is not None and (isinstance(names, str) or len(names) != len(schedules)):
        raise InputError(f"names should be a list of {len(schedules)}, one for each schedule.")
    blocks = [_block(schedule) for schedule in schedules]
    names = names or [
        f"{number}. {block.name}" if len(blocks) > 1 else block.name
        for number, block in enumerate(blocks, 1)
    ]
    columns = [{"train": {"lr": _rates(block, int(steps), lr or 1.0)}} for block in blocks]
    (chart,) = charts.arrange(columns, [])
    chart["title"] = "Learning-rate multiplier" if lr is None else chart["title"]
    runs = [
        {"number": n, "name": str(name), "colour": colour(n), "marks": [], "clock": None}
        for n, name in enumerate(names)
    ]
    drawn = {"charts": [chart], "runs": runs}
    return Page(render("schedules.html", drawn, title=chart["title"], marks={}), 500)


def _block(schedule: Any) -> Block:
    given = {"type": "phases", "phases": schedule} if isinstance(schedule, list) else schedule
    try:
        block = Block.parse(dict(given) if isinstance(given, Mapping) else given)
    except ValueError as error:
        raise InputError(f"schedule: {error}.") from None
    block.key = "schedule"
    return block


def _rates(block: Block, steps: int, lr: float) -> Series:
    rate: Callable[[int], float]
    if isinstance(block.type, Schedule):  # These need no PyTorch.
        multiplier = block.type.over(steps)
        rate = lambda step: lr * multiplier(step)  # noqa: E731
    else:
        rate = _engine_rates(block, steps, lr)
    at = np.unique(np.linspace(1, steps, min(steps, _MOST_STEPS)).round())
    return Series(at, np.array([rate(int(step)) for step in at], dtype=float))


def _engine_rates(block: Block, steps: int, lr: float) -> Callable[[int], float]:
    from oarlock.optim.rates import Rates, length_arguments, wants_optimizer

    if wants_optimizer(block):
        block.check(1, length_arguments(block))
    else:
        block.check()
    # AdamW's, for schedulers that also cycle the momentum.
    rates = Rates(block, {"lr": lr, "betas": (0.9, 0.999)}, steps)
    if rates.needs_validation:
        raise InputError(
            f"schedule: {block.name} follows the validation loss, so it has no curve before the "
            "run. `oarlock report` shows the rates that a run used."
        )
    return lambda step: rates.at(step, {})["lr"]
