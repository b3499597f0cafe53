"""Fetches a file once, into a cache that all runs share."""

import hashlib
import http.client
import os
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path

from oarlock.errors import InputError
from oarlock.io.cache import cache_folder, is_disk_full, write_lock
from oarlock.io.progress import byte_progress

_PATIENCE = 30


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def download(
    name: str, urls: Sequence[str], checksum: str, digest: Callable[[Path], str] = _sha256
) -> Path:
    """The cached file `name`, from the first of the `urls` whose content has the checksum."""
    path = cache_folder() / "downloads" / name
    partial = path.with_name(path.name + ".partial")

    def is_there() -> bool:
        return os.access(path, os.R_OK) and path.is_file() and digest(path) == checksum

    if is_there():  # Without the lock, which a read-only cache cannot give.
        return path
    with write_lock(path, f"Downloading {path.name}"):
        if is_there():
            return path
        problems = []
        for url in urls:
            try:
                _fetch(url, partial, path.name)
                if (found := digest(partial)) == checksum:
                    return partial.replace(path)
                problems.append(f"{url}: its checksum is {found}, not {checksum}")
            except (OSError, http.client.HTTPException) as error:
                if isinstance(error, OSError) and is_disk_full(error):
                    raise
                problems.append(f"{url}: {getattr(error, 'reason', error)}")
            finally:
                partial.unlink(missing_ok=True)
    lines = "".join(f"\n  {problem}" for problem in problems)
    raise InputError(f"Cannot download {path.name}. Point data.path at a copy of your own.{lines}")


def _fetch(url: str, path: Path, title: str) -> None:
    with (
        urllib.request.urlopen(url, timeout=_PATIENCE) as response,
        path.open("wb") as file,
        byte_progress(title, getattr(response, "length", None)) as advance,
    ):
        while chunk := response.read(1 << 16):
            advance(file.write(chunk))
