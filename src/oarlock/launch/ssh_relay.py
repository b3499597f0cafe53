"""Runs at the far end of ssh for `--hosts`: starts the agent, and ends it with the connection.

The agent's arguments and variables come on standard input, so that the remote shell never parses
them and ssh's command line does not show them. The first line is JSON, with the agent's folder,
arguments and environment variables. Each later line is the number of a signal to pass on, or is
empty, to show that the launcher is alive.
"""

import json
import os
import select
import signal
import subprocess
import sys
import time

from oarlock.distributed.child_processes import exit_with_process

MAX_SILENCE_SECONDS = 20
"""The relay kills its agent after this long without a line from the launcher."""
CONNECTION_LOST = 255
"""The exit status of ssh when its connection fails. The relay uses it when its host drops out."""


def main() -> int:
    """Runs the agent, and returns the exit status for the launcher."""
    received = b""
    while b"\n" not in received:
        chunk = os.read(0, 65536)
        if not chunk:
            return CONNECTION_LOST
        received += chunk
    first_line, _, received = received.partition(b"\n")
    request = json.loads(first_line)
    relay_pid = os.getpid()
    try:
        agent = subprocess.Popen(
            [sys.executable, "-m", "oarlock", *request["arguments"]],
            cwd=request["folder"],
            env=os.environ | request["variables"],
            stdin=subprocess.DEVNULL,
            preexec_fn=lambda: exit_with_process(relay_pid),
        )
    except OSError as error:
        print(f"Error: cannot work in {request['folder']}: {error.strerror}.", file=sys.stderr)
        return 2
    return _relay_signals(agent, received)


def _relay_signals(agent: subprocess.Popen[bytes], received: bytes) -> int:
    """Passes signals on to the agent until it ends, and returns the exit status for the launcher.

    `received` holds the bytes that were already read from standard input after the first line.
    """
    last_heard = time.monotonic()
    is_connected = True
    # A signal that comes from this host, and not from the launcher, means the host is going down.
    local_signals: list[int] = []
    passed_on = 0
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, frame: local_signals.append(number))
    while agent.poll() is None:
        *lines, received = received.split(b"\n")
        requested = [int(line) for line in lines if line]
        for requested_signal in {*local_signals[passed_on:], *requested}:
            agent.send_signal(requested_signal)
        passed_on = len(local_signals)
        readable, _, _ = select.select([0], [], [], 0.2)
        if readable:
            chunk = os.read(0, 65536)
            last_heard = time.monotonic()
            is_connected = bool(chunk)
            received += chunk
        if not is_connected or time.monotonic() > last_heard + MAX_SILENCE_SECONDS:
            agent.kill()
            return CONNECTION_LOST
    if local_signals and agent.returncode:
        return CONNECTION_LOST
    return agent.returncode if agent.returncode >= 0 else 128 - agent.returncode


if __name__ == "__main__":
    sys.exit(main())
