"""Provides the `aim` tracker."""

import contextlib
import hashlib
import importlib
import json
import os
from pathlib import Path
from typing import Any

from oarlock.extras import import_extra
from oarlock.io.atomic import write_atomically
from oarlock.io.files import read_json_object
from oarlock.tracking.trackers.interface import TrackedRun, Tracker, Values

_SYSTEM_METRICS_SECONDS = 10


class Aim(Tracker):
    """Writes the run into an Aim repository.

    Args:
        repo: The repository's folder, or a server as in `aim://host:53800`. By default the run has
            a repository of its own, in `trackers/aim`.
        experiment: The experiment that the run belongs to.
        name: The run's name in Aim. By default it is the name of the run folder.
        description: The run's description.
        tags: The run's tags.
        system_metrics: Whether Aim also samples the use of the CPU, the memory and the GPUs.
    """

    def __init__(
        self,
        repo: str | Path | None = None,
        experiment: str | None = None,
        name: str | None = None,
        description: str | None = None,
        tags: list[str] | None = None,
        system_metrics: bool = False,
    ) -> None:
        # Pillow is imported now, in the main thread. Otherwise the tracker's thread might use it
        # while the training loop is still halfway through importing it.
        with contextlib.suppress(ImportError):
            importlib.import_module("PIL.Image")
        self._aim = import_extra("aim", "aim", "This tracker")
        self._repo = None if repo is None else os.fspath(repo)
        self._experiment = experiment
        self._name = name
        self._description = description
        self._tags = tags or []
        self._system_metrics = system_metrics
        self._run: Any = None  # The library is optional, so its types are not imported.

    def start(self, run: TrackedRun) -> int | None:
        """Continues this run's Aim run, or creates one if the repository does not have it."""
        location = self._repo or str(run.folder / "aim")
        is_new_repo = "://" not in location and not self._aim.Repo.exists(location)
        repo = self._aim.Repo.from_path(location, init=is_new_repo)
        # Aim chooses a run's hash itself, so the hash is noted in a file for each repository.
        digest = hashlib.sha256((self._repo or "").encode()).hexdigest()
        self._note_path = run.folder / f".aim-{digest[:12]}.json"
        note = read_json_object(self._note_path)
        is_known = isinstance(note.get("hash"), str) and repo.run_exists(note["hash"])
        self._run = self._aim.Run(
            note["hash"] if is_known else None,
            repo=repo,
            experiment=self._experiment,
            # A killed job leaves Aim's lock behind. Holding the run folder proves it stale.
            force_resume=is_known and bool(note.get("is_open")),
            system_tracking_interval=_SYSTEM_METRICS_SECONDS if self._system_metrics else None,
            # These would store the environment's secrets, and capture the process's output.
            log_system_params=False,
            capture_terminal_logs=False,
        )
        self._write_note(is_open=True)
        self._run.name = self._name or run.name
        if self._description is not None:
            self._run.description = self._description
        for tag in self._tags:
            if tag not in self._run.tags:
                self._run.add_tag(tag)
        self._run["hparams"] = run.settings
        return None if is_known else 0

    def _write_note(self, is_open: bool) -> None:
        note = {"hash": self._run.hash, "is_open": is_open}
        write_atomically(self._note_path, json.dumps(note).encode())

    def _to_aim_value(self, value: float | str | Path) -> object:
        if isinstance(value, Path):
            return self._aim.Image(str(value))
        if isinstance(value, str):
            return self._aim.Text(value.encode(errors="replace").decode())
        return float(value)

    def log(self, step: int, values: Values) -> None:
        """Stores a step's numbers, texts and images."""
        for name, value in values.items():
            self._run.track(self._to_aim_value(value), name=name, step=step)

    def rewind(self, step: int) -> bool:
        """Asks for the later steps again. Aim cannot delete a value, but a new one replaces it."""
        return True

    def close(self, failed: bool) -> None:
        """Closes the Aim run, which releases its lock."""
        if self._run is not None:
            self._run.close()
            self._write_note(is_open=False)
