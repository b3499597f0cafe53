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
        raise kind(f"{failure}: {cause_of(error, failure)}.") from None


def cause_of(error: OSError, said: str) -> str:
    """With its file, unless that has been said."""
    cause, file = error.strerror or str(error), error.filename
    if not isinstance(file, str):
        return cause
    if isinstance(error, FileExistsError | NotADirectoryError):
        is_broken = os.path.lexists(file) and not os.path.exists(file)  # noqa: PTH110
        cause = f"A {'broken link' if is_broken else 'file'} is where a folder should be"
    return cause if file in said else f"{cause} ({file})"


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
    if "://" in os.fspath(one):
        return one == other
    with contextlib.suppress(OSError):  # It also knows a folder that is mounted twice.
        return Path(one).samefile(other)
    return os.path.realpath(one) == os.path.realpath(other)
