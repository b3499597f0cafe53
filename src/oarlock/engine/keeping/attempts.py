"""Tells a launcher's restart from a new command, so that `overwrite` deletes a run only once."""

import contextlib
import json

from oarlock.mesh import Mesh
from oarlock.system import launchers
from oarlock.system.durable import write_whole
from oarlock.system.notes import read_note
from oarlock.tracking.folder import RunFolder


class Attempt:
    def __init__(self, folder: RunFolder, mesh: Mesh) -> None:
        self._folder = folder
        self._file, self._names = folder.path / ".launchers", dict[str, str]()
        for theirs in mesh.gather(launchers.attempts()):
            self._names |= theirs
        noted = mesh.on_main(self._noted) if self._names else {}
        self.is_restart = any(noted.get(key, name) != name for key, name in self._names.items())
        if self.is_restart:  # A host that is away now may be the only one here next time.
            self._names = noted | self._names

    def _noted(self) -> dict[str, str]:
        with contextlib.suppress(OSError):  # Claiming the folder will say what is wrong with it.
            return read_note(self._file)
        return {}

    def note(self) -> None:
        """Once the folder is this run's."""
        with self._folder.writing():
            if self._names:
                write_whole(self._file, json.dumps(self._names).encode())
            else:
                self._file.unlink(missing_ok=True)
