"""Tells a launcher's restart from a new command, so that `overwrite` deletes a run only once."""

import json

from oarlock import launchers
from oarlock.durable import write_whole
from oarlock.mesh import Mesh
from oarlock.tracking.folder import RunFolder


class Attempt:
    def __init__(self, folder: RunFolder, mesh: Mesh) -> None:
        self._file, self._names = folder.path / ".launchers", dict[str, str]()
        for theirs in mesh.gather(launchers.attempts()):
            self._names |= theirs
        self.is_restart = bool(self._names) and mesh.on_main(self._has_been_here)

    def _has_been_here(self) -> bool:
        try:
            noted = dict(json.loads(self._file.read_bytes()))
        except (OSError, ValueError, TypeError):
            return False
        return any(noted.get(launcher, name) != name for launcher, name in self._names.items())

    def note(self) -> None:
        """Once the folder is this run's."""
        if self._names:
            write_whole(self._file, json.dumps(self._names).encode())
        else:
            self._file.unlink(missing_ok=True)
