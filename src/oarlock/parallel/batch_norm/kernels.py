"""Computes batch norm over the rows of several ranks, and over groups of rows.

Both are built from PyTorch's fused kernels, and keep no more for the backward pass than the plain
layer does: the input, and a few values for each channel.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock import compat
from oarlock.distributed import scalars
from oarlock.distributed.collectives import GroupInfo, all_gather, all_reduce
from oarlock.errors import OarlockError
from oarlock.parallel.batch_norm.calls import NormCall

Axes = tuple[GroupInfo, ...]
"""The process groups of the axes over which the rows are spread."""

_aten = torch.ops.aten
# On a CPU, a call for each group of this size costs less than the copies that one call needs.
_MIN_ELEMENTS_FOR_OWN_CALL = 2**14


def locally(call: NormCall) -> Tensor:
    """Normalises by the statistics of the input alone, with the kernel that PyTorch would pick."""
    x, running_mean, running_var, weight, bias, momentum, eps = call
    uses_cudnn = torch.backends.cudnn.enabled
    return _aten.batch_norm(
        x, weight, bias, running_mean, running_var, True, momentum, eps, uses_cudnn
    )


def across_ranks(call: NormCall, axes: Axes, tag: int = 0, is_dummy: bool = False) -> Tensor:
    """Normalises by the statistics of all ranks' inputs, which may differ in size.

    Args:
        call: This rank's arguments.
        axes: The ranks that take part. Without any, this is plain batch norm.
        tag: Identifies the calling layer, which must be the same on all ranks. 0 means unknown.
        is_dummy: Whether this rank's input is left out of the statistics.
    """
    if not axes:
        return locally(call)
    x = call.input
    if not x.is_contiguous() and not _is_channels_last(x):
        x = x.contiguous()  # The kernels are slow on other layouts.
    with torch.no_grad():
        count, mean, variance = _gather_statistics(x.detach(), axes, tag, is_dummy)
        if call.running_mean is not None and call.running_var is not None:
            rate = count.clamp(max=1) * call.momentum  # An empty batch changes nothing.
            unbiased = variance * count / (count - 1).clamp(min=1)
            _move_towards(call.running_mean, mean, rate)
            _move_towards(call.running_var, unbiased, rate)
    weight = None if call.weight is None else call.weight.to(mean.dtype)
    bias = None if call.bias is None else call.bias.to(mean.dtype)
    return _Normalise.apply(x, weight, bias, count, mean, variance, call.eps, axes)


def in_groups(call: NormCall, groups: int) -> Tensor:
    """Normalises each of `groups` equal runs of rows by its own statistics.

    The running statistics move towards the mean over the groups.
    """
    if groups == 1:
        return across_ranks(call, ())
    x = call.input
    # With a momentum of 1, these become the groups' means and unbiased variances.
    means = None if call.running_mean is None else call.running_mean.repeat(groups, 1)
    variances = None if call.running_var is None else call.running_var.repeat(groups, 1)
    by_group = NormCall(x, means, variances, call.weight, call.bias, 1.0, call.eps)
    is_eager_cpu = x.is_cpu and not torch.compiler.is_compiling()
    if is_eager_cpu and x.numel() >= groups * _MIN_ELEMENTS_FOR_OWN_CALL:
        y = _group_by_group(by_group, groups)
    else:
        y = _all_groups_at_once(by_group, groups)
    for running, values in ((call.running_mean, means), (call.running_var, variances)):
        if running is not None and values is not None:
            running.lerp_(values.mean(0), call.momentum)
    return y


def _group_by_group(call: NormCall, groups: int) -> Tensor:
    """Makes a call for each group. The running statistics in `call` have a row for each."""
    x, means, variances, *shared = call
    outputs = []
    for number, rows in enumerate(x.chunk(groups)):
        mean = None if means is None else means[number]
        variance = None if variances is None else variances[number]
        outputs.append(locally(NormCall._make([rows, mean, variance, *shared])))
    return torch.cat(outputs)


def _all_groups_at_once(call: NormCall, groups: int) -> Tensor:
    """Does what `_group_by_group` does in one call, by giving each group channels of its own."""
    x = call.input
    channels = x.shape[1]
    is_channels_last = _is_channels_last(x)
    rows = x.movedim(1, -1).flatten(0, -2) if is_channels_last else x
    folded = NormCall(
        rows.unflatten(0, (groups, -1)).transpose(0, 1).flatten(1, 2),
        None if call.running_mean is None else call.running_mean.view(-1),
        None if call.running_var is None else call.running_var.view(-1),
        None if call.weight is None else call.weight.repeat(groups),
        None if call.bias is None else call.bias.repeat(groups),
        call.momentum,
        call.eps,
    )
    y = across_ranks(folded, ())
    y = y.unflatten(1, (groups, channels)).transpose(0, 1).flatten(0, 1)
    if is_channels_last:
        return y.view(x.shape[0], *x.shape[2:], channels).movedim(-1, 1)
    return y


def without_mixing(call: NormCall) -> Tensor:
    """Stands in for batch norm, and keeps activations at a sound scale without mixing any rows.

    Each position is divided by the root mean square of its channels, which counts as a constant.
    """
    x = call.input
    dtype = torch.promote_types(x.dtype, torch.float32)
    norm = torch.linalg.vector_norm(x.detach(), dim=1, keepdim=True, dtype=dtype)
    # The added constant is large, so that values near zero do not magnify rounding errors.
    scaled = x * (norm.square() / x.shape[1] + 0.01).rsqrt().to(x.dtype)
    if call.weight is not None:
        scaled = scaled * _per_channel(call.weight, x).to(x.dtype)
    if call.bias is not None:
        scaled = scaled + _per_channel(call.bias, x).to(x.dtype)
    return scaled


def differentiable_statistics(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each channel's count, mean and variance over all ranks, within autograd's graph."""
    local_variance, local_mean = torch.var_mean(x, _other_dims(x), correction=0)
    local_count = torch.full_like(local_mean, x.numel() // x.shape[1])
    local = torch.stack([local_count, local_mean, local_variance])
    local = torch.where(local_count > 0, local, 0)  # A rank without samples has a mean of NaN.
    counts, means, variances = _gather(local, axes).unbind(1)
    return _merge(counts.detach(), means, variances)


def _gather_statistics(
    x: Tensor, axes: Axes, tag: int, is_dummy: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each channel's count, mean and variance over all ranks, outside autograd's graph."""
    local_mean, local_variance = _local_statistics(x)
    local_count = torch.full_like(local_mean, 0 if is_dummy else x.numel() // x.shape[1])
    local = torch.stack([local_count, local_mean, local_variance, torch.full_like(local_mean, tag)])
    counts, means, variances, tags = _gather(local, axes).unbind(1)
    if tag and scalars.is_free_to_read(x.device):
        if not set(tags[:, 0].tolist()) <= {0, tag}:
            raise OarlockError(
                "The ranks have reached different batch norm layers. Batch norm takes its "
                "statistics from all ranks, so they must all call the same layers in the same "
                "order. Set layout_independent=false to give each rank its own statistics."
            )
    elif tag:
        # Raising would have to wait for the device. NaN at least keeps the update from being made.
        means = means.masked_fill((tags != tag) & (tags != 0), torch.nan)
    return _merge(counts, means, variances)


def _local_statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each channel's mean and variance in at least fp32, or zeros if there are no rows."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    if x.numel() == 0:
        return x.new_zeros(x.shape[1], dtype=dtype), x.new_zeros(x.shape[1], dtype=dtype)
    if not _is_plain(x):
        # The fused kernel cannot be traced, because it has no form for the meta device.
        variance, mean = torch.var_mean(x.to(dtype), _other_dims(x), correction=0)
        return mean, variance
    # On a CPU, the kernel's results have the dtype of the running statistics, if it is given any.
    unused = None if x.dtype == dtype else x.new_zeros(x.shape[1], dtype=dtype)
    return torch.batch_norm_update_stats(x, unused, unused, 0.0)


def _merge(counts: Tensor, means: Tensor, variances: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Merges the ranks' statistics. Sums of squares would lose precision by cancelling."""
    count = counts.sum(0)
    weights = counts / count.clamp(min=1)
    mean = (weights * means).sum(0)
    variance = (weights * (variances + (means - mean).square())).sum(0)
    return count, mean, variance


class _Normalise(torch.autograd.Function):
    """Normalises by all ranks' statistics. Its backward pass includes the path through them."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        count: Tensor,
        mean: Tensor,
        variance: Tensor,
        eps: float,
        axes: Axes,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, count, mean, variance)
        ctx.eps = eps
        ctx.axes = axes
        return _apply_statistics(x, weight, bias, mean, variance, eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, count, mean, variance = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        # Gradients are enabled here under `create_graph=True`.
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            of_x, of_weight, of_bias = _differentiable_backward(
                gradient, x, weight, ctx.eps, ctx.axes
            )
        else:
            inverse_std = (variance + ctx.eps).rsqrt()
            of_weight, of_bias = _local_sums(gradient, x, mean, inverse_std)
            of_x = None
            if wants_x:
                scale = inverse_std if weight is None else inverse_std * weight
                # The product has to come first. Compiled code would sum the bare stack in place,
                # in the memory of this rank's own gradients.
                terms = torch.stack([of_weight, of_bias]) * (-scale / count)
                slope, shift = _sum(terms, ctx.axes).unbind()
                of_x = _apply_statistics(x, slope, shift, mean, variance, ctx.eps)
                of_x = of_x.addcmul_(gradient, _per_channel(scale, x))
        of_parameters = (of_weight if wants_weight else None, of_bias if wants_bias else None)
        return of_x, *of_parameters, None, None, None, None, None


def _apply_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, var: Tensor, eps: float
) -> Tensor:
    if x.numel() == 0:
        return torch.empty_like(x)
    return torch.native_batch_norm(x, weight, bias, mean, var, False, 0.0, eps)[0]


def _local_sums(
    gradient: Tensor, x: Tensor, mean: Tensor, inverse_std: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns this rank's gradients of the weight and of the bias."""
    if x.numel() == 0:
        return torch.zeros_like(mean), torch.zeros_like(mean)
    if x.is_contiguous():
        gradient = gradient.contiguous()
    # These two do not depend on the weight, so any tensor of its shape and dtype stands in for it.
    _, of_weight, of_bias = _aten.native_batch_norm_backward(
        gradient, x, mean, None, None, mean, inverse_std, True, 0.0, [False, True, True]
    )
    return of_weight, of_bias


def _differentiable_backward(
    gradient: Tensor, x: Tensor, weight: Tensor | None, eps: float, axes: Axes
) -> tuple[Tensor | None, Tensor, Tensor]:
    """Returns the gradients of the input, the weight and the bias, within autograd's graph."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    upcast = x.to(dtype)
    gradient = gradient.to(dtype)
    count, mean, variance = differentiable_statistics(upcast, axes)
    inverse_std = (variance + eps).rsqrt()
    normalised = (upcast - _per_channel(mean, x)) * _per_channel(inverse_std, x)
    of_weight = (gradient * normalised).sum(_other_dims(x))
    of_bias = gradient.sum(_other_dims(x))
    slope, shift = (_sum(torch.stack([of_weight, of_bias]), axes) / count).unbind()
    centred = gradient - normalised * _per_channel(slope, x) - _per_channel(shift, x)
    scale = inverse_std if weight is None else inverse_std * weight
    return (centred * _per_channel(scale, x)).to(x.dtype), of_weight, of_bias


def _move_towards(running: Tensor, value: Tensor, rate: Tensor) -> None:
    running.lerp_(value.to(running.dtype), rate.to(running.dtype))


def _gather(local: Tensor, axes: Axes) -> Tensor:
    """Stacks all ranks' tensors along a new first dimension."""
    gathered = local[None]
    for group in axes:
        if _is_plain(local):
            own = gathered
            gathered = own.new_empty(group.size * len(own), *local.shape)
            compat.all_gather_into(gathered, own, compat.process_group(group.name))
        else:
            gathered = all_gather(gathered, 0, group)
    return gathered


def _sum(local: Tensor, axes: Axes) -> Tensor:
    """Returns the sum of all ranks' tensors. It may overwrite `local`."""
    for group in axes:
        if _is_plain(local):
            dist.all_reduce(local, group=compat.process_group(group.name))
        else:
            local = all_reduce(local, group)
    return local


def _is_plain(x: Tensor) -> bool:
    """Returns whether a tensor has values, and neither autograd nor the compiler follows it.

    Such a tensor can do without the differentiable collectives, which take far longer to call.
    """
    return not torch.compiler.is_compiling() and type(x) is Tensor and not x.requires_grad


def _is_channels_last(x: Tensor) -> bool:
    return not x.is_contiguous() and x.movedim(1, -1).is_contiguous()


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Returns a value for each channel, in the shape that broadcasts against `x`."""
    return values.view(-1, *[1] * (x.ndim - 2))
