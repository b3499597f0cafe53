"""Puts the optimizers' state into a snapshot, and reads it back from a checkpoint.

State is stored under its parameter's name. A tensor with the parameter's shape, such as Adam's
moments, is sharded as the parameter is, and so it can be read on any layout.

Each function takes the name of the optimizer's `update`, which is "" in a run that has only one.
"""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from oarlock import compat
from oarlock.checkpoint.metadata import TableMetadata
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.snapshot import Snapshot, encode_tree
from oarlock.checkpoint.weights.row_matching import RowMatch
from oarlock.distributed.shards import local_shard
from oarlock.errors import InputError
from oarlock.optim.optimizer import Optimizer
from oarlock.optim.torch_optimizer import HOST_STATE_KEYS, OptimizerState

_PREFIX = "optimizer/"
_GROUPS_KEY = "optimizer_groups"
_TABLE_PREFIX = "table_optimizer/"


def key_of(key: str, update: str) -> str:
    """Returns the key under which one update's part of the state is stored."""
    return f"updates/{update}/{key}" if update else key


def add_optimizer_state(optimizer: Optimizer, update: str, snapshot: Snapshot) -> None:
    """Adds each parameter's optimizer state to a snapshot.

    It also adds the options that the optimizer itself has changed in its parameter groups, because
    some optimizers keep state there.
    """

    def add_tensor(name: str, key: str, tensor: Any) -> None:
        parameter: Any = optimizer.parameters[name]
        is_like_parameter = tensor.shape == optimizer.tensors[name].shape
        if compat.local_tensor(tensor) is not tensor:
            # An optimizer that works on DTensors may leave its state in any placement.
            if is_like_parameter:
                tensor = tensor.redistribute(placements=parameter.placements)
            else:
                tensor = tensor.full_tensor()
        snapshot.shared[key] = local_shard(tensor, parameter if is_like_parameter else None)

    state_dict = optimizer.state_dict()
    for name, state in state_dict["state"].items():
        key = key_of(_PREFIX + name, update)
        snapshot.trees[key] = encode_tree(state, key, functools.partial(add_tensor, name))
    snapshot.add_tree(key_of(_GROUPS_KEY, update), state_dict["groups"])


def read_optimizer_state(
    optimizer: Optimizer,
    update: str,
    checkpoint: Checkpoint,
    only: Collection[str] | None = None,
    matches: Mapping[str, RowMatch] | None = None,
) -> OptimizerState:
    """Reads this rank's state for `optimizer.load_state_dict`, without changing the optimizer.

    With `only`, just the state of those parameters is read. `matches` has the parameters whose rows
    have changed. Their state follows their rows, and is zero for a new row.
    """

    def read_matched_rows(name: str, key: str, match: RowMatch) -> Tensor:
        stored = checkpoint.tensors[key]
        if stored.shape != match.saved_shape:
            raise InputError(
                f"the rows of {name} have changed, and its optimizer state is not kept row by row. "
                "Leave out init_from.optimizer."
            )
        shard = torch.zeros_like(optimizer.tensors[name], dtype=stored.dtype, requires_grad=False)
        read = functools.partial(checkpoint.read_into, key)
        match.read_into(local_shard(shard, like=optimizer.parameters[name]), read, stored.dtype)
        return shard

    def read_tensor(name: str, key: str) -> Tensor:
        parameter: Any = optimizer.parameters[name]
        stepped = optimizer.tensors[name]
        stored = checkpoint.tensors[key]
        if stored.shape and matches and name in matches:
            return read_matched_rows(name, key, matches[name])
        if stored.shape and stored.shape == parameter.shape:
            shard = torch.empty_like(stepped, dtype=stored.dtype, requires_grad=False)
            checkpoint.read_into(key, local_shard(shard, like=parameter))
            return shard
        if compat.local_tensor(stepped) is stepped or not stored.shape:
            return checkpoint.read(key)
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(checkpoint.read(key), parameter.device_mesh)

    states = {}
    prefix = key_of(_PREFIX, update)
    for name, tensor in optimizer.tensors.items():
        if checkpoint.has_tree(prefix + name) and (only is None or name in only):
            read = functools.partial(read_tensor, name)
            states[name] = checkpoint.read_tree(prefix + name, None, tensor.device, read)
    device = next((tensor.device for tensor in optimizer.tensors.values()), torch.device("cpu"))
    group_options = checkpoint.read_optional_tree(key_of(_GROUPS_KEY, update), None, device)

    was_all_on_host = all(_was_on_host(checkpoint, prefix + name) for name in states)
    for part in optimizer.parts:
        for group, torch_group in zip(part.groups, part.inner.param_groups, strict=True):
            _move_state(group_options.get(group.name, {}), torch_group, device, was_all_on_host)
            for name in states.keys() & group.parameters:
                _move_state(states[name], torch_group, part.tensors[name].device, was_all_on_host)
    return {"state": states, "groups": group_options}


def _was_on_host(checkpoint: Checkpoint, key: str) -> bool:
    """Returns whether all of a tree's tensors were on the host, without reading them."""
    outline = checkpoint.read_tree(
        key, None, torch.device("meta"), lambda _: torch.empty(0, device="cpu")
    )
    return all(leaf.is_cpu for leaf in compat.tree_leaves(outline) if isinstance(leaf, Tensor))


def _move_state(
    state: dict[str, Any], torch_group: dict[str, Any], device: torch.device, was_all_on_host: bool
) -> None:
    """Moves loaded state to the devices on which the optimizer would have created it.

    A checkpoint records whether each tensor was on the host. If it is from a GPU run, `read_tree`
    has therefore put the tensors in the right places already. If it is from a CPU run, every tensor
    was on the host, so the tensors are moved to `device` here. In both cases, PyTorch's counters
    (`HOST_STATE_KEYS`) go to `device` for a fused or capturable optimizer, and otherwise belong on
    the host.

    Args:
        state: One parameter's state, or one parameter group's options. It is changed in place.
        torch_group: The entry of the optimizer's `param_groups` to which `state` belongs.
        device: The device of the weights.
        was_all_on_host: Whether all the saved state was on the host, as it is in a CPU run.
    """
    for key, value in state.items():
        if not isinstance(value, Tensor) or compat.local_tensor(value) is not value:
            continue
        if key not in HOST_STATE_KEYS:
            state[key] = value.to(device) if was_all_on_host else value
        elif torch_group.get("fused") or torch_group.get("capturable"):
            state[key] = value.to(device)
        elif "fused" in torch_group:
            # The saved optimizer may have been fused, with its counters on the device. This one is
            # not fused, and reads them on the host at each step.
            state[key] = value.cpu()


def table_metadata(optimizer: Optimizer, update: str) -> dict[str, TableMetadata]:
    """Returns the state of each embedding table's optimizer, apart from its tensors."""
    states = {name: table.state_dict() for name, table in optimizer.tables.items()}
    return {
        key_of(name, update): {"optimizer": state["optimizer"], "updates": state["updates"]}
        for name, state in states.items()
    }


def add_table_state(optimizer: Optimizer, update: str, snapshot: Snapshot) -> None:
    """Adds the tensors of each embedding table's optimizer to a snapshot."""
    for name, table in optimizer.tables.items():
        for key, shard in table.state_dict()["tensors"].items():
            snapshot.shared[key_of(f"{_TABLE_PREFIX}{name}/{key}", update)] = shard


def restore_table_state(
    optimizer: Optimizer,
    update: str,
    checkpoint: Checkpoint,
    only: Collection[str] | None = None,
    matches: Mapping[str, RowMatch] | None = None,
) -> None:
    """Reads the tables' optimizer state in place, because a second copy may not fit.

    A table keeps its initial optimizer state if it was frozen in the checkpoint, or if `only` is
    given and does not name it. So does a new row of a table that is among the `matches`.
    """
    for name, table in optimizer.tables.items():
        saved = checkpoint.metadata["tables"].get(key_of(name, update))
        if saved is None or (only is not None and name not in only):
            continue
        state = table.state_dict()
        if saved["optimizer"] != state["optimizer"]:
            raise InputError(
                f"{checkpoint.location} has the state of {saved['optimizer']} for the table "
                f"{table.path}, which {table.kind} cannot use. Start a new run with init_from."
            )
        for key, shard in state["tensors"].items():
            stored_key = key_of(f"{_TABLE_PREFIX}{name}/{key}", update)
            read = functools.partial(checkpoint.read_into, stored_key)
            if matches and name in matches:
                matches[name].read_into(shard, read, checkpoint.tensors[stored_key].dtype)
            else:
                read(shard)
        state["updates"] = saved["updates"]
        table.load_state_dict(state)
