"""Batch norm under `layout_independent: false`, where each pass has its own statistics.

With `sync_batch_norm`, a layer normalises by the statistics of one pass of each rank. Without it,
each rank uses its own samples, and the running statistics are averaged after each step. Either way,
all ranks end a step with the same running statistics.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oarlock import compat
from oarlock.distributed.collectives import GroupInfo
from oarlock.parallel.batch_norm.calls import NormCall
from oarlock.parallel.batch_norm.kernels import differentiable_statistics


def synchronised(group: GroupInfo, call: NormCall) -> Tensor:
    """Normalises by the statistics of all ranks in `group`.

    `kernels.across_ranks` is faster, but rounds differently, which would change resumed runs.
    """
    input, running_mean, running_var, weight, bias, momentum, eps = call
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    count, mean, variance = differentiable_statistics(x, (group,))
    if running_mean is not None and running_var is not None:
        unbiased = variance.detach() * count / (count - 1).clamp(min=1)
        running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
        running_var.lerp_(unbiased.to(running_var.dtype), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    shape = (-1, *[1] * (x.ndim - 2))
    return torch.addcmul(shift.view(shape), x, scale.view(shape)).to(input.dtype)


def average_running_statistics(model: nn.Module, group: dist.ProcessGroup) -> None:
    """Averages over the ranks the buffers of this rank's layers that are in training mode."""
    layers = (m for m in model.modules() if isinstance(m, compat.BatchNorm))
    buffers = [b for layer in layers if layer.training for b in layer.buffers(recurse=False)]
    if not buffers:
        return
    flat = torch.cat([buffer.detach().flatten().double() for buffer in buffers])
    dist.all_reduce(flat, group=group)
    means = (flat / group.size()).split([buffer.numel() for buffer in buffers])
    for buffer, mean in zip(buffers, means, strict=True):
        if not buffer.is_floating_point():  # The count of batches is an integer.
            mean = mean.ceil()
        buffer.detach().copy_(mean.view_as(buffer))
