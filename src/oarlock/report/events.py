"""What happened in a run, in words: as marks on its curves, and as a list."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from oarlock.report.formatting import count, number, shortened

MARKS = {
    "restart": "Restart",
    "checkpoint": "Checkpoint",
    "skipped": "Skipped step",
    "rollback": "Rollback",
    "slow": "Slow rank",
    "stop": "Stop",
    "failure": "Failure",
    "other": "Other event",
}
_TITLES = MARKS | {"start": "Start", "finish": "Finish"}
_MARKS_OF_A_KIND = 120
_MOST_ROWS = 120


class Happening(NamedTuple):
    kind: str
    title: str
    step: int
    time: float | None
    detail: str


def happenings(events: Sequence[dict[str, Any]]) -> Iterator[Happening]:
    has_started = False
    for event in events:
        kind = event["event"]
        time = event.get("time")
        if kind == "start":
            kind = "restart" if has_started or event["step"] else "start"
            has_started = True
        time = time if isinstance(time, int | float) and 0 < time < 1e11 else None
        title = _TITLES.get(kind, shortened(kind, 60))
        known = kind if kind in _TITLES else "other"
        yield Happening(known, title, event["step"], time, shortened(_detail(kind, event), 2000))


def _detail(kind: str, event: dict[str, Any]) -> str:
    given = {n: v for n, v in event.items() if n not in ("event", "step", "time") and v is not None}
    parts = [str(given.pop(name)) for name in ("reason", "message", "layout") if name in given]
    if kind in ("start", "restart"):
        parts += ["restarted by its launcher"] if given.pop("restart", False) else []
        # The layout says how many ranks there are.
        usual = {"hosts": 1, "ranks": given.get("ranks") if parts else None}
        given = {name: value for name, value in given.items() if value != usual.get(name)}
    if kind == "rollback" and "to" in given:
        parts.append(f"to step {number(given.pop('to'))}")
    match given.get("positions"):
        case [int(first), int(stop)]:
            parts.append(f"samples {first:,} to {stop - 1:,}")
            del given["positions"]
    for name, value in given.items():
        items = value if isinstance(value, list) else [value]
        parts += [f"{name.replace('_', ' ')} {', '.join(map(number, items))}"] if items else []
    return "; ".join(parts)


def marks(happened: Sequence[Happening], share: float) -> list[dict[str, Any]]:
    """Where a kind has too many, close ones have one mark."""
    kinds = defaultdict(list)
    most = max(1, int(_MARKS_OF_A_KIND * share))
    # What a resume repeated, it did at the same step. Each restart and failure is one more.
    for place, one in enumerate(happened):
        kinds[one.kind].append((one.step if one.kind in ("checkpoint", "skipped") else -place, one))
    found = []
    for kind in MARKS:
        ones = sorted(dict(kinds[kind]).values(), key=lambda one: one.step)
        width = ones[-1].step // most + 1 if len(ones) > most else 1
        near = defaultdict(list)
        for one in ones:
            near[one.step // width].append(one)
        for first, *others in near.values():
            text = f"{first.title} at step {first.step:,}"
            if others:
                text += f", and {len(others):,} more up to step {others[-1].step:,}"
            elif first.detail:
                text += f": {shortened(first.detail, 160)}"
            found.append({"kind": kind, "x": first.step, "text": text})
    return found


def rows(happened: Sequence[Happening], share: float) -> list[dict[str, Any]]:
    """In order. Checkpoints in a row share one, and so do long streaks of another kind."""
    found = []
    most = max(6, int(_MOST_ROWS * share))
    for (kind, _), alike in itertools.groupby(happened, lambda one: (one.kind, one.title)):
        streak = list(alike)
        if len(streak) > (1 if kind == "checkpoint" else 5):
            first = streak[0]
            last = streak[-1]
            detail = count(len(streak), "time") + (f". The last: {last.detail}" * bool(last.detail))
            steps = f"{first.step:,} to {last.step:,}"
            found.append({**last._asdict(), "step": steps, "detail": detail})
        else:
            found += [{**one._asdict(), "step": f"{one.step:,}"} for one in streak]
    if len(found) > most:
        head = most // 3
        tail = most - most // 3
        gap = f"{len(found) - most:,} more are in events.jsonl"
        found[head:-tail] = [{"kind": "gap", "title": "", "step": "", "time": None, "detail": gap}]
    return found


def tally(happened: Sequence[Happening]) -> list[str]:
    """What a reader of the summary should know of."""
    skipped = len({one.step for one in happened if one.kind == "skipped"})
    kinds = [one.kind for one in happened]
    counts = {"restart": kinds.count("restart"), "rollback": kinds.count("rollback")}
    return [count(n, noun) for noun, n in {**counts, "skipped step": skipped}.items() if n]
