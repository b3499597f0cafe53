"""The kinds of value that can travel.

Names a class on one machine, and finds it on another.
"""

import collections
import dataclasses
import datetime
import decimal
import fractions
import importlib
import sys
import types
import uuid
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock.errors import InputError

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


_BY_PATH = ("oarlock_file_", "__main__", "__mp_main__")


def module_name(module: ModuleType) -> str:
    """The same on every machine, wherever its file is."""
    file = getattr(module, "__file__", None)
    is_by_path = module.__name__.startswith(_BY_PATH)
    return Path(file).stem if is_by_path and file else module.__name__


def class_name(kind: type) -> str | None:
    """None unless its module has it under its own name."""
    module = sys.modules.get(kind.__module__)
    if module is None or _within(module, kind.__qualname__) is not kind:
        return None
    return f"{module_name(module)}:{kind.__qualname__}"


def find_class(name: str) -> type:
    """Only in packages that are imported already: a name off the network brings in no other."""
    source, _, inner = name.partition(":")
    parts = source.split(".")
    is_module = all(part.isidentifier() and not part.startswith("__") for part in parts)
    if is_module and parts[0] in sys.modules and source not in sys.modules:
        try:
            importlib.import_module(source)
        except ImportError as error:
            raise InputError(
                f"Another process sent a {name}, which cannot be had: {error}"
            ) from error
    if source in sys.modules and (kind := _within(sys.modules[source], inner)):
        return kind
    # The newest first, because files of one name may have been loaded from several folders.
    for key in reversed([key for key in list(sys.modules) if key.startswith(_BY_PATH)]):
        if module_name(sys.modules[key]) == source and (kind := _within(sys.modules[key], inner)):
            return kind
    raise InputError(
        f"Another process sent a {inner} from {source}, which this one has not imported. "
        "List that module or file under imports."
    )


def _within(module: ModuleType, name: str) -> type | None:
    found: object = module
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) else None
