"""Starts this host's ranks as child processes, sees how they end, and leaves none behind.

`run_on_ranks` runs a function once on each of several ranks. It is built from `RankProcesses` and
`supervise_ranks`, which `agent` uses directly so that it can restart the ranks.
"""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from oarlock.distributed import launchers
from oarlock.distributed.child_processes import exit_with_parent
from oarlock.launch.failures import Failure, first_cause, raise_if_failed
from oarlock.launch.signals import LauncherSignals
from oarlock.watchdog.hang_detector import HangDetector
from oarlock.watchdog.memory import format_gib
from oarlock.watchdog.status import FileStatusStore, RankStatus

Result = TypeVar("Result")

# A fork inherits the launcher's imports, which take seconds.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_SECONDS_TO_EXIT = 10
_SECONDS_TO_DIE = 60
_SECONDS_TO_SETTLE = 0.2
_SECONDS_BETWEEN_HANG_CHECKS = 0.5
# The seconds that the launcher's hang detector adds to each timeout. The ranks' own detectors add
# less and so report first. The launcher's is needed only when those ranks are stuck too.
_HANG_DETECTOR_DELAY = 2
# This script waits until its standard input closes, which happens however the launcher ends. It
# then kills the ranks' process groups, with whatever the user's code has started in them.
_REAPER_SCRIPT = """trap '' HUP INT TERM USR1; folder=$1; shift; read -r _
kill -s KILL -- "$@" 2>/dev/null; rm -rf -- "$folder"
"""


def run_on_ranks(
    work: Callable[[], Result], ranks: int, method: str = START_METHOD
) -> list[Result]:
    """Runs `work` in `ranks` processes of this host, and returns each one's result.

    If one fails, all are ended, and the first cause is raised as `RankFailed`. `method` is a start
    method of `multiprocessing`.
    """
    with (
        LauncherSignals(saves=False) as signals,
        RankProcesses(work, range(ranks), {}, method) as processes,
    ):
        raise_if_failed(supervise_ranks(processes, signals))
        return processes.results()


class RankProcesses(Generic[Result]):
    """The processes of this host's ranks, which live no longer than the `with` block.

    Each rank leads a Unix process group of its own, so the terminal's signals reach only the
    launcher.

    Args:
        work: What each rank runs.
        ranks: The global ranks to start.
        variables: More environment variables for the ranks. If `WORLD_SIZE` is not among them,
            these ranks are the whole job: they find each other through a file, and listen only on
            loopback.

    Attributes:
        failure: The first cause of the ranks' early end, once `poll` has returned True.
        has_run_out_of_memory: Whether the system seems to have killed a rank to free memory.
        unkillable_ranks: The ranks that even SIGKILL has not ended, as when a driver hangs.
    """

    def __init__(
        self,
        work: Callable[[], Result],
        ranks: range,
        variables: Mapping[str, str],
        method: str = START_METHOD,
    ) -> None:
        self._work = work
        self._ranks = ranks
        self._method = method
        self._variables = dict(variables)
        self._is_whole_job = "WORLD_SIZE" not in variables
        self._processes: dict[int, BaseProcess] = {}
        self._pipes: dict[int, Connection] = {}
        self._outcomes: dict[int, Result | Failure] = {}
        self._hang_detector = HangDetector(_HANG_DETECTOR_DELAY)
        self._last_hang_check = time.monotonic()
        self._oom_kills_at_start = _count_oom_kills()
        self._reaper: subprocess.Popen[bytes] | None = None
        self.failure: Failure | None = None
        self.has_run_out_of_memory = False
        self.unkillable_ranks: list[int] = []

    def __enter__(self) -> Self:
        self._folder = Path(tempfile.mkdtemp(prefix="oarlock-"))
        self._status_store = FileStatusStore(self._folder)
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self.failure is None or self.failure.kind == "stop":
            # Ranks that have sent their outcome get time to exit cleanly before they are killed.
            for rank in self._outcomes:
                self._processes[rank].join(_SECONDS_TO_EXIT)
        self._kill()
        if self._reaper is not None:
            self._reaper.kill()
            self._reaper.communicate()
        for pipe in self._pipes.values():
            pipe.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self) -> None:
        # The type stubs do not know `Process` on a context whose method is not a literal.
        context: Any = multiprocessing.get_context(self._method)
        count = str(len(self._ranks))
        shared = {launchers.FOLDER: str(self._folder), launchers.ROUND: uuid.uuid4().hex}
        if self._is_whole_job:
            shared |= {"WORLD_SIZE": count, launchers.STORE_FILE: str(self._folder / "store")}
        shared |= {"LOCAL_WORLD_SIZE": count, **self._variables}
        for local_rank, rank in enumerate(self._ranks):
            reader, writer = context.Pipe(duplex=False)
            self._pipes[rank] = reader
            variables = shared | {"RANK": str(rank), "LOCAL_RANK": str(local_rank)}
            process = context.Process(target=_rank_main, args=(self._work, variables, writer))
            process.start()
            writer.close()
            self._processes[rank] = process
        # The reaper starts after the ranks, because forked ranks would inherit the pipe to its
        # standard input and keep that open.
        groups = [f"-{process.pid}" for process in self._processes.values()]
        self._reaper = subprocess.Popen(
            ["/bin/sh", "-c", _REAPER_SCRIPT, "oarlock-reaper", self._folder, *groups],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

    def _kill(self) -> None:
        self.signal_groups(signal.SIGKILL)
        # A rank may not have made its Unix process group yet, so each is also killed directly.
        for process in self._processes.values():
            process.kill()
        deadline = time.monotonic() + _SECONDS_TO_DIE
        for process in self._processes.values():
            process.join(max(0, deadline - time.monotonic()))
        self.unkillable_ranks = [
            rank for rank, process in self._processes.items() if process.is_alive()
        ]

    def signal_ranks(self, number: int) -> None:
        """Sends a signal to the ranks that are still at work, but not to their data workers."""
        for rank in self._unfinished_ranks():
            process = self._processes[rank]
            if process.exitcode is None and process.pid is not None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, number)

    def signal_groups(self, number: int) -> None:
        """Sends a signal to every rank, and to the processes that it has started."""
        for process in self._processes.values():
            if process.pid is not None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, number)

    def results(self) -> list[Result]:
        """Returns what `work` has returned on each rank. Call it only if none has failed."""
        outcomes = (self._outcomes[rank] for rank in self._ranks)
        return [outcome for outcome in outcomes if not isinstance(outcome, Failure)]

    def latest_step(self) -> int:
        """Returns the furthest step that any of these ranks has begun, or 0."""
        statuses = (self._status(rank) for rank in self._ranks)
        return max((status.step for status in statuses if status), default=0)

    def poll(self, seconds: float = 0.1) -> bool:
        """Waits briefly, and returns whether all ranks have ended, one has failed, or they hang.

        A rank that a signal has stopped does not count as failed: the others are still saving.
        """
        # The wait has a limit, because the data workers of a dead rank keep its pipe open.
        wait([self._pipes[rank] for rank in self._unfinished_ranks()], seconds)
        failure = self._collect_outcomes()
        if failure and failure.kind != "stop":
            # The failure may only follow from that of another rank, which is still dying.
            unfinished = self._unfinished_ranks()
            for rank in unfinished:
                self._processes[rank].join(_SECONDS_TO_SETTLE / len(unfinished))
            failure = self._collect_outcomes()
        failure = self._check_for_hang() or failure
        if self._unfinished_ranks() and (failure is None or failure.kind == "stop"):
            return False
        self.failure = None if failure is None else replace(failure, step=self.latest_step())
        return True

    def _unfinished_ranks(self) -> list[int]:
        return [rank for rank in self._ranks if rank not in self._outcomes]

    def _status(self, rank: int) -> RankStatus | None:
        statuses = self._status_store.read_statuses(range(rank, rank + 1))
        return statuses[0] if statuses else None

    def _collect_outcomes(self) -> Failure | None:
        """Takes the outcome of each rank that has ended, and returns the first cause of failure."""
        for rank in self._unfinished_ranks():
            process = self._processes[rank]
            pipe = self._pipes[rank]
            # Read the exit code before polling the pipe. In the other order, a rank that sent its
            # result and exited between the two checks would seem to have died without a result.
            exit_code = process.exitcode
            if pipe.poll():
                try:
                    self._outcomes[rank] = pickle.loads(pipe.recv_bytes())
                    continue
                except (EOFError, OSError):
                    process.join()
                    exit_code = process.exitcode
            if exit_code is not None:
                self._outcomes[rank] = self._describe_death(rank, exit_code)
        outcomes = self._outcomes.values()
        return first_cause(outcome for outcome in outcomes if isinstance(outcome, Failure))

    def _describe_death(self, rank: int, exit_code: int) -> Failure:
        """Returns the `Failure` of a rank that died, with its last known step and use of memory."""
        failure = Failure.from_exit_code(exit_code, rank)
        status = self._status(rank)
        message = f"{failure.message}."
        if status and status.tick:
            in_use = format_gib(status.resident_bytes)
            message += f" It was last seen {status.position}, with {in_use} in use."
        if failure.killed_by == signal.SIGKILL:
            oom_kills = _count_oom_kills()
            has_new_kills = oom_kills != self._oom_kills_at_start
            self.has_run_out_of_memory |= has_new_kills
            if oom_kills is None or has_new_kills:
                message += f" The system {'has' if oom_kills else 'may have'} run out of memory."
        return replace(failure, message=message)

    def _check_for_hang(self) -> Failure | None:
        """Returns a failure if a rank has reported a hang, or if the launcher finds one itself."""
        report = self._status_store.read_hang_report()
        is_due = time.monotonic() > self._last_hang_check + _SECONDS_BETWEEN_HANG_CHECKS
        if report is None and self._is_whole_job and is_due:
            self._last_hang_check = time.monotonic()
            statuses = self._status_store.read_statuses(self._ranks)
            report = self._hang_detector.check(statuses) if statuses else None
        if report is None:
            return None
        stacks = self._dump_missing_stacks() if report.has_silent_ranks else ""
        return Failure(report.message + stacks, kind="unlogged", time=0)

    def _dump_missing_stacks(self) -> str:
        """Returns `faulthandler`'s dump of the stack of each rank whose status has no stack.

        A rank that is stuck while it holds Python's global lock cannot publish a status, but
        `faulthandler` needs no such lock.
        """
        statuses = {rank: self._status(rank) for rank in self._unfinished_ranks()}
        self.signal_ranks(signal.SIGUSR2)
        time.sleep(_SECONDS_TO_SETTLE)
        text = ""
        for rank, status in statuses.items():
            if status and not status.stack:
                dump = _stack_file(self._folder, rank).read_text(errors="replace").strip()
                if dump:
                    text += f"\n\nrank {rank}: {dump}"
        return text


def supervise_ranks(
    processes: RankProcesses[Result],
    signals: LauncherSignals,
    should_stop: Callable[[], bool] = lambda: False,
    should_abort: Callable[[], bool] = lambda: False,
) -> Failure | None:
    """Waits for the ranks to end, passes signals on to them, and returns their failure, if any.

    Args:
        should_stop: Returns whether the ranks should finish their step, save and end.
        should_abort: Returns whether to stop waiting for the ranks, because another host has
            failed.
    """
    signals.on_suspend = processes.signal_groups
    is_stop_requested = False
    while not processes.poll():
        if should_abort():
            if not processes.poll(0.3):  # One of these ranks may have been the first to fail.
                message = "The hosts lost touch with each other for a while."
                processes.failure = Failure(message, kind="secondary", step=processes.latest_step())
            break
        if not is_stop_requested and (signals.received or should_stop()):
            is_stop_requested = True
            processes.signal_ranks(signals.received or signal.SIGUSR1)
    failure = processes.failure
    if is_stop_requested and failure and failure.killed_by in launchers.STOP_SIGNALS:
        # The ranks had not yet installed their handlers, so the stop signal killed them. Training
        # had not begun and there was nothing to save, so this counts as a clean stop.
        return replace(failure, kind="stop")
    return failure


def _rank_main(work: Callable[[], object], variables: dict[str, str], pipe: Connection) -> None:
    """Runs in a rank's process: calls `work`, and sends back its result or its `Failure`."""
    rank = int(variables["RANK"])
    os.setpgid(0, 0)
    # Until the run has something to save and installs its own handlers, a signal just ends it.
    for number in (*launchers.STOP_SIGNALS, signal.SIGTSTP):
        signal.signal(number, signal.SIG_DFL)
    # The rank's Unix process group is in the background, so a write to the terminal could otherwise
    # suspend the rank.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    exit_with_parent()
    gc.freeze()  # Collecting among the objects that the fork inherited would copy all their pages.
    with contextlib.suppress(OSError, ValueError):  # Standard error may not be a file.
        faulthandler.enable()
    stack_file = _stack_file(Path(variables[launchers.FOLDER]), rank)
    descriptor = os.open(stack_file, os.O_WRONLY | os.O_CREAT)
    faulthandler.register(signal.SIGUSR2, descriptor, all_threads=False)
    os.environ.update(variables)
    try:
        # Plain `pickle` is used, because the pickler of `multiprocessing` would send a tensor as a
        # handle to shared memory, which needs this process to stay alive.
        outcome = pickle.dumps(work())
    except BaseException as error:
        outcome = pickle.dumps(Failure.from_exception(error, rank))
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send_bytes(outcome)


def _stack_file(folder: Path, rank: int) -> Path:
    """Returns the file to which a rank dumps its stack when it gets SIGUSR2."""
    return folder / f"stack-{rank}"


def _count_oom_kills() -> int | None:
    """Returns how many processes Linux has killed to free memory, or None if that is not known."""
    with contextlib.suppress(OSError):
        match = re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)
        if match:
            return int(match[1])
    return None
