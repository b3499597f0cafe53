"""Copies the files of edges at an fsspec URL into the cache, where they are read as local files."""

import contextlib
import glob
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import oarlock

_BLOCK_BYTES = 1 << 23
# Stores describe the version of a file by some of these keys. Their other keys, such as the time of
# the last access, change although the file does not.
_VERSION_KEYS = {
    *("size", "etag", "md5hash", "crc32c", "crc", "content-md5", "digest", "generation"),
    *("mtime", "created", "updated", "lastmodified", "last_modified", "last-modified", "blob_id"),
}

_FileInfo = Mapping[str, Any]


def local_copy(url: str) -> Path:
    """Returns a local path that stands for the file, the folder or the glob at a URL.

    The files keep their names and their folders, which may give their splits and their relations.
    They are copied again only if the store's listing shows a change.
    """
    import fsspec
    from fsspec.implementations.local import LocalFileSystem

    with _explain_errors(url):
        filesystem, pattern = fsspec.core.url_to_fs(url)
        if isinstance(filesystem, LocalFileSystem):
            return Path(pattern)
        files = _list_files(filesystem, pattern)
    if not files:
        raise oarlock.InputError(f"There are no files at {url}.")
    names = _local_names(list(files))

    def copy(folder: Path, advance: Callable[[int], None]) -> None:
        for path, name in names.items():
            target = folder / "files" / name
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                file.writelines(_read_blocks(filesystem, path, url, advance))

    versions = [
        [path, {key: str(value) for key, value in info.items() if key.lower() in _VERSION_KEYS}]
        for path, info in files.items()
    ]
    folder = oarlock.cached("Copying the edges", ["remote edges 1", url, versions], [], copy)
    return folder / "files" / names.get(pattern, "")


def _list_files(filesystem: Any, pattern: str) -> dict[str, _FileInfo]:
    """Returns the store's description of each file that a path or a glob stands for."""
    filesystem.invalidate_cache()
    is_web = "://" in pattern  # A `?` in the address of a web page starts its query.
    if glob.has_magic(pattern.partition("?")[0] if is_web else pattern):
        matches = filesystem.glob(pattern, detail=True)
    else:
        # Unlike `find`, `info` raises if the store cannot be reached or refuses access.
        matches = {pattern: filesystem.info(pattern)}
    files: dict[str, _FileInfo] = {}
    for path, info in matches.items():
        is_folder = info["type"] == "directory" or (is_web and path.endswith("/"))
        files |= filesystem.find(path, detail=True) if is_folder else {path: info}
    # Object stores may list an empty object that only marks a folder.
    return {path: files[path] for path in sorted(files) if not path.endswith("/")}


def _local_names(paths: list[str]) -> dict[str, PurePosixPath]:
    """Returns each file's path below the common folder, with any folders such as `rel=2` above."""
    cleaned = [re.sub(r"\?.*", "", path) if "://" in path else path for path in paths]
    parts = [[part for part in path.split("/") if part not in ("", ".", "..")] for path in cleaned]
    common = posixpath.commonprefix([own[:-1] for own in parts])
    partitions = [part for part in common if "=" in part]
    names = [PurePosixPath(*partitions, *own[len(common) :]) for own in parts]
    return dict(zip(paths, names, strict=True))


def _read_blocks(
    filesystem: Any, path: str, url: str, advance: Callable[[int], None]
) -> Iterator[bytes]:
    # A web server need not serve ranges, and a block size of 0 asks it for one stream.
    options = {"block_size": 0} if "://" in path else {}
    with _explain_errors(url), filesystem.open(path, "rb", **options) as file:
        while block := file.read(_BLOCK_BYTES):
            advance(len(block))
            yield block


@contextlib.contextmanager
def _explain_errors(url: str) -> Iterator[None]:
    """Turns the block's errors into ones that name the URL."""
    try:
        yield
    except FileNotFoundError as error:
        cause = f" {error.__cause__}" if error.__cause__ else ""
        raise oarlock.InputError(f"There are no files at {url}.{cause}") from None
    except ImportError as error:
        advice = ' For S3, run: pip install ".[s3]"' if url.startswith("s3:") else ""
        raise oarlock.InputError(f"Cannot read {url}: {error}.{advice}") from None
    except Exception as error:  # Each store's library has errors of its own.
        raise oarlock.InputError(f"Cannot read {url}: {error}") from None
