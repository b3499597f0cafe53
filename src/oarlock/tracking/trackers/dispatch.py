"""Calls each tracker from a thread of its own, so that none can delay or end the run.

A tracker gets each step once and in order, across resumes too. Oarlock stores the last step that
each tracker has been given. At a start it rewinds a tracker that is ahead of the checkpoint, and
replays `metrics.jsonl` and the logged outputs to one that is behind.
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

log = logging.getLogger(__name__)

_MAX_STEPS_BEHIND = 10_000
_MAX_NUMBERS_IN_A_LIST = 256
_CATCH_UP_NOTICE = "The run's next start will give it what it lacks."


class TrackerDispatcher:
    """Collects what each step logs, and passes it to all the trackers once the step is complete."""

    def __init__(self, settings: Settings, folder: RunFolder) -> None:
        self._settings = settings
        self._folder = folder
        self._trackers: dict[str, object] = {}
        self._workers: list[_TrackerWorker] = []
        self._pending: dict[int, Values] = {}

    def build(self) -> None:
        """Builds the trackers that the settings name. A second `csv` is called `csv-2`."""
        counts: collections.Counter[str] = collections.Counter()
        for block in self._settings.log.trackers:
            counts[block.name] += 1
            suffix = f"-{counts[block.name]}" if counts[block.name] > 1 else ""
            tracker = block.build()
            self._trackers[block.name + suffix] = tracker
            if getattr(type(tracker), "log", None) is Tracker.log or not hasattr(tracker, "log"):
                raise InputError(f"{block.key}: {block.name} has no method log(step, values).")

    def start(self, step: int) -> None:
        """Starts each tracker's thread, for a run that goes on from `step`."""
        if not self._trackers:
            return
        folder = self._folder
        folder.trackers.mkdir(exist_ok=True)
        run_id = self._run_id()
        for name, tracker in self._trackers.items():
            settings = to_stored_data(self._settings)  # Each tracker gets a copy of its own.
            worker = _TrackerWorker(tracker, name, folder)
            self._workers.append(worker)
            worker.start(TrackedRun(run_id, folder.path.name, folder.trackers, settings, step))

    def _run_id(self) -> str:
        """Returns the run's identifier, which is made and stored at its first start."""
        file = self._folder.trackers / "run.json"
        run_id = read_json_object(file).get("id")
        if not isinstance(run_id, str):
            run_id = uuid.uuid4().hex[:16]
            self._folder.written_files.add(file)
            write_atomically(file, json.dumps({"id": run_id}).encode())
        return run_id

    def add_record(self, record: Mapping[str, Any]) -> None:
        """Adds a record's numbers to its step."""
        if self._workers:
            self.add_values(record["step"], _record_values(record))

    def add_values(self, step: int, values: Values) -> None:
        """Adds values to a step. The trackers get them at the next `flush`."""
        if self._workers:
            self._pending.setdefault(step, {}).update(values)

    def flush(self) -> None:
        """Queues the collected steps for the trackers, when nothing more will be added to them."""
        pending = self._pending
        self._pending = {}
        for step, values in pending.items():
            for worker in self._workers:
                worker.log(step, values)

    def rewind(self, step: int) -> None:
        """Drops what was collected after `step`, and asks the trackers to delete those steps."""
        self._pending = {key: values for key, values in self._pending.items() if key <= step}
        self.flush()
        for worker in self._workers:
            worker.rewind(step)

    def close(self, failed: bool, deadline: float) -> None:
        """Closes the trackers, and waits for them until `deadline` on the monotonic clock."""
        self.flush()
        for worker in self._workers:
            worker.close(failed)
        for worker in self._workers:
            worker.wait(deadline)


class _TrackerWorker:
    """One tracker and its thread. `start`, `log`, `rewind` and `close` only queue work for it."""

    def __init__(self, tracker: object, name: str, folder: RunFolder) -> None:
        self._tracker = tracker
        self._name = name
        self._folder = folder
        self._new_files = _NewFileWatcher(folder)
        self._last_step = 0  # The last step that the tracker has.
        self._failures = 0
        self._has_started = False
        self._is_abandoned = False
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=f"oarlock-{name}", daemon=True)

    def start(self, run: TrackedRun) -> None:
        self._tasks.put(functools.partial(self._start, run))
        self._thread.start()

    def log(self, step: int, values: Values) -> None:
        """Queues a step. A tracker that is too far behind gets no more until the next start."""
        if self._tasks.qsize() < _MAX_STEPS_BEHIND:
            self._tasks.put(functools.partial(self._log, step, values))
        elif not self._is_abandoned:
            self._is_abandoned = True
            log.warning(
                "The tracker %s has fallen too far behind. %s", self._name, _CATCH_UP_NOTICE
            )

    def rewind(self, step: int) -> None:
        self._tasks.put(functools.partial(self._rewind, step))

    def close(self, failed: bool) -> None:
        self._tasks.put(functools.partial(self._close, failed))
        self._tasks.put(None)

    def wait(self, deadline: float) -> None:
        """Waits for the thread to end, and abandons the tracker if it has not by the deadline."""
        self._thread.join(max(0, deadline - time.monotonic()))
        if self._thread.is_alive():
            self._is_abandoned = True
            log.warning("The tracker %s has not finished in time. %s", self._name, _CATCH_UP_NOTICE)

    # The methods below run in the tracker's thread.

    def _work(self) -> None:
        while (task := self._tasks.get()) is not None:
            with self._warn_on_error():
                task()

    def _start(self, run: TrackedRun) -> None:
        """Starts the tracker, and brings it to the step from which the run goes on."""
        last_step = self._call("start", run)
        path = run.folder / f".{safe_file_name(self._name)}.step"
        self._folder.written_files.add(path)
        path.touch()
        self._step_file = path.open("r+b", buffering=0)
        if type(last_step) is not int:
            last_step = int(self._step_file.read().strip(b"\0") or 0)
        self._store_last_step(last_step)
        self._has_started = True
        self._rewind(run.step)
        self._catch_up(run.step)

    def _log(self, step: int, values: Values) -> None:
        if self._is_abandoned or not self._has_started:
            return
        if step > self._last_step:
            # The step is stored before the call, so that a kill cannot make the tracker get it
            # twice.
            self._store_last_step(step)
            self._call("log", step, dict(values))
        elif step == self._last_step:
            # An evaluation at this step failed before, and the resumed run has now done it. The
            # tracker has the step without those metrics, so it gets the whole step again.
            self._rewind(step - 1)
            self._catch_up(step)

    def _rewind(self, step: int) -> None:
        if self._last_step > step and self._call("rewind", step) is not False:
            self._store_last_step(step)

    def _catch_up(self, until: int) -> None:
        """Gives the tracker the steps that it lacks, up to `until`, from the run folder."""
        if self._last_step >= until:
            return
        for step, values in _read_logged_steps(self._folder, self._last_step, until):
            with self._warn_on_error():
                self._log(step, values)

    def _close(self, failed: bool) -> None:
        if self._has_started:
            self._step_file.close()
            self._call("close", failed)

    def _store_last_step(self, step: int) -> None:
        # It is written in place and at a fixed width, so a kill leaves the old number or the new.
        self._step_file.seek(0)
        self._step_file.write(b"%20d" % step)
        self._last_step = step

    def _call(self, method: str, *arguments: object) -> object:
        """Calls a method of the tracker, or that of `Tracker` if the tracker has none."""
        default = functools.partial(getattr(Tracker, method), self._tracker)
        with self._new_files.watch(recursive=method != "log"):
            return getattr(self._tracker, method, default)(*arguments)

    @contextlib.contextmanager
    def _warn_on_error(self) -> Iterator[None]:
        """Swallows an error, and warns at the tracker's 1st, 10th, 100th failure and so on."""
        try:
            yield
        except (Exception, SystemExit) as error:
            self._failures += 1
            if math.log10(self._failures).is_integer():
                times = f" {self._failures:,} times" if self._failures > 1 else ""
                log.warning(
                    "The tracker %s has failed%s, and training goes on. %s",
                    self._name,
                    times,
                    format_error(error),
                )


class _NewFileWatcher:
    """Adds the files that a tracker creates to the run's `WrittenFiles`.

    Users may keep files of their own in `trackers/`. An entry counts as a tracker's if it appears
    there during one of the tracker's calls, or appears later within a folder that is a tracker's.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._root = folder.trackers
        self._written_files = folder.written_files
        self._top_level = {
            path for path in self._written_files.paths() if path.parent == self._root
        }
        self._known = {file for path in self._top_level for file in walk_paths(path)}

    @contextlib.contextmanager
    def watch(self, recursive: bool) -> Iterator[None]:
        """Adds the entries that appear in `trackers/` during the block to `WrittenFiles`.

        With `recursive`, it also looks for new files inside the trackers' existing folders.
        """
        before = set(os.listdir(self._root))
        try:
            yield
        finally:
            new = {self._root / name for name in os.listdir(self._root) if name not in before}
            self._top_level |= new
            searched = self._top_level if recursive else set(new)
            for path in searched:
                new |= set(walk_paths(path)) - self._known
            self._known |= new
            self._written_files.add(*sorted(new))


def _record_values(record: Mapping[str, Any]) -> Values:
    """Returns a record's numbers under `<split>/<name>`. A very long list is left out."""
    values: Values = {}
    for name, value in record.items():
        if name == "step":
            continue
        numbers = dict(_flatten_numbers(f"{record['split']}/{name}", value))
        if len(numbers) <= _MAX_NUMBERS_IN_A_LIST:
            values |= numbers
    return values


def _flatten_numbers(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """Yields a number under `name`, and a list's numbers under `name/0`, `name/1` and so on."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _flatten_numbers(f"{name}/{index}", item)
    elif not isinstance(value, str):
        yield name, math.nan if value is None else value


def _read_logged_steps(folder: RunFolder, after: int, until: int) -> Iterator[tuple[int, Values]]:
    """Yields each step with `after < step <= until`, and its values, from the run folder."""
    outputs: dict[int, list[tuple[str, Path]]] = {}
    for name, step, path in folder.logged_outputs():
        if after < step <= until:
            outputs.setdefault(step, []).append((name, path))
    output_steps = collections.deque(sorted(outputs))

    def outputs_at(step: int) -> Values:
        return {
            name: path.read_text("utf-8", "replace") if path.suffix == ".txt" else path
            for name, path in outputs.get(step, ())
        }

    for step, records in read_records_by_step(folder.metrics, after, until):
        while output_steps and output_steps[0] <= step:
            output_step = output_steps.popleft()
            if output_step < step:  # That step has outputs and no record.
                yield output_step, outputs_at(output_step)
        values: Values = {}
        for record in records:
            values |= _record_values(record)
        yield step, values | outputs_at(step)
    for step in output_steps:
        yield step, outputs_at(step)
