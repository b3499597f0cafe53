"""Allocates host memory so that a step has fewer page faults and fewer TLB misses."""

import ctypes
import math
import platform
from collections.abc import Sequence

import numpy as np
import torch

from oarlock.cpu.switches import cpu_switches

# These two options of `mallopt` are from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_CACHE_LINE_BYTES = 64


def keep_freed_memory() -> None:
    """Tells glibc's allocator to keep freed memory for reuse, for the rest of the process.

    By default glibc unmaps large blocks when they are freed, so every step would fault them in
    again.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_MMAP_MAX, 0)


def empty_for_lookups(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device | str
) -> torch.Tensor:
    """Returns an uninitialised tensor whose rows will be read at random, as an embedding's are.

    On the host the memory comes from NumPy, which asks Linux for huge pages. Random reads then miss
    the TLB less often.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if torch.device(device).type != "cpu" or not nbytes or not cpu_switches.huge_pages:
        return torch.empty(*shape, dtype=dtype, device=device)
    padded = np.empty(nbytes + _CACHE_LINE_BYTES, np.uint8)
    start = -padded.ctypes.data % _CACHE_LINE_BYTES
    aligned = padded[start : start + nbytes]
    return torch.frombuffer(aligned, dtype=dtype).view(*shape)
