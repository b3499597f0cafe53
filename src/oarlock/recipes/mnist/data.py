"""The dataset of the `mnist` recipe.

It reads MNIST, by Yann LeCun and Corinna Cortes, or any other images and labels in MNIST's IDX
format. An IDX file has four bytes that give the element type and the number of dimensions, then the
size of each dimension as a big-endian 32-bit integer, and then the elements.
"""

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
# These are checksums of the decompressed files, because mirrors compress them differently.
MD5 = {
    "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
}
_MAX_BYTES = 8 << 30
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)


class Digits:
    """A dataset of images and their labels, which it holds in memory.

    Args:
        path: A folder with the IDX files under MNIST's names, gzipped or not. Without it, MNIST is
            downloaded into the cache.
        split: Which pair of files to read.
        mirrors: The addresses to download from, which are tried in order.

    Attributes:
        facts: Sizes that the settings pass on to the model, as in `${facts.pixels}`.
    """

    def __init__(
        self,
        path: Path | None = None,
        split: Literal["train", "test"] = "train",
        mirrors: Sequence[str] = MIRRORS,
    ) -> None:
        def locate(name: str) -> Path:
            return _download(name, mirrors) if path is None else _find_file(path, name)

        prefix = "train" if split == "train" else "t10k"
        images_file = locate(f"{prefix}-images-idx3-ubyte")
        labels_file = locate(f"{prefix}-labels-idx1-ubyte")
        self.images = read_idx(images_file, 3)
        self.labels = read_idx(labels_file, 1).long()
        if len(self.images) != len(self.labels):
            raise oarlock.InputError(
                f"{images_file} has {len(self.images)} images, "
                f"but {labels_file} {len(self.labels)} labels."
            )
        classes = max(10, int(self.labels.max()) + 1)
        self.facts = {"pixels": self.images[0].numel(), "classes": classes}

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int | Tensor) -> dict[str, Tensor]:
        return {"images": self.images[index] / 255, "labels": self.labels[index]}

    def __getitems__(self, indices: list[int]) -> dict[str, Tensor]:
        """Returns a whole batch at once, which is faster than collating single samples."""
        return self[torch.tensor(indices, device="cpu")]


def read_idx(path: Path, dimensions: int) -> Tensor:
    """Reads an IDX file of bytes, gzipped or not, as a tensor with this many dimensions.

    Reading stops just past the size that the header gives, so a small gzip file that unpacks to a
    huge one cannot fill the memory.
    """
    header_size = 4 + 4 * dimensions
    content = bytearray()
    try:
        with _open_maybe_gzipped(path) as file:
            header = file.read(header_size)
            if len(header) < header_size or header[:4] != bytes([0, 0, 8, dimensions]):
                raise oarlock.InputError(
                    f"{path} is not an IDX file of bytes in {dimensions} dimensions."
                )
            shape = struct.unpack(f">{dimensions}I", header[4:])
            size = math.prod(shape)
            if size > _MAX_BYTES:
                raise oarlock.InputError(f"{path} is over 8 GiB: its header says {list(shape)}.")
            while len(content) <= size:
                block = file.read(1 << 20)
                if not block:
                    break
                content += block
    except _GZIP_ERRORS as error:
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


def _open_maybe_gzipped(path: Path) -> gzip.GzipFile | io.BufferedReader:
    """Opens a file for reading, through gzip if its first bytes say that it is compressed.

    The name cannot tell, because a browser may unpack a download and keep the `.gz`.
    """
    with path.open("rb") as file:
        is_gzipped = file.read(2) == _GZIP_MAGIC
    return gzip.open(path) if is_gzipped else path.open("rb")


def _find_file(folder: Path, name: str) -> Path:
    """Returns the file `name` in the user's folder, under any of its common spellings."""
    if not folder.is_dir():
        raise oarlock.InputError(f"{folder} is not a folder. Name the one that holds {name}.gz.")
    dotted_name = name.replace("-idx", ".idx")
    spellings = [name, f"{name}.gz", dotted_name, f"{dotted_name}.gz"]
    # torchvision keeps the files in MNIST/raw.
    for subfolder in (folder, folder / "raw", folder / "MNIST" / "raw"):
        for spelling in spellings:
            if (subfolder / spelling).is_file():
                return subfolder / spelling
    raise oarlock.InputError(f"{folder} has neither {name} nor {name}.gz.")


def _download(name: str, mirrors: Sequence[str]) -> Path:
    """Downloads one of MNIST's files into the cache, and returns its path."""
    urls = [f"{mirror.rstrip('/')}/{name}.gz" for mirror in mirrors]
    return oarlock.download(f"mnist/{name}.gz", urls, MD5[name], _decompressed_md5)


def _decompressed_md5(path: Path) -> str:
    """Returns the MD5 of a file's decompressed content.

    For a damaged gzip file it returns a phrase instead, which fails the comparison with the
    expected checksum and appears in the error message.
    """
    try:
        with _open_maybe_gzipped(path) as file:
            md5 = hashlib.md5(usedforsecurity=False)
            return hashlib.file_digest(file, lambda: md5).hexdigest()
    except _GZIP_ERRORS:
        return "that of a damaged file"
