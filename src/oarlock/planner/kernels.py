"""Has the CPU's operators keep what those of the planned device would, where the two differ."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock.nn.loss import _CHUNK_LOGITS

_LOWER_RIGHT = "torch.nn.attention.bias.causal_lower_right"


def of_device(is_cpu: bool) -> Iterator[contextlib.AbstractContextManager[Any]]:
    # Hollow tensors have no values to read.
    yield mock.patch("oarlock.mesh.figures.is_free_to_read", lambda device: False)
    for module in ("oarlock.parallel.tables", "oarlock.optim.rows"):
        yield mock.patch(f"{module}.empty_for_lookups", _empty)
    if is_cpu:
        yield mock.patch(_LOWER_RIGHT, _lower_right)
        return
    yield mock.patch(_LOWER_RIGHT, lambda queries, keys: None)  # The fused kernels need no mask.
    # Step by step, an LSTM keeps its gates and states, and not the workspace of the CPU's kernel.
    yield torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    yield mock.patch("oarlock.nn.loss._CHUNK_LOGITS_ON_CPU", _CHUNK_LOGITS)
    yield mock.patch("oarlock.nn.loss._TILE_LOGITS", 2**62)
    yield mock.patch("oarlock.compat.cpu_multiplies_in", lambda dtype: True)
    fused = functools.partial(_without_dropout, F.scaled_dot_product_attention)
    yield mock.patch.object(F, "scaled_dot_product_attention", fused)


def _empty(shape: Any, dtype: torch.dtype, device: Any) -> Tensor:
    return torch.empty(*shape, dtype=dtype, device=device)


def _lower_right(queries: int, keys: int) -> Tensor:
    """PyTorch's own is of a class that cannot be made while operators are watched."""
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)


def _without_dropout(attention: Any, *args: Any, **kwargs: Any) -> Tensor:
    """With dropout, a GPU's kernel still keeps no scores. The CPU's would."""
    later = dict(zip(["is_causal", "scale", "enable_gqa"], args[5:], strict=False))
    return attention(*args[:4], **later, **kwargs | {"dropout_p": 0.0})
