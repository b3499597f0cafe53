"""`LazyLogits`: the result of an output layer, which is computed only if a use needs its values.

Autograd treats it as any tensor, with the ordinary graph. Below autograd, a view, a cast or a
choice of rows gives another such tensor, and any other operator gets the real values. Only
`F.cross_entropy` does without them, in `logits.losses`.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_variadic

from oarlock import compat
from oarlock.compat import fsdp as fsdp_compat
from oarlock.compat import interception, subclasses
from oarlock.logits import buffers
from oarlock.logits.buffers import Buffer, LayerCall
from oarlock.logits.chunked import logits_dtype

aten = torch.ops.aten

_VIEWS = frozenset(
    getattr(aten, name)
    for name in (
        *("view", "_unsafe_view", "_reshape_alias", "alias", "detach", "as_strided", "expand"),
        *("slice", "select", "split", "split_with_sizes", "unbind"),
        *("transpose", "t", "permute", "squeeze", "unsqueeze"),
    )
)
# These methods reach a tensor's memory without an operator, or give a result that is often kept.
_OF_MEMORY = frozenset(
    {
        *("numpy", "tolist", "data_ptr", "untyped_storage", "storage", "__array__", "__dlpack__"),
        *("__reduce_ex__", "__deepcopy__", "__repr__", "__format__", "share_memory_", "detach"),
    }
)
_OF_GRADIENT = frozenset({"register_hook", "retain_grad", "grad", "backward"})
_OWN_HOOKS = ("oarlock.", "torch.distributed.")

open_calls: weakref.WeakSet[LayerCall] = weakref.WeakSet()
"""The calls of this batch whose logits still exist."""


class LazyLogits(Tensor):
    """A view of a `Buffer`. It has no memory of its own."""

    buffer: Buffer
    cross_entropy: Callable[..., Any]
    """Computes `F.cross_entropy`, or returns `NotImplemented`. `logits.losses` sets it."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if not all(kind in (LazyLogits, Tensor) for kind in types):
            return NotImplemented
        return _call_function(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return _call_operator(operator, args, kwargs or {})


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Does what `F.linear` does, but returns `LazyLogits` where it can."""
    if has_torch_function_variadic(input, weight, bias):
        return handle_torch_function(linear, (input, weight, bias), input, weight, bias)
    operands = [x for x in (input, weight, bias) if x is not None]
    dtype = logits_dtype(weight)
    is_usual = all(_is_plain(x) and x.device == weight.device for x in operands)
    if not is_usual or input.ndim < 2 or not input.numel() or input.shape[-1] != weight.shape[1]:
        return F.linear(input, weight, bias)
    if len(weight) < 2 or any(logits_dtype(x) != dtype for x in operands):
        return F.linear(input, weight, bias)
    needs_no_copy = dtype == weight.dtype or not torch.is_grad_enabled()
    if needs_no_copy and 2 * input.shape[:-1].numel() < input.shape[-1]:
        return F.linear(input, weight, bias)  # These logits are far smaller than the weight.
    # These are copies, because the model may go on to change them, and FSDP to free them.
    hidden = input.to(dtype, copy=True, memory_format=torch.contiguous_format).flatten(0, -2)
    bias = None if bias is None else bias.clone()
    matrix = weight.detach().to(dtype, copy=True)
    # Freezing or thawing the weight after the call must have no effect on its gradient.
    is_trained = weight.requires_grad and torch.is_grad_enabled()
    weight = weight.view_as(weight) if is_trained else weight.detach()
    call = LayerCall(hidden, weight, bias, matrix)
    open_calls.add(call)
    return OutputLayerFunction.apply(hidden, weight, bias, call, input.shape[:-1])


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_meta
    return type(tensor) in (Tensor, nn.Parameter) and is_dense and tensor.is_floating_point()


class OutputLayerFunction(torch.autograd.Function):
    """A linear layer that returns `LazyLogits`, and has the ordinary backward pass."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, call: LayerCall, sizes: Any
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.set_materialize_grads(False)
        buffer = Buffer(call, None, range(len(weight)), hidden.dtype)
        return _wrap(buffer, torch.empty(*sizes, len(weight), device="meta"), hidden.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 5
        hidden, weight = ctx.saved_tensors
        rows = gradient.reshape(-1, len(weight))
        needs_grad = ctx.needs_input_grad
        grad_hidden = rows @ weight.to(rows.dtype) if needs_grad[0] else None
        grad_weight = rows.T @ hidden if needs_grad[1] else None
        return grad_hidden, grad_weight, rows.sum(0) if needs_grad[2] else None, None, None


def computed(tensor: Any) -> Any:
    """Returns a plain copy of `LazyLogits`, through which gradients flow. It passes others on."""
    if not isinstance(tensor, LazyLogits):
        return tensor
    tensor.buffer.values()
    return tensor.clone()


def inputs_behind(tensor: Tensor) -> Tensor:
    """Returns the output layer's input for each row of `LazyLogits`. It passes other tensors on."""
    if not isinstance(tensor, LazyLogits) or tensor.buffer.call.is_computed:
        return tensor
    dim = buffers.class_dim(tensor, tensor.buffer)
    if not dim:
        return tensor
    return tensor.buffer.call.hidden.detach()[buffers.selection_of(tensor, tensor.buffer, dim).rows]


def _wrap(buffer: Buffer, like: Tensor, dtype: torch.dtype) -> LazyLogits:
    """Returns the view of a buffer that has the shape, the strides and the offset of `like`."""
    with torch.inference_mode(False):
        logits = subclasses.make_view_wrapper(LazyLogits, like, dtype, buffer.call.hidden.device)
    logits.buffer = buffer
    return logits


def _values(value: Any) -> Any:
    if not isinstance(value, LazyLogits):
        return value
    return value.buffer.values().as_strided(value.shape, value.stride(), value.storage_offset())


@interception.run_uncompiled
def _call_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    with fsdp_compat.without_subclass_functions():
        if function is F.cross_entropy:
            result = LazyLogits.cross_entropy(*args, **kwargs)
            if result is not NotImplemented:
                return result
        elif name in _OF_MEMORY and args and isinstance(args[0], LazyLogits):
            args[0].buffer.call.compute_all()
            plain = _values(args[0]).requires_grad_(args[0].requires_grad)
            return function(plain, *args[1:], **kwargs)
        elif getattr(getattr(function, "__self__", None), "__name__", "") == "data":
            return _access_data(*args)
        elif name in _OF_GRADIENT and not _is_own_hook(args[-1]):
            for leaf in compat.tree_leaves((args, kwargs)):
                if isinstance(leaf, LazyLogits):
                    leaf.buffer.call.is_watched = True
        return function(*args, **kwargs)


def _access_data(logits: LazyLogits, *replacement: Tensor) -> Tensor | None:
    """Gets or sets `logits.data`."""
    logits.buffer.call.compute_all()
    if not replacement:
        return _values(logits)
    values = replacement[0].detach()
    logits.buffer = logits.buffer.copy()
    _values(logits).copy_(values)
    return None


def _is_own_hook(hook: Any) -> bool:
    """Returns whether a value is one of the hooks with which sharding follows a backward pass."""
    return callable(hook) and getattr(hook, "__module__", "").startswith(_OWN_HOOKS)


@interception.run_uncompiled
def _call_operator(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with fsdp_compat.without_subclass_functions():
        first = args[0] if args else None
        if isinstance(first, LazyLogits):
            result = _without_values(operator, first, args[1:], kwargs)
            if result is not NotImplemented:
                return result
        written = compat.tree_leaves(compat.mutated_arguments(operator, args, kwargs))
        lazy_written = [tensor for tensor in written if isinstance(tensor, LazyLogits)]
        is_aliased = operator.is_view and isinstance(first, LazyLogits)
        for logits in [args[0]] if is_aliased else lazy_written:
            logits.buffer.call.compute_all()
        plain_args, plain_kwargs = compat.tree_map(_values, (args, kwargs))
        result = operator(*plain_args, **plain_kwargs)
        return lazy_written[0] if lazy_written and isinstance(result, Tensor) else result


def _without_values(
    operator: Any, logits: LazyLogits, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Returns the result of a view or a copy as `LazyLogits`, or else `NotImplemented`."""
    buffer = logits.buffer
    if torch.Tag.inplace_view in operator.tags and operator.overloadpacket is not aten.set_:
        return subclasses.change_view_in_place(operator, logits, args, kwargs)
    if operator.overloadpacket in _VIEWS and operator is not aten.view.dtype:
        whole = torch.empty(len(buffer) * len(buffer.classes), device="meta")
        like = whole.as_strided(logits.shape, logits.stride(), logits.storage_offset())
        views = operator(like, *args, **kwargs)
        return compat.tree_map(lambda view: _wrap(buffer, view, logits.dtype), views)
    dim = buffers.class_dim(logits, buffer)
    if buffer.call.is_computed or dim is None:
        return NotImplemented
    is_last = dim == logits.ndim - 1
    if operator is aten.index.Tensor and is_last and sum(map(_indexed_dims, args[0])) <= dim:
        rows, classes = buffers.selection_of(logits, buffer, dim)
        return _new_buffer(logits, operator(rows, args[0]), classes, logits.dtype)
    dtype = kwargs.get("dtype") or logits.dtype
    is_exact = dtype.is_floating_point and torch.promote_types(dtype, logits.dtype) == dtype
    is_here = kwargs.get("device") in (None, logits.device) and not kwargs.get("pin_memory")
    if operator not in (aten.clone.default, aten._to_copy.default) or not (is_exact and is_here):
        return NotImplemented
    # The copy has to be laid out as PyTorch's would be, with the classes innermost.
    order = list(range(logits.ndim))
    memory_format = kwargs.get("memory_format") or torch.preserve_format
    if memory_format == torch.preserve_format:
        strides = logits.stride()
        order.sort(key=lambda each: (each == dim, -strides[each]))
    elif memory_format != torch.contiguous_format or not is_last:
        return NotImplemented
    ordered = _without_values(aten.permute.default, logits, (order,), {})
    rows, classes = buffers.selection_of(ordered, buffer, logits.ndim - 1)
    result = _new_buffer(logits, rows, classes, dtype)
    inverse = [order.index(each) for each in range(logits.ndim)]
    return _without_values(aten.permute.default, result, (inverse,), {})


def _indexed_dims(index: Tensor | None) -> int:
    """Returns how many dimensions an index stands for, which for a mask is all of its own."""
    return index.ndim if index is not None and index.dtype in (torch.bool, torch.uint8) else 1


def _new_buffer(source: LazyLogits, rows: Tensor, classes: range, dtype: torch.dtype) -> LazyLogits:
    flat_rows = rows.clone(memory_format=torch.contiguous_format).view(-1)
    buffer = Buffer(source.buffer.call, flat_rows, classes, dtype)
    return _wrap(buffer, torch.empty(*rows.shape, len(classes), device="meta"), dtype)
