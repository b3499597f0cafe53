"""Defines the run folder: its files, its lock, and the checks that protect users' own files.

config.yaml      the resolved settings; its first line marks the folder as a run's
progress.json    where the checkpoints are, and the last step that was saved
metrics.jsonl    a record for each logged step
events.jsonl     starts, stops, failures, skipped updates and rollbacks
train.log        messages and errors
checkpoints/     unless `checkpoint.path` puts them elsewhere
facts/           what the model and the task were told about the data, such as a tokenizer
origin/          the command, code and packages of each start
outputs/         logged text and images
profiles/        the profiler's traces
trackers/        the trackers' own files
"""

import contextlib
import json
import os
import re
import threading
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, TypedDict, Unpack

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
from oarlock.tracking.log_file import is_run_log
from oarlock.tracking.metrics_file import MetricsRecord, read_records_by_step
from oarlock.tracking.written_files import WrittenFiles

FORMAT = 1
_SETTINGS_HEADER = "# The resolved settings of an Oarlock run.\n"
_OUTPUT_FILE_NAME = re.compile(r"([\w-]*)-(\d{8,15})\.(txt|png)")
# The processes of a killed job hold its lock until all have ended, which may take 5 seconds.
_LOCK_TIMEOUT_SECONDS = 6
# A network file system keeps the lock of a host that is lost for about 90 seconds.
_RESTART_LOCK_TIMEOUT_SECONDS = 180


@dataclass(frozen=True)
class RunProgress:
    """The content of `progress.json`.

    With it, a run whose checkpoints have gone missing is not taken for one that never saved.

    Attributes:
        location: The path or URL of the checkpoints.
        saved: The step of the newest checkpoint, or None if there has been none.
        finished: Whether the run has reached its end.
        data_ranks: The number of data-parallel ranks at the run's last start.
        settings_crc32: The checksum of `config.yaml` as the run wrote it.
        pass_limits: What `batch.micro: auto` or `recompute: auto` has decided, as a checkpoint
            has it. It also has the decisions that were made after the newest checkpoint.
    """

    location: str
    saved: int | None = None
    finished: bool = False
    data_ranks: int = 1
    settings_crc32: int | None = None
    pass_limits: Any = None


class _ProgressChanges(TypedDict, total=False):
    """Any of the fields of `RunProgress`, as keyword arguments."""

    location: str
    saved: int | None
    finished: bool
    data_ranks: int
    settings_crc32: int | None
    pass_limits: Any


# The loop and the thread that saves checkpoints both change `progress.json`.
_PROGRESS_LOCK = threading.Lock()


class RunFolder:
    """The paths within a run folder, and what a run does with them. Creating one writes nothing."""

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

    def contains_run(self) -> bool:
        """Returns whether a run has written to this folder.

        It has if `config.yaml` has the header comment that Oarlock writes. If that file is missing
        or empty, a `progress.json` that a run wrote counts instead.
        """
        head = b""
        if self.settings.is_file():
            with self.settings.open("rb") as file:
                head = file.read(4096)
        if not head:
            return self.has_progress()
        # NULs are dropped, because an editor may have saved the file as UTF-16.
        return _SETTINGS_HEADER.strip().encode() in head.replace(b"\0", b"")

    def saves_checkpoints_to(self, location: str) -> bool:
        """Returns whether the folder has a run whose checkpoints are at that path or URL."""
        has_run = self.contains_run() or self.has_progress()
        return has_run and is_same_location(self.read_progress().location, location)

    def explain_write_errors(
        self, kind: type[OarlockError] = InputError
    ) -> AbstractContextManager[None]:
        """Returns a context that re-raises an `OSError` as the class `kind`, naming this folder."""
        return explain_os_errors(f"Cannot write the run folder {self.path}", kind)

    @contextlib.contextmanager
    def lock(self, is_restart: bool = False) -> Iterator[None]:
        """Creates the folder, locks it against other jobs, and checks that a run may write in it.

        If no run has begun by the end of the block, the lock file and any newly created folders are
        removed. With `is_restart`, it waits longer for the lock, which a lost host of the same job
        may still hold.
        """
        reject_url(self.path, "a run folder")
        created = [path for path in (self.path, *self.path.parents) if not os.path.lexists(path)]
        timeout = _RESTART_LOCK_TIMEOUT_SECONDS if is_restart else _LOCK_TIMEOUT_SECONDS
        lock = FileLock(self._lock)
        with self.explain_write_errors():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=timeout)
            except Timeout:
                raise InputError(
                    f"{self.path} is in use by another job. Wait for it, or choose another --out."
                ) from None
        try:
            with self.explain_write_errors():
                self._check_safe_to_write()
            yield
        finally:
            with contextlib.suppress(OSError):
                if not self.contains_run():
                    self._lock.unlink()
            lock.release()
            with contextlib.suppress(OSError):
                for folder in created:
                    folder.rmdir()

    def _check_safe_to_write(self) -> None:
        """Raises `InputError` if a run would overwrite a file or folder that no run has written."""
        self.read_progress()  # This refuses a newer format.
        if self.contains_run():
            for path in (self.metrics, self.events, self.log, self.settings):
                if path.is_dir():
                    raise InputError(f"{path} is a folder, where the run has a file. Move it away.")
            return
        if self.has_progress():
            raise InputError(
                f"{self.settings} is not as the run wrote it, and the run would write over it. "
                "Move it out of the run folder."
            )
        needed = self.scratch, self.facts, self.origin, self.trackers, *self._top_level_files()
        taken = [path for path in needed if path.exists()]
        if self.log in taken and is_run_log(self.log):  # It is from a start that crashed early.
            taken.remove(self.log)
        if taken:
            raise InputError(
                f"{self.path} is not a run folder, and a run would write over its "
                f"{join_names(path.name for path in taken)}. Choose another --out."
            )

    def _top_level_files(self) -> list[Path]:
        """Returns the run's files in the order in which to delete them.

        `config.yaml` comes last, so that `contains_run` still recognises a partly cleared folder.
        """
        return [self.metrics, self.events, self.log, self._progress, self.settings]

    def clear(self, is_repeat: bool = False) -> None:
        """Deletes what an earlier run wrote, except for its checkpoints. Users' own files stay.

        Args:
            is_repeat: Whether the same run begins again from step 0, as after a crash before its
                first checkpoint. The log, the events, `config.yaml`, `origin/` and `trackers/` are
                then kept.
        """
        if is_repeat:
            kept = [self.log, self.events, self.origin, self.trackers, self.settings]
        elif self.contains_run():
            kept = []
        else:
            kept = [self.log]  # It is from a start that crashed early.
        folders = self.outputs, self.profiles, self.facts, self.origin, self.trackers
        self.written_files.remove(*(folder for folder in folders if folder not in kept))
        for path in self._top_level_files():
            if path not in kept:
                path.unlink(missing_ok=True)

    def write_settings(self, text: str, **progress: Unpack[_ProgressChanges]) -> None:
        """Writes `config.yaml`, which marks this as a run folder, and updates `progress.json`."""
        content = _SETTINGS_HEADER + text
        write_atomically(self.settings, content.encode())
        progress["settings_crc32"] = _checksum(content)
        self.update_progress(**progress)

    def was_started_with(self, text: str) -> bool:
        """Returns whether `text` is the YAML of the settings with which the run last started."""
        return self.read_progress().settings_crc32 == _checksum(_SETTINGS_HEADER + text)

    def settings_were_edited(self) -> bool:
        """Returns whether `config.yaml` differs from what the run wrote."""
        written = self.read_progress().settings_crc32
        return written not in (None, _checksum(read_small_file(self.settings, "settings file")))

    def has_progress(self) -> bool:
        """Returns whether the folder has a `progress.json` that a run wrote."""
        return read_json_object(self._progress).keys() >= {"format", "location", "saved"}

    def read_progress(self) -> RunProgress:
        """Reads `progress.json`. If that is lost or damaged, the run counts as not yet saved."""
        content = read_json_object(self._progress)
        check_format_version(content, FORMAT, self._progress)
        values: list[Any] = [content.get(field.name) for field in fields(RunProgress)]
        match values:
            case [str(stored), int() | None, bool(), int(ranks), int() | None, _] if ranks > 0:
                location = resolve_references(stored)
                if "://" not in location and not location.startswith("${"):
                    location = str(self.path / location)
                return RunProgress(location, *values[1:])
        return RunProgress(str(self.checkpoints))

    def update_progress(self, **changes: Unpack[_ProgressChanges]) -> None:
        """Changes the given fields of `progress.json`."""
        with _PROGRESS_LOCK, self.explain_write_errors():
            content = asdict(replace(self.read_progress(), **changes))
            # A location inside the run folder is stored relative to it, so the folder can be moved.
            relative = content["location"].removeprefix(f"{self.path}{os.sep}")
            content["location"] = with_references(relative)
            if content["pass_limits"] is None:
                del content["pass_limits"]
            write_atomically(self._progress, json.dumps({"format": FORMAT, **content}).encode())

    def append_event(self, event: str, step: int, **details: object) -> None:
        """Adds a line to `events.jsonl`.

        When a run goes back to an earlier step, `metrics.jsonl` is truncated, but the events stay,
        because they are the run's history.
        """
        line = json.dumps({"event": event, "step": step, "time": time.time(), **redact(details)})
        with self.events.open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    def read_records_at(self, steps: Iterable[int]) -> dict[str, MetricsRecord]:
        """Returns each split's latest record in `metrics.jsonl`, looking only at these steps."""
        latest = {}
        with explain_os_errors(f"Cannot read {self.metrics}"):
            for step in sorted(steps):
                for _, records in read_records_by_step(self.metrics, step - 1, step):
                    for record in records:
                        latest[str(record.get("split"))] = record
        return latest

    def logged_outputs(self) -> list[tuple[str, int, Path]]:
        """Returns the name, the step and the file of each text and image that was logged."""
        has_list = self.written_files.file.exists()
        candidates = self.written_files.paths() if has_list else self.outputs.glob("*")
        outputs = []
        for path in sorted(candidates):
            if path.parent == self.outputs and path.exists():
                match = _OUTPUT_FILE_NAME.fullmatch(path.name)
                if match:
                    outputs.append((match[1], int(match[2]), path))
        return outputs


def _checksum(text: str) -> int:
    return zlib.crc32(text.strip().encode())
