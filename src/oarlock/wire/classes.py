"""Says which types can be sent, and gives a class a name by which another process can find it.

The encoder and the decoder share these definitions.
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
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oarlock.errors import InputError

LENGTH_BYTES = 8
"""The size of the little-endian length that precedes a message's JSON."""
JSON_SCALARS = {type(None), bool, int, float, str}
COLLECTIONS: dict[str, type] = {
    cls.__name__: cls for cls in (tuple, set, frozenset, torch.Size, collections.deque)
}
"""The types that are sent as a list of their items."""
DEFAULT_FACTORIES: dict[str, type] = {cls.__name__: cls for cls in (list, dict, set, int, float)}
"""The `default_factory` values that can be sent. A `defaultdict` with another arrives with None."""
TEXT_PARSERS: dict[type, Callable[[str], object]] = {
    complex: complex,
    type(Path()): Path,
    decimal.Decimal: decimal.Decimal,
    fractions.Fraction: fractions.Fraction,
    torch.device: torch.device,
    uuid.UUID: uuid.UUID,
    datetime.date: datetime.date.fromisoformat,
    datetime.datetime: datetime.datetime.fromisoformat,
}
"""The types that are sent as their `str`, each with the function that reads that back."""
DTYPES = {str(item): item for item in vars(torch).values() if isinstance(item, torch.dtype)}
COMPRESSED_LAYOUTS = {str(layout): layout for layout in (torch.sparse_csr, torch.sparse_csc)}

_HEAP_TYPE_FLAG = 1 << 9  # CPython sets it on the classes that a `class` statement creates.
# Modules with these prefixes were loaded from a file's path, so their names differ between hosts.
_FILE_MODULE_PREFIXES = ("oarlock_file_", "__main__", "__mp_main__")


def is_data_holder(cls: type) -> bool:
    """Returns whether the class is a dataclass, a kind of dict, or a namespace."""
    holders = (dict, collections.UserDict, types.SimpleNamespace)
    return issubclass(cls, holders) or dataclasses.is_dataclass(cls)


def is_plain_class(cls: type) -> bool:
    """Returns whether an instance can be rebuilt from its attributes, without running its code.

    That holds for a class written in Python that has no `__new__` and no `__del__` of its own.
    """
    is_pure_python = all(base.__flags__ & _HEAP_TYPE_FLAG for base in cls.__mro__[:-1])
    new: object = cls.__new__
    return is_pure_python and new is object.__new__ and not hasattr(cls, "__del__")


def is_labelled_tensor(cls: type) -> bool:
    """Returns whether a class only adds attributes to `Tensor`, as torchvision's boxes do."""
    return issubclass(cls, Tensor) and cls.__torch_dispatch__ is Tensor.__torch_dispatch__


def memory_of(values: Tensor | NDArray[Any]) -> memoryview:
    """Returns the bytes of a contiguous tensor or array, without copying them."""
    if isinstance(values, Tensor):
        return values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy().data
    return values.reshape(-1).view(np.uint8).data if values.nbytes else memoryview(b"")


def module_name(module: types.ModuleType) -> str:
    """Returns a name for the module that is the same on every host, wherever its file is."""
    file = getattr(module, "__file__", None)
    if file and module.__name__.startswith(_FILE_MODULE_PREFIXES):
        return Path(file).stem
    return module.__name__


def class_name(cls: type) -> str | None:
    """Returns `module:Class`, or None if the class cannot be found in its module by its name."""
    module = sys.modules.get(cls.__module__)
    if module is None or _class_in(module, cls.__qualname__) is not cls:
        return None
    return f"{module_name(module)}:{cls.__qualname__}"


def find_class(name: str) -> type:
    """Returns the class that `class_name` has named in another process.

    The name may come from the network, so it must not cause arbitrary imports. This imports a
    module only if the module's top-level package is imported already.
    """
    source, _, qualified_name = name.partition(":")
    parts = source.split(".")
    is_importable = all(part.isidentifier() and not part.startswith("__") for part in parts)
    if is_importable and parts[0] in sys.modules and source not in sys.modules:
        try:
            importlib.import_module(source)
        except ImportError as error:
            raise InputError(
                f"Another process sent a {name}, which cannot be had: {error}"
            ) from error
    if source in sys.modules:
        cls = _class_in(sys.modules[source], qualified_name)
        if cls is not None:
            return cls
    # The newest module comes first, because files of one name may be loaded from several folders.
    for key in reversed(list(sys.modules)):
        if key.startswith(_FILE_MODULE_PREFIXES) and module_name(sys.modules[key]) == source:
            cls = _class_in(sys.modules[key], qualified_name)
            if cls is not None:
                return cls
    raise InputError(
        f"Another process sent a {qualified_name} from {source}, which this one has not imported. "
        "List that module or file under imports."
    )


def _class_in(module: types.ModuleType, qualified_name: str) -> type | None:
    found: object = module
    for part in qualified_name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) else None
