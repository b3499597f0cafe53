"""Detects changes to a model's buffers, and protects the buffers from a pass.

A forward pass may change buffers, such as the running statistics of batch norm. Some passes must
not leave such changes behind, for example the second run of a block whose activations are
recomputed.
"""

import contextlib
from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from oarlock import compat

BufferSlot = tuple[nn.Module, str]
"""A module and the name of one of its buffers. `getattr(*slot)` gives the current tensor."""


def buffer_slots(model: nn.Module) -> list[BufferSlot]:
    """Returns a slot for each buffer of the model and of its submodules."""
    return [(m, name) for m in model.modules() for name, _ in m.named_buffers(recurse=False)]


class BufferVersion:
    """Remembers a buffer's identity and version counter, to tell later whether it has changed."""

    def __init__(self, buffer: Tensor) -> None:
        self._buffer = buffer
        self._version = compat.version_of(buffer)

    def matches(self, buffer: Tensor) -> bool:
        """Returns whether `buffer` is the remembered tensor, and has not been written to since."""
        return buffer is self._buffer and compat.version_of(buffer) == self._version


@contextlib.contextmanager
def replace_buffers(slots: list[BufferSlot], replacements: Iterable[Tensor]) -> Iterator[None]:
    """Puts other tensors into the slots for a `with` block, and then restores the originals."""
    originals = [getattr(*slot) for slot in slots]
    for slot, replacement in zip(slots, replacements, strict=True):
        setattr(*slot, replacement)
    try:
        yield
    finally:
        for slot, original in zip(slots, originals, strict=True):
            setattr(*slot, original)


def preserve_buffers(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which the model runs on temporary copies of its buffers."""
    slots = buffer_slots(model)
    return replace_buffers(slots, (getattr(*slot).clone() for slot in slots))
