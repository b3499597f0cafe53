"""Decides which rank writes what, and copies that into a buffer that every save reuses."""

import heapq
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from oarlock.checkpoint.snapshot import Snapshot
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.shards import LocalShard, ShardPiece, local_shard

# A chunk is read whole to check it, so this bounds what a load reads in vain and holds at once.
CHUNK_BYTES = 32 << 20
_PAGE_BYTES = 4096

# The key and the offsets of each chunk that a rank writes.
Share = set[tuple[str, tuple[int, ...]]]


class OfferedChunk(NamedTuple):
    """A chunk that a rank could write."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def length(self) -> int:
        return math.prod(self.sizes) * self.dtype.itemsize


class StagedChunk(NamedTuple):
    key: str
    is_own: bool
    offsets: tuple[int, ...]
    copy: Tensor

    def bytes(self) -> memoryview:
        return self.copy.view(-1).view(torch.uint8).numpy().data


def _chunks(part: LocalShard) -> Iterator[ShardPiece]:
    for piece in part.pieces:
        if piece.tensor.nbytes <= CHUNK_BYTES:
            yield piece
            continue
        rows = max(1, CHUNK_BYTES // (piece.tensor.nbytes // len(piece.tensor)))
        for number, rows_of in enumerate(piece.tensor.split(rows)):
            yield ShardPiece((piece.offsets[0] + number * rows, *piece.offsets[1:]), rows_of)


def _dealt(offer: list[OfferedChunk], ranks: int) -> list[Share]:
    """Where every rank holds every chunk. The largest go first, each to the rank with least."""
    shares = [Share() for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for chunk in sorted(offer, key=lambda chunk: -chunk.length):
        load, rank = loads[0]
        shares[rank].add((chunk.key, chunk.offsets))
        heapq.heapreplace(loads, (load + chunk.length, rank))
    return shares


def _are_whole(offer: list[OfferedChunk]) -> bool:
    lacking = {chunk.key: math.prod(chunk.shape) for chunk in offer}
    for chunk in offer:
        lacking[chunk.key] -= math.prod(chunk.sizes)
    return not any(lacking.values())


def _planned(offers: list[list[OfferedChunk]]) -> list[Share]:
    """PyTorch's planner shares out the replicated chunks, and checks that all are covered."""
    # Late, because they bring in DTensor, FSDP and SymPy, which take most of a second.
    from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan, metadata, planner

    def item(chunk: OfferedChunk) -> planner.WriteItem:
        box = metadata.ChunkStorageMetadata(torch.Size(chunk.offsets), torch.Size(chunk.sizes))
        form = metadata.TensorProperties(chunk.dtype), torch.Size(chunk.shape)
        index = metadata.MetadataIndex(chunk.key, chunk.offsets)
        kind = planner.WriteItemType.SHARD
        return planner.WriteItem(index, kind, tensor_data=planner.TensorWriteData(box, *form))

    plans = [SavePlan([item(chunk) for chunk in theirs]) for theirs in offers]
    plans, _ = DefaultSavePlanner(flatten_state_dict=False).create_global_plan(plans)
    return [{(i.index.fqn, tuple(i.index.offset or ())) for i in plan.items} for plan in plans]


def _cut(piece: ShardPiece, room: int) -> tuple[ShardPiece, ShardPiece]:
    """Cuts a piece after as many rows as fit in `room` bytes, or else after the first.

    A piece of one row is cut along its next dimension.
    """
    offsets, tensor = piece
    dim = next(dim for dim, size in enumerate(tensor.shape) if size > 1)
    rows = max(1, room // (tensor.nbytes // tensor.shape[dim]))
    head, rest = tensor.tensor_split([rows], dim)
    moved = (*offsets[:dim], offsets[dim] + rows, *offsets[dim + 1 :])
    return ShardPiece(offsets, head), ShardPiece(moved, rest)


class _Buffer:
    """Host memory of the size of the largest save so far, to the page.

    PyTorch rounds each pinned allocation up to a power of two, and keeps it when it is freed. So
    pinned blocks have such sizes, and a buffer grows by more blocks instead of being replaced.
    """

    def __init__(self, is_pinned: bool) -> None:
        self._is_pinned = is_pinned
        self._blocks: list[Tensor] = []

    def _reserve(self, size: int) -> None:
        pages = -(-size // _PAGE_BYTES) - sum(map(len, self._blocks)) // _PAGE_BYTES
        while pages > 0:
            taken = 1 << (pages.bit_length() - 1) if self._is_pinned else pages
            block = torch.empty(
                taken * _PAGE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=self._is_pinned
            )
            self._blocks.append(block)
            pages -= taken

    def fill(self, pieces: list[tuple[str, bool, ShardPiece]]) -> list[StagedChunk]:
        """Starts to copy the pieces in, end to end. One that overruns a block is cut."""
        self._reserve(sum(piece.tensor.nbytes for _, _, piece in pieces))
        free = self._blocks[::-1]
        pending = pieces[::-1]
        staged = []
        while pending:
            key, is_own, piece = pending.pop()
            offsets, tensor = piece
            if tensor.nbytes > len(free[-1]):
                pending += [(key, is_own, part) for part in reversed(_cut(piece, len(free[-1])))]
                continue
            room, rest = free.pop().tensor_split([tensor.nbytes])
            copy = room.view(tensor.dtype).view(tensor.shape)
            staged.append(StagedChunk(key, is_own, offsets, copy.copy_(tensor, non_blocking=True)))
            if len(rest):
                free.append(rest)
        return staged


class HostStager:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._for_host = _Buffer(is_pinned=False)
        self._for_device = _Buffer(is_pinned=True)
        self._offer: list[OfferedChunk] | None = None
        self._mine = Share()

    def fill(self, snapshot: Snapshot) -> list[StagedChunk]:
        """All ranks call this together. What it returns is valid until the next call."""
        shared = [(key, piece) for key, part in snapshot.shared.items() for piece in _chunks(part)]
        self._plan(
            [
                OfferedChunk(k, snapshot.shared[k].shape, p.tensor.dtype, p.offsets, p.tensor.shape)
                for k, p in shared
            ]
        )
        pieces = [
            (key, False, piece) for key, piece in shared if (key, piece.offsets) in self._mine
        ]
        pieces += [
            (key, True, p) for key, t in snapshot.own.items() for p in _chunks(local_shard(t))
        ]
        # Wide types first, so that every copy is aligned without padding.
        pieces.sort(key=lambda entry: -entry[2].tensor.element_size())
        staged = self._for_host.fill([entry for entry in pieces if entry[2].tensor.is_cpu])
        staged += self._for_device.fill([entry for entry in pieces if not entry[2].tensor.is_cpu])
        if self._mesh.device.type != "cpu":
            torch.accelerator.synchronize()
        return staged

    def _plan(self, offer: list[OfferedChunk]) -> None:
        if not any(self._mesh.all_gather_object(offer != self._offer)):
            return
        offers = self._mesh.gather_object(offer)
        shares = []
        if offers:
            is_unsplit = all(theirs == offer for theirs in offers) and _are_whole(offer)
            shares = _dealt(offer, len(offers)) if is_unsplit else _planned(offers)
        self._offer = offer
        self._mine = self._mesh.scatter_object(shares)
