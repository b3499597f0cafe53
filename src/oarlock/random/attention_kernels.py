"""The kernels of attention with keyed dropout, which work through the scores a chunk at a time.

A chunk holds whole rows of scores. So the backward pass can compute a chunk's softmax and its mask
again from the inputs, and nothing else is saved. No kernel reads a value on the host.

The functions here take the fields of `_Inputs` as their arguments.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock.random import stateless


class _ChunkSize(NamedTuple):
    """The size of a chunk on one kind of device.

    Attributes:
        scores: The most scores in a chunk, unless `min_rows` rows have more than that.
        min_rows: The fewest rows for which matrix products are fast.
        causal_rows: The most rows under a causal mask. With fewer, more hidden scores are skipped.
    """

    scores: int
    min_rows: int
    causal_rows: int


# A chunk should stay in a CPU's cache, and should outweigh an accelerator's kernel launches.
_CPU_CHUNK = _ChunkSize(scores=2**18, min_rows=32, causal_rows=64)
_ACCELERATOR_CHUNK = _ChunkSize(scores=2**25, min_rows=128, causal_rows=512)


class _Inputs(NamedTuple):
    """The arguments of the operator. All tensors but the mask have the same batch dimensions.

    Attributes:
        mask: The attention mask, which has as many dimensions as the scores and broadcasts to them.
        rows: The hash of each row of the scores, from `stateless.row_and_column_hashes`.
        columns: The hash of each column.
        p: The probability of dropping a score.
        diagonal: Under a causal mask, query `i` sees the keys up to and including `i + diagonal`.
        scale: The factor of the scores, or None for the default.
        is_autocast: Whether the mask is yet to be rounded to the query's dtype, as autocast does.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    rows: Tensor
    columns: Tensor
    p: float
    diagonal: int | None
    scale: float | None
    is_autocast: bool

    @property
    def softmax_dtype(self) -> torch.dtype:
        return torch.float64 if self.query.dtype == torch.float64 else torch.float32

    @property
    def product_dtype(self) -> torch.dtype:
        """The dtype of the matrix products. On a CPU, PyTorch's own are at least fp32 too."""
        return self.softmax_dtype if self.query.is_cpu else self.query.dtype

    @property
    def score_scale(self) -> float:
        return max(self.query.shape[-1], 1) ** -0.5 if self.scale is None else self.scale

    @property
    def keep_scale(self) -> float:
        return 1 / (1 - self.p) if self.p < 1 else 0.0

    @property
    def has_no_scores(self) -> bool:
        return self.rows.numel() == 0 or self.columns.numel() == 0

    def flatten(self, x: Tensor) -> Tensor:
        """Returns a tensor with one batch dimension, in the dtype of the products."""
        # Each chunk's product would otherwise copy its part of a tensor that is not contiguous.
        x = x.to(self.product_dtype, memory_format=torch.contiguous_format)
        return x.contiguous().flatten(0, -3)

    def bias(self, mask: Tensor) -> Tensor:
        """Returns what a part of the mask adds to the scores."""
        if mask.dtype == torch.bool:
            return torch.where(mask, 0.0, -math.inf).to(self.softmax_dtype)
        if self.is_autocast and mask.dtype != torch.float64:
            mask = mask.to(self.query.dtype)
        return mask.to(self.softmax_dtype)


class _Chunk(NamedTuple):
    """Some rows of the scores of some heads, after the softmax.

    Attributes:
        box: The chunk's place in the scores, as a slice for each of their dimensions.
        shape: The shape of that part of the scores.
        queries: The chunk's place in the flattened queries.
        keys: Its place in the flattened keys, without those that a causal mask hides.
        weights: The softmax of the scores, as `[heads, queries, keys]`.
        keep: The dropout mask of the weights.
        row_scale: What dropout scales each row by. It is 0 for a query that sees no key.
    """

    box: tuple[slice, ...]
    shape: tuple[int, ...]
    queries: tuple[slice, slice]
    keys: tuple[slice, slice]
    weights: Tensor
    keep: Tensor
    row_scale: Tensor | float

    def kept_weights(self) -> Tensor:
        """Returns the weights with zeros for those that are dropped. It may overwrite `keep`."""
        if self.weights.dtype == torch.float32:
            # Multiplying the bits by 1 or 0 saves converting the mask.
            return self.keep.mul_(self.weights.view(torch.int32)).view(torch.float32)
        return self.weights * self.keep


def forward(*arguments: Any) -> Tensor:
    """Returns the output of attention."""
    inputs = _Inputs(*arguments)
    output = empty_output(*inputs)
    if inputs.has_no_scores:
        return output.zero_()
    with _without_autocast(inputs.query):
        query, key, value = map(inputs.flatten, inputs[:3])
        for chunk in _chunks(inputs, query, key):
            attended = torch.bmm(chunk.kept_weights().to(value.dtype), value[chunk.keys])
            output.flatten(0, -3)[chunk.queries] = attended.mul_(chunk.row_scale)
    return output


def backward(grad: Tensor, needs_mask_grad: bool, *arguments: Any) -> tuple[Tensor, ...]:
    """Returns the gradients of the query, key, value and mask. The last is empty unless needed."""
    inputs = _Inputs(*arguments)
    results = empty_gradients(grad, needs_mask_grad, *inputs)
    if inputs.has_no_scores:
        return tuple(result.zero_() for result in results)
    sums = [result.to(inputs.softmax_dtype).zero_() for result in results]
    query_grad, key_grad, value_grad = (total.flatten(0, -3) for total in sums[:3])
    with _without_autocast(inputs.query):
        query, key, value, grad = map(inputs.flatten, (*inputs[:3], grad))
        for chunk in _chunks(inputs, query, key):
            kept = chunk.kept_weights()
            output_grad = (grad[chunk.queries] * chunk.row_scale).to(value.dtype)
            _add_product(value_grad[chunk.keys], kept.to(value.dtype).mT, output_grad, 1.0)
            scores_grad = kept.mul_(torch.bmm(output_grad, value[chunk.keys].mT))
            scores_grad.addcmul_(chunk.weights, scores_grad.sum(-1, keepdim=True), value=-1)
            if needs_mask_grad:
                part = sums[3][_broadcast_box(chunk.box, sums[3].shape)]
                part += scores_grad.view(chunk.shape).sum_to_size(part.shape)
            scores_grad = scores_grad.to(value.dtype)
            scale = inputs.score_scale
            _add_product(query_grad[chunk.queries], scores_grad, key[chunk.keys], scale)
            _add_product(key_grad[chunk.keys], scores_grad.mT, query[chunk.queries], scale)
    return tuple(result.copy_(total) for result, total in zip(results, sums, strict=True))


def dense(*arguments: Any) -> Tensor:
    """Returns the same as `forward`, from differentiable operators that hold all the scores."""
    inputs = _Inputs(*arguments)
    with _without_autocast(inputs.query):
        query, key, value = (x.to(inputs.product_dtype) for x in inputs[:3])
        scores = ((query * inputs.score_scale) @ key.mT).to(inputs.softmax_dtype)
        if inputs.mask is not None:
            scores = scores + inputs.bias(inputs.mask)
        if inputs.diagonal is not None:
            scores = scores + _causal_bias(scores.shape[-2:], inputs.diagonal, scores)
        sees_nothing = scores.isneginf().all(-1, keepdim=True)
        weights = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
        keep = stateless.keep_block(inputs.rows, inputs.columns, inputs.p)
        output = (weights * keep).to(value.dtype) @ value
        return (output * inputs.keep_scale).to(inputs.query.dtype)


def empty_output(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    """Returns a tensor for the result of `forward`."""
    return query.new_empty(*query.shape[:-1], value.shape[-1])


def empty_gradients(grad: Tensor, needs_mask_grad: bool, *inputs: Any) -> tuple[Tensor, ...]:
    """Returns tensors for the results of `backward`."""
    mask_grad = inputs[3].new_empty(inputs[3].shape) if needs_mask_grad else grad.new_empty(0)
    return *(x.new_empty(x.shape) for x in inputs[:3]), mask_grad


def is_autocast_enabled(x: Tensor) -> bool:
    """Returns whether autocast is enabled on the tensor's device."""
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def _without_autocast(x: Tensor) -> contextlib.AbstractContextManager[object]:
    if is_autocast_enabled(x):
        return torch.autocast(x.device.type, enabled=False)
    return contextlib.nullcontext()


def _chunks(inputs: _Inputs, query: Tensor, key: Tensor) -> Iterator[_Chunk]:
    """Yields the chunks that cover the scores of the flattened queries and keys."""
    size = _CPU_CHUNK if query.is_cpu else _ACCELERATOR_CHUNK
    query_count = query.shape[1]
    key_count = key.shape[1]
    diagonal = inputs.diagonal
    max_rows = max(size.scores // key_count, size.min_rows)
    if diagonal is not None:
        max_rows = min(max_rows, size.causal_rows)
    mask = None if inputs.mask is None else _unexpand(inputs.mask)
    may_see_nothing = mask is not None or (diagonal is not None and diagonal < 0)
    row_hashes = inputs.rows.flatten(0, -3)
    bias_box = None

    for rows in _split_evenly(query_count, max_rows):
        row_count = rows.stop - rows.start
        columns = slice(0, key_count)
        if diagonal is not None:
            columns = slice(0, min(max(rows.stop + diagonal, 1), key_count))
            # All the rows see the keys before this one.
            first = min(max(rows.start + diagonal, 0), columns.stop)
            causal_shape = (row_count, columns.stop - first)
            causal_bias = _causal_bias(causal_shape, rows.start + diagonal - first, query)
        max_heads = max(size.scores // (row_count * columns.stop), 1)

        for batch_box, heads in _batch_boxes(inputs.query.shape[:-2], max_heads):
            box = (*batch_box, rows, columns)
            shape = tuple(part.stop - part.start for part in box)
            scaled_query = query[heads, rows] * inputs.score_scale
            scores = torch.bmm(scaled_query, key[heads, columns].mT).to(inputs.softmax_dtype)
            if mask is not None:
                mask_box = _broadcast_box(box, mask.shape)
                if mask_box != bias_box:  # The heads of a sample often share their mask.
                    bias_box = mask_box
                    bias = inputs.bias(mask[mask_box])
                scores.view(shape).add_(bias)
            if diagonal is not None:
                scores[..., first:].add_(causal_bias)
            row_scale: Tensor | float = inputs.keep_scale
            if may_see_nothing:
                # Such a row's output is zero. One finite score keeps its softmax from being NaN.
                sees_nothing = scores.amax(-1, keepdim=True).isneginf()
                scores[..., :1].masked_fill_(sees_nothing, 0)
                row_scale = (~sees_nothing).to(scores.dtype).mul_(inputs.keep_scale)
            weights = scores.softmax(-1)
            del scores
            keep = stateless.keep_block(row_hashes[heads, rows], inputs.columns[columns], inputs.p)
            yield _Chunk(box, shape, (heads, rows), (heads, columns), weights, keep, row_scale)


def _split_evenly(total: int, limit: int) -> list[slice]:
    """Cuts `range(total)` into the fewest slices of at most `limit`, of about the same length."""
    step = math.ceil(total / math.ceil(total / limit))
    return [slice(start, min(start + step, total)) for start in range(0, total, step)]


def _batch_boxes(batch: Sequence[int], limit: int) -> Iterator[tuple[tuple[slice, ...], slice]]:
    """Cuts the batch dimensions into boxes of at most `limit` heads.

    It yields each box as a slice for each dimension, and as one slice of the flattened batch.
    """
    cut = next(dim for dim in range(len(batch)) if math.prod(batch[dim + 1 :]) <= limit)
    inner = math.prod(batch[cut + 1 :])
    limits = [1] * cut + [limit // inner, *batch[cut + 1 :]]
    start = 0
    for box in itertools.product(*map(_split_evenly, batch, limits)):
        stop = start + (box[cut].stop - box[cut].start) * inner
        yield box, slice(start, stop)
        start = stop


def _broadcast_box(box: Sequence[slice], shape: Sequence[int]) -> tuple[slice, ...]:
    """Returns the part of a tensor of this shape that is broadcast to a box of the scores."""
    return tuple(slice(None) if size == 1 else part for part, size in zip(box, shape, strict=True))


def _unexpand(x: Tensor) -> Tensor:
    """Returns a view that has the size 1 in each dimension along which `x` was expanded."""
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]


def _causal_bias(shape: Sequence[int], diagonal: int, like: Tensor) -> Tensor:
    """Returns a matrix that is zero up to and including the diagonal, and -inf above it."""
    return torch.full(shape, -math.inf, dtype=like.dtype, device=like.device).triu(diagonal + 1)


def _add_product(total: Tensor, left: Tensor, right: Tensor, scale: float) -> None:
    """Adds `scale * left @ right` to a total, whose dtype may be wider."""
    if total.dtype == left.dtype:
        total.baddbmm_(left, right, alpha=scale)
    else:
        total.add_(torch.bmm(left, right), alpha=scale)
