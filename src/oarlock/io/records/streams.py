"""A file's text in blocks or lines, unpacked as its suffix says."""

import bz2
import gzip
import logging
import lzma
import os
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import oarlock
from oarlock.extras import import_extra
from oarlock.io.records.formats import DataFile, compression_of

log = logging.getLogger(__name__)

MOST_CHARACTERS = 1 << 25
"""In one record."""

_BLOCK = 1 << 18
# Text packs about 5 to 1, and logs 50. A file of one letter would fill the cache's disk.
_MOST_GROWTH = 500
_ANY_FILE_MAY_GIVE = 1 << 28
_OPENERS: dict[str, Callable[[IO[bytes]], Any]] = {
    "gzip": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
}
LFS_POINTER_PREFIX = b"version https://git-lfs"
LFS_POINTER_ADVICE = "only a pointer to a file. Fetch that with 'git lfs pull'"
# For messages only. The suffix alone decides how a file is read.
_NOT_TEXT = {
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
    """Hears of each number of bytes that was read from disk, and of all that is left out."""

    advance: Callable[[int], None] = lambda size: None
    warn: Callable[[str], None] = log.warning

    def quiet(self) -> "ReadCallbacks":
        """For files that will be read again."""
        return ReadCallbacks(self.advance, lambda message: None)


def record_too_long_error(where: str, hint: str = "Split it") -> oarlock.InputError:
    return oarlock.InputError(
        f"{where}: the record is over the limit of {MOST_CHARACTERS:,} characters. {hint}."
    )


def require_regular_file(path: Path) -> None:
    try:
        is_file = stat.S_ISREG(path.stat().st_mode)
    except OSError as error:
        link = f", a link to {path.readlink()}" if os.path.islink(path) else ""  # noqa: PTH114
        raise oarlock.InputError(f"Cannot read {path}{link}: {error.strerror}.") from None
    if not is_file:
        kind = "a folder" if path.is_dir() else "a pipe or a device, which can be read only once"
        raise oarlock.InputError(f"{path} is not a file, but {kind}.")


def read_text(path: Path) -> str:
    text = ""
    for block in oarlock.decode_blocks(_byte_blocks(path, ReadCallbacks()), path):
        if len(text := text + block) > MOST_CHARACTERS:
            raise oarlock.InputError(f"{path} is over the limit of {MOST_CHARACTERS:,} characters.")
    return text


def read_text_blocks(file: DataFile, watcher: ReadCallbacks) -> Iterator[str]:
    advice = "Save it as UTF-8, or name its encoding, as in data.train.encoding=cp1252."
    if file.is_loose:
        advice += " If it is not data, name the other files with a glob, such as '**/*.txt'."
    blocks = _byte_blocks(file.path, watcher)
    return oarlock.decode_blocks(blocks, file.path, encoding=file.encoding, advice=advice)


def read_lines(
    path: DataFile | str | os.PathLike[str],
    watcher: ReadCallbacks = ReadCallbacks(),
    encoding: str | None = None,
) -> Iterator[str]:
    """The lines of a text file, which may be compressed.

    Without their ends. After a final one comes an empty line, as with `str.split`.
    """
    file = path if isinstance(path, DataFile) else DataFile(Path(path), "text", encoding=encoding)
    return split_blocks("\n", read_text_blocks(file, watcher), file.path)


def split_blocks(separator: str, blocks: Iterable[str], path: Path) -> Iterator[str]:
    """As `str.split` would, holding one part at a time."""
    rest = ""
    line = 1
    for block in blocks:
        searched = max(0, len(rest) - len(separator))
        rest = rest + block
        parts = rest.split(separator) if rest.find(separator, searched) >= 0 else [rest]
        if len(parts[0]) > MOST_CHARACTERS:
            raise record_too_long_error(f"{path}, line {line}", f"It should end at a {separator!r}")
        if len(parts) > 1:
            line += rest.count("\n") - parts[-1].count("\n")
        rest = parts.pop()
        yield from parts
    yield rest


def _byte_blocks(path: Path, watcher: ReadCallbacks) -> Iterator[bytes]:
    require_regular_file(path)
    try:
        with path.open("rb") as file:
            place = unpacked = 0
            most = max(_ANY_FILE_MAY_GIVE, _MOST_GROWTH * os.fstat(file.fileno()).st_size)
            for block in _decompressed(file, file.peek(32), path):
                if (unpacked := unpacked + len(block)) > most:
                    raise oarlock.InputError(
                        f"{path} unpacks to over {_MOST_GROWTH} times its size. "
                        "If that is as it should be, unpack it first."
                    )
                watcher.advance(file.tell() - place)
                place = file.tell()
                yield block
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or (
            f"it is cut short or damaged ({error}). If it is unpacked already, take "
            f"{path.suffix} off its name"
        )
        raise oarlock.InputError(f"Cannot read {path}: {cause}.") from None


def _decompressed(file: IO[bytes], head: bytes, path: Path) -> Iterator[bytes]:
    compression = compression_of(path)
    for magic, kind in _NOT_TEXT.items():
        if head.startswith(magic) and (compression is None or magic == LFS_POINTER_PREFIX):
            raise oarlock.InputError(f"{path} is not text, but {kind}.")
    if compression == "zstd":
        return _from_zstd(file, path)
    stream = _OPENERS[compression](file) if compression else file
    return iter(lambda: stream.read(_BLOCK), b"")


def _from_zstd(file: IO[bytes], path: Path) -> Iterator[bytes]:
    """Frame by frame, because the library's own reader takes a truncated file for a whole one."""
    zstandard = import_extra("zstandard", "text", f"Reading {path.name}")
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    frame = decompressor.decompressobj()
    block = bytearray()
    # A little at a time, because it can grow 30,000 times.
    while packed := file.read(1024):
        while packed:
            frame = decompressor.decompressobj() if frame.eof else frame
            try:
                block += frame.decompress(packed)
            except zstandard.ZstdError as error:
                raise OSError(str(error)) from None
            packed = frame.unused_data if frame.eof else b""
        while len(block) >= _BLOCK:
            yield bytes(block[:_BLOCK])
            del block[:_BLOCK]
    if not frame.eof:
        raise EOFError("it ends within a frame")
    yield bytes(block)
