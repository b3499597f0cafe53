"""Reads any part of any tensor in a checkpoint, and checks every byte that it reads.

A rank asks for the shards that it holds, and gets them from whichever stored chunks overlap them.
That is how a run resumes on another layout without gathering a tensor anywhere.
"""

import contextlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, cast

import torch
from torch import Tensor

from oarlock.checkpoint.manifest import (
    MANIFEST,
    Chunk,
    CorruptCheckpoint,
    Manifest,
    per_rank_key,
    rank_file_name,
)
from oarlock.checkpoint.metadata import RunMetadata
from oarlock.checkpoint.snapshot import decode_tree
from oarlock.checkpoint.storage import CheckpointStore
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.shards import LocalShard, ShardPiece, local_shard
from oarlock.errors import InputError, OarlockError

_MAX_OPEN_FILES = 64


class Checkpoint:
    """One committed checkpoint, open for reading.

    The constructor reads only the manifest. The ranks' files are opened as they are needed, and a
    `with` block closes them. Any read may raise `CorruptCheckpoint`. No method runs a collective.

    Attributes:
        store: The folder or the bucket that holds the checkpoint.
        step: The number of steps that the run had finished.
        location: The checkpoint's path or URL, for messages.
        metadata: JSON data about the run, such as its step and its settings.
        tensors: The dtype, the shape and the chunks of each stored tensor, by its key.
    """

    def __init__(self, store: CheckpointStore, step: int) -> None:
        self.store = store
        self.step = step
        self.location = store.path_of(step)
        self._open_files: dict[int, BinaryIO] = {}
        with self._explain_read_errors(MANIFEST), store.open(step, MANIFEST) as file:
            self._manifest = Manifest.read(file, store.path_of(step, MANIFEST))
        self.metadata = cast(RunMetadata, self._manifest.metadata)
        self.tensors = self._manifest.tensors
        if self.metadata["step"] != step:
            raise CorruptCheckpoint(
                f"{self.location} is misnamed: it holds step {self.metadata['step']}."
            )

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the open files. A later read opens them again."""
        while self._open_files:
            _, file = self._open_files.popitem()
            file.close()

    def read(self, key: str) -> Tensor:
        """Returns a whole tensor, on the CPU."""
        stored = self.tensors[key]
        is_one_chunk = [chunk.sizes for chunk in stored.chunks] == [stored.shape]
        if is_one_chunk:
            return self._read_chunk(key, stored.chunks[0])
        whole = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        self.read_into(key, local_shard(whole))
        return whole

    def read_into(self, key: str, part: LocalShard) -> None:
        """Fills this rank's part of a tensor, and reads only the chunks that overlap that part."""
        unfilled_elements = sum(piece.tensor.numel() for piece in part.pieces)
        for chunk in self.tensors[key].chunks:
            chunk_values = None
            for piece in part.pieces:
                region = _overlap(chunk, piece)
                if region is None:
                    continue
                if chunk_values is None:
                    chunk_values = self._read_chunk(key, chunk)
                target = _view_of_region(piece.tensor, piece.offsets, region)
                target.copy_(_view_of_region(chunk_values, chunk.offsets, region))
                unfilled_elements -= target.numel()
        if unfilled_elements:
            raise CorruptCheckpoint(f"{self.location} is damaged: it does not cover all of {key}.")

    def key_for(self, key: str, rank: int | None) -> str:
        """Returns the key under which to read `rank`'s version of a tensor or a tree.

        That is `per_rank_key` if the rank saved a value that differed from the lowest rank's value.
        Otherwise, or if `rank` is None, it is `key` itself.
        """
        if rank is None:
            return key
        rank_key = per_rank_key(key, rank)
        return rank_key if rank_key in self.tensors or rank_key in self._manifest.trees else key

    def read_optional_tree(self, key: str, rank: int | None, device: torch.device) -> Any:
        """Reads a dict as `read_tree` does, or returns an empty one if the checkpoint has none."""
        return self.read_tree(key, rank, device) if self.has_tree(key) else {}

    def has_tree(self, key: str) -> bool:
        """Returns whether nested state is stored under this key."""
        return key in self._manifest.trees

    def read_tree(
        self,
        key: str,
        rank: int | None,
        device: torch.device,
        load: Callable[[str], Tensor] | None = None,
    ) -> Any:
        """Returns the nested state that `Snapshot.add_tree` has saved under a key.

        Args:
            key: The key of the tree.
            rank: The rank whose version to read, if the ranks saved different ones. None means the
                lowest rank that saved the tree.
            device: Where to put the tensors that were not on the CPU when they were saved.
            load: Returns the tensor for a key in the tree. By default each one is read whole.
        """

        def read_whole(tensor_key: str) -> Tensor:
            return self.read(self.key_for(tensor_key, rank))

        tree = self._manifest.trees[self.key_for(key, rank)]
        return decode_tree(tree, load or read_whole, device)

    def _read_chunk(self, key: str, chunk: Chunk) -> Tensor:
        """Reads a whole chunk, and checks it against its checksum."""
        file_name = rank_file_name(chunk.rank)
        raw = torch.empty(chunk.length, dtype=torch.uint8, device="cpu")
        with self._explain_read_errors(file_name):
            file: Any = self._file_of(chunk.rank)  # `BinaryIO` does not declare `readinto`.
            file.seek(chunk.start)
            length = file.readinto(raw.numpy().data)
        if length != chunk.length or zlib.crc32(raw.numpy().data) != chunk.crc32:
            raise CorruptCheckpoint(
                f"{self.location} is damaged: in {file_name}, "
                f"the bytes of {key} do not match their checksum."
            )
        return raw.view(self.tensors[key].dtype).view(chunk.sizes)

    def _file_of(self, rank: int) -> BinaryIO:
        """Returns a rank's file. If it is not open yet, checks its size and opens it."""
        if rank not in self._open_files:
            if len(self._open_files) >= _MAX_OPEN_FILES:
                oldest_rank = next(iter(self._open_files))
                self._open_files.pop(oldest_rank).close()
            name = rank_file_name(rank)
            expected_size = self._manifest.file_sizes[rank]
            size = self.store.size(self.step, name)
            if size != expected_size:
                raise CorruptCheckpoint(
                    f"{self.location} is damaged: {name} has {size:,} bytes, not {expected_size:,}."
                )
            self._open_files[rank] = self.store.open(self.step, name)
        return self._open_files[rank]

    @contextlib.contextmanager
    def _explain_read_errors(self, file: str) -> Iterator[None]:
        """Turns an `OSError` into an error that names the file.

        Only a missing file counts as corruption. If the store cannot be reached, the checkpoint may
        well be intact, and a run must not fall back to an older one.
        """
        try:
            yield
        except FileNotFoundError:
            raise CorruptCheckpoint(f"{self.location} is damaged: {file} is missing.") from None
        except IsADirectoryError:
            raise CorruptCheckpoint(f"{self.location} is damaged: {file} is a folder.") from None
        except OSError as error:
            error_type = InputError if isinstance(error, PermissionError) else OarlockError
            cause = error.strerror or error
            raise error_type(f"Cannot read {self.location}/{file}: {cause}.") from None


def open_on_all_ranks(store: CheckpointStore, step: int, mesh: Mesh) -> Checkpoint:
    """Opens a checkpoint on all ranks together. If any of them fails, all raise an error."""
    with mesh.sync_errors():
        return Checkpoint(store, step)


def _overlap(chunk: Chunk, piece: ShardPiece) -> list[range] | None:
    """Returns the region of the full tensor that the chunk and the piece both cover, or None.

    The region is a range of indices for each dimension.
    """
    region = []
    for chunk_start, chunk_size, piece_start, piece_size in zip(
        chunk.offsets, chunk.sizes, piece.offsets, piece.tensor.shape, strict=True
    ):
        start = max(chunk_start, piece_start)
        stop = min(chunk_start + chunk_size, piece_start + piece_size)
        if start >= stop:
            return None
        region.append(range(start, stop))
    return region


def _view_of_region(part: Tensor, offsets: tuple[int, ...], region: list[range]) -> Tensor:
    """Returns a region of the whole tensor, as a view of the `part` that starts at `offsets`."""
    slices = tuple(
        slice(indices.start - offset, indices.stop - offset)
        for indices, offset in zip(region, offsets, strict=True)
    )
    return part[slices]
