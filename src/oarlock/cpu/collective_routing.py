"""Routes PyTorch's collective operators on CPU tensors to `cpu.shared_memory`.

The calls are intercepted in PyTorch's dispatcher, so FSDP, DTensor and Oarlock's own code run
exactly as they do on a GPU. gloo still handles asynchronous calls, calls from other threads, groups
that span hosts, and reductions other than sum, max and min.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock.compat import cpu_kernels
from oarlock.compat.cpu_kernels import Boxed, GroupArgument
from oarlock.cpu import shared_memory
from oarlock.cpu.shared_memory import AllGatherObject, ReduceFn, SharedMemoryCommunicator

_REDUCTIONS: dict[str, ReduceFn] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}
_REDUCTIONS_BY_NUMBER = {
    int(getattr(dist.ReduceOp, name.upper())): reduce for name, reduce in _REDUCTIONS.items()
}


@contextlib.contextmanager
def route_through_shared_memory(
    all_gather_object: AllGatherObject, timeout: float, spins: bool
) -> Iterator["CollectiveRouter | None"]:
    """Routes collectives through shared memory within the block, which all ranks enter together.

    It yields the router, or None on any system but Linux.

    Args:
        all_gather_object: The collective by which a group's ranks set their shared memory up.
        timeout: The seconds that a collective waits for another rank before it raises.
        spins: Whether a rank busy-waits briefly before it sleeps, which needs a core for each rank.
    """
    if sys.platform != "linux":
        yield None
        return
    router = CollectiveRouter(all_gather_object, timeout, spins)
    handlers = {
        operator: getattr(router, method) for method, operator in cpu_kernels.COLLECTIVES.items()
    }
    with cpu_kernels.intercept_cpu_operators(handlers):
        try:
            yield router
        except GeneratorExit:
            router.close()
            raise
        # After an error the communicators stay open. If they were closed, the other ranks would
        # fail because this rank has left, before this rank had reported the real cause.
        router.close()


class CollectiveRouter:
    """Has a handler for each operator in `cpu_kernels.COLLECTIVES`, and a communicator per group.

    A handler takes its operator's arguments and returns its results, or returns None to leave the
    call to gloo. All ranks of a process group must decide alike, so the decision depends only on
    facts that are the same on all of them.
    """

    def __init__(self, all_gather_object: AllGatherObject, timeout: float, spins: bool) -> None:
        self._open = functools.partial(
            shared_memory.open_communicator,
            all_gather_object=all_gather_object,
            timeout=timeout,
            spins=spins,
        )
        self._communicators: dict[dist.ProcessGroup, SharedMemoryCommunicator | None] = {}
        self._thread = threading.get_ident()
        self._finished_work = cpu_kernels.finished_work()

    def communicator_for(self, group: dist.ProcessGroup) -> SharedMemoryCommunicator | None:
        """Returns the group's communicator, or None if its collectives are left to gloo.

        The first call for a group opens the communicator, so all ranks of the group must make that
        call together.
        """
        if threading.get_ident() != self._thread:
            return None
        if group not in self._communicators:
            # Opening the communicator runs collectives on this same group. Storing None first sends
            # them to gloo, where they would otherwise come back here.
            self._communicators[group] = None
            if group.size() > 1:
                self._communicators[group] = self._open(group)
        return self._communicators[group]

    def close(self) -> None:
        """Closes every communicator."""
        for comm in self._communicators.values():
            if comm is not None:
                comm.close()

    def _communicator_for_call(
        self, group: GroupArgument, is_async: bool = False
    ) -> SharedMemoryCommunicator | None:
        return None if is_async else self.communicator_for(cpu_kernels.unbox_group(group))

    # The operators behind `torch.distributed`, which write to their arguments and return a `Work`.

    def all_reduce(
        self,
        tensors: list[Tensor],
        group: GroupArgument,
        op: Boxed | str,
        sparse_indices: Tensor | None,
        is_async: bool = True,
        *_: object,
    ) -> tuple[list[Tensor], Boxed] | None:
        """Handles `dist.all_reduce`."""
        reduce = _reduce_fn(op)
        if len(tensors) > 1 or reduce is None:
            return None
        comm = self._communicator_for_call(group, is_async)
        if comm is None:
            return None
        with _writable_flat(tensors[0]) as flat:
            shared_memory.all_reduce(comm, flat, reduce)
        return tensors, self._finished_work

    def all_gather(
        self,
        outputs: list[list[Tensor]],
        inputs: list[Tensor],
        group: GroupArgument,
        is_async: bool = True,
        *_: object,
    ) -> tuple[list[list[Tensor]], Boxed] | None:
        """Handles `dist.all_gather`."""
        if len(inputs) > 1:
            return None
        comm = self._communicator_for_call(group, is_async)
        if comm is None:
            return None
        with contextlib.ExitStack() as stack:
            targets = [stack.enter_context(_writable_flat(out)) for out in outputs[0]]
            shared_memory.all_gather(comm, targets, _flat(inputs[0]))
        return outputs, self._finished_work

    def all_gather_into_tensor(
        self, out: Tensor, shard: Tensor, group: GroupArgument, is_async: bool = True, *_: object
    ) -> tuple[Tensor, Boxed] | None:
        """Handles `dist.all_gather_into_tensor`."""
        comm = self._communicator_for_call(group, is_async)
        if comm is None:
            return None
        with _writable_flat(out) as flat:
            targets = flat.view(comm.size, shard.numel()).unbind()
            shared_memory.all_gather(comm, targets, _flat(shard))
        return out, self._finished_work

    def reduce_scatter_tensor(
        self,
        out: Tensor,
        full: Tensor,
        group: GroupArgument,
        op: Boxed | str,
        is_async: bool = True,
        *_: object,
    ) -> tuple[Tensor, Boxed] | None:
        """Handles `dist.reduce_scatter_tensor`."""
        reduce = _reduce_fn(op)
        if reduce is None:
            return None
        comm = self._communicator_for_call(group, is_async)
        if comm is None:
            return None
        with _writable_flat(out) as flat:
            shared_memory.reduce_scatter(comm, flat, _flat(full), reduce)
        return out, self._finished_work

    # The functional collectives, which return their result. DTensor and compiled code use them.

    def functional_all_reduce(self, tensor: Tensor, op: str, group: GroupArgument) -> Tensor | None:
        """Returns the reduction in a new tensor."""
        if op not in _REDUCTIONS or self._communicator_for_call(group) is None:
            return None
        copy = tensor.clone(memory_format=torch.contiguous_format)
        return self.functional_all_reduce_(copy, op, group)

    def functional_all_reduce_(
        self, tensor: Tensor, op: str, group: GroupArgument
    ) -> Tensor | None:
        """Reduces the tensor in place, and returns it."""
        handled = self.all_reduce([tensor], group, op, sparse_indices=None, is_async=False)
        return tensor if handled else None

    def functional_all_gather(
        self, shard: Tensor, size: int, group: GroupArgument
    ) -> Tensor | None:
        """Returns all ranks' tensors, concatenated along the first dimension."""
        if shard.ndim == 0:
            return None
        out = shard.new_empty(size * len(shard), *shard.shape[1:])
        handled = self.all_gather_into_tensor(out, shard, group, is_async=False)
        return out if handled else None

    def functional_reduce_scatter(
        self, full: Tensor, op: str, size: int, group: GroupArgument
    ) -> Tensor | None:
        """Returns this rank's chunk of the reduction, along the first dimension."""
        out = full.new_empty(len(full) // size, *full.shape[1:])
        handled = self.reduce_scatter_tensor(out, full, group, op, is_async=False)
        return out if handled else None

    def functional_all_to_all(
        self, rows: Tensor, received: list[int], sent: list[int], group: GroupArgument
    ) -> Tensor | None:
        """Returns the rows that the ranks send to this one."""
        comm = self._communicator_for_call(group)
        if comm is None:
            return None
        out = rows.new_empty(sum(received), *rows.shape[1:])
        shared_memory.all_to_all(comm, out, rows.data.contiguous(), received, sent)
        return out


def _reduce_fn(op: Boxed | str) -> ReduceFn | None:
    """Returns the function for a reduction's name or boxed `ReduceOp`, or None if there is none."""
    if isinstance(op, str):
        return _REDUCTIONS.get(op)
    return _REDUCTIONS_BY_NUMBER.get(cpu_kernels.reduce_op_number(op))


def _flat(tensor: Tensor) -> Tensor:
    """Returns the tensor as a vector, which is a copy only if the tensor is not contiguous.

    Writes to the vector are hidden from autograd, as gloo's are. FSDP relies on that.
    """
    return tensor.data.contiguous().view(-1)


@contextlib.contextmanager
def _writable_flat(tensor: Tensor) -> Iterator[Tensor]:
    """Yields the tensor as a vector, and makes sure that writes to the vector reach the tensor."""
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        # gloo writes to an inference tensor in any mode, but PyTorch's operators do not.
        with torch.inference_mode(), _writable_flat(tensor) as flat:
            yield flat
        return
    flat = _flat(tensor)
    yield flat
    if not tensor.is_contiguous():
        tensor.data.copy_(flat.view(tensor.shape))
