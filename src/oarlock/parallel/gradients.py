"""Joins the data axes, so that after a step every gradient is the sum over the global batch."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import nn

from oarlock import compat
from oarlock.mesh import Mesh
from oarlock.parallel.replicate import Replicas

if TYPE_CHECKING:
    from oarlock.parallel.shard import Shards


class DataParallel:
    def __init__(self, model: nn.Module, mesh: Mesh, shards: "Shards | None") -> None:
        self._mesh, self._shards = mesh, shards
        self._parameters = {n: p for n, p in model.named_parameters() if p.requires_grad}
        whole = {n: p for n, p in self._parameters.items() if compat.local(p) is p}
        self._replicas = None
        if whole and mesh.layout.data_ranks > 1:
            # A group of their own: beside FSDP's, these sums start at different times on each rank.
            self._replicas = Replicas(whole, mesh.new_group("replicate", "shard"))
        self._axes = [axis for axis in (shards, self._replicas) if axis is not None]
        self._usage: dist.Work | None = None

    @property
    def gathers_weights(self) -> bool:
        """Whether every rank must take part in every forward pass."""
        return self._shards is not None

    def close(self) -> None:
        if self._replicas:
            self._replicas.close()
        if self._usage:
            self._usage.wait()

    @contextlib.contextmanager
    def training_pass(self, is_first: bool, is_last: bool) -> Iterator[None]:
        for axis in self._axes:
            axis.before_pass(is_first, is_last)
        yield
        if self._shards:
            self._shards.after_pass()

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[None]:
        if self._shards:
            self._shards.begin("forward")
        yield
        if self._shards:
            self._shards.after_pass()

    def release(self) -> None:
        if self._shards:
            self._shards.release()

    def finish_step(self) -> None:
        """As in one process, a parameter that no sample used ends with no gradient, not zeros."""
        if not self._axes:
            return
        used = set().union(*(axis.used for axis in self._axes))
        if self._mesh.size > 1:
            flags = torch.tensor([name in used for name in self._parameters], dtype=torch.uint8)
            if self._usage:
                self._usage.wait()
            self._usage = dist.all_reduce(flags, dist.ReduceOp.MAX, self._mesh.host, async_op=True)
        if self._replicas:
            self._replicas.finish()
        if len(used) == len(self._parameters):
            return  # This rank knows the answer, and need not wait for it.
        if self._usage:
            self._usage.wait()
            used = {
                name for name, flag in zip(self._parameters, flags.tolist(), strict=True) if flag
            }
        for name in self._parameters.keys() - used:
            self._parameters[name].grad = None
