"""Tells the user's own source files from those of Python, Oarlock and installed packages."""

import contextlib
import functools
import hashlib
import os
import sysconfig
from collections.abc import Iterable
from pathlib import Path

PACKAGE_ROOT = Path(__file__).parents[1]


def module_file(module: object) -> str | None:
    """Returns the absolute path of a module's `.py` file, or None if it has none.

    The module's `__getattr__` is bypassed, so a module that loads itself lazily is not triggered.
    """
    with contextlib.suppress(AttributeError):
        file = object.__getattribute__(module, "__dict__").get("__file__")
        if isinstance(file, str) and file.endswith(".py"):
            return os.path.abspath(file)  # noqa: PTH100
    return None


def is_user_file(file: str | os.PathLike[str] | None) -> bool:
    """Returns whether an absolute path is an existing file of the user's own."""
    name = os.fspath(file or "")
    # This runs for thousands of modules, so most are ruled out without touching the disk.
    if "-packages" + os.sep in name or name.startswith(_library_prefixes()):
        return False
    path = Path(name)
    return path.is_file() and not any(map(_is_installed, (path, *path.parents)))


def _is_installed(path: Path) -> bool:
    """Returns whether a package was installed at this path, as by `pip install --target`."""
    return path.name in _installed_names(path.parent)


def hash_source_files(files: Iterable[Path]) -> str:
    """Returns a short hash of the files' content, which is the same for LF and CRLF line ends."""
    digest = hashlib.sha256()
    for file in files:
        digest.update(file.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:12]


@functools.cache
def _library_prefixes() -> tuple[str, ...]:
    """Returns the path prefixes of Oarlock, the standard library and installed scripts."""
    folders = PACKAGE_ROOT, sysconfig.get_path("stdlib"), sysconfig.get_path("scripts")
    return tuple(f"{folder}{os.sep}" for folder in folders)


@functools.cache
def _installed_names(folder: Path) -> set[str]:
    """Returns the names of the files and subfolders that packages have installed in `folder`.

    They are read from the `RECORD` file in each package's `.dist-info` folder.
    """
    names = set()
    with contextlib.suppress(OSError):
        for record in folder.glob("*.dist-info/RECORD"):
            lines = record.read_text("utf-8", "replace").splitlines()
            names |= {line.partition(",")[0].partition("/")[0] for line in lines}
    return names - {""}
