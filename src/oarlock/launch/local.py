"""The processes of this host's ranks: starts them, sees how they end, and leaves none behind.

Runs a function once on ranks of this host. They meet through a file, and talk on loopback.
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
from pathlib import Path
from typing import Any, Self, TypeVar

from oarlock.distributed import launchers
from oarlock.distributed.child_processes import exit_with_parent
from oarlock.launch.failures import Failure, first_cause, raise_if_failed
from oarlock.launch.signals import LauncherSignals
from oarlock.watchdog.hang_detector import HangDetector
from oarlock.watchdog.memory import format_gib
from oarlock.watchdog.status import VERDICT, FileStatusStore, RankStatus, read_statuses

# A fork inherits the launcher's imports, which take seconds.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_SECONDS_TO_EXIT = 10
_SECONDS_FOR_ECHOES = 0.2
_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_TO_DIE = 60
# The launcher judges last. It is needed when no rank can.
_JUDGE_DELAY = 2
# It outlives the launcher just long enough to end what the ranks' own code has started.
_REAPER = """trap '' HUP INT TERM USR1; folder=$1; shift; read -r _
kill -s KILL -- "$@" 2>/dev/null; rm -rf -- "$folder"
"""


class RankProcesses:
    """Each rank leads a process group, so the terminal's signals reach only the launcher."""

    def __init__(
        self,
        work: Callable[[], Any],
        ranks: range,
        variables: Mapping[str, str],
        method: str = START_METHOD,
    ) -> None:
        """Without a `WORLD_SIZE` among the variables these are all, and they stay on loopback."""
        self._work = work
        self._ranks = ranks
        self._method = method
        self._variables = dict(variables)
        self._processes: dict[int, Any] = {}
        self._pipes: dict[int, Connection] = {}
        self._outcomes: dict[int, Any] = {}
        self._judge = None if "WORLD_SIZE" in variables else HangDetector(_JUDGE_DELAY)
        self._looked = time.monotonic()
        self._system_kills = _kills_for_memory()
        self._reaper: subprocess.Popen[bytes] | None = None
        self.failure: Failure | None = None
        self.has_run_out_of_memory = False
        self.stuck: list[int] = []
        """Those that even SIGKILL has not ended, as in a driver that hangs."""

    def __enter__(self) -> Self:
        self._folder = Path(tempfile.mkdtemp(prefix="oarlock-"))
        self._board = FileStatusStore(self._folder)
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _start(self) -> None:
        context: Any = multiprocessing.get_context(self._method)
        count = str(len(self._ranks))
        shared = {launchers.FOLDER: str(self._folder), launchers.ROUND: uuid.uuid4().hex}
        if self._judge:
            shared |= {"WORLD_SIZE": count, launchers.STORE_FILE: str(self._folder / "store")}
        shared |= {"LOCAL_WORLD_SIZE": count, **self._variables}
        for number, rank in enumerate(self._ranks):
            self._pipes[rank], writer = context.Pipe(duplex=False)
            variables = shared | {"RANK": str(rank), "LOCAL_RANK": str(number)}
            process = context.Process(target=_rank, args=(self._work, variables, writer))
            process.start()
            writer.close()
            self._processes[rank] = process
        # After the forks, which would otherwise hold its pipe open.
        groups = [f"-{process.pid}" for process in self._processes.values()]
        self._reaper = subprocess.Popen(
            ["/bin/sh", "-c", _REAPER, "oarlock-reaper", self._folder, *groups],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

    def __exit__(self, *_: object) -> None:
        if self.failure is None or self.failure.kind == "stop":
            for rank in self._outcomes:
                self._processes[rank].join(_SECONDS_TO_EXIT)
        self._kill()
        if self._reaper is not None:
            self._reaper.kill()
            self._reaper.communicate()
        for pipe in self._pipes.values():
            pipe.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _kill(self) -> None:
        self.signal_groups(signal.SIGKILL)
        for process in self._processes.values():
            process.kill()
        end = time.monotonic() + _SECONDS_TO_DIE
        for process in self._processes.values():
            process.join(max(0, end - time.monotonic()))
        self.stuck = [rank for rank, process in self._processes.items() if process.is_alive()]

    def send(self, number: int) -> None:
        """To the ranks that are still at work, and not to their data workers."""
        for rank in self._pending():
            if self._processes[rank].exitcode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._processes[rank].pid, number)

    def signal_groups(self, number: int) -> None:
        for process in self._processes.values():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)

    def results(self) -> list[Any]:
        return [self._outcomes[rank] for rank in self._ranks]

    def _pending(self) -> list[int]:
        return [rank for rank in self._ranks if rank not in self._outcomes]

    def have_ended(self, seconds: float = 0.1) -> bool:
        """Whether all have, or one has failed. `failure` is then the first cause."""
        # Not for ever: the data workers of a dead rank keep its pipe open.
        wait([self._pipes[rank] for rank in self._pending()], seconds)
        failure = self._collect()
        if failure and failure.kind != "stop":
            for rank in (pending := self._pending()):  # It may be the echo of one that is dying.
                self._processes[rank].join(_SECONDS_FOR_ECHOES / len(pending))
            failure = self._collect()
        failure = self._hang() or failure
        if self._pending() and (failure is None or failure.kind == "stop"):
            return False
        self.failure = failure and replace(failure, step=self.step())
        return True

    def step(self) -> int:
        return max((s.step for rank in self._ranks if (s := self._status(rank))), default=0)

    def _status(self, rank: int) -> RankStatus | None:
        found = read_statuses(self._board, range(rank, rank + 1))
        return found[0] if found else None

    def _collect(self) -> Failure | None:
        for rank in self._pending():
            process = self._processes[rank]
            pipe = self._pipes[rank]
            has_ended = process.exitcode is not None
            if pipe.poll():
                try:
                    self._outcomes[rank] = pickle.loads(pipe.recv_bytes())
                    continue
                except (EOFError, OSError):
                    process.join()
            elif not has_ended:
                continue
            self._outcomes[rank] = self._death(rank, process.exitcode)
        return first_cause(o for o in self._outcomes.values() if isinstance(o, Failure))

    def _death(self, rank: int, code: int) -> Failure:
        failure = Failure.from_exit_code(code, rank)
        status = self._status(rank)
        message = f"{failure.message}."
        if status and status.tick:
            message += f" It was last seen {status.place}, with {format_gib(status.memory)} in use."
        if code == -signal.SIGKILL:
            kills = _kills_for_memory()
            self.has_run_out_of_memory |= kills != self._system_kills
            if kills is None or kills != self._system_kills:
                message += f" The system {'has' if kills else 'may have'} run out of memory."
        return replace(failure, message=message)

    def _hang(self) -> Failure | None:
        verdict: str | None = "".join(self._board.read([VERDICT]) or ())
        if not verdict and self._judge and time.monotonic() > self._looked + _SECONDS_BETWEEN_LOOKS:
            self._looked = time.monotonic()
            statuses = read_statuses(self._board, self._ranks)
            verdict = self._judge.verdict(statuses) if statuses else None
        return (
            Failure(verdict + self._last_words(verdict), kind="unlogged", time=0)
            if verdict
            else None
        )

    def _last_words(self, verdict: str) -> str:
        """A rank that is stuck with Python's lock cannot report, but can still dump its stack."""
        if "no sign of life" not in verdict:
            return ""
        statuses = {rank: self._status(rank) for rank in self._pending()}
        self.send(signal.SIGUSR2)
        time.sleep(_SECONDS_FOR_ECHOES)
        files = {r: self._folder / f"stack-{r}" for r, s in statuses.items() if s and not s.stack}
        dumps = {rank: file.read_text(errors="replace").strip() for rank, file in files.items()}
        return "".join(f"\n\nrank {rank}: {dump}" for rank, dump in dumps.items() if dump)


def _kills_for_memory() -> int | None:
    with contextlib.suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return None


def _rank(work: Callable[[], Any], variables: dict[str, str], pipe: Connection) -> None:
    os.setpgid(0, 0)
    for number in (*launchers.STOP_SIGNALS, signal.SIGTSTP):  # Until there is something to save.
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # It writes to the terminal from the background.
    exit_with_parent()
    gc.freeze()  # Searching what the fork inherited would copy every page of it.
    with contextlib.suppress(OSError, ValueError):  # Standard error may not be a file.
        faulthandler.enable()
    stack = Path(variables[launchers.FOLDER], f"stack-{variables['RANK']}")
    faulthandler.register(signal.SIGUSR2, os.open(stack, os.O_WRONLY | os.O_CREAT), False)
    os.environ.update(variables)
    try:
        # By value: multiprocessing would send a tensor as a handle to this process's memory.
        outcome = pickle.dumps(work())
    except BaseException as error:
        outcome = pickle.dumps(Failure.from_exception(error, int(variables["RANK"])))
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send_bytes(outcome)


Result = TypeVar("Result")


def run_on_ranks(
    work: Callable[[], Result], ranks: int, method: str = START_METHOD
) -> list[Result]:
    """Every rank's result. If one fails, all end, and the first failure is raised."""
    with (
        LauncherSignals(saves=False) as signals,
        RankProcesses(work, range(ranks), {}, method) as started,
    ):
        raise_if_failed(supervise_ranks(started, signals))
        return started.results()


def supervise_ranks(
    ranks: RankProcesses,
    signals: LauncherSignals,
    should_stop: Callable[[], bool] = bool,
    should_end: Callable[[], bool] = bool,
) -> Failure | None:
    """Waits for the ranks. Those that should stop save first, and those that should end do not."""
    signals.pause = ranks.signal_groups
    has_asked = False
    while not ranks.have_ended():
        if should_end():
            if not ranks.have_ended(0.3):  # One of these may have been the first to fail.
                message = "The hosts lost touch with each other for a while."
                ranks.failure = Failure(message, kind="secondary", step=ranks.step())
            break
        if not has_asked and (signals.first or should_stop()):
            has_asked = True
            ranks.send(signals.first or signal.SIGUSR1)
    failure = ranks.failure
    if failure and failure.kind == "unlogged" and failure.status > 128 and has_asked:
        return replace(failure, kind="stop")  # They had not begun, so there was nothing to save.
    return failure
