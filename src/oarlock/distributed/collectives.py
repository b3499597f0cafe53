"""Collectives inside a model. They can be compiled, and each backward is the exact adjoint.

So the ranks together are one differentiable program, whose objective is the sum of their losses.
The gradient of anything that several ranks hold is then the sum of theirs, whatever the model does
with it, and no layer has to know whether its input is replicated.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock import compat


@dataclass(frozen=True)
class GroupInfo:
    """A process group, as plain data. On the meta device only the size is needed."""

    size: int = 1
    rank: int = 0
    name: str = ""

    def shard_range(self, length: int) -> range:
        """This rank's part, as `DTensor` cuts it: the last ones may be short."""
        most = -(-length // self.size)
        return range(min(self.rank * most, length), min((self.rank + 1) * most, length))


def _sum(x: Tensor, team: GroupInfo) -> Tensor:
    return x.clone() if x.is_meta else compat.all_reduce(x.contiguous(), team.name)


def _gather(x: Tensor, dim: int, team: GroupInfo) -> Tensor:
    if x.is_meta:
        return torch.cat([x] * team.size, dim)
    stacked = compat.all_gather(x.contiguous(), team.size, team.name)
    return torch.cat(stacked.chunk(team.size), dim) if dim else stacked


def _scatter(x: Tensor, dim: int, team: GroupInfo) -> Tensor:
    if x.is_meta:
        return x.chunk(team.size, dim)[0].clone()
    stacked = torch.cat(x.chunk(team.size, dim)) if dim else x
    return compat.reduce_scatter(stacked.contiguous(), team.size, team.name)


def _linear_map(name: str, forth: Callable[..., Tensor], back: Callable[..., Tensor]) -> Any:
    class Collective(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, how: Any, team: GroupInfo) -> Tensor:
            ctx.how = how
            ctx.team = team
            return forth(x, how, team)

        @staticmethod
        def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
            return back(gradient, ctx.how, ctx.team), None, None

    Collective.__name__ = name
    return Collective


def _exchange(x: Tensor, sizes: tuple[list[int], list[int]], team: GroupInfo) -> Tensor:
    return compat.all_to_all(x.contiguous(), *sizes, team.name)


_Summed = _linear_map("Summed", lambda x, _, team: _sum(x, team), lambda x, _, team: _sum(x, team))
_Gathered = _linear_map("Gathered", _gather, _scatter)
_Scattered = _linear_map("Scattered", _scatter, _gather)
_Exchanged = _linear_map("Exchanged", _exchange, lambda x, sizes, t: _exchange(x, sizes[::-1], t))


def all_reduce(x: Tensor, team: GroupInfo) -> Tensor:
    return _Summed.apply(x, 0, team)


def all_gather(x: Tensor, dim: int, team: GroupInfo) -> Tensor:
    """The ranks' tensors, end to end."""
    return _Gathered.apply(x, dim % x.ndim, team)


def all_gather_uneven(x: Tensor, dim: int, length: int, team: GroupInfo) -> Tensor:
    """The inverse of taking `team.share(length)`."""
    dim %= x.ndim
    if short := -(-length // team.size) - x.shape[dim]:
        x = F.pad(x, [0, 0] * (x.ndim - 1 - dim) + [0, short])
    whole = all_gather(x, dim, team)
    return whole if whole.shape[dim] == length else whole.narrow(dim, 0, length).contiguous()


def reduce_scatter(x: Tensor, dim: int, team: GroupInfo) -> Tensor:
    """This rank's part of the sum."""
    return _Scattered.apply(x, dim % x.ndim, team)


def all_to_all(rows: Tensor, sent: list[int], received: list[int], team: GroupInfo) -> Tensor:
    """All-to-all, with this many rows for and from each rank."""
    return _Exchanged.apply(rows, (sent, received), team)
