"""Records the files that trackers make, in a folder where the user may keep some too.

Feeds each tracker from a thread of its own, so that none can hold up or end the run.
"""

import collections
import contextlib
import functools
import json
import logging
import math
import os
import queue
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from oarlock.errors import InputError
from oarlock.io.atomic import write_atomically
from oarlock.io.files import read_json_object
from oarlock.settings import Settings, to_stored_data
from oarlock.settings.registry import format_error
from oarlock.tracking.metrics_file import read_records_by_step
from oarlock.tracking.run_folder import RunFolder
from oarlock.tracking.trackers.interface import TrackedRun, Tracker, Values
from oarlock.tracking.written_files import safe_file_name, walk_paths


class _NewFileWatcher:
    """A tracker's are those that appear during its calls, and new ones in its own folders."""

    def __init__(self, folder: RunFolder) -> None:
        self._home = folder.trackers
        self._written = folder.written_files
        self._own = {path for path in self._written.paths() if path.parent == self._home}
        self._known = {file for path in self._own for file in walk_paths(path)}

    @contextlib.contextmanager
    def watching(self, deeply: bool) -> Iterator[None]:
        before = set(os.listdir(self._home))
        try:
            yield
        finally:
            new = {self._home / name for name in os.listdir(self._home) if name not in before}
            self._own |= new
            for path in self._own if deeply else set(new):
                new |= set(walk_paths(path)) - self._known
            self._known |= new
            self._written.add(*sorted(new))


log = logging.getLogger(__name__)

_MOST_STEPS_BEHIND = 10_000
_MOST_NUMBERS_IN_A_LIST = 256
_CATCH_UP = "The run's next start will give it what it lacks."


def _numbers(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, list):
        for number, item in enumerate(value):
            yield from _numbers(f"{name}/{number}", item)
    elif not isinstance(value, str):
        yield name, math.nan if value is None else value


def values_of(record: Mapping[str, Any]) -> Values:
    values: Values = {}
    for name in [name for name in record if name != "step"]:
        found = dict(_numbers(f"{record['split']}/{name}", record[name]))
        values |= found if len(found) <= _MOST_NUMBERS_IN_A_LIST else {}
    return values


def _recorded(folder: RunFolder, after: int, until: int) -> Iterator[tuple[int, Values]]:
    """Those steps' values, from the run folder."""
    outputs: dict[int, list[tuple[str, Path]]] = {}
    for name, step, path in folder.logged_outputs():
        if after < step <= until:
            outputs.setdefault(step, []).append((name, path))
    waiting = collections.deque(sorted(outputs))

    def outputs_at(step: int) -> Values:
        return {
            name: path.read_text("utf-8", "replace") if path.suffix == ".txt" else path
            for name, path in outputs.get(step, ())
        }

    for step, records in read_records_by_step(folder.metrics, after, until):
        while waiting and waiting[0] <= step:
            if (earlier := waiting.popleft()) < step:
                yield earlier, outputs_at(earlier)
        yield step, {n: v for r in records for n, v in values_of(r).items()} | outputs_at(step)
    yield from ((step, outputs_at(step)) for step in waiting)


class _Feed:
    def __init__(self, tracker: Any, name: str, folder: RunFolder) -> None:
        self._tracker = tracker
        self.name = name
        self._folder = folder
        self._belongings = _NewFileWatcher(folder)
        self._held = self._failures = 0
        self._has_started = self._is_given_up = False
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._work, name=f"oarlock-{name}", daemon=True)

    def _call(self, method: str, *arguments: Any) -> Any:
        default = functools.partial(getattr(Tracker, method), self._tracker)
        with self._belongings.watching(deeply=method != "log"):
            return getattr(self._tracker, method, default)(*arguments)

    @contextlib.contextmanager
    def _forgiven(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self._failures += 1
            if math.log10(self._failures).is_integer():
                times = f" {self._failures:,} times" if self._failures > 1 else ""
                log.warning(
                    "The tracker %s has failed%s, and training goes on. %s",
                    *(self.name, times, format_error(error)),
                )

    def _work(self) -> None:
        while (task := self._tasks.get()) is not None:
            with self._forgiven():
                task()

    def _hold(self, step: int) -> None:
        # In place and at one width, so that a kill leaves the old number or the new.
        self._note.seek(0)
        self._note.write(b"%20d" % step)
        self._held = step

    def _start(self, run: TrackedRun) -> None:
        held = self._call("start", run)
        note = run.folder / f".{safe_file_name(self.name)}.step"
        self._folder.written_files.add(note)
        note.touch()
        self._note = note.open("r+b", buffering=0)
        self._hold(held if type(held) is int else int(self._note.read().strip(b"\0") or 0))
        self._has_started = True
        self._rewind(run.step)
        self._catch_up(run.step)

    def _catch_up(self, until: int) -> None:
        if self._held >= until:
            return
        for step, values in _recorded(self._folder, self._held, until):
            with self._forgiven():
                self._log(step, values)

    def _rewind(self, step: int) -> None:
        if self._held > step and self._call("rewind", step) is not False:
            self._hold(step)

    def _log(self, step: int, values: Values) -> None:
        if self._is_given_up or not self._has_started:
            return
        if step > self._held:
            self._hold(step)  # First, so that no kill can double it.
            self._call("log", step, dict(values))
        elif step == self._held:  # A resume has made up for an evaluation that failed.
            self._rewind(step - 1)
            self._catch_up(step)

    def _close(self, failed: bool) -> None:
        if self._has_started:
            self._note.close()
            self._call("close", failed)

    def start(self, run: TrackedRun) -> None:
        self._tasks.put(functools.partial(self._start, run))
        self.thread.start()

    def log(self, step: int, values: Values) -> None:
        if self._tasks.qsize() < _MOST_STEPS_BEHIND:
            self._tasks.put(functools.partial(self._log, step, values))
        elif not self._is_given_up:
            self._is_given_up = True
            log.warning("The tracker %s has fallen too far behind. %s", self.name, _CATCH_UP)

    def rewind(self, step: int) -> None:
        self._tasks.put(functools.partial(self._rewind, step))

    def close(self, failed: bool) -> None:
        self._tasks.put(functools.partial(self._close, failed))
        self._tasks.put(None)

    def wait(self, deadline: float) -> None:
        self.thread.join(max(0, deadline - time.monotonic()))
        if self.thread.is_alive():
            self._is_given_up = True
            log.warning("The tracker %s has not finished in time. %s", self.name, _CATCH_UP)


class TrackerDispatcher:
    """Gathers what a step records, and hands it over when nothing more can join it."""

    def __init__(self, settings: Settings, folder: RunFolder) -> None:
        self._settings = settings
        self._folder = folder
        self._made: dict[str, Any] = {}
        self._feeds: list[_Feed] = []
        self._pending: dict[int, Values] = {}

    def prepare(self) -> None:
        seen: collections.Counter[str] = collections.Counter()
        for block in self._settings.log.trackers:
            seen[block.name] += 1
            name = block.name + (f"-{seen[block.name]}" if seen[block.name] > 1 else "")
            self._made[name] = tracker = block.build()
            if getattr(type(tracker), "log", None) is Tracker.log or not hasattr(tracker, "log"):
                raise InputError(f"{block.key}: {block.name} has no method log(step, values).")

    def start(self, step: int) -> None:
        if not self._made:
            return
        home = self._folder.trackers
        home.mkdir(exist_ok=True)
        identity = read_json_object(home / "run.json").get("id")
        if not isinstance(identity, str):
            identity = uuid.uuid4().hex[:16]
            self._folder.written_files.add(home / "run.json")
            write_atomically(home / "run.json", json.dumps({"id": identity}).encode())
        for name, tracker in self._made.items():
            settings = to_stored_data(self._settings)
            self._feeds.append(feed := _Feed(tracker, name, self._folder))
            feed.start(TrackedRun(identity, self._folder.path.name, home, settings, step))

    def record(self, record: Mapping[str, Any]) -> None:
        if self._feeds:
            self.add(record["step"], values_of(record))

    def add(self, step: int, values: Values) -> None:
        if self._feeds:
            self._pending.setdefault(step, {}).update(values)

    def hand_over(self) -> None:
        pending = self._pending
        self._pending = {}
        for step, values in pending.items():
            for feed in self._feeds:
                feed.log(step, values)

    def rewind(self, step: int) -> None:
        self._pending = {n: values for n, values in self._pending.items() if n <= step}
        self.hand_over()
        for feed in self._feeds:
            feed.rewind(step)

    def close(self, failed: bool, deadline: float) -> None:
        self.hand_over()
        for feed in self._feeds:
            feed.close(failed)
        for feed in self._feeds:
            feed.wait(deadline)
