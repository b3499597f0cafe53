"""Notices which variables of a dataset have changed, cheaply enough to ask at every step.

Small things are compared exactly. Of a long list or a large array, only the length and evenly
spaced items are. PyTorch counts the changes that it makes to a tensor, whatever its size.
"""

import collections
import itertools
import operator
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from oarlock import compat
from oarlock.data import variables
from oarlock.data.variables import ABSENT, CONTENTS, Path
from oarlock.object_state import generator_state, is_generator

_ITEMS_SAMPLED = 256
_ITEMS_LOOKED_INTO = 32


class Limits(NamedTuple):
    """How much a watch compares exactly."""

    objects: int
    items: int
    array_bytes: int


# With workers, a change that is missed gives stale samples, and the steps are seldom very short.
THOROUGH = Limits(objects=2000, items=100_000, array_bytes=4 << 20)
QUICK = Limits(objects=100, items=2000, array_bytes=64 << 10)


class Change(NamedTuple):
    """A variable that has a new value, or an object that has new contents.

    Attributes:
        path: The way to it from the roots. For new contents, it ends with `CONTENTS`.
        owner: The object that has the variable or the contents.
        before: The earlier value or contents. It is `ABSENT` if there was none, or no copy.
    """

    path: Path
    owner: Any
    before: Any

    @property
    def place(self) -> tuple[int, object]:
        """Identifies what has changed, by whichever path it was found."""
        return id(self.owner), self.path[-1]

    @property
    def now(self) -> Any:
        """The present value, or the object whose contents have changed."""
        if self.path[-1] is CONTENTS:
            return self.owner
        return variables.of(self.owner).get(self.path[-1], ABSENT)


class ObjectWatch:
    """Compares some objects, and all that they refer to, with how they were.

    Attributes:
        objects: Each object that was found, with its path.
    """

    def __init__(self, roots: Mapping[str, object], limits: Limits) -> None:
        self._roots = roots
        self._limits = limits
        self._nodes: list[_Node] = []
        self._ignored: dict[tuple[int, object], object] = {}
        self._find_objects()

    def changes(self) -> list[Change]:
        """Returns what has changed since the watch began, or since `accept` or `ignore`."""
        return [change for node in self._nodes if node.differs() for change in node.changes()]

    def accept(self, changes: list[Change]) -> None:
        """Takes the present state as the one to compare with."""
        if not all(variables.is_atom(change.now) for change in changes):
            self._find_objects()
            return
        owners = {id(change.owner) for change in changes}
        for node in self._nodes:
            if id(node.item) in owners:
                node.record()

    def ignore(self, changes: list[Change]) -> None:
        """Stops watching these variables and contents."""
        if not changes:
            return
        self._ignored |= {change.place: change.owner for change in changes}
        self._nodes = [node for node in self._nodes if self._apply_ignored(node)]

    def set_limits(self, limits: Limits) -> None:
        """Goes on from the present state with these limits, unless it has them already."""
        if limits != self._limits:
            self._limits = limits
            self._find_objects()

    def _apply_ignored(self, node: "_Node") -> bool:
        """Tells a node what to ignore, and returns whether there is anything left to watch."""
        keys = {key for owner, key in self._ignored if owner == id(node.item)}
        if isinstance(node, _Variables) and keys != node.ignored:
            node.ignored = keys
            node.record()
        return CONTENTS not in keys

    def _find_objects(self) -> None:
        """Walks breadth first, so that the limits cut off what is farthest from the roots."""
        self.objects: list[tuple[Path, Any]] = []
        self._nodes = []
        pending: collections.deque[tuple[Path, Any]] = collections.deque(
            ((name,), root) for name, root in self._roots.items()
        )
        seen: set[int] = set()
        items_left = self._limits.items
        bytes_left = self._limits.array_bytes
        while pending and len(self._nodes) < self._limits.objects:
            path, item = pending.popleft()
            if id(item) in seen or not variables.can_hold_state(item):
                continue
            seen.add(id(item))
            self.objects.append((path, item))
            node: _Node
            if is_generator(item):
                node = _Generator(path, item)
            elif variables.is_array(item):
                node = _Array(path, item, bytes_left, self._limits is THOROUGH)
                bytes_left -= node.bytes_copied
            elif isinstance(item, variables.CONTAINERS) and not variables.is_small_dict(item):
                node = _Container(path, item, is_exact=len(item) <= items_left)
                items_left -= len(item) if node.is_exact else 0
            else:
                node = _Variables(path, item)
            if self._apply_ignored(node):
                children = list(node.children())
                if len(children) > self._limits.objects // 2:
                    children = children[:: len(children) // _ITEMS_LOOKED_INTO]
                pending += [((*path, key), child) for key, child in children]
                if not isinstance(item, tuple | types.MethodType):
                    self._nodes.append(node)


class _Node:
    """One object, and a record of how it was."""

    saved: Any

    def __init__(self, path: Path, item: Any) -> None:
        self.path = path
        self.item = item
        self.record()

    def record(self) -> None:
        raise NotImplementedError

    def differs(self) -> bool:
        """Returns quickly whether `changes` may find any."""
        raise NotImplementedError

    def changes(self) -> list[Change]:
        return [Change((*self.path, CONTENTS), self.item, self.saved)]

    def children(self) -> Iterator[tuple[object, object]]:
        return iter(())


class _Variables(_Node):
    """An object's attributes, a function's variables or a small dict's items."""

    ignored: frozenset[object] | set[object] = frozenset()

    def _read(self) -> Mapping[Any, Any]:
        values = variables.of(self.item)
        if self.ignored:
            return {key: value for key, value in values.items() if key not in self.ignored}
        return values

    def record(self) -> None:
        self.saved = dict(self._read())

    def differs(self) -> bool:
        now = self._read()
        if len(now) != len(self.saved) or now.keys() != self.saved.keys():
            return True
        return not all(map(operator.is_, now.values(), self.saved.values()))

    def changes(self) -> list[Change]:
        now = self._read()
        if isinstance(self.item, dict) and list(now) != list(self.saved):
            return super().changes()
        return [
            Change((*self.path, key), self.item, self.saved.get(key, ABSENT))
            for key in {**self.saved, **now}
            if not _is_same(self.saved.get(key, ABSENT), now.get(key, ABSENT))
        ]

    def children(self) -> Iterator[tuple[object, object]]:
        return ((key, value) for key, value in self.saved.items() if not variables.is_atom(value))


class _Container(_Node):
    """A list, a tuple, a set, a deque or a large dict."""

    def __init__(self, path: Path, item: Any, is_exact: bool) -> None:
        self.is_exact = is_exact
        super().__init__(path, item)

    def _items(self) -> Any:
        item = self.item
        if self.is_exact:
            return itertools.chain(item, item.values()) if isinstance(item, dict) else item
        if isinstance(item, list | tuple):
            return item[:: len(item) // _ITEMS_SAMPLED + 1]
        return itertools.islice(item.values() if isinstance(item, dict) else item, _ITEMS_SAMPLED)

    def record(self) -> None:
        self._length = len(self.item)
        self._compared = list(self._items())
        self.saved = ABSENT
        if self.is_exact:
            self.saved = dict(self.item) if isinstance(self.item, dict) else self._compared

    def differs(self) -> bool:
        if len(self.item) != self._length:
            return True
        if all(map(operator.is_, self._items(), self._compared)):
            return False
        return not all(map(_is_same, self._items(), self._compared))

    def children(self) -> Iterator[tuple[object, object]]:
        item = self.item
        pairs: Any = ()
        if isinstance(item, dict):
            pairs = itertools.islice(item.items(), None if self.is_exact else _ITEMS_LOOKED_INTO)
        elif not isinstance(item, set):
            stride = 1 if self.is_exact else len(item) // _ITEMS_LOOKED_INTO + 1
            pairs = ((number, item[number]) for number in range(0, len(item), stride))
        return ((key, value) for key, value in pairs if not variables.is_atom(value))


class _Generator(_Node):
    """A random generator."""

    def record(self) -> None:
        self.saved = generator_state(self.item)

    def differs(self) -> bool:
        return not variables.are_equal(generator_state(self.item), self.saved)


class _Array(_Node):
    """A tensor, a NumPy array, or a value in shared memory."""

    def __init__(self, path: Path, item: Any, max_bytes: int, reads_tensors: bool) -> None:
        is_tensor = isinstance(item, Tensor)
        self._values: Any = variables.as_numpy(item) if reads_tensors or not is_tensor else None
        self._is_exact = self._values is not None and self._values.nbytes <= max_bytes
        # Sampling a mapped file would read from the disk.
        if not self._is_exact and isinstance(item, np.memmap):
            self._values = None
        self.bytes_copied = self._values.nbytes if self._is_exact else 0
        super().__init__(path, item)

    def _read(self) -> tuple[object, object]:
        item = self.item
        values = self._values
        identity = None
        if isinstance(item, Tensor):
            address = item.data_ptr() if values is not None else 0
            identity = address, 0 if self._is_exact else compat.version_of(item)
        if values is None:
            return identity, None
        if not self._is_exact:
            stride = values.size // (16 * _ITEMS_SAMPLED) | 1
            values = values.flat[::stride]
        return identity, values.tobytes()

    def record(self) -> None:
        self._compared = self._read()
        self.saved = ABSENT
        if self._is_exact:
            is_tensor = isinstance(self.item, Tensor)
            self.saved = self.item.detach().clone() if is_tensor else np.copy(self._values)

    def differs(self) -> bool:
        return self._read() != self._compared


def _is_same(one: object, other: object) -> bool:
    """Returns whether two values are one object, or equal values that cannot change."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return variables.is_atom(one) and bool(one == other)
