"""Measures this rank's memory, recognises a lack of it, and suggests settings that help."""

import contextlib
import functools
import math
import mmap
import os
import re
import resource
import sys
from pathlib import Path
from typing import Any

import torch

from oarlock.distributed.devices import local_world_size
from oarlock.errors import OarlockError
from oarlock.settings import Settings

_ALLOCATION_FAILURE = re.compile(
    r"out of memory|can't allocate memory|std::bad_alloc|ALLOC_FAILED", re.IGNORECASE
)


class OutOfMemory(OarlockError, torch.OutOfMemoryError):
    """An allocation has failed. Code that catches PyTorch's own error catches this one too."""


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether an error is a failed allocation that Oarlock has not explained yet.

    PyTorch's CPU allocator and CUDA's libraries raise a plain `RuntimeError`, so only the message
    can tell.
    """
    if isinstance(error, OarlockError):
        return False
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_ALLOCATION_FAILURE.search(str(error)))


def resident_bytes() -> int:
    """Returns this process's resident memory, or its peak on a system that has no `/proc`."""
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    return _rusage_peak()


def free_bytes(device: torch.device) -> float:
    """Returns how much more memory this rank can use. The ranks of a host share the host's."""
    if device.type != "cpu":
        unused = torch.accelerator.memory_reserved() - torch.accelerator.memory_allocated()
        return torch.get_device_module(device).mem_get_info(device)[0] + unused
    free = math.inf
    with contextlib.suppress(OSError, TypeError):
        found: Any = re.search(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text())
        free = int(found[1]) * 1024
    # A container or a job scheduler may have set a lower limit.
    with contextlib.suppress(OSError):
        own_group = Path(Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip())
        for group in (own_group, *own_group.parents):
            with contextlib.suppress(OSError, ValueError, TypeError):
                folder = Path(f"/sys/fs/cgroup{group}")
                found = re.search(r"^anon (\d+)", (folder / "memory.stat").read_text(), re.M)
                free = min(free, int((folder / "memory.max").read_text()) - int(found[1]))
    return free / local_world_size()


def peak_memory(device: torch.device) -> int | None:
    """Returns the peak bytes of the tensors on an accelerator, or of the process on a CPU."""
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    peak = _rusage_peak()
    return peak if peak > _inherited_peak(os.getpid()) else _own_peak()


def _rusage_peak() -> int:
    """Returns the peak resident memory quickly. On Linux it starts from the parent's peak."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _own_peak() -> int:
    """Returns the peak resident memory of this process alone, which is slower to find out."""
    with contextlib.suppress(OSError, StopIteration), open("/proc/self/status", "rb") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(b"VmHWM")) * 1024
    return _rusage_peak()


@functools.cache
def _inherited_peak(pid: int) -> int:
    """Returns the peak that `getrusage` has inherited from the parent, or 0 if it is not higher.

    An inherited peak hides this process's own until that exceeds it. `pid` is only the key of the
    cache, so that a forked child does not reuse its parent's result.
    """
    peak = _rusage_peak()
    return peak if peak > _own_peak() else 0


def format_gib(count: float) -> str:
    """Returns a number of bytes as a text such as "1.50 GiB"."""
    return f"{count / 2**30:,.2f} GiB"


def describe_memory_use(device: torch.device) -> str:
    """Returns, in words, how much memory this rank is using on its device and on the host."""
    on_host = f"{format_gib(resident_bytes())} of the host's memory"
    if device.type == "cpu":
        return on_host
    allocated = format_gib(torch.accelerator.memory_allocated())
    peak = format_gib(torch.accelerator.max_memory_allocated())
    reserved = format_gib(torch.accelerator.memory_reserved())
    return f"{allocated} on {device} (peak {peak}, reserved {reserved}), and {on_host}"


def suggest_memory_settings(settings: Settings, ranks: int, is_starting: bool) -> str:
    """Returns advice that lists the settings that would lower this run's use of memory.

    A run that `is_starting` has no activations yet, so settings that only shrink activations are
    left out.
    """
    mesh = settings.mesh
    data_ranks = max(1, ranks // (mesh.tensor * mesh.pipeline * mesh.context))
    samples = -(-settings.batch.size // data_ranks)  # Rounded up.
    samples = min(samples, settings.batch.fixed_micro or samples)
    shards = mesh.shard if isinstance(mesh.shard, int) else data_ranks
    is_on_cpu = not torch.cuda.is_initialized()
    is_full_precision = settings.precision in ("fp32", "fp64") or (
        settings.precision == "auto" and is_on_cpu
    )
    # For each setting: whether it would help, and what it does.
    candidates = {
        f"batch.micro={max(1, samples // 2)}": (
            samples > 1 and not is_starting and settings.batch.micro != "auto",
            f"fewer samples in a pass than these {samples}, with the same result",
        ),
        "recompute=true": (
            settings.recompute in (False, "selective") and not is_starting,
            "keeps few activations, for about a third more compute",
        ),
        "precision=bf16": (is_full_precision and not is_starting, "smaller activations"),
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
    lines = [f"\n  {key:30}{effect}" for key, (helps, effect) in candidates.items() if helps]
    return f"These would lower it:{''.join(lines)}\n`oarlock plan` says what fits."
