"""Reads a text file in blocks or in lines, and decompresses it as its suffix says.

Files are streamed, so they may be larger than memory. There are limits on the size of one record
and on how far a compressed file may expand, so that a damaged file ends in an error message.
"""

import bz2
import gzip
import io
import logging
import lzma
import os
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from oarlock.errors import InputError
from oarlock.extras import import_extra
from oarlock.io.decoding import decode_blocks
from oarlock.io.records.formats import DataFile, compression_of

log = logging.getLogger(__name__)

MAX_RECORD_CHARACTERS = 1 << 25

LFS_POINTER_PREFIX = b"version https://git-lfs"
"""The start of the small file that Git LFS leaves in place of one that it has not fetched."""
LFS_POINTER_ADVICE = "only a pointer to a file. Fetch that with 'git lfs pull'"

_BLOCK_BYTES = 1 << 18
# Text compresses about 5 to 1, and logs 50 to 1. A file of one repeated letter compresses so well
# that it would fill the cache's disk.
_MAX_EXPANSION = 500
_ALWAYS_ALLOWED_BYTES = 1 << 28
_OPENERS: dict[str, Callable[[IO[bytes]], io.BufferedIOBase]] = {
    "gzip": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
}
# These magic numbers serve only for error messages. The suffix alone decides how a file is read.
_BINARY_MAGICS = {
    b"PK\x03\x04": "a zip archive or an Office file. Unpack it, or save it as text or CSV",
    b"PAR1\x15": "Parquet. End its name with .parquet",
    b"ARROW1\0": "Arrow. End its name with .arrow",
    b"\x93NUMPY": "a NumPy array. If it holds token ids, end its name with .npy",
    b"\x1f\x8b": "packed with gzip. End its name with .gz",
    b"\x28\xb5\x2f\xfd": "packed with zstd. End its name with .zst",
    LFS_POINTER_PREFIX: LFS_POINTER_ADVICE,
}


@dataclass(frozen=True)
class ReadCallbacks:
    """The functions through which a reader reports to its caller.

    Attributes:
        advance: Is called with the number of bytes after each read from disk, for a progress bar.
        warn: Is called with a message whenever a part of a file is left out.
    """

    advance: Callable[[int], None] = lambda size: None
    warn: Callable[[str], None] = log.warning

    def without_warnings(self) -> "ReadCallbacks":
        """Returns callbacks that drop warnings, so that a file that is read twice warns once."""
        return ReadCallbacks(self.advance, lambda message: None)


def record_too_long_error(where: str, hint: str = "Split it") -> InputError:
    """Returns the error for a record that is longer than `MAX_RECORD_CHARACTERS`."""
    return InputError(
        f"{where}: the record is over the limit of {MAX_RECORD_CHARACTERS:,} characters. {hint}."
    )


def require_regular_file(path: Path) -> None:
    """Raises an `InputError` unless `path` is a regular file, or a link to one."""
    try:
        is_file = stat.S_ISREG(path.stat().st_mode)
    except OSError as error:
        link = f", a link to {path.readlink()}" if os.path.islink(path) else ""  # noqa: PTH114
        raise InputError(f"Cannot read {path}{link}: {error.strerror}.") from None
    if not is_file:
        kind = "a folder" if path.is_dir() else "a pipe or a device, which can be read only once"
        raise InputError(f"{path} is not a file, but {kind}.")


def read_text(path: Path) -> str:
    """Returns all the text of a small file, such as a config or a template."""
    text = ""
    for block in decode_blocks(_read_byte_blocks(path, ReadCallbacks()), path):
        text += block
        if len(text) > MAX_RECORD_CHARACTERS:
            raise InputError(f"{path} is over the limit of {MAX_RECORD_CHARACTERS:,} characters.")
    return text


def read_text_blocks(file: DataFile, callbacks: ReadCallbacks) -> Iterator[str]:
    """Yields a file's decoded text in blocks, which may end anywhere within a line."""
    advice = "Save it as UTF-8, or name its encoding, as in data.train.encoding=cp1252."
    if file.is_loose:
        advice += " If it is not data, name the other files with a glob, such as '**/*.txt'."
    blocks = _read_byte_blocks(file.path, callbacks)
    return decode_blocks(blocks, file.path, encoding=file.encoding, advice=advice)


def read_lines(
    path: DataFile | str | os.PathLike[str],
    watcher: ReadCallbacks = ReadCallbacks(),
    encoding: str | None = None,
) -> Iterator[str]:
    """Yields the lines of a text file, which may be compressed.

    The lines come without their line breaks. As with `str.split`, a file that ends with a line
    break yields an empty last line.
    """
    file = path if isinstance(path, DataFile) else DataFile(Path(path), "text", encoding=encoding)
    return split_blocks("\n", read_text_blocks(file, watcher), file.path)


def split_blocks(separator: str, blocks: Iterable[str], path: Path) -> Iterator[str]:
    """Yields the parts of `"".join(blocks).split(separator)`, without holding the whole text."""
    rest = ""
    line = 1
    for block in blocks:
        # The text before this point has been searched already, and has no separator.
        searched = max(0, len(rest) - len(separator))
        rest += block
        parts = rest.split(separator) if rest.find(separator, searched) >= 0 else [rest]
        if len(parts[0]) > MAX_RECORD_CHARACTERS:
            raise record_too_long_error(f"{path}, line {line}", f"It should end at a {separator!r}")
        if len(parts) > 1:
            line += rest.count("\n") - parts[-1].count("\n")
        rest = parts.pop()
        yield from parts
    yield rest


def _read_byte_blocks(path: Path, callbacks: ReadCallbacks) -> Iterator[bytes]:
    """Yields a file's decompressed bytes, and reports progress in bytes on disk."""
    require_regular_file(path)
    try:
        with path.open("rb") as file:
            offset = 0
            expanded = 0
            limit = max(_ALWAYS_ALLOWED_BYTES, _MAX_EXPANSION * os.fstat(file.fileno()).st_size)
            for block in _decompress(file, file.peek(32), path):
                expanded += len(block)
                if expanded > limit:
                    raise InputError(
                        f"{path} unpacks to over {_MAX_EXPANSION} times its size. "
                        "If that is as it should be, unpack it first."
                    )
                callbacks.advance(file.tell() - offset)
                offset = file.tell()
                yield block
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        # Errors of the operating system have a `strerror`, and those of a decompressor have none.
        cause = getattr(error, "strerror", None)
        if not cause:
            cause = (
                f"it is cut short or damaged ({error}). If it is unpacked already, take "
                f"{path.suffix} off its name"
            )
        raise InputError(f"Cannot read {path}: {cause}.") from None


def _decompress(file: IO[bytes], head: bytes, path: Path) -> Iterator[bytes]:
    """Returns the decompressed blocks of an open file.

    It raises if the file's first bytes, `head`, show that it is not text, as for a zip archive.
    """
    compression = compression_of(path)
    for magic, kind in _BINARY_MAGICS.items():
        if head.startswith(magic) and (compression is None or magic == LFS_POINTER_PREFIX):
            raise InputError(f"{path} is not text, but {kind}.")
    if compression == "zstd":
        return _decompress_zstd(file, path)
    stream = _OPENERS[compression](file) if compression else file
    return iter(lambda: stream.read(_BLOCK_BYTES), b"")


def _decompress_zstd(file: IO[bytes], path: Path) -> Iterator[bytes]:
    """Decompresses frame by frame, because the reader of `zstandard` accepts a truncated file."""
    zstandard = import_extra("zstandard", "text", f"Reading {path.name}")
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    frame = decompressor.decompressobj()
    block = bytearray()
    # Each read is small, because it can expand 30,000 times.
    while compressed := file.read(1024):
        while compressed:
            if frame.eof:
                frame = decompressor.decompressobj()
            try:
                block += frame.decompress(compressed)
            except zstandard.ZstdError as error:
                raise OSError(str(error)) from None
            compressed = frame.unused_data if frame.eof else b""
        while len(block) >= _BLOCK_BYTES:
            yield bytes(block[:_BLOCK_BYTES])
            del block[:_BLOCK_BYTES]
    if not frame.eof:
        raise EOFError("it ends within a frame")
    yield bytes(block)
