"""An output layer fused with its cross-entropy, which never holds all the logits at once.

The layer computes the logits for a chunk of rows at a time. A kernel turns each chunk into its
summed loss and the gradient of its logits, and that gradient is at once multiplied out into the
gradients of the input and the weight. There are three kernels: one to be compiled, one that works
in place for eager mode, and one for a vocabulary that is split over tensor ranks.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oarlock.cpu import tiled_loss
from oarlock.cpu.upcast import needs_upcast
from oarlock.distributed.collectives import GroupInfo, all_gather, all_reduce
from oarlock.nn.fused import Fused
from oarlock.split.local import to_local
from oarlock.split.state import state
from oarlock.split.tensor import SplitTensor

LossKernel = Callable[..., tuple[Tensor, Tensor]]
"""Takes a chunk's logits and labels, and returns its summed loss and the logits' gradient."""

_CHUNK_LOGITS = 2**27  # This many are enough to keep a GPU busy.
_MIN_CHUNK_ROWS = 256  # With fewer, the products wait for the weights to be read from memory.


class LinearCrossEntropy(nn.Linear, Fused):
    """An output layer without a bias. It gives logits, or with labels their summed cross-entropy.

    Args:
        width: The size of an input row.
        classes: The number of classes, such as the size of the vocabulary.
        ignore_index: The label of the rows that are not scored.
        chunk: The most rows whose logits exist at one time. It changes only memory and speed.
    """

    def __init__(
        self, width: int, classes: int, ignore_index: int = -100, chunk: int | None = None
    ) -> None:
        super().__init__(width, classes, bias=False)
        self.ignore_index = ignore_index
        self.chunk = chunk
        self._compiled: dict[LossKernel, LossKernel] = {}

    def forward(self, input: Tensor, labels: Tensor | None = None) -> Tensor:
        """Returns the logits of all classes, or with `labels` the sum of the rows' losses."""
        if labels is None:
            return F.linear(input, self.weight)
        if labels.shape != input.shape[:-1]:
            raise ValueError(f"Labels of shape {labels.shape} do not fit inputs of {input.shape}.")
        weight: Tensor = self.weight
        group = GroupInfo()
        if isinstance(weight, SplitTensor) and state.tensor.size > 1:
            weight = to_local(weight, 0)
            group = state.tensor
        splits_tokens = state.context.size > 1 and labels.ndim > 0
        if splits_tokens or state.tensor.size > 1:
            tokens_dim = int(labels.ndim > 1) if splits_tokens else None
            input = to_local(input, None, tokens_dim)
            labels = to_local(labels, None, tokens_dim)
        needs_grad = [torch.is_grad_enabled() and t.requires_grad for t in (input, weight)]
        rows = input.reshape(-1, input.shape[-1])
        total = _ChunkedLoss.apply(rows, weight, labels.reshape(-1).long(), self, group, needs_grad)
        return all_reduce(total, state.context) if splits_tokens else total

    def compile_kernels(self, compile: Callable[[Any], Callable[..., Any]]) -> None:
        """Compiles the kernels that turn a chunk's logits into its loss and gradient."""
        kernels: list[LossKernel] = [_cross_entropy, _vocab_parallel_cross_entropy]
        self._compiled = {kernel: compile(kernel) for kernel in kernels}

    def _choose_kernel(self, hidden: Tensor, is_split: bool, is_training: bool) -> LossKernel:
        kernel: LossKernel = _vocab_parallel_cross_entropy if is_split else _cross_entropy
        if torch.compiler.is_compiling():  # The layer is part of a larger compiled graph.
            return kernel
        # On a CPU the in-place kernel, which works in tiles, is faster than the compiled kernel.
        # Evaluation also avoids the compiled kernel, because a short last batch would recompile it.
        if self._compiled and is_training and not tiled_loss.applies_to(hidden):
            return self._compiled[kernel]
        return kernel if is_split else _cross_entropy_in_place

    def _rows_per_chunk(self, hidden: Tensor, ranks: int) -> int:
        """Returns a chunk size that divides the rows evenly where it can.

        One compiled kernel then serves all the chunks.
        """
        logits = tiled_loss.CHUNK_LOGITS if tiled_loss.applies_to(hidden) else _CHUNK_LOGITS
        max_rows = self.chunk or max(_MIN_CHUNK_ROWS, logits * ranks // self.out_features)
        chunks = max(1, -(-len(hidden) // max_rows))
        return max(1, -(-len(hidden) // chunks))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_compiled": {}}  # Compiled code cannot be pickled.


class _ChunkedLoss(torch.autograd.Function):
    """Computes the summed loss chunk by chunk, and its gradients too, in the forward pass.

    The gradients of a sum are known up to a scalar factor, so they can be made while a chunk's
    logits are at hand. The backward pass only multiplies them by that factor.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        layer: LinearCrossEntropy,
        group: GroupInfo,
        needs_grad: list[bool],
    ) -> Tensor:
        dtype, sum_dtype = _choose_dtypes(hidden, weight)
        inputs = hidden.to(dtype)
        matrix = weight.to(dtype)
        total = hidden.new_zeros((), dtype=sum_dtype)
        grad_hidden = torch.empty_like(inputs) if needs_grad[0] else None
        grad_weight = torch.zeros_like(weight, dtype=sum_dtype) if needs_grad[1] else None

        kernel = layer._choose_kernel(hidden, group.size > 1, is_training=any(needs_grad))
        split_args: tuple[object, ...] = ()
        if group.size > 1:
            first_class = group.shard_range(layer.out_features).start
            split_args = (group, first_class, layer.out_features)

        # All chunks write their logits to one buffer.
        rows = layer._rows_per_chunk(hidden, group.size)
        classes = len(matrix)
        padding = tiled_loss.padding(classes) if tiled_loss.applies_to(hidden) else 0
        buffer = inputs.new_empty(min(rows, len(inputs)), classes + padding)[:, :classes]
        for start in range(0, len(inputs), rows):
            chunk = slice(start, start + rows)
            # Autocast does not change the dtype of a product that has an `out` argument.
            logits = torch.mm(inputs[chunk], matrix.T, out=buffer[: len(labels[chunk])])
            loss, grad_logits = kernel(logits, labels[chunk], layer.ignore_index, *split_args)
            total += loss
            if grad_hidden is not None:
                torch.mm(grad_logits, matrix, out=grad_hidden[chunk])
            if grad_weight is not None and dtype == sum_dtype:
                grad_weight.addmm_(grad_logits.T, inputs[chunk])
            elif grad_weight is not None:
                grad_weight += grad_logits.T @ inputs[chunk]
        ctx.save_for_backward(grad_hidden, grad_weight)
        ctx.dtypes = (hidden.dtype, weight.dtype)
        ctx.group = group
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.group.size > 1:  # This rank's logits are part of every tensor rank's loss.
            factor = all_reduce(factor, ctx.group)
        gradients = [
            None if gradient is None else (gradient.to(factor.dtype) * factor).to(dtype)
            for gradient, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        ]
        return *gradients, None, None, None, None


def _choose_dtypes(hidden: Tensor, weight: Tensor) -> tuple[torch.dtype, torch.dtype]:
    """Returns the dtype in which to compute the logits, and the one in which to sum."""
    device_type = hidden.device.type
    is_autocast = not hidden.is_meta and torch.is_autocast_enabled(device_type)
    dtype = weight.dtype
    if is_autocast and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device_type)
    sum_dtype = torch.promote_types(dtype, torch.float32)
    if hidden.is_cpu and dtype != sum_dtype and needs_upcast(dtype):
        dtype = sum_dtype  # The products run in fp32 anyway, so rounding would only cost time.
    return dtype, sum_dtype


def _cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Returns the summed loss and the logits' gradient, in a form that compiles to one kernel."""
    upcast = logits.to(torch.promote_types(logits.dtype, torch.float32))
    is_scored = (labels != ignore_index).unsqueeze(1)
    targets = torch.where(is_scored, labels.unsqueeze(1), 0)
    row_max = upcast.amax(1, keepdim=True)
    target_logit = upcast.gather(1, targets)
    exps = (upcast - row_max).exp()
    sum_exp = exps.sum(1, keepdim=True)
    total = torch.where(is_scored, sum_exp.log() + row_max - target_logit, 0).sum()
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    gradient = exps * (is_scored / sum_exp) - (is_target & is_scored).to(upcast.dtype)
    return total, gradient.to(logits.dtype)


def _cross_entropy_in_place(
    logits: Tensor, labels: Tensor, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """The eager form of `_cross_entropy`, which writes the gradient over the logits."""
    is_scored = (labels != ignore_index).unsqueeze(1)
    targets = torch.where(is_scored, labels.unsqueeze(1), 0)
    target_logit = logits.gather(1, targets)
    losses = _softmax_in_place(logits, is_scored, targets, is_scored) - target_logit
    return torch.where(is_scored, losses, 0).sum(), logits


def _vocab_parallel_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int,
    group: GroupInfo,
    first_class: int,
    classes: int,
) -> tuple[Tensor, Tensor]:
    """Does what `_cross_entropy` does, from the logits of this rank's classes alone.

    The ranks exchange two numbers for each row: the log-sum-exp of their own logits, and the
    label's logit. `first_class` is this rank's first class, and `classes` is the number of classes
    on all ranks together.
    """
    upcast = logits.to(torch.promote_types(logits.dtype, torch.float32))
    is_scored = (labels != ignore_index).unsqueeze(1)
    targets = labels.unsqueeze(1) - first_class
    # A label that no rank has stays out of range, so that `gather` still fails on it.
    is_invalid = is_scored & ((targets < -first_class) | (targets >= classes - first_class))
    is_local = is_scored & (targets >= 0) & (targets < logits.shape[1])
    targets = torch.where(is_local | is_invalid, targets, 0)
    target_logit = torch.where(is_local, upcast.gather(1, targets), 0)
    is_compiling = torch.compiler.is_compiling()
    if is_compiling:
        local_logsumexp = upcast.logsumexp(1, keepdim=True)
    else:
        local_logsumexp = _softmax_in_place(upcast, is_scored, targets, torch.zeros_like(is_local))

    by_rank = all_gather(torch.stack([local_logsumexp, target_logit]).unsqueeze(0), 0, group)
    logsumexp = by_rank[:, 0].logsumexp(0)
    target_logit = by_rank[:, 1].sum(0)
    if is_compiling:
        is_target = (torch.arange(logits.shape[1], device=logits.device) == targets) & is_local
        gradient = (upcast - logsumexp).exp() * is_scored - is_target.to(upcast.dtype)
    else:
        # `upcast` holds the softmax over this rank's classes, which is rescaled to all classes.
        local_share = (local_logsumexp - logsumexp).exp()
        gradient = upcast.mul_(local_share).scatter_add_(1, targets, -is_local.to(upcast.dtype))
    return torch.where(is_scored, logsumexp - target_logit, 0).sum(), gradient.to(logits.dtype)


def _softmax_in_place(
    logits: Tensor, is_scored: Tensor, targets: Tensor, subtracts_target: Tensor
) -> Tensor:
    """Overwrites the logits with their softmax, and returns each row's log-sum-exp.

    A row that is not scored becomes zeros. Where `subtracts_target` is true, 1 is subtracted at the
    row's target, which makes the row the gradient of its loss. On a CPU it works tile by tile.
    """
    dtype = torch.promote_types(logits.dtype, torch.float32)
    is_tiled = tiled_loss.applies_to(logits)
    rows = tiled_loss.rows_in_tile(logits) if is_tiled else len(logits)
    per_row = (logits, targets, is_scored.to(dtype), -subtracts_target.to(dtype))
    tiles = [tensor.split(rows) for tensor in per_row]
    row_maxes = []
    sum_exps = []
    for tile, target, row_weight, target_offset in zip(*tiles, strict=True):
        upcast = tile.to(dtype)
        row_maxes.append(upcast.amax(1, keepdim=True))
        upcast.sub_(row_maxes[-1])
        exps = tiled_loss.exp_(upcast) if is_tiled else upcast.exp_()
        sum_exps.append(exps.sum(1, keepdim=True))
        exps.mul_(row_weight / sum_exps[-1]).scatter_add_(1, target, target_offset)
        if upcast is not tile:
            tile.copy_(upcast)
    return torch.cat(sum_exps).log() + torch.cat(row_maxes)
