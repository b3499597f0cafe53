"""Reads what a launcher tells a rank through environment variables.

The launcher may be Oarlock's own (see `oarlock.launch`), torchrun, DeepSpeed's, `srun` or Open
MPI's. The variables of the last three are translated into torchrun's, such as `RANK` and
`WORLD_SIZE`, so that the rest of Oarlock reads only those. This module does not import PyTorch.
"""

import contextlib
import os
import re
import signal
import time
from collections.abc import Mapping
from pathlib import Path

from oarlock.errors import InputError

# The names of the variables that Oarlock's own launcher sets.
FOLDER = "OARLOCK_LAUNCHER"
"""Holds the launcher's temporary folder on this host."""
ROUND = "OARLOCK_ROUND"
"""Holds a name that is the same on all ranks, and that changes each time they are restarted."""
JOB = "OARLOCK_JOB"
"""Holds a name for the job that stays the same through restarts."""
STARTED = "OARLOCK_STARTED"
"""Holds the Unix time at which the job was started."""
STORE_FILE = "OARLOCK_STORE_FILE"
"""Holds the file through which the ranks find each other, if they are all on one host."""

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
"""The signals on which a run finishes its step, saves and exits."""

# SLURM gives step ids from here on to batch scripts, interactive shells and the like.
_FIRST_SPECIAL_STEP_ID = 0xFFFFFFF0
_OPEN_MPI_NAMES = {
    "RANK": "OMPI_COMM_WORLD_RANK",
    "WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
    "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
    "LOCAL_WORLD_SIZE": "OMPI_COMM_WORLD_LOCAL_SIZE",
}


def folder() -> Path | None:
    """Returns the temporary folder of Oarlock's launcher, or None under any other launcher."""
    return Path(os.environ[FOLDER]) if FOLDER in os.environ else None


def start_time() -> float:
    """Returns the time at which Oarlock's launcher started the job, or else the present time."""
    return float(os.environ.get(STARTED) or time.time())


def announce_stop() -> None:
    """Tells the user that Ctrl-C was noticed. It is safe to call from a signal handler."""
    message = b"\nStopping after this step, and saving. Press Ctrl-C again to stop at once.\n"
    with contextlib.suppress(OSError):
        os.write(2, message)  # `print` would fail if the signal had interrupted another `print`.


def is_launched_rank() -> bool:
    """Returns whether a launcher has started this process as a rank of a job.

    If so, torchrun's variables are set afterwards, whichever launcher it was.
    """
    has_torchrun_variables = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    if not has_torchrun_variables:
        translated = _variables_from_mpi_or_slurm()
        if not translated:
            return False
        os.environ.update(translated)
    if "LOCAL_SIZE" in os.environ:  # This is DeepSpeed's name.
        os.environ.setdefault("LOCAL_WORLD_SIZE", os.environ["LOCAL_SIZE"])
    rank = os.environ["RANK"]
    size = os.environ["WORLD_SIZE"]
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise InputError(
            f"The environment has RANK={rank} and WORLD_SIZE={size}, which is no rank."
        )
    return True


def _variables_from_mpi_or_slurm() -> dict[str, str]:
    """Returns torchrun's variables for a rank of `mpirun` or `srun`, or else an empty dict."""
    if _OPEN_MPI_NAMES["RANK"] in os.environ:
        return {name: os.environ[mpi_name] for name, mpi_name in _OPEN_MPI_NAMES.items()}
    step = SlurmStep.from_environment()
    if step is not None and step.tasks > 1:
        return step.rank_variables()
    return {}


def current_attempts() -> dict[str, str]:
    """Maps each launcher that may restart this program to a name for the current attempt.

    A process that finds the same launcher with another attempt knows that it has been restarted.
    """
    env = os.environ
    attempts = {}
    if JOB in env and ROUND in env:
        attempts[env[JOB]] = env[ROUND]
    if "SLURM_JOB_ID" in env:
        attempts[f"slurm {env['SLURM_JOB_ID']}"] = env.get("SLURM_RESTART_COUNT", "0")
    # torchrun's count of restarts leaves out the restarts that admit a new host, so it cannot name
    # the attempt. The process id does that, and the log folder identifies torchrun's agent.
    agent_folder = re.match(r"(.+)/attempt_\d+/", env.get("TORCHELASTIC_ERROR_FILE", ""))
    if agent_folder:
        attempts[f"torchrun {agent_folder[1]}"] = str(os.getpid())
    return attempts


class SlurmStep:
    """A SLURM job step, which is the set of tasks that one `srun` has started.

    Attributes:
        tasks: The number of tasks in the step.
        hosts: The number of hosts that they run on.
        first_host: The address at which the tasks meet.
        port: The port at which they meet, which each task works out alike.
    """

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self.tasks = int(env["SLURM_STEP_NUM_TASKS"])
        self.hosts = int(env["SLURM_STEP_NUM_NODES"])
        # One entry of the list may stand for many hosts, as in gpu[007-012,020],big1.
        first_node = re.sub(r"\[(\d+)[^]]*]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0]
        default_host = first_node if self.hosts > 1 else "127.0.0.1"
        self.first_host = env.get("MASTER_ADDR") or default_host
        # The port is below the system's range of ephemeral ports. It depends on the job and the
        # step, so that two steps on one host are unlikely to choose the same port.
        step_number = int(env["SLURM_JOB_ID"]) * 37 + int(env["SLURM_STEP_ID"])
        self.port = int(env.get("MASTER_PORT") or 20000 + step_number % 10000)

    @classmethod
    def from_environment(cls) -> "SlurmStep | None":
        """Returns the step of which this process is a task, or None if `srun` did not start it."""
        env = os.environ
        needed = {"SLURM_PROCID", "SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST"}
        if needed <= env.keys() and 0 <= int(env["SLURM_STEP_ID"]) < _FIRST_SPECIAL_STEP_ID:
            return cls(env)
        return None

    def rank_variables(self) -> dict[str, str]:
        """Returns the variables that torchrun would set if this task were one of its ranks."""
        env = self._env
        # "4(x2),3" means 4 tasks on each of two hosts, and 3 on the next.
        entries = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])
        tasks_per_host = [count for count, repeats in entries for _ in range(int(repeats or 1))]
        return {
            "RANK": env["SLURM_PROCID"],
            "WORLD_SIZE": str(self.tasks),
            "LOCAL_RANK": env["SLURM_LOCALID"],
            "LOCAL_WORLD_SIZE": tasks_per_host[int(env["SLURM_NODEID"])],
            "MASTER_ADDR": self.first_host,
            "MASTER_PORT": str(self.port),
        }


def has_bound_devices() -> bool:
    """Returns whether SLURM shows each rank only its own GPUs, and not all those of the host."""
    env = os.environ
    is_per_task = "SLURM_GPUS_PER_TASK" in env or "gpu" in env.get("SLURM_TRES_PER_TASK", "")
    return FOLDER not in env and (is_per_task or "SLURM_GPU_BIND" in env)
