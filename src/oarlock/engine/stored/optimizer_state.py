"""The optimizer's state, by parameter name, into a snapshot and out of a checkpoint."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from oarlock import compat
from oarlock.checkpoint import trees
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.snapshot import Snapshot
from oarlock.mesh.parts import part_of
from oarlock.optim.optimizer import Optimizer

PREFIX = "optimizer/"


def capture(optimizer: Optimizer, snapshot: Snapshot) -> None:
    def store(name: str, key: str, tensor: Tensor) -> None:
        is_like = tensor.shape == optimizer.tensors[name].shape
        parameter = optimizer.parameters[name]
        snapshot.shared[key] = part_of(
            _settled(tensor, parameter, is_like), parameter if is_like else None
        )

    for name, tensor in optimizer.tensors.items():
        if state := optimizer.inner.state.get(tensor):
            key = PREFIX + name
            snapshot.trees[key] = trees.encode(state, key, functools.partial(store, name))
    snapshot.add_tree("optimizer_groups", optimizer.adapted_options())


def _settled(tensor: Any, parameter: Any, is_like: bool) -> Tensor:
    """An optimizer that works on distributed tensors may leave its state in any placement."""
    if compat.local(tensor) is tensor:
        return tensor
    return tensor.redistribute(placements=parameter.placements) if is_like else tensor.full_tensor()


def read(
    optimizer: Optimizer, checkpoint: Checkpoint, only: Collection[str] | None = None
) -> Callable[[], None]:
    """Reads what was saved, whatever the optimizer has now. Returns a function that applies it."""

    def load(name: str, key: str) -> Tensor:
        parameter: Any = optimizer.parameters[name]
        held, stored = optimizer.tensors[name], checkpoint.tensors[key]
        if stored.shape == parameter.shape:
            loaded = torch.empty_like(held, dtype=stored.dtype, requires_grad=False)
            checkpoint.read_into(key, part_of(loaded, like=parameter))
            return loaded
        if compat.local(held) is held or not stored.shape:
            return checkpoint.read(key)
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(checkpoint.read(key), parameter.device_mesh)

    states = {
        name: checkpoint.tree(PREFIX + name, None, held.device, functools.partial(load, name))
        for name, held in optimizer.tensors.items()
        if checkpoint.has_tree(PREFIX + name) and (only is None or name in only)
    }
    device = optimizer.scale.factor.device
    options = checkpoint.tree("optimizer_groups", None, device)
    return functools.partial(optimizer.load, states, options)
