"""Sends each PyTorch call that has a split operand to its rule, or computes it whole.

Whether a rule applies must never depend on the rank, because all ranks have to make the same
collective calls.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from oarlock import compat
from oarlock.compat import fsdp as fsdp_compat
from oarlock.compat import interception, subclasses
from oarlock.split.layouts import local_shape
from oarlock.split.state import state
from oarlock.split.tensor import (
    Mirror,
    SplitTensor,
    SplitWeight,
    bypass_error,
    note_splits,
    whole,
    wrap,
)

Function = Callable[..., Any]
Rule = TypeVar("Rule", bound=Function)

_rules: dict[str, Function] = {}

# What a `SplitTensor` answers itself.
_OF_WRAPPER = frozenset(
    {
        *("shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__"),
        *("dtype", "itemsize", "element_size", "nbytes", "is_floating_point", "is_complex"),
        *("device", "get_device", "is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu", "layout"),
        *("is_sparse", "is_sparse_csr", "is_nested", "is_quantized", "is_mkldnn", "is_signed"),
        *("stride", "is_contiguous", "storage_offset", "names", "result_type", "__hash__"),
        *("is_same_size", "is_conj", "is_neg", "__dir__"),
    }
)
# What its local tensor answers, or for a weight its parameter.
_OF_LOCAL = frozenset(
    {
        *("requires_grad", "is_leaf", "grad_fn", "_version", "_base", "_is_view", "is_inference"),
        *("retain_grad", "retains_grad", "output_nr", "record_stream"),
        *("register_hook", "register_post_accumulate_grad_hook"),
    }
)
_FACTORIES = frozenset({"new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "new"})
OPERATORS = (
    *("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow"),
    *("and", "or", "xor", "lshift", "rshift"),
)
_IN_PLACE_OPERATORS = frozenset(f"__i{name}__" for name in OPERATORS)
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_ACCESSED = _OF_LOCAL | _FACTORIES | {"data", "data_ptr", "grad", "requires_grad_"}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Registers a rule for PyTorch's functions and methods with these names.

    The rule is given the function and then the call's arguments. If they do not fit its signature,
    or if it returns `NotImplemented`, the call is computed whole. An operator of `torch.ops` is
    named as in "oarlock::attention_with_dropout".
    """

    def register(function: Rule) -> Rule:
        _rules.update(dict.fromkeys(names, function))
        return function

    return register


def is_in_place(function: Function, kwargs: dict[str, Any]) -> bool:
    """Returns whether a call writes to its first argument."""
    name = _name_of(function)
    if name.endswith("__"):
        return name in _IN_PLACE_OPERATORS or name == "__setitem__"
    return name.endswith("_") or bool(kwargs.get("inplace"))


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return function.__self__.__name__
    module = getattr(function, "__module__", None) or "torch"
    if module.startswith("torch._ops."):
        return f"{module.removeprefix('torch._ops.')}::{name.partition('.')[0]}"
    return name if module.startswith(("torch", "oarlock")) else ""


@functools.cache
def _fits(handler: Function, positional: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(handler).bind(None, *range(positional), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return "out" not in keywords


def _split_operands(values: Any) -> Iterator[SplitTensor]:
    for value in values:
        if isinstance(value, SplitTensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _split_operands(value)
        elif isinstance(value, dict):
            yield from _split_operands(value.values())


@interception.run_uncompiled
def _dispatch(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = _name_of(function)
    if name in _OF_WRAPPER or (subclasses.is_compiling() and _is_inspection(name, args)):
        with fsdp_compat.without_subclass_functions():
            return function(*args, **kwargs)
    if name in _ACCESSED and args and isinstance(args[0], SplitTensor):
        return _access(name, function, args[0], args[1:], kwargs)
    outer_operation = state.operation
    state.operation = outer_operation or name
    try:
        handler = _rules.get(name)
        if handler is not None and _can_stay_split(function, args, kwargs):
            plain_args, plain_kwargs = _in_usual_form(args, kwargs)
            if _fits(handler, len(args), tuple(plain_kwargs)):
                result = handler(function, *plain_args, **plain_kwargs)
                if result is not NotImplemented:
                    return result
        return compute_whole(function, args, kwargs)
    finally:
        state.operation = outer_operation
        state.writes += is_in_place(function, kwargs)


def _in_usual_form(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Replaces NumPy's integers and its names for arguments, and drops `out=None`."""

    def plain(value: Any) -> Any:
        return int(value) if isinstance(value, np.integer) else value

    given = (item for item in kwargs.items() if item[0] != "out" or item[1] is not None)
    return tuple(map(plain, args)), {_NUMPY_NAMES.get(k, k): plain(value) for k, value in given}


def _is_inspection(name: str, args: tuple[Any, ...]) -> bool:
    """Returns whether the compiler is examining the wrapper, and not tracing the user's call."""
    if not args or not isinstance(args[0], SplitTensor):
        return False
    is_real = isinstance(args[0], SplitWeight) or not subclasses.is_traced(args[0].local)
    return is_real or name in subclasses.INSPECTED_BY_COMPILER


def _can_stay_split(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if state.tensor.size == state.context.size == 1 or interception.is_in_function_transform():
        return False
    first = args[0] if args else None
    if isinstance(first, SplitTensor) and first.splits:
        return True
    has_splits = any(operand.splits for operand in _split_operands((args, kwargs)))
    return has_splits and not is_in_place(function, kwargs)


def _access(
    name: str, function: Any, tensor: SplitTensor, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Gets or sets what belongs to a split tensor's memory, or to its place in autograd."""
    if name in _FACTORIES:
        like = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        shape = args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args
        if name not in ("new_empty", "new_zeros") or not _is_like(shape, tensor):
            return compute_whole(function, (like, *args), kwargs)
        # The caller is likely to fill it with tensors that are split in the same way.
        return wrap(function(like, local_shape(shape, tensor.splits), **kwargs), tensor.splits)
    is_setter = function.__name__ == "__set__"
    holder = tensor.source() if isinstance(tensor, SplitWeight) else tensor.local
    if name == "data_ptr" and tensor.splits:
        raise bypass_error(name)
    if name == "data":
        local = compat.local_tensor(holder)
        alias = wrap(fsdp_compat.data_of(local), tensor.splits, tensor.stride())
        if not is_setter:
            return alias
        alias.copy_(args[0].detach())
        return None
    result = function(holder, *args, **kwargs)
    if name == "requires_grad_" or (name == "requires_grad" and is_setter):
        subclasses.set_requires_grad(tensor, holder.requires_grad)
        note_splits(holder, tensor.splits)
        return None if is_setter else tensor
    if name == "grad" and result is not None:
        if holder.retains_grad:  # That is a share (see `gradients`).
            result = result / math.prod(split.axis.size for split in tensor.splits)
        return wrap(compat.local_tensor(result), tensor.splits)
    return result


def _is_like(shape: Any, tensor: SplitTensor) -> bool:
    """Returns whether a shape agrees with that of an activation wherever that is split."""
    if isinstance(tensor, SplitWeight) or len(shape) != tensor.ndim or not state.axes:
        return False
    if not all(isinstance(size, int | torch.SymInt) for size in shape):
        return False
    return all(shape[split.dim] == len(split.owners) for split in tensor.splits)


def compute_whole(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Makes a call with its split operands gathered, and passes on what it writes to them."""
    mirrors: dict[int, Mirror] = {}

    def gathered(value: Any) -> Any:
        if isinstance(value, SplitTensor):
            if id(value) not in mirrors:
                mirrors[id(value)] = value.mirror or Mirror(value)
            return whole(value) if value.mirror else mirrors[id(value)].whole
        if isinstance(value, slice):
            return slice(gathered(value.start), gathered(value.stop), gathered(value.step))
        return value

    with fsdp_compat.outside_transforms():
        plain_args, plain_kwargs = compat.tree_map(gathered, (args, kwargs))
    if not mirrors and any(_split_operands((args, kwargs))):  # They are in an unknown container.
        with fsdp_compat.without_subclass_functions():
            return function(*args, **kwargs)
    result = function(*plain_args, **plain_kwargs)

    # A tensor of `torch.inference_mode` has no version that would show a write.
    written = args[0] if args and is_in_place(function, kwargs) else kwargs.get("out")
    for key, mirror in mirrors.items():
        mirror.write_back(is_written=key == id(written))
    if isinstance(written, SplitTensor) and isinstance(result, Tensor):
        return written
    if not state.axes or _name_of(function) == "cpu" or interception.is_in_function_transform():
        return result

    def linked(value: Any) -> Any:
        if isinstance(value, Tensor) and not isinstance(value, SplitTensor):
            for mirror in mirrors.values():
                if subclasses.shares_memory(value, mirror.whole):
                    return mirror.view(value)
        return value

    if isinstance(result, Tensor):
        return linked(result)
    return type(result)(map(linked, result)) if type(result) in (tuple, list) else result


SplitTensor.dispatch = staticmethod(_dispatch)
