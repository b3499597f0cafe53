"""Says what each of PyTorch's losses divides by when it takes its mean.

Each function takes the arguments of the loss in `torch.nn.functional` that has its name in
`LOSS_COUNTS`. PyTorch passes the tensors that are compared by position, and the rest by keyword.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oarlock.distributed.scalars import Scalar


def _scored_labels(input: Tensor, target: Tensor, **options: Any) -> Scalar:
    """Returns the number of labels that are not ignored, or the sum of their classes' weights."""
    if target.is_floating_point():  # The targets are probabilities.
        return _rows_of_classes(input)
    is_scored = target != options["ignore_index"]
    weight = options.get("weight")
    if weight is None:
        return is_scored.sum()
    return (weight.detach()[target.long() * is_scored] * is_scored).sum(dtype=torch.float64)


def _rows_of_classes(input: Tensor, *_: object, **__: object) -> int:
    return input.numel() // max(input.shape[min(1, input.ndim - 1)], 1)


def _rows_of_features(*tensors: Tensor, **_: object) -> int:
    return max(tensor.shape[:-1].numel() for tensor in tensors[:2])


def _elements(*tensors: Tensor, **_: object) -> int:
    return torch.broadcast_tensors(*tensors[:2])[0].numel()


def _weighted_elements(input: Tensor, target: Tensor, **options: Any) -> Scalar:
    weight = options.get("weight")
    return _elements(input, target) if weight is None else weight.sum(dtype=torch.float64)


def _divergences(input: Tensor, target: Tensor, **options: Any) -> int:
    is_by_row = options["reduction"] == "batchmean" and input.ndim > 0
    return len(input) if is_by_row else _elements(input, target)


LOSS_COUNTS: dict[str, Callable[..., Scalar]] = {
    "cross_entropy": _scored_labels,
    "nll_loss": _scored_labels,
    "kl_div": _divergences,
    "mse_loss": _weighted_elements,
    "l1_loss": _weighted_elements,
    **dict.fromkeys(("binary_cross_entropy", "binary_cross_entropy_with_logits"), _elements),
    **dict.fromkeys(("smooth_l1_loss", "huber_loss", "soft_margin_loss"), _elements),
    **dict.fromkeys(("poisson_nll_loss", "gaussian_nll_loss"), _elements),
    **dict.fromkeys(("hinge_embedding_loss", "margin_ranking_loss"), _elements),
    **dict.fromkeys(("cosine_embedding_loss", "triplet_margin_loss"), _rows_of_features),
    **dict.fromkeys(("multi_margin_loss", "multilabel_margin_loss"), _rows_of_classes),
    "multilabel_soft_margin_loss": _rows_of_classes,
}


def zero_if_empty(mean: Tensor, count: Scalar) -> Tensor:
    """Returns the mean, or 0 in place of the NaN that a count of zero has made of it."""
    return _ZeroIfEmpty.apply(mean, count == 0)


class _ZeroIfEmpty(torch.autograd.Function):
    """Does what `torch.where` would, but saves no tensor.

    A recomputation does not call it, and has to save the same tensors as the first run did.
    """

    @staticmethod
    def forward(mean: Tensor, is_empty: Tensor | bool) -> Tensor:
        return mean.masked_fill(is_empty, 0) if isinstance(is_empty, Tensor) else mean.new_zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: object, output: object) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
