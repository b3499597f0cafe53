"""Moves a batch to the device."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of nested containers, of the same types, with each tensor changed."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) is dict:
        return {name: map_tensors(change, item) for name, item in value.items()}
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for name, item in value.items():
            mapped[name] = map_tensors(change, item)
        return mapped
    if isinstance(value, list | tuple):
        items = [map_tensors(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(changed, field.name, map_tensors(change, getattr(value, field.name)))
        return changed
    return value


def to_device(batch: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Floating inputs follow the weights into fp64, and out of NumPy's fp64 into fp32."""

    is_for_host = device.type == "cpu"

    def move(tensor: Tensor) -> Tensor:
        follows = tensor.is_floating_point() and torch.float64 in (dtype, tensor.dtype)
        if not follows and tensor.is_cpu and is_for_host:
            return tensor
        if device.type == "cuda" and tensor.layout == torch.strided and tensor.is_pinned():
            tensor = _copied_beside_compute(tensor, device)
        return tensor.to(device, dtype if follows else None, non_blocking=True)

    moved = map_tensors(move, batch)
    # A batch of a class of its own, such as a graph, may know how to move.
    return batch.to(device) if moved is batch and hasattr(batch, "to") else moved


def _copied_beside_compute(pinned: Tensor, device: torch.device) -> Tensor:
    """The host runs ahead of a GPU, so the copy is made while earlier passes still compute."""
    copying, computing = _copy_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(copying):
        moved = pinned.to(device, non_blocking=True)
    computing.wait_stream(copying)
    moved.record_stream(computing)  # Or the next copy could take its memory while it is read.
    return moved


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
