"""What launchers tell a rank through its environment: Oarlock's own, torchrun, srun and others."""

import contextlib
import os
import re
import signal
import time
from collections.abc import Mapping
from pathlib import Path

from oarlock.errors import InputError

FOLDER = "OARLOCK_LAUNCHER"
"""The temporary folder of Oarlock's launcher on this host."""
ROUND = "OARLOCK_ROUND"
"""A name that the ranks of one start share, and no other start does."""
JOB = "OARLOCK_JOB"
"""A name that lasts through restarts."""
STARTED = "OARLOCK_STARTED"
STORE_FILE = "OARLOCK_STORE_FILE"
"""Where all ranks are on one host, the file through which they find each other."""

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)

_LEAST_SPECIAL_STEP = 0xFFFFFFF0  # Such as a batch script's, or an interactive shell's.
_OPEN_MPI = {
    "RANK": "OMPI_COMM_WORLD_RANK",
    "WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
    "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
    "LOCAL_WORLD_SIZE": "OMPI_COMM_WORLD_LOCAL_SIZE",
}


def folder() -> Path | None:
    return Path(os.environ[FOLDER]) if FOLDER in os.environ else None


def start_time() -> float:
    """That of the job, if Oarlock's launcher started it. Otherwise it is now."""
    return float(os.environ.get(STARTED) or time.time())


def announce_stop() -> None:
    with contextlib.suppress(OSError):  # Not `print`, which a signal handler may have interrupted.
        os.write(
            2, b"\nStopping after this step, and saving. Press Ctrl-C again to stop at once.\n"
        )


def is_launched_rank() -> bool:
    """Whether a launcher has started this process as one. It then has torchrun's variables."""
    if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        if _OPEN_MPI["RANK"] in os.environ:
            os.environ.update({ours: os.environ[theirs] for ours, theirs in _OPEN_MPI.items()})
        elif (step := SlurmStep.from_environment()) and step.tasks > 1:
            os.environ.update(step.rank_variables())
        else:
            return False
    if "LOCAL_SIZE" in os.environ:  # DeepSpeed's name.
        os.environ.setdefault("LOCAL_WORLD_SIZE", os.environ["LOCAL_SIZE"])
    rank = os.environ["RANK"]
    size = os.environ["WORLD_SIZE"]
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise InputError(
            f"The environment has RANK={rank} and WORLD_SIZE={size}, which is no rank."
        )
    return True


def current_attempts() -> dict[str, str]:
    """Each launcher that may start this program again, with a name for this start."""
    given = os.environ
    found = {}
    if JOB in given and ROUND in given:
        found[given[JOB]] = given[ROUND]
    if "SLURM_JOB_ID" in given:
        found[f"slurm {given['SLURM_JOB_ID']}"] = given.get("SLURM_RESTART_COUNT", "0")
    # Its count of restarts leaves out those for a new host, but each agent has a folder.
    if agent := re.match(r"(.+)/attempt_\d+/", given.get("TORCHELASTIC_ERROR_FILE", "")):
        found[f"torchrun {agent[1]}"] = str(os.getpid())
    return found


class SlurmStep:
    """The tasks that one `srun` has started."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self._given = given
        self.tasks, self.hosts = (int(given[f"SLURM_STEP_NUM_{n}"]) for n in ("TASKS", "NODES"))
        # A name may stand for many, as in gpu[007-012,020],big1.
        first = re.sub(r"\[(\d+)[^]]*]", r"\1", given["SLURM_STEP_NODELIST"]).split(",")[0]
        self.first_host = given.get("MASTER_ADDR") or (first if self.hosts > 1 else "127.0.0.1")
        # Below the ports that the system hands out, and apart from those of other steps.
        number = int(given["SLURM_JOB_ID"]) * 37 + int(given["SLURM_STEP_ID"])
        self.port = int(given.get("MASTER_PORT") or 20000 + number % 10000)

    @classmethod
    def from_environment(cls) -> "SlurmStep | None":
        given = os.environ
        needed = {"SLURM_PROCID", "SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST"}
        is_step = needed <= given.keys() and 0 <= int(given["SLURM_STEP_ID"]) < _LEAST_SPECIAL_STEP
        return cls(given) if is_step else None

    def rank_variables(self) -> dict[str, str]:
        given = self._given
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", given["SLURM_STEP_TASKS_PER_NODE"])
        counts = [count for count, times in runs for _ in range(int(times or 1))]
        return {
            "RANK": given["SLURM_PROCID"],
            "WORLD_SIZE": str(self.tasks),
            "LOCAL_RANK": given["SLURM_LOCALID"],
            "LOCAL_WORLD_SIZE": counts[int(given["SLURM_NODEID"])],
            "MASTER_ADDR": self.first_host,
            "MASTER_PORT": str(self.port),
        }


def has_bound_devices() -> bool:
    """Whether each rank is shown only its own."""
    given = os.environ
    is_per_task = "SLURM_GPUS_PER_TASK" in given or "gpu" in given.get("SLURM_TRES_PER_TASK", "")
    return FOLDER not in given and (is_per_task or "SLURM_GPU_BIND" in given)
