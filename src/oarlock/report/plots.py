"""The report on runs.

The report's plot of the learning rate, for schedules that have not run.
"""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from oarlock.errors import InputError
from oarlock.optim.schedule import Schedule
from oarlock.report import charts, events, outputs, summary
from oarlock.report.charts import rounded
from oarlock.report.page import Page, colour, render
from oarlock.report.provenance import compare_settings, read_origins
from oarlock.report.runs import RecordedRun, Series, find_runs
from oarlock.settings import TypeBlock

_CLOCK_POINTS = 400
_FEW_RUNS = 8  # With more, each gets a smaller share of the marks and the listed events.


def plot_runs(*folders: str | os.PathLike[str]) -> Page:
    """The page that `oarlock report` writes."""
    runs = [RecordedRun(name, path) for name, path in find_runs(folders).items()]
    notes: list[str] = []
    share = min(1, _FEW_RUNS / len(runs))
    drawn: dict[str, Any] = {"charts": charts.arrange([run.splits for run in runs], notes)}
    samples = outputs.gather(runs, notes)
    drawn["runs"], facts = zip(*(_describe(r, n, share) for n, r in enumerate(runs)), strict=True)
    notes += [f"{run.name}: {note}" for run in runs for note in run.notes]
    marked = {mark["kind"] for run in drawn["runs"] for mark in run["marks"]}
    html = render(
        "runs.html",
        drawn,
        title=runs[0].name if len(runs) == 1 else f"{len(runs)} runs compared",
        made=time.time(),
        facts=facts,
        settings=compare_settings([run.settings for run in runs]),
        validation=summary.last_validation(runs),
        samples=samples,
        marks={kind: title for kind, title in events.MARKS.items() if kind in marked},
        phases=summary.PHASES,
        notes=notes,
    )
    return Page(html, 900, notes)


def _describe(run: RecordedRun, number: int, share: float) -> tuple[dict[str, Any], dict[str, Any]]:
    """What the charts need of it, and what the tables do."""
    happened = list(events.happenings(run.events))
    label = {"number": number, "name": run.name, "colour": colour(number)}
    state = summary.state(run, happened)
    drawn = {"marks": events.marks(happened, share), "clock": _clock(run, share)}
    facts = {
        "figures": summary.figures(run),
        "tally": events.tally(happened),
        "events": events.rows(happened, share),
        "spent": summary.time_spent(run),
        "elapsed": summary.time_elapsed(run, happened, state["state"] != "unfinished"),
        "origins": read_origins(run, share),
    }
    return label | drawn, label | state | facts


def _clock(run: RecordedRun, share: float) -> dict[str, Any] | None:
    clock = run.clock()
    if clock is None or not 0 < clock.values[-1] < 1e11:
        return None
    points = max(2, int(_CLOCK_POINTS * share))
    kept = np.unique(np.linspace(0, len(clock.steps) - 1, points).round().astype(int))
    return {"x": clock.steps[kept].tolist(), "y": rounded(clock.values[kept])}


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


def _block(schedule: Any) -> TypeBlock:
    given = {"type": "phases", "phases": schedule} if isinstance(schedule, list) else schedule
    try:
        block = TypeBlock.parse(dict(given) if isinstance(given, Mapping) else given)
    except ValueError as error:
        raise InputError(f"schedule: {error}.") from None
    block.key = "schedule"
    return block


def _rates(block: TypeBlock, steps: int, lr: float) -> Series:
    rate: Callable[[int], float]
    if isinstance(block.type, Schedule):  # These need no PyTorch.
        multiplier = block.type.over(steps)
        rate = lambda step: lr * multiplier(step)  # noqa: E731
    else:
        rate = _engine_rates(block, steps, lr)
    at = np.unique(np.linspace(1, steps, min(steps, _MOST_STEPS)).round())
    return Series(at, np.array([rate(int(step)) for step in at], dtype=float))


def _engine_rates(block: TypeBlock, steps: int, lr: float) -> Callable[[int], float]:
    from oarlock.optim.lr_scheduler import GroupScheduler, missing_length_arguments, takes_optimizer

    if takes_optimizer(block):
        block.check(1, missing_length_arguments(block))
    else:
        block.check()
    # AdamW's, for schedulers that also cycle the momentum.
    rates = GroupScheduler(block, {"lr": lr, "betas": (0.9, 0.999)}, steps)
    if rates.needs_validation:
        raise InputError(
            f"schedule: {block.name} follows the validation loss, so it has no curve before the "
            "run. `oarlock report` shows the rates that a run used."
        )
    return lambda step: rates.options_at(step, {})["lr"]
