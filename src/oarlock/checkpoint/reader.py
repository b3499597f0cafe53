"""Reads any part of any tensor in a checkpoint, and checks every byte that it reads."""

import contextlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, cast

import torch
from torch import Tensor

from oarlock.checkpoint import snapshot
from oarlock.checkpoint.manifest import (
    MANIFEST,
    Chunk,
    CorruptCheckpoint,
    Manifest,
    data_file,
    own_key,
)
from oarlock.checkpoint.metadata import RunMetadata
from oarlock.checkpoint.storage import CheckpointStore
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.shards import LocalShard, ShardPiece, local_shard
from oarlock.errors import InputError, OarlockError

_MOST_OPEN_FILES = 64


def _overlap(chunk: Chunk, piece: ShardPiece) -> list[range] | None:
    """The box of the whole tensor that is in both."""
    sides = zip(chunk.offsets, chunk.sizes, piece.offsets, piece.tensor.shape, strict=True)
    box = [range(max(a, b), min(a + size, b + other)) for a, size, b, other in sides]
    return box if all(box) else None


def _within(tensor: Tensor, offsets: tuple[int, ...], box: list[range]) -> Tensor:
    return tensor[tuple(slice(s.start - n, s.stop - n) for s, n in zip(box, offsets, strict=True))]


class Checkpoint:
    def __init__(self, store: CheckpointStore, step: int) -> None:
        self.store = store
        self.step = step
        self.location = store.path_of(step)
        self._files: dict[int, BinaryIO] = {}
        with self._reading(MANIFEST), store.open(step, MANIFEST) as file:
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
        """It may be read again afterwards."""
        while self._files:
            self._files.popitem()[1].close()

    @contextlib.contextmanager
    def _reading(self, file: str) -> Iterator[None]:
        """A store that cannot be reached says nothing about the checkpoint, which may be whole."""
        try:
            yield
        except FileNotFoundError:
            raise CorruptCheckpoint(f"{self.location} is damaged: {file} is missing.") from None
        except IsADirectoryError:
            raise CorruptCheckpoint(f"{self.location} is damaged: {file} is a folder.") from None
        except OSError as error:
            kind = InputError if isinstance(error, PermissionError) else OarlockError
            raise kind(f"Cannot read {self.location}/{file}: {error.strerror or error}.") from None

    def _file(self, rank: int) -> BinaryIO:
        if rank not in self._files:
            if len(self._files) >= _MOST_OPEN_FILES:
                self._files.pop(next(iter(self._files))).close()
            name = data_file(rank)
            written = self._manifest.file_sizes[rank]
            if (size := self.store.size(self.step, name)) != written:
                raise CorruptCheckpoint(
                    f"{self.location} is damaged: {name} has {size:,} bytes, not {written:,}."
                )
            self._files[rank] = self.store.open(self.step, name)
        return self._files[rank]

    def _read_chunk(self, key: str, chunk: Chunk) -> Tensor:
        raw = torch.empty(chunk.length, dtype=torch.uint8, device="cpu")
        with self._reading(data_file(chunk.rank)):
            file: Any = self._file(chunk.rank)
            file.seek(chunk.start)
            length = file.readinto(raw.numpy().data)
        if length != chunk.length or zlib.crc32(raw.numpy().data) != chunk.crc32:
            raise CorruptCheckpoint(
                f"{self.location} is damaged: in {data_file(chunk.rank)}, "
                f"the bytes of {key} do not match their checksum."
            )
        return raw.view(self.tensors[key].dtype).view(chunk.sizes)

    def read_into(self, key: str, part: LocalShard) -> None:
        """Only the stored chunks that overlap this rank's pieces are read."""
        missing = sum(piece.tensor.numel() for piece in part.pieces)
        for chunk in self.tensors[key].chunks:
            boxes = [(p, box) for p in part.pieces if (box := _overlap(chunk, p)) is not None]
            if boxes:
                stored = self._read_chunk(key, chunk)
            for (offsets, tensor), box in boxes:
                target = _within(tensor, offsets, box)
                missing -= target.copy_(_within(stored, chunk.offsets, box)).numel()
        if missing:
            raise CorruptCheckpoint(f"{self.location} is damaged: it does not cover all of {key}.")

    def read(self, key: str) -> Tensor:
        stored = self.tensors[key]
        if [chunk.sizes for chunk in stored.chunks] == [stored.shape]:
            return self._read_chunk(key, stored.chunks[0])
        whole = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        self.read_into(key, local_shard(whole))
        return whole

    def key_for(self, key: str, rank: int | None) -> str:
        """That of the rank's own value, where it had one."""
        own = key if rank is None else own_key(key, rank)
        return own if own in self.tensors or own in self._manifest.trees else key

    def has_tree(self, key: str) -> bool:
        return key in self._manifest.trees

    def read_tree(
        self,
        key: str,
        rank: int | None,
        device: torch.device,
        load: Callable[[str], Tensor] | None = None,
    ) -> Any:
        """By default its tensors are read whole."""
        load = load or (lambda path: self.read(self.key_for(path, rank)))
        return snapshot.decode_tree(self._manifest.trees[self.key_for(key, rank)], load, device)


def open_on_all_ranks(store: CheckpointStore, step: int, mesh: Mesh) -> Checkpoint:
    """Damage that one rank finds is raised on all."""
    with mesh.sync_errors():
        return Checkpoint(store, step)
