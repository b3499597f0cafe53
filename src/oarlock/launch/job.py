"""Provides the entry points with which the commands run a function on every rank of a job.

They work out how many ranks this host needs, and then run the function in this process, start child
processes for it, or run it as the one rank that torchrun or srun has started here.
"""

import atexit
import functools
import gc
import importlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from oarlock import compat
from oarlock.distributed import launchers
from oarlock.distributed.devices import device_count
from oarlock.distributed.layout import Layout
from oarlock.engine.building.settings_checks import check_settings
from oarlock.engine.garbage import pause_gc_for_imports
from oarlock.errors import InputError
from oarlock.launch.agent import Agent
from oarlock.launch.cluster import Cluster
from oarlock.launch.failures import Failure, RankFailed
from oarlock.launch.local import run_on_ranks
from oarlock.settings import Settings
from oarlock.settings.limits import MAX_PROCESSES
from oarlock.tracking.run_folder import RunFolder
from oarlock.tracking.terminal import reserve_stdout

Result = TypeVar("Result")

# torchrun kills all ranks as soon as one exits. So a rank that has failed, but is not the rank that
# prints the error, waits this long before it exits.
_SECONDS_TO_REPORT = 5
_RESTARTS_ON_CLUSTERS = 3


def launch(work: Callable[[], Result], settings: Settings, nproc: int | None) -> Result | None:
    """Runs `work` once on every rank, and returns the first rank's result.

    In a job that another launcher has started, it returns None on the other ranks.
    """
    if launchers.is_launched_rank():
        return _run_as_launched_rank(work, nproc)
    ranks = _local_rank_count(settings, nproc)
    if ranks == 1:
        return work()
    _preload_modules(settings)
    return run_on_ranks(work, ranks)[0]


def launch_training(
    train: Callable[[Settings], None],
    settings: Settings,
    out: Path,
    nproc: int | None,
    restarts: int | None,
    cluster: Cluster | None,
) -> None:
    """Runs `train` on every rank, under an `Agent` if there are several ranks, hosts or attempts.

    Args:
        out: The run folder.
        nproc: How many ranks to run on this host. With None, the mesh and the devices decide.
        restarts: How many failures in a row to restart after. None means 3 on a cluster, else 0.
        cluster: The hosts of the job. None means this host alone, or the hosts of a SLURM step.
    """
    if cluster is None:
        cluster = _cluster_from_slurm()
    if cluster is None and launchers.is_launched_rank():
        if restarts is not None:
            raise InputError(
                "--restarts: another launcher has started this rank, so restarts are its job. "
                "torchrun has --max-restarts."
            )
        _run_as_launched_rank(functools.partial(train, settings), nproc)
        return
    if restarts is None:
        restarts = _RESTARTS_ON_CLUSTERS if cluster else 0
    ranks = _local_rank_count(settings, nproc, cluster)
    if ranks == 1 and not restarts and cluster is None:
        train(settings)
        return
    _preload_modules(settings)
    # Check before the rendezvous, so that one host's mistake does not disturb the others.
    if cluster:
        check_settings_in_subprocess(settings)
    Agent(train, settings, RunFolder(out), ranks, restarts, cluster).run()


def check_settings_in_subprocess(settings: Settings) -> None:
    """Checks the settings before a job is queued or meets other hosts, to find a mistake early.

    The check runs in a child process because it imports the user's code, which must not run in a
    launcher.
    """
    ranks = Layout.ranks_needed(settings.mesh)
    run_on_ranks(functools.partial(_check_settings_quietly, settings, ranks), 1)


def _check_settings_quietly(settings: Settings, ranks: int) -> None:
    with reserve_stdout():
        check_settings(settings, ranks)


def _cluster_from_slurm() -> Cluster | None:
    """Returns the hosts of a SLURM step that has one task on each of several hosts, or else None.

    Each such task runs an `Agent`, which starts the ranks of its host.
    """
    if "RANK" in os.environ:
        return None
    step = launchers.SlurmStep.from_environment()
    if step is None or step.hosts <= 1 or step.tasks != step.hosts:
        return None
    return Cluster(step.hosts, step.hosts, step.first_host, step.port)


def _preload_modules(settings: Settings) -> None:
    """Imports what every rank is sure to need, so that the forked ranks inherit it.

    PyTorch's compiler is slow to import, and plain data-parallel training never needs it.
    """
    needed = Layout.ranks_needed(settings.mesh)
    is_split = needed > (settings.mesh.replicate or 1) or settings.mesh.shard != 1
    has_plain_optimizer = str(settings.optimizer.type).lower() in ("adamw", "adam", "sgd")
    has_extras = (
        settings.compile or settings.recompute or settings.meta_device or settings.companions
    )
    with pause_gc_for_imports():
        importlib.import_module("oarlock.engine.run")
        if is_split or has_extras or not has_plain_optimizer:
            compat.preload_modules(is_split)
    # The user's code runs only in the ranks, so nothing here has to be finalised at exit.
    atexit.register(gc.freeze)


def _local_rank_count(settings: Settings, nproc: int | None, cluster: Cluster | None = None) -> int:
    """Returns how many ranks to start on this host."""
    needed = Layout.ranks_needed(settings.mesh)
    if cluster is None:
        # If the settings ask for no parallelism, each device gets one data-parallel replica.
        fills_devices = needed == 1 and settings.mesh.replicate is None
        if not nproc:
            nproc = _count_devices(settings) if fills_devices else needed
        ranks = Layout.fit(settings.mesh, nproc).ranks
    # Hosts may run different numbers of ranks, so the mesh is fitted only once they have met.
    elif nproc:
        ranks = nproc
    else:
        devices = _count_devices(settings)
        share_of_mesh = -(-needed // cluster.max_hosts)  # Rounded up.
        ranks = devices if devices > 1 else share_of_mesh
    if ranks > MAX_PROCESSES:
        raise InputError(
            f"mesh: it needs {ranks:,} ranks here, and one host starts at most {MAX_PROCESSES:,}. "
            "Use --hosts or --slurm, or see what it would take with oarlock plan."
        )
    return ranks


def _count_devices(settings: Settings) -> int:
    count = functools.partial(device_count, settings.runtime.device)
    if torch.accelerator.current_accelerator() is None:
        return count()
    # Counting GPUs starts CUDA, which does not survive a fork, so a child process counts them.
    return run_on_ranks(count, 1)[0]


def _run_as_launched_rank(work: Callable[[], Result], nproc: int | None) -> Result | None:
    """Runs `work` as a rank that another launcher has started. Only one rank prints a failure."""
    rank = int(os.environ["RANK"])
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if nproc not in (None, local_ranks):
        raise InputError(f"--nproc is {nproc}, but {local_ranks} ranks are started here already.")
    try:
        result = work()
    except Exception as error:
        failure = Failure.from_exception(error, rank)
        if _is_first_to_fail():
            raise RankFailed(failure) from None
        time.sleep(_SECONDS_TO_REPORT)
        raise SystemExit(failure.status) from None
    return result if rank == 0 else None


def _is_first_to_fail() -> bool:
    """Returns whether this rank is the job's first to fail, and so should print its error."""
    # There is no store in which to count failures yet, so each host's first rank reports.
    if not dist.is_initialized():
        return os.environ.get("LOCAL_RANK", "0") == "0"
    try:
        return compat.default_store().add("oarlock/failures", 1) == 1
    except RuntimeError:  # The store's host has gone.
        return True
