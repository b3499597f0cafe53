"""The report on runs."""

import os
import time
from typing import Any

import numpy as np

from oarlock.report import charts, events, outputs, summary
from oarlock.report.comparison import compare
from oarlock.report.origin import read_origins
from oarlock.report.page import Page, colour, render
from oarlock.report.runs import RecordedRun, find_runs
from oarlock.report.thinning import rounded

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
        settings=compare([run.settings for run in runs]),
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
