"""The public functions that make a page: `plot_runs` and `plot_schedule`."""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypedDict

import numpy as np

from oarlock.errors import InputError
from oarlock.optim.schedule import Schedule
from oarlock.report import summary
from oarlock.report.charts import Points, build_charts, to_json_floats
from oarlock.report.events import (
    MARKER_TITLES,
    EventRow,
    Marker,
    chart_markers,
    count_incidents,
    parse_events,
    table_rows,
)
from oarlock.report.outputs import gather_outputs
from oarlock.report.page import Page, render, run_colour
from oarlock.report.provenance import StartOrigin, compare_settings, read_origins
from oarlock.report.runs import RecordedRun, Series, find_runs
from oarlock.settings import TypeBlock

# With more runs than this, each gets only a fraction (`share`) of the usual number of markers,
# event rows and text about its origin.
_RUNS_AT_FULL_DETAIL = 8
_CLOCK_POINTS = 400
# A schedule is evaluated at no more than this many steps, evenly spaced. That saves time for an
# `oarlock.Schedule`, which is a function of the step. A PyTorch scheduler has state, so it still
# has to be taken through every step.
_MAX_SCHEDULE_POINTS = 200_000


class _RunLabel(TypedDict):
    """A run's index on the page, its name, and its colour."""

    number: int
    name: str
    colour: str


class _RunChartData(_RunLabel):
    """What the charts need of a run. `clock` maps steps to seconds, for the time axis."""

    marks: list[Marker]
    clock: Points | None


class _RunTableData(_RunLabel):
    """What the tables of `assets/runs.html` need of a run."""

    state: str
    why: str
    figures: dict[str, tuple[str, str]]
    tally: list[str]
    events: list[EventRow]
    spent: dict[str, float]
    elapsed: float | None
    origins: list[StartOrigin]


def plot_runs(*folders: str | os.PathLike[str]) -> Page:
    """Returns the page that `oarlock report` writes.

    Each of `folders` is a run folder, finished or not, or a folder of run folders.
    """
    runs = [RecordedRun(name, path) for name, path in find_runs(folders).items()]
    notes: list[str] = []
    charts = build_charts([run.splits for run in runs], notes)
    outputs = gather_outputs(runs, notes)
    share = min(1, _RUNS_AT_FULL_DETAIL / len(runs))
    described = [_describe_run(run, index, share) for index, run in enumerate(runs)]
    chart_data = [for_charts for for_charts, _ in described]
    table_data = [for_tables for _, for_tables in described]
    notes += [f"{run.name}: {note}" for run in runs for note in run.notes]
    marked_kinds = {marker["kind"] for run in chart_data for marker in run["marks"]}
    html = render(
        "runs.html",
        {"charts": charts, "runs": chart_data},
        title=runs[0].name if len(runs) == 1 else f"{len(runs)} runs compared",
        made=time.time(),
        facts=table_data,
        settings=compare_settings([run.settings for run in runs]),
        validation=summary.last_validation(runs),
        samples=outputs,
        marks={kind: title for kind, title in MARKER_TITLES.items() if kind in marked_kinds},
        phases=summary.PHASE_TITLES,
        notes=notes,
    )
    return Page(html, height=900, notes=notes)


def _describe_run(
    run: RecordedRun, index: int, share: float
) -> tuple[_RunChartData, _RunTableData]:
    events = list(parse_events(run.events))
    status = summary.run_status(run, events)
    label = _label(index, run.name)
    for_charts: _RunChartData = {
        **label,
        "marks": chart_markers(events, share),
        "clock": _clock_points(run, share),
    }
    for_tables: _RunTableData = {
        **label,
        "state": status.state,
        "why": status.why,
        "figures": summary.headline_figures(run),
        "tally": count_incidents(events),
        "events": table_rows(events, share),
        "spent": summary.seconds_by_phase(run),
        "elapsed": summary.wall_clock_seconds(run, events, is_over=status.state != "unfinished"),
        "origins": read_origins(run, share),
    }
    return for_charts, for_tables


def _label(index: int, name: str) -> _RunLabel:
    return {"number": index, "name": name, "colour": run_colour(index)}


def _clock_points(run: RecordedRun, share: float) -> Points | None:
    """Returns points that map the run's steps to elapsed seconds, for the charts' time axis.

    The result is None if the run has logged no plausible times.
    """
    clock = run.cumulative_seconds()
    if clock is None or not 0 < clock.values[-1] < 1e11:
        return None
    count = max(2, int(_CLOCK_POINTS * share))
    kept = np.unique(np.linspace(0, len(clock.steps) - 1, count).round().astype(int))
    return {"x": clock.steps[kept].tolist(), "y": to_json_floats(clock.values[kept])}


def plot_schedule(
    *schedules: Any, steps: int, lr: float | None = None, names: Sequence[str] | None = None
) -> Page:
    """Returns a page that draws learning-rate schedules.

    Args:
        schedules: Each is whatever the `schedule` setting takes: an `oarlock.Schedule`, a preset's
            name, a `type` block, a list of phases, a PyTorch scheduler's class, or a function that
            makes a scheduler.
        steps: The length of the run.
        lr: The optimizer's learning rate. Without it, the page shows the schedule's multiplier.
        names: A label for each schedule.
    """
    if not schedules:
        raise InputError("Give at least one schedule to plot.")
    if isinstance(steps, bool) or not isinstance(steps, Integral) or steps < 1:
        raise InputError(f"steps is {steps!r}, but it should be a whole number above 0.")
    if lr is not None and not (isinstance(lr, Real) and 0 < lr < math.inf):
        raise InputError(f"lr is {lr!r}, but it should be a number above 0.")
    if names is not None and (isinstance(names, str) or len(names) != len(schedules)):
        raise InputError(f"names should be a list of {len(schedules)}, one for each schedule.")
    blocks = [_parse_schedule(schedule) for schedule in schedules]
    if names is None:
        names = [block.name for block in blocks]
        if len(blocks) > 1:
            names = [f"{number}. {name}" for number, name in enumerate(names, 1)]

    # Each schedule is drawn as a run whose only metric is `lr`.
    metrics = [{"train": {"lr": _learning_rates(block, int(steps), lr or 1.0)}} for block in blocks]
    (chart,) = build_charts(metrics, notes=[])
    if lr is None:
        chart["title"] = "Learning-rate multiplier"
    runs: list[_RunChartData] = [
        {**_label(index, str(name)), "marks": [], "clock": None} for index, name in enumerate(names)
    ]
    chart_data = {"charts": [chart], "runs": runs}
    return Page(render("schedules.html", chart_data, title=chart["title"], marks={}), height=500)


def _parse_schedule(schedule: Any) -> TypeBlock:
    """Returns a schedule as the block that the `schedule` setting would hold."""
    if isinstance(schedule, list):
        schedule = {"type": "phases", "phases": schedule}
    try:
        block = TypeBlock.parse(dict(schedule) if isinstance(schedule, Mapping) else schedule)
    except ValueError as error:
        raise InputError(f"schedule: {error}.") from None
    block.key = "schedule"
    return block


def _learning_rates(block: TypeBlock, steps: int, lr: float) -> Series:
    """Returns the learning rates that a schedule gives over a run of this many steps."""
    plotted = np.unique(np.linspace(1, steps, min(steps, _MAX_SCHEDULE_POINTS)).round())
    if isinstance(block.type, Schedule):  # Oarlock's own schedules need no import of PyTorch.
        multiplier = block.type.over(steps)
        rates = [lr * multiplier(int(step)) for step in plotted]
    else:
        rate_at = _build_scheduler(block, steps, lr)
        rates = [rate_at(int(step)) for step in plotted]
    return Series(plotted, np.array(rates, dtype=float))


def _build_scheduler(block: TypeBlock, steps: int, lr: float) -> Callable[[int], float]:
    """Builds the scheduler that a run would use, and returns a function from step to rate."""
    from oarlock.optim.lr_scheduler import GroupScheduler, missing_length_arguments, takes_optimizer

    if takes_optimizer(block):
        block.check(1, missing_length_arguments(block))
    else:
        block.check()
    # Some schedulers also cycle the momentum, so the parameter group gets AdamW's default betas.
    scheduler = GroupScheduler(block, {"lr": lr, "betas": (0.9, 0.999)}, steps)
    if scheduler.metric is not None:
        raise InputError(
            f"schedule: {block.name} follows the validation loss, so it has no curve before the "
            "run. `oarlock report` shows the rates that a run used."
        )
    return lambda step: scheduler.options_at(step, None)["lr"]
