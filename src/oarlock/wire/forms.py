"""The kinds of value that can travel."""

import collections
import dataclasses
import datetime
import decimal
import fractions
import types
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

LENGTH_BYTES = 8
_HEAP_TYPE = 1 << 9
SCALARS = {type(None), bool, int, float, str}
COLLECTIONS: dict[str, Any] = {
    kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size, collections.deque)
}
FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (list, dict, set, int, float)}
AS_TEXT: dict[type, Callable[[str], Any]] = {
    complex: complex,
    type(Path()): Path,
    decimal.Decimal: decimal.Decimal,
    fractions.Fraction: fractions.Fraction,
    torch.device: torch.device,
    uuid.UUID: uuid.UUID,
    datetime.date: datetime.date.fromisoformat,
    datetime.datetime: datetime.datetime.fromisoformat,
}
DTYPES = {str(item): item for item in vars(torch).values() if isinstance(item, torch.dtype)}
COMPRESSED = {str(layout): layout for layout in (torch.sparse_csr, torch.sparse_csc)}


def is_holder(kind: type) -> bool:
    holders = (dict, collections.UserDict, types.SimpleNamespace)
    return issubclass(kind, holders) or dataclasses.is_dataclass(kind)


def is_labelled_tensor(kind: type) -> bool:
    """One that only adds attributes to its values, as torchvision's boxes do."""
    return issubclass(kind, Tensor) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def memory_of(values: Tensor | np.ndarray[Any, Any]) -> memoryview:
    """Of what is contiguous."""
    if isinstance(values, Tensor):
        return values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy().data
    return values.reshape(-1).view(np.uint8).data if values.nbytes else memoryview(b"")


def is_plain_class(kind: type) -> bool:
    """Whether its objects are only their attributes, and run no code when made or dropped."""
    is_python = all(base.__flags__ & _HEAP_TYPE for base in kind.__mro__[:-1])
    new: Any = kind.__new__
    return is_python and new is object.__new__ and not hasattr(kind, "__del__")
