"""Finds the user's source and settings files."""

import collections
import fnmatch
import itertools
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from oarlock.settings import Settings, flatten, to_data
from oarlock.system.sources import OARLOCK, file_of, is_installed, is_users
from oarlock.tracking.folder import RunFolder
from oarlock.tracking.origin.ignored import Ignored

_SETTINGS = (".yaml", ".yml", ".json", ".conf")
_KERNELS = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".pyx")
_CODE = (".py", ".pyi", ".sh", ".sbatch", ".slurm", *_KERNELS)
_BESIDE_CODE = (*_SETTINGS, ".toml", ".cfg", ".ini", ".jinja")
_NAMES = ("requirements*.txt", "constraints*.txt", "dockerfile*", "makefile")
PRIVATE = (".env", ".env.*", ".envrc", "*.env", "*secret*", "*credential*", ".netrc")
_DATA_FOLDERS = {"data", "dataset", "datasets"}
_FOREIGN_FOLDERS = {"__pycache__", "node_modules", "site-packages", "dist-packages", "wandb"}
_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"}
# A larger settings file is data, and so is a folder with more entries.
_MOST_SETTINGS_BYTES, _MOST_IN_A_FOLDER, _MOST_ENTRIES = 1 << 16, 2_000, 50_000


def _fits(path: Path, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(path.name.lower(), pattern) for pattern in patterns)


def _is_private(path: Path, root: Path) -> bool:
    """By its name, or that of a folder which is not the project's own or above it."""
    folders = (folder for folder in path.parents if not root.is_relative_to(folder))
    return any(_fits(part, PRIVATE) for part in (path, *folders))


def _users_files(names: Iterable[str | None]) -> list[Path]:
    found = (os.path.abspath(name) for name in names if name)  # noqa: PTH100
    return list(dict.fromkeys(map(Path, filter(is_users, found))))


class Sources:
    """Made at the start, while the working directory and the imports are the run's."""

    def __init__(self, settings: Settings) -> None:
        here = Path.cwd()
        blocks = [block for _, block in settings.type_blocks()]
        targets = [block.target() for block in blocks]
        modules = [getattr(getattr(t, "func", t), "__module__", None) or "" for t in targets]
        code = [file_of(sys.modules.get(n)) for n in (*modules, *settings.imports, "__main__")]
        code += [name for name in settings.imports if name.endswith(".py")]
        data = flatten(to_data(settings.data)).values()
        paths = itertools.chain.from_iterable(v if isinstance(v, list) else [v] for v in data)
        self._data = {Path(path) for path in paths if isinstance(path, str)}
        given = [Path(word) for word in sys.argv[1:] if word.endswith(_SETTINGS)]
        given = [path for path in given if not _is_private(path.absolute(), here)]
        self._named = [p for p in _users_files([*code, *map(str, given)]) if p not in self._data]
        self._imported = _users_files(map(file_of, list(sys.modules.values())))
        bases = {here / base for block in blocks for base in block.bases.values()} - {here}
        folders = [path.parent for path in self._named]
        folders += sorted(base for base in bases if not base.is_relative_to(OARLOCK))
        self.folders = list(dict.fromkeys([*folders, here]))
        """Those of the model and the other things that the settings name, and the working one."""
        is_in_project = any(folder.is_relative_to(here) for folder in folders)
        self._roots = self.folders if is_in_project else folders
        self.root = Path(os.path.commonpath(self._roots or [here]))
        self._ignored = Ignored()

    def files(self) -> list[Path]:
        """The most important first."""
        # These hold much that is no part of the project.
        shared = {*Path.home().parents, Path.home(), Path(tempfile.gettempdir())}
        nearby = self._walk([root for root in self._roots if root not in shared])
        inside = [path for path in self._imported if path.is_relative_to(self.root)]
        others = filter(self._is_source, dict.fromkeys([*inside, *nearby, *self._imported]))
        return list(dict.fromkeys([*self._named, *others]))

    def name_of(self, path: Path) -> str:
        """Within the archive."""
        is_inside = path.is_relative_to(self.root)
        name = path.relative_to(self.root) if is_inside else Path("elsewhere", *path.parts[1:])
        return name.as_posix().encode(errors="replace").decode()

    def _walk(self, roots: list[Path]) -> Iterator[Path]:
        folders, seen, count = collections.deque(roots), set(), 0
        while folders and count < _MOST_ENTRIES:
            if (folder := folders.popleft()) in seen:
                continue
            seen.add(folder)
            try:
                with os.scandir(folder) as found:
                    entries = {e.name: e for e in itertools.islice(found, _MOST_IN_A_FOLDER)}
                is_run = "config.yaml" in entries and RunFolder(folder).holds_a_run()
            except OSError:
                continue
            count += len(entries)
            if is_run or len(entries) == _MOST_IN_A_FOLDER or _ENVIRONMENT_MARKS & entries.keys():
                continue
            for name, entry in sorted(entries.items()):
                if name.startswith(".") or name in _FOREIGN_FOLDERS or entry.is_symlink():
                    continue
                if is_installed(folder / name):
                    continue
                if not entry.is_dir():
                    yield folder / name
                elif not self._ignored.has(folder / name, True):
                    folders.append(folder / name)

    def _is_source(self, path: Path) -> bool:
        if path.suffix not in _CODE:
            if path.suffix not in _BESIDE_CODE and not _fits(path, _NAMES):
                return False
            if path.parent.name in _DATA_FOLDERS and path.suffix == ".json":
                return False
            if self._data & {path, *path.parents} or not path.is_file():
                return False
            if path.stat().st_size > _MOST_SETTINGS_BYTES:
                return False
        return path.is_file() and not _is_private(path, self.root) and not self._ignored.has(path)
