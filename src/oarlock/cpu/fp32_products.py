"""Sends large fp32 matrix products to oneDNN, on AMD's CPUs with AVX-512.

PyTorch gives them to MKL, which does not use AVX-512 there, and so has half of oneDNN's speed.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn

from oarlock.compat import cpu_kernels
from oarlock.compat.cpu_kernels import BoxedKernel, Kernel
from oarlock.cpu.memory import limit_kernel_caches
from oarlock.cpu.switches import cpu_switches

_OPERATORS = ("mm", "mm.out", "addmm", "addmm.out", "addmm_")
# For a narrower model, the Python around each product would cost more than oneDNN gains.
_LEAST_WIDTH = 256
_LEAST_SIDE = 32
_LEAST_MULTIPLICATIONS = 2**23


def faster_fp32_products(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which oneDNN computes the products, if that is faster for this model."""
    matrices = (parameter for parameter in model.parameters() if parameter.ndim == 2)
    is_wide = any(min(matrix.shape) >= _LEAST_WIDTH for matrix in matrices)
    if not (cpu_switches.onednn_products and is_wide and cpu_kernels.has_slow_mkl()):
        return contextlib.nullcontext()
    limit_kernel_caches(model)
    return onednn_products()


def onednn_products() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which oneDNN computes large fp32 products, on any CPU that has it."""
    return cpu_kernels.replace_cpu_kernels(
        {f"aten::{name}": functools.partial(_kernel, name) for name in _OPERATORS}
    )


def _kernel(name: str, original: BoxedKernel) -> Kernel:
    def kernel(dispatch_keys: object, *args: Tensor, **kwargs: Any) -> object:
        *addends, left, right = args
        out = addends[0] if name == "addmm_" else kwargs.get("out")
        beta = kwargs.get("beta", 1)
        if not _is_worth_it(left, right, [*addends, out]) or kwargs.get("alpha", 1) != 1:
            return original.call_boxed(dispatch_keys, *args, **kwargs)
        if not (right.is_contiguous() or right.T.is_contiguous()):
            right = right.contiguous()
        result = cpu_kernels.onednn_linear(left, right.T)
        if name == "addmm_" and beta == 1:
            return addends[0].add_(result)
        if addends and beta:
            result.add_(addends[0], alpha=beta)
        return result if out is None else out.copy_(result)

    return kernel


def _is_worth_it(left: Tensor, right: Tensor, others: list[Tensor | None]) -> bool:
    """Returns whether a product is large, and has operands that the original would accept."""
    if left.ndim != 2 or right.ndim != 2 or left.shape[1] != len(right):
        return False
    rows, inner = left.shape
    columns = right.shape[1]
    if rows * inner * columns < _LEAST_MULTIPLICATIONS or min(rows, inner, columns) < _LEAST_SIDE:
        return False
    out = others[-1]
    tensors = [tensor for tensor in (left, right, *others) if tensor is not None]
    is_fp32 = all(tensor.dtype == torch.float32 and not tensor.is_neg() for tensor in tensors)
    return is_fp32 and (out is None or out.shape == (rows, columns))
