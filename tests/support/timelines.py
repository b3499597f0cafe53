"""The order in which each rank computes and communicates, and models whose ranks differ in it."""

import tempfile
from pathlib import Path
from typing import ClassVar, NamedTuple

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from oarlock import compat
from oarlock.distributed.devices import device_count
from oarlock.engine.trainer import Trainer
from oarlock.parallel import data_parallel
from support import models, traces
from support.device import DEVICE
from support.processes import on_ranks

_KINDS = {
    "aten::mm": "product",
    "aten::addmm": "product",
    "c10d::allreduce_": "sum",
    "c10d::_allgather_base_": "gather weights",
    "c10d::_reduce_scatter_base_": "reduce gradients",
    "_c10d_functional::all_reduce": "sum in model",
    "_c10d_functional::all_gather_into_tensor": "gather in model",
    "_c10d_functional::reduce_scatter_tensor": "scatter in model",
    "_c10d_functional::all_to_all_single": "exchange",
}


class Event(NamedTuple):
    kind: str
    size: int


class _Recorder(compat.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.events = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # Its own operators come back here.
        if kind := _KINDS.get(operator.name()):
            first = compat.tree_leaves(args)[0]
            if first.is_floating_point():
                self.events.append(Event(kind, 0 if kind == "exchange" else first.numel()))
        return operator(*args, **(kwargs or {}))


def _record(settings, overrides, out, bucket_bytes):
    steps = []
    plain_step = Trainer.step

    def step(self, micro_batches):
        with _Recorder() as recorder:
            steps.append(recorder.events)
            return plain_step(self, micro_batches)

    Trainer.step = step
    data_parallel.BUCKET_BYTES = bucket_bytes
    overrides = ["runtime.cpu.shared_memory=false", *overrides]  # So that no sum blocks.
    return traces._trace_here(settings, overrides, out, None), steps


def timelines(settings, layout, ranks, expected, bucket_bytes=1):
    """Checks the run against the trace `expected`, and returns each rank's events in each step."""
    if DEVICE != "cpu" and ranks > device_count(DEVICE):
        pytest.skip(f"It needs {ranks} devices.")
    with tempfile.TemporaryDirectory() as out:
        results = on_ranks(ranks, _record, settings, layout.split(), Path(out), bucket_bytes)
    for trace, _ in results:
        traces.assert_same(trace, expected, tolerance=1e-10)
    return [steps for _, steps in results]


def assert_one_order(ranks):
    """Asserts that these ranks' collectives have the same kinds and sizes, in the same order."""
    first, *others = [[e for step in steps for e in step if e.kind != "product"] for steps in ranks]
    assert first
    assert all(other == first for other in others)


def started_early(events, kind):
    """Returns how many collectives of this kind come before the step's last matrix product."""
    kinds = [event.kind for event in events]
    return kinds[: len(kinds) - kinds[::-1].index("product")].count(kind)


class _Scaled(torch.autograd.Function):
    """Gives its factor no gradient, not even zeros, where no row has used it."""

    @staticmethod
    def forward(ctx, x, factor, rows):
        ctx.save_for_backward(x, factor, rows)
        return torch.where(rows[:, None], x * factor, x)

    @staticmethod
    def backward(ctx, gradient):
        x, factor, rows = ctx.saved_tensors
        of_factor = (gradient * x)[rows].sum(0) if rows.any() else None
        return torch.where(rows[:, None], gradient * factor, gradient), of_factor, None


class Uneven(nn.Module):
    """Of each batch of 8, only the first half uses `extra`. Batch norm communicates both ways."""

    plan: ClassVar = {"columns": ["widen"], "rows": ["narrow"]}

    def __init__(self, how: str = "skipped", norm: bool = True):
        super().__init__()
        self.how = how
        self.widen = nn.Linear(5, 6)
        self.narrow = nn.Linear(6, 4)
        self.norm = nn.BatchNorm1d(4) if norm else nn.Identity()
        self.extra = nn.Linear(4, 4)
        self.head = nn.Linear(4, 2)

    def forward(self, inputs):
        x = self.norm(self.narrow(self.widen(inputs).tanh()))
        rows = models.index_of(inputs) % 8 < 4

        def branch(x):
            return x + self.extra(x) * rows[:, None] if rows.any() else x * 1

        if self.how == "without a gradient":
            return self.head(_Scaled.apply(x, self.extra.bias, rows))
        if self.how == "hidden":
            return self.head(checkpoint(branch, x, use_reentrant=True))
        return self.head(branch(x))


class _Choice(nn.Linear):
    def forward(self, left, right, inputs):
        if inputs.is_meta:
            return super().forward(left + right)
        rows = (models.index_of(inputs) % 8 < 4)[:, None]
        chosen = left if rows.all() else torch.where(rows, left, right) if rows.any() else right
        return super().forward(chosen)


class Forked(nn.Module):
    """Two blocks of one size both run, and each half of a batch of 8 keeps one's output."""

    plan: ClassVar = {"chain": ["stem", "left", "right", "choice"], "blocks": ["left", "right"]}

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(5, 4)
        self.left = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.right = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.choice = _Choice(4, 2)

    def forward(self, inputs):
        x = self.stem(inputs)
        return self.choice(self.left(x), self.right(x), inputs)
