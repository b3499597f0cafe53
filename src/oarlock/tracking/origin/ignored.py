"""What git ignores. A copy of a project may have its .gitignore files and no repository."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

from oarlock.tracking.origin.commands import git


class Ignored:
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
