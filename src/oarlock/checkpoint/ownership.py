"""Tells a launcher's restart from a new command, so that `overwrite` deletes a run only once.

Keeps a run from saving where it, or another run, would delete what is saved.

Makes the run folder and the store ready for the steps to come. The first rank does this.
"""

import contextlib
import json
import os
from pathlib import Path

from oarlock.checkpoint.saved_run import SavedRun
from oarlock.checkpoint.settings_changes import is_accepted
from oarlock.checkpoint.storage import (
    CheckpointStore,
    FolderStore,
    open_store,
    refuse_inside_checkpoint,
)
from oarlock.distributed import launchers
from oarlock.distributed.mesh import Mesh
from oarlock.errors import InputError
from oarlock.io.atomic import write_atomically
from oarlock.io.files import is_same_location, read_json_object
from oarlock.settings import Settings, to_yaml
from oarlock.tracking.metrics_file import truncate_after
from oarlock.tracking.run_folder import RunFolder


class LaunchAttempt:
    def __init__(self, folder: RunFolder, mesh: Mesh) -> None:
        self._folder = folder
        self._file = folder.path / ".launchers"
        self._names = dict[str, str]()
        for theirs in mesh.all_gather_object(launchers.current_attempts()):
            self._names |= theirs
        noted = mesh.run_on_main(self._noted) if self._names else {}
        self.is_restart = any(noted.get(key, name) != name for key, name in self._names.items())
        if self.is_restart:  # A host that is away now may be the only one here next time.
            self._names = noted | self._names

    def _noted(self) -> dict[str, str]:
        with contextlib.suppress(OSError):  # Claiming the folder will say what is wrong with it.
            return read_json_object(self._file)
        return {}

    def note(self) -> None:
        """Once the folder is this run's."""
        with self._folder.explain_write_errors():
            if self._names:
                write_atomically(self._file, json.dumps(self._names).encode())
            else:
                self._file.unlink(missing_ok=True)


def check_places(store: CheckpointStore, folder: RunFolder, settings: Settings) -> None:
    with folder.explain_write_errors():
        refuse_inside_checkpoint(folder.path)
    for own in (folder.facts, folder.origin, folder.trackers, folder.scratch):
        if Path(os.path.realpath(store.location)).is_relative_to(os.path.realpath(own)):
            raise InputError(
                f"checkpoint.path: {own} is for other files of the run. Choose another folder."
            )
    _refuse_anothers(store, folder, settings)


def _refuse_anothers(store: CheckpointStore, folder: RunFolder, settings: Settings) -> None:
    """A run folder that was moved still owns its checkpoints. A copy of it does not."""
    owner = store.owner()
    place = store.location
    if owner is None or is_same_location(owner, folder.path):
        return
    is_ours = folder.saves_checkpoints_to(place) or is_same_location(place, folder.checkpoints)
    is_anothers = not is_ours and bool(store.steps())
    with contextlib.suppress(OSError):
        is_anothers |= RunFolder(owner).saves_checkpoints_to(place)
    if is_anothers and not is_accepted("checkpoint.path", settings.resume.accept):
        raise InputError(
            f"{place} is for the checkpoints of the run in {owner}. Give this run a "
            "checkpoint.path of its own, or take that run over with resume.accept=checkpoint.path."
        )


def take_over(
    folder: RunFolder,
    store: CheckpointStore,
    settings: Settings,
    resumed_at: int | None,
    data_ranks: int,
    anew: bool,
) -> None:
    check_places(store, folder, settings)  # Again, because the build may have taken long.
    text = to_yaml(settings)
    with folder.explain_write_errors():
        earlier = [] if resumed_at is not None else _to_empty(folder, store, settings)
        store.claim(str(folder.path))
        folder.written_files.ensure_exists()
        FolderStore(str(folder.scratch)).clear()
        if earlier:
            folder.update_progress(saved=None)
        for each in earlier:
            for step in each.steps():
                each.remove(step)
        if resumed_at is None:
            folder.clear(is_repeat=not anew and folder.was_started_with(text))
        store.remove_partial()
        truncate_after(folder.metrics, resumed_at or 0)
        folder.write_settings(text, location=store.location, data_ranks=data_ranks, finished=False)


def _to_empty(
    folder: RunFolder, store: CheckpointStore, settings: Settings
) -> list[CheckpointStore]:
    """Those that have checkpoints of the run that was in the folder."""
    if store.steps() and not folder.saves_checkpoints_to(store.location):
        raise InputError(
            f"{store.location} has checkpoints, but not of a run in {folder.path}. "
            "--overwrite leaves them alone: delete them, or choose another place."
        )
    if not folder.contains_run():
        return []
    stores = {s.location: s for s in (store, open_store(folder.checkpoints)) if s.steps()}
    starts = [settings.init_from, *(given.init_from for given in settings.companions.values())]
    for source in (start.path for start in starts if start and stores):
        theirs = SavedRun(source).store.location if SavedRun.is_at(source) else source
        if any(is_same_location(theirs, location) for location in stores):
            raise InputError(
                f"init_from: --overwrite would delete {source}, the only copy of the starting "
                "weights. Choose another --out, or start from an export."
            )
    return list(stores.values())
