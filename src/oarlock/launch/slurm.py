"""Submits a job to SLURM for `--slurm`, with one agent on each node.

Shortly before the time limit, SLURM sends SIGUSR1. The ranks then save and stop, and the batch
script puts the job back into the queue, to resume from that checkpoint.
"""

import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from oarlock.errors import InputError
from oarlock.io.files import explain_os_errors

_SECONDS_OF_WARNING = 180

# A job that has saved nothing new is not queued again, because it would only do the same again.
_BATCH_SCRIPT = """\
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
    """Submits the job with `sbatch`, and returns a message for the user.

    Args:
        arguments: The arguments of the `oarlock` command that each node runs.
        options: Options for `sbatch`, with or without their dashes, such as "nodes=2 -p gpu".
        out: The run folder. The job's output goes to a file beside it.
    """
    user_options = _parse_options(options)
    out = out.expanduser().absolute()
    log_file = out.with_name(f"{out.name}.slurm.log")
    with explain_os_errors(f"Cannot write the run folder {out}"):
        out.parent.mkdir(parents=True, exist_ok=True)
    defaults = [
        f"--job-name={out.name}",
        f"--output={str(log_file).replace('%', '%%')}",
        "--open-mode=append",
        "--requeue",
        f"--signal=USR1@{_SECONDS_OF_WARNING}",
    ]
    script = _BATCH_SCRIPT.format(
        progress=shlex.quote(str(out / "progress.json")),
        command=shlex.join([sys.executable, "-m", "oarlock", *arguments]),
        out_of_time=128 + signal.SIGUSR1,
    )
    try:
        # Of two options with one name the later counts, so the user's come last.
        sbatch = subprocess.run(
            ["sbatch", "--parsable", "--ntasks-per-node=1", *defaults, *user_options],
            input=script,
            capture_output=True,
            text=True,
        )
    except OSError as error:
        raise InputError(f"--slurm: cannot run sbatch: {error.strerror}.") from None
    if sbatch.returncode:
        raise InputError(f"--slurm: the job was refused.\n{sbatch.stderr.strip()}")
    job_id = sbatch.stdout.strip().partition(";")[0]
    message = f"{sbatch.stderr}Submitted job {job_id}."
    if not any(option.startswith(("--output", "-o")) for option in user_options):
        message += f" Its output goes to {log_file}"
    if not any(option.startswith(("--cpus-per", "-c", "--exclusive")) for option in user_options):
        message += "\nWithout cpus-per-task or exclusive, a node may give it one core."
    return message


def _parse_options(options: str) -> list[str]:
    """Splits the text of `--slurm` into arguments for `sbatch`, and adds missing dashes."""
    try:
        words = shlex.split(options)
    except ValueError as error:
        raise InputError(f"--slurm: {error} in {options!r}.") from None
    parsed = []
    previous = ""
    for word in words:
        # A word after an option that has no value yet is that value, as in `-p gpu`.
        is_value = previous.startswith("-") and "=" not in previous
        parsed.append(word if word.startswith("-") or is_value else f"--{word}")
        previous = word
    return parsed
