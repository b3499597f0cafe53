"""Finds the user's code and settings files that a run has used, for `origin` to archive.

An imported module is left out if git ignores it, or if its name suggests that it holds secrets.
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
from typing import TYPE_CHECKING

from oarlock.io.user_code import is_user_file, module_file
from oarlock.settings import Settings

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_PRIVATE_PATTERNS = (".env", ".env.*", "*.env", "*secret*", "*credential*")
_COMMAND_TIMEOUT_SECONDS = 20

# If a data worker were forked while another thread is inside `Popen`, the worker would inherit the
# new program's pipes and keep them open. With this lock, a fork waits until `Popen` returns.
_POPEN_LOCK = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_POPEN_LOCK.acquire,
        after_in_parent=_POPEN_LOCK.release,
        after_in_child=_POPEN_LOCK.release,
    )


class SourceFinder:
    """Lists a run's source files. Create it at the start, before the working directory can change.

    Attributes:
        folders: The folders of the files that the settings name, and then the working directory.
        root: The project's folder, to which the names in the archive are relative.
    """

    def __init__(self, settings: Settings) -> None:
        cwd = Path.cwd()
        targets = [block.target() for _, block in settings.type_blocks()]
        modules = [*map(_defining_module, targets), *settings.imports, "__main__"]
        code = [module_file(sys.modules.get(name)) for name in modules]
        code += [name for name in settings.imports if name.endswith(".py")]
        settings_files = [
            name for name in settings.environment.files if not _is_private(Path(name), cwd)
        ]
        self._named_files = _user_files([*code, *settings_files])
        named_folders = [path.parent for path in self._named_files]
        self.folders = list(dict.fromkeys([*named_folders, cwd]))
        is_cwd_in_project = any(folder.is_relative_to(cwd) for folder in named_folders)
        if is_cwd_in_project or not named_folders:
            self.root = Path(os.path.commonpath(self.folders))
        else:
            self.root = Path(os.path.commonpath(named_folders))
        self._gitignore = GitIgnoreRules()

    def files(self) -> list[Path]:
        """Returns the files that the settings name, and then the modules imported so far."""
        imported = _user_files(map(module_file, list(sys.modules.values())))
        imported.sort(key=lambda path: not path.is_relative_to(self.root))
        shareable = (
            path
            for path in imported
            if not _is_private(path, self.root) and not self._gitignore.is_ignored(path)
        )
        return list(dict.fromkeys([*self._named_files, *shareable]))

    def archive_name(self, path: Path) -> str:
        """Returns a file's name in the archive. One from outside `root` goes under `elsewhere/`."""
        if path.is_relative_to(self.root):
            name = path.relative_to(self.root)
        else:
            name = Path("elsewhere", *path.parts[1:])
        return name.as_posix().encode(errors="replace").decode()


def _defining_module(target: object) -> str:
    """Returns the name of the module of a class, a function or a `functools.partial`."""
    function = getattr(target, "func", target)
    return getattr(function, "__module__", None) or ""


def _user_files(names: Iterable[str | None]) -> list[Path]:
    """Returns the files that are the user's and not a library's, as distinct absolute paths."""
    absolute = (os.path.abspath(name) for name in names if name)  # noqa: PTH100
    return list(dict.fromkeys(Path(name) for name in absolute if is_user_file(name)))


def _is_private(path: Path, root: Path) -> bool:
    """Returns whether the name of a file, or of a folder that it is in, suggests secrets.

    The names of the project's `root` and of the folders above it do not count.
    """
    folders = (folder for folder in path.parents if not root.is_relative_to(folder))
    names = (part.name.lower() for part in (path, *folders))
    return any(
        fnmatch.fnmatchcase(name, pattern) for name in names for pattern in _PRIVATE_PATTERNS
    )


class GitIgnoreRules:
    """Tells which files git would ignore.

    It reads the rules itself, because a copy of a project may have `.gitignore` files and no
    repository in which to ask git.
    """

    def __init__(self) -> None:
        self._rules_for = functools.cache(self._read_rules)
        self.is_ignored = functools.cache(self._is_ignored)

    def _is_ignored(self, path: Path, is_folder: bool = False) -> bool:
        is_repository = is_folder and os.path.lexists(path / ".git")
        if path == path.parent or is_repository:
            return False
        if self.is_ignored(path.parent, True):
            return True
        for folder, rules in self._rules_for(path.parent):
            name = path.relative_to(folder).as_posix() + ("/" if is_folder else "")
            is_matched = rules.check_file(name).include  # None if no rule applies.
            if is_matched is not None:
                return is_matched
        return False

    def _read_rules(self, folder: Path) -> list[tuple[Path, "GitIgnoreSpec"]]:
        """Returns the rules that apply in a folder, as pairs of a base folder and its patterns.

        The rules of the nearest folder come first, because they override those of its parents.
        """
        files = [folder / ".gitignore"]
        inherited = []
        if os.path.lexists(folder / ".git"):
            files = [_global_ignore_file(folder), folder / ".git/info/exclude", *files]
        elif folder != folder.parent:
            inherited = self._rules_for(folder.parent)
        lines = []
        for file in files:
            with contextlib.suppress(OSError):
                lines += file.read_text("utf-8-sig", "replace").splitlines()
        return [(folder, _parse_rules(lines)), *inherited] if lines else inherited


def _global_ignore_file(repository: Path) -> Path:
    """Returns the file with the user's rules for all repositories."""
    output = run_git(repository, "config", "--path", "core.excludesFile") or b""
    configured = os.fsdecode(output).strip()
    default = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git/ignore")
    return Path(configured or default)


def _parse_rules(lines: list[str]) -> "GitIgnoreSpec":
    """Parses the lines of a `.gitignore`, and skips invalid lines, as git does.

    `pathspec` rejects a whole list for one invalid line, so such a list is parsed in halves.
    """
    from pathspec import GitIgnoreSpec

    try:
        return GitIgnoreSpec.from_lines(lines)
    except ValueError:
        if len(lines) == 1:
            return GitIgnoreSpec.from_lines([])
        half = len(lines) // 2
        return _parse_rules(lines[:half]) + _parse_rules(lines[half:])


def run_git(folder: Path, *arguments: str) -> bytes | None:
    """Runs git in a folder, and returns its output, or None if it failed."""
    # Git's optional locks would make the user's own git commands fail in the meantime.
    status, output = run_command(["git", "--no-optional-locks", *arguments], folder)
    return None if status else output


def run_command(command: str | list[str], folder: Path | None = None) -> tuple[int, bytes]:
    """Runs a program, safely from any thread, and returns its exit status and its output.

    A string goes to the shell. A program that is missing or too slow counts as having failed.
    """
    try:
        with _POPEN_LOCK:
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
            output = process.communicate(timeout=_COMMAND_TIMEOUT_SECONDS)[0]
        except subprocess.TimeoutExpired:
            process.kill()
            return 124, b""
    return process.returncode, output
