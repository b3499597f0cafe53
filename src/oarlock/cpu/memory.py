"""Has the allocator reuse the memory that a step frees.

Memory for rows that are read at random.
"""

import ctypes
import math
import platform
from collections.abc import Sequence

import numpy as np
import torch

from oarlock.cpu.switches import cpu_switches


def keep_freed_memory() -> None:
    """glibc unmaps large blocks when they are freed, so every step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        # From malloc.h.
        trim_threshold = -1
        mmap_max = -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


_CACHE_LINE = 64


def empty_for_lookups(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device | str
) -> torch.Tensor:
    """On the host it is NumPy's, which asks Linux for huge pages: random reads then miss less."""
    size = math.prod(shape) * dtype.itemsize
    if torch.device(device).type != "cpu" or not size or not cpu_switches.huge_pages:
        return torch.empty(*shape, dtype=dtype, device=device)
    spare = np.empty(size + _CACHE_LINE, np.uint8)
    aligned = spare[-spare.ctypes.data % _CACHE_LINE :][:size]
    return torch.frombuffer(aligned, dtype=dtype).view(*shape)
