"""Runs other programs from a background thread.

What git ignores. A copy of a project may have its .gitignore files and no repository.

Finds the code and the settings files that a run has used.
"""

import contextlib
import fnmatch
import functools
import os
import subprocess
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from oarlock.io.user_code import is_user_file, module_file
from oarlock.settings import Settings

_MOST_SECONDS = 20
# A data worker that was forked while a program is being started would keep its pipes open.
_STARTING = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_STARTING.acquire,
        after_in_parent=_STARTING.release,
        after_in_child=_STARTING.release,
    )


def run_command(command: str | list[str], folder: Path | None = None) -> tuple[int, bytes]:
    """Its exit status and what it printed. One that is missing or too slow has failed."""
    try:
        with _STARTING:
            process = subprocess.Popen(
                command,
                shell=isinstance(command, str),
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
    except OSError:
        return 127, b""
    with process:
        try:
            output = process.communicate(timeout=_MOST_SECONDS)[0]
        except subprocess.TimeoutExpired:
            process.kill()
            return 124, b""
    return process.returncode, output


def run_git(folder: Path, *arguments: str) -> bytes | None:
    # Without locks, which would make the user's own commands fail meanwhile.
    status, output = run_command(["git", "--no-optional-locks", *arguments], folder)
    return None if status else output


class GitIgnoreRules:
    def __init__(self) -> None:
        self._rules = functools.cache(self._rules_in)
        self.has = functools.cache(self._has)

    def _rules_in(self, folder: Path) -> list[tuple[Path, Any]]:
        files = [folder / ".gitignore"]
        above = []
        if os.path.lexists(folder / ".git"):
            own = os.fsdecode(
                run_git(folder, "config", "--path", "core.excludesFile") or b""
            ).strip()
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


_PRIVATE = (".env", ".env.*", "*.env", "*secret*", "*credential*")


def _is_private(path: Path, root: Path) -> bool:
    """By its name, or that of a folder which is not the project's own or above it."""
    folders = (folder for folder in path.parents if not root.is_relative_to(folder))
    names = (part.name.lower() for part in (path, *folders))
    return any(fnmatch.fnmatchcase(name, pattern) for name in names for pattern in _PRIVATE)


def _users_files(names: Iterable[str | None]) -> list[Path]:
    found = (os.path.abspath(name) for name in names if name)  # noqa: PTH100
    return list(dict.fromkeys(map(Path, filter(is_user_file, found))))


class SourceFinder:
    """Made at the start, while the working directory is the run's."""

    def __init__(self, settings: Settings) -> None:
        here = Path.cwd()
        targets = [block.target() for _, block in settings.type_blocks()]
        modules = [getattr(getattr(t, "func", t), "__module__", None) or "" for t in targets]
        code = [module_file(sys.modules.get(n)) for n in (*modules, *settings.imports, "__main__")]
        code += [name for name in settings.imports if name.endswith(".py")]
        given = [name for name in settings.environment.files if not _is_private(Path(name), here)]
        self._named = _users_files([*code, *given])
        folders = [path.parent for path in self._named]
        self.folders = list(dict.fromkeys([*folders, here]))
        """Those of the model and the other things that the settings name, and the working one."""
        is_in_project = any(folder.is_relative_to(here) for folder in folders)
        self.root = Path(os.path.commonpath(self.folders if is_in_project else folders or [here]))
        self._ignored = GitIgnoreRules()

    def files(self) -> list[Path]:
        """Returns what the settings name, and then the modules that have been imported so far."""
        imported = _users_files(map(module_file, list(sys.modules.values())))
        imported.sort(key=lambda path: not path.is_relative_to(self.root))
        shown = (p for p in imported if not _is_private(p, self.root) and not self._ignored.has(p))
        return list(dict.fromkeys([*self._named, *shown]))

    def name_of(self, path: Path) -> str:
        """Within the archive."""
        is_inside = path.is_relative_to(self.root)
        name = path.relative_to(self.root) if is_inside else Path("elsewhere", *path.parts[1:])
        return name.as_posix().encode(errors="replace").decode()
