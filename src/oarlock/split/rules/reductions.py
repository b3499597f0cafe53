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
    **dict.fromkeys(("amin", "argmin", "max", "min", "prod"), (0, None)),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean", "count_nonzero"), (0, None)),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"), (0, None)),
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm", "roll"), (1, None)),
    **dict.fromkeys(("sort", "argsort", "glu"), (0, -1)),
    "topk": (1, -1),
    "normalize": (1, 1),
    "flip": (0, None),
}


def _dims(dim: Any, ndim: int) -> list[int]:
    if dim is None or isinstance(dim, bool) or (isinstance(dim, Sequence) and not dim):
        return list(range(ndim))
    return [range(ndim)[d] for d in (dim if isinstance(dim, Sequence) else [dim])]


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
        dim = next((kwargs[key] for key in ("dim", "dims") if key in kwargs), dim)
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


@rule("any", "all")
def _in_two_stages(
    function: Function, input: SplitTensor, dim: Any = None, keepdim: bool = False
) -> Any:
    """Reduces each rank's part, and then the ranks' results."""
    dims = _dims(dim, input.ndim)
    reduced = [split for split in input.splits if split.dim in dims]
    kept = _without(input.splits, dims, keepdim=True)
    if len(reduced) > len(layouts.split_dims(tuple(reduced))):
        return along(function, input, dims, dims, keepdim)
    local = input.local
    if reduced:
        by_rank = [Split(axis, d, bytes(range(axis.size))) for axis, d, _ in reduced]
        partial = wrap(function(local, dims, True), (*kept, *by_rank))
        (local,), _ = align([(partial, labels_except(input.ndim, dims))])
    return wrap(function(local, dims, keepdim), _without(kept, dims, keepdim))


@rule("amax")
def _largest(function: Function, input: SplitTensor, dim: Any = (), keepdim: bool = False) -> Any:
    if input.requires_grad and torch.is_grad_enabled():  # All ties have to share the gradient.
        return along(function, input, _dims(dim, input.ndim), dim, keepdim)
    return _in_two_stages(function, input, dim, keepdim)


@rule("argmax")
def _index_of_largest(
    function: Function, input: SplitTensor, dim: int | None = None, keepdim: bool = False
) -> Any:
    if dim is None:
        return NotImplemented
    dim = range(input.ndim)[dim]
    if dim not in layouts.split_dims(input.splits):
        return along(function, input, [dim], dim, keepdim)
    values = input.detach()
    is_largest = (values == values.amax(dim, True)) | values.isnan()
    # Counted from the end, the first of the largest has the highest number.
    length = input.shape[dim]
    numbers = torch.arange(length, 0, -1, dtype=torch.int32, device=input.device)
    numbers = is_largest * numbers.view(-1, *[1] * (input.ndim - dim - 1))
    return length - numbers.amax(dim, keepdim).long()


def shifted_by_largest(input: Tensor, dims: Any) -> tuple[Tensor, Tensor]:
    """Subtracts the largest value, so that `exp` cannot overflow. Returns that value too."""
    largest = input.detach().amax(dims, True)
    largest = largest.masked_fill(largest.isinf(), 0)
    return input - largest, largest


@rule("logsumexp")
def _logsumexp(function: Function, input: SplitTensor, dim: Any, keepdim: bool = False) -> Any:
    dims = _dims(dim, input.ndim)
    if not input.is_floating_point() or layouts.split_dims(input.splits).isdisjoint(dims):
        return along(function, input, dims, dims, keepdim)
    dtype = function(input.local.new_zeros(1), 0).dtype
    shifted, largest = shifted_by_largest(input.to(torch.promote_types(dtype, torch.float32)), dims)
    result = (shifted.exp().sum(dims, True).log() + largest).to(dtype)
    return result if keepdim else result.squeeze(dims)


@rule("cosine_similarity")
def _cosine(function: Function, x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    ndim = max(x1.ndim, x2.ndim)
    labels = labels_except(ndim, [dim])
    parts, choices = align([(x1, labels), (x2, labels)])
    return wrap(
        function(*parts, dim, eps), _without(layout_for(choices, labels), [dim % ndim], False)
    )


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
    shifted, _ = shifted_by_largest(input.to(torch.promote_types(dtype, torch.float32)), dim)
    exps = shifted.exp()
    total = exps.sum(dim, True)
    return (exps / total if function.__name__ == "softmax" else shifted - total.log()).to(dtype)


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
