"""Lets code that asks for fp32 by name, as with `images.float()`, run beside weights in fp64.

A trial is in fp64, where such a model would fail on mixed dtypes. It is then run again with
PyTorch's functions patched to give fp64 wherever they are asked for fp32.
"""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from oarlock.patching import Patch, Patches

_CONVERSION_METHODS = ("float", "to", "type")
_FILLS = ("empty", "zeros", "ones", "full")
_REDUCTIONS = ("softmax", "log_softmax", "sum", "mean", "cumsum")
# The functions of `torch`, and the methods of `Tensor`, that take a `dtype` keyword.
_FUNCTIONS_WITH_DTYPE = (
    *(name + suffix for name in (*_FILLS, "rand", "randn") for suffix in ("", "_like")),
    *("tensor", "as_tensor", "arange", "linspace", "logspace", "eye"),
    *_REDUCTIONS,
)
_METHODS_WITH_DTYPE = (*(f"new_{name}" for name in (*_FILLS, "tensor")), *_REDUCTIONS)
# Calls from these Python modules still get the fp32 that they ask for. They make buffers for bytes
# that really are in fp32, from a file or from another rank.
_EXEMPT_MODULES = re.compile(r"(oarlock|safetensors|torch(?!\.nn\.))\b")


@contextlib.contextmanager
def upcast_fp32_to_fp64() -> Iterator[None]:
    """Makes fp64 the default dtype, and turns each request for fp32 into one for fp64.

    It uses patches, because a `TorchFunctionMode` is off while a backward pass recomputes.
    """
    # The first `with torch.device(...)` block caches the set of PyTorch's factory functions. That
    # has to happen before the functions are patched.
    with torch.device("meta"):
        torch.empty(0, device="cpu")
    patches = [
        Patch(Tensor, name, _upcast_conversion(getattr(Tensor, name)))
        for name in _CONVERSION_METHODS
    ]
    for owner, names in ((torch, _FUNCTIONS_WITH_DTYPE), (Tensor, _METHODS_WITH_DTYPE)):
        patches += [Patch(owner, name, _upcast_keyword(getattr(owner, name))) for name in names]
    default_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with Patches(patches):
            yield
    finally:
        torch.set_default_dtype(default_dtype)


def _upcast_conversion(convert: Callable[..., object]) -> Callable[..., object]:
    """Wraps a method such as `Tensor.to`, so that a conversion to fp32 gives fp64."""

    def wrapper(tensor: Tensor, *args: object, **kwargs: object) -> object:
        result: Any = convert(tensor, *args, **kwargs)
        gives_fp32 = getattr(result, "dtype", None) == torch.float32
        if gives_fp32 and tensor.dtype != torch.float32:
            return tensor.double().to(result.device)
        return result

    return wrapper


def _upcast_keyword(function: Callable[..., object]) -> Callable[..., object]:
    """Wraps a function such as `torch.zeros`, so that `dtype=torch.float32` means fp64."""

    def wrapper(*args: object, **kwargs: object) -> object:
        if kwargs.get("dtype") is torch.float32:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if not _EXEMPT_MODULES.match(caller):
                kwargs["dtype"] = torch.float64
        return function(*args, **kwargs)

    return wrapper
