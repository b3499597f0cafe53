"""Takes calls to PyTorch's collective operators, so that the callers' code is that for a GPU.

Left to gloo are calls that do not block, those of other threads, and groups that span hosts.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock.compat import cpu_kernels
from oarlock.cpu import shared_memory
from oarlock.cpu.shared_memory import Combine, SharedMemoryCommunicator, open_communicator

_COMBINE: dict[str, Combine] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}
_BY_NUMBER = {int(getattr(dist.ReduceOp, name.upper())): how for name, how in _COMBINE.items()}


def _combination(how: Any) -> Combine | None:
    """An operator is given its reduction by name, or boxed."""
    if isinstance(how, str):
        return _COMBINE.get(how)
    return _BY_NUMBER.get(cpu_kernels.number_of_reduction(how))


def _flat(tensor: Tensor) -> Tensor:
    """Like gloo's, writes to it are hidden from autograd, on which FSDP relies."""
    return tensor.data.contiguous().view(-1)


@contextlib.contextmanager
def _written(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.is_inference() and not torch.is_inference_mode_enabled():  # gloo does not mind.
        with torch.inference_mode(), _written(tensor) as flat:
            yield flat
        return
    flat = _flat(tensor)
    yield flat
    if not tensor.is_contiguous():
        tensor.data.copy_(flat.view(tensor.shape))


class CollectiveRouter:
    """Each method is named for an operator, and returns None for a call that gloo should take.

    That depends only on what all of a group's ranks have alike.
    """

    def __init__(self, patience: float, spins: bool) -> None:
        self._open = functools.partial(open_communicator, patience=patience, spins=spins)
        self._rooms: dict[dist.ProcessGroup, SharedMemoryCommunicator | None] = {}
        self._thread = threading.get_ident()
        self._done = cpu_kernels.finished_work()

    def communicator_for(self, group: dist.ProcessGroup) -> SharedMemoryCommunicator | None:
        """The first time, all the group's ranks ask together."""
        if threading.get_ident() != self._thread:
            return None
        if group not in self._rooms:
            self._rooms[group] = None  # They meet by way of gloo.
            self._rooms[group] = self._open(group) if group.size() > 1 else None
        return self._rooms[group]

    def close(self) -> None:
        for room in filter(None, self._rooms.values()):
            room.close()

    def _room(self, group: Any, is_async: bool = False) -> SharedMemoryCommunicator | None:
        return None if is_async else self.communicator_for(cpu_kernels.group_of(group))

    def sum_in_place(
        self, tensors: list[Tensor], group: Any, how: Any, _: Any, is_async: bool = True, *__: Any
    ) -> Any:
        combine = _combination(how)
        if len(tensors) > 1 or not combine or not (room := self._room(group, is_async)):
            return None
        with _written(tensors[0]) as flat:
            shared_memory.all_reduce(room, flat, combine)
        return tensors, self._done

    def gather_to_list(
        self,
        outs: list[list[Tensor]],
        ins: list[Tensor],
        group: Any,
        is_async: bool = True,
        *_: Any,
    ) -> Any:
        if len(ins) > 1 or not (room := self._room(group, is_async)):
            return None
        with contextlib.ExitStack() as stack:
            places = [stack.enter_context(_written(out)) for out in outs[0]]
            shared_memory.all_gather(room, places, _flat(ins[0]))
        return outs, self._done

    def gather_into(
        self, out: Tensor, mine: Tensor, group: Any, is_async: bool = True, *_: Any
    ) -> Any:
        if not (room := self._room(group, is_async)):
            return None
        with _written(out) as flat:
            shared_memory.all_gather(room, flat.view(room.size, mine.numel()).unbind(), _flat(mine))
        return out, self._done

    def scatter_into(
        self, out: Tensor, whole: Tensor, group: Any, how: Any, is_async: bool = True, *_: Any
    ) -> Any:
        combine = _combination(how)
        if not combine or not (room := self._room(group, is_async)):
            return None
        with _written(out) as flat:
            shared_memory.reduce_scatter(room, flat, _flat(whole), combine)
        return out, self._done

    def summed(self, mine: Tensor, how: str, group: Any) -> Tensor | None:
        if how not in _COMBINE or not self._room(group):
            return None
        return self.summed_in_place(mine.clone(memory_format=torch.contiguous_format), how, group)

    def summed_in_place(self, mine: Tensor, how: str, group: Any) -> Tensor | None:
        return mine if self.sum_in_place([mine], group, how, None, False) else None

    def gathered(self, mine: Tensor, size: int, group: Any) -> Tensor | None:
        if not mine.ndim:
            return None
        out = mine.new_empty(size * len(mine), *mine.shape[1:])
        return out if self.gather_into(out, mine, group, False) else None

    def scattered(self, whole: Tensor, how: str, size: int, group: Any) -> Tensor | None:
        out = whole.new_empty(len(whole) // size, *whole.shape[1:])
        return out if self.scatter_into(out, whole, group, how, False) else None

    def exchanged(
        self, rows: Tensor, received: list[int], sent: list[int], group: Any
    ) -> Tensor | None:
        if not (room := self._room(group)):
            return None
        out = rows.new_empty(sum(received), *rows.shape[1:])
        shared_memory.all_to_all(room, out, rows.data.contiguous(), received, sent)
        return out


@contextlib.contextmanager
def route_through_shared_memory(patience: float, spins: bool) -> Iterator[CollectiveRouter | None]:
    """All ranks enter together. With `spins` a rank first waits awake, so it needs a core."""
    if sys.platform != "linux":
        yield None
        return
    routes = CollectiveRouter(patience, spins)
    chosen = {operator: getattr(routes, name) for name, operator in cpu_kernels.COLLECTIVES.items()}
    with cpu_kernels.intercept_cpu_operators(chosen):
        try:
            yield routes
        except GeneratorExit:
            routes.close()
            raise
        # Not after an error: the others would fail for want of this rank before it has told why.
        routes.close()
