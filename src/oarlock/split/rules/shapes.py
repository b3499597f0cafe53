"""Rules for the operations that rearrange, repeat or join tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.compat import fsdp as fsdp_compat
from oarlock.split import layouts
from oarlock.split.alignment import Choice, align, choose, layout_for
from oarlock.split.dispatch import Function, rule
from oarlock.split.layouts import Split
from oarlock.split.tensor import SplitTensor, local_part, splits_of, wrap


def _sizes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Returns numbers that were given one by one, as a sequence, or as a keyword's sequence."""
    values = (*args, *kwargs.values())
    sizes = values[0] if len(values) == 1 and isinstance(values[0], Sequence) else values
    return [int(size) if isinstance(size, Tensor) else size for size in sizes]


def _view_strides(input: Tensor, shape: list[int]) -> list[int] | None:
    """Returns the strides of a view with this shape, or None if a reshape has to copy."""
    # Each chunk is a run of dimensions that lie in memory like one, with its size and its stride.
    chunks: list[list[int]] = []
    for size, stride in zip(reversed(input.shape), reversed(input.stride()), strict=True):
        if size != 1 and chunks and stride == chunks[-1][0] * chunks[-1][1]:
            chunks[-1][0] *= size
        elif size != 1:
            chunks.append([size, stride])
    strides = []
    for size in reversed(shape):
        if size == 1:
            strides.append(chunks[0][1] if chunks else 1)
            continue
        if chunks[0][0] % size:
            return None
        strides.append(chunks[0][1])
        chunks[0] = [chunks[0][0] // size, chunks[0][1] * size]
        if chunks[0][0] == 1:
            del chunks[0]
    return strides[::-1]


def _reshape_to(input: SplitTensor, shape: list[int], may_copy: bool = True) -> Any:
    old = input.shape
    if -1 in shape and (known := -math.prod(shape)) > 0:
        shape[shape.index(-1)] = input.numel() // known
    if math.prod(shape) != input.numel() or not input.numel():
        return NotImplemented
    splits = []
    for split in input.splits:
        new = layouts.reshaped(split, old, shape)
        if new is None:
            return NotImplemented
        splits.append(new)
    strides = None if input.is_contiguous() else _view_strides(input, shape)
    local = input.local
    if strides is None and may_copy and not input.is_contiguous():
        local = local.clone(memory_format=torch.contiguous_format)
    return wrap(local.reshape(layouts.local_shape(shape, tuple(splits))), tuple(splits), strides)


@rule("contiguous")
def _contiguous(
    function: Function, input: SplitTensor, memory_format: Any = torch.contiguous_format
) -> Any:
    if input.is_contiguous(memory_format=memory_format):
        return wrap(input.local.contiguous(memory_format=memory_format), input.splits)
    return wrap(input.local.clone(memory_format=memory_format), input.splits)


@rule("squeeze_", "unsqueeze_", "transpose_", "swapaxes_", "swapdims_", "t_")
def _reshape_in_place(function: Function, input: SplitTensor, *args: Any, **kwargs: Any) -> Any:
    view = getattr(input, function.__name__.removesuffix("_"))(*args, **kwargs)
    fsdp_compat.take_over(input, view)
    input.local = view.local
    input.splits = view.splits
    return input


@rule("view", "reshape")
def _reshape(function: Function, input: SplitTensor, *args: Any, **kwargs: Any) -> Any:
    shape = _sizes(args, kwargs)
    if shape and isinstance(shape[0], torch.dtype):
        has_same_size = shape[0].itemsize == input.itemsize
        return wrap(input.local.view(shape[0]), input.splits) if has_same_size else NotImplemented
    return _reshape_to(input, shape, may_copy=function.__name__ == "reshape")


@rule("view_as", "reshape_as", "expand_as")
def _with_shape_of(function: Function, input: Tensor, other: Tensor) -> Any:
    return getattr(input, function.__name__.removesuffix("_as"))(other.shape)


@rule("flatten", "ravel")
def _flatten(function: Function, input: SplitTensor, start_dim: int = 0, end_dim: int = -1) -> Any:
    shape = list(input.shape)
    dims = slice(start_dim % len(shape), end_dim % len(shape) + 1)
    shape[dims] = [math.prod(shape[dims])]
    return _reshape_to(input, shape)


@rule("unflatten")
def _unflatten(function: Function, input: SplitTensor, dim: int, sizes: Sequence[int]) -> Any:
    shape = list(input.shape)
    dim %= len(shape)
    shape[dim : dim + 1] = sizes
    return _reshape_to(input, shape)


@rule("unsqueeze")
def _unsqueeze(function: Function, input: SplitTensor, dim: int) -> Any:
    local = input.local.unsqueeze(dim)
    dim %= local.ndim
    strides = list(input.stride())
    strides.insert(dim, strides[dim] * input.shape[dim] if dim < input.ndim else 1)
    splits = tuple(split.moved(split.dim + (split.dim >= dim)) for split in input.splits)
    return wrap(local, splits, strides)


@rule("squeeze")
def _squeeze(function: Function, input: SplitTensor, dim: Any = None) -> Any:
    shape = input.shape
    dims = range(len(shape)) if dim is None else [dim] if isinstance(dim, int) else dim
    removed = [d % len(shape) for d in dims if shape[d] == 1]
    splits = (
        split.moved(split.dim - sum(d < split.dim for d in removed)) for split in input.splits
    )
    strides = [stride for d, stride in enumerate(input.stride()) if d not in removed]
    return wrap(input.local.squeeze(removed), tuple(splits), strides)


def _permuted(input: SplitTensor, order: Sequence[int]) -> Tensor:
    local = input.local.permute(*order)
    order = [dim % len(order) for dim in order]
    splits = tuple(split.moved(order.index(split.dim)) for split in input.splits)
    strides = input.stride()
    return wrap(local, splits, [strides[dim] for dim in order])


@rule("permute")
def _permute(function: Function, input: SplitTensor, *args: Any, **kwargs: Any) -> Any:
    return _permuted(input, _sizes(args, kwargs))


@rule("transpose", "swapaxes", "swapdims", "mT")
def _transpose(function: Function, input: SplitTensor, dim0: int = -2, dim1: int = -1) -> Any:
    order = list(range(input.ndim))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permuted(input, order)


@rule("t", "T")
def _reverse(function: Function, input: SplitTensor) -> Any:
    return _permuted(input, range(input.ndim)[::-1])


@rule("movedim", "moveaxis")
def _move(function: Function, input: SplitTensor, source: Any, destination: Any) -> Any:
    if not isinstance(source, int):
        return NotImplemented
    order = list(range(input.ndim))
    moved = order.pop(source)
    order.insert(destination % input.ndim, moved)
    return _permuted(input, order)


@rule("expand", "broadcast_to")
def _expand(function: Function, input: SplitTensor, *args: Any, **kwargs: Any) -> Any:
    shape = _sizes(args, kwargs)
    splits = tuple(split.moved(split.dim + len(shape) - input.ndim) for split in input.splits)
    if any(shape[split.dim] not in (-1, len(split.owners)) for split in splits):
        return NotImplemented
    local = input.local.expand(layouts.local_shape(shape, splits))
    old = zip(input.shape, input.stride(), strict=True)
    strides = [0] * (len(shape) - input.ndim) + [0 if size == 1 else stride for size, stride in old]
    return wrap(local, splits, strides)


@rule("broadcast_tensors")
def _broadcast(function: Function, *tensors: Tensor) -> Any:
    ndim = max(tensor.ndim for tensor in tensors)
    shapes = [(1,) * (ndim - tensor.ndim) + tuple(tensor.shape) for tensor in tensors]
    shape = [next((size for size in sizes if size != 1), 1) for sizes in zip(*shapes, strict=True)]
    return tuple(tensor.expand(shape) for tensor in tensors)


@rule("repeat")
def _repeat(function: Function, input: SplitTensor, *args: Any, **kwargs: Any) -> Any:
    repeats = _sizes(args, kwargs)
    if 0 in repeats:
        return NotImplemented
    added = len(repeats) - input.ndim
    splits = (
        Split(axis, dim + added, owners * repeats[dim + added])
        for axis, dim, owners in input.splits
    )
    return wrap(input.local.repeat(repeats), tuple(splits))


@rule("repeat_interleave")
def _repeat_interleave(
    function: Function, input: Tensor, repeats: Any, dim: int | None = None, output_size: Any = None
) -> Any:
    if dim is None or isinstance(repeats, Tensor) or not repeats:
        return NotImplemented
    assert isinstance(input, SplitTensor)
    splits = [
        split._replace(owners=layouts.as_array(split.owners).repeat(repeats).tobytes())
        if split.dim == dim % input.ndim
        else split
        for split in input.splits
    ]
    return wrap(input.local.repeat_interleave(repeats, dim), tuple(splits))


@rule("stack")
def _stack(function: Function, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    if any(tensor.shape != tensors[0].shape for tensor in tensors):
        return NotImplemented
    labels: list[int | None] = list(range(tensors[0].ndim))
    parts, choices = align([(tensor, labels) for tensor in tensors])
    local = torch.stack(parts, dim)
    labels.insert(dim % local.ndim, None)
    return wrap(local, layout_for(choices, labels))


@rule("cat", "concat", "concatenate")
def _cat(function: Function, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    # PyTorch skips empty vectors, with which caches begin, but lets them take part in the dtype.
    skipped = [tensor for tensor in tensors if tensor.shape == (0,)]
    tensors = [tensor for tensor in tensors if tensor.shape != (0,)]
    labels = range(tensors[0].ndim)
    dim = labels[dim]
    if any(_others(tensor, dim) != _others(tensors[0], dim) for tensor in tensors):
        return NotImplemented
    choices = choose([(tensor, labels) for tensor in tensors])
    parts = []
    joined = dict.fromkeys((choice.axis for choice in choices if choice.label == dim), b"")
    for tensor in tensors:
        own = tuple(_for_piece(choice, tensor, dim) for choice in choices)
        parts.append(local_part(tensor, layout_for(own, labels)))
        for choice in own:
            if choice.label == dim:
                joined[choice.axis] += choice.owners
    splits = [
        split._replace(owners=joined.get(split.axis, split.owners))
        for split in layout_for(choices, labels)
    ]
    if not layouts.is_shared_by_all(tuple(splits)):
        return NotImplemented
    return wrap(torch.cat([*skipped, *parts], dim), tuple(splits))


def _others(tensor: Tensor, dim: int) -> tuple[int, ...]:
    return (*tensor.shape[:dim], *tensor.shape[dim + 1 :])


def _for_piece(choice: Choice, tensor: Tensor, dim: int) -> Choice:
    """Returns a choice for one of the tensors that are joined, which keeps any owners it has."""
    if choice.label != dim:
        return choice
    for split in splits_of(tensor):
        if (split.axis, split.dim) == (choice.axis, dim):
            return choice._replace(owners=split.owners)
    return choice._replace(owners=layouts.even(int(tensor.shape[dim]), choice.axis.size))


@rule("pad")
def _pad(
    function: Function, input: SplitTensor, pad: Sequence[int], *args: Any, **kwargs: Any
) -> Any:
    padded = {input.ndim - 1 - index // 2 for index, amount in enumerate(pad) if amount}
    if padded & layouts.split_dims(input.splits):
        return NotImplemented
    return wrap(function(input.local, pad, *args, **kwargs), input.splits)
