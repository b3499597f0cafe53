"""Names, reads, copies and sets the variables that a dataset or a collate function can reach.

A variable is an attribute, an item of a container, or a global or closure variable of a function.
Its path, such as `("dataset", "transform", "strength")`, finds it again in another process.
"""

import array
import collections
import contextlib
import copy
import ctypes
import enum
import functools
import io
import logging
import pathlib
import random
import threading
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from oarlock.object_graph import class_attributes, global_variables, is_users, slot_names
from oarlock.object_state import generator_state, is_generator, set_generator_state

Path = tuple[Any, ...]

# The last part of a path that leads to what an object holds, and not to a variable.
CONTENTS = None
ABSENT: Any = enum.Enum("Absent", "ABSENT").ABSENT  # type: ignore[attr-defined]
CONTAINERS = (dict, list, tuple, set, collections.deque)

_ATOMS = (str, bytes, int, float, complex, types.NoneType, np.generic, range, pathlib.PurePath)
_WITHOUT_STATE = (
    *_ATOMS,
    enum.Enum,
    types.ModuleType,
    types.BuiltinFunctionType,
    logging.Logger,
    io.IOBase,
    threading.Thread,
)
_CTYPES = (ctypes.Array, ctypes.c_int.__base__)
# Oarlock's datasets may hold the user's. Its other objects would lead to the whole run.
_OWN_DATA_MODULES = ("oarlock.data.", "oarlock.text.", "oarlock.graph.", "oarlock.recipes.")
_MAX_SMALL_DICT = 64
_MAX_SAVED_BYTES = 16 << 20
_BYTES_PER_ITEM = 64


class CannotSave(Exception):
    """A value is too large for a checkpoint, or is not plain data."""


def is_atom(value: object) -> bool:
    """Returns whether a value is one that cannot change, such as a number."""
    return isinstance(value, _ATOMS)


def is_array(value: object) -> bool:
    """Returns whether a value is a tensor, an array or a C value, such as shared memory holds."""
    return isinstance(value, (Tensor, np.ndarray, bytearray, array.array, *_CTYPES))  # type: ignore[arg-type]


def is_small_dict(value: object) -> bool:
    """Returns whether a value is a dict whose items are watched one by one."""
    return isinstance(value, dict) and len(value) <= _MAX_SMALL_DICT


def can_hold_state(item: object) -> bool:
    """Returns whether an object may hold something that decides samples, and that may change."""
    if isinstance(item, type | types.FunctionType):
        return is_users(item)
    module = str(type(item).__module__)
    is_engines = module.startswith("oarlock.") and not module.startswith(_OWN_DATA_MODULES)
    return not is_engines and not isinstance(item, _WITHOUT_STATE)


def as_numpy(item: Any) -> Any:
    """Returns an array that shares the memory of an `is_array` object, or None if it cannot."""
    if isinstance(item, np.ndarray):
        return item
    if isinstance(item, bytearray | array.array):  # A view would keep them from growing.
        return None
    with contextlib.suppress(TypeError, RuntimeError, ValueError):
        return item.detach().numpy() if isinstance(item, Tensor) else np.frombuffer(item, np.uint8)
    return None


def of(item: Any) -> Mapping[Any, Any]:
    """Returns the variables of an object by their keys."""
    if isinstance(item, dict):
        return item
    if isinstance(item, types.FunctionType):
        values = {name: vars(owner).get(key) for name, (owner, key) in _globals(item).items()}
        for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                values[name] = cell.cell_contents
        return {**values, **vars(item), "__defaults__": item.__defaults__}
    if isinstance(item, type):
        # What only the constructor refers to has no bearing on later samples.
        return {**class_attributes(item), "__init__": None, "__bases__": item.__bases__}
    for kind, names in _WRAPPERS.items():
        if isinstance(item, kind):
            return {name: getattr(item, name) for name in names}
    try:
        values = dict(object.__getattribute__(item, "__dict__"))
    except (AttributeError, TypeError):
        values = {}
    if isinstance(item, nn.Module):
        values = {name: value for name, value in values.items() if "_hook" not in name}
    for name in slot_names(type(item)):
        with contextlib.suppress(AttributeError):
            values[name] = object.__getattribute__(item, name)
    values["__class__"] = type(item)
    return values


_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class _Globals:
    """Presents a function's global variables as attributes, as their module does."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.__dict__ = namespace


def _globals(function: types.FunctionType) -> dict[str, tuple[Any, str]]:
    """Returns the owner and the name of each global variable that a function uses."""
    return {
        name: (_Globals(namespace), key)
        for name, (namespace, key) in global_variables(function).items()
    }


def follow(roots: Mapping[str, object], path: Path) -> list[Any]:
    """Returns the objects along a path. Raises a `LookupError` if it leads nowhere."""
    found: list[Any] = [roots]
    for key in path:
        item = found[-1]
        if isinstance(item, list | tuple | collections.deque):
            found.append(item[key] if isinstance(key, int) else {}[key])
        else:
            found.append(dict(of(item))[key])
    return found[1:]


def assign(owner: Any, key: Any, value: Any) -> None:
    """Sets or, with `ABSENT`, deletes a variable. With the key `CONTENTS`, refills the owner."""
    if key is CONTENTS:
        _refill(owner, value)
        return
    if isinstance(owner, types.FunctionType):
        if key in owner.__code__.co_freevars and owner.__closure__:
            owner.__closure__[owner.__code__.co_freevars.index(key)].cell_contents = value
            return
        owner, key = global_variables(owner).get(key, (owner, key))
    if isinstance(owner, type):
        delattr(owner, key) if value is ABSENT else setattr(owner, key, value)
    elif not isinstance(owner, dict) and key in slot_names(type(owner)):
        object.__delattr__(owner, key) if value is ABSENT else object.__setattr__(owner, key, value)
    else:
        namespace = owner if isinstance(owner, dict) else vars(owner)
        if value is ABSENT:
            namespace.pop(key, None)
        else:
            namespace[key] = value


def _refill(item: Any, contents: Any) -> None:
    if is_generator(item):
        set_generator_state(item, contents)
    elif isinstance(item, Tensor):
        if item.shape == contents.shape:
            item.detach().copy_(contents)
        else:
            item.data = contents.clone()
    elif is_array(item):
        np.copyto(as_numpy(item), contents)
    else:
        item.clear()
        if isinstance(item, dict):
            for key, value in contents.items():
                item[key] = value
        else:
            item.update(contents) if isinstance(item, set) else item.extend(contents)


def copy_contents(item: Any) -> Any:
    """Returns a shallow copy of what an object holds, which `assign` can put back."""
    if is_generator(item):
        return generator_state(item)
    if isinstance(item, Tensor):
        return item.detach().clone()
    if is_array(item):
        return np.copy(as_numpy(item))
    return dict(item) if isinstance(item, dict) else list(item)


_NEW_GENERATORS = {
    "Random": random.Random,
    "RandomState": np.random.RandomState,
    "Generator": np.random.default_rng,
    "torch": torch.Generator,
}


def to_saved(key: Any, value: Any) -> dict[str, Any]:
    """Returns a copy of a variable's value, or of an object's `CONTENTS`, for a checkpoint.

    Raises:
        CannotSave: The copy would be too large, or would not bring back the same value.
    """
    if value is ABSENT:
        return {}
    if is_generator(value):
        kind = "torch" if isinstance(value, torch.Generator) else type(value).__name__
        return {"value": generator_state(value), "generator": kind}
    _check_size(value)
    value = copy_contents(value) if key is CONTENTS else value
    check_plain(value)
    return {"value": copy.deepcopy(_compact(value))}


def from_saved(key: Any, saved: Mapping[str, Any]) -> Any:
    """Returns what `assign` takes, given the result of `to_saved`."""
    if key is CONTENTS or "generator" not in saved:
        return copy.deepcopy(saved["value"]) if saved else ABSENT
    generator = _NEW_GENERATORS[saved["generator"]]()
    set_generator_state(generator, saved["value"])
    return generator


def _compact(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _check_size(value: Any) -> int:
    if isinstance(value, CONTAINERS):
        size = _BYTES_PER_ITEM * len(value)
    else:
        size = value.nbytes if isinstance(value, Tensor | np.ndarray) else 0
    if size > _MAX_SAVED_BYTES:
        raise CannotSave
    return size


def check_plain(value: Any) -> None:
    """Raises `CannotSave` unless a checkpoint can hold a value, and gives back the same types."""
    size = 0
    pending = [value]
    while pending:
        item = pending.pop()
        if type(item) in CONTAINERS:
            pending += [*item, *item.values()] if isinstance(item, dict) else item
        elif type(item) is np.ndarray or isinstance(item, np.generic):
            if item.dtype.kind not in "biufc":
                raise CannotSave
        elif type(item) is Tensor:
            if item.layout != torch.strided or item.is_nested or item.grad_fn:
                raise CannotSave
        elif type(item) not in (str, bytes, bool, int, float, types.NoneType):
            raise CannotSave
        size += _check_size(item)
        if size > _MAX_SAVED_BYTES:
            raise CannotSave


def are_equal(one: Any, other: Any) -> bool:
    """Returns whether two results of `to_saved` or of `generator_state` are the same."""
    if isinstance(one, Tensor | np.ndarray):
        return one.shape == getattr(other, "shape", None) and bool((one == other).all())
    if isinstance(one, dict) and isinstance(other, dict):
        return list(one) == list(other) and all(map(are_equal, one.values(), other.values()))
    try:
        return bool(one == other)
    except (RuntimeError, ValueError):  # They hold arrays.
        return len(one) == len(other) and all(map(are_equal, one, other))


def describe(path: Path) -> str:
    """Returns a path as text for a message, such as `dataset.transform.generator`."""
    keys = [str(key) for key in path if key is not CONTENTS]
    return ".".join(key for key in keys if not key.startswith("__"))
