"""Rules for losses, which leave the tokens and the vocabulary split until only a sum is left."""

from typing import Any

import torch
from torch import Tensor

from oarlock.distributed.collectives import all_reduce
from oarlock.logits.kernels import Classes
from oarlock.logits.lazy import LazyLogits
from oarlock.logits.losses import can_fuse, fused_losses, loss_dtype, mean_divisor, mean_of
from oarlock.split import layouts
from oarlock.split.alignment import align, layout_for
from oarlock.split.dispatch import Function, rule
from oarlock.split.rules.pointwise import pointwise
from oarlock.split.rules.reductions import shifted_by_largest
from oarlock.split.tensor import SplitTensor, local_part, splits_of, whole, wrap


@rule(
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
)
def _elementwise_loss(
    function: Function, input: Tensor, target: Tensor, *, reduction: str = "mean", **options: Any
) -> Any:
    uses_old_options = any(options.get(key) is not None for key in ("size_average", "reduce"))
    divides_by_weights = function.__name__ != "kl_div" and "entropy" not in function.__name__
    if uses_old_options or (divides_by_weights and options.get("weight") is not None):
        return NotImplemented
    if not isinstance(reduction, str) or input.shape != target.shape:
        return NotImplemented
    losses = pointwise(function, input, target, reduction="none", **options)
    if reduction == "batchmean":
        return losses.sum() / len(input)
    return losses if reduction == "none" else getattr(losses, reduction)()


@rule("cross_entropy", "nll_loss")
def _class_loss(
    function: Function,
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    **smoothing: float,
) -> Any:
    has_indices = not target.is_floating_point()
    expected = input.shape[:1] + input.shape[2:] if has_indices else input.shape
    if input.ndim < 2 or target.shape != expected or (size_average, reduce) != (None, None):
        return NotImplemented
    if reduction not in ("none", "sum", "mean"):
        return NotImplemented
    weight = None if weight is None else whole(weight)
    epsilon = smoothing.get("label_smoothing", 0.0)
    is_logits = function.__name__ == "cross_entropy"
    if is_logits and has_indices:
        fused = _fused_losses(input, target, weight, ignore_index, epsilon, reduction != "none")
        if fused is not None and reduction == "mean":
            fused = mean_of(fused, mean_divisor(whole(target), weight, ignore_index))
        if fused is not None:
            return fused.to(loss_dtype(input))
    if 1 in layouts.split_dims(splits_of(input)):
        losses = _over_split_classes(input, target, weight, ignore_index, epsilon, is_logits)
    else:
        labels = [0, *range(2, input.ndim)]
        with_classes = [0, None, *labels[1:]]
        operands = [(input, with_classes), (target, labels if has_indices else with_classes)]
        parts, choices = align(operands)
        local = function(*parts, weight, ignore_index=ignore_index, reduction="none", **smoothing)
        losses = wrap(local, layout_for(choices, labels))
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    if not has_indices:
        return losses.mean()
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    return mean_of(total, mean_divisor(whole(target), weight, ignore_index)).to(losses.dtype)


def _fused_losses(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    is_summed: bool,
) -> Tensor | None:
    """Returns the losses or their sum without computing whole logits, if those are still lazy."""
    if not isinstance(input, SplitTensor) or not isinstance(input.local, LazyLogits):
        return None
    classes = Classes(input.shape[1], smoothing)
    for axis, dim, owners in input.splits:
        if dim == 1:
            counts = layouts.counts_of(owners, axis.size)
            if classes.group.size > 1 or min(counts) < 2 or bytes(sorted(owners)) != owners:
                return None
            classes = classes._replace(group=axis, first=sum(counts[: axis.rank]))
    of_rows = tuple(s.moved(max(s.dim - 1, 0)) for s in input.splits if s.dim != 1)
    labels = local_part(target, of_rows)
    if not can_fuse(input.local, labels, weight, smoothing):
        return None
    losses = fused_losses(input.local, labels, weight, ignore_index, classes, is_summed)
    if not is_summed:
        return wrap(losses, of_rows)
    for split in of_rows:
        losses = all_reduce(losses, split.axis)
    return losses


def _over_split_classes(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    is_logits: bool,
) -> Tensor:
    """Returns each row's loss. For class indices, the ranks exchange three numbers for each row."""
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    dtype = loss_dtype(input)
    classes = input.shape[1]
    normaliser: Any = 0
    if is_logits:
        values, _ = shifted_by_largest(values, 1)
        normaliser = values.exp().sum(1, True).log()
    by_class = 1 if weight is None else weight.view(-1, *[1] * (input.ndim - 2))
    if target.is_floating_point():
        target = target * (1 - smoothing) + smoothing / classes
        return ((normaliser - values) * target * by_class).sum(1).to(dtype)
    is_scored = target != ignore_index
    target = (target * is_scored).long()
    losses = (normaliser - values.gather(1, target.unsqueeze(1))).squeeze(1)
    if weight is not None:
        losses = losses * weight[target]
    if smoothing:
        uniform = ((normaliser - values) * by_class).sum(1) / classes
        losses = losses * (1 - smoothing) + uniform * smoothing
    return losses.masked_fill(~is_scored, 0).to(dtype)
