"""Keeps what was made from files, under their content, for all runs to share."""

import json
import logging
import shutil
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from oarlock.data.cache.digests import digests_of, stamp_of
from oarlock.data.cache.folder import cache_folder, locked, name_for
from oarlock.data.cache.progress import Advance, progress
from oarlock.errors import InputError
from oarlock.system.durable import sync_file, sync_folder, write_whole
from oarlock.system.notes import read_note

log = logging.getLogger(__name__)

_SEAL = "seal.json"
_DIGESTS = ".digests.json"
_PROBES, _PROBE = 16, 1 << 16


def cached(
    title: str, key: object, files: Sequence[Path], build: Callable[[Path, Advance], None]
) -> Path:
    """The folder that `build` fills, once for each `key` (plain data) and content of the `files`.

    `build` gets an empty folder, and a function to call with each number of bytes that it has read.
    Nothing that an interrupted build wrote is ever returned.
    """
    try:
        stamps = [stamp_of(file) for file in files]
        folder = cache_folder() / "prepared" / name_for([key, digests_of(files, stamps)])
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or 'a file'}: {error.strerror}.") from None
    if _is_whole(folder):
        return folder
    partial = folder.with_suffix(".partial")
    with locked(folder, title):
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
                if stamp_of(file) != stamp:
                    raise InputError(f"{file} changed while it was being read. Try again.")
            _seal(partial)
            partial.rename(folder)
            sync_folder(folder.parent)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder


def _outline(file: Path) -> list[int]:
    """Its size, and a checksum: of all of it, or of a few blocks if it is large."""
    size, checksum = file.stat().st_size, 0
    with file.open("rb") as content:
        for start in sorted({max(size - _PROBE, 0) * n // (_PROBES - 1) for n in range(_PROBES)}):
            content.seek(start)
            checksum = zlib.crc32(content.read(_PROBE), checksum)
    return [size, checksum]


def _digests(files: list[Path]) -> list[str]:
    return digests_of(files, list(map(stamp_of, files)))


def _seal(folder: Path) -> None:
    files = [file for file in folder.rglob("*") if file.is_file()]
    for file in files:
        sync_file(file)
    outlines = {str(file.relative_to(folder)): _outline(file) for file in files}
    digests = dict(zip(outlines, _digests(files), strict=True))
    write_whole(folder / _DIGESTS, json.dumps(digests).encode())
    write_whole(folder / _SEAL, json.dumps(outlines).encode())
    sync_folder(folder)


def _is_whole(folder: Path) -> bool:
    try:
        outlines = json.loads((folder / _SEAL).read_bytes())
        if any(_outline(folder / name) != sealed for name, sealed in outlines.items()):
            return False
        digests = read_note(folder / _DIGESTS)  # Version 0.1.0 made none.
        return _digests([folder / name for name in digests]) == list(digests.values())
    except (OSError, ValueError, AttributeError, InputError):
        return False
