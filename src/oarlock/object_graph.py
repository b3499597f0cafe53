"""Finds what the user's objects refer to: attributes, items, and the variables of functions."""

import collections
import contextlib
import dis
import functools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

from oarlock.io.user_code import is_user_file, module_file

CONTAINERS = (dict, list, set, collections.deque)
MAX_ITEMS_VISITED = 2000
"""A longer container is taken to be data, and its items are not looked into."""

_LOOKED_INTO = (nn.Module, Dataset, Optimizer, LRScheduler, types.SimpleNamespace)
_ATOMS = (str, bytes, int, float, types.NoneType, types.ModuleType)


def reachable_objects(roots: Iterable[object]) -> Iterator[object]:
    """Yields the roots and everything that they refer to, once each, apart from plain values.

    It looks into the roots, modules, datasets, optimizers, containers, and the user's own classes
    and functions. It leaves other objects of libraries alone, such as loggers and connections.
    An object's attributes are yielded as its `__dict__`.
    """
    pending = list(roots)
    root_ids = set(map(id, pending))
    seen: dict[int, object] = {}
    while pending:
        item = pending.pop()
        if id(item) not in seen and not isinstance(item, _ATOMS):
            seen[id(item)] = item
            yield item
            pending += references(item, is_root=id(item) in root_ids)


def references(item: Any, is_root: bool) -> list[object]:
    """Returns the objects that one object refers to directly."""
    if isinstance(item, Tensor | np.ndarray):
        return []
    if isinstance(item, types.MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, functools.partial):
        return [item.func, *item.args, item.keywords]
    if isinstance(item, types.FunctionType):
        if not is_users(item):
            return [getattr(item, "__wrapped__", None)]
        used_globals = [namespace.get(key) for namespace, key in global_variables(item).values()]
        return [vars(item), item.__defaults__, *(item.__closure__ or ()), *used_globals]
    if isinstance(item, property):
        return [item.fget]
    if isinstance(item, staticmethod | classmethod):
        return [item.__func__]
    if isinstance(item, types.CellType):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            return [item.cell_contents]
        return []
    if isinstance(item, type):
        return [*item.__bases__, *class_attributes(item).values()] if is_users(item) else []
    if isinstance(item, (*CONTAINERS, tuple)):
        values = item.values() if isinstance(item, dict) else item
        items = list(values) if len(item) <= MAX_ITEMS_VISITED else []
        return [*items, getattr(item, "__dict__", None)]
    if is_root or is_looked_into(item):
        return [getattr(item, "__dict__", None), *slot_values(item).values(), type(item)]
    return []


def is_looked_into(item: object) -> bool:
    """Returns whether an object's attributes count among its references."""
    return isinstance(item, _LOOKED_INTO) or is_users(type(item))


def is_users(definition: type | types.FunctionType) -> bool:
    """Returns whether a class or a function was defined in the user's own code."""
    if isinstance(definition, type):
        return _is_users_module(definition.__module__)
    # A wrapper from a library takes the `__module__` of the function that it wraps.
    return _is_users_module(definition.__globals__.get("__name__", "__main__"))


@functools.cache
def _is_users_module(name: str) -> bool:
    module = sys.modules.get(name)
    return name == "__main__" or module is None or is_user_file(module_file(module))


def code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yields a function's code, and that of the functions and comprehensions nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_objects(constant)


@functools.cache
def _global_names(code: types.CodeType) -> list[tuple[str, str | None]]:
    """Returns each global name that code uses, also with each attribute that it takes from it."""
    names: dict[tuple[str, str | None], None] = {}
    for each in code_objects(code):
        previous = None
        for instruction in dis.get_instructions(each):
            if previous and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
                names[previous, instruction.argval] = None
            previous = instruction.argval if instruction.opname.endswith("_GLOBAL") else None
            if previous:
                names[previous, None] = None
    return list(names)


def global_variables(function: types.FunctionType) -> dict[str, tuple[dict[str, Any], str]]:
    """Returns the namespace and the key of each global variable that a function uses, by name.

    Those of the user's other modules are among them, with names such as `config.SCALE`.
    """
    namespace = function.__globals__
    found = {}
    for name, attribute in _global_names(function.__code__):
        if name in namespace and attribute is None:
            found[name] = namespace, name
        elif attribute and type(namespace.get(name)) is types.ModuleType:
            module = namespace[name]
            if attribute in vars(module) and _is_users_module(module.__name__):
                found[f"{name}.{attribute}"] = vars(module), attribute
    return found


def class_attributes(cls: type) -> dict[str, object]:
    """Returns a class's methods, and those of its own attributes that are not Python's."""
    return {
        name: value
        for name, value in vars(cls).items()
        if isinstance(value, types.FunctionType) or not name.startswith(("__", "_abc_"))
    }


def slot_names(cls: type) -> list[str]:
    """Returns the attributes that a class's instances keep in `__slots__`."""
    if not hasattr(cls, "__slots__"):
        return []
    with_slots = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    members = [member for base in with_slots for member in vars(base).values()]
    return [each.__name__ for each in members if isinstance(each, types.MemberDescriptorType)]


def slot_values(item: Any) -> dict[str, object]:
    """Returns the attributes that an object keeps in `__slots__`, if it is looked into."""
    names = slot_names(item.__class__) if is_looked_into(item) else []
    return {name: getattr(item, name) for name in names if hasattr(item, name)}
