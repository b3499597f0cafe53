"""Allocates host memory so that a step has fewer page faults and fewer TLB misses."""

import ctypes
import math
import os
import platform
from collections.abc import Sequence

import numpy as np
import torch

from oarlock.cpu.switches import cpu_switches

# These two options of `mallopt` are from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_CACHE_LINE_BYTES = 64
_LEAST_KERNELS = 48
# A matrix has three products. A convolution also has kernels that reorder its operands.
_KERNELS_FOR_A_WEIGHT = (4, 24)


def keep_freed_memory() -> None:
    """Tells glibc's allocator to keep freed memory for reuse, for the rest of the process.

    By default glibc unmaps large blocks when they are freed, so every step would fault them in
    again.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_MMAP_MAX, 0)


def limit_kernel_caches(model: torch.nn.Module) -> None:
    """Has oneDNN keep only about as many kernels as one pass of the model needs.

    It compiles a kernel for each shape, and by default keeps 1,024 of them. Where the lengths vary,
    these take hundreds of MiB, and their scattered memory keeps freed tensors from being reused.
    The limit is read when the process first uses oneDNN.
    """
    shapes = {parameter.shape for parameter in model.parameters() if parameter.ndim > 1}
    capacity = _LEAST_KERNELS + sum(_KERNELS_FOR_A_WEIGHT[len(shape) > 2] for shape in shapes)
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(capacity))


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
