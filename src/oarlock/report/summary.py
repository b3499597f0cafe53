"""Sums a run up in a few figures: how far it is, how well it did, and where its time went."""

import contextlib
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oarlock.report.events import RunEvent
from oarlock.report.formatting import format_duration, format_number
from oarlock.report.provenance import ComparisonRow
from oarlock.report.runs import RecordedRun

PHASE_TITLES = {
    "compute": "Compute",
    "data": "Waiting for data",
    "evaluate": "Evaluation",
    "save": "Saving",
    "body": "Loop body",
}
_MAX_HEADLINE_SETS = 3
_MAX_VALIDATION_METRICS = 200
_STATE_AFTER_EVENT = {"finish": "finished", "failure": "failed", "stop": "stopped"}
_SPEED_UNITS = {"tokens_per_second": "tokens/s", "samples_per_second": "samples/s"}


class RunStatus(NamedTuple):
    """A run's `state` (`finished`, `failed`, `stopped` or `unfinished`), and a short reason."""

    state: str
    why: str


def run_status(run: RecordedRun, events: Sequence[RunEvent]) -> RunStatus:
    """Returns whether the run has ended since it was last started or resumed, and how.

    A run that is killed records no event. So an `unfinished` run may be training or dead, and the
    reason then says how long ago it last logged metrics, for the reader to judge by.
    """
    starts_and_ends = [e for e in events if e.kind in (*_STATE_AFTER_EVENT, "start", "restart")]
    if starts_and_ends and starts_and_ends[-1].kind in _STATE_AFTER_EVENT:
        end = starts_and_ends[-1]
        first_line, _, _ = end.detail.partition("\n")
        return RunStatus(_STATE_AFTER_EVENT[end.kind], first_line[:200])
    why = "no records yet"
    with contextlib.suppress(OSError):
        if run.folder.read_progress().finished:
            return RunStatus("finished", "")
        if run.splits:
            age = max(1, round(time.time() - run.folder.metrics.stat().st_mtime))
            why = f"last record {format_duration(age)} before this report"
    return RunStatus("unfinished", why)


def headline_figures(run: RecordedRun) -> dict[str, tuple[str, str]]:
    """Returns the figures at the top of the page, as `{"Steps": ("500", "of 1,000"), ...}`."""
    total_steps = run.settings.get("steps")
    remark = f"of {total_steps:,}" if type(total_steps) is int else ""
    figures = {"Steps": (format_number(run.last_step()), remark)}

    loss = run.series("train", "loss")
    if loss is not None:
        figures["Training loss"] = format_number(loss.values[-1]), "last record"

    for split in _validation_splits(run)[:_MAX_HEADLINE_SETS]:
        loss = run.series(split, "loss")
        if loss is None:
            continue
        finite = loss.finite()
        remark = f"step {loss.steps[-1]:,.0f}"
        # With `not >=`, the lowest loss is also shown when the last one is NaN.
        if len(finite.steps) and not finite.values.min() >= loss.values[-1]:
            best = finite.values.argmin()
            lowest = format_number(finite.values[best])
            remark = f"lowest {lowest} at step {finite.steps[best]:,.0f}"
        title = f"Validation loss, {split.partition('/')[2]}".removesuffix(", ")
        figures[title] = format_number(loss.values[-1]), remark

    for name, unit in _SPEED_UNITS.items():
        speed = run.series("train", name)
        if speed is None:
            continue
        values = speed.finite().values
        if len(values):
            figures["Speed"] = format_number(float(np.median(values))), f"{unit}, median"
            break

    seconds = sum(seconds_by_phase(run).values())
    if seconds:
        figures["Time"] = format_duration(seconds), "in recorded steps"
    return figures


def _validation_splits(run: RecordedRun) -> list[str]:
    return [split for split in run.splits if split.partition("/")[0] == "validation"]


def last_validation(runs: Sequence[RecordedRun]) -> list[ComparisonRow]:
    """Returns a row for each validation metric, with its last value in each run.

    There are no rows if the runs have only counts and the loss, which is a headline figure anyway.
    """
    by_run = [
        {
            f"{split}/{name}".removeprefix("validation/"): series
            for split in _validation_splits(run)
            for name, series in run.splits[split].items()
        }
        for run in runs
    ]
    names = list(dict.fromkeys(name for metrics in by_run for name in metrics))
    names = names[:_MAX_VALIDATION_METRICS]
    if set(names) <= {"loss", "samples", "tokens"}:
        return []
    rows = []
    for name in names:
        all_series = [metrics.get(name) for metrics in by_run]
        rows.append((name, [format_number(s.values[-1]) if s else None for s in all_series]))
    return rows


def seconds_by_phase(run: RecordedRun) -> dict[str, float]:
    """Returns the total seconds that the run logged for each phase of the loop, such as `data`."""
    names = sorted(run.phases, key=lambda name: [*PHASE_TITLES, name].index(name))
    totals = {name: float(run.phases[name].finite().values.sum()) for name in names}
    return {name: seconds for name, seconds in totals.items() if 0 < seconds < 1e11}


def wall_clock_seconds(run: RecordedRun, events: Sequence[RunEvent], is_over: bool) -> float | None:
    """Returns the seconds from the run's first event to its last, or None if no event has a time.

    Unless the run `is_over`, its last write to `metrics.jsonl` counts as an event too. Unlike
    `seconds_by_phase`, the result includes pauses, steps that were repeated after a resume, and the
    work after the last logged step.
    """
    times = [event.time for event in events if event.time]
    if not times:
        return None
    if not is_over:
        with contextlib.suppress(OSError):
            times.append(run.folder.metrics.stat().st_mtime)
    return max(times) - min(times)
