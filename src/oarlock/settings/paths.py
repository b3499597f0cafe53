"""Makes relative paths absolute, against the file or the working directory that gave them."""

import glob
import os
import re
from pathlib import Path

from oarlock.errors import InputError

_PATH_NAME = re.compile(r"(^|_)(path|file|filename|root|dir|directory|folder)s?$")
_FOLDER_NAME = re.compile(r"(^|_)(root|dir|directory|folder)$")


def absolute(path: str, base: Path) -> str:
    if "\0" in path:
        raise InputError(f"{path!r} is no path: it has a NUL in it.")
    return path if "://" in path else os.path.normpath(base / os.path.expanduser(path))  # noqa: PTH111


def check_reachable(path: str | os.PathLike[str]) -> None:
    """Refuses a path of which not even `exists()` can be asked. It need not exist."""
    if not os.fspath(path):
        raise InputError("The path is empty, as when a shell variable is not set.")
    try:
        os.stat(path)  # noqa: PTH116
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"Cannot use the path {os.fspath(path)[:300]!r}: {cause}.") from None


def is_hub_name(text: str, base: Path) -> bool:
    """Whether it is `owner/name`, and no mistyped path: nothing here is called `owner`."""
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*(?<!\.safetensors)(?<!\.json)", text)
    return match is not None and not os.path.lexists(base / match[1])


def absolute_source(source: str, base: Path) -> str:
    """A module's name as it is, or the absolute path of `file.py` or `file.py:Name`."""
    file, colon, name = source.rpartition(":")
    if colon and file.endswith(".py"):
        return f"{absolute(file, base)}:{name}"
    return absolute(source, base) if source.endswith(".py") else source


def absolute_if_path(name: str, value: str, base: Path) -> str:
    """For an argument that is not annotated as a path: text stays text unless it clearly is one."""
    if not value.strip("./") and not _PATH_NAME.search(name):
        return value
    if not value or "\n" in value or "\0" in value:
        return value
    path = absolute(value, base)
    if value.startswith(("./", "../", "~/")) or _FOLDER_NAME.search(name):
        return path
    if _PATH_NAME.search(name):
        found = os.path.lexists(path) or any(glob.iglob(path, recursive=True))  # noqa: PTH207
    else:
        found = bool("/" in value or Path(value).suffix) and os.path.lexists(path)
    return path if found else value
