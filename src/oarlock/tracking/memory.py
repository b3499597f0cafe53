"""The most memory that this rank has used."""

import contextlib
import sys

import torch


def peak_memory(device: torch.device) -> int | None:
    """In bytes: tensors on an accelerator, and on a CPU all that the process has had resident."""
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    # Not ru_maxrss, which Linux carries over from the parent process.
    with contextlib.suppress(OSError, StopIteration), open("/proc/self/status", "rb") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(b"VmHWM")) * 1024
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
