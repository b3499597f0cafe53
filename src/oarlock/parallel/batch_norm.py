"""Batch norm across ranks.

With `sync_batch_norm`, a layer normalises by the statistics of all ranks' samples. Without it, each
rank uses its own samples, and the running statistics are averaged after each step. Either way, all
ranks end a step with the same running statistics.
"""

import contextlib
import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from oarlock import compat
from oarlock.distributed.collectives import GroupInfo, all_gather
from oarlock.distributed.mesh import Mesh
from oarlock.patching import patch


def _global_statistics(x: Tensor, group: GroupInfo) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each channel's count, mean and variance over the samples of all ranks.

    The ranks merge their means and variances. Sums of squares would lose precision by cancelling.
    """
    local_variance, local_mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    local_count = torch.full_like(local_mean, x.numel() // x.shape[1])
    local = torch.stack([local_count, local_mean, local_variance])
    local = torch.where(local_count > 0, local, 0)  # A rank without samples has a mean of NaN.
    counts, means, variances = all_gather(local[None], 0, group).unbind(1)
    count = counts.detach().sum(0)
    weights = counts.detach() / count
    mean = (weights * means).sum(0)
    variance = (weights * (variances + (means - mean).square())).sum(0)
    return count, mean, variance


def _make_sync_batch_norm(plain: Callable[..., Tensor], group: GroupInfo) -> Callable[..., Tensor]:
    """Returns a form of `F.batch_norm` that trains on the statistics of all ranks in `group`."""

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
        count, mean, variance = _global_statistics(x, group)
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
    """Keeps a model's batch norm layers consistent over the ranks that have different samples.

    It replaces `F.batch_norm` and not the layers, so it also covers subclasses that have a
    `forward` of their own.

    Attributes:
        layers: The model's batch norm layers, by path.
        is_synchronised: Whether the layers use the statistics of all ranks. That is so if
            `synchronise` is true, or if the model has an `nn.SyncBatchNorm`.
    """

    def __init__(self, model: nn.Module, mesh: Mesh, synchronise: bool) -> None:
        self._model = model
        self.layers = {p: m for p, m in model.named_modules() if isinstance(m, compat.BatchNorm)}
        self.is_synchronised = synchronise
        for layer in self.layers.values():
            if isinstance(layer, nn.SyncBatchNorm):
                self.is_synchronised = True
                # The layer's own `forward` needs a GPU, and knows nothing of the mesh's axes.
                vars(layer)["forward"] = functools.partial(compat.BatchNorm.forward, layer)
        self._group = None
        self._plain_batch_norm = F.batch_norm
        self._sync_batch_norm = None
        if self.layers and mesh.layout.data_ranks * mesh.layout.context > 1:
            self._group, info = mesh.new_group_with_info("replicate", "shard", "context")
            if self.is_synchronised:
                self._sync_batch_norm = _make_sync_batch_norm(F.batch_norm, info)

    def active(self, across_ranks: bool) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which batch norm uses all ranks' statistics if `across_ranks`.

        If it is false, each rank uses its own samples, even inside an outer context where it was
        true. Unless the layers are synchronised, the context does nothing.
        """
        if self._sync_batch_norm is None:
            return contextlib.nullcontext()
        function = self._sync_batch_norm if across_ranks else self._plain_batch_norm
        return patch(F, batch_norm=function)

    @property
    def uses_whole_batch(self) -> bool:
        """Whether batch norm takes its statistics from the whole batch."""
        return self.is_synchronised

    def fixed_statistics(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context for trial steps, which cut the batch in other ways than the run."""
        return contextlib.nullcontext()

    def finish_step(self) -> None:
        """Averages the running statistics over the ranks, unless they are already synchronised."""
        if self._group is None or self.is_synchronised:
            return
        # `self.layers` will not do here, because it includes the layers of other pipeline stages.
        layers = (m for m in self._model.modules() if isinstance(m, compat.BatchNorm))
        buffers = [b for layer in layers if layer.training for b in layer.buffers(recurse=False)]
        if not buffers:
            return
        flat = torch.cat([buffer.detach().flatten().double() for buffer in buffers])
        dist.all_reduce(flat, group=self._group)
        means = (flat / self._group.size()).split([buffer.numel() for buffer in buffers])
        for buffer, mean in zip(buffers, means, strict=True):
            if not buffer.is_floating_point():  # The count of batches is an integer.
                mean = mean.ceil()
            buffer.detach().copy_(mean.view_as(buffer))
