"""Reads files of token ids in place, through memory maps.

These are the files in Oarlock's own cache, and those that other tools write:

- nanoGPT and OLMo: bare ids, with no header.
- llm.c: a header of 1,024 bytes, and then the ids.
- Megatron: bare ids in a `.bin`, which an `.idx` beside it describes.
- scaling: the same, with an `.idx` of another layout, and a `.meta.json`.
- NumPy: a one-dimensional `.npy`.
"""

import bisect
import functools
import hashlib
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

import oarlock
from oarlock.io.files import read_json_object
from oarlock.io.records.streams import LFS_POINTER_PREFIX
from oarlock.text.tokenizers.base import TokenIds

# The key is the magic number and the version with which the header begins.
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_HEADER_BYTES = 1024
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_SCALING_DTYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
# These begin a gzip, zstd or zip file, or a Git LFS pointer.
_UNUSABLE_MAGICS = (b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"PK\3\4", LFS_POINTER_PREFIX)
_PROBE_COUNT = 8
_PROBE_TOKENS = 2048
_VERIFY_BLOCK_TOKENS = 1 << 24


@functools.lru_cache(maxsize=128)
def _memory_map(path: Path, _mtime_ns: int) -> NDArray[np.uint8]:
    """Maps a file. Few maps are kept, because each holds a file descriptor.

    The modification time is part of the cache's key, so that a rewritten file is mapped anew.
    """
    return np.asarray(np.memmap(path, np.uint8, "r"))


@dataclass(frozen=True)
class FileArray:
    """Describes `count` numbers of type `dtype` that begin at the byte `offset` of a file.

    It holds no open file, so it is cheap to send to a worker process.
    """

    path: Path
    dtype: np.dtype[np.generic]
    offset: int
    count: int
    mtime_ns: int

    @classmethod
    def from_file(
        cls, path: Path, dtype: DTypeLike, offset: int = 0, count: int | None = None
    ) -> "FileArray":
        """Describes an array in a file, and raises if the file's size does not fit it.

        Without `count`, the array runs to the end of the file.
        """
        status = path.stat()
        dtype = np.dtype(dtype)
        available, spare_bytes = divmod(status.st_size - offset, dtype.itemsize)
        if count is None:
            if spare_bytes:
                raise oarlock.InputError(
                    f"{path}: its {status.st_size:,} bytes are no whole number of {dtype.name} ids."
                )
            count = available
        elif available < count:
            raise oarlock.InputError(
                f"{path} is cut short: it should hold {count:,} numbers, and has "
                f"{max(available, 0):,}."
            )
        return cls(path, dtype, offset, count, status.st_mtime_ns)

    def __len__(self) -> int:
        return self.count

    def numpy(self) -> NDArray[Any]:
        """Returns a read-only view of the numbers. Only the parts that are used get read."""
        if not self.count:
            return np.empty(0, self.dtype)
        content = _memory_map(self.path, self.mtime_ns)
        return np.frombuffer(content, self.dtype, self.count, self.offset)


class MegatronIndex(NamedTuple):
    """The parts of Megatron's `.idx` file that say where documents begin.

    Attributes:
        sequence_offsets: The byte at which each sequence begins in the `.bin` file.
        first_sequences: For each document, the index of its first sequence. Megatron stores a
            document as one or more sequences, such as its sentences.
    """

    sequence_offsets: FileArray
    first_sequences: FileArray

    @property
    def path(self) -> Path:
        """The `.idx` file."""
        return self.sequence_offsets.path

    def starts(self, ids: FileArray) -> "_DocumentStarts":
        """Returns an entry for each document, and a function from an entry to its token offset."""
        byte_offsets = self.sequence_offsets.numpy()

        def token_offset(sequence: int) -> int:
            if not 0 <= sequence < len(byte_offsets):  # The last entry marks the end of the file.
                return len(ids)
            return int(byte_offsets[sequence]) // ids.dtype.itemsize

        return self.first_sequences.numpy(), token_offset


class ScalingIndex(NamedTuple):
    """The `.idx` file of Aleph Alpha's scaling: each document's start and length, in tokens."""

    pairs: FileArray

    @property
    def path(self) -> Path:
        """The `.idx` file."""
        return self.pairs.path

    def starts(self, ids: FileArray) -> "_DocumentStarts":
        """Returns an entry for each document, and a function from an entry to its token offset."""
        return self.pairs.numpy()[0::2], int

    def check(self, first: int, count: int) -> None:
        """Raises unless `count` documents from the number `first` on follow one another."""
        pairs = self.pairs.numpy()[2 * first : 2 * (first + count + 1)].astype(np.int64)
        starts = pairs[0::2]
        ends = starts + pairs[1::2]
        if (starts[1:] != ends[:-1]).any() or (first == 0 and starts[:1].any()):
            raise oarlock.InputError(
                f"{self.path} is damaged, or has another index_dtype than its .meta.json says: its "
                "documents do not follow one another."
            )


_DocumentStarts = tuple[NDArray[Any], Callable[[int], int]]
DocumentIndex = MegatronIndex | ScalingIndex


@dataclass(frozen=True)
class TokenFile:
    """A file of token ids, which checks each id that it reads against the vocabulary.

    Attributes:
        ids: Where the ids are.
        vocabulary: The size of the vocabulary.
        hint: Advice to add to the error for an id outside the vocabulary.
        index: The document boundaries, if the file has an `.idx` beside it.
        digest: A hash of the ids, if Oarlock has written the file. A user's file has None.
    """

    ids: FileArray
    vocabulary: int
    hint: str = ""
    index: DocumentIndex | None = None
    digest: str | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def read(self, start: int, stop: int) -> TokenIds:
        """Returns the ids from `start` up to `stop`, and raises if one is out of range."""
        ids = self.ids.numpy()[start:stop]
        if len(ids) and (ids.max() >= self.vocabulary or ids.min() < 0):
            offset = start + int(((ids >= self.vocabulary) | (ids < 0)).argmax())
            byte = self.ids.offset + offset * self.ids.dtype.itemsize
            raise oarlock.InputError(
                f"{self.ids.path}, offset {offset} (byte {byte}): the token id "
                f"{ids[offset - start]} is outside the vocabulary of {self.vocabulary}. {self.hint}"
            )
        return ids

    def document_starts(self, start: int, stop: int) -> list[int]:
        """Returns the token offsets from `start` up to `stop` at which a document begins.

        Only an `.idx` file records these, so the list is empty for any other file.
        """
        if self.index is None:
            return []
        entries, token_offset = self.index.starts(self.ids)
        # `np.searchsorted` would first copy these arrays, because they are not aligned.
        first = bisect.bisect_left(entries, start, key=token_offset)
        last = bisect.bisect_left(entries, stop, key=token_offset)
        offsets = [token_offset(entry) for entry in entries[first:last]]
        if not all(start <= offset < stop for offset in offsets):
            raise oarlock.InputError(f"{self.index.path} is damaged: its offsets are not in order.")
        return offsets

    def probe_spans(self) -> list[tuple[int, int]]:
        """Returns a few short ranges, spread evenly over the file, that begin at even offsets.

        The checks on opening a file, and `fingerprint`, read only these ranges, so that a large
        file opens as fast as a small one.
        """
        last = max(0, len(self) - _PROBE_TOKENS)
        starts = sorted({last * n // (_PROBE_COUNT - 1) // 2 * 2 for n in range(_PROBE_COUNT)})
        return [(start, start + _PROBE_TOKENS + 1) for start in starts]

    def fingerprint(self) -> str:
        """Returns `digest`, or for a user's file a hash of the ids in the `probe_spans`."""
        if self.digest:
            return self.digest
        probes = [self.read(*span).astype("<i8").tobytes() for span in self.probe_spans()]
        return hashlib.sha256(b"".join(probes)).hexdigest()

    def verify(self) -> None:
        """Checks every id of a user's file against the vocabulary, and all of scaling's index."""
        if self.digest:
            return
        if isinstance(self.index, ScalingIndex):
            for first in range(0, len(self.index.pairs) // 2, _VERIFY_BLOCK_TOKENS):
                self.index.check(first, _VERIFY_BLOCK_TOKENS)
        for start in range(0, len(self), _VERIFY_BLOCK_TOKENS):
            self.read(start, start + _VERIFY_BLOCK_TOKENS)


class TokenSequence:
    """Several token files that are read as one long sequence."""

    def __init__(self, files: list[TokenFile]) -> None:
        self.files = files
        self._starts = np.cumsum([0, *map(len, files)]).tolist()

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, stop: int) -> NDArray[np.int64]:
        """Returns the ids from `start` up to `stop`."""
        parts = [
            file.read(max(0, start - file_start), stop - file_start)
            for file, file_start in self._files_in(start, stop)
        ]
        return np.concatenate([np.empty(0, np.int64), *parts], dtype=np.int64, casting="unsafe")

    def document_starts(self, start: int, stop: int) -> list[int]:
        """Returns the offsets in a range at which an `.idx` file says that a document begins."""
        starts = []
        for file, file_start in self._files_in(start, stop):
            offsets = file.document_starts(start - file_start, min(stop - file_start, len(file)))
            starts += [file_start + offset for offset in offsets]
        return starts

    def _files_in(self, start: int, stop: int) -> Iterator[tuple[TokenFile, int]]:
        """Yields each file that overlaps a range, with the offset at which the file begins."""
        first = bisect.bisect_right(self._starts, start) - 1
        end = min(bisect.bisect_left(self._starts, stop), len(self.files))
        for index in range(first, end):
            yield self.files[index], self._starts[index]


def open_token_file(path: Path, vocabulary: int, dtype: str | None) -> TokenFile:
    """Opens a user's token file, and checks a sample of its ids.

    `dtype` is the type of the ids in a file that has no header. By default it is uint16 if the
    vocabulary fits in 16 bits, and otherwise uint32.
    """
    head = _read_head(path, 32)
    hint = "Name the tokenizer that made the file in vars.tokenizer."
    ids, index = _parse_header(path, head)
    if ids is None:
        if head.startswith(_UNUSABLE_MAGICS):
            raise oarlock.InputError(
                f"{path} is compressed, or only points to a file. Token files are used in place, "
                "so unpack or fetch it."
            )
        if not dtype:
            dtype = "uint16" if vocabulary <= 1 << 16 else "uint32"
        ids = FileArray.from_file(path, np.dtype(dtype).newbyteorder("<"))
        hint += f" If its ids are not {dtype}, set data.train.dtype."
        _check_not_uint32(TokenFile(ids, vocabulary))
    elif dtype not in (None, ids.dtype.name):
        raise oarlock.InputError(f"dtype is {dtype}, but {path} says that it is {ids.dtype.name}.")
    file = TokenFile(ids, vocabulary, hint, index)
    for span in file.probe_spans():
        file.read(*span)
    return file


def _read_head(path: Path, size: int) -> bytes:
    """Returns a file's first `size` bytes, padded if the file is shorter."""
    try:
        with path.open("rb") as file:
            return file.read(size).ljust(size)
    except OSError as error:
        raise oarlock.InputError(f"Cannot read {path}: {error.strerror}.") from None


def _parse_header(path: Path, head: bytes) -> tuple[FileArray | None, DocumentIndex | None]:
    """Returns where a file's ids are, from its first bytes `head` or from an `.idx` beside it.

    The second result is that index. Both results are None for a file of bare ids.
    """
    if head.startswith(b"\x93NUMPY"):
        return _open_numpy(path), None
    magic, version, count = struct.unpack_from("<iiI", head)
    if magic in {known for known, _ in _LLMC_DTYPES}:
        if (magic, version) not in _LLMC_DTYPES:
            raise oarlock.InputError(
                f"{path} has llm.c's header, in the unknown version {version}."
            )
        ids = FileArray.from_file(path, _LLMC_DTYPES[magic, version], _LLMC_HEADER_BYTES, count)
        _check_no_trailing_bytes(ids)
        return ids, None
    index_path = path.with_suffix(".idx")
    meta_path = path.with_suffix(".meta.json")
    if index_path.is_file():
        if meta_path.is_file() and _read_head(index_path, 7) != b"MMIDIDX":
            return _open_scaling(path, index_path, meta_path)
        return _open_megatron(path, index_path)
    if "index_dtype" in read_json_object(meta_path):
        raise oarlock.InputError(f"{index_path} is missing, which {meta_path.name} describes.")
    return None, None


def _open_numpy(path: Path) -> FileArray:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # The header goes through Python's parser, which has many errors.
        raise oarlock.InputError(f"Cannot read {path} as an array of ids: {error}") from None
    if array.dtype.kind not in "iu" or array.ndim != 1:
        raise oarlock.InputError(
            f"{path} holds {array.dtype} in the shape {list(array.shape)}, where token ids are "
            "whole numbers in one dimension."
        )
    return FileArray.from_file(path, array.dtype, array.offset, array.size)


def _open_megatron(path: Path, index_path: Path) -> tuple[FileArray, MegatronIndex]:
    head = _read_head(index_path, _MEGATRON_HEADER.size)
    magic, version, dtype_code, sequences, documents = _MEGATRON_HEADER.unpack(head)
    if (magic, version) != (b"MMIDIDX\0\0", 1) or dtype_code not in _MEGATRON_DTYPES:
        raise oarlock.InputError(
            f"{index_path} is not a Megatron index of token ids, in version 1. If it is one of "
            f"scaling's, {path.with_suffix('.meta.json').name} has to lie beside it."
        )
    dtype = np.dtype(_MEGATRON_DTYPES[dtype_code])
    # Three arrays follow the header.
    lengths = FileArray.from_file(index_path, "<i4", len(head), sequences)
    offsets = FileArray.from_file(index_path, "<i8", len(head) + 4 * sequences, sequences)
    first_sequences = FileArray.from_file(index_path, "<i8", len(head) + 12 * sequences, documents)
    total = 0
    if sequences:
        total = int(offsets.numpy()[-1]) // dtype.itemsize + int(lengths.numpy()[-1])
    ids = FileArray.from_file(path, dtype, 0, total)
    _check_no_trailing_bytes(ids)
    return ids, MegatronIndex(offsets, first_sequences)


def _open_scaling(path: Path, index_path: Path, meta_path: Path) -> tuple[FileArray, ScalingIndex]:
    meta = read_json_object(meta_path)
    documents = meta.get("document_count")
    has_types = meta.get("dtype") in _SCALING_DTYPES and meta.get("index_dtype") in _SCALING_DTYPES
    if not has_types or type(documents) is not int or documents < 0:
        raise oarlock.InputError(
            f"{meta_path} should be a JSON object with a document_count, and with types of "
            "integers such as int32 under dtype and index_dtype."
        )
    index_dtype = np.dtype(meta["index_dtype"]).newbyteorder("<")
    pairs = FileArray.from_file(index_path, index_dtype, 0, 2 * documents)
    if index_path.stat().st_size != len(pairs) * index_dtype.itemsize:
        raise oarlock.InputError(
            f"{index_path} is longer than the {documents:,} documents that {meta_path.name} counts."
        )
    index = ScalingIndex(pairs)
    index.check(0, _PROBE_TOKENS)
    total = max(0, sum(map(int, pairs.numpy()[-2:])))
    ids = FileArray.from_file(path, np.dtype(meta["dtype"]).newbyteorder("<"), 0, total)
    _check_no_trailing_bytes(ids)
    return ids, index


def _check_no_trailing_bytes(ids: FileArray) -> None:
    spare = ids.path.stat().st_size - ids.offset - ids.count * ids.dtype.itemsize
    if spare:
        raise oarlock.InputError(
            f"{ids.path} has {spare:,} bytes more than the {ids.count:,} ids that it should hold."
        )


def _check_not_uint32(file: TokenFile) -> None:
    """Raises if a file that is being read as uint16 seems to hold uint32 ids.

    In any real vocabulary the upper half of a 32-bit id is 3 at most, so every second number of
    such a file is tiny.
    """
    if file.ids.dtype.itemsize != 2 or len(file) % 2 or len(file) < 16:
        return
    probes = [file.ids.numpy()[start:stop] for start, stop in file.probe_spans()]
    lower = max(int(ids[0::2].max()) for ids in probes)
    upper = max(int(ids[1::2].max()) for ids in probes)
    if upper <= 3 < lower:
        bound = f"{upper} or less" if upper else "0"
        raise oarlock.InputError(
            f"{file.ids.path} seems to hold uint32 ids: read as uint16, every second one is "
            f"{bound}. Set data.train.dtype=uint32."
        )
