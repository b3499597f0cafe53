"""Lets a layer that knows about the axes work on plain local tensors.

A layer asks for the layout that it needs with `to_local`, whatever its input has, and declares the
layout of its result with `from_local`. Outside the tensor and context axes, both do nothing. The
compiler puts these functions in its graph whole (see `compiling`).
"""

from torch import Tensor

from oarlock import compat
from oarlock.compat import interception
from oarlock.split import layouts
from oarlock.split.layouts import Layout, Split
from oarlock.split.state import state
from oarlock.split.tensor import local_part, splits_of, wrap


def _standard_layout(tensor: tuple[int, int] | None, context: tuple[int, int] | None) -> Layout:
    """Returns even chunks on the tensor axis and a zigzag on the context axis.

    Each argument is a dimension and its whole length, or None if the axis is to split nothing.
    """
    splits = []
    if context is not None and state.context.size > 1:
        dim, length = context
        splits.append(Split(state.context, dim, layouts.zigzag(int(length), state.context.size)))
    if tensor is not None and state.tensor.size > 1:
        dim, length = tensor
        if splits and splits[0].dim == dim:
            owners = layouts.within(splits[0].owners, state.tensor.size)
        else:
            owners = layouts.even(int(length), state.tensor.size)
        splits.append(Split(state.tensor, dim, owners))
    return tuple(splits)


def to_local(x: Tensor, tensor_dim: int | None = None, context_dim: int | None = None) -> Tensor:
    """Returns this rank's part of `x`, when the two axes split these dimensions."""
    tensor = None if tensor_dim is None else (tensor_dim, x.shape[tensor_dim])
    context = None if context_dim is None else (context_dim, x.shape[context_dim])
    return local_part(x, _standard_layout(tensor, context))


def from_local(
    local: Tensor, tensor: tuple[int, int] | None = None, context: tuple[int, int] | None = None
) -> Tensor:
    """Undoes `to_local`, given for each axis the dimension that it splits and its whole length."""
    splits = _standard_layout(tensor, context)
    result = wrap(local, splits)
    return result if layouts.is_shared_by_all(splits) else local_part(result, ())


def split_like(x: Tensor, like: Tensor) -> Tensor:
    """Splits a plain tensor as `like` is split, along the dimensions in which it is as long."""
    splits = tuple(split for split in splits_of(like) if x.shape[split.dim] == len(split.owners))
    return wrap(local_part(x, splits), splits)


@compat.assume_constant_result
def token_spans(length: int) -> tuple[tuple[int, int], ...]:
    """Returns the start and the stop of each run of tokens that `to_local` gives this rank."""
    splits = _standard_layout(None, (0, length))
    spans = layouts.held_spans(splits, 0) if splits else [range(length)]
    return tuple((span.start, span.stop) for span in spans)


def split_tokens(x: Tensor, dim: int) -> Tensor:
    """Splits a dimension over the context axis, unless that axis has split `x` already."""
    axis = state.context
    if axis.size == 1 or any(split.axis == axis for split in splits_of(x)):
        return x
    if interception.is_in_function_transform():
        return x
    splits = (*splits_of(x), Split(axis, dim, layouts.zigzag(int(x.shape[dim]), axis.size)))
    if not layouts.is_shared_by_all(splits):
        return x
    local = local_part(x, splits)
    # A view would keep all the tokens in memory.
    return wrap(local.clone() if compat.is_view(local) else local, splits)
