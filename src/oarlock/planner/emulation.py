"""Makes this process the first rank of a job whose other ranks are taken to do just as it does.

Has the CPU's operators keep what those of the planned device would, where the two differ.

Follows a pipeline's ranks one after another, and only as far as each shows something new.
"""

import contextlib
import functools
import itertools
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from oarlock.compat import tracing
from oarlock.cpu.switches import use_cpu_switches
from oarlock.data.loader import MicroBatch
from oarlock.distributed import objects
from oarlock.engine.pipeline_forward_backward import PipelineForwardBackward
from oarlock.nn import attention
from oarlock.parallel.pipeline.p2p import StageMessage
from oarlock.parallel.pipeline.schedules import PipelineAction, StageTransfer
from oarlock.planner.ledger import Ledger
from oarlock.planner.shape_inference import tensors_in
from oarlock.planner.shape_only import Hollow, Special
from oarlock.settings.schema import CpuConfig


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
            mock.patch.object(objects, "all_gather_object", _gather_copies),
            mock.patch.object(objects, "broadcast_object", lambda value, *_, **__: value),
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
            allocation.kind = "gathered"
            allocation.values = "unknown"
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


_LOWER_RIGHT = "torch.nn.attention.bias.causal_lower_right"


def of_device(is_cpu: bool, chosen: CpuConfig) -> Iterator[contextlib.AbstractContextManager[Any]]:
    # Hollow tensors have no values to read, and no memory of NumPy's.
    off = ("plain_scalars", "huge_pages") if is_cpu else CpuConfig.model_fields
    yield use_cpu_switches(chosen.model_copy(update=dict.fromkeys(off, False)))
    if is_cpu:
        yield mock.patch(_LOWER_RIGHT, _lower_right)
        return
    yield mock.patch(_LOWER_RIGHT, lambda queries, keys: None)  # The fused kernels need no mask.
    # Step by step, an LSTM keeps its gates and states, and not the workspace of the CPU's kernel.
    yield torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    yield mock.patch("oarlock.compat.cpu_has_fast_matmul", lambda dtype: True)
    fused = functools.partial(_without_dropout, F.scaled_dot_product_attention)
    yield mock.patch.object(F, "scaled_dot_product_attention", fused)
    yield mock.patch.object(attention, "_attend", functools.partial(_unmasked, attention._attend))


def _lower_right(queries: int, keys: int) -> Tensor:
    """PyTorch's own is of a class that cannot be made while operators are watched."""
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)


def _unmasked(attend: Any, query: Tensor, key: Tensor, value: Tensor, causal: bool, *_: Any) -> Any:
    """FlexAttention keeps no mask of packed documents. The CPU's kernel would."""
    return attend(query, key, value, causal, None)


def _without_dropout(attend: Any, *args: Any, **kwargs: Any) -> Tensor:
    """With dropout, a GPU's kernel still keeps no scores. The CPU's would."""
    later = dict(zip(["is_causal", "scale", "enable_gqa"], args[5:], strict=False))
    return attend(*args[:4], **later, **kwargs | {"dropout_p": 0.0})


# A stage's first pass gathers weights and makes gradients. Its later ones are all alike.
PASSES = 2


class Post:
    """Stands in for `Links`: it hands a stage tensors like those that its neighbour sent."""

    def __init__(self) -> None:
        self._forms: dict[int, tuple[bytes, list[Any]]] = {}

    def send(self, stage: int, label: Any, message: StageMessage) -> None:
        if label[0] == "F":
            forms = [(t.shape, t.dtype, t.requires_grad) for t in message.tensors]
            self._forms[stage] = message.structure, forms

    def receive(self, stage: int, source: int, label: Any) -> StageMessage:
        shell, forms = self._forms[max(stage, source)]
        if label[0] == "B":
            return StageMessage.pack(
                [torch.ones(s, dtype=dtype) for s, dtype, needs in forms if needs]
            )
        made = [torch.ones(s, dtype=dtype).requires_grad_(needs) for s, dtype, needs in forms]
        return StageMessage(shell, made)

    def flush(self) -> None:
        pass


class ShortPasses(PipelineForwardBackward):
    """Takes each action of the schedule once or twice, and notes its span in the ledger."""

    def shorten(self, post: Any, ledger: Ledger, passes: int) -> None:
        self._channel = post
        self._spans = dict[PipelineAction, range]()
        self._final = {}  # No pass here is a stage's last, so all sums follow the passes.
        self._short = self._noted(ledger, passes)

    def _actions(
        self, deliveries: dict[PipelineAction, list[StageTransfer]]
    ) -> Iterator[PipelineAction]:
        return self._short if deliveries is self._receives else iter(deliveries)

    def _parts(self, kind: str) -> Any:
        return "IW" if kind == "B" and self._schedule.defers_weights else kind

    def _noted(self, ledger: Ledger, passes: int) -> Iterator[PipelineAction]:
        mine = self._stages.local_stages
        order = [("F", stage) for stage in mine] + [("B", stage) for stage in mine[::-1]]
        for number, (kind, stage) in itertools.product(range(min(passes, PASSES)), order):
            for part in self._parts(kind):
                start = ledger.now()
                yield (action := PipelineAction(part, stage, number))
                self._spans[action] = range(start, ledger.now())

    def announce(self, stage: int, micro: MicroBatch) -> None:
        """Lets the next stage know what it will get."""
        self._stage_forward(1, "train", stage, 0, micro, lambda done: ({}, None))
        self._model.gradients.reshard()

    def spans(self, step: range) -> Iterator[range]:
        """The step's spans in the order, and as often, as the whole schedule would have them."""
        taken = list(self._spans.values())
        seen = set()
        yield range(step.start, taken[0].start)
        for kind, stage, _ in self._receives:
            for part in self._parts(kind):
                yield self._spans[PipelineAction(part, stage, (part, stage) in seen)]
                seen.add((part, stage))
        yield range(taken[-1].stop, step.stop)
