"""`oarlock.spawn`, which runs a function on several ranks from a script or a notebook.

The caller may have used a GPU or started threads, which a fork does not survive. And a notebook has
no file that a new process could import. So the function is sent by value, with cloudpickle, to a
new interpreter. That runs `_launch`, and forks the ranks as `oarlock train` does.
"""

import contextlib
import functools
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TextIO, TypeVar

from oarlock.distributed import launchers
from oarlock.distributed.child_processes import exit_with_process
from oarlock.errors import InputError, OarlockError
from oarlock.launch.failures import Failure
from oarlock.launch.local import RankProcesses, supervise_ranks
from oarlock.launch.signals import LauncherSignals
from oarlock.settings.limits import MAX_PROCESSES

Result = TypeVar("Result")

_LAUNCH = (
    "import sys; sys.path[:] = sys.argv[3:]; from oarlock.launch.spawn import _launch as f; f()"
)


def spawn(function: Callable[..., Result], /, *args: Any, nproc: int, **kwargs: Any) -> Result:
    """Calls `function(*args, **kwargs)` on `nproc` ranks, and returns the first rank's result.

    The function gets copies of the variables that it uses. What the ranks print appears here, and
    the exception of the first rank to fail is raised here. An interrupt has a run save and stop.
    """
    import cloudpickle

    if type(nproc) is not int or not 0 < nproc <= MAX_PROCESSES:
        raise InputError(f"spawn: nproc is {nproc!r}. Give a number from 1 to {MAX_PROCESSES:,}.")
    if launchers.is_launched_rank():
        raise InputError("spawn: this process is a rank already. Call the function directly.")
    try:
        work = cloudpickle.dumps(functools.partial(function, *args, **kwargs))
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"spawn: the function uses something that cannot be sent to the ranks ({error}). "
            "Make that object inside the function."
        ) from error
    with tempfile.TemporaryDirectory(prefix="oarlock-spawn-") as name:
        folder = Path(name)
        (folder / "work").write_bytes(work)
        status = _run_launcher([name, str(nproc), *map(str, sys.path)])
        if (folder / "failure").exists():
            raise _error_of(folder, pickle.loads((folder / "failure").read_bytes()))
        if status:
            raise OarlockError(f"spawn: the launcher of the ranks has ended with status {status}.")
        return pickle.loads((folder / "result").read_bytes())


def _run_launcher(arguments: list[str]) -> int:
    """Runs `_launch` in a new interpreter, passes interrupts on to it, and returns its status."""
    # A notebook's streams are no files that a process could inherit.
    streams = (sys.stdout, sys.stderr)
    stdout, stderr = (None if stream.isatty() else subprocess.PIPE for stream in streams)
    command = [sys.executable, "-u", "-c", _LAUNCH, *arguments]
    with subprocess.Popen(command, stdout=stdout, stderr=stderr, process_group=0) as launcher:
        relays = [
            threading.Thread(target=_relay, args=(pipe, stream), daemon=True)
            for pipe, stream in zip((launcher.stdout, launcher.stderr), streams, strict=True)
            if pipe is not None
        ]
        for relay in relays:
            relay.start()
        interrupt = None
        while launcher.returncode is None:
            try:
                launcher.wait()
            except KeyboardInterrupt as error:
                interrupt = error
                launcher.send_signal(signal.SIGINT)
        for relay in relays:
            relay.join()
    if interrupt is not None:
        raise interrupt
    return launcher.returncode


def _relay(pipe: IO[bytes], stream: TextIO) -> None:
    for line in pipe:
        stream.write(line.decode(errors="replace"))
        stream.flush()


def _error_of(folder: Path, failure: Failure) -> BaseException:
    """Returns the exception that caused a failure, or an `OarlockError` that describes it."""
    for file in sorted(folder.glob("error-*")):
        with contextlib.suppress(Exception):  # Not every exception can be rebuilt from a pickle.
            rank, text, error = pickle.loads(file.read_bytes())
            if failure.message == text or failure.message.startswith(f"rank {rank} failed."):
                return error
    return OarlockError(failure.message or "spawn: a signal has stopped the ranks.")


def _launch() -> None:
    """Starts the ranks and waits for them. The command line has the folder and their number."""
    exit_with_process(os.getppid())
    folder = Path(sys.argv[1])
    ranks = int(sys.argv[2])
    del sys.argv[1:]
    importlib.import_module("oarlock.engine.run")  # The forked ranks inherit it.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        # These serve a function that calls `init_process_group` itself.
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    work = functools.partial(_run_on_rank, folder)
    with (
        contextlib.suppress(KeyboardInterrupt),
        LauncherSignals() as signals,
        RankProcesses(work, range(ranks), variables) as processes,
    ):
        failure = supervise_ranks(processes, signals)
        if failure is not None:
            (folder / "failure").write_bytes(pickle.dumps(failure))


def _run_on_rank(folder: Path) -> None:
    import cloudpickle

    rank = int(os.environ["RANK"])
    try:
        result = pickle.loads((folder / "work").read_bytes())()
        if rank == 0:
            (folder / "result").write_bytes(cloudpickle.dumps(result))
    except Exception as error:
        with contextlib.suppress(Exception):
            copy = pickle.loads(cloudpickle.dumps(error))
            if not isinstance(error, OarlockError):
                copy.add_note(f"On rank {rank}:\n{''.join(traceback.format_exception(error))}")
            (folder / f"error-{rank}").write_bytes(cloudpickle.dumps((rank, str(error), copy)))
        raise
