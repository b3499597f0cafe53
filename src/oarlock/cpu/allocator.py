"""Has the allocator reuse the memory that a step frees."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """glibc unmaps large blocks when they are freed, so every step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # From malloc.h.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)
