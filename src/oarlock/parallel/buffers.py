"""Tells which buffers a pass has changed, and runs one that must change none."""

import contextlib
from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from oarlock import compat

BufferSlot = tuple[nn.Module, str]


def buffer_slots(model: nn.Module) -> list[BufferSlot]:
    return [(m, name) for m in model.modules() for name, _ in m.named_buffers(recurse=False)]


class BufferVersion:
    """A buffer as it is now."""

    def __init__(self, buffer: Tensor) -> None:
        self._buffer = buffer
        self._version = compat.version_of(buffer)

    def matches(self, buffer: Tensor) -> bool:
        return buffer is self._buffer and compat.version_of(buffer) == self._version


@contextlib.contextmanager
def replace_buffers(slots: list[BufferSlot], stand_ins: Iterable[Tensor]) -> Iterator[None]:
    originals = [getattr(*slot) for slot in slots]
    for slot, stand_in in zip(slots, stand_ins, strict=True):
        setattr(*slot, stand_in)
    try:
        yield
    finally:
        for slot, original in zip(slots, originals, strict=True):
            setattr(*slot, original)


def preserve_buffers(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    slots = buffer_slots(model)
    return replace_buffers(slots, (getattr(*slot).clone() for slot in slots))
