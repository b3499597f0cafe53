"""Records the files that trackers make, in a folder where the user may keep some too."""

import contextlib
import os
from collections.abc import Iterator

from oarlock.tracking.folder import RunFolder
from oarlock.tracking.written import files_in


class Belongings:
    """A tracker's are those that appear during its calls, and new ones in its own folders."""

    def __init__(self, folder: RunFolder) -> None:
        self._home = folder.trackers
        self._written = folder.written
        self._own = {path for path in self._written.paths() if path.parent == self._home}
        self._known = {file for path in self._own for file in files_in(path)}

    @contextlib.contextmanager
    def watching(self, deeply: bool) -> Iterator[None]:
        before = set(os.listdir(self._home))
        try:
            yield
        finally:
            new = {self._home / name for name in os.listdir(self._home) if name not in before}
            self._own |= new
            for path in self._own if deeply else set(new):
                new |= set(files_in(path)) - self._known
            self._known |= new
            self._written.add(*sorted(new))
