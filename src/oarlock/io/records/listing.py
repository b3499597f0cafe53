"""Lists the local files that a path, a folder or a glob stands for."""

import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from oarlock.errors import InputError
from oarlock.io.records.formats import has_known_suffix
from oarlock.io.records.streams import require_regular_file

log = logging.getLogger(__name__)


def list_files(source: str | os.PathLike[str], hint: str = "") -> list[Path]:
    """Returns the files at a path, below a folder or matching a glob, sorted by path.

    It is an error if there are none. `hint` is added to the error for a source that does not exist.
    """
    if "://" in os.fspath(source):
        raise InputError(f"{source} is not on this machine. Copy or mount it. {hint}".strip())
    matches = _expand_glob(Path(), Path(source).parts) if os.fspath(source) else []
    if not matches:
        raise InputError(f"There is no file or folder {source}. {hint}".strip())
    paths = sorted({file for match in matches for file in _files_below(match)})
    if not paths:
        raise InputError(f"{source} holds no files.")
    return paths


def _expand_glob(folder: Path, parts: Sequence[str]) -> list[Path]:
    """Returns the paths in `folder` that match `parts`, the remaining components of a glob.

    A component that names an existing file or folder is taken literally. So `[old]/*.txt` finds the
    files in a folder that is called `[old]`.
    """
    if not parts:
        return [folder]
    if tuple(parts) == ("**",):
        return [folder] if folder.is_dir() else []
    if os.path.lexists(folder / parts[0]):
        found = [folder / parts[0]]
    elif parts[0] == "**":  # The `glob` module would go round a loop of links.
        found = [subfolder for subfolder, _ in _walk(folder)]
    else:
        if re.search(r"[*?[]", parts[0]):
            # This raises for an unreadable folder, which the `glob` module takes for an empty one.
            next(_walk(folder), None)
        found = [folder / name for name in glob.glob(parts[0], root_dir=folder)]  # noqa: PTH207
    return [match for path in found for match in _expand_glob(path, parts[1:])]


def _files_below(path: Path) -> Iterator[Path]:
    """Yields `path` if it is a file, and otherwise the regular files at any depth below it."""
    if not path.is_dir():
        require_regular_file(path)
        yield path
    for folder, names in _walk(path):
        for name in names:
            file = folder / name
            try:
                require_regular_file(file)
                yield file
            except InputError as error:
                # A broken link may be a shard on a disk that is not mounted, so it is not skipped.
                if has_known_suffix(file) or not file.exists():
                    raise
                log.warning("%s It was left out.", error)


def _walk(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yields each folder once, with its files' names. Follows links, and skips hidden names."""
    seen = {Path(os.path.realpath(top))}
    for folder, subfolders, names in os.walk(top, onerror=_raise_if_unreadable, followlinks=True):
        resolved = {
            Path(folder, name).resolve(): name for name in sorted(subfolders) if _is_visible(name)
        }
        subfolders[:] = [name for real_path, name in resolved.items() if real_path not in seen]
        seen.update(resolved)
        yield Path(folder), list(filter(_is_visible, names))


def _raise_if_unreadable(error: OSError) -> None:
    if not isinstance(error, NotADirectoryError | FileNotFoundError):
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.")


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX", "~$", "lost+found"))
