"""Runs a function on every rank of a job."""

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

# torchrun ends all ranks when one exits, so the silent ones wait for the one that reports.
_SECONDS_TO_REPORT = 5
_RESTARTS_ON_CLUSTERS = 3


def launch(work: Callable[[], Result], settings: Settings, nproc: int | None) -> Result | None:
    """The first rank's result, or None on another rank of a job that another launcher started."""
    if launchers.is_launched_rank():
        return _join(work, nproc)
    ranks = _ranks_here(settings, nproc)
    if ranks == 1:
        return work()
    _import_ahead(settings)
    return run_on_ranks(work, ranks)[0]


def launch_training(
    train: Callable[[Settings], None],
    settings: Settings,
    out: Path,
    nproc: int | None,
    restarts: int | None,
    cluster: Cluster | None,
) -> None:
    """The same, with an agent that keeps the run going."""
    cluster = cluster or _slurm_hosts()
    if cluster is None and launchers.is_launched_rank():
        if restarts is not None:
            raise InputError(
                "--restarts: another launcher has started this rank, so restarts are its job. "
                "torchrun has --max-restarts."
            )
        return _join(functools.partial(train, settings), nproc)
    if restarts is None:
        restarts = _RESTARTS_ON_CLUSTERS if cluster else 0
    ranks = _ranks_here(settings, nproc, cluster)
    if ranks == 1 and not restarts and cluster is None:
        return train(settings)
    _import_ahead(settings)
    if cluster:  # A host with a mistake should not disturb the others.
        check_settings_in_subprocess(settings)
    return Agent(train, settings, RunFolder(out), ranks, restarts, cluster).run()


def check_settings_in_subprocess(settings: Settings) -> None:
    """For a job that will run elsewhere, so that a mistake does not wait in a queue."""
    run_on_ranks(functools.partial(_check, settings, Layout.ranks_needed(settings.mesh)), 1)


def _slurm_hosts() -> Cluster | None:
    """Where srun starts one task on each host, that task starts the host's ranks."""
    step = None if "RANK" in os.environ else launchers.SlurmStep.from_environment()
    if step is None or not 1 < step.hosts == step.tasks:
        return None
    return Cluster(step.hosts, step.hosts, step.first_host, step.port)


def _import_ahead(settings: Settings) -> None:
    """What each rank is sure to need. Plain replicas never import PyTorch's compiler."""
    needed = Layout.ranks_needed(settings.mesh)
    is_split = needed > (settings.mesh.replicate or 1) or settings.mesh.shard != 1
    is_plain = str(settings.optimizer.type).lower() in ("adamw", "adam", "sgd") and not (
        settings.compile or settings.recompute or settings.meta_device or settings.companions
    )
    with pause_gc_for_imports():
        importlib.import_module("oarlock.engine.run")
        if is_split or not is_plain:
            compat.preload_modules(is_split)
    # The user's code runs only in the ranks, so nothing here has to be finalised at exit.
    atexit.register(gc.freeze)


def _ranks_here(settings: Settings, nproc: int | None, cluster: Cluster | None = None) -> int:
    needed = Layout.ranks_needed(settings.mesh)
    if cluster:  # Hosts may differ in their ranks, so the layout is fitted once they have met.
        ranks = nproc or (n if (n := _devices(settings)) > 1 else -(-needed // cluster.most))
    else:
        is_free = needed == 1 and settings.mesh.replicate is None
        ranks = Layout.fit(
            settings.mesh, nproc or (_devices(settings) if is_free else needed)
        ).ranks
    if ranks > MAX_PROCESSES:
        raise InputError(
            f"mesh: it needs {ranks:,} ranks here, and one host starts at most {MAX_PROCESSES:,}. "
            "Use --hosts or --slurm, or see what it would take with oarlock plan."
        )
    return ranks


def _devices(settings: Settings) -> int:
    count = functools.partial(device_count, settings.runtime.device)
    # Apart, because asking starts CUDA, which does not survive a fork.
    return count() if torch.accelerator.current_accelerator() is None else run_on_ranks(count, 1)[0]


def _check(settings: Settings, ranks: int) -> None:
    with reserve_stdout():
        check_settings(settings, ranks)


def _join(work: Callable[[], Result], nproc: int | None) -> Result | None:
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
    if not dist.is_initialized():
        return os.environ.get("LOCAL_RANK", "0") == "0"
    try:
        return compat.default_store().add("oarlock/failures", 1) == 1
    except RuntimeError:  # The store's host has gone.
        return True
