"""Replaces attributes of other libraries for the length of a `with` block.

Oarlock trains unedited models, so it sometimes has to stand in for a PyTorch function that the
model calls, such as `F.dropout` or `F.batch_norm`. A `TorchFunctionMode` around `forward` would not
do, because it misses the calls that are made when activations are recomputed. Every such patch goes
through this module. Oarlock never patches its own modules.
"""

from collections.abc import Iterable
from typing import NamedTuple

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
        self._patches = list(patches)
        self._originals: list[list[object]] = []

    def __enter__(self) -> None:
        originals = [vars(owner).get(name, _INHERITED) for owner, name, _ in self._patches]
        self._originals.append(originals)
        for owner, name, replacement in self._patches:
            setattr(owner, name, replacement)

    def __exit__(self, *exception: object) -> None:
        for (owner, name, _), original in zip(self._patches, self._originals.pop(), strict=True):
            if original is not _INHERITED:
                setattr(owner, name, original)
            elif name in vars(owner):
                delattr(owner, name)


def patch(owner: object, **replacements: object) -> Patches:
    """Returns a context manager that replaces attributes of `owner`, as in `patch(F, relu=f)`."""
    return Patches(Patch(owner, name, value) for name, value in replacements.items())
