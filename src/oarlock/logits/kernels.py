"""Turns a chunk of logits into each row's cross-entropy, and the gradient of their weighted sum.

`cross_entropy` can be compiled and differentiated. `cross_entropy_in_place` is its eager form,
which needs no memory beyond the logits. Both also serve a vocabulary that is split between ranks.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from oarlock.cpu import tiled_loss
from oarlock.distributed.collectives import GroupInfo, all_gather


class Classes(NamedTuple):
    """The classes of a cross-entropy, of which this rank may have the logits of only some.

    Attributes:
        total: The number of classes on all ranks together.
        smoothing: The share of each label that is spread over all the classes.
        group: The ranks that divide the classes among themselves.
        first: This rank's first class.
    """

    total: int
    smoothing: float = 0.0
    group: GroupInfo = GroupInfo()
    first: int = 0


Kernel = Callable[[Tensor, Tensor, Tensor, Classes], tuple[Tensor, Tensor]]
"""Takes logits, and a label and a weight for each row. It returns the losses and the gradient."""


def cross_entropy(
    logits: Tensor, labels: Tensor, weights: Tensor, classes: Classes
) -> tuple[Tensor, Tensor]:
    """Returns each row's loss, and the gradient of the sum of the losses times `weights`."""
    upcast = logits.to(weights.dtype)
    targets, is_local = _find_targets(labels, logits.shape[1], classes)
    row_max = upcast.detach().amax(1, keepdim=True)
    exps = (upcast - row_max).exp()
    local_logsumexp = exps.sum(1, keepdim=True).log() + row_max
    expected = _expected_logit(upcast, targets, is_local, classes, weights.dtype)
    logsumexp, expected = _over_all_classes(local_logsumexp, expected, classes.group)
    is_target = (torch.arange(logits.shape[1], device=logits.device) == targets) & is_local
    wanted = is_target.to(upcast.dtype) * (1 - classes.smoothing)
    wanted = wanted + classes.smoothing / classes.total
    gradient = (exps * (row_max - logsumexp).exp() - wanted) * weights.unsqueeze(1)
    return (logsumexp - expected).squeeze(1), gradient.to(logits.dtype)


def cross_entropy_in_place(
    logits: Tensor, labels: Tensor, weights: Tensor, classes: Classes
) -> tuple[Tensor, Tensor]:
    """Does what `cross_entropy` does, and writes the gradient over the logits."""
    targets, is_local = _find_targets(labels, logits.shape[1], classes)
    weights = weights.unsqueeze(1)
    expected = _expected_logit(logits, targets, is_local, classes, weights.dtype)
    offsets = weights * is_local * (classes.smoothing - 1)
    if classes.group.size == 1:
        logsumexp = _softmax_in_place(logits, weights, targets, offsets)
    else:
        upcast = logits.to(weights.dtype)
        local_logsumexp = _softmax_in_place(upcast, weights, targets, torch.zeros_like(offsets))
        logsumexp, expected = _over_all_classes(local_logsumexp, expected, classes.group)
        # That was the softmax over this rank's classes, which is rescaled to all classes.
        upcast.mul_((local_logsumexp - logsumexp).exp()).scatter_add_(1, targets, offsets)
        if upcast is not logits:
            logits.copy_(upcast)
    if classes.smoothing:
        logits.sub_(weights * (classes.smoothing / classes.total))
    return (logsumexp - expected).squeeze(1), logits


def _find_targets(labels: Tensor, columns: int, classes: Classes) -> tuple[Tensor, Tensor]:
    """Returns the column of each row's label, and whether this rank has that column."""
    labels = labels.unsqueeze(1)
    targets = labels - classes.first
    is_local = (targets >= 0) & (targets < columns)
    # A label that no rank has stays out of range, so that `gather` fails on it.
    is_invalid = (labels < 0) | (labels >= classes.total)
    return torch.where(is_local | is_invalid, targets, 0), is_local


def _expected_logit(
    logits: Tensor, targets: Tensor, is_local: Tensor, classes: Classes, dtype: torch.dtype
) -> Tensor:
    """Returns this rank's part of each row's mean logit under the smoothed label."""
    of_label = torch.where(is_local, logits.gather(1, targets).to(dtype), 0)
    if not classes.smoothing:
        return of_label
    mean = logits.sum(1, keepdim=True, dtype=dtype) / classes.total
    return of_label * (1 - classes.smoothing) + mean * classes.smoothing


def _over_all_classes(
    logsumexp: Tensor, expected: Tensor, group: GroupInfo
) -> tuple[Tensor, Tensor]:
    """Combines the two numbers that each rank has for each row."""
    if group.size == 1:
        return logsumexp, expected
    by_rank = all_gather(torch.stack([logsumexp, expected]).unsqueeze(0), 0, group)
    return by_rank[:, 0].logsumexp(0), by_rank[:, 1].sum(0)


def _softmax_in_place(logits: Tensor, weights: Tensor, targets: Tensor, offsets: Tensor) -> Tensor:
    """Overwrites each row with its softmax times its weight, and returns its log-sum-exp.

    It also adds each row's offset at the row's target. On a CPU it works tile by tile.
    """
    is_tiled = tiled_loss.applies_to(logits)
    rows = tiled_loss.rows_in_tile(logits) if is_tiled else len(logits)
    tiles = [tensor.split(rows) for tensor in (logits, weights, targets, offsets)]
    row_maxes = []
    sum_exps = []
    for tile, weight, target, offset in zip(*tiles, strict=True):
        upcast = tile.to(weights.dtype)
        row_maxes.append(upcast.amax(1, keepdim=True))
        upcast.sub_(row_maxes[-1])
        exps = tiled_loss.exp_(upcast) if is_tiled else upcast.exp_()
        sum_exps.append(exps.sum(1, keepdim=True))
        exps.mul_(weight / sum_exps[-1]).scatter_add_(1, target, offset)
        if upcast is not tile:
            tile.copy_(upcast)
    return torch.cat(sum_exps).log() + torch.cat(row_maxes)
