"""Defines the status that each rank publishes about once a second, and the stores that hold it.

Statuses do not travel by collectives, because they are needed most when the collectives hang.
"""

import abc
import contextlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch.distributed as dist

from oarlock.errors import join_names
from oarlock.io.atomic import atomic_write
from oarlock.watchdog.heartbeat import Phase

_HANG_REPORT_KEY = "hang"


@dataclass
class RankStatus:
    """What a rank's monitor says about its training loop.

    Attributes:
        host: The name of the rank's host.
        stage: The rank's pipeline stage.
        start_timeout: The setting `timeout.start`, which the launcher learns from here.
        step_timeout: The setting `timeout.step`.
        tick: Counts the updates. If it stands still, the process is stopped, dead or cut off.
        step: The step that is under way.
        phase: The phase that is under way.
        is_patient: Whether the limit is now `start_timeout`, and not `step_timeout`.
        stalled_seconds: The time since the loop entered this phase, or entered or left a compiler
            or a debugger.
        is_waiting: Whether the loop, or its accelerator, is waiting for other ranks.
        stack: The loop's stack if it has been stalled for long, and otherwise empty.
        resident_bytes: The process's resident memory.
        sampled_seconds: How long the loop has been sampled in phases that have `step_timeout`.
        busy_seconds: For each phase, how much of `sampled_seconds` was the rank's own work and not
            waiting. The key `device` has the time of the passes on its accelerator.
        exit_error: None while the loop runs. Afterwards the error that ended it, or "" if none did.
    """

    host: str
    stage: int
    start_timeout: float
    step_timeout: float
    tick: int = 0
    step: int = 0
    phase: Phase = "start"
    is_patient: bool = True
    stalled_seconds: float = 0
    is_waiting: bool = False
    stack: str = ""
    resident_bytes: int = 0
    sampled_seconds: float = 0
    busy_seconds: dict[str, float] = field(default_factory=dict)
    exit_error: str | None = None

    @property
    def position(self) -> str:
        """Where in the run the rank is, in words."""
        return describe_position(self.step, self.phase)


@dataclass(frozen=True)
class HangReport:
    """The reason for which a job has to be ended.

    Attributes:
        message: What to tell the user.
        has_silent_ranks: Whether a rank has stopped publishing its status. The message then lacks
            that rank's stack, which the launcher tries to get in another way.
    """

    message: str
    has_silent_ranks: bool = False


def describe_position(step: int, phase: Phase) -> str:
    """Returns "while starting", or a text such as "at step 3 (compute)"."""
    return "while starting" if phase == "start" else f"at step {step} ({phase})"


def describe_ranks(ranks: list[int], hosts: list[str]) -> str:
    """Returns a text such as "ranks 2, 3 (on b)".

    `hosts` has the host of every rank of the job. A job on a single host does not name it.
    """
    their_hosts = dict.fromkeys(hosts[rank] for rank in ranks)
    where = f" (on {join_names(their_hosts, 3)})" if len(set(hosts)) > 1 else ""
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {join_names(ranks)}{where}"


class StatusStore(abc.ABC):
    """A place where ranks publish their statuses, and the report of a hang, for others to read."""

    def write_status(self, rank: int, status: RankStatus) -> None:
        """Replaces a rank's status."""
        self._set(str(rank), json.dumps(asdict(status)))

    def read_statuses(self, ranks: range) -> list[RankStatus] | None:
        """Returns the statuses of these ranks, or None if any rank's status is missing."""
        texts = self._get([str(rank) for rank in ranks])
        return None if texts is None else [RankStatus(**json.loads(text)) for text in texts]

    def write_hang_report(self, report: HangReport) -> None:
        """Tells every reader of this store that the job has to end."""
        self._set(_HANG_REPORT_KEY, json.dumps(asdict(report)))

    def read_hang_report(self) -> HangReport | None:
        """Returns the report of a hang, if anyone has written one."""
        texts = self._get([_HANG_REPORT_KEY])
        return None if texts is None else HangReport(**json.loads(texts[0]))

    @abc.abstractmethod
    def _set(self, key: str, text: str) -> None:
        """Replaces the text under a key, so that no reader sees a part of it."""

    @abc.abstractmethod
    def _get(self, keys: list[str]) -> list[str] | None:
        """Returns the texts under these keys, or None if any of them is missing."""


class FileStatusStore(StatusStore):
    """Keeps a file for each key in the launcher's temporary folder, and so serves one host.

    It takes no lock, because a rank that is suspended or stuck might hold the lock for ever.
    """

    def __init__(self, folder: Path, writer_rank: int | None = None) -> None:
        self._folder = folder
        # Several ranks may write the report of a hang at once, so each has its own temporary file.
        self._partial = folder / f"partial-{writer_rank}"

    def _set(self, key: str, text: str) -> None:
        # A program that cleans up old temporary files may have removed the folder.
        with contextlib.suppress(OSError), atomic_write(self._path(key), self._partial) as partial:
            partial.write_text(text, encoding="utf-8")

    def _get(self, keys: list[str]) -> list[str] | None:
        try:
            return [self._path(key).read_text(encoding="utf-8") for key in keys]
        except OSError:
            return None

    def _path(self, key: str) -> Path:
        return self._folder / f"status-{key}"


class DistributedStatusStore(StatusStore):
    """Uses the key-value store of `torch.distributed`, which all hosts can reach.

    Give it a clone of the default store. A training loop that waits for a key blocks the default
    store's connection.
    """

    def __init__(self, store: dist.Store) -> None:
        self._store = store

    def _set(self, key: str, text: str) -> None:
        self._store.set(f"watch/{key}", text)

    def _get(self, keys: list[str]) -> list[str] | None:
        keys = [f"watch/{key}" for key in keys]
        if not self._store.check(keys):
            return None
        return [text.decode() for text in self._store.multi_get(keys)]
