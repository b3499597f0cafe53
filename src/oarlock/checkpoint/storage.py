"""Keeps a run's checkpoints in a folder or in a bucket, and makes each save all or nothing.

A save is `begin` on rank 0, `write` on every rank, and `commit` on rank 0. Whenever the run is
killed, a checkpoint is either complete or is not listed by `steps`, with the one exception below.

- In a folder (`FolderStore`), all files are written into `.partial/` and flushed to disk. The
  commit is one rename of that folder to `step-00000100/`. A removal starts with a rename too.
- In a bucket (`ObjectStore`), nothing can be renamed, so the ranks upload straight to the final
  names. The commit is the upload of the manifest, without which a step does not count. A removal
  starts by deleting the manifest.

The exception is a step's folder that also holds a user's files. Such a folder cannot be renamed or
replaced, so the checkpoint's files are moved in, or deleted, one at a time. A kill in the middle of
that leaves a step that `steps` lists but that has no manifest. Opening it raises
`CorruptCheckpoint`, and a resume falls back to an earlier step. A removal also goes one file at a
time if `.removed/`, the target of its rename, exists already.

`remove_partial` deletes the temporary folders, or in a bucket the files without a manifest, that an
interrupted save or removal has left behind. A store only ever deletes files that are named like a
checkpoint's (`manifest.json`, `rank-00000.bin`), so a user's other files are safe.
"""

import abc
import contextlib
import json
import os
import re
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from oarlock.checkpoint.manifest import MANIFEST, Manifest, has_manifest
from oarlock.errors import InputError, OarlockError
from oarlock.io.atomic import publish, sync_folder, write_and_sync, write_atomically
from oarlock.io.files import describe_os_error, explain_os_errors, read_json_object

_FOLDER_NAME = re.compile(r"step-(\d{8}|[1-9]\d{8,})")
_FILE_NAME = re.compile(rf"rank-\d{{5,}}\.bin|{re.escape(MANIFEST)}")
_OWNER_FILE = ".owner.json"
_UPLOAD_BYTES = 64 << 20
_DOWNLOAD_BYTES = 8 << 20
_RETRY_PAUSES_SECONDS = (0.5, 1, 2, 4)
_PARALLEL_LISTINGS = 8


def folder_name(step: int) -> str:
    """Returns the name of the folder of a step's checkpoint, such as `step-00000100`."""
    return f"step-{step:08d}"


def parse_step(name: str) -> int | None:
    """Returns the step in a name that `folder_name` has made, or None for any other name."""
    match = _FOLDER_NAME.fullmatch(name)
    return int(match[1]) if match else None


def refuse_inside_checkpoint(path: Path) -> None:
    """Raises an `InputError` if a path for output is a checkpoint's folder, or is inside one."""
    for folder in (path, *path.parents):
        if parse_step(folder.name) is not None and has_manifest(folder):
            raise InputError(f"{folder} is a checkpoint. Choose another folder.")


def open_store(location: str | os.PathLike[str]) -> "CheckpointStore":
    """Returns the store for a folder or for any fsspec URL. The location need not exist yet."""
    text = os.fspath(location).removeprefix("file://")
    return ObjectStore(text) if "://" in text else FolderStore(text)


class CheckpointStore(abc.ABC):
    """The folder or bucket that holds a run's checkpoints. None of its methods runs a collective.

    Attributes:
        location: The folder or the URL, which has a folder for each saved step.
    """

    def __init__(self, location: str) -> None:
        self.location = location.rstrip("/")
        self._claimed_for: str | None = None

    def path_of(self, step: int, file: str = "") -> str:
        """Returns the path or the URL of a checkpoint, or of one of its files."""
        return f"{self.location}/{folder_name(step)}/{file}".rstrip("/")

    @abc.abstractmethod
    def steps(self) -> list[int]:
        """Returns the steps of the committed checkpoints, in ascending order."""

    @abc.abstractmethod
    def open(self, step: int, file: str) -> BinaryIO:
        """Opens a file of a committed checkpoint for reading."""

    @abc.abstractmethod
    def size(self, step: int, file: str) -> int:
        """Returns the number of bytes in a file of a committed checkpoint."""

    @abc.abstractmethod
    def begin(self, step: int) -> None:
        """Prepares for a save. One rank calls this, before any rank writes."""

    @abc.abstractmethod
    def write(self, step: int, file: str, blocks: Iterable[bytes | memoryview]) -> None:
        """Writes a file of the save in progress, and returns once it is safely stored."""

    @abc.abstractmethod
    def written_size(self, step: int, file: str) -> int:
        """Returns the number of bytes in a file of the save in progress."""

    @abc.abstractmethod
    def commit(self, step: int, manifest: bytes) -> None:
        """Writes the manifest, and turns the save in progress into a checkpoint.

        One rank calls this, after all ranks have written their files.
        """

    @abc.abstractmethod
    def remove(self, step: int) -> None:
        """Deletes a checkpoint, if it exists. Files that the user has put in its folder stay."""

    @abc.abstractmethod
    def remove_partial(self) -> None:
        """Deletes the files that interrupted saves and removals have left behind."""

    @abc.abstractmethod
    def owner(self) -> str | None:
        """Returns the folder of the run that last claimed the store, if any has."""

    def claim(self, folder: str) -> None:
        """Records in the store that the run in `folder` saves here.

        This is the run's first write, so a wrong bucket or a missing permission shows here, before
        any training.
        """
        try:
            self._write_owner_file(json.dumps({"folder": folder}).encode())
        except Exception as error:
            cause = describe_os_error(error, self.location) if isinstance(error, OSError) else error
            raise InputError(f"checkpoint.path: cannot write to {self.location}: {cause}") from None
        self._claimed_for = folder

    def taken_by(self) -> str | None:
        """Returns the folder of another run that has claimed the store since this run did, or None.

        Two runs that start at the same time both find the store unclaimed, and the later claim
        wins.
        """
        if not self._claimed_for:
            return None
        try:
            owner = self.owner()
        except Exception:  # Each store's library has errors of its own.
            return None  # An owner file that cannot be read is no reason not to save.
        return owner if owner != self._claimed_for else None

    @abc.abstractmethod
    def _write_owner_file(self, content: bytes) -> None: ...


class FolderStore(CheckpointStore):
    """Checkpoints on a file system, each of which appears and disappears in one rename.

    The module's docstring describes the exception, a step's folder that also holds a user's files.
    """

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._root = Path(location)
        self._partial = self._root / ".partial"
        self._removed = self._root / ".removed"

    def steps(self) -> list[int]:
        """Returns the steps whose folders hold files of a checkpoint, even of a damaged one."""
        with explain_os_errors(f"Cannot list the checkpoints in {self.location}"):
            try:
                names = [entry.name for entry in os.scandir(self._root) if entry.is_dir()]
            except FileNotFoundError:
                return []
            steps = (step for step in map(parse_step, names) if step is not None)
            return sorted(step for step in steps if _checkpoint_files(Path(self.path_of(step))))

    def open(self, step: int, file: str) -> BinaryIO:
        """Opens a file in the step's folder."""
        return Path(self.path_of(step, file)).open("rb")

    def size(self, step: int, file: str) -> int:
        """Returns the size of a file in the step's folder."""
        return Path(self.path_of(step, file)).stat().st_size

    def begin(self, step: int) -> None:
        """Clears away any interrupted save, and creates `.partial/`."""
        self.remove_partial()
        self._partial.mkdir(parents=True, exist_ok=True)

    def write(self, step: int, file: str, blocks: Iterable[bytes | memoryview]) -> None:
        """Writes a file into `.partial/`, and flushes it to disk."""
        self._partial.mkdir(parents=True, exist_ok=True)
        write_and_sync(self._partial / file, blocks)

    def written_size(self, step: int, file: str) -> int:
        """Returns the size of a file in `.partial/`."""
        return (self._partial / file).stat().st_size

    def commit(self, step: int, manifest: bytes) -> None:
        """Adds the manifest to `.partial/`, and renames that to the step's folder.

        The files are flushed to disk before the rename, and the parent folders after it, so that
        the save is all or nothing even through a power cut.
        """
        write_and_sync(self._partial / MANIFEST, [manifest])
        sync_folder(self._partial)
        # This step may have a damaged checkpoint already, if the run had to resume from an earlier
        # one.
        self.remove(step)
        folder = Path(self.path_of(step))
        if folder.exists():
            self._commit_among_users_files(folder)
        else:
            publish(self._partial, folder)
        sync_folder(self._root)
        sync_folder(self._root.parent)

    def _commit_among_users_files(self, folder: Path) -> None:
        """Moves the files one by one into a folder that exists already, with the manifest last."""
        if (folder / MANIFEST).exists():
            raise FileExistsError(f"{folder / MANIFEST} is not a checkpoint's. Move it away.")
        for file in reversed(_checkpoint_files(self._partial)):
            publish(file, folder / file.name)
        sync_folder(folder)
        self.remove_partial()

    def remove(self, step: int) -> None:
        """Renames a checkpoint to `.removed/`, and deletes it there.

        If its folder also holds a user's files, or `.removed/` exists already, the checkpoint's
        files are deleted where they are, with the manifest first.
        """
        folder = Path(self.path_of(step))
        files = _checkpoint_files(folder)
        if files:
            # A symlink can always be renamed, because that does not move the files that it points
            # to.
            can_rename = len(files) == len(os.listdir(folder)) or folder.is_symlink()
            if can_rename and not os.path.lexists(self._removed):
                publish(folder, self._removed)
                folder = self._removed
        _delete_checkpoint(folder)

    def remove_partial(self) -> None:
        """Deletes `.partial/` and `.removed/`."""
        _delete_checkpoint(self._partial, is_temporary=True)
        _delete_checkpoint(self._removed, is_temporary=True)

    def clear(self) -> None:
        """Deletes every checkpoint, and the store's folder if nothing else is in it."""
        self.remove_partial()
        for step in self.steps():
            self.remove(step)
        with contextlib.suppress(OSError):
            self._root.rmdir()

    def owner(self) -> str | None:
        """Returns the run folder that the owner file names, or None if it names none."""
        with explain_os_errors(f"Cannot read the checkpoints in {self.location}"):
            folder = read_json_object(self._root / _OWNER_FILE).get("folder")
        return folder if isinstance(folder, str) else None

    def _write_owner_file(self, content: bytes) -> None:
        self._root.mkdir(parents=True, exist_ok=True)
        write_atomically(self._root / _OWNER_FILE, content)


def _checkpoint_files(folder: Path) -> list[Path]:
    """Returns the files in a folder that belong to a checkpoint, with the manifest first.

    The checkpoint may be damaged. A `manifest.json` without any rank's file beside it counts only
    if it looks like Oarlock's, because other programs use that name too.
    """
    try:
        entries = sorted(entry for entry in folder.iterdir() if _FILE_NAME.fullmatch(entry.name))
    except (FileNotFoundError, NotADirectoryError):
        return []
    files = [entry for entry in entries if not entry.is_dir()]
    has_rank_file = any(file.name != MANIFEST for file in files)
    return files if has_rank_file or has_manifest(folder) else []


def _delete_checkpoint(folder: Path, is_temporary: bool = False) -> None:
    """Deletes a checkpoint's files, and then its folder if that is empty.

    If the folder is a symlink, only the link is deleted. A folder that holds no checkpoint is left
    alone, unless `is_temporary` says that it is `.partial/` or `.removed/`.
    """
    files = _checkpoint_files(folder)
    if not files and not is_temporary:
        return
    if folder.is_symlink():
        folder.unlink()
        return
    if not files and folder.is_dir():
        files = [folder / MANIFEST]  # `_checkpoint_files` misses a truncated manifest.
    for file in files:
        file.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()


class SingleCheckpointStore(FolderStore):
    """One checkpoint that was copied out of its store under another name, only to be read."""

    def __init__(self, location: str) -> None:
        super().__init__(location)
        with self.open(0, MANIFEST) as file:
            self._step = Manifest.read(file, self.path_of(0, MANIFEST)).metadata["step"]

    def path_of(self, step: int, file: str = "") -> str:
        """Returns the path of the checkpoint or of one of its files, whatever the step."""
        return f"{self.location}/{file}".rstrip("/")

    def steps(self) -> list[int]:
        """Returns the one step that the manifest names."""
        return [self._step]


class ObjectStore(CheckpointStore):
    """Checkpoints at an fsspec URL, each of which counts for as long as its manifest exists."""

    def __init__(self, location: str) -> None:
        super().__init__(location)
        import fsspec

        try:
            self._filesystem, self._root = fsspec.core.url_to_fs(self.location)
        except (ImportError, ValueError) as error:
            advice = ' For S3, run: pip install ".[s3]"' if location.startswith("s3:") else ""
            raise InputError(f"Cannot open {location}: {error}.{advice}") from None

    def steps(self) -> list[int]:
        """Returns the steps that have a manifest."""
        return sorted(step for step, files in self._list_files().items() if MANIFEST in files)

    def open(self, step: int, file: str) -> BinaryIO:
        """Opens an object, of which only the blocks that are read get downloaded."""
        return self._filesystem.open(self._path(step, file), "rb", block_size=_DOWNLOAD_BYTES)

    def size(self, step: int, file: str) -> int:
        """Asks the store for an object's size, without trusting fsspec's cache of listings."""
        self._filesystem.invalidate_cache()
        return self._filesystem.size(self._path(step, file))

    def begin(self, step: int) -> None:
        """Deletes any files that the step has, so that no old manifest can describe new files."""
        self.remove(step)
        self._filesystem.makedirs(self._path(step), exist_ok=True)

    def write(self, step: int, file: str, blocks: Iterable[bytes | memoryview]) -> None:
        """Uploads a file under its final name."""
        with self._filesystem.open(self._path(step, file), "wb") as upload:
            for block in blocks:
                # fsspec buffers whatever it is given, so it is given a little at a time.
                for start in range(0, len(block), _UPLOAD_BYTES):
                    upload.write(block[start : start + _UPLOAD_BYTES])

    def written_size(self, step: int, file: str) -> int:
        """Returns the size of an uploaded file, which has its final name already."""
        return self.size(step, file)

    def commit(self, step: int, manifest: bytes) -> None:
        """Uploads the manifest. An object appears whole or not at all, so that is atomic."""
        self._filesystem.pipe_file(self._path(step, MANIFEST), manifest)

    def remove(self, step: int) -> None:
        """Deletes the manifest, so that the step no longer counts, and then the ranks' files."""
        files = self._list_files(step).get(step, [])
        for file in sorted(files, key=lambda file: file != MANIFEST):
            self._filesystem.rm_file(self._path(step, file))

    def remove_partial(self) -> None:
        """Deletes the files of every step that has no manifest."""
        for step, files in self._list_files().items():
            if files and MANIFEST not in files:
                self.remove(step)

    def owner(self) -> str | None:
        """Returns the run folder that the owner file names, or None if it is missing or damaged."""
        with explain_os_errors(f"Cannot read the checkpoints in {self.location}"):
            try:
                content = self._filesystem.cat_file(f"{self._root}/{_OWNER_FILE}")
                return str(json.loads(content)["folder"])
            except (FileNotFoundError, ValueError, KeyError, TypeError):
                return None

    def _write_owner_file(self, content: bytes) -> None:
        self._filesystem.pipe_file(f"{self._root}/{_OWNER_FILE}", content)

    def _path(self, step: int, file: str = "") -> str:
        """Returns the same as `path_of`, in the form that the fsspec file system takes."""
        return f"{self._root}/{folder_name(step)}/{file}".rstrip("/")

    def _list_files(self, only_step: int | None = None) -> dict[int, list[str]]:
        """Returns the names of the checkpoint files of every step, or of only one."""
        self._filesystem.invalidate_cache()
        if only_step is None:
            parsed_steps = map(parse_step, self._list_folder(self._root))
            steps = [step for step in parsed_steps if step is not None]
        else:
            steps = [only_step]
        with ThreadPoolExecutor(_PARALLEL_LISTINGS) as pool:
            listings = pool.map(self._list_folder, map(self._path, steps))
            return {
                step: list(filter(_FILE_NAME.fullmatch, names))
                for step, names in zip(steps, listings, strict=True)
            }

    def _list_folder(self, folder: str) -> list[str]:
        """Returns the names in a folder, or none if it does not exist. A failure is retried.

        This avoids fsspec's `find`, which reports a folder as empty when it fails to list it.
        """
        pauses = list(_RETRY_PAUSES_SECONDS)
        while True:
            try:
                paths = self._filesystem.ls(folder, detail=False)
                return [path.rstrip("/").rpartition("/")[2] for path in paths]
            except (FileNotFoundError, NotADirectoryError):
                return []
            except Exception as error:  # Each store's library has errors of its own.
                message = f"Cannot list {self.location}: {error}"
                if not pauses:
                    raise OarlockError(message) from None
                if isinstance(error, PermissionError):
                    raise InputError(message) from None
                time.sleep(pauses.pop(0))
