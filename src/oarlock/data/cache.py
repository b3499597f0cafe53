"""Keeps what was made from files, under their content, for all runs to share."""

import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock, Timeout

from oarlock.data.progress import Advance, progress
from oarlock.errors import InputError
from oarlock.system.durable import sync_file, sync_folder, write_whole

log = logging.getLogger(__name__)

_SIZES = "sizes.json"
_BLOCK = 1 << 20
# A file that was written more lately could change again within one tick of its file system's clock.
_SETTLED_NANOSECONDS = 2 * 10**9


def cache_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("OARLOCK_CACHE") or caches / "oarlock")


def cached(
    title: str, key: object, files: Sequence[Path], build: Callable[[Path, Advance], None]
) -> Path:
    """The folder that `build` fills, once for each `key` (plain data) and content of the `files`.

    `build` gets an empty folder, and a function to call with each number of bytes that it has read.
    Nothing that an interrupted build wrote is ever returned.
    """
    stamps = [_stamp(file) for file in files]
    folder = cache_folder() / "prepared" / _name([key, _digests(files, stamps)])
    if _is_whole(folder):
        return folder
    partial = folder.with_suffix(".partial")
    with _locked(folder, title):
        if _is_whole(folder):
            return folder
        for leftover in (folder, partial):
            shutil.rmtree(leftover, ignore_errors=True)
        partial.mkdir()
        log.info("%s, into %s", title, folder)
        try:
            with progress(title, sum(stamp[0] for stamp in stamps)) as advance:
                build(partial, advance)
            for file, stamp in zip(files, stamps, strict=True):
                if _stamp(file) != stamp:
                    raise InputError(f"{file} changed while it was being read. Try again.")
            _seal(partial)
            partial.rename(folder)
            sync_folder(folder.parent)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder


def _name(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]


def _locked(path: Path, title: str) -> FileLock:
    lock = FileLock(path.with_suffix(".lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with lock.acquire(timeout=1):
            pass
    except Timeout:
        log.info("%s: waiting for another process that is doing it.", title)
    except OSError as error:
        raise InputError(
            f"Cannot write in {path.parent}: {error.strerror}. Set OARLOCK_CACHE to another folder."
        ) from error
    return lock


def _sizes(folder: Path) -> dict[str, int]:
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != _SIZES)
    return {str(file.relative_to(folder)): file.stat().st_size for file in files}


def _seal(folder: Path) -> None:
    sizes = _sizes(folder)
    for name in sizes:
        sync_file(folder / name)
    write_whole(folder / _SIZES, json.dumps(sizes).encode())
    sync_folder(folder)


def _is_whole(folder: Path) -> bool:
    try:
        return json.loads((folder / _SIZES).read_bytes()).items() <= _sizes(folder).items()
    except (OSError, ValueError):
        return False


def _stamp(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _digests(files: Sequence[Path], stamps: list[list[int]]) -> list[str]:
    """Remembered for each folder, so that only new and changed files are read."""
    paths = [file.absolute() for file in files]
    memories = {
        folder: cache_folder() / "digests" / f"{_name(str(folder))}.json"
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
            with _locked(memory, "Noting checksums"):
                write_whole(memory, json.dumps(_recall(memory) | entries).encode())
    return [str(known[str(path)][-1]) for path in paths]


def _recall(memory: Path) -> dict[str, list[object]]:
    try:
        return json.loads(memory.read_bytes())
    except (OSError, ValueError):
        return {}


def _read_digests(stamps: dict[Path, list[int]]) -> list[str]:
    def read(path: Path) -> str:
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while not has_ended and (block := file.read(_BLOCK)):
                digest.update(block)
                advance(len(block))
        return digest.hexdigest()

    has_ended, total = False, sum(stamp[0] for stamp in stamps.values())
    with progress("Checksums", total) as advance, ThreadPoolExecutor() as pool:
        try:
            return list(pool.map(read, stamps))
        finally:
            has_ended = True  # Or an interrupt would wait for the end of a large file.
