"""Watches over a rank's run: for hangs, slow ranks and a lack of memory."""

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
from oarlock.tracking import log_file
from oarlock.tracking.run_folder import RunFolder
from oarlock.tracking.run_logger import RunLogger
from oarlock.watchdog import memory
from oarlock.watchdog.heartbeat import Heartbeat
from oarlock.watchdog.monitor import RankMonitor
from oarlock.watchdog.status import describe_ranks

log = logging.getLogger(__name__)

_WORK = {"data": "loading data", "compute": "its own work", "device": "its device's passes"}


def record_failure(folder: RunFolder, step: int, message: str, is_logged: bool) -> None:
    """For whoever learns first how a job has ended: a rank, or their launcher."""
    with contextlib.suppress(OSError):
        if folder.contains_run():
            folder.append_event("failure", step, message=message)
            if not is_logged:
                log_file.append(folder.log, log_file.lines_of(message, None, "ERROR"))


def _name_stray_id(error: IndexError) -> None:
    """Adds the id and the embedding's size to PyTorch's message that an index is out of range."""
    for frame, _ in walk_tb(error.__traceback__):
        if frame.f_code is F.embedding.__code__ and frame.f_locals["input"].numel():
            ids = frame.f_locals["input"]
            rows = len(frame.f_locals["weight"])
            stray = int(ids.min() if ids.min() < 0 else ids.max())
            error.args = (f"{error}: an embedding of {rows} rows was given the id {stray}.",)


class Watchdog(contextlib.AbstractContextManager["Watchdog"]):
    def __init__(self, settings: Settings, mesh: Mesh, folder: RunFolder) -> None:
        self._settings = settings
        self._mesh = mesh
        self._folder = folder
        self.heartbeat = Heartbeat()
        on_verdict = functools.partial(self._note, is_logged=False)
        self._watchdog = RankMonitor(self.heartbeat, mesh, settings.timeout, on_verdict)
        self.hosts = self._watchdog.hosts
        self._has_ended = False

    def _note(self, message: str, is_logged: bool) -> None:
        record_failure(self._folder, self.heartbeat.step, message, is_logged)

    def warn_of_stragglers(self, recorder: RunLogger) -> None:
        while self._watchdog.stragglers:
            rank, work, share, usual = self._watchdog.stragglers.popleft()
            log.warning(
                "The others keep waiting for %s, which is slow: %s takes %.0f%% of its time, and "
                "%.0f%% of theirs.",
                *(
                    describe_ranks([rank], self.hosts),
                    _WORK.get(work, work),
                    100 * share,
                    100 * usual,
                ),
            )
            recorder.log_event(
                "slow", self.heartbeat.step, rank=rank, ratio=share / max(usual, 0.01)
            )

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Only the first call counts."""
        if self._has_ended:
            return
        self._has_ended = True
        given = error
        if error is not None and memory.is_out_of_memory(error):
            error = self._explained(error)
        elif isinstance(error, IndexError):
            _name_stray_id(error)
        ending = redact(f"{type(error).__name__}: {error}")
        self._watchdog.close(ending if isinstance(error, Exception) else "")
        is_failure = isinstance(error, Exception) and not isinstance(error, InputError)
        if is_failure and self._mesh.is_main and self.heartbeat.step and not launchers.folder():
            self._note(ending, is_logged=True)
        if error is not None and error is not given:
            raise error from given

    def _explained(self, error: BaseException) -> memory.OutOfMemory:
        mesh = self._mesh
        pulse = self.heartbeat
        is_starting = pulse.phase == "start"
        place = "while starting" if is_starting else f"at step {pulse.step} ({pulse.phase})"
        return memory.OutOfMemory(
            f"Rank {mesh.rank} ran out of memory {place}, with {memory.describe_memory_use(mesh.device)} "
            f"in use.\n{type(error).__name__}: {error}\n"
            f"{memory.suggest_memory_settings(self._settings, mesh.size, is_starting)}"
        )
