"""Checks the paths that users give, explains file errors, and reads Oarlock's small JSON files."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from oarlock.errors import InputError, OarlockError

_MAX_JSON_BYTES = 64 << 20


@contextlib.contextmanager
def explain_os_errors(failure: str, kind: type[OarlockError] = InputError) -> Iterator[None]:
    """Turns an `OSError` in the block into an error of type `kind`, which shows no traceback.

    With `failure="Cannot read a.txt"`, the message may be "Cannot read a.txt: Permission denied."
    """
    try:
        yield
    except OSError as error:
        raise kind(f"{failure}: {describe_os_error(error, failure)}.") from None


def describe_os_error(error: OSError, context: str) -> str:
    """Returns the error's cause in words, such as "Permission denied (a.txt)".

    `context` is the rest of the caller's message. The file's name is left out if it is there too.
    """
    cause = error.strerror or str(error)
    file = error.filename
    if not isinstance(file, str):
        return cause
    if isinstance(error, FileExistsError | NotADirectoryError):
        is_broken_link = os.path.lexists(file) and not os.path.exists(file)  # noqa: PTH110
        obstacle = "broken link" if is_broken_link else "file"
        cause = f"A {obstacle} is where a folder should be"
    return cause if file in context else f"{cause} ({file})"


def reject_url(path: Path, what: str) -> None:
    """Raises `InputError` if `path` was made from a URL.

    Taken as a path, `s3://bucket` would make a local folder called `s3:`. The message says that
    `what`, such as the name of a setting, needs a path.
    """
    for folder in path.parents:
        if re.fullmatch(r"[a-z][a-z0-9+]+:", folder.name) and not os.path.lexists(folder):
            raise InputError(
                f"{folder.name}//{path.relative_to(folder)} is a URL, but {what} needs a path. "
                "Only checkpoint.path can be a URL."
            )


def is_same_location(one: str | os.PathLike[str], other: str | os.PathLike[str]) -> bool:
    """Returns whether two paths lead to the same file or folder, or two URLs are equal."""
    if "://" in os.fspath(one):
        return one == other
    # Unlike `realpath`, `samefile` recognises a folder that is mounted twice. It raises unless both
    # paths exist.
    with contextlib.suppress(OSError):
        return Path(one).samefile(other)
    return os.path.realpath(one) == os.path.realpath(other)


def read_json_object(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or `{}` if it is missing, damaged or implausibly large.

    The file may have been edited, so the caller has to check the values.
    """
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            return {}
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def check_format_version(content: Mapping[str, object], newest: int, source: object) -> None:
    """Raises `InputError` if `content["format"]` is above `newest`. `source` names the file."""
    version = content.get("format")
    if isinstance(version, int) and version > newest:
        raise InputError(
            f"{source} has format {version}, and this version of Oarlock reads up to {newest}. "
            "Upgrade Oarlock."
        )
