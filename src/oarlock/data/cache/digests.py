"""Checksums of users' files, remembered for as long as their sizes and times stay the same."""

import contextlib
import hashlib
import json
import stat
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from oarlock.data.cache.folder import cache_folder, locked, name_for
from oarlock.data.cache.progress import progress
from oarlock.errors import InputError
from oarlock.system.durable import write_whole

_BLOCK = 1 << 20
# A file that was written more lately could change again within one tick of its file system's clock.
_SETTLED_NANOSECONDS = 2 * 10**9


def stamp_of(file: Path) -> list[int]:
    status = file.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{file} is not a file, but a folder, a pipe or a device.")
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def digests_of(files: Sequence[Path], stamps: list[list[int]]) -> list[str]:
    paths = [file.absolute() for file in files]
    memories = {
        folder: cache_folder() / "digests" / f"{name_for(str(folder))}.json"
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
            with contextlib.suppress(InputError), locked(memory, "Noting checksums"):
                write_whole(memory, json.dumps(_recall(memory) | entries).encode())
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

    has_ended, total = False, sum(stamp[0] for stamp in stamps.values())
    with progress("Checksums", total) as advance, ThreadPoolExecutor() as pool:
        try:
            return list(pool.map(read, stamps))
        finally:
            has_ended = True  # Or an interrupt would wait for the end of a large file.
