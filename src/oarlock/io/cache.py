"""What is made from users' files once, for all runs.

Where the cache is, and the right to write there.

Checksums of users' files, remembered for as long as their sizes and times stay the same.

Keeps what was made from files, under their content, for all runs to share.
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
from oarlock.io.atomic import sync_file, sync_folder, write_atomically
from oarlock.io.files import read_json_object
from oarlock.io.progress import ProgressCallback, byte_progress

__all__ = ["cached"]


log = logging.getLogger(__name__)


def cache_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("OARLOCK_CACHE") or caches / "oarlock").expanduser()


def hash_key(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]


@contextlib.contextmanager
def write_lock(path: Path, title: str) -> Iterator[None]:
    """For the one process that may write `path`. The cache's own faults are named."""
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
        is_inside = path.parent in Path(str(error.filename)).parents
        if lock.is_locked and not is_inside and not is_disk_full(error):
            raise
        advice = "Make room there, or set" if is_disk_full(error) else "Set"
        raise InputError(
            f"Cannot write in {path.parent}: {error.strerror or 'it is full'}. "
            f"{advice} OARLOCK_CACHE to another folder."
        ) from error
    finally:
        lock.release()


def is_disk_full(error: OSError) -> bool:
    """NumPy gives no error number."""
    is_short = re.fullmatch(r"\d+ requested and \d+ written", str(error))
    return bool(is_short) or error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


_BLOCK = 1 << 20
# A file that was written more lately could change again within one tick of its file system's clock.
_SETTLED_NANOSECONDS = 2 * 10**9


def file_stamp(file: Path) -> list[int]:
    status = file.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{file} is not a file, but a folder, a pipe or a device.")
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def file_digests(files: Sequence[Path], stamps: list[list[int]]) -> list[str]:
    paths = [file.absolute() for file in files]
    memories = {
        folder: cache_folder() / "digests" / f"{hash_key(str(folder))}.json"
        for folder in {path.parent for path in paths}
    }
    known = {name: entry for file in memories.values() for name, entry in _recall(file).items()}
    stale = {
        path: stamp
        for path, stamp in zip(paths, stamps, strict=True)
        if known.get(str(path), [])[:-1] != stamp
    }
    if stale:
        settled = time.time_ns() - _SETTLED_NANOSECONDS
        news: dict[Path, dict[str, list[object]]] = {}
        for (path, stamp), digest in zip(stale.items(), _read_digests(stale), strict=True):
            known[str(path)] = [*stamp, digest]
            if stamp[1] < settled:
                news.setdefault(memories[path.parent], {})[str(path)] = known[str(path)]
        for memory, entries in news.items():
            # A cache that cannot be written still gives what it has.
            with contextlib.suppress(InputError), write_lock(memory, "Noting checksums"):
                write_atomically(memory, json.dumps(_recall(memory) | entries).encode())
    return [str(known[str(path)][-1]) for path in paths]


def _recall(memory: Path) -> dict[str, list[object]]:
    try:
        return {name: list(entry) for name, entry in json.loads(memory.read_bytes()).items()}
    except (OSError, ValueError, AttributeError, TypeError):
        return {}


def _read_digests(stamps: dict[Path, list[int]]) -> list[str]:
    def read(path: Path) -> str:
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while not has_ended and (block := file.read(_BLOCK)):
                digest.update(block)
                advance(len(block))
        return digest.hexdigest()

    has_ended = False
    total = sum(stamp[0] for stamp in stamps.values())
    with byte_progress("Checksums", total) as advance, ThreadPoolExecutor() as pool:
        try:
            return list(pool.map(read, stamps))
        finally:
            has_ended = True  # Or an interrupt would wait for the end of a large file.


_SEAL = "seal.json"
_DIGESTS = ".digests.json"
_PROBES = 16
_PROBE = 1 << 16


def cached(
    title: str, key: object, files: Sequence[Path], build: Callable[[Path, ProgressCallback], None]
) -> Path:
    """The folder that `build` fills, once for each `key` (plain data) and content of the `files`.

    `build` gets an empty folder, and a function to call with each number of bytes that it has read.
    Nothing that an interrupted build wrote is ever returned.
    """
    try:
        stamps = [file_stamp(file) for file in files]
        folder = cache_folder() / "prepared" / hash_key([key, file_digests(files, stamps)])
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or 'a file'}: {error.strerror}.") from None
    if _is_whole(folder):
        return folder
    partial = folder.with_suffix(".partial")
    with write_lock(folder, title):
        if _is_whole(folder):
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
            partial.rename(folder)
            sync_folder(folder.parent)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder


def _outline(file: Path) -> list[int]:
    """Its size, and a checksum: of all of it, or of a few blocks if it is large."""
    size = file.stat().st_size
    checksum = 0
    with file.open("rb") as content:
        for start in sorted({max(size - _PROBE, 0) * n // (_PROBES - 1) for n in range(_PROBES)}):
            content.seek(start)
            checksum = zlib.crc32(content.read(_PROBE), checksum)
    return [size, checksum]


def _digests(files: list[Path]) -> list[str]:
    return file_digests(files, list(map(file_stamp, files)))


def _seal(folder: Path) -> None:
    files = [file for file in folder.rglob("*") if file.is_file()]
    for file in files:
        sync_file(file)
    outlines = {str(file.relative_to(folder)): _outline(file) for file in files}
    digests = dict(zip(outlines, _digests(files), strict=True))
    write_atomically(folder / _DIGESTS, json.dumps(digests).encode())
    write_atomically(folder / _SEAL, json.dumps(outlines).encode())
    sync_folder(folder)


def _is_whole(folder: Path) -> bool:
    try:
        outlines = json.loads((folder / _SEAL).read_bytes())
        if any(_outline(folder / name) != sealed for name, sealed in outlines.items()):
            return False
        digests = read_json_object(folder / _DIGESTS)  # Version 0.1.0 made none.
        return _digests([folder / name for name in digests]) == list(digests.values())
    except (OSError, ValueError, AttributeError, InputError):
        return False
