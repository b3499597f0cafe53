"""Writes that survive a crash or a power cut."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def write_flushed(path: Path, blocks: Iterable[Any]) -> None:
    with path.open("wb") as file:
        file.writelines(blocks)
        file.flush()
        os.fsync(file.fileno())


def write_whole(path: Path, content: bytes) -> None:
    """Readers see the old content or the new, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        write_flushed(partial, [content])
        partial.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def sync_file(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    """Makes the names in it durable."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
