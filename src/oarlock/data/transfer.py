"""Moves a batch to the device."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from oarlock.host_copies import remember


def _map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """Returns a copy of nested containers, of the same types, with everything else changed."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) is dict:
        return {name: _map_leaves(change, item) for name, item in value.items()}
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for name, item in value.items():
            mapped[name] = _map_leaves(change, item)
        return mapped
    if isinstance(value, PackedSequence):  # Its batch sizes have to stay on the host.
        data, *orders = _map_leaves(change, [value.data, *value[2:]])
        return PackedSequence(data, value.batch_sizes, *orders)
    if isinstance(value, list | tuple):
        items = [_map_leaves(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(changed, field.name, _map_leaves(change, getattr(value, field.name)))
        return changed
    return change(value)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of nested containers, of the same types, with each tensor changed."""
    return _map_leaves(lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf, value)


def pin_batch(batch: Any) -> Any:
    """Returns the batch in page-locked memory, from which a GPU copies while it computes."""

    def pin(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf
        if not leaf.is_cpu or leaf.is_nested or leaf.layout != torch.strided:
            return leaf
        # `pin_memory` keeps the strides, and so fails where elements overlap, as after `expand`.
        return torch.empty_like(leaf, pin_memory=True).copy_(leaf)

    return _map_leaves(pin, batch)


def to_host(batch: Any) -> Any:
    """Returns the batch in a form that another process can use."""
    return map_tensors(Tensor.cpu, batch)


def to_device(batch: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Floating inputs follow the weights into fp64, and out of NumPy's fp64 into fp32."""
    is_for_host = device.type == "cpu"

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            # An object of a class of its own, such as a graph, may know how to move.
            has_to_move = leaf is batch or not is_for_host
            return leaf.to(device) if has_to_move and callable(getattr(leaf, "to", None)) else leaf
        follows = leaf.is_floating_point() and torch.float64 in (dtype, leaf.dtype)
        if not follows and leaf.is_cpu and is_for_host:
            return leaf
        moved = leaf
        if device.type == "cuda" and leaf.layout == torch.strided and leaf.is_pinned():
            moved = _copied_beside_compute(leaf, device)
        # A copy to the host that did not block would be read before it had arrived.
        moved = moved.to(device, dtype if follows else None, non_blocking=not is_for_host)
        return remember(moved, leaf)

    return _map_leaves(move, batch)


def _copied_beside_compute(tensor: Tensor, device: torch.device) -> Tensor:
    """The host runs ahead of a GPU, so the copy is made while earlier passes still compute."""
    copying = _copy_stream(device)
    computing = torch.cuda.current_stream(device)
    with torch.cuda.stream(copying):
        moved = tensor.to(device, non_blocking=True)
    computing.wait_stream(copying)
    moved.record_stream(computing)  # Or the next copy could take its memory while it is read.
    return moved


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
