"""Differentiable collectives for use inside a model's `forward`. They work under `torch.compile`.

The backward pass of each collective is its exact adjoint: the backward of `all_reduce` is an
`all_reduce`, the backward of `all_gather` is a `reduce_scatter` and vice versa, and the backward of
`all_to_all` is the reverse exchange. All ranks together thus form one differentiable program, whose
objective is the sum of their losses. The gradient of a tensor that several ranks hold is the sum of
those ranks' gradients, whatever the model does with the tensor, so no layer has to know whether its
input is replicated.

On the meta device, or in a group without a name, all but `all_to_all` return a tensor of the right
shape and send nothing.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oarlock import compat


@dataclass(frozen=True)
class GroupInfo:
    """Describes a process group as plain data, which can be traced, copied and pickled.

    The default is a group of one rank. On the meta device only the size is needed.

    Attributes:
        size: The number of ranks in the group.
        rank: This process's rank within the group.
        name: The name under which PyTorch has registered the group.
    """

    size: int = 1
    rank: int = 0
    name: str = ""

    def shard_range(self, length: int) -> range:
        """Returns this rank's indices when `length` items are sharded over the group.

        The split is `DTensor`'s, so the last shards may be short or empty: 5 items over 4 ranks
        give shards of 2, 2, 1 and 0.
        """
        full_shard = -(-length // self.size)
        start = min(self.rank * full_shard, length)
        stop = min((self.rank + 1) * full_shard, length)
        return range(start, stop)


def all_reduce(x: Tensor, group: GroupInfo) -> Tensor:
    """Returns the sum of all ranks' tensors."""
    return _AllReduce.apply(x, group)


def all_gather(x: Tensor, dim: int, group: GroupInfo) -> Tensor:
    """Returns all ranks' tensors, which have equal shapes, concatenated along `dim`."""
    return _AllGather.apply(x, dim % x.ndim, group)


def reduce_scatter(x: Tensor, dim: int, group: GroupInfo) -> Tensor:
    """Sums all ranks' tensors, and returns this rank's chunk of the sum along `dim`."""
    return _ReduceScatter.apply(x, dim % x.ndim, group)


def all_to_all(rows: Tensor, sent: list[int], received: list[int], group: GroupInfo) -> Tensor:
    """Exchanges rows among the ranks, and returns the received ones in the order of their senders.

    Args:
        rows: The rows to send, sorted by the rank that gets them.
        sent: The number of rows that go to each rank.
        received: The number of rows that come from each rank.
        group: The ranks that take part.
    """
    return _AllToAll.apply(rows, (sent, received), group)


def _all_reduce(x: Tensor, group: GroupInfo) -> Tensor:
    if x.is_meta or not group.name:
        return x.clone()
    return compat.all_reduce(x.contiguous(), group.name)


def _all_gather(x: Tensor, dim: int, group: GroupInfo) -> Tensor:
    if x.is_meta or not group.name:
        return torch.cat([x] * group.size, dim)
    # PyTorch's operator concatenates only along the first dimension.
    stacked = compat.all_gather(x.contiguous(), group.size, group.name)
    return torch.cat(stacked.chunk(group.size), dim) if dim else stacked


def _reduce_scatter(x: Tensor, dim: int, group: GroupInfo) -> Tensor:
    if x.is_meta or not group.name:
        return x.chunk(group.size, dim)[0].clone()
    # PyTorch's operator splits only along the first dimension.
    stacked = torch.cat(x.chunk(group.size, dim)) if dim else x
    return compat.reduce_scatter(stacked.contiguous(), group.size, group.name)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: GroupInfo) -> Tensor:
        ctx.group = group
        return _all_reduce(x, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_reduce(gradient, ctx.group), None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, group: GroupInfo) -> Tensor:
        ctx.dim = dim
        ctx.group = group
        return _all_gather(x, dim, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _reduce_scatter(gradient, ctx.dim, ctx.group), None, None


class _ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, group: GroupInfo) -> Tensor:
        ctx.dim = dim
        ctx.group = group
        return _reduce_scatter(x, dim, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _all_gather(gradient, ctx.dim, ctx.group), None, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, counts: tuple[list[int], list[int]], group: GroupInfo
    ) -> Tensor:
        ctx.counts = counts
        ctx.group = group
        sent, received = counts
        return compat.all_to_all(rows.contiguous(), sent, received, group.name)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        sent, received = ctx.counts
        return compat.all_to_all(gradient.contiguous(), received, sent, ctx.group.name), None, None
