"""Replaces attributes of other libraries for the length of a `with` block.

Oarlock trains unedited models, so it sometimes has to stand in for a PyTorch function that the
model calls, such as `F.dropout` or `F.batch_norm`. A `TorchFunctionMode` around `forward` would not
do, because it misses the calls that are made when activations are recomputed. Every such patch goes
through this module. Oarlock never patches its own modules.
"""

import functools
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any, NamedTuple

_INHERITED = object()


class Patch(NamedTuple):
    """A replacement for the attribute `name` of a module, a class or another object."""

    owner: object
    name: str
    replacement: object


class Patches:
    """A context manager that applies patches, and undoes them when it is left.

    It can be entered many times, also within itself, and is cheap enough for every micro-batch.
    """

    def __init__(self, patches: Iterable[Patch]) -> None:
        # The globals of a Python module are replaced in one call, which is much faster.
        self._globals: dict[ModuleType, dict[str, object]] = {}
        self._attributes: list[Patch] = []
        for owner, name, replacement in patches:
            if isinstance(owner, ModuleType) and name in vars(owner):
                self._globals.setdefault(owner, {})[name] = replacement
            else:
                self._attributes.append(Patch(owner, name, replacement))
        self._originals: list[tuple[list[list[object]], list[object]]] = []

    def __enter__(self) -> None:
        old_globals = [
            list(map(vars(module).get, replacements))
            for module, replacements in self._globals.items()
        ]
        old_attributes = [vars(owner).get(name, _INHERITED) for owner, name, _ in self._attributes]
        self._originals.append((old_globals, old_attributes))
        for module, replacements in self._globals.items():
            vars(module).update(replacements)
        for owner, name, replacement in self._attributes:
            setattr(owner, name, replacement)

    def __exit__(self, *exception: object) -> None:
        old_globals, old_attributes = self._originals.pop()
        for (module, names), originals in zip(self._globals.items(), old_globals, strict=True):
            vars(module).update(zip(names, originals, strict=True))
        for (owner, name, _), original in zip(self._attributes, old_attributes, strict=True):
            if original is not _INHERITED:
                setattr(owner, name, original)
            elif name in vars(owner):
                delattr(owner, name)


def with_imported_names(patches: list[Patch], holders: Iterable[object]) -> list[Patch]:
    """Adds a patch wherever one of these modules or objects has a name for a patched function."""
    replacements = {
        id(getattr(owner, name)): replacement
        for owner, name, replacement in patches
        if isinstance(owner, ModuleType)
    }
    return patches + [
        Patch(holder, name, replacements[id(value)])
        for holder in holders
        for name, value in vars(holder).items()
        if id(value) in replacements
    ]


def source_modules(objects: Iterable[Any]) -> list[ModuleType]:
    """Returns the Python modules that define these functions, or these objects' classes."""
    names: set[str] = set()
    for item in objects:
        names.update(cls.__module__ for cls in type(item).__mro__)
        function = item.func if isinstance(item, functools.partial) else item
        names.add(getattr(function, "__module__", None) or "")
    return [sys.modules[name] for name in sorted(names) if name in sys.modules]


def patch(owner: object, **replacements: object) -> Patches:
    """Returns a context manager that replaces attributes of `owner`, as in `patch(F, relu=f)`."""
    return Patches(Patch(owner, name, value) for name, value in replacements.items())
