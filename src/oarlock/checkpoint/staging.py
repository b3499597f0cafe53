"""Decides which rank writes what, and copies that into a buffer that every save reuses."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan, WriteItem
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from oarlock.checkpoint.snapshot import Snapshot
from oarlock.mesh import Mesh
from oarlock.mesh.parts import Part, Piece, part_of

# A chunk is read whole to check it, so this bounds what a load reads in vain and holds at once.
CHUNK_BYTES = 32 << 20


class Staged(NamedTuple):
    key: str
    is_own: bool
    offsets: tuple[int, ...]
    copy: Tensor

    def bytes(self) -> memoryview:
        return self.copy.view(-1).view(torch.uint8).numpy().data


def _chunks(part: Part) -> Iterator[Piece]:
    for piece in part.pieces:
        if piece.tensor.nbytes <= CHUNK_BYTES:
            yield piece
            continue
        rows = max(1, CHUNK_BYTES // (piece.tensor.nbytes // len(piece.tensor)))
        for number, rows_of in enumerate(piece.tensor.split(rows)):
            yield Piece((piece.offsets[0] + number * rows, *piece.offsets[1:]), rows_of)


def _write_item(key: str, shape: Any, dtype: torch.dtype, offsets: Any, sizes: Any) -> WriteItem:
    chunk = ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
    data = TensorWriteData(chunk, TensorProperties(dtype), torch.Size(shape))
    return WriteItem(MetadataIndex(key, offsets), WriteItemType.SHARD, tensor_data=data)


class Stage:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._offer: list[Any] | None = None
        self._mine: set[tuple[str, tuple[int, ...]]] = set()

    def fill(self, snapshot: Snapshot) -> list[Staged]:
        """All ranks call this together. What it returns is valid until the next call."""
        shared = [(key, piece) for key, part in snapshot.shared.items() for piece in _chunks(part)]
        self._plan(
            [
                (k, snapshot.shared[k].shape, p.tensor.dtype, p.offsets, p.tensor.shape)
                for k, p in shared
            ]
        )
        pieces = [
            (key, False, piece) for key, piece in shared if (key, piece.offsets) in self._mine
        ]
        pieces += [(key, True, p) for key, t in snapshot.own.items() for p in _chunks(part_of(t))]
        # Wide types first, so that every copy is aligned without padding.
        pieces.sort(key=lambda entry: -entry[2].tensor.element_size())
        self._reserve(sum(piece.tensor.nbytes for _, _, piece in pieces))
        staged, start = [], 0
        for key, is_own, (offsets, tensor) in pieces:
            copy = self._buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            staged.append(Staged(key, is_own, offsets, copy.copy_(tensor, non_blocking=True)))
            start += tensor.nbytes
        if self._mesh.device.type != "cpu":
            torch.accelerator.synchronize()
        return staged

    def _reserve(self, size: int) -> None:
        if size > len(self._buffer):
            pinned = self._mesh.device.type != "cpu"
            self._buffer = torch.empty(0, dtype=torch.uint8)  # Frees the old one first.
            # With room to spare, because metrics and users' state vary in size.
            self._buffer = torch.empty(math.ceil(size * 1.01), dtype=torch.uint8, pin_memory=pinned)

    def _plan(self, offer: list[Any]) -> None:
        """PyTorch's planner shares out the replicated chunks, and checks that all are covered."""
        if not any(self._mesh.gather(offer != self._offer)):
            return
        offers = self._mesh.gather_on_main(offer)
        shares: list[Any] = []
        if offers:
            plans = [SavePlan([_write_item(*entry) for entry in theirs]) for theirs in offers]
            plans, _ = DefaultSavePlanner(flatten_state_dict=False).create_global_plan(plans)
            shares = [{(i.index.fqn, tuple(i.index.offset or ())) for i in p.items} for p in plans]
        self._offer, self._mine = offer, self._mesh.scatter(shares)
