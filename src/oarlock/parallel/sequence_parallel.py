"""Sequence parallel: within the blocks, tensor ranks split what they would otherwise repeat."""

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


def apply_sequence_parallel(
    model: nn.Module, plan: ResolvedPlan, team: GroupInfo, places: ActivationSharding
) -> None:
    """The sequence is split before the first block of a stack, and joined after the last."""
    for _, stack in itertools.groupby(plan.blocks, key=_parent):
        modules = [model.get_submodule(path) for path in stack]
        for module in modules:
            enter = functools.partial(_enter, team, places, module is modules[0])
            module.register_forward_pre_hook(enter, with_kwargs=True)
            module.register_forward_hook(
                functools.partial(_leave, team, places, module is modules[-1])
            )
    for path in plan.joined_at:
        join = functools.partial(_join, team, places)
        model.get_submodule(path).register_forward_pre_hook(join, with_kwargs=True)


def modules_needing_whole_sequence(plan: ResolvedPlan) -> list[str]:
    """Modules within blocks that hold columns and their rows, as attention does.

    They often read the length from their input, so it is best joined before them.
    """
    holders = [p for p in dict.fromkeys(map(_parent, plan.columns)) if p in map(_parent, plan.rows)]
    return [path for path in holders if any(path.startswith(f"{b}.") for b in plan.blocks)]


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def _with_first(change: Callable[[Tensor], Tensor], args: Any, kwargs: Any) -> Any:
    if args:
        return (change(args[0]), *args[1:]), kwargs
    name = next(iter(kwargs))
    return args, kwargs | {name: change(kwargs[name])}


def _enter(
    team: GroupInfo,
    places: ActivationSharding,
    is_first: bool,
    _: nn.Module,
    args: Any,
    kwargs: Any,
) -> Any:
    def share(x: Tensor) -> Tensor:
        if x.shape[1] % team.size:
            working = [n for n in range(1, x.shape[1] + 1) if x.shape[1] % n == 0]
            raise InputError(
                f"plan.sequence_parallel: a length of {x.shape[1]} does not divide among "
                f"mesh.tensor={team.size} ranks. It divides by {join_names(working, 10)}."
            )
        return x.chunk(team.size, 1)[team.rank].clone(memory_format=torch.contiguous_format)

    places.in_sequence_parallel_block = places.splits_sequences
    return _with_first(share, args, kwargs) if is_first and places.splits_sequences else None


def _join(team: GroupInfo, places: ActivationSharding, _: nn.Module, args: Any, kwargs: Any) -> Any:
    if not places.in_sequence_parallel_block:
        return None
    places.is_sequence_gathered = True
    return _with_first(lambda x: all_gather(x, 1, team), args, kwargs)


def _leave(
    team: GroupInfo,
    places: ActivationSharding,
    is_last: bool,
    _: nn.Module,
    _args: Any,
    output: Any,
) -> Any:
    places.in_sequence_parallel_block = False
    if not (is_last and places.splits_sequences):
        return None
    if isinstance(output, Tensor):
        return all_gather(output, 1, team)
    return (all_gather(output[0], 1, team), *output[1:])
