"""Real processes, forked from a server that has made the slow imports once."""

import functools
import json
import multiprocessing
import os
import re
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from oarlock.cli import main
from oarlock.launch.local import run_on_ranks

FORKSERVER = multiprocessing.get_context("forkserver")
FORKSERVER.set_forkserver_preload(
    [
        *("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.pipelining"),
        *("torch.distributed.checkpoint", "torch.utils.flop_counter", "pathspec", "zstandard"),
        *("oarlock.engine.run", "oarlock.launch.job", "oarlock.parallel.fsdp", "oarlock.cli"),
        *("oarlock.text", "oarlock.inference", "pytest", "hypothesis.strategies"),
    ]
)


def on_ranks(ranks, function, *args, **kwargs):
    """Every rank's result."""
    work = functools.partial(function, *args, **kwargs)
    return run_on_ranks(
        functools.partial(_in_environment, _environment(), work), ranks, "forkserver"
    )


def _environment():
    """What a test has set since the server started."""
    return {n: v for n, v in os.environ.items() if n.startswith(("AWS_", "OARLOCK_", "NO_PROXY"))}


def _in_environment(environment, work):
    os.environ.update(environment)
    return work()


def _run_command(arguments, streams, environment):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    os.environ.update(environment)
    for number, name in enumerate(("stdout", "stderr"), 1):
        os.dup2(os.open(streams / name, os.O_WRONLY | os.O_APPEND), number)
    sys.exit(main(arguments))


class Command:
    """The `oarlock` command, started in a process of its own."""

    started = []  # noqa: RUF012

    def __init__(self, *arguments, environment=None):
        self._folder = tempfile.TemporaryDirectory()
        self._streams = Path(self._folder.name)
        for name in ("stdout", "stderr"):
            (self._streams / name).touch()
        words = [str(argument) for argument in arguments]
        self._process = FORKSERVER.Process(
            target=_run_command, args=(words, self._streams, _environment() | (environment or {}))
        )
        self._process.start()
        self.pid = self._process.pid
        self.started.append(self)  # Its streams last as long as it does.

    def kill(self):
        self._process.kill()

    @property
    def stdout(self):
        return (self._streams / "stdout").read_text()

    @property
    def stderr(self):
        return (self._streams / "stderr").read_text()

    @property
    def status(self):
        return self._process.exitcode

    def wait(self, seconds=120):
        self._process.join(seconds)
        if self.status is None:
            self._process.kill()
            # It may be waiting for another of the test's commands, which has ended.
            commands = [self, *(other for other in self.started if other is not self)]
            outputs = (f"Status {each.status}:\n{each.stdout}\n{each.stderr}" for each in commands)
            raise AssertionError("The command hangs.\n" + "\n".join(outputs))
        return self


def command(*arguments, status=0, environment=None):
    done = Command(*arguments, environment=environment).wait()
    if shortage := re.search(r"This host has \d+ \w+ devices for \d+ ranks", done.stderr):
        pytest.skip(shortage[0])
    assert done.status == status, f"{done.stdout}\n{done.stderr}"
    return done


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.02)


def records(folder, split=None):
    lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if split in (None, record["split"])]


def events(folder, kind):
    file = Path(folder) / "events.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_measured(key):
    """Whether a record's entry is a time or a size that differs from run to run."""
    return key.endswith("_per_second") or key.startswith(("seconds/", "peak_"))
