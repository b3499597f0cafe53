"""Token ids on disk, used in place: ours, nanoGPT's, llm.c's, Megatron's, NumPy's and OLMo's."""

import bisect
import functools
import hashlib
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import oarlock
from oarlock.io.records.streams import LFS_POINTER_PREFIX
from oarlock.text.tokenizers.base import TokenIds

_LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_HEADER = 1024
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_NOT_TOKENS = (b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"PK\3\4", LFS_POINTER_PREFIX)
_PROBES = 8
_PROBE = 2048
_SCAN = 1 << 24


@functools.lru_cache(maxsize=128)
def _mapped(path: Path, _changed: int) -> NDArray[np.uint8]:
    """Few at a time, because each holds a file descriptor."""
    return np.asarray(np.memmap(path, np.uint8, "r"))


@dataclass(frozen=True)
class FileArray:
    """Numbers in a file. It holds nothing open, so it costs nothing to send to another process."""

    path: Path
    dtype: np.dtype[Any]
    offset: int
    count: int
    changed: int

    @classmethod
    def at(cls, path: Path, dtype: Any, offset: int = 0, count: int | None = None) -> "FileArray":
        """By default it reaches to the end of the file."""
        status = path.stat()
        dtype = np.dtype(dtype)
        room, spare = divmod(status.st_size - offset, dtype.itemsize)
        if count is None and spare:
            raise oarlock.InputError(
                f"{path}: its {status.st_size:,} bytes are no whole number of {dtype.name} ids."
            )
        if count is not None and room < count:
            raise oarlock.InputError(
                f"{path} is cut short: it should hold {count:,} numbers, and has {max(room, 0):,}."
            )
        return cls(path, dtype, offset, room if count is None else count, status.st_mtime_ns)

    def __len__(self) -> int:
        return self.count

    def whole(self) -> NDArray[Any]:
        if not self.count:
            return np.empty(0, self.dtype)
        return np.frombuffer(_mapped(self.path, self.changed), self.dtype, self.count, self.offset)


@dataclass(frozen=True)
class TokenFile:
    ids: FileArray
    vocabulary: int
    hint: str = ""
    index: tuple[FileArray, FileArray] | None = None
    """Megatron's: each sequence's byte offset, and each document's first sequence."""
    digest: str | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def read(self, start: int, stop: int) -> TokenIds:
        ids = self.ids.whole()[start:stop]
        if len(ids) and (ids.max() >= self.vocabulary or ids.min() < 0):
            place = start + int(((ids >= self.vocabulary) | (ids < 0)).argmax())
            raise oarlock.InputError(
                f"{self.ids.path}, offset {place} "
                f"(byte {self.ids.offset + place * self.ids.dtype.itemsize}): the token id "
                f"{ids[place - start]} is outside the vocabulary of {self.vocabulary}. {self.hint}"
            )
        return ids

    def document_starts(self, start: int, stop: int) -> list[int]:
        """Those that an index gives, between two offsets."""
        if self.index is None:
            return []
        offsets, sequences = (array.whole() for array in self.index)

        def place(sequence: int) -> int:
            is_end = not 0 <= sequence < len(offsets)
            return len(self) if is_end else int(offsets[sequence]) // self.ids.dtype.itemsize

        # NumPy's own search would first copy these arrays, which are not aligned.
        first, last = (bisect.bisect_left(sequences, end, key=place) for end in (start, stop))
        places = [place(sequence) for sequence in sequences[first:last]]
        if not all(start <= found < stop for found in places):
            raise oarlock.InputError(
                f"{self.index[0].path} is damaged: its offsets are not in order."
            )
        return places

    def probes(self) -> list[tuple[int, int]]:
        """A few spans from start to end, so that a large file opens as fast as a small one."""
        last = max(0, len(self) - _PROBE)
        starts = sorted({last * n // (_PROBES - 1) // 2 * 2 for n in range(_PROBES)})
        return [(start, start + _PROBE + 1) for start in starts]

    def fingerprint(self) -> str:
        probed = (self.read(*span).astype("<i8").tobytes() for span in self.probes())
        return self.digest or hashlib.sha256(b"".join(probed)).hexdigest()

    def verify(self) -> None:
        for start in range(0, 0 if self.digest else len(self), _SCAN):
            self.read(start, start + _SCAN)


def open_token_file(path: Path, vocabulary: int, dtype: str | None) -> TokenFile:
    """`dtype` is for a file that does not say its own. By default the vocabulary decides."""
    head = _head(path, 32)
    hint = "Name the tokenizer that made the file in vars.tokenizer."
    ids, index = _with_header(path, head)
    if ids is None:
        if head.startswith(_NOT_TOKENS):
            raise oarlock.InputError(
                f"{path} is compressed, or only points to a file. Token files are used in place, "
                "so unpack or fetch it."
            )
        chosen = dtype or ("uint16" if vocabulary <= 1 << 16 else "uint32")
        ids = FileArray.at(path, np.dtype(chosen).newbyteorder("<"))
        hint += f" If its ids are not {chosen}, set data.train.dtype."
        _refuse_halves(TokenFile(ids, vocabulary))
    elif dtype not in (None, ids.dtype.name):
        raise oarlock.InputError(f"dtype is {dtype}, but {path} says that it is {ids.dtype.name}.")
    tokens = TokenFile(ids, vocabulary, hint, index)
    for span in tokens.probes():
        tokens.read(*span)
    return tokens


def _head(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size).ljust(size)
    except OSError as error:
        raise oarlock.InputError(f"Cannot read {path}: {error.strerror}.") from None


def _with_header(
    path: Path, head: bytes
) -> tuple[FileArray | None, tuple[FileArray, FileArray] | None]:
    if head.startswith(b"\x93NUMPY"):
        return _numpy(path), None
    magic, version, count = struct.unpack_from("<iiI", head)
    if magic in {known for known, _ in _LLMC_TYPES}:
        if (magic, version) not in _LLMC_TYPES:
            raise oarlock.InputError(
                f"{path} has llm.c's header, in the unknown version {version}."
            )
        return _to_the_end(
            FileArray.at(path, _LLMC_TYPES[magic, version], _LLMC_HEADER, count)
        ), None
    if path.with_suffix(".idx").is_file():
        return _megatron(path, path.with_suffix(".idx"))
    return None, None


def _to_the_end(ids: FileArray) -> FileArray:
    if spare := ids.path.stat().st_size - ids.offset - ids.count * ids.dtype.itemsize:
        raise oarlock.InputError(
            f"{ids.path} has {spare:,} bytes more than the {ids.count:,} ids that it should hold."
        )
    return ids


def _numpy(path: Path) -> FileArray:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # Its header goes through Python's own parser.
        raise oarlock.InputError(f"Cannot read {path} as an array of ids: {error}") from None
    if array.dtype.kind not in "iu" or array.ndim != 1:
        raise oarlock.InputError(
            f"{path} holds {array.dtype} in the shape {list(array.shape)}, where token ids are "
            "whole numbers in one dimension."
        )
    return FileArray.at(path, array.dtype, array.offset, array.size)


def _megatron(path: Path, index: Path) -> tuple[FileArray, tuple[FileArray, FileArray]]:
    head = _head(index, _MEGATRON_HEADER.size)
    magic, version, code, count, documents = _MEGATRON_HEADER.unpack(head)
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
        raise oarlock.InputError(f"{index} is not a Megatron index of token ids, in version 1.")
    dtype = np.dtype(_MEGATRON_TYPES[code])
    lengths = FileArray.at(index, "<i4", len(head), count)
    offsets = FileArray.at(index, "<i8", len(head) + 4 * count, count)
    sequences = FileArray.at(index, "<i8", len(head) + 12 * count, documents)
    total = int(offsets.whole()[-1]) // dtype.itemsize + int(lengths.whole()[-1]) if count else 0
    return _to_the_end(FileArray.at(path, dtype, 0, total)), (offsets, sequences)


def _refuse_halves(file: TokenFile) -> None:
    """The upper half of a 32-bit id is next to nothing, in any vocabulary there is."""
    if file.ids.dtype.itemsize != 2 or len(file) % 2 or len(file) < 16:
        return
    probes = [file.ids.whole()[start:stop] for start, stop in file.probes()]
    lower, upper = (max(int(ids[half::2].max()) for ids in probes) for half in (0, 1))
    if upper <= 3 < lower:
        raise oarlock.InputError(
            f"{file.ids.path} seems to hold uint32 ids: read as uint16, every second one is "
            f"{f'{upper} or less' if upper else 0}. Set data.train.dtype=uint32."
        )


class TokenSequence:
    """Files of ids as one sequence."""

    def __init__(self, files: list[TokenFile]) -> None:
        self.files = files
        self._starts = np.cumsum([0, *map(len, files)]).tolist()

    def __len__(self) -> int:
        return self._starts[-1]

    def _parts(self, start: int, stop: int) -> Iterator[tuple[TokenFile, int]]:
        first = bisect.bisect_right(self._starts, start) - 1
        for number in range(first, min(bisect.bisect_left(self._starts, stop), len(self.files))):
            yield self.files[number], self._starts[number]

    def read(self, start: int, stop: int) -> NDArray[np.int64]:
        parts = [f.read(max(0, start - at), stop - at) for f, at in self._parts(start, stop)]
        return np.concatenate([np.empty(0, np.int64), *parts], dtype=np.int64, casting="unsafe")

    def document_starts(self, start: int, stop: int) -> list[int]:
        return [
            at + place
            for file, at in self._parts(start, stop)
            for place in file.document_starts(start - at, min(stop - at, len(file)))
        ]
