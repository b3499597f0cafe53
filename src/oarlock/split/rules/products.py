"""Rules for matrix products.

A product whose outer dimension is split needs no traffic: that is Megatron's column-parallel layer,
and any layer under context parallelism. If the inner dimension is split, an all-reduce sums the
ranks' results: that is the row-parallel layer.
"""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock.distributed.collectives import all_reduce
from oarlock.logits import lazy
from oarlock.split import exchange, layouts
from oarlock.split.alignment import (
    Choices,
    Labels,
    Operand,
    align,
    choose,
    layout_for,
    local_operand,
)
from oarlock.split.dispatch import Function, rule
from oarlock.split.layouts import Axis, Layout, Split
from oarlock.split.state import state
from oarlock.split.tensor import splits_of, whole, wrap

_SEQUENCE_DIM = 1
_KERNEL_ALIGNMENT_BYTES = 16


def _align_factors(factors: Sequence[Operand]) -> tuple[list[Tensor], Choices]:
    """Aligns the factors so that the weight, which is the last, stays on the tensor ranks."""
    of_weight = tuple(c for c in choose(factors[-1:]) if c.axis.kind == "tensor")
    parts, choices = align(factors, of_weight)
    if state.observer is not None:
        state.observer.on_product(tuple(Split(axis, 0, owners) for axis, _, owners in choices))
    return parts, choices


def _is_partial(choices: Choices, labels: Labels) -> bool:
    return any(choice.label not in labels for choice in choices)


def _summed(local: Tensor, choices: Choices, labels: Labels) -> Tensor:
    """Wraps the result of a product, and sums it over the axes that split an inner dimension."""
    splits = layout_for(choices, labels)
    for axis, label, _ in choices:
        if label in labels:
            continue
        tokens = _sequence_split(axis, local, splits)
        if tokens is not None:
            owners = layouts.local_owners(tokens, splits)
            local = exchange.scatter_sum(local, tokens.dim, owners, axis)
            splits = (*splits, tokens)
        elif local.is_complex():
            local = torch.view_as_complex(all_reduce(torch.view_as_real(local), axis))
        else:
            local = all_reduce(local, axis)
    return wrap(local, splits)


def _sequence_split(axis: Axis, local: Tensor, splits: Layout) -> Split | None:
    """Under sequence parallelism, returns how the tensor ranks divide the tokens of a sum."""
    if not state.sequence_parallel or axis.kind != "tensor" or local.ndim < 3:
        return None
    outer = next((split.owners for split in splits if split.dim == _SEQUENCE_DIM), None)
    owners = layouts.within(outer or bytes(int(local.shape[_SEQUENCE_DIM])), axis.size)
    split = Split(axis, _SEQUENCE_DIM, owners)
    return split if owners and layouts.is_shared_by_all((*splits, split)) else None


@rule("linear")
def _linear(function: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.ndim != 2 or not input.ndim or input.shape[-1] != weight.shape[1]:
        return NotImplemented
    rows = list(range(input.ndim - 1))
    labels = [*rows, "out"]
    (x, matrix), choices = _align_factors([(input, [*rows, "in"]), (weight, ["out", "in"])])
    # `F.linear` is looked up now, because a zero-bubble schedule stands in for it.
    if not _is_partial(choices, labels):
        linear = lazy.linear if function is lazy.linear else F.linear
        result = linear(x, matrix, local_operand(bias, labels, choices))
        return wrap(result, layout_for(choices, labels))
    result = _summed(F.linear(x, matrix), choices, labels)
    return result if bias is None else result + bias.to(result.dtype)


def _matmul_labels(left: Tensor, right: Tensor) -> tuple[Labels, Labels, Labels]:
    batch = list(range(max(left.ndim, right.ndim, 2) - 2))
    rows = ["rows"] if left.ndim > 1 else []
    columns = ["columns"] if right.ndim > 1 else []
    return [*batch, *rows, "inner"], [*batch, "inner", *columns], [*batch, *rows, *columns]


def _have_same_inner_size(left: Any, right: Any) -> bool:
    are_tensors = all(isinstance(x, Tensor) and x.ndim and not x.is_sparse for x in (left, right))
    return are_tensors and left.shape[-1] == right.shape[-min(right.ndim, 2)]


@rule("matmul", "__matmul__", "mm", "bmm", "mv")
def _matmul(function: Function, input: Tensor, other: Tensor) -> Any:
    if not _have_same_inner_size(input, other):
        return NotImplemented
    of_left, of_right, labels = _matmul_labels(input, other)
    parts, choices = _align_factors([(input, of_left), (other, of_right)])
    return _summed(function(*parts), choices, labels)


@rule("addmm", "baddbmm")
def _add_product(
    function: Function,
    input: Tensor,
    batch1: Tensor,
    batch2: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
) -> Any:
    if not _have_same_inner_size(batch1, batch2):
        return NotImplemented
    of_left, of_right, labels = _matmul_labels(batch1, batch2)
    (left, right), choices = _align_factors([(batch1, of_left), (batch2, of_right)])
    if not _is_partial(choices, labels):
        offset = local_operand(input, labels, choices)
        result = function(offset, left, right, beta=beta, alpha=alpha)
        return wrap(result, layout_for(choices, labels))
    result = _summed(left @ right, choices, labels)
    result = result if alpha == 1 else result * alpha
    return result.add(input.to(result.dtype), alpha=beta) if beta else result


@rule("einsum")
def _einsum(function: Function, equation: Any, *operands: Any) -> Any:
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    if not isinstance(equation, str):
        return NotImplemented
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(operands):
        return NotImplemented
    if not arrow:
        uses = collections.Counter(letter for letter in inputs if letter.isalpha())
        output = "..." + "".join(sorted(letter for letter, count in uses.items() if count == 1))
    unnamed = [x.ndim - len(t.replace("...", "")) for t, x in zip(terms, operands, strict=True)]
    labels = list(map(_einsum_labels, terms, unnamed))
    if any(len(set(own)) != x.ndim for own, x in zip(labels, operands, strict=True)):
        return NotImplemented
    parts, choices = _align_factors(list(zip(operands, labels, strict=True)))
    return _summed(function(equation, *parts), choices, _einsum_labels(output, max(unnamed)))


def _einsum_labels(term: str, unnamed: int) -> list[Hashable]:
    before, ellipsis, after = term.partition("...")
    return [*before, *(range(-unnamed, 0) if ellipsis else ()), *after]


@rule("_grouped_mm", "grouped_mm", "transformers::grouped_mm_fallback")
def _grouped_product(
    function: Function,
    rows: Tensor,
    weights: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    **options: Any,
) -> Any:
    """Multiplies groups of rows by stacked weights, as a mixture of experts does."""
    if (rows.ndim, weights.ndim) != (2, 3) or offs is None or bias is not None:
        return NotImplemented
    for axis, _, owners in (*splits_of(rows), *splits_of(weights)):
        sizes = layouts.counts_of(owners, axis.size)
        if any(size * weights.itemsize % _KERNEL_ALIGNMENT_BYTES for size in sizes):
            return NotImplemented
    factors = [(rows, [None, "inner"]), (weights, [None, "inner", "columns"])]
    (left, right), choices = _align_factors(factors)
    result = function(left.contiguous(), right, offs=whole(offs), **options)
    return _summed(result, choices, [None, "columns"])
