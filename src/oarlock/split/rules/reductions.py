"""Rules for the operations that work along some dimensions, and leave the others alone."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.distributed.collectives import all_reduce
from oarlock.split import layouts
from oarlock.split.alignment import align, labels_except, layout_for, wrap_all
from oarlock.split.dispatch import Function, rule
from oarlock.split.layouts import Layout, Split
from oarlock.split.rules.pointwise import pointwise
from oarlock.split.tensor import SplitTensor, all_whole, wrap

# For each operation: the position of its `dim` after the tensor, and the default of that. The
# default None stands for all dimensions.
_ALONG: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("amax", "amin", "argmax", "argmin", "max", "min", "prod"), (0, None)),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean", "count_nonzero"), (0, None)),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"), (0, None)),
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm", "roll"), (1, None)),
    **dict.fromkeys(("sort", "argsort", "glu"), (0, -1)),
    "topk": (1, -1),
    "normalize": (1, 1),
    "flip": (0, None),
}


def _dims(dim: Any, ndim: int) -> list[int]:
    if isinstance(dim, Sequence) and dim:
        return [range(ndim)[d] for d in dim]
    return [range(ndim)[dim]] if type(dim) is int else list(range(ndim))


def _without(splits: Layout, dims: list[int], keepdim: bool) -> Layout:
    """Returns the splits that are left after a reduction over `dims`."""
    kept = (split for split in splits if split.dim not in dims)
    return tuple(s if keepdim else s.moved(s.dim - sum(d < s.dim for d in dims)) for s in kept)


def along(function: Function, input: Tensor, dims: list[int], /, *args: Any, **kwargs: Any) -> Any:
    """Runs an operation that needs `dims` whole. Its results may have lost those dimensions."""
    labels = labels_except(input.ndim, dims)
    (local,), choices = align([(input, labels)])
    args, kwargs = all_whole((args, kwargs))
    result = function(local, *args, **kwargs)
    first = result if isinstance(result, Tensor) else result[0]
    return wrap_all(result, _without(layout_for(choices, labels), dims, first.ndim == input.ndim))


@rule(*_ALONG)
def _along_dim(function: Function, input: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    name = function.__name__
    if name in ("max", "min") and isinstance(args[0] if args else kwargs.get("other"), Tensor):
        return pointwise(function, input, *args, **kwargs)
    position, dim = _ALONG[name]
    if name == "flip" and len(args) > 1:
        dim = args  # type: ignore[assignment]
    elif len(args) > position:
        dim = args[position]
    else:
        dim = next((kwargs[key] for key in ("dim", "dims", "axis") if key in kwargs), dim)
    return along(function, input, _dims(dim, input.ndim), *args, **kwargs)


@rule("tril", "triu")
def _triangle(function: Function, input: Tensor, diagonal: int = 0) -> Any:
    return along(function, input, [input.ndim - 2, input.ndim - 1], diagonal)


@rule("layer_norm", "rms_norm")
def _norm(function: Function, input: Tensor, shape: Any, /, *args: Any, **kwargs: Any) -> Any:
    count = len(shape) if isinstance(shape, Sequence) else 1
    return along(function, input, list(range(input.ndim))[-count:], shape, *args, **kwargs)


@rule("sum", "mean")
def _sum(
    function: Function,
    input: SplitTensor,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Any:
    dims = _dims(dim, input.ndim)
    splits = _without(input.splits, dims, keepdim)
    summed = [split.axis for split in input.splits if split.dim in dims]
    if not summed:
        return wrap(function(input.local, dims, keepdim, dtype=dtype), splits)
    if input.is_complex() or (function.__name__ == "mean" and not input.is_floating_point()):
        return NotImplemented
    # As in one process, the sum is rounded to 16 bits only once it is complete.
    is_half = (dtype or input.dtype) in (torch.float16, torch.bfloat16)
    total = input.local.sum(dims, keepdim, dtype=torch.float32 if is_half else dtype)
    for axis in summed:
        total = all_reduce(total, axis)
    if function.__name__ == "mean":
        total = total / math.prod(input.shape[d] for d in dims)
    if is_half:
        total = total.to(function(input.local.new_zeros(1), dtype=dtype).dtype)
    return wrap(total, splits)


@rule("logsumexp", "any", "all")
def _in_two_stages(
    function: Function, input: SplitTensor, dim: Any = None, keepdim: bool = False
) -> Any:
    """Reduces each rank's part, and then the ranks' results."""
    dims = _dims(dim, input.ndim)
    reduced = [split for split in input.splits if split.dim in dims]
    kept = _without(input.splits, dims, keepdim=True)
    if len(reduced) > len(layouts.split_dims(tuple(reduced))):
        return NotImplemented
    local = input.local
    if reduced:
        by_rank = [Split(axis, d, bytes(range(axis.size))) for axis, d, _ in reduced]
        partial = wrap(function(local, dims, True), (*kept, *by_rank))
        (local,), _ = align([(partial, labels_except(input.ndim, dims))])
    return wrap(function(local, dims, keepdim), _without(kept, dims, keepdim))


@rule("softmax", "log_softmax")
def _softmax(
    function: Function,
    input: SplitTensor,
    dim: int | None = None,
    dtype: torch.dtype | None = None,
    _stacklevel: int = 3,
) -> Any:
    if dim is None:
        return NotImplemented
    if dim % input.ndim not in layouts.split_dims(input.splits):
        return wrap(function(input.local, dim, dtype=dtype), input.splits)
    # The dtype of the result depends on autocast.
    dtype = function(input.local.new_zeros(1), 0, dtype=dtype).dtype
    values = input.to(torch.promote_types(dtype, torch.float32))
    # A rank may have nothing but minus infinity, whose log-sum-exp has no gradient.
    finite = values.clamp(min=torch.finfo(values.dtype).min)
    logs = values - finite.logsumexp(dim, keepdim=True)
    return (logs.exp() if function.__name__ == "softmax" else logs).to(dtype)


@rule("conv1d", "conv2d")
def _depthwise_convolution(
    function: Function,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    """Keeps the channels split if each is convolved by itself, as in a state-space model."""
    if input.ndim != weight.ndim or not groups == input.shape[1] == len(weight):
        return NotImplemented
    rest = [None] * (input.ndim - 2)
    labels = ["samples", "channels", *rest]
    of_weight = ["channels", None, *rest]
    (local, kernel, offset), choices = align(
        [(input, labels), (weight, of_weight), (bias, ["channels"])]
    )
    result = function(local, kernel, offset, stride, padding, dilation, len(kernel))
    return wrap(result, layout_for(choices, labels))
