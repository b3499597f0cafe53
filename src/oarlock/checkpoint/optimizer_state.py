"""The optimizer's state, by parameter name, into a snapshot and out of a checkpoint.

The state of the tables' optimizers, into a snapshot and out of a checkpoint.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from oarlock import compat
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.snapshot import Snapshot, encode_tree
from oarlock.distributed.shards import local_shard
from oarlock.errors import InputError
from oarlock.optim.optimizer import HOST_STATE_KEYS, Optimizer

PREFIX = "optimizer/"


def add_optimizer_state(optimizer: Optimizer, snapshot: Snapshot) -> None:
    def store(name: str, key: str, tensor: Tensor) -> None:
        is_like = tensor.shape == optimizer.tensors[name].shape
        parameter = optimizer.parameters[name]
        snapshot.shared[key] = local_shard(
            _settled(tensor, parameter, is_like), parameter if is_like else None
        )

    for name, tensor in optimizer.tensors.items():
        if state := optimizer.inner.state.get(tensor):
            key = PREFIX + name
            snapshot.trees[key] = encode_tree(state, key, functools.partial(store, name))
    snapshot.add_tree("optimizer_groups", optimizer.adapted_options())


def _settled(tensor: Any, parameter: Any, is_like: bool) -> Tensor:
    """An optimizer that works on distributed tensors may leave its state in any placement."""
    if compat.local_tensor(tensor) is tensor:
        return tensor
    return tensor.redistribute(placements=parameter.placements) if is_like else tensor.full_tensor()


def read_optimizer_state(
    optimizer: Optimizer, checkpoint: Checkpoint, only: Collection[str] | None = None
) -> Callable[[], None]:
    """Reads what was saved, whatever the optimizer has now. Returns a function that applies it."""

    def load(name: str, key: str) -> Tensor:
        parameter: Any = optimizer.parameters[name]
        held = optimizer.tensors[name]
        stored = checkpoint.tensors[key]
        if stored.shape and stored.shape == parameter.shape:
            loaded = torch.empty_like(held, dtype=stored.dtype, requires_grad=False)
            checkpoint.read_into(key, local_shard(loaded, like=parameter))
            return loaded
        if compat.local_tensor(held) is held or not stored.shape:
            return checkpoint.read(key)
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(checkpoint.read(key), parameter.device_mesh)

    states = {
        name: checkpoint.read_tree(PREFIX + name, None, held.device, functools.partial(load, name))
        for name, held in optimizer.tensors.items()
        if checkpoint.has_tree(PREFIX + name) and (only is None or name in only)
    }
    home = next((held.device for held in optimizer.tensors.values()), torch.device("cpu"))
    options = checkpoint.read_tree("optimizer_groups", None, home)
    was_on_host = all(_is_from_host(checkpoint, PREFIX + name) for name in states)
    for group, own in zip(optimizer.groups, optimizer.inner.param_groups, strict=True):
        _place(options.get(group.name, {}), own, home, was_on_host)
        for name in states.keys() & group.parameters:
            _place(states[name], own, optimizer.tensors[name].device, was_on_host)
    return functools.partial(optimizer.load, states, options)


def _is_from_host(checkpoint: Checkpoint, key: str) -> bool:
    """Returns whether all of a tree's tensors were on the host, without reading them."""
    outline = checkpoint.read_tree(
        key, None, torch.device("meta"), lambda _: torch.empty(0, device="cpu")
    )
    return all(leaf.is_cpu for leaf in compat.tree_leaves(outline) if isinstance(leaf, Tensor))


def _place(
    state: dict[str, Any], group: dict[str, Any], home: torch.device, was_on_host: bool
) -> None:
    """Moves tensors to where the optimizer would have made them, for weights on `home`.

    Those of a run on a device are already there, or on the host if that is where it kept them. A
    run on the host does not tell the two apart, so all but PyTorch's counters follow the weights.
    """
    for key, value in state.items():
        if not isinstance(value, Tensor) or compat.local_tensor(value) is not value:
            continue
        if key not in HOST_STATE_KEYS:
            state[key] = value.to(home) if was_on_host else value
        elif group.get("fused") or group.get("capturable"):
            state[key] = value.to(home)
        elif "fused" in group:  # It may have been fused before. Now it reads them at each step.
            state[key] = value.cpu()


_TABLE_PREFIX = "table_optimizer/"


def add_table_state(optimizer: Optimizer, snapshot: Snapshot) -> None:
    tables = optimizer.tables.items()
    snapshot.metadata["tables"] = {
        n: {"optimizer": t.kind, "updates": t.updates} for n, t in tables
    }
    for name, table in tables:
        snapshot.shared |= {
            f"{_TABLE_PREFIX}{name}/{key}": part for key, part in table.parts().items()
        }


def restore_table_state(
    optimizer: Optimizer, checkpoint: Checkpoint, only: Collection[str] | None = None
) -> None:
    """In place, because a second copy may not fit. A table that was frozen starts afresh."""
    for name, table in optimizer.tables.items():
        saved = checkpoint.metadata["tables"].get(name)
        if saved is None or (only is not None and name not in only):
            continue
        if saved["optimizer"] != table.kind:
            raise InputError(
                f"{checkpoint.location} has the state of {saved['optimizer']} for the table "
                f"{table.path}, which {table.kind} cannot use. Start a new run with init_from."
            )
        table.updates = saved["updates"]
        for key, part in table.parts().items():
            checkpoint.read_into(f"{_TABLE_PREFIX}{name}/{key}", part)
