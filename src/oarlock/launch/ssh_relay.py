"""What `--hosts` runs at the far end of ssh. It starts the agent, and ends it with the connection.

All that it needs comes on standard input, so no shell reads it and no process list shows it: one
line of JSON, and after that a signal's number, or an empty line as a sign of life.
"""

import json
import os
import select
import signal
import subprocess
import sys
import time

from oarlock.distributed.child_processes import exit_with_process

SECONDS_OF_SILENCE = 20
LOST = 255
"""As ssh exits when the connection fails."""


def main() -> int:
    received = b""
    while b"\n" not in received:
        if not (more := os.read(0, 65536)):
            return LOST
        received += more
    first, _, received = received.partition(b"\n")
    given = json.loads(first)
    relay = os.getpid()
    try:
        agent = subprocess.Popen(
            [sys.executable, "-m", "oarlock", *given["arguments"]],
            cwd=given["folder"],
            env=os.environ | given["variables"],
            stdin=subprocess.DEVNULL,
            preexec_fn=lambda: exit_with_process(relay),
        )
    except OSError as error:
        print(f"Error: cannot work in {given['folder']}: {error.strerror}.", file=sys.stderr)
        return 2
    heard = time.monotonic()
    signals = list[int]()
    passed_on = 0
    for number in (signal.SIGTERM, signal.SIGUSR1):  # This host is going down.
        signal.signal(number, lambda number, frame: signals.append(number))
    while agent.poll() is None:
        *lines, received = received.split(b"\n")
        for asked in {*signals[passed_on:], *map(int, filter(None, lines))}:
            agent.send_signal(asked)
        passed_on = len(signals)
        if select.select([0], [], [], 0.2)[0]:
            more = os.read(0, 65536)
            heard = time.monotonic()
            received += more
        if not more or time.monotonic() > heard + SECONDS_OF_SILENCE:
            agent.kill()
            return LOST
    if signals and agent.returncode:
        return LOST
    return agent.returncode if agent.returncode >= 0 else 128 - agent.returncode


if __name__ == "__main__":
    sys.exit(main())
