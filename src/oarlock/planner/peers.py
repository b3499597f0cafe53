"""Makes this process the first rank of a job whose other ranks are taken to do just as it does."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock.compat import tracing
from oarlock.mesh import objects
from oarlock.planner.forms import tensors_in
from oarlock.planner.hollow import Hollow, Special


def _own_group(groups: list[list[int]], *_: Any, **__: Any) -> tuple[Any, list[Any]]:
    """Only its size matters."""
    group = dist.new_group(list(range(len(groups[0]))))
    return group, [group]


def _gather_copies(mine: Any, group: dist.ProcessGroup | None, *_: Any) -> list[Any]:
    return [mine] * dist.get_world_size(group)


@contextlib.contextmanager
def pretend_job(ranks: int) -> Iterator[None]:
    with mock.patch.object(sys, "excepthook", sys.excepthook):  # Joining would add a rank to it.
        tracing.join_pretend_job(ranks)
    try:
        with (
            mock.patch.object(dist, "new_subgroups_by_enumeration", _own_group),
            mock.patch.object(objects, "all_gather", _gather_copies),
            mock.patch.object(objects, "broadcast", lambda value, *_, **__: value),
        ):
            yield
    finally:
        dist.destroy_process_group()


def collectives(mode: Hollow, on_gloo: bool) -> dict[str, Special]:
    """Stand-ins for the operators. gloo gathers into a copy, and scatters from one."""

    def with_copy(tensor: Tensor) -> None:
        if on_gloo:
            copy = mode.ledger.allocate(tensor.nbytes)
            copy.kind = mode.allocation_of(tensor).kind
            copy.resize(0)

    def in_place(operator: Any, *args: Any, **_: Any) -> Any:
        return tracing.finished_collective(operator, args)

    def sharding(operator: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = list(tensors_in([args, *kwargs.values()]))
        for tensor in tensors:
            allocation = mode.allocation_of(tensor)
            allocation.kind, allocation.values = "gathered", "unknown"
        if tracing.returns_nothing(operator):
            return None
        with_copy(max(tensors, key=Tensor.numel))
        return in_place(operator, *args)

    def gather(_: Any, mine: Tensor, size: int, group: str) -> Tensor:
        with_copy(whole := torch.cat([mine] * size))
        return whole

    def scatter(_: Any, whole: Tensor, how: str, size: int, group: str) -> Tensor:
        mine = whole.chunk(size)[0].clone()
        with_copy(whole)
        return mine

    def exchange(_: Any, rows: Tensor, received: list[int], sent: list[int], group: str) -> Tensor:
        """Each rank sends this one what this one sends itself."""
        if received == [sent[0]] * len(sent):
            return torch.cat([rows[: sent[0]]] * len(sent))
        return rows.new_empty(sum(received), *rows.shape[1:])

    return dict.fromkeys(tracing.SHARDING, sharding) | {
        "c10d": in_place,
        tracing.ALL_REDUCE: lambda _, mine, *__: mine.clone(),
        tracing.ALL_GATHER: gather,
        tracing.REDUCE_SCATTER: scatter,
        tracing.ALL_TO_ALL: exchange,
        tracing.WAIT: lambda _, tensor: tensor,
    }
