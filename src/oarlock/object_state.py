"""Records the state of the user's objects, and puts it back after a trial has run them.

Oarlock sometimes runs a model, a task or a dataset only to learn how it behaves. Such a trial must
leave no trace, and `state_dict` does not cover a counter, a cache or a generator. Copying the
objects would not do either: a model may be sharded, and a dataset may be huge or hold open files.
So the objects stay where they are, and what they refer to is recorded one container at a time.
"""

import collections
import contextlib
import functools
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from oarlock import compat
from oarlock.io.user_code import is_user_file, module_file

_CONTAINERS = (dict, list, set, collections.deque)
_ATOMS = (str, bytes, int, float, types.NoneType, types.ModuleType)
# A longer container is taken to be data. It is restored, but its items are not looked into.
_MAX_ITEMS_VISITED = 2000
_MAX_ITEMS_COPIED = 1_000_000
# Buffers are always copied. Other tensors and arrays are copied, smallest first, up to this total.
_MAX_BYTES_COPIED = 16 << 20

Undo = Callable[[], object]


class ObjectSnapshot:
    """The state of some objects, and of everything that `reachable_objects` finds from them.

    It covers attributes, containers, the variables that functions refer to, random generators,
    buffers, and small tensors and arrays. It cannot cover files, or the inside of an iterator.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self._undo: list[Undo] = []
        self.is_complete = False
        buffers: set[int] = set()
        arrays: list[Any] = []
        for item in reachable_objects(roots):
            if isinstance(item, nn.Module):
                buffers.update(id(buffer) for buffer in item.buffers(recurse=False))
            elif isinstance(item, Tensor | np.ndarray):
                arrays.append(item)
            else:
                self._undo += _record(item)

        budget = _MAX_BYTES_COPIED
        for array in sorted(filter(_can_copy, arrays), key=_size_in_bytes):
            if id(array) not in buffers:
                budget -= _size_in_bytes(array)
            if budget >= 0 or id(array) in buffers:
                self._undo.append(_record_values(array))

    def restore(self) -> None:
        """Brings the objects back to the recorded state, in place. It can be called many times."""
        for undo in self._undo:
            undo()


@contextlib.contextmanager
def preserve_state(*roots: object) -> Iterator[None]:
    """Undoes, at the end of the block, what the block has done to these objects."""
    snapshot = ObjectSnapshot(roots)
    try:
        yield
    finally:
        snapshot.restore()


def reachable_objects(roots: Iterable[object]) -> Iterator[object]:
    """Yields the roots and everything that they refer to, once each, apart from plain values.

    It looks into the roots, modules, datasets, containers, and the user's own classes and
    functions. It does not look into other objects of libraries, such as loggers and connections.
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
            pending += _references(item, is_root=id(item) in root_ids)


def _references(item: Any, is_root: bool) -> list[object]:
    """Returns the objects that one object refers to directly."""
    if isinstance(item, Tensor | np.ndarray):
        return []
    if isinstance(item, types.MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, functools.partial):
        return [item.func, *item.args, item.keywords]
    if isinstance(item, types.FunctionType):
        if not _is_users(item):
            return []
        used_globals = [item.__globals__[name] for name in _global_names(item)]
        return [vars(item), item.__defaults__, *(item.__closure__ or ()), *used_globals]
    if isinstance(item, types.CellType):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            return [item.cell_contents]
        return []
    if isinstance(item, type):
        return [*item.__bases__, *_class_attributes(item).values()] if _is_users(item) else []
    if isinstance(item, (*_CONTAINERS, tuple)):
        values = item.values() if isinstance(item, dict) else item
        return list(values) if len(item) <= _MAX_ITEMS_VISITED else []
    is_known_kind = isinstance(item, nn.Module | Dataset | types.SimpleNamespace)
    if is_root or is_known_kind or _is_users(type(item)):
        return [getattr(item, "__dict__", None), type(item)]
    return []


def is_users_class(cls: type) -> bool:
    """Returns whether a class was defined in the user's own code."""
    return _is_users_module(cls.__module__)


def _is_users(definition: type | types.FunctionType) -> bool:
    """Returns whether a class or a function was defined in the user's own code."""
    if isinstance(definition, type):
        return _is_users_module(definition.__module__)
    # A wrapper from a library takes the `__module__` of the function that it wraps.
    return _is_users_module(definition.__globals__.get("__name__", "__main__"))


@functools.cache
def _is_users_module(name: str) -> bool:
    module = sys.modules.get(name)
    return name == "__main__" or module is None or is_user_file(module_file(module))


def _global_names(function: types.FunctionType) -> set[str]:
    """Returns the global variables that a function, or a function nested in it, may use."""
    names: set[str] = set()
    pending = [function.__code__]
    while pending:
        code = pending.pop()
        names.update(code.co_names)
        pending += [value for value in code.co_consts if isinstance(value, types.CodeType)]
    return names & function.__globals__.keys()


def _class_attributes(cls: type) -> dict[str, object]:
    """Returns a class's methods, and those of its own attributes that are not Python's."""
    return {
        name: value
        for name, value in vars(cls).items()
        if isinstance(value, types.FunctionType) or not name.startswith(("__", "_abc_"))
    }


def _record(item: Any) -> list[Undo]:
    """Returns the functions that put one object back as it is now, but not what it refers to."""
    if isinstance(item, _CONTAINERS):
        return [_record_container(item)] if len(item) <= _MAX_ITEMS_COPIED else []
    if isinstance(item, types.CellType):
        values = _references(item, is_root=False)
        return [functools.partial(setattr, item, "cell_contents", value) for value in values]
    if isinstance(item, types.FunctionType) and _is_users(item):
        variables = {name: item.__globals__[name] for name in _global_names(item)}
        return [functools.partial(item.__globals__.update, variables)]
    if isinstance(item, type) and _is_users(item):
        attributes = _class_attributes(item).items()
        return [functools.partial(_reset_attribute, item, *attribute) for attribute in attributes]
    if isinstance(item, torch.Generator):
        return [functools.partial(item.set_state, item.get_state())]
    if isinstance(item, np.random.RandomState):
        return [functools.partial(item.set_state, item.get_state(legacy=False))]
    if isinstance(item, np.random.Generator):
        return [functools.partial(setattr, item.bit_generator, "state", item.bit_generator.state)]
    if type(item) is random.Random:
        return [functools.partial(item.setstate, item.getstate())]
    return []


def _reset_attribute(cls: type, name: str, value: object) -> None:
    if name not in vars(cls) or vars(cls)[name] is not value:
        setattr(cls, name, value)


def _record_container(container: Any) -> Undo:
    """Returns a function that refills a container, unless it still has the same items."""

    def contents() -> list[Any]:
        return [*container, *container.values()] if isinstance(container, dict) else [*container]

    saved = contents()

    def restore() -> None:
        current = contents()
        if len(current) == len(saved) and all(a is b for a, b in zip(current, saved, strict=True)):
            return
        container.clear()
        if isinstance(container, dict):
            length = len(saved) // 2
            for key, value in zip(saved[:length], saved[length:], strict=True):
                container[key] = value
        elif isinstance(container, set):
            container.update(saved)
        else:
            container.extend(saved)

    return restore


def _can_copy(array: Any) -> bool:
    """Returns whether a tensor or an array has plain values that can be written back."""
    if isinstance(array, np.ndarray):
        return array.flags.writeable and not array.dtype.hasobject
    local = compat.local_tensor(array)
    is_dense = local.layout == torch.strided and not (local.is_nested or local.is_quantized)
    return type(local) in (Tensor, nn.Parameter) and is_dense and not local.is_meta


def _size_in_bytes(array: Any) -> int:
    return compat.local_tensor(array).nbytes


def _record_values(array: Any) -> Undo:
    """Returns a function that gives a tensor or an array its present values again."""
    if isinstance(array, np.ndarray):
        return functools.partial(np.copyto, array, array.copy())
    tensor = compat.local_tensor(array)
    memory = tensor.data
    values = memory.to("cpu", copy=True)

    def restore() -> None:
        if not tensor.data.is_set_to(memory):  # Code has assigned to `.data`.
            tensor.data = memory
        if not torch.equal(memory.cpu(), values):
            memory.copy_(values)

    return restore
