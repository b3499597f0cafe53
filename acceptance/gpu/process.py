"""The process of one check. Nothing that the check starts outlives it."""

import contextlib
import ctypes
import json
import multiprocessing
import os
import re
import resource
import signal
import sys
import tempfile
import time
import traceback

import psutil
import torch

from acceptance.gpu.fallbacks import find_fallbacks
from acceptance.gpu.findings import Finding
from oarlock.distributed.launchers import STOP_SIGNALS

_SET_PARENT_DEATH_SIGNAL = 1  # From prctl.h.
_SET_CHILD_SUBREAPER = 36
_SECONDS_TO_DIE = 10


class CheckProcess:
    """Runs a check in a fork, which has this process's imports and a session of its own."""

    def __init__(self, check, trial, scratch, variables):
        """`scratch` is a new folder for its temporary files."""
        self.check = check
        self.started = time.monotonic()
        self._trial = trial
        self._scratch = scratch
        self._findings = scratch / "findings.jsonl"
        trial.folder.mkdir()
        trial.log.touch()
        self._findings.touch()
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=self._run, args=(variables,))
        self._process.start()
        self.pid = self._process.pid

    @property
    def status(self):
        """Its exit status, or None while it runs."""
        return self._process.exitcode

    def findings(self):
        """Returns what it has found so far."""
        lines = self._findings.read_text().split("\n")[:-1]
        found = [Finding(*json.loads(line)) for line in lines]
        return [*found, *find_fallbacks(self._trial.folder, self._scratch)]

    def _run(self, variables):
        os.setsid()
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, _end_own_tree)
        if sys.platform == "linux":
            prctl = ctypes.CDLL(None).prctl
            # A process whose parent ends becomes this one's child, so the tree loses none.
            prctl(_SET_CHILD_SUBREAPER, 1)
            prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGHUP)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        _redirect_streams(self._trial.log)
        os.environ.update(variables)
        os.environ["PYTHONUNBUFFERED"] = "1"
        os.environ["TMPDIR"] = str(self._scratch)
        # PyTorch's warnings then reach a file even from a process whose output a test has taken.
        os.environ["TORCH_LOGS_OUT"] = str(self._trial.folder / "torch.log")
        tempfile.tempdir = None
        torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", torch.get_num_threads())))
        try:
            with open(self._findings, "a", buffering=1) as file:
                for finding in _findings_of(self.check, self._trial):
                    print(json.dumps(finding), file=file)
        finally:
            _kill_descendants([psutil.Process()])


def end_processes(processes):
    """Kills the checks' processes and all that they have started, in whatever session or group."""
    roots = [psutil.Process(process.pid) for process in processes if process.status is None]
    for root in roots:
        root.suspend()  # It stays, to inherit orphans, but starts no more.
    _kill_descendants(roots)
    for root in roots:
        root.kill()
    for process in processes:
        # A check that was killed from outside has had no chance to end its children.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


def _kill_descendants(roots):
    deadline = time.monotonic() + _SECONDS_TO_DIE
    is_any_alive = True
    while is_any_alive and time.monotonic() < deadline:
        is_any_alive = False
        for child in [child for root in roots for child in root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                if child.status() != psutil.STATUS_ZOMBIE:
                    child.kill()
                    is_any_alive = True
        time.sleep(0.02 * is_any_alive)


def _end_own_tree(number, frame):
    _kill_descendants([psutil.Process()])
    os._exit(128 + number)


def _redirect_streams(log):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    file = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    sys.stdout = sys.stderr = os.fdopen(file, "w", buffering=1)


def _findings_of(check, trial):
    try:
        yield from check.findings(trial)
    except Exception as error:
        traceback.print_exc()
        lines = str(error).strip().splitlines() or [repr(error)]
        # PyTorch follows a CUDA error with lines of advice.
        named = [line for line in lines if re.match(r"[\w.]*(Error|Exception)\b", line)]
        yield Finding("", "failed", named[-1] if named else lines[0])
