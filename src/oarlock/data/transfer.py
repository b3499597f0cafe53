"""Moves batches between the host and the device, and pins them for asynchronous copies.

A batch may be any nesting of dicts, lists, tuples and dataclasses, whose types are preserved.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from oarlock.host_copies import remember


def _map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """Returns a copy of nested containers, with `change` applied to each leaf, tensor or not."""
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
    """Returns a copy of nested containers, with `change` applied to each tensor in them."""
    return _map_leaves(lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf, value)


def copy_arrays(value: Any) -> Any:
    """Returns a copy of nested containers, and of the tensors and arrays in them."""

    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.clone()
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return _map_leaves(copy_leaf, value)


def pin_batch(batch: Any) -> Any:
    """Returns the batch in page-locked memory, from which a GPU can copy while it computes."""

    def pin(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf
        if not leaf.is_cpu or leaf.is_nested or leaf.layout != torch.strided:
            return leaf
        # `pin_memory` keeps the strides, and so fails where elements overlap, as after `expand`.
        return torch.empty_like(leaf, pin_memory=True).copy_(leaf)

    return _map_leaves(pin, batch)


def to_host(batch: Any) -> Any:
    """Returns the batch with every tensor on the CPU, where another process can use it."""
    return map_tensors(Tensor.cpu, batch)


def to_device(batch: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Returns the batch on the device, without waiting for the copies to a GPU.

    Args:
        batch: The batch.
        device: The device.
        dtype: The dtype of the model's weights. Floating-point tensors are cast to it if either
            they or the weights are fp64, so that NumPy's fp64 arrays suit an fp32 model.
    """
    is_to_cpu = device.type == "cpu"

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            # An object of another class, such as a graph, may have a `to` method of its own.
            has_to_move = leaf is batch or not is_to_cpu
            return leaf.to(device) if has_to_move and callable(getattr(leaf, "to", None)) else leaf
        needs_cast = leaf.is_floating_point() and torch.float64 in (dtype, leaf.dtype)
        if not needs_cast and leaf.is_cpu and is_to_cpu:
            return leaf
        moved = leaf
        if device.type == "cuda" and leaf.layout == torch.strided and leaf.is_pinned():
            moved = _copy_on_side_stream(leaf, device)
        # A non-blocking copy to the CPU could be read before it has arrived.
        moved = moved.to(device, dtype if needs_cast else None, non_blocking=not is_to_cpu)
        return remember(moved, leaf)

    return _map_leaves(move, batch)


def _copy_on_side_stream(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a pinned tensor to the GPU on a separate CUDA stream.

    The host runs ahead of the GPU, so the copy overlaps with the earlier passes' computation.
    """
    copy_stream = _copy_stream(device)
    compute_stream = torch.cuda.current_stream(device)
    with torch.cuda.stream(copy_stream):
        moved = tensor.to(device, non_blocking=True)
    compute_stream.wait_stream(copy_stream)
    # Without this, the next copy could reuse the memory while the computation still reads it.
    moved.record_stream(compute_stream)
    return moved


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
