"""The files and folders that users name, and what may be wrong with them."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from oarlock.errors import InputError, OarlockError


@contextlib.contextmanager
def explained(failure: str, kind: type[OarlockError] = InputError) -> Iterator[None]:
    """An error of the file system becomes the `failure`, and its cause."""
    try:
        yield
    except OSError as error:
        cause, file = error.strerror or str(error), error.filename
        if isinstance(error, FileExistsError | NotADirectoryError):
            cause = "A file is where a folder should be"
        place = f" ({file})" if isinstance(file, str) and file not in failure else ""
        raise kind(f"{failure}: {cause}{place}.") from None


def refuse_url(path: Path, what: str) -> None:
    """As a path, `s3://bucket` would make a folder called `s3:` on this machine."""
    for folder in path.parents:
        if re.fullmatch(r"[a-z][a-z0-9+]+:", folder.name) and not os.path.lexists(folder):
            raise InputError(
                f"{folder.name}//{path.relative_to(folder)} is a URL, but {what} needs a path. "
                "Only checkpoint.path can be a URL."
            )


def is_same_place(one: str | os.PathLike[str], other: str | os.PathLike[str]) -> bool:
    """Paths that lead to the same, or equal URLs."""
    is_url = "://" in os.fspath(one)
    return one == other if is_url else os.path.realpath(one) == os.path.realpath(other)
