"""MNIST, by Yann LeCun and Corinna Cortes, or any images and labels in its IDX format."""

import gzip
import hashlib
import io
import math
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

import oarlock

MIRRORS = (
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
)
# Of the decompressed files, because mirrors compress them differently.
MD5 = {
    "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
}
_MOST_BYTES = 8 << 30
_DAMAGE = (gzip.BadGzipFile, EOFError, zlib.error)


class Digits:
    def __init__(
        self,
        path: Path | None = None,
        split: Literal["train", "test"] = "train",
        mirrors: Sequence[str] = MIRRORS,
    ) -> None:
        prefix = "train" if split == "train" else "t10k"
        names = f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte"
        images, labels = (_download(n, mirrors) if path is None else _find(path, n) for n in names)
        self.images = read_idx(images, 3)
        self.labels = read_idx(labels, 1).long()
        if len(self.images) != len(self.labels):
            raise oarlock.InputError(
                f"{images} has {len(self.images)} images, but {labels} {len(self.labels)} labels."
            )
        classes = max(10, int(self.labels.max()) + 1)
        self.facts = {"pixels": self.images[0].numel(), "classes": classes}

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int | Tensor) -> dict[str, Tensor]:
        return {"images": self.images[index] / 255, "labels": self.labels[index]}

    def __getitems__(self, indices: list[int]) -> dict[str, Tensor]:
        return self[torch.tensor(indices, device="cpu")]


def read_idx(path: Path, dimensions: int) -> Tensor:
    """No further than its header says, whatever it would unpack to."""
    try:
        with _opened(path) as file:
            header = file.read(4 + 4 * dimensions)
            content = bytearray()
            if len(header) < 4 + 4 * dimensions or header[:4] != bytes([0, 0, 8, dimensions]):
                raise oarlock.InputError(
                    f"{path} is not an IDX file of bytes in {dimensions} dimensions."
                )
            shape = struct.unpack(f">{dimensions}I", header[4:])
            if (size := math.prod(shape)) > _MOST_BYTES:
                raise oarlock.InputError(f"{path} is over 8 GiB: its header says {list(shape)}.")
            while len(content) <= size and (block := file.read(1 << 20)):
                content += block
    except _DAMAGE as error:
        raise oarlock.InputError(f"{path} is a damaged gzip file: {error}.") from None
    except OSError as error:
        raise oarlock.InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) != size or not size:
        found = "more" if len(content) > size else f"{len(content):,}"
        raise oarlock.InputError(
            f"{path} is cut short, damaged or empty: its header says {list(shape)}, "
            f"but {found} bytes follow."
        )
    return torch.frombuffer(content, dtype=torch.uint8).view(shape)


def _opened(path: Path) -> gzip.GzipFile | io.BufferedReader:
    """By content, because a browser may unpack a download and keep its name."""
    with path.open("rb") as file:
        return gzip.open(path) if file.read(2) == b"\x1f\x8b" else path.open("rb")


def _find(folder: Path, name: str) -> Path:
    if not folder.is_dir():
        raise oarlock.InputError(f"{folder} is not a folder. Name the one that holds {name}.gz.")
    spellings = [s + suffix for s in (name, name.replace("-idx", ".idx")) for suffix in ("", ".gz")]
    # torchvision keeps them in MNIST/raw.
    for place in (folder, folder / "raw", folder / "MNIST" / "raw"):
        for spelling in spellings:
            if (place / spelling).is_file():
                return place / spelling
    raise oarlock.InputError(f"{folder} has neither {name} nor {name}.gz.")


def _download(name: str, mirrors: Sequence[str]) -> Path:
    def digest(path: Path) -> str:
        try:
            with _opened(path) as file:
                md5 = hashlib.md5(usedforsecurity=False)
                return hashlib.file_digest(file, lambda: md5).hexdigest()
        except _DAMAGE:
            return "that of a damaged file"

    urls = [f"{mirror.rstrip('/')}/{name}.gz" for mirror in mirrors]
    return oarlock.download(f"mnist/{name}.gz", urls, MD5[name], digest)
