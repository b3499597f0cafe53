"""Tells the user's own source from that of Python, of Oarlock and of installed packages."""

import contextlib
import functools
import hashlib
import os
import sysconfig
from collections.abc import Iterable
from pathlib import Path

PACKAGE_ROOT = Path(__file__).parents[1]


def module_file(module: object) -> str | None:
    """Its `.py` file, found without waking a module that loads itself on first use."""
    with contextlib.suppress(AttributeError):
        file = object.__getattribute__(module, "__dict__").get("__file__")
        if isinstance(file, str) and file.endswith(".py"):
            return os.path.abspath(file)  # noqa: PTH100
    return None


def is_user_file(file: str | os.PathLike[str] | None) -> bool:
    """Whether that absolute path is a file, and the user's. It is asked of thousands of modules."""
    name = os.fspath(file or "")
    if "-packages" + os.sep in name or name.startswith(_libraries()):
        return False
    path = Path(name)
    return path.is_file() and not any(map(is_installed, (path, *path.parents)))


def is_installed(path: Path) -> bool:
    """Whether a package's record beside it lists it, as after `pip install --target`."""
    return path.name in _installed_in(path.parent)


def hash_source_files(files: Iterable[Path]) -> str:
    """The same whichever line ends a checkout has given them."""
    digest = hashlib.sha256()
    for file in files:
        digest.update(file.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:12]


@functools.cache
def _libraries() -> tuple[str, ...]:
    folders = PACKAGE_ROOT, sysconfig.get_path("stdlib"), sysconfig.get_path("scripts")
    return tuple(f"{folder}{os.sep}" for folder in folders)


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    names = set()
    with contextlib.suppress(OSError):
        for record in folder.glob("*.dist-info/RECORD"):
            lines = record.read_text("utf-8", "replace").splitlines()
            names |= {line.partition(",")[0].partition("/")[0] for line in lines}
    return names - {""}
