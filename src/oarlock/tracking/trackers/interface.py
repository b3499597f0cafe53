"""Defines the public interface of a tracker, which users implement to send records elsewhere."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

Values = dict[str, float | str | Path]
"""One step's numbers under `<split>/<name>`, and its texts and PNG files under their own names."""


@dataclass(frozen=True)
class TrackedRun:
    """Describes the run to a tracker's `start` method."""

    id: str
    """A random identifier of the run, which stays the same after a resume."""
    name: str
    """The name of the run folder."""
    folder: Path
    """The folder for the trackers' own files. `--overwrite` deletes them."""
    settings: dict[str, Any]
    """The run's resolved settings."""
    step: int
    """The step from which the run goes on: 0, or that of the checkpoint it resumes from."""


class Tracker:
    """The base class of trackers, which receive a run's metrics and logged outputs.

    A tracker needs only a `log` method, and need not inherit from this class. The first rank calls
    its methods from a background thread, so a slow or failing tracker does not disturb training.
    """

    def start(self, run: TrackedRun) -> int | None:
        """Prepares for the run, and may return the last step that the tracker has stored.

        Oarlock then calls `log` for any later steps that the run folder has. If this returns None,
        Oarlock assumes that the tracker has stored every step that it was given before.
        """
        return None

    def log(self, step: int, values: Values) -> None:
        """Stores everything that the run has logged at a step. Steps come once each, in order."""
        raise NotImplementedError

    def rewind(self, step: int) -> bool:
        """Deletes the steps after `step`, which the run will repeat, and returns True.

        A tracker that cannot delete returns False. It is then not given those steps again.
        """
        return False

    def close(self, failed: bool) -> None:
        """Finishes writing when the run ends. `failed` says whether an error has ended it."""
