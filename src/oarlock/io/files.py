"""The files and folders that users name, and what may be wrong with them.

Reads small JSON files, which may have been damaged, edited, or written by a later version.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oarlock.errors import InputError, OarlockError


@contextlib.contextmanager
def explain_os_errors(failure: str, kind: type[OarlockError] = InputError) -> Iterator[None]:
    """An error of the file system becomes the `failure`, and its cause."""
    try:
        yield
    except OSError as error:
        raise kind(f"{failure}: {describe_os_error(error, failure)}.") from None


def describe_os_error(error: OSError, said: str) -> str:
    """With its file, unless that has been said."""
    cause = error.strerror or str(error)
    file = error.filename
    if not isinstance(file, str):
        return cause
    if isinstance(error, FileExistsError | NotADirectoryError):
        is_broken = os.path.lexists(file) and not os.path.exists(file)  # noqa: PTH110
        cause = f"A {'broken link' if is_broken else 'file'} is where a folder should be"
    return cause if file in said else f"{cause} ({file})"


def reject_url(path: Path, what: str) -> None:
    """As a path, `s3://bucket` would make a folder called `s3:` on this machine."""
    for folder in path.parents:
        if re.fullmatch(r"[a-z][a-z0-9+]+:", folder.name) and not os.path.lexists(folder):
            raise InputError(
                f"{folder.name}//{path.relative_to(folder)} is a URL, but {what} needs a path. "
                "Only checkpoint.path can be a URL."
            )


def is_same_location(one: str | os.PathLike[str], other: str | os.PathLike[str]) -> bool:
    """Paths that lead to the same, or equal URLs."""
    if "://" in os.fspath(one):
        return one == other
    with contextlib.suppress(OSError):  # It also knows a folder that is mounted twice.
        return Path(one).samefile(other)
    return os.path.realpath(one) == os.path.realpath(other)


_MOST_BYTES = 64 << 20


def read_json_object(path: Path) -> dict[str, Any]:
    """Empty if the file is missing, or holds no JSON object."""
    try:
        if path.stat().st_size > _MOST_BYTES:
            return {}
        found = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def check_format_version(note: dict[str, Any], newest: int, source: object) -> None:
    if isinstance(found := note.get("format"), int) and found > newest:
        raise InputError(
            f"{source} has format {found}, and this version of Oarlock reads up to {newest}. "
            "Upgrade Oarlock."
        )
