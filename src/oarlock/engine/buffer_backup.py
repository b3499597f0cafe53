"""Undoes what a skipped step did to the model's buffers, such as batch norm's statistics."""

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.distributed.scalars import Scalar
from oarlock.parallel.buffers import BufferSlot, BufferVersion, buffer_slots

# A larger buffer that the first step leaves alone is taken for a constant, until it changes.
_MOST_ELEMENTS_ALWAYS_KEPT = 2**16


class BufferBackup:
    """It takes a few kernels for each type, however many buffers there are, and waits for none."""

    def __init__(self, model: nn.Module) -> None:
        self._slots = [slot for slot in buffer_slots(model) if compat.is_persistent(*slot)]
        self._before: dict[BufferSlot, Tensor] = {}
        self._constants: dict[BufferSlot, BufferVersion] = {}
        self._is_first = True

    def _buffers(self) -> dict[BufferSlot, Tensor]:
        found = {slot: compat.local_tensor(getattr(*slot)) for slot in self._slots}
        return {
            slot: buffer.detach()
            for slot, buffer in found.items()
            if buffer is not None and buffer.layout == torch.strided and not buffer.is_meta
        }

    def begin_step(self) -> None:
        for slot in [s for s, stamp in self._constants.items() if not stamp.matches(getattr(*s))]:
            self._slots.append(slot)
            del self._constants[slot]
        self._before = {}
        for kind in _by_kind(self._buffers()) if self._slots else ():
            self._before |= zip(kind, _pieces(_flat(kind), kind), strict=True)

    def finish_step(self, skipped: Scalar) -> None:
        if not self._before:
            return
        before = self._before
        self._before = {}
        now = {
            slot: buffer
            for slot, buffer in self._buffers().items()
            if slot in before and _form(buffer) == _form(before[slot])
        }
        if self._is_first:
            for slot in [s for s in now if now[s].numel() > _MOST_ELEMENTS_ALWAYS_KEPT]:
                if torch.equal(now[slot], before[slot]):
                    self._slots.remove(slot)
                    self._constants[slot] = BufferVersion(getattr(*slot))
                    del now[slot]
            self._is_first = False
        if not isinstance(skipped, Tensor):
            for slot, buffer in now.items() if skipped else ():
                buffer.copy_(before[slot])
            return
        for kind in _by_kind(now):
            old = _flat({slot: before[slot] for slot in kind})
            chosen = torch.where(skipped.to(old.device), old, _flat(kind))
            compat.foreach_copy_(list(kind.values()), _pieces(chosen, kind))


def _form(buffer: Tensor) -> tuple[object, ...]:
    return buffer.dtype, buffer.device, buffer.shape


def _by_kind(buffers: dict[BufferSlot, Tensor]) -> list[dict[BufferSlot, Tensor]]:
    kinds: dict[object, dict[BufferSlot, Tensor]] = {}
    for slot, buffer in buffers.items():
        kinds.setdefault(_form(buffer)[:2], {})[slot] = buffer
    return list(kinds.values())


def _flat(buffers: dict[BufferSlot, Tensor]) -> Tensor:
    return torch.cat([buffer.flatten() for buffer in buffers.values()])


def _pieces(flat: Tensor, like: dict[BufferSlot, Tensor]) -> list[Tensor]:
    pieces = flat.split([buffer.numel() for buffer in like.values()])
    return [piece.view_as(buffer) for piece, buffer in zip(pieces, like.values(), strict=True)]
