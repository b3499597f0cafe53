"""Writes files so that a crash or a power cut never leaves a part of one under its final name.

The content goes to a temporary name beside the target, and a rename then publishes it. Every such
rename in Oarlock goes through `publish`.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path


def publish(partial: Path, path: Path, durable: bool = False) -> None:
    """Renames a finished file or folder to `path`, in place of any file that is there.

    With `durable`, both the content and the rename are synced to the disk before this returns. If
    `partial` is a folder, the caller must already have synced the files inside it.
    """
    if durable and partial.is_dir():
        sync_folder(partial)
    elif durable:
        sync_file(partial)
    partial.replace(path)
    if durable:
        sync_folder(path.parent)


def partial_path(path: Path) -> Path:
    """Returns the default temporary name for `path`, such as `.a.json.partial` for `a.json`."""
    return path.with_name(f".{path.name}.partial")


@contextlib.contextmanager
def atomic_write(path: Path, partial: Path | None = None) -> Iterator[Path]:
    """Yields a temporary path to write a file to, and publishes it as `path` when the block ends.

    If the block raises, the temporary file is deleted and `path` stays as it was. Give a `partial`
    of your own where several processes may write the same `path`.
    """
    partial = partial or partial_path(path)
    try:
        yield partial
        publish(partial, path)
    except Exception:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def write_atomically(path: Path, content: bytes) -> None:
    """Replaces a file, so that readers see either the old content or the new."""
    with atomic_write(path) as partial:
        write_and_sync(partial, [content])


def write_and_sync(path: Path, blocks: Iterable[bytes | memoryview]) -> None:
    """Writes a file in place, and returns once its content is on the disk."""
    with path.open("wb") as file:
        file.writelines(blocks)
        file.flush()
        os.fsync(file.fileno())


def sync_file(path: Path) -> None:
    """Returns once a file's content is on the disk."""
    with path.open("ab") as file:
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    """Syncs a folder's list of entries, so that new and renamed files survive a power cut."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
