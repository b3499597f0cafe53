"""Moves a batch to the device."""

import copy
import dataclasses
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
        return tensor.to(device, dtype if follows else None, non_blocking=True)

    moved = map_tensors(move, batch)
    # A batch of a class of its own, such as a graph, may know how to move.
    return batch.to(device) if moved is batch and hasattr(batch, "to") else moved
