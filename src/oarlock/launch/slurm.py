"""Submits a job to SLURM that saves, and queues itself again, before its time is up."""

import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from oarlock.errors import InputError
from oarlock.io.files import explain_os_errors

_SECONDS_OF_WARNING = 180

# A job that has saved nothing new would only do the same again.
_SCRIPT = """\
#!/bin/sh
progress() {{ cat -- {progress} 2>/dev/null | grep -o '"saved": *[0-9][0-9]*'; }}
before=$(progress)
trap : USR1 TERM
srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \\
    ${{SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"}} {command}
status=$?
if [ "$status" = {out_of_time} ]; then
    if [ "$(progress)" != "$before" ]; then
        echo "Time is nearly up, so the job goes back into the queue."
        exec scontrol requeue "$SLURM_JOB_ID"
    fi
    echo "Time was up before anything new was saved. Ask for more time." >&2
fi
exit "$status"
"""


def submit(arguments: Sequence[str], options: str, out: Path) -> str:
    """`options` are sbatch's, with or without their dashes. Returns what to tell the user."""
    try:
        words = shlex.split(options)
    except ValueError as error:
        raise InputError(f"--slurm: {error} in {options!r}.") from None
    given = [
        f"--{word}" if _lacks_dashes(word, words[:n]) else word for n, word in enumerate(words)
    ]
    out = out.expanduser().absolute()
    log = out.with_name(f"{out.name}.slurm.log")
    with explain_os_errors(f"Cannot write the run folder {out}"):
        out.parent.mkdir(parents=True, exist_ok=True)
    defaults = [f"--job-name={out.name}", f"--output={str(log).replace('%', '%%')}"]
    defaults += ["--open-mode=append", "--requeue", f"--signal=USR1@{_SECONDS_OF_WARNING}"]
    script = _SCRIPT.format(
        progress=shlex.quote(str(out / "progress.json")),
        command=shlex.join([sys.executable, "-m", "oarlock", *arguments]),
        out_of_time=128 + signal.SIGUSR1,
    )
    try:
        # Of two options with one name the later counts, so the user's come last.
        done = subprocess.run(
            ["sbatch", "--parsable", "--ntasks-per-node=1", *defaults, *given],
            input=script,
            capture_output=True,
            text=True,
        )
    except OSError as error:
        raise InputError(f"--slurm: cannot run sbatch: {error.strerror}.") from None
    if done.returncode:
        raise InputError(f"--slurm: the job was refused.\n{done.stderr.strip()}")
    is_ours = not any(word.startswith(("--output", "-o")) for word in given)
    where = f" Its output goes to {log}" if is_ours else ""
    has_cores = any(word.startswith(("--cpus-per", "-c", "--exclusive")) for word in given)
    advice = (
        "" if has_cores else "\nWithout cpus-per-task or exclusive, a node may give it one core."
    )
    return f"{done.stderr}Submitted job {done.stdout.strip().partition(';')[0]}.{where}{advice}"


def _lacks_dashes(word: str, before: list[str]) -> bool:
    """A word after an option that has no value yet is that value, as in `-p gpu`."""
    is_value = bool(before) and before[-1].startswith("-") and "=" not in before[-1]
    return not word.startswith("-") and not is_value
