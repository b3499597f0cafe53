"""Starts an agent on each host over ssh, for `--hosts`, and brings back hosts that are lost.

The far end of each ssh session runs `ssh_relay`, which starts the agent there.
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
from oarlock.launch.cluster import MAX_RENDEZVOUS_SECONDS
from oarlock.launch.signals import LauncherSignals
from oarlock.launch.ssh_relay import CONNECTION_LOST, MAX_SILENCE_SECONDS
from oarlock.tracking.terminal import print_to_stderr

# No name may start with a dash, which ssh would take for an option.
_HOST_LINE = re.compile(r"((?:\w[\w.\\-]*@)?\w[\w.:-]*)(?:\s+slots\s*=\s*([1-9][0-9]{0,3}))?")
_SSH_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=10",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=3",
)
_SECONDS_BETWEEN_TRIES = 10
_SECONDS_BETWEEN_KEEPALIVES = 2
_SECONDS_FOR_OTHERS_TO_END = 15
# The exit statuses of a session whose host has dropped out, or whose agent was told to stop.
_LOST_STATUSES = (CONNECTION_LOST, 128 + signal.SIGKILL)
_STOPPED_STATUSES = (128 + signal.SIGTERM, 128 + signal.SIGUSR1)


class Host(NamedTuple):
    """A line of the host file: a name as ssh takes it, and the host's `slots=N`, if given."""

    name: str
    ranks: int | None


def read_hosts(path: Path) -> list[Host]:
    """Reads a host file, as for MPI or DeepSpeed, which has lines such as `me@node1 slots=8`."""
    hosts: dict[str, Host] = {}
    for number, line in enumerate(read_small_file(path, "list of hosts").splitlines(), 1):
        entry = line.partition("#")[0].strip()
        if not entry:
            continue
        place = f"--hosts: {path}, line {number}"
        match = _HOST_LINE.fullmatch(entry)
        # A name with one colon has a port, which is not allowed. An IPv6 address has several
        # colons.
        if match is None or match[1].count(":") == 1:
            raise InputError(
                f"{place}: {entry[:80]!r} should be HOST or USER@HOST, and may add slots=N. "
                'A port goes in ~/.ssh/config, or in --ssh "ssh -p 2222".'
            )
        name, slots = match.groups()
        if name in hosts:
            raise InputError(f"{place}: {name} is listed twice. For more ranks, add slots=N.")
        hosts[name] = Host(name, int(slots) if slots else None)
    if not hosts:
        raise InputError(f"--hosts: {path} lists no host.")
    return list(hosts.values())


class SshLauncher:
    """Runs a job on several hosts, with one ssh session to each.

    The rendezvous is on the first host that answers. If that host is lost, all agents are started
    again with their rendezvous on another.

    Args:
        arguments: The arguments of the `oarlock` command that each host runs.
        forwarded: The names of the environment variables to pass on.
        ssh: The command that runs ssh, which may have options.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        hosts: list[Host],
        min_hosts: int,
        max_hosts: int,
        forwarded: Sequence[str],
        ssh: str,
    ) -> None:
        self._arguments = arguments
        self._hosts = hosts
        self._min_hosts = min_hosts
        self._max_hosts = max_hosts
        missing = [name for name in forwarded if name not in os.environ]
        if missing:
            raise InputError(f"--env: {join_names(missing)} is not set here. Give only the name.")
        self._variables = {name: os.environ[name] for name in forwarded}
        self._variables |= {launchers.JOB: uuid.uuid4().hex, launchers.STARTED: str(time.time())}
        try:
            self._ssh = [*shlex.split(ssh), "-T", *(f"-o{option}" for option in _SSH_OPTIONS)]
            subprocess.run([*self._ssh, "-V"], capture_output=True)
        except (OSError, ValueError) as error:
            raise InputError(f"--ssh: cannot run '{ssh}': {error}.") from None
        self._sessions: dict[Host, subprocess.Popen[bytes]] = {}

    def run(self) -> int:
        """Runs the job to its end, and returns its exit status."""
        with LauncherSignals() as signals:
            try:
                rendezvous_host = self._probe_hosts(signals)
                while True:
                    status = self._supervise(rendezvous_host, signals)
                    if status is not None:
                        return status
                    print_to_stderr(
                        "The host at which the others met is lost. They will meet at another."
                    )
                    self._close_sessions()
                    # The lost host may only be cut off, with its ranks still running. After this
                    # long without a line from the launcher, its relay has killed its agent.
                    _sleep_unless_stopped(MAX_SILENCE_SECONDS, signals)
                    rendezvous_host = self._wait_for_hosts(signals)
            finally:
                self._close_sessions()

    def _wait_for_hosts(self, signals: LauncherSignals) -> Host:
        """Repeats `_probe_hosts` until enough hosts are ready or the time is up."""
        deadline = time.monotonic() + MAX_RENDEZVOUS_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(OarlockError):
                return self._probe_hosts(signals)
            _sleep_unless_stopped(_SECONDS_BETWEEN_TRIES, signals)
        return self._probe_hosts(signals)

    def _probe_hosts(self, signals: LauncherSignals) -> Host:
        """Checks that enough hosts answer and have Oarlock, and returns the first that is ready."""
        command = shlex.join([sys.executable, "-c", "import oarlock"])
        probes = {host: self._open_session(host, command, subprocess.PIPE) for host in self._hosts}
        problems = {}
        for host, probe in probes.items():
            errors = probe.communicate()[1].decode(errors="replace").strip().splitlines()
            if probe.returncode:
                problems[host] = f"\n  {host.name}: {errors[-1] if errors else 'ssh failed'}"
        _sleep_unless_stopped(0, signals)
        ready = [host for host in self._hosts if host not in problems]
        details = "".join(problems.values())
        if len(ready) < self._min_hosts:
            raise OarlockError(
                f"The job needs {self._min_hosts} hosts, and {len(ready)} are ready. Each must let "
                f"ssh in without a password, and have Oarlock in {sys.executable}.{details}"
            )
        if problems:
            print_to_stderr(f"Starting without these hosts, until they answer:{details}")
        return ready[0]

    def _supervise(self, rendezvous_host: Host, signals: LauncherSignals) -> int | None:
        """Starts the agents, restarts those that drop out, and passes signals on to them.

        Returns:
            The job's exit status, or None if the rendezvous host is lost.
        """
        # The port is below the ephemeral range, so no outgoing connection will be using it.
        port = random.SystemRandom().randrange(20000, 30000)
        rendezvous = f"{self._resolve_address(rendezvous_host)}:{port}"
        last_active = dict.fromkeys(self._hosts, -float("inf"))
        is_signal_sent = False
        last_keepalive = 0.0
        while True:
            now = time.monotonic()
            statuses = {host: session.poll() for host, session in self._sessions.items()}
            status = statuses.get(rendezvous_host)
            if status is not None:
                if status in _LOST_STATUSES and not signals.received:
                    return None
                self._wait_for_sessions()
                return 128 + signals.received if signals.received and status > 128 else status
            # A host with bad input ends before the rendezvous, so the others may never hear of it.
            refusals = list(statuses.values()).count(InputError.exit_status)
            if len(self._hosts) - refusals < self._min_hosts:
                self._wait_for_sessions()
                return InputError.exit_status
            if not signals.received:
                for host in self._hosts:
                    # A host that has no session yet is started in the same way as a lost one.
                    host_status = statuses.get(host, CONNECTION_LOST)
                    if host_status not in (*_LOST_STATUSES, *_STOPPED_STATUSES):
                        last_active[host] = now
                    elif now > last_active[host] + _SECONDS_BETWEEN_TRIES:
                        last_active[host] = now
                        self._start_agent(host, rendezvous)
            if signals.received and not is_signal_sent:
                is_signal_sent = True
                is_ctrl_c = signals.received == signal.SIGINT
                self._send_to_all(str(signal.SIGTERM if is_ctrl_c else signals.received))
            if now > last_keepalive + _SECONDS_BETWEEN_KEEPALIVES:
                last_keepalive = now
                self._send_to_all("")
            time.sleep(0.1)

    def _resolve_address(self, host: Host) -> str:
        """Returns a host's real name, since the listed one may be an alias in ssh's settings."""
        config = subprocess.run([*self._ssh, "-G", "--", host.name], capture_output=True, text=True)
        entries = (line.partition(" ") for line in config.stdout.splitlines())
        configured = next((value for key, _, value in entries if key == "hostname"), None)
        name = configured or host.name.rpartition("@")[2]
        return f"[{name}]" if ":" in name else name

    def _start_agent(self, host: Host, rendezvous: str) -> None:
        flags = [f"--nnodes={self._min_hosts}:{self._max_hosts}", f"--rendezvous={rendezvous}"]
        if host.ranks:
            flags.append(f"--nproc={host.ranks}")
        request = {
            "folder": str(Path.cwd()),
            "variables": self._variables,
            "arguments": [*self._arguments, *flags],
        }
        command = shlex.join([sys.executable, "-m", "oarlock.launch.ssh_relay"])
        session = self._open_session(host, command, None)
        self._sessions[host] = session
        _send_line(session, json.dumps(request))

    def _open_session(
        self, host: Host, command: str, stderr: int | None
    ) -> subprocess.Popen[bytes]:
        # ssh is kept away from the terminal, or Ctrl-C would end it before the ranks have saved.
        return subprocess.Popen(
            [*self._ssh, "--", host.name, command],
            bufsize=0,
            stdin=subprocess.PIPE,
            stderr=stderr,
            start_new_session=True,
        )

    def _send_to_all(self, line: str) -> None:
        for session in self._sessions.values():
            _send_line(session, line)

    def _wait_for_sessions(self) -> None:
        """Gives the remaining agents some time to end by themselves."""
        deadline = time.monotonic() + _SECONDS_FOR_OTHERS_TO_END
        sessions = self._sessions.values()
        while time.monotonic() < deadline and any(session.poll() is None for session in sessions):
            self._send_to_all("")
            time.sleep(0.2)

    def _close_sessions(self) -> None:
        for session in self._sessions.values():
            session.terminate()
            session.communicate()
        self._sessions = {}


def _send_line(session: subprocess.Popen[bytes], line: str) -> None:
    assert session.stdin is not None
    with contextlib.suppress(OSError):  # The session has ended, which its exit status will show.
        session.stdin.write(f"{line}\n".encode())


def _sleep_unless_stopped(seconds: float, signals: LauncherSignals) -> None:
    """Sleeps, but raises `Stopped` as soon as there has been a stop signal."""
    deadline = time.monotonic() + seconds
    while not signals.received and time.monotonic() < deadline:
        time.sleep(0.1)
    if signals.received:
        raise Stopped(signals.received)
