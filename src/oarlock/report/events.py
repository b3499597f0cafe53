"""Describes a run's events in words, as markers on its charts and as the rows of a table.

A long run may have thousands of events, so both views merge events that are alike. The functions
take a `share`, which is the fraction of the usual number of markers or rows that one run may have.
It is below 1 when many runs have to fit on one page.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypedDict

from oarlock.report.formatting import format_count, format_number, truncate
from oarlock.report.runs import JsonObject

# The kinds of event that are marked on the charts.
MARKER_TITLES = {
    "restart": "Restart",
    "checkpoint": "Checkpoint",
    "skipped": "Skipped step",
    "rollback": "Rollback",
    "slow": "Slow rank",
    "stop": "Stop",
    "failure": "Failure",
    "other": "Other event",
}
_TITLES = MARKER_TITLES | {"start": "Start", "finish": "Finish"}
_MAX_MARKERS_PER_KIND = 120
_MAX_ROWS = 120


class RunEvent(NamedTuple):
    """An event, checked and put into words.

    Attributes:
        kind: One of `MARKER_TITLES`, or `start` or `finish`.
        time: The Unix time, or None if the event has no plausible one.
        detail: The event's other fields, as one line of text.
    """

    kind: str
    title: str
    step: int
    time: float | None
    detail: str


class Marker(TypedDict):
    """A marker on the charts at the step `x`, with the `text` of its tooltip."""

    kind: str
    x: int
    text: str


class EventRow(TypedDict):
    """A row of the table of events. Its `step` is text, because it may be a range."""

    kind: str
    title: str
    step: str
    time: float | None
    detail: str


def parse_events(events: Sequence[JsonObject]) -> Iterator[RunEvent]:
    """Turns the lines of `events.jsonl` into `RunEvent`s.

    A `start` event becomes a `restart`, unless it is the run's first and is at step 0.
    """
    has_started = False
    for event in events:
        kind = event["event"]
        if kind == "start":
            if has_started or event["step"]:
                kind = "restart"
            has_started = True
        time = event.get("time")
        is_plausible_time = isinstance(time, int | float) and 0 < time < 1e11
        yield RunEvent(
            kind=kind if kind in _TITLES else "other",
            title=_TITLES.get(kind, truncate(kind, 60)),
            step=event["step"],
            time=time if is_plausible_time else None,
            detail=truncate(_describe_fields(kind, event), 2000),
        )


def _describe_fields(kind: str, event: JsonObject) -> str:
    """Returns an event's fields as text. Those without special wording appear as `name value`."""
    fields = {
        name: value
        for name, value in event.items()
        if name not in ("event", "step", "time") and value is not None
    }
    parts = [str(fields.pop(name)) for name in ("reason", "message", "layout") if name in fields]
    if kind in ("start", "restart"):
        if fields.pop("restart", False):
            parts.append("restarted by its launcher")
        if fields.get("hosts") == 1:
            del fields["hosts"]
        if parts:  # The layout says how many ranks there are.
            fields.pop("ranks", None)
    if kind == "rollback" and "to" in fields:
        parts.append(f"to step {format_number(fields.pop('to'))}")
    match fields.get("positions"):
        case [int(first), int(stop)]:
            parts.append(f"samples {first:,} to {stop - 1:,}")
            del fields["positions"]
    for name, value in fields.items():
        items = value if isinstance(value, list) else [value]
        if items:
            parts.append(f"{name.replace('_', ' ')} {', '.join(map(format_number, items))}")
    return "; ".join(parts)


def chart_markers(events: Sequence[RunEvent], share: float) -> list[Marker]:
    """Returns the markers of a run. If a kind has too many events, close ones share a marker."""
    max_markers = max(1, int(_MAX_MARKERS_PER_KIND * share))
    by_kind: dict[str, dict[int, RunEvent]] = defaultdict(dict)
    for index, event in enumerate(events):
        # A resumed run repeats checkpoints and skips at the same steps, and each counts only once.
        # Any other event, such as a restart or a failure, counts every time.
        key = event.step if event.kind in ("checkpoint", "skipped") else index
        by_kind[event.kind][key] = event

    markers: list[Marker] = []
    for kind in MARKER_TITLES:
        in_order = sorted(by_kind[kind].values(), key=lambda event: event.step)
        steps_per_marker = 1
        if len(in_order) > max_markers:
            steps_per_marker = in_order[-1].step // max_markers + 1
        clusters = defaultdict(list)
        for event in in_order:
            clusters[event.step // steps_per_marker].append(event)
        for first, *others in clusters.values():
            text = f"{first.title} at step {first.step:,}"
            if others:
                text += f", and {len(others):,} more up to step {others[-1].step:,}"
            elif first.detail:
                text += f": {truncate(first.detail, 160)}"
            markers.append({"kind": kind, "x": first.step, "text": text})
    return markers


def table_rows(events: Sequence[RunEvent], share: float) -> list[EventRow]:
    """Returns the rows of a run's table of events, in order.

    Consecutive checkpoints share a row, and so does a long streak of any other kind. If there are
    still too many rows, those in the middle are left out.
    """
    rows = []
    for (kind, _), group in itertools.groupby(events, lambda event: (event.kind, event.title)):
        streak = list(group)
        max_separate_rows = 1 if kind == "checkpoint" else 5
        if len(streak) > max_separate_rows:
            last = streak[-1]
            detail = format_count(len(streak), "time")
            if last.detail:
                detail += f". The last: {last.detail}"
            rows.append(_row(last, f"{streak[0].step:,} to {last.step:,}", detail))
        else:
            rows += [_row(event, f"{event.step:,}", event.detail) for event in streak]

    max_rows = max(6, int(_MAX_ROWS * share))
    if len(rows) > max_rows:
        head = max_rows // 3
        tail = max_rows - head
        detail = f"{len(rows) - max_rows:,} more are in events.jsonl"
        rows[head:-tail] = [EventRow(kind="gap", title="", step="", time=None, detail=detail)]
    return rows


def _row(event: RunEvent, steps: str, detail: str) -> EventRow:
    return EventRow(kind=event.kind, title=event.title, step=steps, time=event.time, detail=detail)


def count_incidents(events: Sequence[RunEvent]) -> list[str]:
    """Returns phrases such as `2 restarts` for the run's restarts, rollbacks and skipped steps."""
    kinds = [event.kind for event in events]
    counts = {
        "restart": kinds.count("restart"),
        "rollback": kinds.count("rollback"),
        "skipped step": len({event.step for event in events if event.kind == "skipped"}),
    }
    return [format_count(count, noun) for noun, count in counts.items() if count]
