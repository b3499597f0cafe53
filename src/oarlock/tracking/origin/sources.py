"""Finds the code and the settings files that a run has used."""

import fnmatch
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from oarlock.settings import Settings
from oarlock.system.sources import file_of, is_users
from oarlock.tracking.origin.ignored import Ignored

_PRIVATE = (".env", ".env.*", "*.env", "*secret*", "*credential*")


def _is_private(path: Path, root: Path) -> bool:
    """By its name, or that of a folder which is not the project's own or above it."""
    folders = (folder for folder in path.parents if not root.is_relative_to(folder))
    names = (part.name.lower() for part in (path, *folders))
    return any(fnmatch.fnmatchcase(name, pattern) for name in names for pattern in _PRIVATE)


def _users_files(names: Iterable[str | None]) -> list[Path]:
    found = (os.path.abspath(name) for name in names if name)  # noqa: PTH100
    return list(dict.fromkeys(map(Path, filter(is_users, found))))


class Sources:
    """Made at the start, while the working directory is the run's."""

    def __init__(self, settings: Settings) -> None:
        here = Path.cwd()
        targets = [block.target() for _, block in settings.type_blocks()]
        modules = [getattr(getattr(t, "func", t), "__module__", None) or "" for t in targets]
        code = [file_of(sys.modules.get(n)) for n in (*modules, *settings.imports, "__main__")]
        code += [name for name in settings.imports if name.endswith(".py")]
        given = [name for name in settings.environment.files if not _is_private(Path(name), here)]
        self._named = _users_files([*code, *given])
        folders = [path.parent for path in self._named]
        self.folders = list(dict.fromkeys([*folders, here]))
        """Those of the model and the other things that the settings name, and the working one."""
        is_in_project = any(folder.is_relative_to(here) for folder in folders)
        self.root = Path(os.path.commonpath(self.folders if is_in_project else folders or [here]))
        self._ignored = Ignored()

    def files(self) -> list[Path]:
        """Returns what the settings name, and then the modules that have been imported so far."""
        imported = _users_files(map(file_of, list(sys.modules.values())))
        imported.sort(key=lambda path: not path.is_relative_to(self.root))
        shown = (p for p in imported if not _is_private(p, self.root) and not self._ignored.has(p))
        return list(dict.fromkeys([*self._named, *shown]))

    def name_of(self, path: Path) -> str:
        """Within the archive."""
        is_inside = path.is_relative_to(self.root)
        name = path.relative_to(self.root) if is_inside else Path("elsewhere", *path.parts[1:])
        return name.as_posix().encode(errors="replace").decode()
