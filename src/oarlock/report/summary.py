"""A run in a few figures: how far it is, how well it did, and where its time went."""

import contextlib
import time
from collections.abc import Sequence

import numpy as np

from oarlock.report.events import Happening
from oarlock.report.formatting import format_duration, number
from oarlock.report.provenance import Row
from oarlock.report.runs import RecordedRun

PHASES = {
    "compute": "Compute",
    "data": "Waiting for data",
    "evaluate": "Evaluation",
    "save": "Saving",
    "body": "Loop body",
}
_MOST_METRICS = 200
_ENDS = {"finish": "finished", "failure": "failed", "stop": "stopped"}
_SPEEDS = {"tokens_per_second": "tokens/s", "samples_per_second": "samples/s"}


def state(run: RecordedRun, happened: Sequence[Happening]) -> dict[str, str]:
    """A run that is killed leaves no word of it, so only the age of its records tells."""
    turns = [one for one in happened if one.kind in (*_ENDS, "start", "restart")]
    if turns and turns[-1].kind in _ENDS:
        return {"state": _ENDS[turns[-1].kind], "why": turns[-1].detail.partition("\n")[0][:200]}
    why = "no records yet"
    with contextlib.suppress(OSError):
        if run.folder.read_progress().finished:
            return {"state": "finished", "why": ""}
        if run.splits:
            age = max(1, round(time.time() - run.folder.metrics.stat().st_mtime))
            why = f"last record {format_duration(age)} before this report"
    return {"state": "unfinished", "why": why}


def figures(run: RecordedRun) -> dict[str, tuple[str, str]]:
    """Each with a remark."""
    length = run.settings.get("steps")
    found = {"Steps": (number(run.last_step()), f"of {length:,}" if type(length) is int else "")}
    if loss := run.series("train", "loss"):
        found["Training loss"] = number(loss.values[-1]), "last record"
    if loss := run.series("validation", "loss"):
        finite = loss.finite()
        remark = f"step {loss.steps[-1]:,.0f}"
        if len(finite.steps) and not finite.values.min() >= loss.values[-1]:
            best = finite.values.argmin()
            remark = f"lowest {number(finite.values[best])} at step {finite.steps[best]:,.0f}"
        found["Validation loss"] = number(loss.values[-1]), remark
    for name, unit in _SPEEDS.items():
        if (speed := run.series("train", name)) and len(values := speed.finite().values):
            found.setdefault("Speed", (number(float(np.median(values))), f"{unit}, median"))
    if seconds := sum(time_spent(run).values()):
        found["Time"] = format_duration(seconds), "in recorded steps"
    return found


def last_validation(runs: Sequence[RecordedRun]) -> list[Row]:
    """Unless it has only counts and the loss, which is among the figures."""
    splits = [run.splits.get("validation", {}) for run in runs]
    names = list(dict.fromkeys(name for split in splits for name in split))[:_MOST_METRICS]
    if not set(names) - {"loss", "samples", "tokens"}:
        return []
    return [(n, [number(s[n].values[-1]) if n in s else None for s in splits]) for n in names]


def time_spent(run: RecordedRun) -> dict[str, float]:
    names = sorted(run.phases, key=lambda name: [*PHASES, name].index(name))
    totals = {name: float(run.phases[name].finite().values.sum()) for name in names}
    return {name: seconds for name, seconds in totals.items() if 0 < seconds < 1e11}


def time_elapsed(run: RecordedRun, happened: Sequence[Happening], is_over: bool) -> float | None:
    """Since the first start. No record has pauses, repeated steps, or what follows the last."""
    times = [one.time for one in happened if one.time]
    if times and not is_over:
        with contextlib.suppress(OSError):
            times.append(run.folder.metrics.stat().st_mtime)
    return max(times) - min(times) if times else None
