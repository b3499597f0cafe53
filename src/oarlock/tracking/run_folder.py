"""The run folder: who may write in it, and what in it belongs to a run."""

import contextlib
import json
import os
import re
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from oarlock.errors import InputError, OarlockError, join_names
from oarlock.io.atomic import write_atomically
from oarlock.io.decoding import read_small_file
from oarlock.io.files import (
    check_format_version,
    explain_os_errors,
    is_same_location,
    read_json_object,
    reject_url,
)
from oarlock.secrets import redact, resolve_references, with_references
from oarlock.tracking import metrics_file
from oarlock.tracking.log_file import is_a_runs_log
from oarlock.tracking.written_files import WrittenFiles

FORMAT = 1
_MARK = "# The resolved settings of an Oarlock run.\n"
_OUTPUT = re.compile(r"([\w-]*)-(\d{8,15})\.(txt|png)")
# The processes of a killed job hold its lock until all have ended, which may take 5 seconds.
_LOCK_PATIENCE = 6
# A network file system keeps the lock of a host that is lost, for about 90 seconds.
_LEASE = 180


@dataclass(frozen=True)
class RunProgress:
    """So that checkpoints that have gone missing are not taken for a run that never saved."""

    location: str
    saved: int | None = None
    finished: bool = False
    data_ranks: int = 1
    settings_crc32: int | None = None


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
        self.written_files = WrittenFiles(self.path)
        self._progress = self.path / "progress.json"
        self._lock = self.path / ".lock"

    def _own_files(self) -> list[Path]:
        """The settings come last: a folder is a run's for as long as they are in it."""
        return [self.metrics, self.events, self.log, self._progress, self.settings]

    def logged_outputs(self) -> list[tuple[str, int, Path]]:
        """The name, the step and the file of each."""
        known = (
            self.written_files.paths()
            if self.written_files.file.exists()
            else self.outputs.glob("*")
        )
        paths = (path for path in sorted(known) if path.parent == self.outputs)
        found = ((_OUTPUT.fullmatch(path.name), path) for path in paths if path.exists())
        return [(match[1], int(match[2]), path) for match, path in found if match]

    def contains_run(self) -> bool:
        """By the comment in its settings, or where those are lost by its progress."""
        head = b""
        if self.settings.is_file():
            with self.settings.open("rb") as file:
                head = file.read(4096)
        # Without NULs, for an editor that has saved it as UTF-16.
        is_marked = _MARK.strip().encode() in head.replace(b"\0", b"")
        return is_marked or (not head and self.has_progress())

    def saves_checkpoints_to(self, location: str) -> bool:
        is_a_run = self.contains_run() or self.has_progress()
        return is_a_run and is_same_location(self.read_progress().location, location)

    def explain_write_errors(
        self, kind: type[OarlockError] = InputError
    ) -> AbstractContextManager[None]:
        return explain_os_errors(f"Cannot write the run folder {self.path}", kind)

    @contextlib.contextmanager
    def lock(self, is_restart: bool = False) -> Iterator[None]:
        """Locks the folder. If no run begins in it, it is left as it was found."""
        reject_url(self.path, "a run folder")
        created = [f for f in (self.path, *self.path.parents) if not os.path.lexists(f)]
        lock = FileLock(self._lock)
        with self.explain_write_errors():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=_LEASE if is_restart else _LOCK_PATIENCE)
            except Timeout:
                raise InputError(
                    f"{self.path} is in use by another job. Wait for it, or choose another --out."
                ) from None
        try:
            with self.explain_write_errors():
                self._refuse_foreign()
            yield
        finally:
            with contextlib.suppress(OSError):
                if not self.contains_run():
                    self._lock.unlink()
            lock.release()
            with contextlib.suppress(OSError):
                for folder in created:
                    folder.rmdir()

    def _refuse_foreign(self) -> None:
        self.read_progress()  # It refuses a newer format.
        if self.contains_run():
            for path in filter(Path.is_dir, (self.metrics, self.events, self.log, self.settings)):
                raise InputError(f"{path} is a folder, where the run has a file. Move it away.")
            return
        if self.has_progress():
            raise InputError(
                f"{self.settings} is not as the run wrote it, and the run would write over it. "
                "Move it out of the run folder."
            )
        # A start that crashed has left only its log.
        needed = self.scratch, self.facts, self.origin, self.trackers, *self._own_files()
        if taken := [p for p in needed if p.exists() and (p != self.log or not is_a_runs_log(p))]:
            raise InputError(
                f"{self.path} is not a run folder, and a run would write over its "
                f"{join_names(path.name for path in taken)}. Choose another --out."
            )

    def was_started_with(self, text: str) -> bool:
        """Whether it was last started with these."""
        return self.read_progress().settings_crc32 == _checksum(_MARK + text)

    def settings_were_edited(self) -> bool:
        noted = self.read_progress().settings_crc32
        return noted not in (None, _checksum(read_small_file(self.settings, "settings file")))

    def clear(self, is_repeat: bool = False) -> None:
        """A run that begins again as it was keeps the story of its earlier starts."""
        story = [self.log, self.events, self.origin, self.trackers, self.settings]
        kept = story if is_repeat else [] if self.contains_run() else [self.log]
        folders = self.outputs, self.profiles, self.facts, self.origin, self.trackers
        self.written_files.remove(*(folder for folder in folders if folder not in kept))
        for path in self._own_files():
            if path not in kept:
                path.unlink(missing_ok=True)

    def write_settings(self, text: str, **progress: Any) -> None:
        write_atomically(self.settings, (_MARK + text).encode())
        self.update_progress(**progress, settings_crc32=_checksum(_MARK + text))

    def has_progress(self) -> bool:
        return read_json_object(self._progress).keys() >= {"format", "location", "saved"}

    def read_progress(self) -> RunProgress:
        """If the note is lost, that of a run which has yet to save."""
        noted = read_json_object(self._progress)
        check_format_version(noted, FORMAT, self._progress)
        values: list[Any] = [noted.get(field.name) for field in fields(RunProgress)]
        match values:
            case [str(place), int() | None, bool(), int(ranks), int() | None] if ranks > 0:
                place = resolve_references(place)
                place = (
                    place if "://" in place or place.startswith("${") else str(self.path / place)
                )
                return RunProgress(place, *values[1:])
        return RunProgress(str(self.checkpoints))

    def update_progress(self, **changes: Any) -> None:
        with self.explain_write_errors():
            noted = asdict(replace(self.read_progress(), **changes))
            # From the folder, which may be moved.
            noted["location"] = with_references(
                noted["location"].removeprefix(f"{self.path}{os.sep}")
            )
            write_atomically(self._progress, json.dumps({"format": FORMAT, **noted}).encode())

    def append_event(self, event: str, step: int, **details: Any) -> None:
        """Unlike records, events outlast a resume: they say what happened, not what counts."""
        line = json.dumps({"event": event, "step": step, "time": time.time(), **redact(details)})
        with self.events.open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    def read_records_at(self, steps: Iterable[int]) -> dict[str, metrics_file.Record]:
        """The last record of each split, among those of these steps."""
        with explain_os_errors(f"Cannot read {self.metrics}"):
            found = [
                metrics_file.read_records_by_step(self.metrics, n - 1, n) for n in sorted(steps)
            ]
            return {str(r.get("split")): r for some in found for _, same in some for r in same}


def _checksum(text: str) -> int:
    return zlib.crc32(text.strip().encode())
