"""Reads a rank's memory out of the ledger of its step."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, get_args

import torch
from torch import Tensor

from oarlock import compat
from oarlock.engine.trainer import Trainer
from oarlock.planner.ledger import Kind, Ledger, highest
from oarlock.planner.shape_only import Hollow

_STANDING: tuple[Kind, ...] = ("weights", "optimizer")
_PASSING: tuple[Kind, ...] = ("gradients", "gathered", "activations")


@dataclass(frozen=True)
class Memory:
    """Bytes on one rank's device, each at its own highest, so the parts may exceed the peak."""

    weights: int
    gradients: int
    optimizer: int
    gathered: int
    activations: int
    peak: int
    on_host: int


def _tensors(value: Any) -> Iterator[Tensor]:
    for leaf in compat.tree_leaves(value):
        if isinstance(leaf, Tensor) and not leaf.is_meta and leaf.layout == torch.strided:
            yield compat.local_tensor(leaf)


def _held(trainer: Trainer) -> Iterator[tuple[Kind, bool, Any]]:
    """What the engine keeps, and whether a run on GPUs would keep it on the host."""
    offload = trainer.settings.sharding.offload
    for model in (trainer.model, *trainer.companions.models.values()):
        yield "weights", False, list(model.module.buffers())
        yield "weights", offload, list(model.dense_parameters.values())
        yield (
            "gradients",
            offload,
            [parameter.grad for parameter in model.dense_parameters.values()],
        )
        for name, rows in model.tables.rows.items():
            yield "weights", model.tables.entries[name].on_host, rows.local
            yield "gradients", model.tables.entries[name].on_host, rows.gradient
    yield "weights", False, [module.state_dict() for module in trainer.task.modules]
    yield "optimizer", offload, list(trainer.optimizer.inner.state.values())
    averaged = trainer.ema.state_dict().values() if trainer.ema else ()
    yield "optimizer", offload, [part.local for part in averaged]
    for name, table in trainer.optimizer.tables.items():
        on_host = trainer.model.tables.entries[name].on_host
        yield "optimizer", on_host, [part.local for part in table.parts().values()]


def sort_tensors(trainer: Trainer, mode: Hollow, has_host: bool) -> None:
    for kind, on_host, value in _held(trainer):
        for allocation in map(mode.allocation_of, _tensors(value)):
            allocation.kind = kind
            allocation.is_on_host = on_host and has_host
            allocation.is_of_weights |= kind == "weights"


def read_memory(ledger: Ledger, spans: Iterable[range], batch_bytes: int) -> Memory:
    """`spans` make up the step. The optimizer's state counts from its start, as in later steps."""
    spans = list(spans)
    stretch = functools.cache(ledger.stretch)
    before = range(spans[0].start)
    whole = range(spans[-1].stop)

    def most(kinds: tuple[Kind, ...], on_host: bool = False) -> int:
        standing = stretch(whole, tuple(k for k in kinds if k in _STANDING), on_host).growth
        passing = tuple(kind for kind in kinds if kind in _PASSING)
        rise = highest(stretch(span, passing, on_host) for span in spans)
        batch = batch_bytes * ("activations" in kinds and not on_host)
        return standing + stretch(before, passing, on_host).growth + rise + batch

    every = get_args(Kind)
    parts = {kind: most((kind,)) for kind in every}
    return Memory(**parts, peak=most(every), on_host=most(every, on_host=True))
