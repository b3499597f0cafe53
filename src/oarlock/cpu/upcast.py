"""16-bit matrix products by way of fp32, for CPUs that have no 16-bit instructions.

PyTorch's fallback kernels there are 3 to 70 times slower than its fp32 ones. The arithmetic is
the same on either route: 16-bit inputs, sums in fp32, and a 16-bit result.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oarlock import compat
from oarlock.compat import cpu_kernels
from oarlock.cpu.switches import cpu_switches

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_OTHERS = ("convolution", "convolution_backward", _ATTENTION, f"{_ATTENTION}_backward")


def needs_upcast(dtype: torch.dtype) -> bool:
    """For a 16-bit type."""
    return cpu_switches.widen_products and not compat.cpu_has_fast_matmul(dtype)


def _widened(name: str, dtype: torch.dtype, plain: Any) -> Callable[..., Any]:
    operator = getattr(torch.ops.aten, name.removesuffix(".out"))

    def widen(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.dtype == dtype else value

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if args[0].dtype != dtype or args[1].dtype != dtype:
            return plain.call_boxed(keys, *args, **kwargs)
        out = kwargs.pop("out", None)
        result = operator(*map(widen, args), **{n: widen(value) for n, value in kwargs.items()})
        if out is not None:
            return (
                out.resize_(result.shape).copy_(result)
                if out.shape != result.shape
                else out.copy_(result)
            )
        if name == _ATTENTION:  # Its second result, the log of each row's sum, is always fp32.
            return result[0].to(dtype), result[1]
        if isinstance(result, Tensor):
            return result.to(dtype)
        return tuple(None if part is None else part.to(dtype) for part in result)

    return kernel


def upcast_matmuls(dtype: torch.dtype) -> contextlib.AbstractContextManager[None]:
    names = (*_PRODUCTS, *(f"{name}.out" for name in _PRODUCTS), *_OTHERS)
    return cpu_kernels.replace_cpu_kernels(
        {f"aten::{name}": functools.partial(_widened, name, dtype) for name in names}
    )
