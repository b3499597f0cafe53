"""Records the state of the user's objects, and puts it back after a trial has run them.

Oarlock sometimes runs a model, a task or a dataset only to learn how it behaves. Such a trial must
leave no trace, and `state_dict` does not cover a counter, a cache or a generator. Copying the
objects would not do either: a model may be sharded, and a dataset may be huge or hold open files.
So the objects stay where they are, and what they refer to is recorded one container at a time.
"""

import contextlib
import enum
import functools
import logging
import operator
import pathlib
import random
import re
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.object_graph import (
    CONTAINERS,
    MAX_ITEMS_VISITED,
    class_attributes,
    global_variables,
    is_looked_into,
    is_users,
    reachable_objects,
    references,
    slot_values,
)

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
_MAX_ITEMS_COPIED = 1_000_000
# Buffers are always copied. Other tensors and arrays are copied, smallest first, up to this total.
MAX_BYTES_COPIED = 16 << 20


class _Record(NamedTuple):
    """One object's recorded state, with functions that compare it and put it back."""

    item: object
    has_changed: Callable[[], bool]
    undo: Callable[[], object]


class ObjectSnapshot:
    """The state of some objects, and of everything that `reachable_objects` finds from them.

    It covers attributes, containers, the variables that functions refer to, random generators,
    buffers, and small tensors and arrays. It cannot cover files, or the inside of an iterator.

    Attributes:
        is_complete: Whether it has found nothing that it cannot cover, such as an iterator, a large
            array or an object of a library.
        tensors: The dense tensors that it has found.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self._records: dict[int, _Record] = {}
        self.is_complete = True
        buffers: set[int] = set()
        arrays: list[Any] = []
        for item in reachable_objects(list(roots)):
            if isinstance(item, Tensor | np.ndarray):
                arrays += [item] if _can_copy(item) else []
                continue
            if isinstance(item, nn.Module):
                buffers.update(id(buffer) for buffer in item.buffers(recurse=False))
            self.add(item)
            self.is_complete &= _is_covered(item)

        budget = MAX_BYTES_COPIED
        for array in sorted(arrays, key=_size_in_bytes):
            if id(array) not in buffers:
                budget -= _size_in_bytes(array)
            if budget >= 0 or id(array) in buffers:
                self.add(array)
        self.tensors = [array for array in arrays if isinstance(array, Tensor)]
        self.is_complete &= budget >= 0

    def add(self, item: object, stays_on_device: bool = False) -> None:
        """Records one more object, but not what it refers to, unless it is recorded already.

        A tensor's copy goes to the host, where there is more room, unless it `stays_on_device`.
        """
        if id(item) not in self._records:
            is_array = isinstance(item, Tensor | np.ndarray)
            record = _record_values(item, stays_on_device) if is_array else _record(item)
            if record is not None:
                self._records[id(item)] = record

    def changed(self) -> list[object]:
        """Returns the objects that are not in their recorded state."""
        return [record.item for record in self._records.values() if record.has_changed()]

    def restore(self) -> list[object]:
        """Puts the changed objects back in place, and returns them. It can be called many times."""
        changed = self.changed()
        for item in changed:
            self._records[id(item)].undo()
        return changed

    def overwrite(self) -> None:
        """Puts all the objects back without comparing them, which would wait for a device."""
        for record in self._records.values():
            record.undo()


class RepeatedSnapshots:
    """Takes snapshots of the same objects at every step, at next to no cost.

    Only the first snapshot is a full one. Later ones cover the roots' own attributes, and whatever
    has been seen to change.
    """

    def __init__(self, roots: Sequence[object]) -> None:
        self._roots = roots
        self._changing: dict[int, object] | None = None

    @property
    def is_first(self) -> bool:
        """Whether the next snapshot is the full one."""
        return self._changing is None

    def take(self) -> ObjectSnapshot:
        """Returns a snapshot. Follow the first one with `restore` or `cover`."""
        if self._changing is None:
            return ObjectSnapshot(self._roots)
        snapshot = ObjectSnapshot([])
        for item in self._changing.values():
            snapshot.add(item, stays_on_device=True)
        return snapshot

    def restore(self, snapshot: ObjectSnapshot) -> None:
        """Puts back a snapshot that `take` has returned, and covers what it found changed."""
        if self._changing is None:
            self.cover(snapshot.restore())
        else:
            snapshot.overwrite()

    def cover(self, items: Iterable[object]) -> None:
        """Has all later snapshots cover these objects."""
        if self._changing is None:
            own = [vars(root) for root in self._roots if hasattr(root, "__dict__")]
            self._changing = {id(attributes): attributes for attributes in own}
        self._changing.update((id(item), item) for item in items)


@contextlib.contextmanager
def preserve_state(*roots: object) -> Iterator[None]:
    """Undoes, at the end of the block, what the block has done to these objects."""
    snapshot = ObjectSnapshot(roots)
    try:
        yield
    finally:
        snapshot.restore()


def _is_covered(item: Any) -> bool:
    """Returns whether `_record` and `references` cover all that can change in an object."""
    if isinstance(item, (*CONTAINERS, tuple)):
        return len(item) <= MAX_ITEMS_VISITED
    return isinstance(item, _KNOWN_TYPES) or is_generator(item) or is_looked_into(item)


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


def _record(item: Any) -> _Record | None:
    """Records one object, but not what it refers to. It returns None if nothing can change."""
    if is_generator(item):  # A state is no cheaper to compare than to set.
        undo = functools.partial(set_generator_state, item, generator_state(item))
        return _Record(item, lambda: True, undo)
    if isinstance(item, CONTAINERS):
        if len(item) > _MAX_ITEMS_COPIED:
            return None
        return _record_by_identity(item, _container_contents, _refill_container)
    if isinstance(item, types.CellType) and references(item, is_root=False):
        return _record_by_identity(item, lambda cell: [cell.cell_contents], _refill_cell)
    if isinstance(item, types.FunctionType) and is_users(item):
        return _record_globals(item)
    if isinstance(item, type) and is_users(item):
        return _record_by_identity(item, lambda cls: _flat(class_attributes(cls)), _reset_class)
    if slot_values(item):
        return _record_by_identity(item, lambda item: _flat(slot_values(item)), _refill_slots)
    return None


def _record_by_identity(
    item: Any, contents: Callable[[Any], list[Any]], refill: Callable[[Any, list[Any]], object]
) -> _Record:
    """Records an object whose state is the list of objects that `contents` returns for it."""
    saved = contents(item)

    def has_changed() -> bool:
        current = contents(item)
        return len(current) != len(saved) or any(map(operator.is_not, current, saved))

    return _Record(item, has_changed, lambda: has_changed() and refill(item, saved))


def _flat(mapping: dict[Any, Any]) -> list[Any]:
    return [*mapping, *mapping.values()]


def _pairs(flat: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Yields the keys and values that `_flat` has put in a list."""
    return zip(flat[: len(flat) // 2], flat[len(flat) // 2 :], strict=True)


def _record_globals(function: types.FunctionType) -> _Record:
    places = list(global_variables(function).values())

    def refill(_: object, values: list[Any]) -> None:
        for (names, key), value in zip(places, values, strict=True):
            names[key] = value

    return _record_by_identity(function, lambda _: [n.get(key) for n, key in places], refill)


def _refill_cell(cell: types.CellType, contents: list[Any]) -> None:
    (cell.cell_contents,) = contents


def _refill_slots(item: object, contents: list[Any]) -> None:
    for name, value in _pairs(contents):
        object.__setattr__(item, name, value)


def _reset_class(cls: type, contents: list[Any]) -> None:
    attributes = dict(_pairs(contents))
    for name in class_attributes(cls).keys() - attributes.keys():
        delattr(cls, name)
    for name, value in attributes.items():
        if name not in vars(cls) or vars(cls)[name] is not value:
            setattr(cls, name, value)


def _container_contents(container: Any) -> list[Any]:
    return _flat(container) if isinstance(container, dict) else [*container]


def _refill_container(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in _pairs(contents):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _can_copy(array: Any) -> bool:
    """Returns whether a tensor or an array has plain values that can be written back."""
    if isinstance(array, np.ndarray):
        return array.flags.writeable and not array.dtype.hasobject
    local = compat.local_tensor(array)
    is_dense = local.layout == torch.strided and not (local.is_nested or local.is_quantized)
    return type(local) in (Tensor, nn.Parameter) and is_dense and not local.is_meta


def _size_in_bytes(array: Any) -> int:
    return compat.local_tensor(array).nbytes


def _record_values(array: Any, stays_on_device: bool) -> _Record:
    """Records the values of a tensor or an array."""
    if isinstance(array, np.ndarray):
        saved = array.copy()
        undo = functools.partial(np.copyto, array, saved)
        return _Record(array, lambda: array.tobytes() != saved.tobytes(), undo)
    tensor = compat.local_tensor(array)
    memory = tensor.data
    values = memory.clone() if stays_on_device else memory.to("cpu", copy=True)

    def has_changed() -> bool:
        is_moved = not tensor.data.is_set_to(memory)  # Code has assigned to `.data`.
        return is_moved or not torch.equal(memory.to(values.device), values)

    def restore() -> None:
        if not tensor.data.is_set_to(memory):
            tensor.data = memory
        memory.copy_(values)

    return _Record(array, has_changed, restore)
