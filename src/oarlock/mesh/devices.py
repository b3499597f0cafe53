"""Chooses this rank's device, and sets the process up for it."""

import contextlib
import ctypes
import math
import os
import platform
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from oarlock import compat
from oarlock.errors import InputError
from oarlock.mesh.widening import widened_products
from oarlock.settings import Settings
from oarlock.system import launchers

COMPUTE_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
DTYPES = {**COMPUTE_DTYPES, "fp32": torch.float32, "fp64": torch.float64}
_CACHE_LINE = 64


def device_type(choice: str) -> str:
    """With `auto`, the accelerator if it has collectives of its own (CUDA has NCCL), else CPU."""
    if choice == "cpu":
        return choice
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    found = accelerator.type if accelerator else "cpu"
    if dist.Backend.default_device_backend_map.get(found, "gloo") == "gloo":
        found = "cpu"
    if choice not in ("auto", found):
        choices = ", ".join(dict.fromkeys(["auto", "cpu", found]))
        raise InputError(f"runtime.device: '{choice}' is not available. Choose from: {choices}.")
    return found


def device_count(choice: str) -> int:
    return 1 if device_type(choice) == "cpu" else torch.accelerator.device_count()


def claim_device(choice: str) -> torch.device:
    kind = device_type(choice)
    if kind == "cpu":
        return torch.device(kind)
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.accelerator.device_count()
    if launchers.has_bound_devices():
        index %= count
    if index >= count:
        raise InputError(
            f"This host has {count} {kind} devices for {local_ranks()} ranks. "
            "Start fewer, or try the layout on the CPU with runtime.device=cpu."
        )
    torch.accelerator.set_device_index(index)
    return torch.device(kind, index)


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cores_per_rank() -> int:
    return max(1, _cores() // local_ranks())


def has_a_core_for_each_rank() -> bool:
    return "LOCAL_WORLD_SIZE" in os.environ and local_ranks() <= _cores()


@contextlib.contextmanager
def process_switches(settings: Settings, device: torch.device) -> Iterator[None]:
    """Sets PyTorch's process-wide switches for the run, and puts them back afterwards."""
    with contextlib.ExitStack() as restore:
        threads = torch.get_num_threads()
        restore.callback(torch.set_num_threads, threads)
        # PyTorch's own choice already respects OMP_NUM_THREADS and leaves out hyperthreads.
        shared = threads if "OMP_NUM_THREADS" in os.environ else max(1, threads // local_ranks())
        torch.set_num_threads(settings.runtime.threads or shared)
        backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn]
        for backend in backends:
            restore.callback(setattr, backend, "allow_tf32", backend.allow_tf32)
            backend.allow_tf32 = settings.tf32
        if settings.deterministic and not torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            restore.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True)
        if device.type == "cpu" and settings.runtime.keep_freed_memory:
            _keep_freed_memory()
        for dtype in widened_types(settings, device):
            restore.enter_context(widened_products(dtype))
        yield


def widened_types(settings: Settings, device: torch.device) -> list[torch.dtype]:
    """The run's 16-bit types for which this CPU has no instructions."""
    used = [settings.precision, *(given.precision for given in settings.companions.values())]
    halves = (dtype for name, dtype in COMPUTE_DTYPES.items() if name in used)
    return [
        dtype for dtype in halves if device.type == "cpu" and not compat.cpu_multiplies_in(dtype)
    ]


def _keep_freed_memory() -> None:
    """glibc unmaps large blocks when they are freed, so every step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # From malloc.h.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


def empty_for_lookups(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device | str
) -> torch.Tensor:
    """On the host it is NumPy's, which asks Linux for huge pages: random reads then miss less."""
    size = math.prod(shape) * dtype.itemsize
    if torch.device(device).type != "cpu" or not size:
        return torch.empty(*shape, dtype=dtype, device=device)
    spare = np.empty(size + _CACHE_LINE, np.uint8)
    aligned = spare[-spare.ctypes.data % _CACHE_LINE :][:size]
    return torch.frombuffer(aligned, dtype=dtype).view(*shape)
