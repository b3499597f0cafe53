"""Keeps a list of the files that a run has written in its folder, so that it deletes no others.

Users put files of their own in a run folder, and those must survive `--overwrite`.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from oarlock.io.atomic import write_atomically
from oarlock.io.files import read_json_object

_ORIGIN_FILES = (
    "origin.json",
    "settings.yaml",
    "packages.txt",
    "changes.diff",
    "source.zip",
    "environment.txt",
)
_TRACKER_FILES = ("run.json", "metrics.csv", ".metrics.csv.left")
# The line with which version 0.1.0 logged an output.
_OUTPUT_LOG_LINE = re.compile(r" INFO (.*) at step (\d+):$")


class WrittenFiles:
    """The list in `.written`. Each line is a path within the run folder, as a JSON string."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.file = folder / ".written"

    def add(self, *paths: Path) -> None:
        """Adds paths to the list in one write, so that any thread or rank may call this."""
        if paths:
            with self.file.open("ab", buffering=0) as file:
                # The leading newline ends any line that a killed process has left unfinished.
                file.write(b"\n" + self._encode(paths))

    def paths(self) -> list[Path]:
        """Returns each listed path once, without any that would lead out of the run folder."""
        if not self.file.exists():
            return list(dict.fromkeys(self._infer_paths()))
        names = []
        for line in self.file.read_bytes().splitlines():
            with contextlib.suppress(ValueError, TypeError):  # The line is blank or cut short.
                names.append(PurePosixPath(json.loads(line)))
        inside = (name for name in names if not name.is_absolute() and ".." not in name.parts)
        return [self._folder / name for name in dict.fromkeys(inside)]

    def ensure_exists(self) -> None:
        """Creates the list if the folder has none."""
        if not self.file.exists():
            write_atomically(self.file, self._encode(self.paths()))

    def remove(self, *folders: Path) -> None:
        """Deletes the listed files within these folders, and the folders that this leaves empty."""
        paths = self.paths()
        removed = {path for path in paths if any(map(path.is_relative_to, folders))}
        for path in removed:
            if path.is_symlink() or path.is_file():
                path.unlink()
        maybe_empty = {folder for path in removed for folder in (path, *path.parents)}
        maybe_empty -= {self._folder, *self._folder.parents}
        for folder in sorted(maybe_empty, reverse=True):
            with contextlib.suppress(OSError):
                folder.rmdir()
        write_atomically(self.file, self._encode(path for path in paths if path not in removed))

    def _encode(self, paths: Iterable[Path]) -> bytes:
        names = (path.relative_to(self._folder).as_posix() for path in paths)
        return "".join(f"{json.dumps(name)}\n" for name in names).encode()

    def _infer_paths(self) -> Iterator[Path]:
        """Yields what a run of version 0.1.0 wrote, going by its log and its JSON files.

        That version kept no list.
        """
        folder = self._folder
        with contextlib.suppress(OSError), (folder / "train.log").open("rb") as log:
            for line in log:
                if logged := _OUTPUT_LOG_LINE.search(line.decode(errors="replace")):
                    stem = f"{safe_file_name(logged[1])}-{int(logged[2]):08d}"
                    yield from (folder / "outputs" / f"{stem}.{kind}" for kind in ("txt", "png"))
        for origin in folder.glob("origin/*/origin.json"):
            yield from (origin.with_name(name) for name in _ORIGIN_FILES)
        if facts := read_json_object(folder / "facts/facts.json"):
            yield folder / "facts/facts.json"
            for name in filter(str.isidentifier, facts):
                yield from walk_paths(folder / "facts" / name)
        trackers = folder / "trackers"
        if (trackers / "run.json").exists():
            yield from (trackers / name for name in _TRACKER_FILES)
            yield from trackers.glob(".*.step")
            yield from trackers.glob("tensorboard/events.out.tfevents.*.oarlock")
            yield from walk_paths(trackers / "wandb")
        yield from folder.glob(f"profiles/step-{'[0-9]' * 8}-rank-{'[0-9]' * 5}.json.gz")


def safe_file_name(name: str) -> str:
    """Returns at most 200 bytes of a name, with `_` for all but letters, digits and `-`."""
    return re.sub(r"[^\w-]", "_", name).encode()[:200].decode(errors="ignore")


def walk_paths(folder: Path) -> Iterator[Path]:
    """Yields every file and folder below `folder`, without following links."""
    for parent, folders, files in os.walk(folder):
        yield from (Path(parent, name) for name in (*folders, *files))
