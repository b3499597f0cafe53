"""Runs the threads with which a rank publishes its status, and ends the job if it hangs.

The first rank runs a `HangDetector` on all ranks' statuses. The last rank runs one too, slightly
later, in case the first is the one that hangs. A report of a hang goes into the status store, where
the other ranks and the launcher find it.
"""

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
    DistributedStatusStore,
    FileStatusStore,
    HangReport,
    RankStatus,
    StatusStore,
)
from oarlock.watchdog.stragglers import SECONDS_BETWEEN_SAMPLES, Straggler, StragglerDetector

_BACKUP_DELAY_SECONDS = 1.0
_SECONDS_TO_UNWIND = 3


class RankMonitor:
    """Watches this rank's training loop from two threads, until `close` is called.

    One thread samples the loop. The other talks to the status store, and so may block for long if
    the store's host is cut off, which the first thread then notices. Create the monitor in the
    loop's thread, and on all ranks together.

    Args:
        on_hang: Is called with the message about a hang, just before this process exits. It is not
            called if Oarlock's launcher started this rank, since the launcher reports the hang.

    Attributes:
        hosts: The name of each rank's host.
        stragglers: The slow ranks that the first rank has found. The loop takes them from here.
    """

    def __init__(
        self,
        heartbeat: Heartbeat,
        mesh: Mesh,
        timeout: TimeoutConfig,
        on_hang: Callable[[str], None],
    ) -> None:
        self._heartbeat = heartbeat
        self._rank = mesh.rank
        self._world_size = mesh.size
        self._device = mesh.device
        self._on_hang = on_hang
        self._loop_thread_id = threading.get_ident()
        self._status = RankStatus(
            socket.gethostname(), mesh.coordinates["pipeline"], timeout.start, timeout.step
        )
        # Statuses come more often if the timeout is short, and less often in a very large job.
        self._period = min(1, max(timeout.step / 6, 0.1)) * max(1, mesh.size / 2048)

        # The launcher's store has the statuses of this host's ranks, for the launcher to read. The
        # job's store has the statuses of all ranks, for the detectors. On one host they are the
        # same.
        folder = launchers.folder()
        self._launcher_store = FileStatusStore(folder, mesh.rank) if folder else None
        self._job_store: StatusStore | None = None
        if self._launcher_store and launchers.STORE_FILE in os.environ:  # The job has one host.
            self._job_store = self._launcher_store
        elif mesh.size > 1:
            self._job_store = DistributedStatusStore(compat.default_store().clone())

        self._hang_detector: HangDetector | None = None
        if mesh.rank == 0:
            self._hang_detector = HangDetector()
        elif mesh.rank == mesh.size - 1:
            self._hang_detector = HangDetector(_BACKUP_DELAY_SECONDS)
        self._straggler_detector = StragglerDetector() if mesh.is_main and mesh.size > 1 else None
        self.stragglers: collections.deque[Straggler] = collections.deque()

        self._last_phase_start = heartbeat.phase_start
        self._seconds_without_store = 0.0
        self._hang_message = ""
        self._is_closed = threading.Event()
        self._has_new_status = threading.Event()
        self._publish_status()
        # Every rank has published a status before this collective. So after it, the store holds no
        # stale status from an earlier run in the same processes.
        self.hosts = mesh.all_gather_object(self._status.host)
        self._can_interrupt = False
        if mesh.size == 1 and not folder:
            self._can_interrupt = self._install_interrupt_handler()
        self._threads = [
            threading.Thread(target=work, name="oarlock-watch", daemon=True)
            for work in (self._sample_loop, self._store_loop)
        ]
        for thread in self._threads:
            thread.start()

    def close(self, exit_error: str) -> None:
        """Publishes a last status, with the rank's error or "", and stops the threads.

        Only the first call has an effect.
        """
        if self._is_closed.is_set():
            return
        self._status.step = self._heartbeat.step
        self._status.phase = self._heartbeat.phase
        self._status.exit_error = exit_error
        self._is_closed.set()
        self._has_new_status.set()
        for thread in self._threads:
            thread.join(1)
        if self._can_interrupt and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGUSR2, signal.SIG_DFL)

    def _install_interrupt_handler(self) -> bool:
        """Installs a SIGUSR2 handler that raises a hang as an exception in the training loop.

        A job of one process may be running in a notebook, where an exception is better than an
        exit. Returns False if this is not the main thread, or if SIGUSR2 already has a handler.
        """

        def interrupt(number: int, frame: FrameType | None) -> None:
            if self._hang_message:
                raise OarlockError(self._hang_message)

        is_main_thread = threading.current_thread() is threading.main_thread()
        if not is_main_thread or signal.getsignal(signal.SIGUSR2) != signal.SIG_DFL:
            return False
        signal.signal(signal.SIGUSR2, interrupt)
        return True

    # The sampling thread.

    def _sample_loop(self) -> None:
        """Samples whether the training loop works or waits, and updates the status each period."""
        if self._device.type != "cpu":  # Otherwise this thread would open device 0 as well.
            torch.accelerator.set_device_index(self._device)
        clock = PausableClock()
        since_update = 0.0
        interval = SECONDS_BETWEEN_SAMPLES if self._world_size > 1 else self._period
        while not self._is_closed.wait(interval):
            seconds = clock.lap()
            if self._world_size > 1 and not self._heartbeat.is_patient:
                self._add_sample(seconds)
            since_update += seconds
            if since_update >= self._period:
                self._seconds_without_store += since_update  # The other thread resets this.
                self._update_status(since_update)
                self._abort_if_cut_off()
                since_update = 0

    def _add_sample(self, seconds: float) -> None:
        """Counts the last `seconds` as work or as waiting, by what the loop is doing right now."""
        status = self._status
        status.sampled_seconds += seconds
        is_waiting = stacks.is_waiting_for_ranks(stacks.current_frame(self._loop_thread_id))
        phase = self._heartbeat.phase
        busy = status.busy_seconds.get(phase, 0) + (0 if is_waiting else seconds)
        # This makes a new dictionary, because the other thread may be reading the old one.
        changes = {phase: busy, "device": self._heartbeat.device_seconds}
        status.busy_seconds = status.busy_seconds | changes

    def _update_status(self, seconds: float) -> None:
        """Brings the status up to date, `seconds` after the last time."""
        heartbeat = self._heartbeat
        status = self._status
        frame = stacks.current_frame(self._loop_thread_id)
        is_same_phase = heartbeat.phase_start == self._last_phase_start
        self._last_phase_start = heartbeat.phase_start
        is_patient = heartbeat.is_patient or (is_same_phase and stacks.is_compiling())
        # No timeout applies at a breakpoint. Nor does one apply to the loop's body in a process
        # that runs alone: it keeps no other rank waiting, and may be waiting at a prompt.
        is_debugged = is_same_phase and stacks.is_being_debugged(frame)
        is_exempt = is_debugged or (self._world_size == 1 and heartbeat.phase == "body")
        is_stalled = is_same_phase and not is_exempt and is_patient == status.is_patient

        status.stalled_seconds = status.stalled_seconds + seconds if is_stalled else 0
        status.step = heartbeat.step
        status.phase = heartbeat.phase
        status.is_patient = is_patient or is_exempt
        is_host_waiting = stacks.is_waiting_for_ranks(frame)
        status.is_waiting = is_host_waiting or (is_stalled and heartbeat.is_device_behind())
        may_hang = status.stalled_seconds > min(status.step_timeout, status.start_timeout) / 4
        status.stack = stacks.format_stack(frame) if may_hang else ""
        status.resident_bytes = resident_bytes()
        status.tick += 1
        self._has_new_status.set()

    def _abort_if_cut_off(self) -> None:
        """Ends this rank if it is stalled and the status store has stopped answering.

        Without the store, no other rank's report of the hang could reach this rank.
        """
        status = self._status
        is_overdue = status.stalled_seconds > status.step_timeout and not status.is_patient
        if is_overdue and self._seconds_without_store > status.step_timeout + _BACKUP_DELAY_SECONDS:
            message = (
                f"The job hangs: rank {self._rank} waits {status.position}, and the host at which "
                f"the ranks met ({os.environ.get('MASTER_ADDR')}) has not answered for "
                f"timeout.step ({status.step_timeout:g} s).\n{status.stack}"
            )
            self._abort(HangReport(message))

    # The thread that talks to the stores.

    def _store_loop(self) -> None:
        """Publishes each new status, and then looks at those of the other ranks."""
        is_last = False
        while not is_last:
            self._has_new_status.wait()
            self._has_new_status.clear()
            is_last = self._is_closed.is_set()
            with contextlib.suppress(RuntimeError):  # The store has gone, which counts as silence.
                self._publish_status()
                if not is_last:
                    self._check_job()
                self._seconds_without_store = 0

    def _publish_status(self) -> None:
        for store in {self._launcher_store, self._job_store}:  # They may be the same.
            if store is not None:
                store.write_status(self._rank, self._status)

    def _check_job(self) -> None:
        """Ends this rank if another has reported a hang, and runs this rank's detectors."""
        store = self._job_store
        report = store.read_hang_report() if store else None
        if report:
            self._abort(report, is_reporter=False)
        if self._hang_detector is None:
            return
        statuses = store.read_statuses(range(self._world_size)) if store else [self._status]
        if statuses is None:
            return
        if self._straggler_detector:
            self.stragglers += self._straggler_detector.update(statuses)
        report = self._hang_detector.check(statuses)
        if report:
            self._abort(report, broadcast_to=store)

    def _abort(
        self, report: HangReport, is_reporter: bool = True, broadcast_to: StatusStore | None = None
    ) -> None:
        """Ends this process because of a hang, unless the loop has ended or can be interrupted.

        Args:
            is_reporter: Whether this rank found the hang. Only that rank prints the message.
            broadcast_to: The store through which the other ranks should learn of the hang.
        """
        if self._is_closed.is_set():
            return
        if self._can_interrupt:
            self._hang_message = report.message
            signal.pthread_kill(self._loop_thread_id, signal.SIGUSR2)
            if self._is_closed.wait(_SECONDS_TO_UNWIND):
                return
        try:
            if self._launcher_store:
                self._launcher_store.write_hang_report(report)
            elif is_reporter:
                print(f"Error: {report.message}", file=sys.stderr, flush=True)
                self._on_hang(report.message)
            if broadcast_to and broadcast_to is not self._launcher_store:
                broadcast_to.write_hang_report(report)
                # This process may host the store, so the other ranks get time to read the report.
                time.sleep(1.2 * self._period)
        finally:
            os._exit(1)
