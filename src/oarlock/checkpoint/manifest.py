"""The file format of a checkpoint: a JSON manifest, and one binary file for each rank.

    step-00000100/
        manifest.json
        rank-00000.bin
        rank-00001.bin

A rank's file is the raw bytes of the chunks that it wrote, one after another. The manifest says
which part of which tensor each chunk is, so any layout can read what another has written. It also
holds all state that is not a tensor. `docs/reference/checkpoint-format.md` lists its keys.
"""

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
    """A checkpoint's files are missing, or differ from what was written."""


class Chunk(NamedTuple):
    """A rectangular part of a tensor, and where its bytes are stored.

    Attributes:
        offsets: Where the part starts in each dimension of the whole tensor.
        sizes: The shape of the part.
        rank: The rank whose file holds the bytes.
        start: The position of the first byte in that file.
        length: The number of bytes.
        crc32: The checksum of the bytes.
    """

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    rank: int
    start: int
    length: int
    crc32: int


@dataclass
class StoredTensor:
    """A tensor in a checkpoint: its dtype, its unsharded shape, and the chunks that make it up."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    chunks: list[Chunk]


@dataclass
class Manifest:
    """The content of `manifest.json`.

    Attributes:
        metadata: JSON data about the run, such as its step and settings. See `Snapshot.metadata`.
        tensors: Each stored tensor, by its key.
        trees: Nested state as `snapshot.encode_tree` encodes it, by its key.
        file_sizes: The number of bytes in each rank's file.
    """

    metadata: Mapping[str, Any]
    tensors: dict[str, StoredTensor]
    trees: dict[str, object]
    file_sizes: list[int]

    def to_bytes(self) -> bytes:
        """Returns the manifest as JSON that starts with its checksum and its format version."""
        content = {
            "format": FORMAT,
            "run": self.metadata,
            "file_sizes": self.file_sizes,
            "trees": self.trees,
            "tensors": {key: _tensor_to_json(tensor) for key, tensor in self.tensors.items()},
        }
        return json.dumps({"sha256": _checksum(content), **content}).encode()

    @classmethod
    def read(cls, file: BinaryIO, source: str) -> "Manifest":
        """Reads a manifest, and checks its checksum and its version. Errors name the `source`."""
        head = file.read(_HEAD_BYTES)
        try:
            # Another kind of file may be huge, so it is rejected without reading the rest.
            text = head + file.read() if _looks_like_manifest(head) else b""
            content = json.loads(text)
            # The checksum comes first, so that a flipped bit does not pass for a newer format.
            if content.pop("sha256") != _checksum(content):
                raise CorruptCheckpoint(
                    f"{source} is damaged: its content does not match its checksum."
                )
            check_format_version(content, FORMAT, source)
            tensors = {key: _tensor_from_json(**entry) for key, entry in content["tensors"].items()}
            return cls(content["run"], tensors, content["trees"], content["file_sizes"])
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise CorruptCheckpoint(f"{source} is damaged: it is not a manifest in JSON.") from None


def has_manifest(folder: Path) -> bool:
    """Returns whether a folder has a `manifest.json` of Oarlock's, and not of another program's."""
    if not (folder / MANIFEST).is_file():
        return False
    with (folder / MANIFEST).open("rb") as file:
        return _looks_like_manifest(file.read(_HEAD_BYTES))


def rank_file_name(rank: int) -> str:
    """Returns the name of the file that holds the chunks that a rank wrote."""
    return f"rank-{rank:05d}.bin"


def per_rank_key(key: str, rank: int) -> str:
    """Returns the key for one rank's version of a tensor or a tree that differs between ranks.

    The lowest rank that has the value stores it under `key` itself. A higher rank stores its value
    only if that differs from the lowest rank's value, and then uses this key, as in
    `rank-3/model/norm.running_mean`.
    """
    return f"rank-{rank}/{key}"


def _looks_like_manifest(head: bytes) -> bool:
    """Returns whether a file's first bytes could be the start of what `Manifest.to_bytes` gives."""
    return b'"sha256"' in head and b'"format"' in head and b"\0" not in head


def _checksum(content: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps(content, separators=(",", ":")).encode()).hexdigest()


def _tensor_to_json(tensor: StoredTensor) -> dict[str, object]:
    dtype_name = str(tensor.dtype).removeprefix("torch.")
    return {"dtype": dtype_name, "shape": tensor.shape, "chunks": tensor.chunks}


def _tensor_from_json(dtype: str, shape: list[int], chunks: list[list[Any]]) -> StoredTensor:
    torch_dtype = getattr(torch, dtype)
    if not isinstance(torch_dtype, torch.dtype):
        raise TypeError(dtype)
    parsed_chunks = [Chunk(tuple(offsets), tuple(sizes), *rest) for offsets, sizes, *rest in chunks]
    return StoredTensor(torch_dtype, tuple(shape), parsed_chunks)
