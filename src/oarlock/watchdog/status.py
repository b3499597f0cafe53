"""What a rank says of itself about once a second, and the places where it says so."""

import contextlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol

from oarlock.errors import join_names

VERDICT = "verdict"
"""The key of the message with which a job has been ended."""


@dataclass
class RankStatus:
    host: str
    stage: int
    start_timeout: float
    step_timeout: float
    tick: int = 0
    step: int = 0
    phase: str = "start"
    is_patient: bool = True
    stalled: float = 0
    """Seconds since it entered the phase, or came out of a compiler or a debugger."""
    is_waiting: bool = False
    """For other ranks."""
    stack: str = ""
    memory: int = 0
    """Resident bytes."""
    watched: float = 0
    busy: dict[str, float] = field(default_factory=dict)
    """Of the `watched` seconds, those of each kind of work of its own."""
    ending: str | None = None
    """Once it has left the loop: empty, or the error that it left with."""

    def as_text(self) -> str:
        return json.dumps(asdict(self))

    @property
    def place(self) -> str:
        return "while starting" if self.phase == "start" else f"at step {self.step} ({self.phase})"


def describe_ranks(ranks: list[int], hosts: list[str]) -> str:
    """Such as "rank 3 (on b)". `hosts` has every rank's, and goes unsaid if they are all one."""
    theirs = dict.fromkeys(hosts[rank] for rank in ranks)
    where = f" (on {join_names(theirs, 3)})" if len(set(hosts)) > 1 else ""
    return f"rank{'s' * (len(ranks) > 1)} {join_names(ranks)}{where}"


class StatusStore(Protocol):
    def post(self, key: str, text: str) -> None: ...

    def read(self, keys: list[str]) -> list[str] | None:
        """None until all of them have been posted."""


def read_statuses(board: StatusStore, ranks: range) -> list[RankStatus] | None:
    texts = board.read([str(rank) for rank in ranks])
    return None if texts is None else [RankStatus(**json.loads(text)) for text in texts]


class FileStatusStore:
    """For one host. It takes no lock, which a stopped rank might hold."""

    def __init__(self, folder: Path, poster: object = "") -> None:
        self._folder = folder
        self._draft = folder / f"draft-{poster}"

    def post(self, key: str, text: str) -> None:
        with contextlib.suppress(OSError):  # A cleaner of old temporary files may have been here.
            self._draft.write_text(text, encoding="utf-8", errors="replace")
            self._draft.replace(self._folder / f"posted-{key}")

    def read(self, keys: list[str]) -> list[str] | None:
        try:
            return [(self._folder / f"posted-{key}").read_text(encoding="utf-8") for key in keys]
        except OSError:
            return None


class DistributedStatusStore:
    """It needs a connection of its own, because a rank that waits for a key holds on to its one."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def post(self, key: str, text: str) -> None:
        self._store.set(f"watch/{key}", text.encode(errors="replace"))

    def read(self, keys: list[str]) -> list[str] | None:
        keys = [f"watch/{key}" for key in keys]
        if not self._store.check(keys):
            return None
        return [text.decode() for text in self._store.multi_get(keys)]
