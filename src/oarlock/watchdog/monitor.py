"""The threads by which a rank reports on itself, hears of the others, and ends a job that hangs."""

import collections
import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

import torch

from oarlock import compat
from oarlock.distributed import launchers
from oarlock.distributed.mesh import Mesh
from oarlock.errors import OarlockError
from oarlock.settings.schema.monitoring import TimeoutConfig
from oarlock.watchdog import stacks
from oarlock.watchdog.hang_detector import HangDetector, PausableClock
from oarlock.watchdog.heartbeat import Heartbeat
from oarlock.watchdog.memory import resident_bytes
from oarlock.watchdog.status import (
    VERDICT,
    DistributedStatusStore,
    FileStatusStore,
    RankStatus,
    StatusStore,
    read_statuses,
)
from oarlock.watchdog.stragglers import SECONDS_BETWEEN_SAMPLES, Straggler, StragglerDetector

_DEPUTY_DELAY = 1.0
_SECONDS_TO_UNWIND = 3


class RankMonitor:
    """The first rank judges, and the last stands in for it. It costs a step no collective."""

    def __init__(
        self,
        pulse: Heartbeat,
        mesh: Mesh,
        timeout: TimeoutConfig,
        on_verdict: Callable[[str], None],
    ) -> None:
        self._pulse = pulse
        self._rank = mesh.rank
        self._size = mesh.size
        self._on_verdict = on_verdict
        self._loop = threading.get_ident()
        self._device = mesh.device
        self._status = RankStatus(
            socket.gethostname(), mesh.coordinates["pipeline"], timeout.start, timeout.step
        )
        self._period = min(1, max(timeout.step / 6, 0.1)) * max(1, mesh.size / 2048)
        folder = launchers.folder()
        self._launcher = FileStatusStore(folder, mesh.rank) if folder else None
        self._board: StatusStore | None = (
            self._launcher if launchers.STORE_FILE in os.environ else None
        )
        if self._board is None and mesh.size > 1:
            self._board = DistributedStatusStore(compat.default_store().clone())
        is_judge = mesh.rank in (0, mesh.size - 1)
        self._judge = HangDetector(_DEPUTY_DELAY if mesh.rank else 0) if is_judge else None
        self._stragglers = StragglerDetector() if mesh.is_main and mesh.size > 1 else None
        self.stragglers: collections.deque[Straggler] = collections.deque()
        self._since = pulse.phase_start
        self._unanswered = 0.0
        self._verdict = ""
        self._is_closed = threading.Event()
        self._is_due = threading.Event()
        self._post()
        # Afterwards no status is left from an earlier run in these processes.
        self.hosts = mesh.all_gather_object(self._status.host)
        self._can_interrupt = mesh.size == 1 and not folder and self._take_alarm_signal()
        # Apart, because the board may be on a host that has been cut off.
        self._threads = [
            threading.Thread(target=work, name="oarlock-watch", daemon=True)
            for work in (self._observe, self._exchange)
        ]
        for thread in self._threads:
            thread.start()

    def close(self, ending: str) -> None:
        """With the rank's error, if it has one. Only the first call counts."""
        if self._is_closed.is_set():
            return
        self._status.step = self._pulse.step
        self._status.phase = self._pulse.phase
        self._status.ending = ending
        self._is_closed.set()
        self._is_due.set()
        for thread in self._threads:
            thread.join(1)
        if self._can_interrupt and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGUSR2, signal.SIG_DFL)

    def _take_alarm_signal(self) -> bool:
        """A lone process may be a notebook's, so an error is better than an exit."""

        def interrupt(number: int, frame: FrameType | None) -> None:
            if self._verdict:
                raise OarlockError(self._verdict)

        is_main = threading.current_thread() is threading.main_thread()
        is_free = is_main and signal.getsignal(signal.SIGUSR2) == signal.SIG_DFL
        if is_free:
            signal.signal(signal.SIGUSR2, interrupt)
        return is_free

    def _observe(self) -> None:
        if self._device.type != "cpu":  # Or this thread would open the first device too.
            torch.accelerator.set_device_index(self._device)
        clock = PausableClock()
        seconds = 0.0
        interval = SECONDS_BETWEEN_SAMPLES if self._size > 1 else self._period
        while not self._is_closed.wait(interval):
            lap = clock.lap()
            pulse = self._pulse
            status = self._status
            if self._size > 1 and not pulse.is_patient:
                status.watched += lap
                is_own = not stacks.is_waiting(stacks.frame_of(self._loop))
                busy = status.busy.get(pulse.phase, 0) + lap * is_own
                status.busy = status.busy | {pulse.phase: busy, "device": pulse.device_seconds}
            if (seconds := seconds + lap) >= self._period:
                self._refresh(seconds)
                seconds = 0

    def _refresh(self, seconds: float) -> None:
        pulse = self._pulse
        status = self._status
        frame = stacks.frame_of(self._loop)
        is_stalled = pulse.phase_start == self._since
        self._since = pulse.phase_start
        is_patient = pulse.is_patient or (is_stalled and stacks.is_compiling())
        is_held = is_stalled and stacks.is_being_debugged(frame)
        # Alone, a loop's body keeps nobody waiting. It may be a prompt.
        is_held |= self._size == 1 and pulse.phase == "body"
        is_stalled &= not is_held and is_patient == status.is_patient
        status.stalled = status.stalled + seconds if is_stalled else 0
        status.step = pulse.step
        status.phase = pulse.phase
        status.is_patient = is_patient or is_held
        status.is_waiting = stacks.is_waiting(frame) or (is_stalled and pulse.is_device_behind())
        is_suspect = status.stalled > min(status.step_timeout, status.start_timeout) / 4
        status.stack = stacks.stack_text(frame) if is_suspect else ""
        status.memory = resident_bytes()
        status.tick = status.tick + 1
        self._unanswered += seconds
        self._is_due.set()
        is_late = status.stalled > status.step_timeout and not status.is_patient
        if is_late and self._unanswered > status.step_timeout + _DEPUTY_DELAY:
            self._end(
                f"The job hangs: rank {self._rank} waits {status.place}, and the host at which the "
                f"ranks met ({os.environ.get('MASTER_ADDR')}) has not answered for timeout.step "
                f"({status.step_timeout:g} s).\n{status.stack}"
            )

    def _post(self) -> None:
        for board in {self._launcher, self._board}:
            if board is not None:
                board.post(str(self._rank), self._status.as_text())

    def _exchange(self) -> None:
        while self._is_due.wait():
            self._is_due.clear()
            is_last = self._is_closed.is_set()
            with contextlib.suppress(RuntimeError):  # The store has gone, so it stays unanswered.
                self._post()
                if not is_last:
                    self._listen()
                self._unanswered = 0
            if is_last:
                return

    def _listen(self) -> None:
        board = self._board
        if board and (given := board.read([VERDICT])):
            self._end(given[0], is_news=False)
        if self._judge is None:
            return
        statuses = read_statuses(board, range(self._size)) if board else [self._status]
        if statuses and self._stragglers:
            self.stragglers += self._stragglers.update(statuses)
        if statuses and (verdict := self._judge.verdict(statuses)):
            self._end(verdict, tell=board)

    def _end(self, verdict: str, is_news: bool = True, tell: StatusStore | None = None) -> None:
        if self._is_closed.is_set():
            return
        if self._can_interrupt:
            self._verdict = verdict
            signal.pthread_kill(self._loop, signal.SIGUSR2)
            if self._is_closed.wait(_SECONDS_TO_UNWIND):
                return
        try:
            if self._launcher:
                self._launcher.post(VERDICT, verdict)
            elif is_news:
                print(f"Error: {verdict}", file=sys.stderr, flush=True)
                self._on_verdict(verdict)
            if tell and tell is not self._launcher:
                tell.post(VERDICT, verdict)
                time.sleep(1.2 * self._period)  # The store may end with this process.
        finally:
            os._exit(1)
