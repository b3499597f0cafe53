"""Finds the user's source and settings files."""

import collections
import contextlib
import fnmatch
import functools
import itertools
import os
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from oarlock.settings import Settings
from oarlock.settings.load import flatten, to_data
from oarlock.tracking.commands import git
from oarlock.tracking.folder import RunFolder

_OARLOCK = Path(__file__).parent.parent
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


def _users_files(names: list[Any]) -> list[Path]:
    libraries = sysconfig.get_path("stdlib"), _OARLOCK, Path(torch.__file__).parent
    prefixes = tuple(f"{folder}{os.sep}" for folder in libraries)
    found = (
        os.path.abspath(name)  # noqa: PTH100
        for name in names
        if isinstance(name, str) and "-packages" + os.sep not in name
    )
    kept = (name for name in found if not name.startswith(prefixes) and os.path.isfile(name))  # noqa: PTH113
    return list(dict.fromkeys(map(Path, kept)))


def _file_of(module: Any) -> Any:
    """Without waking a module that loads itself on first use."""
    with contextlib.suppress(AttributeError):
        return object.__getattribute__(module, "__dict__").get("__file__")


class _Ignored:
    """What git ignores. A copy of a project may have its .gitignore files and no repository."""

    def __init__(self) -> None:
        self._rules = functools.cache(self._rules_in)
        self.has = functools.cache(self._has)

    def _rules_in(self, folder: Path) -> list[tuple[Path, Any]]:
        files, above = [folder / ".gitignore"], []
        if os.path.lexists(folder / ".git"):
            own = os.fsdecode(git(folder, "config", "--path", "core.excludesFile") or b"").strip()
            usual = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git/ignore")
            files = [Path(own or usual), folder / ".git/info/exclude", *files]
        elif folder != folder.parent:
            above = self._rules(folder.parent)
        lines = []
        for file in files:
            with contextlib.suppress(OSError):
                lines += file.read_text("utf-8-sig", "replace").splitlines()
        return [(folder, _specification(lines)), *above] if lines else above

    def _has(self, path: Path, is_folder: bool = False) -> bool:
        if path == path.parent or (is_folder and os.path.lexists(path / ".git")):
            return False
        if self.has(path.parent, True):
            return True
        for folder, rules in self._rules(path.parent):
            name = path.relative_to(folder).as_posix() + "/" * is_folder
            if (is_ignored := rules.check_file(name).include) is not None:
                return is_ignored
        return False


def _specification(lines: list[str]) -> Any:
    from pathspec import GitIgnoreSpec

    try:
        return GitIgnoreSpec.from_lines(lines)
    except ValueError:  # Git passes over a line that it cannot read.
        half = len(lines) // 2
        return _specification(lines[:half]) + _specification(lines[half:] if half else [])


class Sources:
    """Made at the start, while the working directory and the imports are the run's."""

    def __init__(self, settings: Settings) -> None:
        here = Path.cwd()
        blocks = [block for _, block in settings.type_blocks()]
        targets = [block.target() for block in blocks]
        modules = [getattr(getattr(t, "func", t), "__module__", None) or "" for t in targets]
        code = [_file_of(sys.modules.get(n)) for n in (*modules, *settings.imports, "__main__")]
        code = [name for name in (*code, *settings.imports) if str(name).endswith(".py")]
        data = flatten(to_data(settings.data)).values()
        paths = itertools.chain.from_iterable(v if isinstance(v, list) else [v] for v in data)
        self._data = {Path(path) for path in paths if isinstance(path, str)}
        given = [Path(word) for word in sys.argv[1:] if word.endswith(_SETTINGS)]
        given = [path for path in given if not _is_private(path.absolute(), here)]
        self._named = [p for p in _users_files([*code, *map(str, given)]) if p not in self._data]
        self._imported = _users_files([_file_of(module) for module in list(sys.modules.values())])
        bases = {here / base for block in blocks for base in block.bases.values()} - {here}
        folders = [path.parent for path in self._named]
        folders += sorted(base for base in bases if not base.is_relative_to(_OARLOCK))
        self.folders = list(dict.fromkeys([*folders, here]))
        """Those of the model and the other things that the settings name, and the working one."""
        is_in_project = any(folder.is_relative_to(here) for folder in folders)
        self._roots = self.folders if is_in_project else folders
        self.root = Path(os.path.commonpath(self._roots or [here]))
        self._ignored = _Ignored()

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
