"""Finds run folders, and reads what they hold now. It never writes in one, or locks it."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from oarlock.errors import InputError
from oarlock.report.page import is_page
from oarlock.report.records import Series, read_lines, read_records
from oarlock.settings.reading.syntax import read_settings_file
from oarlock.system.places import explained
from oarlock.tracking.folder import RunFolder

_CHECKPOINT = re.compile(r"step-(\d{8,15})")
_PHASE = "seconds/"


class RecordedRun:
    def __init__(self, name: str, path: Path) -> None:
        self.name, self.folder = name, RunFolder(path)
        with contextlib.suppress(OSError):
            self.folder.progress()  # It refuses a newer format.
        self.notes: list[str] = []
        """What the report had to leave out, and why."""
        self.settings = self._read_settings()
        self.splits = read_records(self.folder.metrics, self.notes)
        self.events = self._read_events()
        train = self.splits.get("train", {})
        self.phases = {n.removeprefix(_PHASE): s for n, s in train.items() if n.startswith(_PHASE)}
        """Seconds since the record before."""

    def _read_settings(self) -> dict[str, Any]:
        if not self.folder.settings.exists():
            self.notes.append(f"There is no {self.folder.settings.name}.")
            return {}
        try:
            return read_settings_file(self.folder.settings)
        except InputError as error:
            self.notes.append(str(error))
            return {}

    def _read_events(self) -> list[dict[str, Any]]:
        lines = [line for some in read_lines(self.folder.events, self.notes) for line in some]
        events = [event for event in lines if isinstance(event.get("event"), str)]
        if not any(event["event"] == "checkpoint" for event in events):
            names = (_CHECKPOINT.fullmatch(p.name) for p in self.folder.checkpoints.glob("step-*"))
            steps = sorted(int(name[1]) for name in names if name)
            events = [{"event": "checkpoint", "step": step} for step in steps] + events
        return events

    def series(self, split: str, name: str) -> Series | None:
        return self.splits.get(split, {}).get(name)

    def last_step(self) -> int:
        columns = (series for split in self.splits.values() for series in split.values())
        return int(max((series.steps[-1] for series in columns), default=0))

    def clock(self) -> Series | None:
        """The seconds that the run had taken at each record, from step 0."""
        if not self.phases:
            return None
        phases = [phase.finite() for phase in self.phases.values()]
        steps = np.concatenate([[0], *(phase.steps for phase in phases)]).astype(float)
        seconds = np.concatenate([[0], *(phase.values for phase in phases)])
        steps, places = np.unique(steps, return_inverse=True)
        return Series(steps, np.bincount(places, seconds).cumsum(dtype=float))


def find_runs(locations: Sequence[str | os.PathLike[str]]) -> dict[str, Path]:
    """By name. A folder that is no run stands for the runs inside it."""
    found: dict[Path, Path] = {}
    for location in locations:
        with explained(f"Cannot read {location}"):
            for path in _runs_at(os.fspath(location)):
                found.setdefault(path.resolve(), path)
    if not found:
        raise InputError("Name at least one run folder.")
    return _named(list(found.values()))


def _runs_at(location: str) -> list[Path]:
    if "://" in location:
        raise InputError(f"{location} is a URL. A report reads run folders on this machine.")
    path = Path(os.path.normpath(Path(location).expanduser().absolute()))
    if not path.exists():
        raise InputError(f"There is no run folder {location}.")
    if path.is_file():
        if is_page(path):  # `runs/*` takes in an earlier report.
            return []
        if not _is_run(path.parent):
            raise InputError(f"{location} is a file. Name a run's folder.")
        return [path.parent]
    inside = [path] if _is_run(path) else sorted(filter(_is_run, path.iterdir()))
    if not inside:
        raise InputError(
            f"{location} is not a run folder, and holds none: there is no metrics.jsonl, "
            "and no config.yaml that Oarlock wrote."
        )
    return inside


def _is_run(path: Path) -> bool:
    folder = RunFolder(path)
    return folder.metrics.is_file() or folder.holds_a_run()


def _named(paths: list[Path]) -> dict[str, Path]:
    """Each takes as much of the end of its path as tells it from the others."""
    names = [path.name for path in paths]
    for depth in range(2, max(len(path.parts) for path in paths) + 1):
        uses = Counter(names)
        pairs = zip(names, paths, strict=True)
        names = [n if uses[n] == 1 else Path(*path.parts[-depth:]).as_posix() for n, path in pairs]
    return dict(zip(names, paths, strict=True))
