"""Computes 16-bit matrix products in fp32, on CPUs that have no 16-bit instructions.

PyTorch's fallback kernels on such CPUs are 3 to 70 times slower than its fp32 ones. The arithmetic
is the same either way: the inputs are 16-bit, the sums are fp32, and the result is 16-bit.

This module replaces the eager kernels. `compat.upcast_pass` does the same for compiled code.
"""

import contextlib
import functools

import torch
from torch import Tensor

from oarlock import compat
from oarlock.compat import cpu_kernels
from oarlock.compat.cpu_kernels import BoxedKernel, Kernel
from oarlock.cpu.switches import cpu_switches

_MATMULS = ("mm", "addmm", "bmm", "baddbmm")
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_OPERATORS = (
    *_MATMULS,
    *(f"{name}.out" for name in _MATMULS),
    "convolution",
    "convolution_backward",
    _ATTENTION,
    f"{_ATTENTION}_backward",
)


def needs_upcast(dtype: torch.dtype) -> bool:
    """Returns whether matrix products in this 16-bit type should run in fp32 on this CPU."""
    return cpu_switches.widen_products and not compat.cpu_has_fast_matmul(dtype)


def upcast_matmuls(dtype: torch.dtype) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which products, convolutions and attention in `dtype` run in fp32."""
    return cpu_kernels.replace_cpu_kernels(
        {f"aten::{name}": functools.partial(_upcasting_kernel, name, dtype) for name in _OPERATORS}
    )


def _upcasting_kernel(name: str, dtype: torch.dtype, original: BoxedKernel) -> Kernel:
    """Returns a kernel that runs inputs of `dtype` in fp32, and passes others to `original`."""
    operator = getattr(torch.ops.aten, name.removesuffix(".out"))

    def upcast(value: object) -> object:
        return value.float() if isinstance(value, Tensor) and value.dtype == dtype else value

    def kernel(dispatch_keys: object, *args: Tensor, **kwargs: Tensor) -> object:
        if args[0].dtype != dtype or args[1].dtype != dtype:
            return original.call_boxed(dispatch_keys, *args, **kwargs)
        out = kwargs.pop("out", None)
        result = operator(*map(upcast, args), **{key: upcast(v) for key, v in kwargs.items()})
        if out is not None:
            if out.shape != result.shape:
                out.resize_(result.shape)
            return out.copy_(result)
        if name == _ATTENTION:  # Its second result, the log of each row's sum, is always fp32.
            return result[0].to(dtype), result[1]
        if isinstance(result, Tensor):
            return result.to(dtype)
        return tuple(None if part is None else part.to(dtype) for part in result)

    return kernel
