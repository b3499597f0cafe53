"""Records the state of the user's objects, and puts it back after a trial has run them.

Oarlock sometimes runs a model, a task or a dataset only to learn how it behaves. Such a trial must
leave no trace, and `state_dict` does not cover a counter, a cache or a generator. Copying the
objects would not do either: a model may be sharded, and a dataset may be huge or hold open files.
So the objects stay where they are, and what they refer to is recorded one container at a time.
"""

import collections
import contextlib
import dis
import enum
import functools
import logging
import pathlib
import random
import re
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
# Objects of these types have nothing that a trial could change, or refer to it in a known way.
_KNOWN_TYPES = (
    type,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodType,
    types.CellType,
    types.MemberDescriptorType,
    functools.partial,
    functools.cached_property,
    property,
    staticmethod,
    classmethod,
    complex,
    range,
    slice,
    frozenset,
    enum.Enum,
    logging.Logger,
    pathlib.PurePath,
    re.Pattern,
    np.generic,
    np.dtype,
    torch.dtype,
    torch.device,
)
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

    Attributes:
        is_complete: Whether it has found nothing that it cannot cover, such as an iterator, a large
            array or an object of a library.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self._undo: list[Undo] = []
        self.is_complete = True
        roots = list(roots)
        buffers: set[int] = set()
        arrays: list[Any] = []
        for item in reachable_objects(roots):
            if isinstance(item, Tensor | np.ndarray):
                arrays.append(item)
                continue
            if isinstance(item, nn.Module):
                buffers.update(id(buffer) for buffer in item.buffers(recurse=False))
            self._undo += _record(item)
            self.is_complete &= _is_covered(item)

        budget = _MAX_BYTES_COPIED
        for array in sorted(filter(_can_copy, arrays), key=_size_in_bytes):
            if id(array) not in buffers:
                budget -= _size_in_bytes(array)
            if budget >= 0 or id(array) in buffers:
                self._undo.append(_record_values(array))
        self.is_complete &= budget >= 0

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
    if isinstance(item, (*_CONTAINERS, tuple)):
        values = item.values() if isinstance(item, dict) else item
        items = list(values) if len(item) <= _MAX_ITEMS_VISITED else []
        return [*items, getattr(item, "__dict__", None)]
    if is_root or _is_looked_into(item):
        return [getattr(item, "__dict__", None), *_slots(item).values(), type(item)]
    return []


def _is_looked_into(item: object) -> bool:
    return isinstance(item, nn.Module | Dataset | types.SimpleNamespace) or is_users(type(item))


def _is_covered(item: Any) -> bool:
    """Returns whether `_record` and `_references` cover all that can change in an object."""
    if isinstance(item, (*_CONTAINERS, tuple)):
        return len(item) <= _MAX_ITEMS_VISITED
    return isinstance(item, _KNOWN_TYPES) or is_generator(item) or _is_looked_into(item)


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


def _slots(item: Any) -> dict[str, object]:
    names = slot_names(item.__class__) if _is_looked_into(item) else []
    return {name: getattr(item, name) for name in names if hasattr(item, name)}


def is_generator(item: object) -> bool:
    """Returns whether an object is a random generator of Python, NumPy or PyTorch."""
    is_numpys = isinstance(item, np.random.RandomState | np.random.Generator)
    return is_numpys or type(item) in (random.Random, torch.Generator)


def generator_state(generator: Any) -> Any:
    """Returns a copy of a random generator's state."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    """Gives a random generator a state that `generator_state` has returned."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _record(item: Any) -> list[Undo]:
    """Returns the functions that put one object back as it is now, but not what it refers to."""
    if isinstance(item, _CONTAINERS):
        return [_record_container(item)] if len(item) <= _MAX_ITEMS_COPIED else []
    if isinstance(item, types.CellType):
        values = _references(item, is_root=False)
        return [functools.partial(setattr, item, "cell_contents", value) for value in values]
    if isinstance(item, types.FunctionType):
        places = global_variables(item).values() if is_users(item) else ()
        return [functools.partial(names.update, {key: names[key]}) for names, key in places]
    if isinstance(item, type):
        attributes = class_attributes(item)
        return [functools.partial(_reset_class, item, attributes)] if is_users(item) else []
    if is_generator(item):
        return [functools.partial(set_generator_state, item, generator_state(item))]
    return [functools.partial(object.__setattr__, item, *slot) for slot in _slots(item).items()]


def _reset_class(cls: type, attributes: dict[str, object]) -> None:
    for name in class_attributes(cls).keys() - attributes.keys():
        delattr(cls, name)
    for name, value in attributes.items():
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
