"""The most memory that this rank has used.

What to say when memory runs out.
"""

import contextlib
import functools
import mmap
import os
import re
import resource
import sys
from pathlib import Path

import torch

from oarlock.errors import OarlockError
from oarlock.settings import Settings


def peak_memory(device: torch.device) -> int | None:
    """In bytes: tensors on an accelerator, and on a CPU all that the process has had resident."""
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    peak = _reported_peak()
    return peak if peak > _inherited_peak(os.getpid()) else _own_peak()


def _reported_peak() -> int:
    """Quick to ask for, but Linux carries it over from the parent process."""
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _own_peak() -> int:
    with contextlib.suppress(OSError, StopIteration), open("/proc/self/status", "rb") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(b"VmHWM")) * 1024
    return _reported_peak()


@functools.cache
def _inherited_peak(process: int) -> int:
    reported = _reported_peak()
    return reported if reported > _own_peak() else 0


_REFUSALS = re.compile(r"out of memory|can't allocate memory|std::bad_alloc|ALLOC_FAILED", re.I)


class OutOfMemory(OarlockError, torch.OutOfMemoryError):
    pass


def format_gib(count: float) -> str:
    return f"{count / 2**30:,.2f} GiB"


def resident_bytes() -> int:
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OarlockError):
        return False
    is_refusal = isinstance(error, RuntimeError) and bool(_REFUSALS.search(str(error)))
    return is_refusal or isinstance(error, MemoryError | torch.OutOfMemoryError)


def describe_memory_use(device: torch.device) -> str:
    on_host = f"{format_gib(resident_bytes())} of the host's memory"
    if device.type == "cpu":
        return on_host
    now = torch.accelerator.memory_allocated()
    peak = torch.accelerator.max_memory_allocated()
    held = format_gib(torch.accelerator.memory_reserved())
    return (
        f"{format_gib(now)} on {device} (peak {format_gib(peak)}, reserved {held}), and {on_host}"
    )


def suggest_memory_settings(settings: Settings, ranks: int, is_starting: bool) -> str:
    """The settings that would lower it, without those that are already so."""
    mesh = settings.mesh
    data_ranks = max(1, ranks // (mesh.tensor * mesh.pipeline * mesh.context))
    samples = -(-settings.batch.size // data_ranks)
    samples = min(samples, settings.batch.micro or samples)
    shards = mesh.shard if isinstance(mesh.shard, int) else data_ranks
    is_on_host = not torch.cuda.is_initialized()
    is_wide = settings.precision in ("fp32", "fp64") or (
        settings.precision == "auto" and is_on_host
    )
    offers = {
        f"batch.micro={max(1, samples // 2)}": (
            samples > 1 and not is_starting,
            f"fewer samples in a pass than these {samples}, with the same result",
        ),
        "recompute=true": (
            not settings.recompute and not is_starting,
            "keeps few activations, for about a third more compute",
        ),
        "precision=bf16": (is_wide and not is_starting, "smaller activations"),
        f"mesh.shard={max(data_ranks, 2 * shards)}": (
            True,
            "splits weights, gradients and optimizer state over that many ranks",
        ),
        "sharding.keep_gathered=false": (settings.sharding.keep_gathered, "frees weights sooner"),
        "sharding.offload=true": (
            not settings.sharding.offload and torch.accelerator.current_accelerator() is not None,
            "keeps those in host memory",
        ),
        "meta_device=true": (
            is_starting and not settings.meta_device,
            "builds only each rank's share of the model",
        ),
        "data.workers=0": (bool(settings.data.workers), "no copies of the dataset in workers"),
    }
    lines = [f"\n  {key:30}{effect}" for key, (helps, effect) in offers.items() if helps]
    return f"These would lower it:{''.join(lines)}\n`oarlock plan` says what fits."
