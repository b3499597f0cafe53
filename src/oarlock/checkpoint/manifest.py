"""The JSON file that makes a folder a checkpoint, and says where each tensor is."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from oarlock.errors import InputError
from oarlock.io.files import check_format_version

FORMAT = 1
MANIFEST = "manifest.json"
_HEAD_BYTES = 256


class CorruptCheckpoint(InputError):
    """A checkpoint is not what was written."""


class Chunk(NamedTuple):
    """A box of a tensor, as `length` bytes from `start` in the file of `rank`."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    rank: int
    start: int
    length: int
    crc32: int


@dataclass
class StoredTensor:
    dtype: torch.dtype
    shape: tuple[int, ...]
    chunks: list[Chunk]


@dataclass
class Manifest:
    metadata: Mapping[str, Any]
    """What the engine says of the run, as plain data."""
    tensors: dict[str, StoredTensor]
    trees: dict[str, Any]
    file_sizes: list[int]

    def to_bytes(self) -> bytes:
        tensors = {
            key: {
                "dtype": str(t.dtype).removeprefix("torch."),
                "shape": t.shape,
                "chunks": t.chunks,
            }
            for key, t in self.tensors.items()
        }
        content = {"format": FORMAT, "run": self.metadata, "file_sizes": self.file_sizes}
        content |= {"trees": self.trees, "tensors": tensors}
        return json.dumps({"sha256": _checksum(content), **content}).encode()

    @classmethod
    def read(cls, file: BinaryIO, source: str) -> "Manifest":
        head = file.read(_HEAD_BYTES)
        try:
            # Another kind of file may be too large to read.
            content = json.loads(head + file.read() if _starts_one(head) else b"")
            # Before the version, so that a flipped bit does not pass for a newer format.
            if content.pop("sha256") != _checksum(content):
                raise CorruptCheckpoint(
                    f"{source} is damaged: its content does not match its checksum."
                )
            check_format_version(content, FORMAT, source)
            tensors = {key: _stored(**entry) for key, entry in content["tensors"].items()}
            return cls(content["run"], tensors, content["trees"], content["file_sizes"])
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise CorruptCheckpoint(f"{source} is damaged: it is not a manifest in JSON.") from None


def has_manifest(folder: Path) -> bool:
    """Other programs have files of that name too."""
    if not (folder / MANIFEST).is_file():
        return False
    with (folder / MANIFEST).open("rb") as file:
        return _starts_one(file.read(_HEAD_BYTES))


def _starts_one(head: bytes) -> bool:
    return b'"sha256"' in head and b'"format"' in head and b"\0" not in head


def data_file(rank: int) -> str:
    return f"rank-{rank:05d}.bin"


def own_key(key: str, rank: int) -> str:
    """Where a rank's value is stored if it differs from that of the first rank that has one."""
    return f"rank-{rank}/{key}"


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, separators=(",", ":")).encode()).hexdigest()


def _stored(dtype: str, shape: list[int], chunks: list[list[Any]]) -> StoredTensor:
    found = getattr(torch, dtype)
    if not isinstance(found, torch.dtype):
        raise TypeError(dtype)
    boxes = [Chunk(tuple(offsets), tuple(sizes), *rest) for offsets, sizes, *rest in chunks]
    return StoredTensor(found, tuple(shape), boxes)
