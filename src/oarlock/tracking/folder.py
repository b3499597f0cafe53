"""The run folder: who may write in it, and what in it belongs to a run."""

import contextlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from oarlock.errors import InputError, listing
from oarlock.system.durable import write_whole
from oarlock.tracking.log_file import is_a_runs_log
from oarlock.tracking.secrets import redacted

_MARK = "# The resolved settings of an Oarlock run.\n"
_OUTPUT = re.compile(r"([\w-]*)-(\d{8,})\.(txt|png)")
# The processes of a killed job hold its lock until all have ended, which may take 5 seconds.
_LOCK_PATIENCE = 6
# A network file system keeps the lock of a host that is lost, for about 90 seconds.
_LEASE = 180


@dataclass(frozen=True)
class Progress:
    """So that checkpoints that have gone missing are not taken for a run that never saved."""

    location: str
    saved: int | None = None
    finished: bool = False
    data_ranks: int = 1


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.settings = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.events = self.path / "events.jsonl"
        self.log = self.path / "train.log"
        self.outputs = self.path / "outputs"
        self.origin = self.path / "origin"
        self.trackers = self.path / "trackers"
        self.profiles = self.path / "profiles"
        self.checkpoints = self.path / "checkpoints"
        self.facts = self.path / "facts"
        self.scratch = self.path / ".scratch"
        self._progress = self.path / "progress.json"
        self._lock = self.path / ".lock"

    def _written(self) -> list[Path]:
        """The settings come last: a folder is a run's for as long as they are in it."""
        outputs = [path for _, _, path in self.logged_outputs()]
        made = self.scratch, *outputs, self.facts, self.origin, self.trackers
        paths = *made, self.metrics, self.events, self.log, self._progress, self.settings
        return [path for path in paths if path.exists()]

    def logged_outputs(self) -> list[tuple[str, int, Path]]:
        """The name, the step and the file of each."""
        found = ((_OUTPUT.fullmatch(path.name), path) for path in sorted(self.outputs.glob("*")))
        return [(match[1], int(match[2]), path) for match, path in found if match]

    def holds_a_run(self) -> bool:
        if not self.settings.is_file():
            return False
        with self.settings.open("rb") as file:
            return file.readline(200).strip() == _MARK.strip().encode()

    def saves_to(self, location: str) -> bool:
        return self.holds_a_run() and self.progress().location == location

    @contextlib.contextmanager
    def claimed(self, is_restart: bool = False) -> Iterator[None]:
        """Locks the folder. If no run begins in it, it is left as it was found."""
        created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        lock = FileLock(self._lock)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=_LEASE if is_restart else _LOCK_PATIENCE)
        except Timeout:
            raise InputError(
                f"{self.path} is in use by another job. Wait for it, or choose another --out."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot write the run folder {self.path}: {error.strerror}."
            ) from None
        try:
            # A start that crashed has left only its log.
            taken = [] if self.holds_a_run() else self._written()
            if taken := [path for path in taken if path != self.log or not is_a_runs_log(path)]:
                raise InputError(
                    f"{self.path} is not a run folder, and a run would write over its "
                    f"{listing(path.name for path in taken)}. Choose another --out."
                )
            yield
        finally:
            if not self.holds_a_run():
                self._lock.unlink(missing_ok=True)
            lock.release()
            with contextlib.suppress(OSError):
                for folder in created:
                    folder.rmdir()

    def has_settings(self, text: str) -> bool:
        return self.holds_a_run() and self.settings.read_bytes() == (_MARK + text).encode()

    def clear(self, is_repeat: bool = False) -> None:
        """A run that begins again as it was keeps the story of its earlier starts."""
        story = [self.log, self.events, self.origin, self.trackers, self.settings]
        kept = story if is_repeat else [] if self.holds_a_run() else [self.log]
        for path in (*self.profiles.glob("step-*-rank-*.json.gz"), *self._written()):
            if path in kept:
                continue
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()

    def write_settings(self, text: str) -> None:
        write_whole(self.settings, (_MARK + text).encode())

    def progress(self) -> Progress:
        try:
            noted = Progress(**json.loads(self._progress.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return Progress(str(self.checkpoints))
        return replace(noted, location=noted.location or str(self.checkpoints))

    def note_progress(self, **changes: Any) -> None:
        noted = asdict(replace(self.progress(), **changes))
        if noted["location"] == str(self.checkpoints):
            noted["location"] = None  # The folder may be moved.
        write_whole(self._progress, json.dumps(noted).encode())

    def note_event(self, event: str, step: int, **details: Any) -> None:
        """Unlike records, events outlast a resume: they say what happened, not what counts."""
        line = json.dumps({"event": event, "step": step, "time": time.time(), **redacted(details)})
        with self.events.open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    def records_by_step(self, after: int, until: int) -> Iterator[tuple[int, list[dict[str, Any]]]]:
        with contextlib.suppress(FileNotFoundError), self.metrics.open("rb") as file:
            file.seek(_end_of_step(file, after))
            records = takewhile(lambda r: r["step"] <= until, _records(file))
            for step, same in groupby(records, lambda r: r["step"]):
                yield step, list(same)

    def records_at(self, steps: Iterable[int]) -> dict[str, dict[str, Any]]:
        """The last record of each split, among those of these steps."""
        groups = (group for step in sorted(steps) for group in self.records_by_step(step - 1, step))
        return {record.get("split", ""): record for _, same in groups for record in same}

    def cut_records_after(self, step: int) -> None:
        """Those steps will be run, and recorded, again."""
        with contextlib.suppress(FileNotFoundError), self.metrics.open("r+b") as file:
            file.truncate(_end_of_step(file, step))


def _records(file: BinaryIO) -> Iterator[dict[str, Any]]:
    """Those from here on. A last line that was cut short is none."""
    while (line := file.readline()).endswith(b"\n"):
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if isinstance(record, dict) and isinstance(record.get("step"), int | float):
            yield record


def _end_of_step(file: BinaryIO, step: int) -> int:
    """Where the records up to this step end. They are in order, so few lines have to be read."""
    low, high = 0, file.seek(0, os.SEEK_END)
    while low < high:
        middle = (low + high) // 2
        file.seek(max(middle - 1, 0))
        if middle:
            file.readline()
        found = next(_records(file), None)
        if found and found["step"] <= step:
            low = file.tell()
        else:
            high = middle
    return low
