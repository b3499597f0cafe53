"""Watches over a rank's run: for hangs, slow ranks and a lack of memory."""

import contextlib
import functools
import logging
from traceback import walk_tb
from types import TracebackType

import torch.nn.functional as F

from oarlock.errors import InputError
from oarlock.mesh import Mesh
from oarlock.secrets import redacted
from oarlock.settings import Settings
from oarlock.system import launchers
from oarlock.tracking import log_file
from oarlock.tracking.folder import RunFolder
from oarlock.tracking.recorder import Recorder
from oarlock.watch import memory
from oarlock.watch.pulse import Pulse
from oarlock.watch.status import named
from oarlock.watch.watchdog import Watchdog

log = logging.getLogger(__name__)

_WORK = {"data": "loading data", "compute": "its own work", "device": "its device's passes"}


def note_failure(folder: RunFolder, step: int, message: str, is_logged: bool) -> None:
    """For whoever learns first how a job has ended: a rank, or their launcher."""
    with contextlib.suppress(OSError):
        if folder.holds_a_run():
            folder.note_event("failure", step, message=message)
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


class Oversight(contextlib.AbstractContextManager["Oversight"]):
    def __init__(self, settings: Settings, mesh: Mesh, folder: RunFolder) -> None:
        self._settings, self._mesh, self._folder = settings, mesh, folder
        self.pulse = Pulse()
        on_verdict = functools.partial(self._note, is_logged=False)
        self._watchdog = Watchdog(self.pulse, mesh, settings.timeout, on_verdict)
        self.hosts = self._watchdog.hosts
        self._has_ended = False

    def _note(self, message: str, is_logged: bool) -> None:
        note_failure(self._folder, self.pulse.step, message, is_logged)

    def warn_of_stragglers(self, recorder: Recorder) -> None:
        while self._watchdog.stragglers:
            rank, work, share, usual = self._watchdog.stragglers.popleft()
            log.warning(
                "The others keep waiting for %s, which is slow: %s takes %.0f%% of its time, and "
                "%.0f%% of theirs.",
                *(named([rank], self.hosts), _WORK.get(work, work), 100 * share, 100 * usual),
            )
            recorder.event("slow", self.pulse.step, rank=rank, ratio=share / max(usual, 0.01))

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Only the first call counts."""
        if self._has_ended:
            return
        self._has_ended, given = True, error
        if error is not None and memory.is_out_of_memory(error):
            error = self._explained(error)
        elif isinstance(error, IndexError):
            _name_stray_id(error)
        ending = redacted(f"{type(error).__name__}: {error}")
        self._watchdog.close(ending if isinstance(error, Exception) else "")
        is_failure = isinstance(error, Exception) and not isinstance(error, InputError)
        if is_failure and self._mesh.is_main and self.pulse.step and not launchers.folder():
            self._note(ending, is_logged=True)
        if error is not None and error is not given:
            raise error from given

    def _explained(self, error: BaseException) -> memory.OutOfMemory:
        mesh, pulse = self._mesh, self.pulse
        is_starting = pulse.phase == "start"
        place = "while starting" if is_starting else f"at step {pulse.step} ({pulse.phase})"
        return memory.OutOfMemory(
            f"Rank {mesh.rank} ran out of memory {place}, with {memory.memory_in_use(mesh.device)} "
            f"in use.\n{type(error).__name__}: {error}\n"
            f"{memory.remedies(self._settings, mesh.size, is_starting)}"
        )
