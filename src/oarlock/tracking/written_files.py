"""The record of the files that a run has written in its folder. It deletes no others."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from oarlock.io.atomic import write_atomically
from oarlock.io.files import read_json_object

_ORIGIN_FILES = (
    *("origin.json", "settings.yaml", "packages.txt"),
    *("changes.diff", "source.zip", "environment.txt"),
)
_LOGGED = re.compile(r" INFO (.*) at step (\d+):$")


class WrittenFiles:
    """A line of JSON for each file, with its path within the run folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.file = folder / ".written"

    def _lines(self, paths: Iterable[Path]) -> bytes:
        names = (path.relative_to(self._folder).as_posix() for path in paths)
        return "".join(f"{json.dumps(name)}\n" for name in names).encode()

    def add(self, *paths: Path) -> None:
        """Appends in one write, so that any thread or rank may call it."""
        if paths:
            with self.file.open("ab", buffering=0) as file:
                file.write(b"\n" + self._lines(paths))

    def paths(self) -> list[Path]:
        if not self.file.exists():
            return list(dict.fromkeys(self._before_the_record()))
        names = []
        for line in self.file.read_bytes().splitlines():
            with contextlib.suppress(ValueError, TypeError):  # A kill may have cut it short.
                names.append(PurePosixPath(json.loads(line)))
        inside = (name for name in names if not name.is_absolute() and ".." not in name.parts)
        return [self._folder / name for name in dict.fromkeys(inside)]

    def ensure_exists(self) -> None:
        """Makes the record, if the folder has none."""
        if not self.file.exists():
            write_atomically(self.file, self._lines(self.paths()))

    def remove(self, *folders: Path) -> None:
        """Deletes the run's files in these folders, and the folders that this leaves empty."""
        paths = self.paths()
        going = {path for path in paths if any(map(path.is_relative_to, folders))}
        for path in going:
            if path.is_symlink() or path.is_file():
                path.unlink()
        above = {folder for path in going for folder in (path, *path.parents)}
        for folder in sorted(above - {self._folder, *self._folder.parents}, reverse=True):
            with contextlib.suppress(OSError):
                folder.rmdir()
        write_atomically(self.file, self._lines(path for path in paths if path not in going))

    def _before_the_record(self) -> Iterator[Path]:
        """Version 0.1.0 kept none, but its log and its notes name what it wrote."""
        folder = self._folder
        with contextlib.suppress(OSError), (folder / "train.log").open("rb") as log:
            for line in log:
                if logged := _LOGGED.search(line.decode(errors="replace")):
                    stem = f"{safe_file_name(logged[1])}-{int(logged[2]):08d}"
                    yield from (folder / "outputs" / f"{stem}.{kind}" for kind in ("txt", "png"))
        for note in folder.glob("origin/*/origin.json"):
            yield from (note.with_name(name) for name in _ORIGIN_FILES)
        if facts := read_json_object(folder / "facts/facts.json"):
            yield folder / "facts/facts.json"
            for name in filter(str.isidentifier, facts):
                yield from walk_paths(folder / "facts" / name)
        if (trackers := folder / "trackers").joinpath("run.json").exists():
            yield from (
                trackers / name for name in ("run.json", "metrics.csv", ".metrics.csv.left")
            )
            yield from trackers.glob(".*.step")
            yield from trackers.glob("tensorboard/events.out.tfevents.*.oarlock")
            yield from walk_paths(trackers / "wandb")
        yield from folder.glob(f"profiles/step-{'[0-9]' * 8}-rank-{'[0-9]' * 5}.json.gz")


def safe_file_name(name: str) -> str:
    return re.sub(r"[^\w-]", "_", name).encode()[:200].decode(errors="ignore")


def walk_paths(folder: Path) -> Iterator[Path]:
    """Yields all that is below it. Links are not followed."""
    for parent, folders, files in os.walk(folder):
        yield from (Path(parent, name) for name in (*folders, *files))
