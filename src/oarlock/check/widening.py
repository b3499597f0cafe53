"""Lets code that asks for fp32 by name, as with `images.float()`, run beside weights in fp64."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor


def _widened(convert: Callable[..., Any]) -> Callable[..., Any]:
    def converted(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = convert(tensor, *args, **kwargs)
        is_narrowed = getattr(result, "dtype", None) == torch.float32 != tensor.dtype
        return tensor.double().to(result.device) if is_narrowed else result

    return converted


@contextlib.contextmanager
def fp32_as_fp64() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        for name in ("float", "to", "type"):
            undo.enter_context(mock.patch.object(Tensor, name, _widened(getattr(Tensor, name))))
        yield
