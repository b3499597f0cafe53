"""Defines `Watchdog`, through which the engine guards a rank against hangs and failures."""

import contextlib
import functools
import logging
from traceback import walk_tb
from types import TracebackType

import torch.nn.functional as F

from oarlock.distributed import launchers
from oarlock.distributed.mesh import Mesh
from oarlock.errors import InputError
from oarlock.secrets import redact
from oarlock.settings import Settings
from oarlock.tracking.error_logger import record_failure
from oarlock.tracking.run_folder import RunFolder
from oarlock.tracking.run_logger import RunLogger
from oarlock.watchdog import memory
from oarlock.watchdog.heartbeat import Heartbeat
from oarlock.watchdog.monitor import RankMonitor
from oarlock.watchdog.status import describe_position, describe_ranks

log = logging.getLogger(__name__)

_WORK_DESCRIPTIONS = {
    "data": "loading data",
    "compute": "its own work",
    "device": "its device's passes",
}


class Watchdog(contextlib.AbstractContextManager["Watchdog"]):
    """Watches this rank until its `with` block ends. All ranks must create one together.

    It ends a job that hangs, and finds slow ranks. If an error leaves the block, it tells the other
    ranks. It also adds an explanation to an out-of-memory error, and to the `IndexError` for a
    token id that is out of range for an embedding.

    Attributes:
        heartbeat: Where the training loop says what it is doing.
        hosts: The name of each rank's host.
    """

    def __init__(self, settings: Settings, mesh: Mesh, folder: RunFolder) -> None:
        self._settings = settings
        self._mesh = mesh
        self._folder = folder
        self.heartbeat = Heartbeat()
        on_hang = functools.partial(self._record_failure, is_logged=False)
        self._monitor = RankMonitor(self.heartbeat, mesh, settings.timeout, on_hang)
        self.hosts = self._monitor.hosts
        self._has_exited = False

    def warn_of_stragglers(self, run_logger: RunLogger) -> None:
        """Logs a warning and an event for each slow rank that was found since the last call."""
        while self._monitor.stragglers:
            rank, work, share, usual_share = self._monitor.stragglers.popleft()
            log.warning(
                "The others keep waiting for %s, which is slow: %s takes %.0f%% of its time, and "
                "%.0f%% of theirs.",
                describe_ranks([rank], self.hosts),
                _WORK_DESCRIPTIONS.get(work, work),
                100 * share,
                100 * usual_share,
            )
            ratio = share / max(usual_share, 0.01)
            run_logger.log_event("slow", self.heartbeat.step, rank=rank, ratio=ratio)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Stops watching, and publishes how this rank has ended. Later calls do nothing."""
        if self._has_exited:
            return
        self._has_exited = True
        if not isinstance(error, Exception):  # A signal or a `break` is no failure.
            self._monitor.close("")
        elif memory.is_out_of_memory(error):
            explained = self._explain_out_of_memory(error)
            self._close_with_error(explained)
            raise explained from error
        else:
            if isinstance(error, IndexError):
                _explain_embedding_index(error)
            self._close_with_error(error)

    def _close_with_error(self, error: Exception) -> None:
        """Tells the other ranks of the error, and may record it in the run folder's events.

        The first rank records a failure during training, unless Oarlock's launcher will do so.
        """
        message = redact(f"{type(error).__name__}: {error}")
        self._monitor.close(message)
        is_training_failure = self.heartbeat.step > 0 and not isinstance(error, InputError)
        if is_training_failure and self._mesh.is_main and not launchers.folder():
            self._record_failure(message, is_logged=True)

    def _record_failure(self, message: str, is_logged: bool) -> None:
        record_failure(self._folder, self.heartbeat.step, message, is_logged)

    def _explain_out_of_memory(self, error: Exception) -> memory.OutOfMemory:
        """Returns an error that says where memory ran out, and which settings would help."""
        mesh = self._mesh
        phase = self.heartbeat.phase
        position = describe_position(self.heartbeat.step, phase)
        in_use = memory.describe_memory_use(mesh.device)
        advice = memory.suggest_memory_settings(self._settings, mesh.size, phase == "start")
        return memory.OutOfMemory(
            f"Rank {mesh.rank} ran out of memory {position}, with {in_use} in use.\n"
            f"{type(error).__name__}: {error}\n{advice}"
        )


def _explain_embedding_index(error: IndexError) -> None:
    """Adds the bad id and the embedding's size to the message of an error from `F.embedding`."""
    for frame, _ in walk_tb(error.__traceback__):
        if frame.f_code is F.embedding.__code__ and frame.f_locals["input"].numel():
            ids = frame.f_locals["input"]
            rows = len(frame.f_locals["weight"])
            bad_id = int(ids.min() if ids.min() < 0 else ids.max())
            error.args = (f"{error}: an embedding of {rows} rows was given the id {bad_id}.",)
