"""Has the CPU's operators keep what those of the planned device would, where the two differ."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock.cpu.switches import switched
from oarlock.nn import attention
from oarlock.settings.schema import CpuSwitches

_LOWER_RIGHT = "torch.nn.attention.bias.causal_lower_right"


def of_device(
    is_cpu: bool, chosen: CpuSwitches
) -> Iterator[contextlib.AbstractContextManager[Any]]:
    # Hollow tensors have no values to read, and no memory of NumPy's.
    off = ("plain_scalars", "huge_pages") if is_cpu else CpuSwitches.model_fields
    yield switched(chosen.model_copy(update=dict.fromkeys(off, False)))
    if is_cpu:
        yield mock.patch(_LOWER_RIGHT, _lower_right)
        return
    yield mock.patch(_LOWER_RIGHT, lambda queries, keys: None)  # The fused kernels need no mask.
    # Step by step, an LSTM keeps its gates and states, and not the workspace of the CPU's kernel.
    yield torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    yield mock.patch("oarlock.compat.cpu_multiplies_in", lambda dtype: True)
    fused = functools.partial(_without_dropout, F.scaled_dot_product_attention)
    yield mock.patch.object(F, "scaled_dot_product_attention", fused)
    yield mock.patch.object(attention, "_attend", functools.partial(_unmasked, attention._attend))


def _lower_right(queries: int, keys: int) -> Tensor:
    """PyTorch's own is of a class that cannot be made while operators are watched."""
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)


def _unmasked(attend: Any, query: Tensor, key: Tensor, value: Tensor, causal: bool, *_: Any) -> Any:
    """FlexAttention keeps no mask of packed documents. The CPU's kernel would."""
    return attend(query, key, value, causal, None)


def _without_dropout(attend: Any, *args: Any, **kwargs: Any) -> Tensor:
    """With dropout, a GPU's kernel still keeps no scores. The CPU's would."""
    later = dict(zip(["is_causal", "scale", "enable_gqa"], args[5:], strict=False))
    return attend(*args[:4], **later, **kwargs | {"dropout_p": 0.0})
