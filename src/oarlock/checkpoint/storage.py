"""Where a run's checkpoints are: a folder, or any fsspec URL."""

import abc
import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

from oarlock.checkpoint.manifest import MANIFEST, Manifest, has_manifest
from oarlock.errors import InputError
from oarlock.system.durable import sync_folder, write_flushed, write_whole
from oarlock.system.notes import read_note
from oarlock.system.places import cause_of, explained

_NAME = re.compile(r"step-(\d{8}|[1-9]\d{8,})")
_FILE = re.compile(rf"rank-\d+\.bin|{re.escape(MANIFEST)}")
_OWNER = ".owner.json"
_UPLOAD_BYTES = 64 << 20


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def step_in(name: str) -> int | None:
    return int(match[1]) if (match := _NAME.fullmatch(name)) else None


def refuse_inside_checkpoint(path: Path) -> None:
    for folder in (path, *path.parents):
        if step_in(folder.name) is not None and has_manifest(folder):
            raise InputError(
                f"{folder} is a checkpoint, and pruning deletes all that is in one. "
                "Choose another folder."
            )


class Store(abc.ABC):
    """A save is `begin`, `write` on every rank, and `commit`. Nothing of it counts until then."""

    def __init__(self, location: str) -> None:
        self.location = location.rstrip("/")
        self._claimed_for: str | None = None

    def where(self, step: int, file: str = "") -> str:
        return f"{self.location}/{folder_name(step)}/{file}".rstrip("/")

    @abc.abstractmethod
    def steps(self) -> list[int]:
        """Those that were committed, in rising order."""

    @abc.abstractmethod
    def open(self, step: int, file: str) -> BinaryIO: ...

    @abc.abstractmethod
    def size(self, step: int, file: str) -> int: ...

    @abc.abstractmethod
    def begin(self, step: int) -> None: ...

    @abc.abstractmethod
    def write(self, step: int, file: str, blocks: Iterable[Any]) -> None: ...

    @abc.abstractmethod
    def written_size(self, step: int, file: str) -> int: ...

    @abc.abstractmethod
    def commit(self, step: int, manifest: bytes) -> None: ...

    @abc.abstractmethod
    def remove(self, step: int) -> None: ...

    @abc.abstractmethod
    def sweep(self) -> None:
        """Removes what interrupted saves and removals have left."""

    @abc.abstractmethod
    def owner(self) -> str | None:
        """The folder of the run that last claimed it."""

    def claim(self, folder: str) -> None:
        """A wrong bucket or a missing permission shows here, before any training."""
        try:
            self._write_owner(json.dumps({"folder": folder}).encode())
        except Exception as error:
            cause = cause_of(error, self.location) if isinstance(error, OSError) else error
            raise InputError(f"checkpoint.path: cannot write to {self.location}: {cause}") from None
        self._claimed_for = folder

    def taken_by(self) -> str | None:
        """The run that has claimed it since ours did. Two that start together both find it free."""
        # A note that cannot be read is no reason not to save. Each store has errors of its own.
        with contextlib.suppress(Exception):
            if self._claimed_for and (owner := self.owner()) != self._claimed_for:
                return owner
        return None

    @abc.abstractmethod
    def _write_owner(self, note: bytes) -> None: ...


def open_store(location: str | os.PathLike[str]) -> Store:
    text = os.fspath(location).removeprefix("file://")
    return ObjectStore(text) if "://" in text else FolderStore(text)


class FolderStore(Store):
    """A checkpoint gets its name, and loses it, in one rename."""

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._root = Path(location)
        self._partial, self._removed = self._root / ".partial", self._root / ".removed"

    def steps(self) -> list[int]:
        with explained(f"Cannot list the checkpoints in {self.location}"):
            try:
                folders = [entry.name for entry in os.scandir(self._root) if entry.is_dir()]
            except FileNotFoundError:
                return []
        return sorted(step for step in map(step_in, folders) if step is not None)

    def open(self, step: int, file: str) -> BinaryIO:
        return Path(self.where(step, file)).open("rb")

    def size(self, step: int, file: str) -> int:
        return Path(self.where(step, file)).stat().st_size

    def begin(self, step: int) -> None:
        self.sweep()
        self._partial.mkdir(parents=True)

    def write(self, step: int, file: str, blocks: Iterable[Any]) -> None:
        self._partial.mkdir(parents=True, exist_ok=True)
        write_flushed(self._partial / file, blocks)

    def written_size(self, step: int, file: str) -> int:
        return (self._partial / file).stat().st_size

    def commit(self, step: int, manifest: bytes) -> None:
        write_flushed(self._partial / MANIFEST, [manifest])
        sync_folder(self._partial)
        self.remove(step)  # A damaged one, which the run has now passed again.
        self._partial.rename(self.where(step))
        sync_folder(self._root)
        sync_folder(self._root.parent)

    def remove(self, step: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            Path(self.where(step)).rename(self._removed)
        self._delete(self._removed)

    def sweep(self) -> None:
        self._delete(self._partial)
        self._delete(self._removed)

    def _delete(self, folder: Path) -> None:
        if folder.is_symlink():
            folder.unlink()
        elif folder.exists():
            shutil.rmtree(folder)

    def owner(self) -> str | None:
        with explained(f"Cannot read the checkpoints in {self.location}"):
            found = read_note(self._root / _OWNER).get("folder")
        return found if isinstance(found, str) else None

    def _write_owner(self, note: bytes) -> None:
        self._root.mkdir(parents=True, exist_ok=True)
        write_whole(self._root / _OWNER, note)


class LoneCheckpoint(FolderStore):
    """One that was copied out under another name, to be read."""

    def __init__(self, location: str) -> None:
        super().__init__(location)
        with self.open(0, MANIFEST) as file:
            self._step = Manifest.read(file, self.where(0, MANIFEST)).run["step"]

    def where(self, step: int, file: str = "") -> str:
        return f"{self.location}/{file}".rstrip("/")

    def steps(self) -> list[int]:
        return [self._step]


class ObjectStore(Store):
    """There is no rename. The manifest is written last and deleted first."""

    def __init__(self, location: str) -> None:
        super().__init__(location)
        import fsspec

        try:
            self._files, self._root = fsspec.core.url_to_fs(self.location)
        except (ImportError, ValueError) as error:
            extra = ' For S3, run: pip install ".[s3]"' if location.startswith("s3:") else ""
            raise InputError(f"Cannot open {location}: {error}.{extra}") from None

    def _path(self, step: int, file: str = "") -> str:
        return f"{self._root}/{folder_name(step)}/{file}".rstrip("/")

    def _contents(self, only: int | None = None) -> dict[int, list[str]]:
        """The files of each step, or of only one."""
        self._files.invalidate_cache()
        top, depth = (self._root, 2) if only is None else (self._path(only), 1)
        try:
            paths = self._files.find(top, maxdepth=depth)
        except FileNotFoundError:
            paths = []
        except Exception as error:  # Each store's library has errors of its own.
            raise InputError(f"Cannot list {self.location}: {error}") from None
        contents: dict[int, list[str]] = {}
        for path in paths:
            folder, file = ["", *path.split("/")][-2:]
            if (step := step_in(folder)) is not None and _FILE.fullmatch(file):
                contents.setdefault(step, []).append(file)
        return contents

    def steps(self) -> list[int]:
        return sorted(step for step, files in self._contents().items() if MANIFEST in files)

    def open(self, step: int, file: str) -> BinaryIO:
        return self._files.open(self._path(step, file), "rb", block_size=8 << 20)

    def size(self, step: int, file: str) -> int:
        self._files.invalidate_cache()
        return self._files.size(self._path(step, file))

    written_size = size

    def begin(self, step: int) -> None:
        self.remove(step)
        self._files.makedirs(self._path(step), exist_ok=True)

    def write(self, step: int, file: str, blocks: Iterable[Any]) -> None:
        with self._files.open(self._path(step, file), "wb") as upload:
            for block in blocks:
                # The library buffers whatever it is given, so it is given a little at a time.
                for start in range(0, len(block), _UPLOAD_BYTES):
                    upload.write(block[start : start + _UPLOAD_BYTES])

    def commit(self, step: int, manifest: bytes) -> None:
        self._files.pipe_file(self._path(step, MANIFEST), manifest)

    def remove(self, step: int) -> None:
        files = self._contents(step).get(step, [])
        for file in sorted(files, key=lambda file: file != MANIFEST):
            self._files.rm_file(self._path(step, file))

    def sweep(self) -> None:
        for step, files in self._contents().items():
            if MANIFEST not in files:
                self.remove(step)

    def owner(self) -> str | None:
        lost = contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError)
        with explained(f"Cannot read the checkpoints in {self.location}"), lost:
            return str(json.loads(self._files.cat_file(f"{self._root}/{_OWNER}"))["folder"])
        return None

    def _write_owner(self, note: bytes) -> None:
        self._files.pipe_file(f"{self._root}/{_OWNER}", note)
