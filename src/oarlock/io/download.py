"""Downloads a file once, into the cache that all runs share."""

import hashlib
import http.client
import os
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path

from oarlock.errors import InputError
from oarlock.io.atomic import publish
from oarlock.io.cache import cache_folder, is_disk_full, write_lock
from oarlock.io.progress import byte_progress

_TIMEOUT_SECONDS = 30


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def download(
    name: str, urls: Sequence[str], checksum: str, digest: Callable[[Path], str] = _sha256
) -> Path:
    """Returns the path of the cached file `name`, and downloads it first if it is not there.

    Args:
        name: The file's path within the cache's folder of downloads.
        urls: Mirrors, tried in order until one gives content with the right checksum.
        checksum: What `digest` must return for the file.
        digest: Computes a file's checksum. The default is SHA-256, in hexadecimal.
    """
    path = cache_folder() / "downloads" / name
    partial = path.with_name(path.name + ".partial")

    def is_cached() -> bool:
        return os.access(path, os.R_OK) and path.is_file() and digest(path) == checksum

    if is_cached():  # Checked before locking, because a read-only cache cannot be locked.
        return path
    with write_lock(path, f"Downloading {path.name}"):
        if is_cached():
            return path
        problems = []
        for url in urls:
            try:
                _fetch(url, partial, path.name)
                found = digest(partial)
                if found == checksum:
                    publish(partial, path)
                    return path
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
    """Writes the content at `url` to `path`, and shows the progress."""
    with (
        urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
        path.open("wb") as file,
        byte_progress(title, getattr(response, "length", None)) as advance,
    ):
        while chunk := response.read(1 << 16):
            advance(file.write(chunk))
