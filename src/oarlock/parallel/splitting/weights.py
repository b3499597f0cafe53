"""Stores the weights of a `WeightPlan` split over the tensor ranks.

A split weight is a DTensor, so that FSDP and checkpoints know its whole shape. A rank's rows of a
fused weight are not consecutive in the plain model, so the DTensor has them in another order.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from oarlock.compat import fsdp as fsdp_compat
from oarlock.distributed.shards import IndexOrder, Segment
from oarlock.parallel.splitting.weight_plan import WeightPlan, WeightSplit
from oarlock.split import exchange, layouts
from oarlock.split.gradients import with_true_gradient
from oarlock.split.layouts import Axis, Split
from oarlock.split.tensor import SplitWeight

Distribute = Callable[[Tensor, torch.Size, int], Tensor]
"""Makes a parameter's data from this rank's shard, the whole shape and the split dimension."""

Slot = tuple[nn.Module, str]
"""A module, and the name of one of its own parameters."""


def slots_by_parameter(model: nn.Module) -> dict[nn.Parameter, list[Slot]]:
    """Returns where each parameter is registered. A tied weight has several slots."""
    slots: dict[nn.Parameter, list[Slot]] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            slots.setdefault(parameter, []).append((module, name))
    return slots


class StoredWeight(NamedTuple):
    """A split weight as the model's code sees it, and where its parameter is registered."""

    weight: SplitWeight
    slots: list[Slot]


def split_weights(
    model: nn.Module,
    splits: Mapping[str, tuple[nn.Parameter, WeightSplit]],
    axis: Axis,
    distribute: Distribute,
    device: torch.device,
) -> dict[str, StoredWeight]:
    """Replaces those of these parameters that the model still has with this rank's parts."""
    slots = slots_by_parameter(model)
    stored = {}
    for name, (whole, (_, dim, owners)) in splits.items():
        if whole not in slots:
            continue
        layout = (Split(axis, dim, owners),)
        shard = exchange.take(whole.detach(), dim, owners, axis.rank)
        shard = shard.clone(memory_format=torch.contiguous_format)
        parameter = nn.Parameter(distribute(shard, whole.shape, dim), whole.requires_grad)
        for hook in fsdp_compat.gradient_hooks(whole):
            parameter.register_hook(with_true_gradient(hook, layout))
        for module, key in slots[whole]:
            module.register_parameter(key, parameter)
        # This frees the whole weight.
        stored[name] = StoredWeight(
            SplitWeight.replace(whole, parameter, layout, device), slots[whole]
        )
    return stored


def stored_orders(plan: WeightPlan) -> dict[str, IndexOrder]:
    """Returns the order of each weight whose DTensor has its indices in another than the plain one.

    For example, [Q, K, V] on two ranks is stored as [Q0, K0, V0, Q1, K1, V1].
    """
    orders = {}
    for name, (_, dim, owners) in plan.items():
        runs = layouts.runs_of(owners)
        by_rank = sorted(runs, key=lambda run: run[0])
        if by_rank != runs:
            segments = []
            stored = 0
            for _, span in by_rank:
                segments.append(Segment(stored, span.start, len(span)))
                stored += len(span)
            orders[name] = IndexOrder(dim, segments)
    return orders
