"""Makes the relative paths in settings absolute.

Each path is resolved against a `base`: the folder of the settings file that gave it, or the working
directory for an override or a keyword argument.
"""

import glob
import os
import re
from pathlib import Path

from oarlock.errors import InputError

# Names of arguments that suggest a path, and those among them that suggest a folder.
_PATH_NAME = re.compile(r"(^|_)(path|file|filename|root|dir|directory|folder)s?$")
_FOLDER_NAME = re.compile(r"(^|_)(root|dir|directory|folder)$")


def absolute_path(path: str, base: Path) -> str:
    """Returns `path` resolved against `base`, with `~` expanded. A URL is returned unchanged."""
    if "\0" in path:
        raise InputError(f"{path!r} is no path: it has a NUL in it.")
    if "://" in path:
        return path
    return os.path.normpath(base / os.path.expanduser(path))  # noqa: PTH111


def check_reachable(path: str | os.PathLike[str]) -> None:
    """Raises an `InputError` for a path that is empty, or on which even `exists()` would fail.

    `exists()` fails if the path is too long, for example, or lies in a folder that may not be read.
    A path that merely does not exist is accepted.
    """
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
    """Returns whether `text` is a name on the Hugging Face Hub, of the form `owner/name`.

    If `base` holds something called `owner`, the text is taken for a path, even a mistyped one.
    """
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*(?<!\.safetensors)(?<!\.json)", text)
    return match is not None and not os.path.lexists(base / match[1])


def absolute_source(source: str, base: Path) -> str:
    """Makes the file in `file.py` or `file.py:Name` absolute. A module's name stays unchanged."""
    file, colon, name = source.rpartition(":")
    if colon and file.endswith(".py"):
        return f"{absolute_path(file, base)}:{name}"
    return absolute_path(source, base) if source.endswith(".py") else source


def absolute_if_path(name: str, value: str, base: Path) -> str:
    """Makes a text argument that has no path annotation absolute, if it clearly is a path.

    It is a path if it starts with `./`, `../` or `~/`, or if the argument's `name` suggests a
    folder, as `cache_dir` does. It is also a path if such a file exists, and either the name
    suggests a file, as `vocab_file` does, or the text has a slash or a suffix.
    """
    if not value.strip("./") and not _PATH_NAME.search(name):
        return value
    if not value or "\n" in value or "\0" in value:
        return value
    path = absolute_path(value, base)
    if value.startswith(("./", "../", "~/")) or _FOLDER_NAME.search(name):
        return path
    if _PATH_NAME.search(name):
        is_path = os.path.lexists(path) or any(glob.iglob(path, recursive=True))  # noqa: PTH207
    else:
        is_path = bool("/" in value or Path(value).suffix) and os.path.lexists(path)
    return path if is_path else value
