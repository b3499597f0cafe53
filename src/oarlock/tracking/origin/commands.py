"""Runs other programs from a background thread."""

import os
import subprocess
import threading
from pathlib import Path

_MOST_SECONDS = 20
# A data worker that was forked while a program is being started would keep its pipes open.
_STARTING = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_STARTING.acquire,
        after_in_parent=_STARTING.release,
        after_in_child=_STARTING.release,
    )


def run(command: str | list[str], folder: Path | None = None) -> tuple[int, bytes]:
    """Its exit status and what it printed. One that is missing or too slow has failed."""
    try:
        with _STARTING:
            process = subprocess.Popen(
                command,
                shell=isinstance(command, str),
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
    except OSError:
        return 127, b""
    with process:
        try:
            output = process.communicate(timeout=_MOST_SECONDS)[0]
        except subprocess.TimeoutExpired:
            process.kill()
            return 124, b""
    return process.returncode, output


def git(folder: Path, *arguments: str) -> bytes | None:
    # Without locks, which would make the user's own commands fail meanwhile.
    status, output = run(["git", "--no-optional-locks", *arguments], folder)
    return None if status else output
