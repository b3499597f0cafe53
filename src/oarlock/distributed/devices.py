"""Chooses this rank's device, and applies the run's process-wide PyTorch settings.

Those settings are the number of threads, TF32, determinism and the CPU shortcuts of `runtime.cpu`.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, Protocol

import torch
import torch.distributed as dist

from oarlock.cpu.memory import keep_freed_memory
from oarlock.cpu.switches import use_cpu_switches
from oarlock.cpu.upcast import needs_upcast, upcast_matmuls
from oarlock.distributed import launchers
from oarlock.errors import InputError
from oarlock.settings import Settings

COMPUTE_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
"""The 16-bit types of mixed precision, by their names in the settings."""
DTYPES = {**COMPUTE_DTYPES, "fp32": torch.float32, "fp64": torch.float64}


def device_type(choice: str) -> str:
    """Returns the device type that the setting `runtime.device` selects, such as "cuda".

    With `auto`, that is the accelerator if it has a collective backend of its own, as CUDA has
    NCCL. Otherwise it is the CPU.
    """
    if choice == "cpu":
        return choice
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    available = accelerator.type if accelerator else "cpu"
    if dist.Backend.default_device_backend_map.get(available, "gloo") == "gloo":
        available = "cpu"
    if choice not in ("auto", available):
        choices = ", ".join(dict.fromkeys(["auto", "cpu", available]))
        raise InputError(f"runtime.device: '{choice}' is not available. Choose from: {choices}.")
    return available


def device_count(choice: str) -> int:
    """Returns how many devices of the chosen type this host has. The CPU counts as one."""
    return 1 if device_type(choice) == "cpu" else torch.accelerator.device_count()


def select_device(choice: str) -> torch.device:
    """Returns this rank's device, chosen by its local rank, and makes it the current device."""
    kind = device_type(choice)
    if kind == "cpu":
        return torch.device(kind)
    index = int(os.environ.get("LOCAL_RANK", 0))
    count = torch.accelerator.device_count()
    if launchers.has_bound_devices():
        index %= count
    if index >= count:
        raise InputError(
            f"This host has {count} {kind} devices for {local_world_size()} ranks. "
            "Start fewer, or try the layout on the CPU with runtime.device=cpu."
        )
    torch.accelerator.set_device_index(index)
    return torch.device(kind, index)


def has_bf16(device: torch.device) -> bool:
    """Returns whether the device is a GPU with native bf16, which `precision: auto` then picks."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def local_world_size() -> int:
    """Returns the number of ranks on this host."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cores_per_rank() -> int:
    """Returns each rank's even share of this host's CPU cores, which is at least 1."""
    return max(1, _usable_cores() // local_world_size())


def has_a_core_for_each_rank() -> bool:
    """Returns whether this host is known to have at least as many CPU cores as ranks."""
    return "LOCAL_WORLD_SIZE" in os.environ and local_world_size() <= _usable_cores()


@contextlib.contextmanager
def apply_process_settings(settings: Settings, device: torch.device) -> Iterator[None]:
    """Sets PyTorch's process-wide switches for the run, and restores them afterwards."""
    with contextlib.ExitStack() as restore:
        threads = torch.get_num_threads()
        restore.callback(torch.set_num_threads, threads)
        # PyTorch's own choice already respects OMP_NUM_THREADS and leaves out hyperthreads.
        if "OMP_NUM_THREADS" not in os.environ:
            threads = max(1, threads // local_world_size())
        torch.set_num_threads(settings.runtime.threads or threads)

        restore.enter_context(tf32_mode(settings.tf32 and device.type != "cpu"))
        if settings.deterministic and not torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            restore.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True)

        restore.enter_context(use_cpu_switches(settings.runtime.cpu))
        if device.type == "cpu" and settings.runtime.cpu.keep_freed_memory:
            keep_freed_memory()
        for dtype in upcast_dtypes(settings, device):
            restore.enter_context(upcast_matmuls(dtype))
        yield


def upcast_dtypes(settings: Settings, device: torch.device) -> list[torch.dtype]:
    """Returns the run's 16-bit types whose matrix products this device computes in fp32.

    The list is empty except on a CPU that lacks instructions for those types. See `cpu.upcast`.
    """
    if device.type != "cpu":
        return []
    companions = settings.companions.values()
    precisions = [settings.precision, *(companion.precision for companion in companions)]
    used = [dtype for name, dtype in COMPUTE_DTYPES.items() if name in precisions]
    return [dtype for dtype in used if needs_upcast(dtype)]


@contextlib.contextmanager
def tf32_mode(is_allowed: bool) -> Iterator[None]:
    """Allows or forbids rounding fp32 products to TF32, and restores every flag afterwards.

    PyTorch has legacy flags for this (`allow_tf32` and `float32_matmul_precision`) and newer ones
    for each backend (`fp32_precision`). It raises when a legacy flag is read while the two sets
    disagree. Libraries read both sets, so this sets both, whichever one the program had used.
    """
    precisions = [backend.fp32_precision for backend in _tf32_backends()]
    legacy_flags = _read_legacy_tf32_flags()
    try:
        _set_legacy_tf32_flags("high" if is_allowed else "highest", is_allowed)
        _set_fp32_precision("tf32" if is_allowed else "ieee")
        yield
    finally:
        _set_legacy_tf32_flags(*legacy_flags)
        for backend, precision in zip(_tf32_backends(), precisions, strict=True):
            backend.fp32_precision = precision


class _Tf32Backend(Protocol):
    fp32_precision: str


def _tf32_backends() -> list[_Tf32Backend]:
    backends: Any = torch.backends  # PyTorch's type stubs lack these attributes.
    return [backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn]


def _set_fp32_precision(precision: str) -> None:
    for backend in _tf32_backends():
        backend.fp32_precision = precision


def _read_legacy_tf32_flags() -> tuple[str, bool]:
    """Returns the legacy flags for matrix products and for cuDNN.

    To read them without an error, this first sets every backend's `fp32_precision` to "ieee". The
    caller has to restore those newer flags.
    """
    _set_fp32_precision("ieee")
    matmul = torch.get_float32_matmul_precision()
    try:
        return matmul, torch.backends.cudnn.allow_tf32
    except RuntimeError:  # The flag disagrees with "ieee", so it is on.
        return matmul, True


def _set_legacy_tf32_flags(matmul: str, cudnn: bool) -> None:
    torch.set_float32_matmul_precision(matmul)
    torch.backends.cudnn.allow_tf32 = cudnn
