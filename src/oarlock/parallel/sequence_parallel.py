"""Sequence parallelism (`plan.sequence_parallel`), an option of tensor parallelism.

Under plain tensor parallelism, every rank repeats the norms, dropout and residual additions between
the split layers. Here each rank does that work for only a part of the sequence, which saves
activation memory. A `columns` layer then all-gathers the sequence, and a `rows` layer
reduce-scatters it in place of its all-reduce (see `tensor_parallel`).

This module adds the hooks that split the sequence before the first of a stack of blocks, and gather
it after the last. The sequence is dimension 1 of a block's first argument and of its first output.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from oarlock.distributed.collectives import GroupInfo, all_gather
from oarlock.errors import InputError, join_names
from oarlock.parallel.plan import ResolvedPlan
from oarlock.random.activation_sharding import ActivationSharding

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and the keyword arguments of a module's call."""


def apply_sequence_parallel(
    model: nn.Module, plan: ResolvedPlan, group: GroupInfo, sharding: ActivationSharding
) -> None:
    """Adds hooks that keep the sequence split through consecutive blocks that have one parent."""
    for _, stack in itertools.groupby(plan.blocks, key=_parent_path):
        blocks = [model.get_submodule(path) for path in stack]
        for block in blocks:
            enter = functools.partial(_enter_block, group, sharding, block is blocks[0])
            leave = functools.partial(_leave_block, group, sharding, block is blocks[-1])
            block.register_forward_pre_hook(enter, with_kwargs=True)
            block.register_forward_hook(leave)
    for path in plan.joined_at:
        gather = functools.partial(_gather_input, group, sharding)
        model.get_submodule(path).register_forward_pre_hook(gather, with_kwargs=True)


def modules_needing_whole_sequence(plan: ResolvedPlan) -> list[str]:
    """Returns the modules inside blocks that hold both `columns` and `rows` layers.

    Such a module, as attention is, often reads the length of the sequence from its input. So the
    sequence is best gathered before the module, and not only at its first layer.
    """
    column_parents = dict.fromkeys(map(_parent_path, plan.columns))
    row_parents = set(map(_parent_path, plan.rows))
    block_prefixes = tuple(f"{block}." for block in plan.blocks)
    return [p for p in column_parents if p in row_parents and p.startswith(block_prefixes)]


def _parent_path(path: str) -> str:
    return path.rpartition(".")[0]


def _map_first_argument(
    function: Callable[[Tensor], Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _Arguments:
    """Applies a function to a call's first argument, whether it is positional or a keyword."""
    if args:
        return (function(args[0]), *args[1:]), kwargs
    name = next(iter(kwargs))
    return args, kwargs | {name: function(kwargs[name])}


def _local_sequence(x: Tensor, group: GroupInfo) -> Tensor:
    """Returns a copy of this rank's part of the sequence."""
    length = x.shape[1]
    if length % group.size:
        divisors = [n for n in range(1, length + 1) if length % n == 0]
        raise InputError(
            f"plan.sequence_parallel: a length of {length} does not divide among "
            f"mesh.tensor={group.size} ranks. It divides by {join_names(divisors, 10)}."
        )
    return x.chunk(group.size, 1)[group.rank].clone(memory_format=torch.contiguous_format)


def _enter_block(
    group: GroupInfo,
    sharding: ActivationSharding,
    is_first: bool,
    _block: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> _Arguments | None:
    """Marks the sequence as split within a block, and splits the input of a stack's first block."""
    sharding.in_sequence_parallel_block = sharding.splits_sequences
    if not (is_first and sharding.splits_sequences):
        return None
    return _map_first_argument(lambda x: _local_sequence(x, group), args, kwargs)


def _gather_input(
    group: GroupInfo,
    sharding: ActivationSharding,
    _module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> _Arguments | None:
    """Gives a module the whole sequence. The next `rows` layer splits it again."""
    if not sharding.in_sequence_parallel_block:
        return None
    sharding.is_sequence_gathered = True
    return _map_first_argument(lambda x: all_gather(x, 1, group), args, kwargs)


def _leave_block(
    group: GroupInfo,
    sharding: ActivationSharding,
    is_last: bool,
    _block: nn.Module,
    _args: object,
    output: Any,
) -> Any:
    """Marks the end of a block, and gathers the output of a stack's last block."""
    sharding.in_sequence_parallel_block = False
    if not (is_last and sharding.splits_sequences):
        return None
    if isinstance(output, Tensor):
        return all_gather(output, 1, group)
    return (all_gather(output[0], 1, group), *output[1:])
