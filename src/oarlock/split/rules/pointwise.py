"""Rules for the operations that treat each element by itself."""

from typing import Any

import torch
from torch import Tensor

from oarlock.compat import subclasses
from oarlock.split.alignment import choose, layout_for, local_operand
from oarlock.split.dispatch import OPERATORS, Function, compute_whole, is_in_place, rule
from oarlock.split.tensor import SplitTensor, splits_of, wrap

_WITH_IN_PLACE_FORM = (
    *("abs", "acos", "acosh", "add", "addcdiv", "addcmul", "asin", "asinh", "atan", "atan2"),
    *("atanh", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "bitwise_left_shift"),
    *("bitwise_right_shift", "ceil", "celu", "clamp", "clamp_max", "clamp_min", "clip", "copysign"),
    *("cos", "cosh", "digamma", "div", "divide", "elu", "eq", "erf", "erfc", "erfinv", "exp"),
    *("exp2", "expm1", "fill", "floor", "floor_divide", "fmod", "frac", "ge", "gt", "hardtanh"),
    *("hypot", "le", "leaky_relu", "lerp", "lgamma", "log", "log10", "log1p", "log2"),
    *("logical_and", "logical_not", "logical_or", "logical_xor", "logit", "lt", "masked_fill"),
    *("mul", "multiply", "nan_to_num", "ne", "neg", "negative", "pow", "reciprocal", "relu"),
    *("remainder", "round", "rsqrt", "selu", "sgn", "sigmoid", "sign", "sin", "sinc", "sinh"),
    *("sqrt", "square", "sub", "subtract", "tan", "tanh", "threshold", "true_divide", "trunc"),
    *("xlogy",),
)
_OTHERS = (
    *("__abs__", "__eq__", "__ge__", "__gt__", "__invert__", "__le__", "__lt__", "__ne__"),
    *("__neg__", "__pos__", "_threshold", "angle", "bfloat16", "bool", "byte", "clone", "complex"),
    *("conj", "copy_", "detach_", "double", "empty_like", "float", "fmax"),
    *("fmin", "full_like", "gelu", "half", "hardshrink", "hardsigmoid", "hardswish", "imag", "int"),
    *("isclose", "isfinite", "isinf", "isnan", "isneginf", "isposinf", "log_sigmoid", "logaddexp"),
    *("long", "maximum", "minimum", "mish", "ones_like", "polar", "real", "relu6", "rsub", "silu"),
    *("softplus", "softshrink", "softsign", "special_erf", "special_expit", "special_log1p"),
    *("tanhshrink", "zero_", "zeros_like"),
)


@rule(
    *(form.format(name) for name in OPERATORS for form in ("__{}__", "__r{}__", "__i{}__")),
    *(form.format(name) for name in _WITH_IN_PLACE_FORM for form in ("{}", "{}_")),
    *_OTHERS,
)
def pointwise(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Runs an operation whose operands are broadcast against each other."""
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    labels = range(max(tensor.ndim for tensor in tensors))
    writes = is_in_place(function, kwargs)
    if writes and (not args or args[0].ndim != len(labels)):
        return NotImplemented
    choices = choose([(tensor, labels) for tensor in tensors[: 1 if writes else None]])
    local_args = [local_operand(value, labels, choices) for value in args]
    local_kwargs = {key: local_operand(value, labels, choices) for key, value in kwargs.items()}
    result = function(*local_args, **local_kwargs)
    if writes:
        subclasses.set_requires_grad(args[0], result.requires_grad)
        return args[0]
    # An operator gives `NotImplemented` for an operand of an unknown type.
    return wrap(result, layout_for(choices, labels)) if isinstance(result, Tensor) else result


@rule("detach")
def _detach(function: Function, input: SplitTensor) -> Any:
    return wrap(input.local.detach(), input.splits, input.stride())


@rule("where")
def _where(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    has_only_condition = len(args) + len(kwargs) == 1
    return NotImplemented if has_only_condition else pointwise(function, *args, **kwargs)


@rule("to", "type_as", "type")
def _convert(function: Function, input: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    def like(value: Any) -> Any:
        is_split = isinstance(value, SplitTensor)
        return torch.empty(0, dtype=value.dtype, device=value.device) if is_split else value

    args = tuple(map(like, args))
    kwargs = {key: like(value) for key, value in kwargs.items()}
    if not isinstance(input, SplitTensor) or not input.splits:
        return compute_whole(function, (input, *args), kwargs)
    local = input.local
    result = function(local, *args, **kwargs)
    if not isinstance(result, Tensor):  # `type()` gives a name.
        return result
    # The ranks may not be able to exchange tensors on another device.
    if result.device != input.device:
        return NotImplemented
    return wrap(result, input.splits, input.stride() if result is local else None)


@rule("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
def _inactive_dropout(
    function: Function, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    """Dropout that does draw is keyed before it gets here, or else needs the whole tensor."""
    return NotImplemented if training and p else input


@rule("view_as_complex", "view_as_real")
def _complex_view(function: Function, input: SplitTensor) -> Any:
    splits_pairs = not input.is_complex() and any(s.dim == input.ndim - 1 for s in input.splits)
    return NotImplemented if splits_pairs else wrap(function(input.local), splits_of(input))
