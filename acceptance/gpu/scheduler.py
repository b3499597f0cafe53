"""Runs checks side by side, each within a time limit, and all within a deadline."""

import contextlib
import getpass
import os
import signal
import tempfile
import time
from pathlib import Path

from acceptance.gpu.findings import Finding, Trial
from acceptance.gpu.host import count_cores
from acceptance.gpu.process import CheckProcess, end_processes
from acceptance.gpu.resources import Resources
from oarlock.distributed.launchers import STOP_SIGNALS

_SECONDS_BETWEEN_LOOKS = 0.05


class Scheduler:
    def __init__(self, host, report, overrides, jobs, time_limit):
        self._host = host
        self._report = report
        self._overrides = overrides
        self._jobs = jobs
        self._time_limit = time_limit
        self._resources = Resources(host, jobs)
        self._running = []
        self._signal = None

    def run(self, checks, deadline):
        """Adds every check to the report. The deadline is a value of `time.monotonic`."""
        waiting = []
        for check in checks:
            if check.needs > self._host.devices:
                self._report.add(check, [Finding("", "skipped", f"it needs {check.needs} devices")])
            else:
                waiting.append(check)
        busy = min(self._jobs, sum(check.processes for check in waiting if not check.is_timed))
        threads = max(1, count_cores() // max(1, busy))
        with self._noting_signals(), tempfile.TemporaryDirectory(prefix="gpu-") as scratch:
            try:
                while (waiting or self._running) and not (cause := self._why_stop(deadline)):
                    waiting = [c for c in waiting if not self._start(c, Path(scratch), threads)]
                    time.sleep(_SECONDS_BETWEEN_LOOKS)
                    self._collect()
            finally:
                end_processes(self._running)
            for process in list(self._running):
                self._finish(process, Finding("", "unfinished", f"ended by {cause}"))
            for check in waiting:
                self._report.add(check, [Finding("", "unfinished", f"not begun before {cause}")])

    def _why_stop(self, deadline):
        return self._signal or ("the deadline" if time.monotonic() > deadline else None)

    @contextlib.contextmanager
    def _noting_signals(self):
        def note(number, frame):
            self._signal = signal.Signals(number).name

        with contextlib.ExitStack() as restore:
            for number in (*STOP_SIGNALS, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN:
                    restore.callback(signal.signal, number, signal.signal(number, note))
            yield

    def _start(self, check, scratch, threads):
        """Starts the check, and returns False if the host has no room for it yet."""
        devices = self._resources.claim(check)
        if devices is None:
            return False
        variables = self._host.variables(devices)
        variables["TORCHINDUCTOR_CACHE_DIR"] = _compiler_cache()
        if not check.is_timed:
            # By default each process would start a thread and a compiler for every core.
            variables["OMP_NUM_THREADS"] = str(threads)
            variables["TORCHINDUCTOR_COMPILE_THREADS"] = str(threads)
        trial = Trial(self._host, self._overrides, self._report.logs / check.folder_name)
        own_scratch = Path(tempfile.mkdtemp(prefix="", dir=scratch))
        self._running.append(CheckProcess(check, trial, own_scratch, variables))
        return True

    def _collect(self):
        """Reports the checks that have ended, and ends those that are past the time limit."""
        now = time.monotonic()
        endings = {}
        for process in self._running:
            if process.status == 0:
                endings[process] = []
            elif process.status is not None:
                detail = f"its process ended with status {process.status}"
                endings[process] = [Finding("", "failed", detail)]
            elif now - process.started > self._time_limit:
                detail = f"ended by the time limit of {self._time_limit:g} s"
                endings[process] = [Finding("", "unfinished", detail)]
        end_processes(endings)
        for process, ending in endings.items():
            self._finish(process, *ending)

    def _finish(self, process, *ending):
        self._running.remove(process)
        self._resources.release(process.check)
        seconds = time.monotonic() - process.started
        self._report.add(process.check, [*process.findings(), *ending], seconds)


def _compiler_cache():
    """Returns PyTorch's usual folder, which would otherwise move with each check's TMPDIR."""
    usual = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
    return os.environ.get("TORCHINDUCTOR_CACHE_DIR", str(usual))
