"""Rules for slicing, indexing and looking up."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock.compat import subclasses
from oarlock.distributed.collectives import all_reduce
from oarlock.split import layouts
from oarlock.split.alignment import align, labels_except, layout_for
from oarlock.split.dispatch import Function, is_in_place, rule
from oarlock.split.layouts import Layout, Split
from oarlock.split.tensor import Mirror, SplitTensor, local_part, splits_of, whole, wrap

_ALL = slice(None)


def _view(local: Tensor, splits: Layout, strides: Sequence[int]) -> Tensor:
    """Wraps a slice. One that leaves some rank with nothing is gathered."""
    result = wrap(local, splits, strides)
    if not isinstance(result, SplitTensor) or layouts.is_shared_by_all(splits):
        return result
    mirror = Mirror(result)
    return mirror.view(mirror.whole)


def _held_before(splits: Layout, dim: int, index: int) -> int:
    return int(np.searchsorted(layouts.held_indices(splits, dim), index))


def _is_basic(item: object) -> bool:
    is_number = isinstance(item, int | torch.SymInt) and not isinstance(item, bool)
    return is_number or item is None or item is Ellipsis or isinstance(item, slice)


def _dims_taken_by(item: object) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    is_mask = isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)
    return item.ndim if is_mask else 1  # type: ignore[attr-defined]


def _spelled_out(index: Any, ndim: int) -> list[Any] | None:
    """Returns an index with an item for every dimension, or None if it is of an unusual kind."""
    items = list(index) if isinstance(index, tuple) else [index]
    for position, item in enumerate(items):
        is_list = type(item) is list and isinstance(index, tuple)
        if isinstance(item, Tensor) and item.ndim == 0 and item.dtype == torch.long:
            items[position] = int(item)
        elif not (_is_basic(item) or (isinstance(item, Tensor) and item.ndim) or is_list):
            return None
    rest = ndim - sum(map(_dims_taken_by, items))
    gaps = [position for position, item in enumerate(items) if item is Ellipsis] or [len(items)]
    if rest < 0 or len(gaps) > 1:
        return None
    items[gaps[0] : gaps[0] + 1] = [_ALL] * rest
    return items


@rule("__getitem__")
def _get_item(function: Function, input: Tensor, index: Any) -> Any:
    items = _spelled_out(index, input.ndim)
    if items is None:
        return NotImplemented
    if not isinstance(input, SplitTensor) or not input.splits:
        return _look_up(input, items)
    if all(map(_is_basic, items)):
        return _slice(input, items)
    return _index(input, items)


def _slice(input: SplitTensor, items: list[Any]) -> Any:
    splits = []
    dim = 0
    new_dim = 0
    strides = []
    for position, item in enumerate(items):
        if item is None or isinstance(item, slice):
            strides.append(1 if item is None else input.stride(dim) * (item.step or 1))
        here = [split for split in input.splits if split.dim == dim and item is not None]
        if here:
            if not isinstance(item, slice):
                return NotImplemented
            start, stop, step = item.indices(len(here[0].owners))
            if step < 0 or any(layouts.granularity(split.owners) % step for split in here):
                return NotImplemented
            first = _held_before(input.splits, dim, start)
            last = _held_before(input.splits, dim, stop)
            items[position] = slice(first + (start - first) % step, last, step)
            splits += [Split(axis, new_dim, owners[start:stop:step]) for axis, _, owners in here]
        dim += item is not None
        new_dim += item is None or isinstance(item, slice)
    if not all(split.owners for split in splits):
        return NotImplemented
    return _view(input.local[tuple(items)], tuple(splits), strides)


def _is_all(item: object) -> bool:
    return isinstance(item, slice) and item == _ALL


def _index(input: SplitTensor, items: list[Any]) -> Any:
    """Indexes with tensors, if they leave the split dimensions alone or are one leading mask."""
    used = [position for position, item in enumerate(items) if not _is_all(item)]
    first_used = sum(map(_dims_taken_by, items[: used[0]]))
    after_used = sum(map(_dims_taken_by, items[: used[-1] + 1]))
    items = [whole(item) if isinstance(item, Tensor) else item for item in items]
    splits = input.splits
    if used == [0] and isinstance(items[0], Tensor) and items[0].dtype == torch.bool:
        return _select_by_mask(input, items[0])
    # PyTorch moves the indexed dimensions to the front, unless they are neighbours.
    advanced = [p for p in used if items[p] is not None and not isinstance(items[p], slice)]
    are_neighbours = advanced[-1] - advanced[0] == len(advanced) - 1
    if not all(s.dim >= after_used or (s.dim < first_used and are_neighbours) for s in splits):
        return NotImplemented
    local = input.local[tuple(items)]
    added = local.ndim - input.ndim
    return wrap(local, tuple(s.moved(s.dim + added * (s.dim >= after_used)) for s in splits))


def _select_by_mask(input: SplitTensor, mask: Tensor) -> Any:
    """Handles `logits[is_scored]`. Each row that is selected stays with the rank that has it."""
    in_mask = tuple(split for split in input.splits if split.dim < mask.ndim)
    splits = [s.moved(s.dim - mask.ndim + 1) for s in input.splits if s not in in_mask]
    if mask.shape != input.shape[: mask.ndim] or (in_mask and subclasses.is_traced(mask)):
        return NotImplemented
    if in_mask:
        selected = np.nonzero(mask.cpu().numpy())
        for axis, dim, owners in in_mask:
            splits.append(Split(axis, 0, layouts.as_array(owners)[selected[dim]].tobytes()))
        if not len(selected[0]):
            return NotImplemented
    result = wrap(input.local[local_part(mask, in_mask)], tuple(splits))
    return result if layouts.is_shared_by_all(tuple(splits)) else whole(result)


def _look_up(table: Tensor, items: list[Any]) -> Any:
    """Handles `table[ids]`, where only the ids are split."""
    ids = items[0]
    is_ids = isinstance(ids, SplitTensor) and ids.dtype in (torch.long, torch.int)
    if not is_ids or not all(map(_is_all, items[1:])):
        return NotImplemented
    return wrap(whole(table)[ids.local], ids.splits)


@rule("__setitem__")
def _set_item(function: Function, input: SplitTensor, index: Any, value: Any) -> Any:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
    if is_mask and isinstance(value, int | float) and index.shape == input.shape[: index.ndim]:
        input.masked_fill_(index[(..., *[None] * (input.ndim - index.ndim))], value)
        return None
    items = _spelled_out(index, input.ndim)
    if items is None or not all(map(_is_basic, items)):
        return NotImplemented
    target = _slice(input, items)
    if target is NotImplemented:
        return NotImplemented
    if isinstance(value, int | float):
        target.fill_(value)
    elif isinstance(value, Tensor) and value.ndim <= target.ndim:
        target.copy_(value)
    else:
        return NotImplemented
    return None


@rule("narrow")
def _narrow(function: Function, input: Tensor, dim: int, start: int, length: int) -> Any:
    size = input.shape[dim]
    start += size if start < 0 else 0
    if not 0 <= start <= start + length <= size:
        return NotImplemented
    return input[(_ALL,) * (dim % input.ndim) + (slice(start, start + length),)]


@rule("select")
def _select(function: Function, input: Tensor, dim: int, index: int) -> Any:
    return input[(_ALL,) * (dim % input.ndim) + (index,)]


def _pieces(input: SplitTensor, sizes: Sequence[int], dim: int) -> Any:
    splits = input.splits
    dim %= input.ndim
    if sum(sizes) != input.shape[dim]:
        return NotImplemented
    if dim not in layouts.split_dims(splits):
        parts = input.local.split(list(sizes), dim)
        return tuple(wrap(part, splits, input.stride()) for part in parts)
    if 0 in sizes:
        return NotImplemented
    bounds = list(itertools.accumulate(map(int, sizes), initial=0))
    local_sizes = np.diff([_held_before(splits, dim, bound) for bound in bounds]).tolist()
    pieces = []
    for piece, start, stop in zip(
        input.local.split(local_sizes, dim), bounds, bounds[1:], strict=False
    ):
        own = (s._replace(owners=s.owners[start:stop]) if s.dim == dim else s for s in splits)
        pieces.append(_view(piece, tuple(own), input.stride()))
    return tuple(pieces)


@rule("split", "split_with_sizes")
def _split(function: Function, input: SplitTensor, sizes: Any, dim: int = 0) -> Any:
    if isinstance(sizes, Sequence):
        return _pieces(input, sizes, dim)
    count, rest = divmod(input.shape[dim], sizes)
    return _pieces(input, [sizes] * count + [rest] * bool(rest), dim)


@rule("chunk")
def _chunk(function: Function, input: SplitTensor, chunks: int, dim: int = 0) -> Any:
    size = input.shape[dim]
    return _split(function, input, -(-size // chunks), dim) if size else NotImplemented


@rule("tensor_split")
def _tensor_split(function: Function, input: SplitTensor, sections: Any, dim: int = 0) -> Any:
    size = input.shape[dim]
    if isinstance(sections, Tensor) and not subclasses.is_traced(sections):
        sections = sections.tolist()
    if isinstance(sections, Tensor) or sections == 0:
        return NotImplemented
    if isinstance(sections, int):
        sizes = [size // sections + (index < size % sections) for index in range(sections)]
    else:
        sizes = np.diff([0, *sections, size]).tolist()
    return _pieces(input, sizes, dim) if min(sizes) > 0 else NotImplemented


@rule("unbind")
def _unbind(function: Function, input: SplitTensor, dim: int = 0) -> Any:
    dim %= input.ndim
    if dim in layouts.split_dims(input.splits):
        return NotImplemented
    splits = tuple(split.moved(split.dim - (split.dim > dim)) for split in input.splits)
    strides = [stride for d, stride in enumerate(input.stride()) if d != dim]
    return tuple(wrap(piece, splits, strides) for piece in input.local.unbind(dim))


@rule("__iter__")
def _iterate(function: Function, input: SplitTensor) -> Any:
    return iter(input.unbind())


@rule("index_select")
def _index_select(function: Function, input: Tensor, dim: int, index: Tensor) -> Any:
    labels = labels_except(input.ndim, [dim])
    (local,), choices = align([(input, labels)])
    return wrap(local.index_select(dim, whole(index)), layout_for(choices, labels))


def _one_run(tensor: Tensor, dim: int) -> Split | None:
    """Returns the split of a dimension, if it is the only one and gives each rank a single run."""
    splits = [split for split in splits_of(tensor) if split.dim == dim]
    is_simple = len(splits) == 1 and len(layouts.runs_of(splits[0].owners)) == splits[0].axis.size
    return splits[0] if is_simple else None


def _local_ids(ids: Tensor, split: Split) -> tuple[Tensor, Tensor]:
    """Returns indices into this rank's run, and where they belong to another rank instead."""
    (span,) = layouts.held_spans((split,), split.dim)
    # An id that no rank has stays out of range, so that its lookup still fails.
    is_valid = (ids >= 0) & (ids < len(split.owners))
    is_elsewhere = is_valid & ((ids < span.start) | (ids >= span.stop))
    local_ids = torch.where(is_valid, ids - span.start, len(split.owners))
    return local_ids.masked_fill(is_elsewhere, 0), is_elsewhere


@rule("gather")
def _gather(function: Function, input: Tensor, dim: int, index: Tensor) -> Any:
    dim %= input.ndim
    if not _agree_except(dim, input, index):
        return NotImplemented
    labels = labels_except(input.ndim, [dim])
    split = _one_run(input, dim)
    if split is None:
        (local, ids), choices = align([(input, labels), (index, labels)])
        return wrap(local.gather(dim, ids), layout_for(choices, labels))
    others = tuple(other for other in splits_of(input) if other != split)
    ids, is_elsewhere = _local_ids(local_part(index, others), split)
    # Unlike `gather`, indexing does not keep its input for the backward pass.
    grid = [
        ids
        if d == dim
        else torch.arange(size, device=ids.device).view(-1, *[1] * (ids.ndim - d - 1))
        for d, size in enumerate(ids.shape)
    ]
    picked = local_part(input, splits_of(input))[tuple(grid)]
    return wrap(all_reduce(picked.masked_fill(is_elsewhere, 0), split.axis), others)


@rule("take_along_dim")
def _take_along_dim(function: Function, input: Tensor, indices: Tensor, dim: Any = None) -> Any:
    if dim is None or input.ndim != indices.ndim:
        return NotImplemented
    is_same_shape = _agree_except(dim % input.ndim, input, indices)
    return (
        _gather(function, input, dim, indices % input.shape[dim])
        if is_same_shape
        else NotImplemented
    )


@rule("scatter", "scatter_", "scatter_add", "scatter_add_")
def _scatter(
    function: Function, input: Tensor, dim: int, index: Tensor, src: Any = None, value: Any = None
) -> Any:
    dim %= input.ndim
    source = value if src is None else src
    writes = is_in_place(function, {})
    tensors = [index, source] if isinstance(source, Tensor) else [index]
    if not _agree_except(dim, input, *tensors) or dim in layouts.split_dims(splits_of(input)):
        return NotImplemented
    labels = labels_except(input.ndim, [dim])
    (local, ids, values), choices = align([(x, labels) for x in (input, index, source)])
    if writes and len(choices) != len(splits_of(input)):
        return NotImplemented
    result = function(local, dim, ids, values)
    return input if writes else wrap(result, layout_for(choices, labels))


def _agree_except(dim: int, first: Tensor, *others: Tensor) -> bool:
    sizes = [(*tensor.shape[:dim], *tensor.shape[dim + 1 :]) for tensor in (first, *others)]
    return all(tensor.ndim == first.ndim for tensor in others) and sizes.count(sizes[0]) == len(
        sizes
    )


@rule("one_hot")
def _one_hot(function: Function, input: SplitTensor, num_classes: int = -1) -> Any:
    if num_classes < 0:
        return NotImplemented
    return wrap(function(input.local, num_classes), input.splits)


@rule("embedding")
def _embedding(
    function: Function,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if input.is_floating_point() or max_norm is not None or scale_grad_by_freq or sparse:
        return NotImplemented
    split = _one_run(weight, 0)
    splits = tuple(s for s in splits_of(input) if split is None or s.axis != split.axis)
    ids = local_part(input, splits)
    if split is None:
        return wrap(F.embedding(ids, whole(weight), padding_idx), splits)
    (span,) = layouts.held_spans((split,), 0)
    if padding_idx is not None:
        padding_idx %= len(weight)
        padding_idx = padding_idx - span.start if padding_idx in span else None
    ids, is_elsewhere = _local_ids(ids, split)
    rows = F.embedding(ids, local_part(weight, (split,)), padding_idx)
    return wrap(all_reduce(rows.masked_fill(is_elsewhere.unsqueeze(-1), 0), split.axis), splits)
