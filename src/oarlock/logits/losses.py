"""Computes `F.cross_entropy` of `LazyLogits` from the output layer's input, on the scored rows."""

from typing import Any

import torch
from torch import Tensor

from oarlock import compat
from oarlock.compat import interception, subclasses
from oarlock.logits import buffers, chunked, kernels
from oarlock.logits.chunked import OutputLayer
from oarlock.logits.kernels import Classes
from oarlock.logits.lazy import LazyLogits, OutputLayerFunction


def can_fuse(logits: Tensor, target: Tensor, weight: Tensor | None, smoothing: float) -> bool:
    """Returns whether `fused_losses` takes these arguments of `F.cross_entropy`."""
    if not isinstance(logits, LazyLogits) or logits.buffer.call.is_computed or logits.ndim < 2:
        return False
    if interception.is_in_function_transform() or torch.compiler.is_compiling():
        return False
    if subclasses.is_in_checkpoint():  # By its second run, the logits may have been computed.
        return False
    has_labels = target.dtype == torch.long and target.device == logits.device
    if not has_labels or target.shape != logits.shape[:1] + logits.shape[2:]:
        return False
    if not 0 <= smoothing <= 1 or (weight is not None and (smoothing or weight.requires_grad)):
        return False
    needs_grad = torch.is_grad_enabled() and logits.requires_grad
    if needs_grad and not subclasses.is_made_from(logits, OutputLayerFunction):
        return False
    return buffers.class_dim(logits, logits.buffer) == 1


def fused_losses(
    logits: Any,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    classes: Classes,
    is_summed: bool,
) -> Tensor:
    """Returns the loss of each label, or the sum of those, in at least fp32."""
    call = logits.buffer.call
    all_rows, own = buffers.selection_of(logits, logits.buffer, 1)
    # The host has to wait for the device here, to learn how many rows there are.
    scored = (target != ignore_index).flatten().nonzero().squeeze(1)
    labels = target.flatten()[scored]
    dtype = torch.promote_types(logits.dtype, torch.float32)
    weights = torch.ones_like(labels, dtype=dtype) if weight is None else weight[labels].to(dtype)

    def of_own_classes(tensor: Any) -> Any:
        is_whole = tensor is None or len(tensor) == len(own)
        return tensor if is_whole else tensor[own.start : own.stop]

    with torch.set_grad_enabled(torch.is_grad_enabled() and logits.requires_grad):
        own_weight, bias, matrix = map(of_own_classes, (call.weight, call.bias, call.matrix))
        layer = OutputLayer(own_weight, bias, matrix, classes)
        hidden = call.hidden.index_select(0, all_rows.flatten()[scored])
        compute = chunked.summed_losses if is_summed else chunked.row_losses
        losses = compute(hidden, labels, weights, layer)
        if losses.requires_grad:
            losses = _ThroughLogitsIfWatched.apply(losses, logits, scored, labels, weights, classes)
    if is_summed:
        return losses
    return losses.new_zeros(target.numel()).index_copy(0, scored, losses).view_as(target).clone()


def mean_divisor(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """Returns what `F.cross_entropy` divides the sum of its losses by."""
    is_scored = target != ignore_index
    return (is_scored if weight is None else weight[target * is_scored] * is_scored).sum()


def mean_of(total: Tensor, divisor: Tensor) -> Tensor:
    """Divides as PyTorch does: rows that are all ignored give NaN, with a gradient of zeros."""
    is_empty = divisor == 0
    return (total / divisor.masked_fill(is_empty, 1)).masked_fill(is_empty, torch.nan)


def loss_dtype(logits: Tensor) -> torch.dtype:
    """Returns the dtype of `F.cross_entropy` of these logits."""
    is_autocast = not logits.is_meta and torch.is_autocast_enabled(logits.device.type)
    return torch.promote_types(logits.dtype, torch.float32) if is_autocast else logits.dtype


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    if (size_average, reduce) != (None, None) or reduction not in ("none", "sum", "mean"):
        return NotImplemented
    if not can_fuse(input, target, weight, label_smoothing):
        return NotImplemented
    if weight is not None and weight.shape != input.shape[1:2]:
        return NotImplemented
    classes = Classes(input.shape[1], label_smoothing)
    losses = fused_losses(input, target, weight, ignore_index, classes, reduction != "none")
    if reduction == "mean":
        losses = mean_of(losses, mean_divisor(target, weight, ignore_index))
    return losses.to(loss_dtype(input))


class _ThroughLogitsIfWatched(torch.autograd.Function):
    """Passes the losses on. Their gradient takes the ordinary way if anyone waits for it there.

    The user's code may ask for the gradient of the logits after it has computed the loss.
    """

    @staticmethod
    def forward(
        ctx: Any,
        losses: Tensor,
        logits: LazyLogits,
        scored: Tensor,
        labels: Tensor,
        weights: Tensor,
        classes: Classes,
    ) -> Tensor:
        ctx.save_for_backward(scored, labels, weights)
        ctx.logits = logits  # A hook on saved tensors, as for offloading, would compute them.
        ctx.classes = classes
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        scored, labels, weights = ctx.saved_tensors
        logits = ctx.logits
        if not compat.may_run_backward_again():
            ctx.logits = None
        if not logits.buffer.call.is_watched:
            return gradient, None, None, None, None, None
        weights = chunked.gradient_weights(gradient, weights, ctx.classes)
        rows = logits.movedim(1, -1).flatten(0, -2)
        _, of_scored = kernels.cross_entropy(rows[scored], labels, weights, ctx.classes)
        of_rows = of_scored.new_zeros(rows.shape).index_copy(0, scored, of_scored)
        of_logits = of_rows.view(logits.movedim(1, -1).shape).movedim(-1, 1)
        return None, of_logits, None, None, None, None


LazyLogits.cross_entropy = staticmethod(_cross_entropy)
