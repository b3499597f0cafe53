"""Batch norm over the samples of all ranks, and running statistics that are the same on all."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from oarlock import compat
from oarlock.distributed.collectives import GroupInfo, all_gather
from oarlock.distributed.mesh import Mesh


def _statistics(x: Tensor, team: GroupInfo) -> tuple[Tensor, Tensor, Tensor]:
    """The count, and each channel's mean and variance. Merged from means, so nothing cancels."""
    variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    count = torch.full_like(mean, x.numel() // x.shape[1])
    mine = torch.stack([count, mean, variance])
    counts, means, variances = all_gather(torch.where(count > 0, mine, 0)[None], 0, team).unbind(1)
    count = counts.detach().sum(0)
    shares = counts.detach() / count
    mean = (shares * means).sum(0)
    return count, mean, (shares * (variances + (means - mean).square())).sum(0)


def _synchronised(plain: Any, team: GroupInfo) -> Any:
    def batch_norm(
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training:
            return plain(input, running_mean, running_var, weight, bias, training, momentum, eps)
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, variance = _statistics(x, team)
        if running_mean is not None and running_var is not None:
            unbiased = variance.detach() * count / (count - 1).clamp(min=1)
            running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
            running_var.lerp_(unbiased.to(running_var.dtype), momentum)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        shape = (-1, *[1] * (x.ndim - 2))
        return torch.addcmul(shift.view(shape), x, scale.view(shape)).to(input.dtype)

    return batch_norm


class BatchNormSync:
    """It stands in for `F.batch_norm`, which subclasses with a `forward` of their own call too."""

    def __init__(self, model: nn.Module, mesh: Mesh, synchronise: bool) -> None:
        self._model = model
        self.layers = {p: m for p, m in model.named_modules() if isinstance(m, compat.BatchNorm)}
        for layer in self.layers.values():
            if isinstance(layer, nn.SyncBatchNorm):  # Its own needs a GPU, and knows of no axes.
                synchronise = True
                vars(layer)["forward"] = functools.partial(compat.BatchNorm.forward, layer)
        self.is_synchronised = synchronise
        layout = mesh.layout
        self._stand_in = self._group = None
        self._plain = F.batch_norm
        if self.layers and layout.data_ranks * layout.context > 1:
            self._group, team = mesh.new_group_with_info("replicate", "shard", "context")
            self._stand_in = _synchronised(F.batch_norm, team) if synchronise else None

    def active(self, across_ranks: bool) -> contextlib.AbstractContextManager[None]:
        if self._stand_in is None:
            return contextlib.nullcontext()
        return self._standing_in(self._stand_in if across_ranks else self._plain)

    @contextlib.contextmanager
    def _standing_in(self, function: Any) -> Iterator[None]:
        before = F.batch_norm
        F.batch_norm = function
        try:
            yield
        finally:
            F.batch_norm = before

    def finish_step(self) -> None:
        """Where each rank has kept statistics of its own, all take their mean."""
        if self._group is None or self.is_synchronised:
            return
        layers = (m for m in self._model.modules() if isinstance(m, compat.BatchNorm))
        if buffers := [b for layer in layers if layer.training for b in layer.buffers(False)]:
            flat = torch.cat([buffer.detach().flatten().double() for buffer in buffers])
            dist.all_reduce(flat, group=self._group)
            means = (flat / self._group.size()).split([buffer.numel() for buffer in buffers])
            for buffer, mean in zip(buffers, means, strict=True):
                mean = mean if buffer.is_floating_point() else mean.ceil()
                buffer.detach().copy_(mean.view_as(buffer))
