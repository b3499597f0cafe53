"""The collectives themselves, a slot at a time. Tensors are flat, but for those of `all_to_all`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock import wire
from oarlock.mesh.shared_memory.room import SLOT_BYTES, Room

Combine = Callable[..., Tensor]
# Below this, each rank adds everything up itself, to save a barrier.
_LEAST_BYTES_SHARED_OUT = 1 << 16


def _doing(kind: int, tensor: Tensor, length: int) -> int:
    return (length * 8 + kind) * 64 + tensor.element_size() * 2 + tensor.is_floating_point()


def _pieces(flat: Tensor, most: int) -> Sequence[Tensor]:
    return (flat,) if flat.shape[-1] <= most else flat.split(most, -1)


def _fold(combine: Combine, terms: Sequence[Tensor], out: Tensor) -> None:
    """In the order of the ranks, so that all get the same bits, on every run."""
    combine(terms[0], terms[1], out=out)
    for term in terms[2:]:
        combine(out, term, out=out)


def all_reduce(room: Room, flat: Tensor, combine: Combine) -> None:
    doing = _doing(0, flat, flat.numel())
    for piece in _pieces(flat, SLOT_BYTES // flat.element_size()):
        slots = room.slots(piece.dtype, piece.numel())
        slots[room.rank].copy_(piece)
        room.meet(doing)
        if room.size == 2 or piece.nbytes < _LEAST_BYTES_SHARED_OUT:
            _fold(combine, slots, piece)
            continue
        sums = [slot.tensor_split(room.size) for slot in room.slots(piece.dtype, piece.numel())]
        terms = [slot.tensor_split(room.size)[room.rank] for slot in slots]
        _fold(combine, terms, sums[room.rank][room.rank])
        room.meet(doing)
        torch.cat([theirs[rank] for rank, theirs in enumerate(sums)], out=piece)


def all_gather(room: Room, outs: Sequence[Tensor], flat: Tensor) -> None:
    doing, most = _doing(1, flat, flat.numel()), SLOT_BYTES // flat.element_size()
    for piece, *places in zip(*(_pieces(t, most) for t in (flat, *outs)), strict=True):
        slots = room.slots(piece.dtype, piece.numel())
        slots[room.rank].copy_(piece)
        room.meet(doing)
        for place, slot in zip(places, slots, strict=True):
            place.copy_(slot)


def gather_objects(room: Room, value: Any) -> list[Any]:
    """Without a tensor or an operator, it is far quicker than a collective of gloo's."""
    left, most = memoryview(wire.to_bytes(value, "What the ranks exchange")), SLOT_BYTES - 8
    found, lengths = [bytearray() for _ in range(room.size)], [most + 1]
    while max(lengths) > most:
        slots, piece = room.slots_as_bytes(), left[:most]
        slots[room.rank][:8] = len(left).to_bytes(8)
        slots[room.rank][8 : 8 + len(piece)], left = piece, left[most:]
        room.meet(-1)
        lengths = [int.from_bytes(slot[:8]) for slot in slots]
        for theirs, slot, length in zip(found, slots, lengths, strict=True):
            theirs += slot[8 : 8 + length]
    return list(map(wire.from_bytes, found))


def reduce_scatter(room: Room, out: Tensor, flat: Tensor, combine: Combine) -> None:
    doing, most = _doing(2, flat, flat.numel()), SLOT_BYTES // flat.element_size() // room.size
    rows = flat.view(room.size, out.numel())
    for place, piece in zip(_pieces(out, most), _pieces(rows, most), strict=True):
        slots = [slot.view(piece.shape) for slot in room.slots(piece.dtype, piece.numel())]
        slots[room.rank].copy_(piece)
        room.meet(doing)
        _fold(combine, [slot[room.rank] for slot in slots], place)


def all_to_all(room: Room, out: Tensor, rows: Tensor, received: list[int], sent: list[int]) -> None:
    def lengths(tensor: Tensor, counts: list[int]) -> list[int]:
        counts = counts or [len(tensor) // room.size] * room.size
        return [count * tensor.shape[1:].numel() for count in counts]

    flat, most = rows.view(-1), SLOT_BYTES // rows.element_size()
    bounds = torch.empty(room.size, room.size + 1, dtype=torch.int64, device="cpu")
    mine = torch.tensor([0, *itertools.accumulate(lengths(rows, sent))], device="cpu")
    all_gather(room, bounds.unbind(), mine)
    spans = [range(*theirs[room.rank : room.rank + 2]) for theirs in bounds.tolist()]
    if list(map(len, spans)) != lengths(out, received):
        raise RuntimeError("An all-to-all expects other sizes than the ranks send.")
    places = out.view(-1).split(lengths(out, received))
    for start in range(0, int(bounds.max()), most):
        slots, piece = room.slots(flat.dtype, most), flat[start : start + most]
        slots[room.rank][: len(piece)].copy_(piece)
        room.meet(_doing(3, flat, start))
        for place, slot, span in zip(places, slots, spans, strict=True):
            low, high = max(span.start, start), min(span.stop, start + most)
            if low < high:
                place[low - span.start : high - span.start] = slot[low - start : high - start]
