"""Where a run's checkpoints are: a folder, or any fsspec URL."""

import abc
import contextlib
import json
import os
import re
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

from oarlock.checkpoint.manifest import MANIFEST, Manifest, has_manifest
from oarlock.errors import InputError, OarlockError
from oarlock.io.atomic import sync_folder, write_and_sync, write_atomically
from oarlock.io.files import describe_os_error, explain_os_errors, read_json_object

_NAME = re.compile(r"step-(\d{8}|[1-9]\d{8,})")
_FILE = re.compile(rf"rank-\d{{5,}}\.bin|{re.escape(MANIFEST)}")
_OWNER = ".owner.json"
_UPLOAD_BYTES = 64 << 20
_PAUSES = (0.5, 1, 2, 4)
_LISTINGS_AT_ONCE = 8


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def parse_step(name: str) -> int | None:
    return int(match[1]) if (match := _NAME.fullmatch(name)) else None


def refuse_inside_checkpoint(path: Path) -> None:
    for folder in (path, *path.parents):
        if parse_step(folder.name) is not None and has_manifest(folder):
            raise InputError(f"{folder} is a checkpoint. Choose another folder.")


class CheckpointStore(abc.ABC):
    """A save is `begin`, `write` on every rank, and `commit`. Nothing of it counts until then."""

    def __init__(self, location: str) -> None:
        self.location = location.rstrip("/")
        self._claimed_for: str | None = None

    def path_of(self, step: int, file: str = "") -> str:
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
    def remove_partial(self) -> None:
        """Removes what interrupted saves and removals have left."""

    @abc.abstractmethod
    def owner(self) -> str | None:
        """The folder of the run that last claimed it."""

    def claim(self, folder: str) -> None:
        """A wrong bucket or a missing permission shows here, before any training."""
        try:
            self._write_owner(json.dumps({"folder": folder}).encode())
        except Exception as error:
            cause = describe_os_error(error, self.location) if isinstance(error, OSError) else error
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


def open_store(location: str | os.PathLike[str]) -> CheckpointStore:
    text = os.fspath(location).removeprefix("file://")
    return ObjectStore(text) if "://" in text else FolderStore(text)


def _own_files(folder: Path) -> list[Path]:
    """Returns those of the checkpoint in a folder, the manifest first. It may be damaged."""
    try:
        files = sorted(file for file in folder.iterdir() if _FILE.fullmatch(file.name))
    except (FileNotFoundError, NotADirectoryError):
        return []
    files = [file for file in files if not file.is_dir()]
    return files if any(file.name != MANIFEST for file in files) or has_manifest(folder) else []


class FolderStore(CheckpointStore):
    """A checkpoint gets its name, and loses it, in one rename."""

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._root = Path(location)
        self._partial = self._root / ".partial"
        self._removed = self._root / ".removed"

    def steps(self) -> list[int]:
        with explain_os_errors(f"Cannot list the checkpoints in {self.location}"):
            try:
                folders = [entry.name for entry in os.scandir(self._root) if entry.is_dir()]
            except FileNotFoundError:
                return []
            steps = (step for step in map(parse_step, folders) if step is not None)
            return sorted(step for step in steps if _own_files(Path(self.path_of(step))))

    def open(self, step: int, file: str) -> BinaryIO:
        return Path(self.path_of(step, file)).open("rb")

    def size(self, step: int, file: str) -> int:
        return Path(self.path_of(step, file)).stat().st_size

    def begin(self, step: int) -> None:
        self.remove_partial()
        self._partial.mkdir(parents=True, exist_ok=True)

    def write(self, step: int, file: str, blocks: Iterable[Any]) -> None:
        self._partial.mkdir(parents=True, exist_ok=True)
        write_and_sync(self._partial / file, blocks)

    def written_size(self, step: int, file: str) -> int:
        return (self._partial / file).stat().st_size

    def commit(self, step: int, manifest: bytes) -> None:
        write_and_sync(self._partial / MANIFEST, [manifest])
        sync_folder(self._partial)
        self.remove(step)  # A damaged one, which the run has now passed again.
        folder = Path(self.path_of(step))
        if not folder.exists():
            self._partial.rename(folder)
        elif (folder / MANIFEST).exists():
            raise FileExistsError(f"{folder / MANIFEST} is not a checkpoint's. Move it away.")
        else:  # Among the user's files.
            for file in reversed(_own_files(self._partial)):
                file.rename(folder / file.name)
            sync_folder(folder)
            self.remove_partial()
        sync_folder(self._root)
        sync_folder(self._root.parent)

    def remove(self, step: int) -> None:
        """Files that the user has put in its folder stay there."""
        folder = Path(self.path_of(step))
        own = _own_files(folder)
        is_all_own = own and len(own) == len(os.listdir(folder))
        if (is_all_own or (own and folder.is_symlink())) and not os.path.lexists(self._removed):
            folder = folder.rename(self._removed)
        self._delete(folder)

    def remove_partial(self) -> None:
        self._delete(self._partial, is_unfinished=True)
        self._delete(self._removed, is_unfinished=True)

    def clear(self) -> None:
        """Removes every checkpoint, and the folder if nothing else is in it."""
        self.remove_partial()
        for step in self.steps():
            self.remove(step)
        with contextlib.suppress(OSError):
            self._root.rmdir()

    def _delete(self, folder: Path, is_unfinished: bool = False) -> None:
        own = _own_files(folder)
        if folder.is_symlink():
            if own or is_unfinished:
                folder.unlink()
            return
        for file in own or [folder / MANIFEST] * (is_unfinished and folder.is_dir()):
            file.unlink(missing_ok=True)
        if own or is_unfinished:
            with contextlib.suppress(OSError):
                folder.rmdir()

    def owner(self) -> str | None:
        with explain_os_errors(f"Cannot read the checkpoints in {self.location}"):
            found = read_json_object(self._root / _OWNER).get("folder")
        return found if isinstance(found, str) else None

    def _write_owner(self, note: bytes) -> None:
        self._root.mkdir(parents=True, exist_ok=True)
        write_atomically(self._root / _OWNER, note)


class SingleCheckpointStore(FolderStore):
    """One that was copied out under another name, to be read."""

    def __init__(self, location: str) -> None:
        super().__init__(location)
        with self.open(0, MANIFEST) as file:
            self._step = Manifest.read(file, self.path_of(0, MANIFEST)).metadata["step"]

    def path_of(self, step: int, file: str = "") -> str:
        return f"{self.location}/{file}".rstrip("/")

    def steps(self) -> list[int]:
        return [self._step]


class ObjectStore(CheckpointStore):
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

    def _names_in(self, folder: str) -> list[str]:
        """Not by `find`, which takes a folder that it cannot list for an empty one."""
        for pause in (*_PAUSES, None):
            try:
                return [
                    path.rstrip("/").rpartition("/")[2]
                    for path in self._files.ls(folder, detail=False)
                ]
            except (FileNotFoundError, NotADirectoryError):
                break
            except Exception as error:  # Each store's library has errors of its own.
                if pause is None or isinstance(error, PermissionError):
                    kind = OarlockError if pause is None else InputError
                    raise kind(f"Cannot list {self.location}: {error}") from None
                time.sleep(pause)
        return []

    def _contents(self, only: int | None = None) -> dict[int, list[str]]:
        """The files of each step, or of only one."""
        self._files.invalidate_cache()
        found = [only] if only is not None else map(parse_step, self._names_in(self._root))
        steps = [step for step in found if step is not None]
        with ThreadPoolExecutor(_LISTINGS_AT_ONCE) as pool:
            listings = pool.map(self._names_in, map(self._path, steps))
            return {
                step: list(filter(_FILE.fullmatch, names))
                for step, names in zip(steps, listings, strict=True)
            }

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

    def remove_partial(self) -> None:
        for step, files in self._contents().items():
            if files and MANIFEST not in files:
                self.remove(step)

    def owner(self) -> str | None:
        lost = contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError)
        with explain_os_errors(f"Cannot read the checkpoints in {self.location}"), lost:
            return str(json.loads(self._files.cat_file(f"{self._root}/{_OWNER}"))["folder"])
        return None

    def _write_owner(self, note: bytes) -> None:
        self._files.pipe_file(f"{self._root}/{_OWNER}", note)
