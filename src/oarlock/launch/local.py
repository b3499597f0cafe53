"""Starts ranks on this host. They meet through a file, and talk on loopback only."""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

from oarlock.launch.failures import Failure, RankFailed
from oarlock.mesh.mesh import STORE_FILE
from oarlock.orphans import end_with_parent

Result = TypeVar("Result")

# A fork inherits the launcher's imports, which take seconds.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_SECONDS_TO_EXIT = 10


def run_on_ranks(
    work: Callable[[], Result], ranks: int, method: str = START_METHOD
) -> list[Result]:
    """Every rank's result. If one fails, all end, and the first failure is raised."""
    context: Any = multiprocessing.get_context(method)
    processes, pipes = [], []
    with tempfile.TemporaryDirectory(prefix="oarlock-") as folder, _exit_on_sigterm():
        try:
            for rank in range(ranks):
                reader, writer = context.Pipe(duplex=False)
                place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks}
                place |= {"LOCAL_WORLD_SIZE": ranks}
                variables = {name: str(value) for name, value in place.items()}
                variables[STORE_FILE] = str(Path(folder, "store"))
                process = context.Process(target=_rank, args=(work, variables, writer))
                process.start()
                writer.close()
                processes.append(process)
                pipes.append(reader)
            results = _results(processes, pipes)
            for pipe in pipes:
                pipe.close()
            for process in processes:
                process.join(_SECONDS_TO_EXIT)
            return results
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()


def _results(processes: list[Any], pipes: list[Connection]) -> list[Any]:
    outcomes: dict[int, Any] = {}
    while len(outcomes) < len(processes):
        pending = [rank for rank in range(len(processes)) if rank not in outcomes]
        # Not for ever: the data workers of a dead rank keep its pipe open.
        wait([pipes[rank] for rank in pending], timeout=0.1)
        for rank in pending:
            _collect(rank, processes[rank], pipes[rank], outcomes)
        if any(isinstance(outcome, Failure) for outcome in outcomes.values()):
            # This may be only the echo of a rank that is still dying.
            for rank in set(pending) - outcomes.keys():
                processes[rank].join(0.2 / len(pending))
                _collect(rank, processes[rank], pipes[rank], outcomes)
            failures = [outcome for outcome in outcomes.values() if isinstance(outcome, Failure)]
            raise RankFailed(min(failures, key=lambda failure: failure.time))
    return [outcomes[rank] for rank in range(len(processes))]


def _collect(rank: int, process: Any, pipe: Connection, outcomes: dict[int, Any]) -> None:
    has_ended = process.exitcode is not None
    if pipe.poll():
        try:
            outcomes[rank] = pickle.loads(pipe.recv_bytes())
            return
        except (EOFError, OSError):
            process.join()
    elif not has_ended:
        return
    outcomes[rank] = Failure.of_exit(process.exitcode, rank)


@contextlib.contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _rank(work: Callable[[], Any], variables: dict[str, str], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The launcher gets it too, and ends the ranks.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    end_with_parent()
    gc.freeze()  # Searching what the fork inherited would copy every page of it.
    with contextlib.suppress(OSError, ValueError):  # Standard error may not be a file.
        faulthandler.enable()
    os.environ.update(variables)
    try:
        # By value: multiprocessing would send a tensor as a handle to this process's memory.
        outcome = pickle.dumps(work())
    except BaseException as error:
        outcome = pickle.dumps(Failure.of(error, int(variables["RANK"])))
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send_bytes(outcome)
