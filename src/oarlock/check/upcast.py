"""Lets code that asks for fp32 by name, as with `images.float()`, run beside weights in fp64."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

_FILLS = ("empty", "zeros", "ones", "full")
_REDUCTIONS = ("softmax", "log_softmax", "sum", "mean", "cumsum")
_TAKE_A_DTYPE = {
    torch: (
        *(name + like for name in (*_FILLS, "rand", "randn") for like in ("", "_like")),
        *("tensor", "as_tensor", "arange", "linspace", "logspace", "eye", *_REDUCTIONS),
    ),
    Tensor: (*(f"new_{name}" for name in (*_FILLS, "tensor")), *_REDUCTIONS),
}
# These make buffers for bytes that are in fp32, from a file or from another rank.
_MACHINERY = re.compile(r"(oarlock|safetensors|torch(?!\.nn\.))\b")


def _widened(convert: Callable[..., Any]) -> Callable[..., Any]:
    def converted(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = convert(tensor, *args, **kwargs)
        is_narrowed = getattr(result, "dtype", None) == torch.float32 != tensor.dtype
        return tensor.double().to(result.device) if is_narrowed else result

    return converted


def _making_fp64(make: Callable[..., Any]) -> Callable[..., Any]:
    def made(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dtype") is torch.float32:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if not _MACHINERY.match(caller):
                kwargs["dtype"] = torch.float64
        return make(*args, **kwargs)

    return made


@contextlib.contextmanager
def fp32_as_fp64() -> Iterator[None]:
    """By patches, because a `TorchFunctionMode` is off while a backward pass recomputes."""
    with torch.device("meta"):
        # Its first use lists the functions that it serves, which must be torch's.
        torch.empty(0, device="cpu")
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        for name in ("float", "to", "type"):
            undo.enter_context(mock.patch.object(Tensor, name, _widened(getattr(Tensor, name))))
        for owner, names in _TAKE_A_DTYPE.items():
            for name in names:
                patched = _making_fp64(getattr(owner, name))
                undo.enter_context(mock.patch.object(owner, name, patched))
        yield
