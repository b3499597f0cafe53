"""Fetches a file once, into a cache that all runs share."""

import hashlib
import http.client
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from oarlock.data.cache import cache_folder
from oarlock.data.progress import progress
from oarlock.errors import InputError

_PATIENCE = 30


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def download(
    name: str, urls: Sequence[str], checksum: str, digest: Callable[[Path], str] = _sha256
) -> Path:
    """The cached file `name`, from the first of the `urls` whose content has the checksum."""
    path = cache_folder() / "downloads" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    with FileLock(path.with_name(path.name + ".lock")):
        if path.exists() and digest(path) == checksum:
            return path
        problems = []
        for url in urls:
            try:
                _fetch(url, partial, path.name)
                if (found := digest(partial)) == checksum:
                    return partial.replace(path)
                problems.append(f"{url}: its checksum is {found}, not {checksum}")
            except (OSError, http.client.HTTPException) as error:
                problems.append(f"{url}: {getattr(error, 'reason', error)}")
            finally:
                partial.unlink(missing_ok=True)
    lines = "".join(f"\n  {problem}" for problem in problems)
    raise InputError(f"Cannot download {path.name}. Point data.path at a copy of your own.{lines}")


def _fetch(url: str, path: Path, title: str) -> None:
    with (
        urllib.request.urlopen(url, timeout=_PATIENCE) as response,
        path.open("wb") as file,
        progress(title, response.length) as advance,
    ):
        while chunk := response.read(1 << 16):
            advance(file.write(chunk))
