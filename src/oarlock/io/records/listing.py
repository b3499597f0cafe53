"""The files that a path, a folder or a glob stands for."""

import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import oarlock
from oarlock.io.records.formats import has_known_suffix
from oarlock.io.records.streams import require_regular_file

log = logging.getLogger(__name__)


def list_files(source: str | os.PathLike[str], hint: str = "") -> list[Path]:
    """In the order of their names. `hint` follows the error for a source that is not there."""
    if "://" in os.fspath(source):
        raise oarlock.InputError(
            f"{source} is not on this machine. Copy or mount it. {hint}".strip()
        )
    matches = _matches(Path(), Path(source).parts) if os.fspath(source) else []
    if not matches:
        raise oarlock.InputError(f"There is no file or folder {source}. {hint}".strip())
    paths = sorted({file for match in matches for file in _files_in(match)})
    if not paths:
        raise oarlock.InputError(f"{source} holds no files.")
    return paths


def _matches(folder: Path, parts: Sequence[str]) -> list[Path]:
    """A part that exists is no pattern, so a glob may lie in a folder such as `[old]`."""
    if not parts:
        return [folder]
    if tuple(parts) == ("**",):
        return [folder] if folder.is_dir() else []
    if os.path.lexists(folder / parts[0]):
        found = [folder / parts[0]]
    elif parts[0] == "**":  # The library's would go round a loop of links.
        found = [inner for inner, _ in _walk(folder)]
    else:
        if re.search(r"[*?[]", parts[0]):
            next(_walk(folder), None)  # The library takes a folder that it cannot read for empty.
        found = [folder / name for name in glob.glob(parts[0], root_dir=folder)]  # noqa: PTH207
    return [match for path in found for match in _matches(path, parts[1:])]


def _files_in(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        require_regular_file(path)
        yield path
    for folder, names in _walk(path):
        for file in (folder / name for name in names):
            try:
                require_regular_file(file)
                yield file
            except oarlock.InputError as error:
                # Or a shard on a disk that is away would go unmissed.
                if has_known_suffix(file) or not file.exists():
                    raise
                log.warning("%s It was left out.", error)


def _walk(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder once, through links too, with the names of its files. None is hidden."""
    seen = {Path(os.path.realpath(top))}
    for folder, inner, names in os.walk(top, onerror=_refuse_unreadable, followlinks=True):
        places = {Path(folder, name).resolve(): name for name in sorted(inner) if _is_shown(name)}
        inner[:] = [name for place, name in places.items() if place not in seen]
        seen.update(places)
        yield Path(folder), list(filter(_is_shown, names))


def _refuse_unreadable(error: OSError) -> None:
    if not isinstance(error, NotADirectoryError | FileNotFoundError):
        raise oarlock.InputError(f"Cannot read {error.filename}: {error.strerror}.")


def _is_shown(name: str) -> bool:
    return not name.startswith((".", "__MACOSX", "~$", "lost+found"))
