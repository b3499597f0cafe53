"""What a tracker is."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Numbers under `<split>/<name>`. Logged text, and the PNG files of images, under their own names.
Values = dict[str, float | str | Path]


@dataclass(frozen=True)
class TrackedRun:
    """What a tracker's `start` is told about the run."""

    id: str
    """Random, and the same after a resume."""
    name: str
    """That of the run folder."""
    folder: Path
    """For the trackers' own files. `--overwrite` deletes it."""
    settings: dict[str, Any]
    """The run's resolved settings."""
    step: int
    """Where this start takes the run up: 0, or a checkpoint's step."""


class Tracker:
    """A base for trackers, which get a run's records and outputs.

    Only `log` is needed, and not this base class. A thread of the first rank calls it.
    """

    def start(self, run: TrackedRun) -> int | None:
        """May return the last step that it holds. Otherwise that is the last that it was given."""
        return None

    def log(self, step: int, values: Values) -> None:
        """All that the run has recorded at a step. Steps come once each, and in order."""
        raise NotImplementedError

    def rewind(self, step: int) -> bool:
        """Deletes the later steps, which the run will repeat, or returns False to keep them."""
        return False

    def close(self, failed: bool) -> None:
        pass
