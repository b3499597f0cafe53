"""Runs a function on every rank of a job."""

import functools
import os
import time
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

from oarlock import compat
from oarlock.engine.checks import check_settings
from oarlock.errors import InputError
from oarlock.launch.failures import Failure, RankFailed
from oarlock.launch.local import run_on_ranks
from oarlock.mesh import Layout
from oarlock.mesh.devices import device_count
from oarlock.settings import Settings
from oarlock.tracking.terminal import results_only

Result = TypeVar("Result")

# torchrun ends all ranks when one exits, so the silent ones wait for the one that reports.
_SECONDS_TO_REPORT = 5


def launch(work: Callable[[], Result], settings: Settings, nproc: int | None) -> Result | None:
    """The first rank's result, or None on another rank of a job that torchrun started."""
    if "WORLD_SIZE" in os.environ and "RANK" in os.environ:
        return _join(work, nproc)
    ranks = nproc or Layout.ranks_needed(settings.mesh)
    may_have_gpus = torch.accelerator.current_accelerator() is not None
    if ranks == 1 and (nproc or not may_have_gpus):
        return work()
    compat.import_ahead(
        is_split=Layout.ranks_needed(settings.mesh) > (settings.mesh.replicate or 1)
    )
    # Apart, because the user's code may start CUDA or OpenMP, and neither survives a fork.
    (ranks,) = run_on_ranks(functools.partial(_checked_ranks, settings, nproc), 1)
    return work() if ranks == 1 else run_on_ranks(work, ranks)[0]


def _checked_ranks(settings: Settings, nproc: int | None) -> int:
    needed = Layout.ranks_needed(settings.mesh)
    is_free = needed == 1 and settings.mesh.replicate is None
    ranks = nproc or (device_count(settings.runtime.device) if is_free else needed)
    with results_only():
        check_settings(settings, ranks)
    return ranks


def _join(work: Callable[[], Result], nproc: int | None) -> Result | None:
    rank, local_ranks = int(os.environ["RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if nproc not in (None, local_ranks):
        raise InputError(f"--nproc is {nproc}, but {local_ranks} ranks are started here already.")
    try:
        result = work()
    except Exception as error:
        failure = Failure.of(error, rank)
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
