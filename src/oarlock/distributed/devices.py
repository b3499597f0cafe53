"""Chooses this rank's device, and sets the process up for it.

Sets whether fp32 products may be rounded to TF32, whichever way the program had set that.

PyTorch has an older and a newer set of switches, and raises when an older one is read while the two
disagree. Libraries read both, so within a run they agree.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from oarlock.cpu.memory import keep_freed_memory
from oarlock.cpu.switches import use_cpu_switches
from oarlock.cpu.upcast import needs_upcast, upcast_matmuls
from oarlock.distributed import launchers
from oarlock.errors import InputError
from oarlock.settings import Settings

COMPUTE_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
DTYPES = {**COMPUTE_DTYPES, "fp32": torch.float32, "fp64": torch.float64}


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


def select_device(choice: str) -> torch.device:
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
    """Whether it is a GPU with instructions for bf16, on which `precision: auto` chooses that."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cores_per_rank() -> int:
    return max(1, _cores() // local_world_size())


def has_a_core_for_each_rank() -> bool:
    return "LOCAL_WORLD_SIZE" in os.environ and local_world_size() <= _cores()


@contextlib.contextmanager
def apply_process_settings(settings: Settings, device: torch.device) -> Iterator[None]:
    """Sets PyTorch's process-wide switches for the run, and puts them back afterwards."""
    with contextlib.ExitStack() as restore:
        threads = torch.get_num_threads()
        restore.callback(torch.set_num_threads, threads)
        # PyTorch's own choice already respects OMP_NUM_THREADS and leaves out hyperthreads.
        shared = (
            threads if "OMP_NUM_THREADS" in os.environ else max(1, threads // local_world_size())
        )
        torch.set_num_threads(settings.runtime.threads or shared)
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
    """The run's 16-bit types whose products go by way of fp32."""
    used = [settings.precision, *(given.precision for given in settings.companions.values())]
    halves = (dtype for name, dtype in COMPUTE_DTYPES.items() if name in used)
    return [dtype for dtype in halves if device.type == "cpu" and needs_upcast(dtype)]


def _newer_switches() -> list[Any]:
    backends: Any = torch.backends
    return [backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn]


def _set_newer(precision: str) -> None:
    for switch in _newer_switches():
        switch.fp32_precision = precision


def _read_older() -> tuple[str, bool]:
    """Returns the older switches for products and for cuDNN. This overwrites the newer ones."""
    _set_newer("ieee")
    matmul = torch.get_float32_matmul_precision()
    try:
        return matmul, torch.backends.cudnn.allow_tf32
    except RuntimeError:  # It disagrees with "ieee".
        return matmul, True


def _set_older(matmul: str, cudnn: bool) -> None:
    torch.set_float32_matmul_precision(matmul)
    torch.backends.cudnn.allow_tf32 = cudnn


@contextlib.contextmanager
def tf32_mode(is_allowed: bool) -> Iterator[None]:
    """Allows or forbids TF32 meanwhile, and then puts every switch back."""
    newer = [switch.fp32_precision for switch in _newer_switches()]
    older = _read_older()
    try:
        _set_older("high" if is_allowed else "highest", is_allowed)
        _set_newer("tf32" if is_allowed else "ieee")
        yield
    finally:
        _set_older(*older)
        for switch, precision in zip(_newer_switches(), newer, strict=True):
            switch.fp32_precision = precision
