"""Copies a snapshot to host memory, so that training can go on while the copy is written.

Tensors are cut into chunks first. Where several ranks hold the same chunk, as under data
parallelism, only one of them copies and writes it, and the work is spread over all of them. The
copies go into a buffer that every save reuses.
"""

import heapq
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from oarlock.checkpoint.snapshot import Snapshot
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.shards import LocalShard, ShardPiece, local_shard

# A chunk is always read whole, for its checksum. So this bounds how much a load holds in memory at
# once, and how much it reads beyond what it needs.
CHUNK_BYTES = 32 << 20
_PAGE_BYTES = 4096

# The key and the offsets of each chunk that one rank has to write.
_Assignment = set[tuple[str, tuple[int, ...]]]


class StagedChunk(NamedTuple):
    """A chunk that has been copied to host memory, and is ready to be written.

    Attributes:
        key: The key of the tensor that the chunk is a part of.
        is_own: Whether that tensor is in `Snapshot.own`, and not in `Snapshot.shared`.
        offsets: Where the chunk starts in each dimension of the whole tensor.
        copy: The chunk's values, as a contiguous view of the staging buffer.
    """

    key: str
    is_own: bool
    offsets: tuple[int, ...]
    copy: Tensor

    def bytes(self) -> memoryview:
        """Returns the chunk's memory, without copying it."""
        return self.copy.view(-1).view(torch.uint8).numpy().data


class OfferedChunk(NamedTuple):
    """A chunk of a shared tensor that a rank holds, and so could write.

    Attributes:
        key: The key of the tensor.
        shape: The shape of the whole tensor.
        dtype: The dtype of the tensor.
        offsets: Where the chunk starts in each dimension of the whole tensor.
        sizes: The shape of the chunk.
    """

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        """The size of the chunk in bytes."""
        return math.prod(self.sizes) * self.dtype.itemsize


class _LiveChunk(NamedTuple):
    """A chunk that is still to be copied. Its `piece` is a view of one of the run's tensors."""

    key: str
    is_own: bool
    piece: ShardPiece


class HostStager:
    """Agrees with the other ranks on who writes what, and copies this rank's chunks to the host."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._buffer_for_cpu_tensors = _StagingBuffer(is_pinned=False)
        self._buffer_for_device_tensors = _StagingBuffer(is_pinned=True)
        self._last_offer: list[OfferedChunk] | None = None
        self._assignment: _Assignment = set()

    def fill(self, snapshot: Snapshot) -> list[StagedChunk]:
        """Copies this rank's assigned chunks of `snapshot.shared`, and all of `snapshot.own`.

        All ranks call this together. The next call overwrites the copies that this call returns.
        """
        chunks = self._assigned_shared_chunks(snapshot)
        for key, tensor in snapshot.own.items():
            for piece in _split_into_chunks(local_shard(tensor)):
                chunks.append(_LiveChunk(key, is_own=True, piece=piece))
        # With the widest dtypes first, every copy is aligned without padding.
        chunks.sort(key=lambda chunk: -chunk.piece.tensor.element_size())
        on_cpu = [chunk for chunk in chunks if chunk.piece.tensor.is_cpu]
        on_device = [chunk for chunk in chunks if not chunk.piece.tensor.is_cpu]
        staged = self._buffer_for_cpu_tensors.fill(on_cpu)
        staged += self._buffer_for_device_tensors.fill(on_device)
        if self._mesh.device.type != "cpu":
            torch.accelerator.synchronize()
        return staged

    def _assigned_shared_chunks(self, snapshot: Snapshot) -> list[_LiveChunk]:
        """Returns the chunks of `snapshot.shared` that this rank has to write."""
        chunks = []
        offer = []
        for key, shard in snapshot.shared.items():
            for piece in _split_into_chunks(shard):
                offsets, tensor = piece
                chunks.append(_LiveChunk(key, is_own=False, piece=piece))
                offer.append(OfferedChunk(key, shard.shape, tensor.dtype, offsets, tensor.shape))
        self._update_assignment(offer)
        return [chunk for chunk in chunks if (chunk.key, chunk.piece.offsets) in self._assignment]

    def _update_assignment(self, offer: list[OfferedChunk]) -> None:
        """Has rank 0 assign the chunks again, if any rank's `offer` differs from its last one.

        `offer` lists the chunks of `Snapshot.shared` that this rank holds, and so could write.
        """
        if not any(self._mesh.all_gather_object(offer != self._last_offer)):
            return
        offers = self._mesh.gather_object(offer)  # This is empty on all ranks but the first.
        assignments = _assign_chunks(offers) if offers else []
        self._last_offer = offer
        self._assignment = self._mesh.scatter_object(assignments)


def _split_into_chunks(shard: LocalShard) -> Iterator[ShardPiece]:
    """Yields a shard's pieces, cut between rows into chunks of at most `CHUNK_BYTES`.

    A row that is larger than that becomes a chunk by itself.
    """
    for piece in shard.pieces:
        if piece.tensor.nbytes <= CHUNK_BYTES:
            yield piece
            continue
        row_bytes = piece.tensor.nbytes // len(piece.tensor)
        rows_per_chunk = max(1, CHUNK_BYTES // row_bytes)
        for index, rows in enumerate(piece.tensor.split(rows_per_chunk)):
            first_row = piece.offsets[0] + index * rows_per_chunk
            yield ShardPiece((first_row, *piece.offsets[1:]), rows)


def _assign_chunks(offers: list[list[OfferedChunk]]) -> list[_Assignment]:
    """Returns the chunks that each rank has to write, such that every chunk is written once.

    `offers[rank]` lists the chunks that the rank holds.
    """
    first_offer = offers[0]
    if all(offer == first_offer for offer in offers) and _cover_whole_tensors(first_offer):
        return _assign_replicated_chunks(first_offer, len(offers))
    return _assign_with_pytorch_planner(offers)


def _cover_whole_tensors(chunks: list[OfferedChunk]) -> bool:
    """Returns whether the chunks of each tensor add up to its full number of elements."""
    uncovered_elements = {chunk.key: math.prod(chunk.shape) for chunk in chunks}
    for chunk in chunks:
        uncovered_elements[chunk.key] -= math.prod(chunk.sizes)
    return not any(uncovered_elements.values())


def _assign_replicated_chunks(chunks: list[OfferedChunk], ranks: int) -> list[_Assignment]:
    """Assigns chunks that all ranks hold: the largest first, each to the least loaded rank."""
    assignments: list[_Assignment] = [set() for _ in range(ranks)]
    bytes_and_ranks = [(0, rank) for rank in range(ranks)]
    for chunk in sorted(chunks, key=lambda chunk: -chunk.nbytes):
        assigned_bytes, rank = bytes_and_ranks[0]
        assignments[rank].add((chunk.key, chunk.offsets))
        heapq.heapreplace(bytes_and_ranks, (assigned_bytes + chunk.nbytes, rank))
    return assignments


def _assign_with_pytorch_planner(offers: list[list[OfferedChunk]]) -> list[_Assignment]:
    """Assigns the chunks of sharded tensors, and checks that together they cover every tensor."""
    # This import brings in DTensor, FSDP and SymPy, which take most of a second.
    from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan, metadata, planner

    def write_item(chunk: OfferedChunk) -> planner.WriteItem:
        tensor_data = planner.TensorWriteData(
            metadata.ChunkStorageMetadata(torch.Size(chunk.offsets), torch.Size(chunk.sizes)),
            metadata.TensorProperties(chunk.dtype),
            torch.Size(chunk.shape),
        )
        index = metadata.MetadataIndex(chunk.key, chunk.offsets)
        return planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=tensor_data)

    local_plans = [SavePlan([write_item(chunk) for chunk in offer]) for offer in offers]
    plans, _ = DefaultSavePlanner(flatten_state_dict=False).create_global_plan(local_plans)
    return [
        {(item.index.fqn, tuple(item.index.offset or ())) for item in plan.items} for plan in plans
    ]


class _StagingBuffer:
    """Host memory that is as large as the largest save so far, rounded up to a page.

    PyTorch rounds each pinned allocation up to a power of two, and keeps it when it is freed. To
    waste none of that memory, a pinned buffer is made of blocks whose sizes are powers of two, and
    it grows by adding blocks, not by being replaced.
    """

    def __init__(self, is_pinned: bool) -> None:
        self._is_pinned = is_pinned
        self._blocks: list[Tensor] = []

    def fill(self, chunks: list[_LiveChunk]) -> list[StagedChunk]:
        """Copies the chunks in, end to end, and cuts any chunk that would overrun a block.

        Copies from a device are only started, so the caller has to synchronize.
        """
        self._reserve(sum(chunk.piece.tensor.nbytes for chunk in chunks))
        # Both lists are stacks, with the next item at the end.
        free_blocks = self._blocks[::-1]
        pending = chunks[::-1]
        staged = []
        while pending:
            chunk = pending.pop()
            offsets, tensor = chunk.piece
            free_bytes = len(free_blocks[-1])
            if tensor.nbytes > free_bytes:
                head, tail = _cut_in_two(chunk.piece, free_bytes)
                pending += [chunk._replace(piece=tail), chunk._replace(piece=head)]
                continue
            memory, rest_of_block = free_blocks.pop().tensor_split([tensor.nbytes])
            copy = memory.view(tensor.dtype).view(tensor.shape)
            copy.copy_(tensor, non_blocking=True)
            staged.append(StagedChunk(chunk.key, chunk.is_own, offsets, copy))
            if len(rest_of_block):
                free_blocks.append(rest_of_block)
        return staged

    def _reserve(self, nbytes: int) -> None:
        """Adds blocks until the buffer holds at least `nbytes`."""
        needed_pages = -(-nbytes // _PAGE_BYTES)
        missing_pages = needed_pages - sum(map(len, self._blocks)) // _PAGE_BYTES
        while missing_pages > 0:
            largest_power_of_two = 1 << (missing_pages.bit_length() - 1)
            pages = largest_power_of_two if self._is_pinned else missing_pages
            block = torch.empty(
                pages * _PAGE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=self._is_pinned
            )
            self._blocks.append(block)
            missing_pages -= pages


def _cut_in_two(piece: ShardPiece, max_bytes: int) -> tuple[ShardPiece, ShardPiece]:
    """Cuts a piece after as many rows as fit in `max_bytes`, or else after the first row.

    A piece of one row is cut along its next dimension.
    """
    offsets, tensor = piece
    dim = next(dim for dim, size in enumerate(tensor.shape) if size > 1)
    row_bytes = tensor.nbytes // tensor.shape[dim]
    rows = max(1, max_bytes // row_bytes)
    head, tail = tensor.tensor_split([rows], dim)
    tail_offsets = (*offsets[:dim], offsets[dim] + rows, *offsets[dim + 1 :])
    return ShardPiece(offsets, head), ShardPiece(tail_offsets, tail)
