"""Reads a list of hosts: one on each line, as for MPI or DeepSpeed.

Starts an agent on each host over ssh, and brings back those that are lost.
"""

import contextlib
import json
import os
import random
import re
import shlex
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from oarlock.distributed import launchers
from oarlock.errors import InputError, OarlockError, Stopped, join_names
from oarlock.io.decoding import read_small_file
from oarlock.launch.cluster import MOST_SECONDS_TO_MEET
from oarlock.launch.signals import LauncherSignals
from oarlock.launch.ssh_relay import LOST, SECONDS_OF_SILENCE
from oarlock.tracking.terminal import print_to_stderr

# No name starts with a dash, which ssh would take for an option.
_LINE = re.compile(r"((?:\w[\w.\\-]*@)?\w[\w.:-]*)(?:\s+slots\s*=\s*([1-9][0-9]{0,3}))?")


class Host(NamedTuple):
    name: str
    """As ssh takes it."""
    ranks: int | None


def read_hosts(path: Path) -> list[Host]:
    hosts: dict[str, Host] = {}
    for number, line in enumerate(read_small_file(path, "list of hosts").splitlines(), 1):
        if not (entry := line.partition("#")[0].strip()):
            continue
        place = f"--hosts: {path}, line {number}"
        found = _LINE.fullmatch(entry)
        if found is None or re.fullmatch(r"[^:]*:[^:]*", found[1]):
            raise InputError(
                f"{place}: {entry[:80]!r} should be HOST or USER@HOST, and may add slots=N. "
                'A port goes in ~/.ssh/config, or in --ssh "ssh -p 2222".'
            )
        if found[1] in hosts:
            raise InputError(f"{place}: {found[1]} is listed twice. For more ranks, add slots=N.")
        hosts[found[1]] = Host(found[1], int(found[2]) if found[2] else None)
    if not hosts:
        raise InputError(f"--hosts: {path} lists no host.")
    return list(hosts.values())


_OPTIONS = ("BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=5", "ServerAliveCountMax=3")
_SECONDS_BETWEEN_TRIES = 10
_SECONDS_TO_FOLLOW = 15
_GONE = (LOST, 128 + signal.SIGKILL)
_SIGNALLED = (128 + signal.SIGTERM, 128 + signal.SIGUSR1)


class SshLauncher:
    """The hosts meet at the first that answers. If that one is lost, they start anew at another."""

    def __init__(
        self,
        arguments: Sequence[str],
        hosts: list[Host],
        least: int,
        most: int,
        forwarded: Sequence[str],
        ssh: str,
    ) -> None:
        self._arguments = arguments
        self._hosts = hosts
        self._least = least
        self._most = most
        if missing := [name for name in forwarded if name not in os.environ]:
            raise InputError(f"--env: {join_names(missing)} is not set here. Give only the name.")
        self._variables = {name: os.environ[name] for name in forwarded}
        self._variables |= {launchers.JOB: uuid.uuid4().hex, launchers.STARTED: str(time.time())}
        try:
            self._ssh = [*shlex.split(ssh), "-T", *(f"-o{option}" for option in _OPTIONS)]
            subprocess.run([*self._ssh, "-V"], capture_output=True)
        except (OSError, ValueError) as error:
            raise InputError(f"--ssh: cannot run '{ssh}': {error}.") from None
        self._sessions: dict[Host, subprocess.Popen[bytes]] = {}

    def run(self) -> int:
        with LauncherSignals() as signals:
            try:
                first = self._first_host(signals)
                while (status := self._attend(first, signals)) is None:
                    print_to_stderr(
                        "The host at which the others met is lost. They will meet at another."
                    )
                    self._close()
                    _sleep(SECONDS_OF_SILENCE, signals)  # Until its own ranks have given up.
                    first = self._wait_for_hosts(signals)
                return status
            finally:
                self._close()

    def _wait_for_hosts(self, signals: LauncherSignals) -> Host:
        end = time.monotonic() + MOST_SECONDS_TO_MEET
        while time.monotonic() < end:
            with contextlib.suppress(OarlockError):
                return self._first_host(signals)
            _sleep(_SECONDS_BETWEEN_TRIES, signals)
        return self._first_host(signals)

    def _first_host(self, signals: LauncherSignals) -> Host:
        """A host that cannot be reached, or has no Oarlock, shows before anything starts."""
        check = shlex.join([sys.executable, "-c", "import oarlock"])
        probes = {host: self._open(host, check, subprocess.PIPE) for host in self._hosts}
        problems = {}
        for host, probe in probes.items():
            said = probe.communicate()[1].decode(errors="replace").strip().splitlines()
            if probe.returncode:
                problems[host] = f"\n  {host.name}: {said[-1] if said else 'ssh failed'}"
        _sleep(0, signals)
        ready = [host for host in self._hosts if host not in problems]
        if len(ready) < self._least:
            raise OarlockError(
                f"The job needs {self._least} hosts, and {len(ready)} are ready. Each must let ssh "
                f"in without a password, and have Oarlock in {sys.executable}."
                + "".join(problems.values())
            )
        if problems:
            print_to_stderr(
                "Starting without these hosts, until they answer:" + "".join(problems.values())
            )
        return ready[0]

    def _open(self, host: Host, command: str, errors: int | None) -> subprocess.Popen[bytes]:
        # In a session of its own, or Ctrl-C would end it before the ranks have saved.
        return subprocess.Popen(
            [*self._ssh, "--", host.name, command],
            bufsize=0,
            stdin=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
        )

    def _address_of(self, host: Host) -> str:
        """The name may be one that only ssh's settings know."""
        shown = subprocess.run([*self._ssh, "-G", "--", host.name], capture_output=True, text=True)
        entries = (line.partition(" ") for line in shown.stdout.splitlines())
        name = next((value for key, _, value in entries if key == "hostname"), None)
        name = name or host.name.rpartition("@")[2]
        return f"[{name}]" if ":" in name else name

    def _start(self, host: Host, rendezvous: str) -> None:
        flags = [f"--nnodes={self._least}:{self._most}", f"--rendezvous={rendezvous}"]
        flags += [f"--nproc={host.ranks}"] if host.ranks else []
        given = {"folder": str(Path.cwd()), "variables": self._variables}
        command = shlex.join([sys.executable, "-m", "oarlock.launch.ssh_relay"])
        self._sessions[host] = session = self._open(host, command, None)
        _send(session, json.dumps(given | {"arguments": [*self._arguments, *flags]}))

    def _attend(self, first: Host, signals: LauncherSignals) -> int | None:
        """The job's exit status, or None if the first host is lost."""
        # Below the ports that the system hands out.
        rendezvous = f"{self._address_of(first)}:{random.SystemRandom().randrange(20000, 30000)}"
        tried = dict.fromkeys(self._hosts, -float("inf"))
        is_told = False
        last_beat = 0.0
        while True:
            now = time.monotonic()
            statuses = {host: session.poll() for host, session in self._sessions.items()}
            if (status := statuses.get(first)) is not None:
                if status in _GONE and not signals.first:
                    return None
                self._follow()
                return 128 + signals.first if signals.first and status > 128 else status
            # The others may never hear of bad input on a host.
            if len(self._hosts) - list(statuses.values()).count(2) < self._least:
                self._follow()
                return 2
            for host in () if signals.first else self._hosts:
                if statuses.get(host, LOST) not in (*_GONE, *_SIGNALLED):
                    tried[host] = now
                elif now > tried[host] + _SECONDS_BETWEEN_TRIES:
                    tried[host] = now
                    self._start(host, rendezvous)
            if signals.first and not is_told:
                is_told = True
                self._tell(str(signal.SIGTERM if signals.first == signal.SIGINT else signals.first))
            if now > last_beat + 2:
                last_beat = now
                self._tell("")
            time.sleep(0.1)

    def _tell(self, line: str) -> None:
        for session in self._sessions.values():
            _send(session, line)

    def _follow(self) -> None:
        end = time.monotonic() + _SECONDS_TO_FOLLOW
        while time.monotonic() < end and any(s.poll() is None for s in self._sessions.values()):
            self._tell("")
            time.sleep(0.2)

    def _close(self) -> None:
        for session in self._sessions.values():
            session.terminate()
            session.communicate()
        self._sessions = {}


def _send(session: subprocess.Popen[bytes], line: str) -> None:
    assert session.stdin is not None
    with contextlib.suppress(OSError):  # It has ended, which its status will show.
        session.stdin.write(f"{line}\n".encode())


def _sleep(seconds: float, signals: LauncherSignals) -> None:
    end = time.monotonic() + seconds
    while not signals.first and time.monotonic() < end:
        time.sleep(0.1)
    if signals.first:
        raise Stopped(signals.first)
