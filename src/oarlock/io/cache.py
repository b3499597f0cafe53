"""Caches what is prepared from users' files, such as tokenized text, for all runs to share.

An entry is a folder, named by a hash of the caller's key and of the input files' content. One
process builds the entry under a lock and a temporary name, adds a seal, and renames the folder. The
seal lists the entry's files with their checksums, and an entry that no longer matches its seal is
built again. The cache has these folders:

    prepared/    the entries
    digests/     checksums of files, remembered so that an unchanged file is not read again
    downloads/   the files of `io.download`
"""

import contextlib
import errno
import hashlib
import json
import logging
import os
import re
import shutil
import stat
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock, Timeout

from oarlock.errors import InputError
from oarlock.io.atomic import publish, sync_file, write_atomically
from oarlock.io.files import read_json_object
from oarlock.io.progress import ProgressCallback, byte_progress

log = logging.getLogger(__name__)

_SEAL_FILE = "seal.json"
_DIGESTS_FILE = ".digests.json"
_SAMPLED_BLOCKS = 16
_SAMPLED_BLOCK_BYTES = 1 << 16
_READ_BYTES = 1 << 20
# A checksum is remembered only if its file is older than this. A younger file could be written
# again within one tick of the file system's clock, and its `file_stamp` would not show that.
_SETTLED_NANOSECONDS = 2 * 10**9

# Maps a file's absolute path to the three numbers of its `file_stamp`, followed by its SHA-256.
_DigestIndex = dict[str, list[object]]


def cached(
    title: str, key: object, files: Sequence[Path], build: Callable[[Path, ProgressCallback], None]
) -> Path:
    """Returns a folder that `build` has filled, once for each `key` and content of the `files`.

    Nothing that an interrupted build wrote is ever returned.

    Args:
        title: Names the work in the log and on the progress bar.
        key: Plain data that holds everything else on which the result depends.
        files: The input files. A change in their content gives a new folder.
        build: Gets an empty folder, and a function to call with each number of bytes it has read.
    """
    try:
        stamps = [file_stamp(file) for file in files]
        folder = cache_folder() / "prepared" / hash_key([key, file_digests(files, stamps)])
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or 'a file'}: {error.strerror}.") from None
    if _is_intact(folder):
        return folder
    partial = folder.with_suffix(".partial")
    with write_lock(folder, title):
        if _is_intact(folder):  # Another process has built it while this one waited.
            return folder
        for leftover in (folder, partial):
            shutil.rmtree(leftover, ignore_errors=True)
        partial.mkdir()
        log.info("%s, into %s", title, folder)
        try:
            with byte_progress(title, sum(stamp[0] for stamp in stamps)) as advance:
                build(partial, advance)
            for file, stamp in zip(files, stamps, strict=True):
                if file_stamp(file) != stamp:
                    raise InputError(f"{file} changed while it was being read. Try again.")
            _seal(partial)
            publish(partial, folder, durable=True)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder


def cache_folder() -> Path:
    """Returns `$OARLOCK_CACHE`, or else `oarlock` in the user's folder of caches."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("OARLOCK_CACHE") or caches / "oarlock").expanduser()


def hash_key(data: object) -> str:
    """Returns a hash of plain data, for use as a file name."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]


@contextlib.contextmanager
def write_lock(path: Path, title: str) -> Iterator[None]:
    """Waits until this is the only process that may write `path` in the cache.

    If the cache cannot be written or the disk is full, the `OSError` becomes an `InputError` with
    advice. Any other `OSError` in the block, such as one about an input file, is raised as it is.
    `title` names the work in the line that is logged while waiting.
    """
    lock = FileLock(path.with_name(f"{path.name}.lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(Timeout):
            lock.acquire(timeout=1)
        if not lock.is_locked:
            log.info("%s: waiting for another process that is doing it.", title)
            lock.acquire()
        yield
    except OSError as error:
        is_in_cache = path.parent in Path(str(error.filename)).parents
        if lock.is_locked and not is_in_cache and not is_disk_full(error):
            raise
        advice = "Make room there, or set" if is_disk_full(error) else "Set"
        raise InputError(
            f"Cannot write in {path.parent}: {error.strerror or 'it is full'}. "
            f"{advice} OARLOCK_CACHE to another folder."
        ) from error
    finally:
        lock.release()


def is_disk_full(error: OSError) -> bool:
    """Returns whether a write failed for lack of space or quota.

    NumPy reports a short write with no error number, so its message has to be matched.
    """
    is_short_write = re.fullmatch(r"\d+ requested and \d+ written", str(error))
    return bool(is_short_write) or error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def file_stamp(file: Path) -> list[int]:
    """Returns `[size, mtime_ns, ctime_ns]`, which changes whenever the file is written."""
    status = file.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{file} is not a file, but a folder, a pipe or a device.")
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def file_digests(files: Sequence[Path], stamps: list[list[int]]) -> list[str]:
    """Returns each file's SHA-256. `stamps` has the current `file_stamp` of each file.

    A file is read only if its checksum is not remembered for that stamp. The cache remembers stamps
    and checksums in one index file for each folder that the files come from.
    """
    paths = [file.absolute() for file in files]
    index_files = {
        folder: cache_folder() / "digests" / f"{hash_key(str(folder))}.json"
        for folder in {path.parent for path in paths}
    }
    known: _DigestIndex = {}
    for index_file in index_files.values():
        known |= _read_index(index_file)
    stale = {
        path: stamp
        for path, stamp in zip(paths, stamps, strict=True)
        if known.get(str(path), [])[:-1] != stamp
    }
    if stale:
        settled = time.time_ns() - _SETTLED_NANOSECONDS
        updates: dict[Path, _DigestIndex] = {}
        for (path, stamp), digest in zip(stale.items(), _hash_files(stale), strict=True):
            entry: list[object] = [*stamp, digest]
            known[str(path)] = entry
            modified = stamp[1]
            if modified < settled:
                updates.setdefault(index_files[path.parent], {})[str(path)] = entry
        for index_file, entries in updates.items():
            _update_index(index_file, entries)
    return [str(known[str(path)][-1]) for path in paths]


def _read_index(index_file: Path) -> _DigestIndex:
    try:
        return {name: list(entry) for name, entry in json.loads(index_file.read_bytes()).items()}
    except (OSError, ValueError, AttributeError, TypeError):
        return {}


def _update_index(index_file: Path, entries: _DigestIndex) -> None:
    """Adds checksums to an index file. Failure is ignored, so that a read-only cache works."""
    with contextlib.suppress(InputError), write_lock(index_file, "Noting checksums"):
        write_atomically(index_file, json.dumps(_read_index(index_file) | entries).encode())


def _hash_files(stamps: dict[Path, list[int]]) -> list[str]:
    """Reads the files on several threads, and returns the SHA-256 of each."""

    def hash_file(path: Path) -> str:
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while not is_cancelled and (block := file.read(_READ_BYTES)):
                digest.update(block)
                advance(len(block))
        return digest.hexdigest()

    is_cancelled = False
    total = sum(stamp[0] for stamp in stamps.values())
    with byte_progress("Checksums", total) as advance, ThreadPoolExecutor() as pool:
        try:
            return list(pool.map(hash_file, stamps))
        finally:
            is_cancelled = True  # Otherwise Ctrl-C would wait for the end of a large file.


def _seal(folder: Path) -> None:
    """Syncs a new entry's files, and writes the checksums against which `_is_intact` tests them."""
    files = [file for file in folder.rglob("*") if file.is_file()]
    for file in files:
        sync_file(file)
    quick_checksums = {str(file.relative_to(folder)): _quick_checksum(file) for file in files}
    digests = dict(zip(quick_checksums, _current_digests(files), strict=True))
    write_atomically(folder / _DIGESTS_FILE, json.dumps(digests).encode())
    write_atomically(folder / _SEAL_FILE, json.dumps(quick_checksums).encode())


def _is_intact(folder: Path) -> bool:
    """Returns whether an entry exists, and its files are as they were when it was sealed."""
    try:
        seal = json.loads((folder / _SEAL_FILE).read_bytes())
        if any(_quick_checksum(folder / name) != sealed for name, sealed in seal.items()):
            return False
        digests = read_json_object(folder / _DIGESTS_FILE)  # Entries of version 0.1.0 have none.
        return _current_digests([folder / name for name in digests]) == list(digests.values())
    except (OSError, ValueError, AttributeError, InputError):
        return False


def _quick_checksum(file: Path) -> list[int]:
    """Returns a file's size, and a CRC of 16 evenly spaced blocks, or of all of a small file."""
    size = file.stat().st_size
    last_start = max(size - _SAMPLED_BLOCK_BYTES, 0)
    starts = {last_start * block // (_SAMPLED_BLOCKS - 1) for block in range(_SAMPLED_BLOCKS)}
    checksum = 0
    with file.open("rb") as content:
        for start in sorted(starts):
            content.seek(start)
            checksum = zlib.crc32(content.read(_SAMPLED_BLOCK_BYTES), checksum)
    return [size, checksum]


def _current_digests(files: list[Path]) -> list[str]:
    return file_digests(files, [file_stamp(file) for file in files])
