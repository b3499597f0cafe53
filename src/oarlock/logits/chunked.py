"""Runs an output layer and its cross-entropy on the scored rows, a chunk at a time.

A kernel turns each chunk of logits into its losses and its gradient, and that gradient is at once
multiplied out into the gradients of the input and the weight.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock import compat
from oarlock.cpu import tiled_loss
from oarlock.cpu.upcast import needs_upcast
from oarlock.distributed.collectives import all_reduce
from oarlock.logits import kernels
from oarlock.logits.kernels import Classes, Kernel

_CHUNK_LOGITS = 2**27  # This many are enough to keep a GPU busy.
_MIN_CHUNK_ROWS = 256  # With fewer, the products wait for the weights to be read from memory.

Gradients = list[Tensor | None]


class OutputLayer(NamedTuple):
    """An output layer, and how to compute it.

    Attributes:
        weight: The weight, with a row for each of this rank's classes.
        bias: The bias, if there is one.
        matrix: The weight's values in the dtype of the logits. No gradient goes through it.
        classes: The classes.
        kernel: What turns a chunk's logits into its losses and its gradient.
        chunk: The most rows whose logits exist at one time, or None for what suits the device.
    """

    weight: Tensor
    bias: Tensor | None
    matrix: Tensor
    classes: Classes
    kernel: Kernel = kernels.cross_entropy_in_place
    chunk: int | None = None


def logits_dtype(weight: Tensor) -> torch.dtype:
    """Returns the dtype that a linear layer with this weight would give now."""
    device_type = weight.device.type
    is_autocast = not weight.is_meta and torch.is_autocast_enabled(device_type)
    if is_autocast and weight.dtype != torch.float64:
        return torch.get_autocast_dtype(device_type)
    return weight.dtype


def summed_losses(hidden: Tensor, labels: Tensor, weights: Tensor, layer: OutputLayer) -> Tensor:
    """Returns the sum of the rows' losses times their `weights`, which are at least fp32."""
    inputs = (hidden, layer.weight, layer.bias)
    needs_grad = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in inputs]
    return _ChunkedLoss.apply(*inputs, labels, weights, layer, needs_grad)


def row_losses(hidden: Tensor, labels: Tensor, weights: Tensor, layer: OutputLayer) -> Tensor:
    """Returns each row's loss times its weight. The backward pass computes the logits again."""
    return _ChunkedLoss.apply(hidden, layer.weight, layer.bias, labels, weights, layer, None)


def gradient_weights(gradient: Tensor, weights: Tensor, classes: Classes) -> Tensor:
    """Returns the weight of each row's loss in a backward pass that has brought `gradient`."""
    return _from_all_ranks(gradient, classes) * weights


def _from_all_ranks(gradient: Tensor, classes: Classes) -> Tensor:
    """Sums a loss's gradient over the ranks, because this rank's logits are part of each's loss."""
    return all_reduce(gradient, classes.group) if classes.group.size > 1 else gradient


class _ChunkedLoss(torch.autograd.Function):
    """Computes the losses chunk by chunk.

    The gradients of their sum are known up to a scalar factor. So those that `ahead` asks for are
    made while a chunk's logits are at hand, and the backward pass only multiplies them. If `ahead`
    is None, the result has each row's loss.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        weights: Tensor,
        layer: OutputLayer,
        ahead: list[bool] | None,
    ) -> Tensor:
        losses, gradients = _run_chunks(hidden, labels, weights, layer, ahead or [False] * 3)
        ctx.save_for_backward(hidden, weight, bias, labels, weights, *gradients)
        ctx.set_materialize_grads(False)
        ctx.options = layer.matrix.dtype, layer.classes, layer.kernel, layer.chunk
        ctx.is_summed = ahead is not None
        return (losses * weights).sum() if ctx.is_summed else losses * weights

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 7
        hidden, weight, bias, labels, weights, *gradients = ctx.saved_tensors
        dtype, classes, kernel, chunk = ctx.options
        if torch.is_grad_enabled():  # The gradients will be differentiated.
            weights = gradient_weights(gradient, weights, classes)
            gradients = _whole_gradients(hidden, weight, bias, labels, weights, classes, dtype)
        elif ctx.is_summed:
            factor = _from_all_ranks(gradient, classes)
            scale = Tensor.mul if compat.may_run_backward_again() else Tensor.mul_
            gradients = [x if x is None else scale(x.to(factor.dtype), factor) for x in gradients]
        else:
            weights = gradient_weights(gradient, weights, classes)
            layer = OutputLayer(weight, bias, weight.to(dtype), classes, kernel, chunk)
            gradients = _run_chunks(hidden, labels, weights, layer, ctx.needs_input_grad[:3])[1]
        return *gradients, None, None, None, None


def _run_chunks(
    hidden: Tensor, labels: Tensor, weights: Tensor, layer: OutputLayer, needs_grad: Any
) -> tuple[Tensor, Gradients]:
    """Returns each row's loss, and the gradients of the input, the weight and the bias."""
    dtype = layer.matrix.dtype
    sum_dtype = weights.dtype
    if hidden.is_cpu and dtype.itemsize == 2 and needs_upcast(dtype):
        dtype = sum_dtype  # The products run in fp32 anyway, so rounding would only cost time.
    inputs = hidden.to(dtype)
    matrix = layer.matrix.to(dtype)
    bias = None if layer.bias is None else layer.bias.to(dtype)
    losses = torch.empty_like(weights)
    grad_hidden = torch.empty_like(inputs) if needs_grad[0] else None
    allocate = matrix.new_empty if len(inputs) else matrix.new_zeros
    grad_weight = allocate(matrix.shape, dtype=sum_dtype) if needs_grad[1] else None
    grad_bias = matrix.new_zeros(len(matrix), dtype=sum_dtype) if needs_grad[2] else None

    # All chunks write their logits to one buffer.
    rows = _rows_per_chunk(hidden, layer)
    padding = tiled_loss.padding(len(matrix)) if tiled_loss.applies_to(hidden) else 0
    buffer = inputs.new_empty(min(rows, len(inputs)), len(matrix) + padding)[:, : len(matrix)]
    for start in range(0, len(inputs), rows):
        chunk = slice(start, start + rows)
        # Autocast does not change the dtype of a product that has an `out` argument.
        logits = torch.mm(inputs[chunk], matrix.T, out=buffer[: len(labels[chunk])])
        if bias is not None:
            logits += bias
        loss, grad_logits = layer.kernel(logits, labels[chunk], weights[chunk], layer.classes)
        losses[chunk] = loss
        if grad_hidden is not None:
            torch.mm(grad_logits, matrix, out=grad_hidden[chunk])
        if grad_weight is not None:
            _add_product(grad_weight, grad_logits.T, inputs[chunk], is_first=start == 0)
        if grad_bias is not None:
            grad_bias += grad_logits.sum(0, dtype=sum_dtype)
    return losses, [grad_hidden, grad_weight, grad_bias]


def _add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    """Adds a product to a total that may have a wider dtype, or with `is_first` sets the total."""
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=0 if is_first else 1)
        return
    rows = tiled_loss.rows_in_product(total) if tiled_loss.applies_to(total) else len(total)
    for part, factor in zip(total.split(rows), left.split(rows), strict=True):
        if is_first:
            part.copy_(factor @ right)
        else:
            part += factor @ right


def _rows_per_chunk(hidden: Tensor, layer: OutputLayer) -> int:
    """Returns a chunk size that divides the rows evenly where it can, and is the same on all ranks.

    One compiled kernel then serves all the chunks.
    """
    logits = tiled_loss.CHUNK_LOGITS if tiled_loss.applies_to(hidden) else _CHUNK_LOGITS
    classes = layer.classes
    max_rows = layer.chunk or max(_MIN_CHUNK_ROWS, logits * classes.group.size // classes.total)
    chunks = max(1, -(-len(hidden) // max_rows))
    return max(1, -(-len(hidden) // chunks))


def _whole_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    weights: Tensor,
    classes: Classes,
    dtype: torch.dtype,
) -> Gradients:
    """Returns the gradients of `_run_chunks` from all logits at once, which autograd can follow."""
    inputs = hidden.to(dtype)
    matrix = weight.to(dtype)
    logits = F.linear(inputs, matrix, None if bias is None else bias.to(dtype))
    _, gradient = kernels.cross_entropy(logits, labels, weights, classes)
    return [gradient @ matrix, gradient.T @ inputs, None if bias is None else gradient.sum(0)]
