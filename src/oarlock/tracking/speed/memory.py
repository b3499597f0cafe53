"""The most memory that this rank has used."""

import contextlib
import functools
import os
import sys

import torch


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
