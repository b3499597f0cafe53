"""Undoes what a skipped step did to the model's buffers, such as batch norm's statistics."""

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.distributed.scalars import Scalar
from oarlock.parallel.buffers import BufferSlot, BufferVersion, buffer_slots

# A buffer with more elements than this is taken for a constant if the first step does not change
# it. It is then no longer copied, unless it changes later.
_MAX_ELEMENTS_ALWAYS_COPIED = 2**16

Buffers = dict[BufferSlot, Tensor]


class BufferBackup:
    """Copies the persistent buffers before each step, and puts them back if the step is skipped.

    Buffers of one dtype and device are handled as one flat tensor, so this takes a few kernels
    however many buffers there are. If the skip is known only on the device, `torch.where` picks the
    old or the new values there, so the host never waits.
    """

    def __init__(self, model: nn.Module) -> None:
        self._slots = [slot for slot in buffer_slots(model) if compat.is_persistent(*slot)]
        self._backup: Buffers = {}
        self._constants: dict[BufferSlot, BufferVersion] = {}
        self._is_first_step = True

    def _current_buffers(self) -> Buffers:
        """Returns this rank's part of each dense buffer that is being backed up."""
        buffers = {slot: compat.local_tensor(getattr(*slot)) for slot in self._slots}
        return {
            slot: buffer.detach()
            for slot, buffer in buffers.items()
            if buffer is not None and buffer.layout == torch.strided and not buffer.is_meta
        }

    def begin_step(self) -> None:
        """Copies the buffers."""
        for slot, version in list(self._constants.items()):
            if not version.matches(getattr(*slot)):
                self._slots.append(slot)
                del self._constants[slot]
        self._backup = {}
        if self._slots:
            for group in _group_by_dtype_and_device(self._current_buffers()):
                self._backup |= zip(group, _unflatten(_flatten(group), group), strict=True)

    def restore(self) -> None:
        """Puts the buffers back at once, for a step that is going to be run again."""
        for slot, buffer in self._current_buffers().items():
            if slot in self._backup and _is_alike(buffer, self._backup[slot]):
                buffer.copy_(self._backup[slot])

    def finish_step(self, skipped: Scalar) -> None:
        """Restores the buffers if `skipped` is true, except any with a new shape or dtype."""
        if not self._backup:
            return
        backup = self._backup
        self._backup = {}
        buffers = {
            slot: buffer
            for slot, buffer in self._current_buffers().items()
            if slot in backup and _is_alike(buffer, backup[slot])
        }
        if self._is_first_step:
            self._drop_large_constants(buffers, backup)
            self._is_first_step = False
        if isinstance(skipped, Tensor):
            for group in _group_by_dtype_and_device(buffers):
                old = _flatten({slot: backup[slot] for slot in group})
                chosen = torch.where(skipped.to(old.device), old, _flatten(group))
                compat.foreach_copy_(list(group.values()), _unflatten(chosen, group))
        elif skipped:
            for slot, buffer in buffers.items():
                buffer.copy_(backup[slot])

    def _drop_large_constants(self, buffers: Buffers, backup: Buffers) -> None:
        """Stops copying the large buffers that the step has not changed, such as causal masks."""
        for slot, buffer in list(buffers.items()):
            if buffer.numel() > _MAX_ELEMENTS_ALWAYS_COPIED and torch.equal(buffer, backup[slot]):
                self._slots.remove(slot)
                self._constants[slot] = BufferVersion(getattr(*slot))
                del buffers[slot]


def _is_alike(first: Tensor, second: Tensor) -> bool:
    return (first.dtype, first.device, first.shape) == (second.dtype, second.device, second.shape)


def _group_by_dtype_and_device(buffers: Buffers) -> list[Buffers]:
    groups: dict[tuple[torch.dtype, torch.device], Buffers] = {}
    for slot, buffer in buffers.items():
        groups.setdefault((buffer.dtype, buffer.device), {})[slot] = buffer
    return list(groups.values())


def _flatten(buffers: Buffers) -> Tensor:
    return torch.cat([buffer.flatten() for buffer in buffers.values()])


def _unflatten(flat: Tensor, like: Buffers) -> list[Tensor]:
    pieces = flat.split([buffer.numel() for buffer in like.values()])
    return [piece.view_as(buffer) for piece, buffer in zip(pieces, like.values(), strict=True)]
