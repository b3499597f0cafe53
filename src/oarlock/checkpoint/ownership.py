"""Makes a run the owner of its folder and its checkpoint store, without harming another run.

A store records which run folder it belongs to. That keeps two runs from pruning each other's
checkpoints, and keeps `--overwrite` from deleting anything but the run that was in the folder.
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
    """Tells a launcher's automatic restart from a new command.

    A restart repeats the command line, `--overwrite` included, but it must resume the run and not
    delete it again. So the run folder records the id and the attempt number of each launcher.

    Attributes:
        is_restart: Whether a launcher that started this run before has now started it again.
    """

    def __init__(self, folder: RunFolder, mesh: Mesh) -> None:
        self._folder = folder
        self._file = folder.path / ".launchers"
        self._attempts: dict[str, str] = {}
        for rank_attempts in mesh.all_gather_object(launchers.current_attempts()):
            self._attempts |= rank_attempts
        recorded = mesh.run_on_main(self._read) if self._attempts else {}
        self.is_restart = any(
            recorded.get(launcher, attempt) != attempt
            for launcher, attempt in self._attempts.items()
        )
        if self.is_restart:
            # The entries of absent launchers are kept. A host that is missing from this attempt
            # may be the only one in the next, and has to be recognized then.
            self._attempts = recorded | self._attempts

    def _read(self) -> dict[str, str]:
        with contextlib.suppress(OSError):  # Locking the folder will say what is wrong with it.
            return read_json_object(self._file)
        return {}

    def record(self) -> None:
        """Records this attempt in the folder, once the run has taken the folder over."""
        with self._folder.explain_write_errors():
            if self._attempts:
                write_atomically(self._file, json.dumps(self._attempts).encode())
            else:
                self._file.unlink(missing_ok=True)


def check_locations(store: CheckpointStore, folder: RunFolder, settings: Settings) -> None:
    """Refuses a run folder or a `checkpoint.path` whose contents a run might later delete.

    These are a run folder inside a checkpoint, a store inside a subfolder that the run folder
    reserves for other files, and a store that belongs to another run.
    """
    with folder.explain_write_errors():
        refuse_inside_checkpoint(folder.path)
    for reserved in (folder.facts, folder.origin, folder.trackers, folder.scratch):
        if Path(os.path.realpath(store.location)).is_relative_to(os.path.realpath(reserved)):
            raise InputError(
                f"checkpoint.path: {reserved} is for other files of the run. Choose another folder."
            )
    _refuse_store_of_another_run(store, folder, settings)


def _refuse_store_of_another_run(
    store: CheckpointStore, folder: RunFolder, settings: Settings
) -> None:
    """Refuses a store that another run folder owns, unless `resume.accept` allows taking it.

    A run folder that was moved still owns its store. A copy of a run folder does not, as long as
    the original still saves there.
    """
    owner = store.owner()
    location = store.location
    if owner is None or is_same_location(owner, folder.path):
        return
    is_ours = folder.saves_checkpoints_to(location)
    is_ours = is_ours or is_same_location(location, folder.checkpoints)
    is_taken = not is_ours and bool(store.steps())
    with contextlib.suppress(OSError):
        is_taken |= RunFolder(owner).saves_checkpoints_to(location)
    if is_taken and not is_accepted("checkpoint.path", settings.resume.accept):
        raise InputError(
            f"{location} is for the checkpoints of the run in {owner}. Give this run a "
            "checkpoint.path of its own, or take that run over with resume.accept=checkpoint.path."
        )


def take_over_folder(
    folder: RunFolder,
    store: CheckpointStore,
    settings: Settings,
    resumed_at: int | None,
    data_ranks: int,
    overwrite: bool,
) -> None:
    """Readies the run folder and the store for the steps to come. Only the first rank calls this.

    A new run deletes what the folder's previous run wrote. A run that resumes at the step
    `resumed_at` drops the records after that step, because it will make them again.
    """
    check_locations(store, folder, settings)  # Again, because the build may have taken long.
    settings_text = to_yaml(settings)
    is_new_run = resumed_at is None
    with folder.explain_write_errors():
        old_stores = _stores_to_empty(folder, store, settings) if is_new_run else []
        store.claim(str(folder.path))
        folder.written_files.ensure_exists()
        FolderStore(str(folder.scratch)).clear()
        if old_stores:
            folder.update_progress(saved=None)
        for old_store in old_stores:
            for step in old_store.steps():
                old_store.remove(step)
        if is_new_run:
            folder.clear(is_repeat=not overwrite and folder.was_started_with(settings_text))
        store.remove_partial()
        truncate_after(folder.metrics, resumed_at or 0)
        folder.write_settings(
            settings_text, location=store.location, data_ranks=data_ranks, finished=False
        )


def _stores_to_empty(
    folder: RunFolder, store: CheckpointStore, settings: Settings
) -> list[CheckpointStore]:
    """Returns the stores that hold checkpoints of the folder's previous run, for deletion.

    It raises an error if `store` holds another run's checkpoints, or if `init_from` reads from a
    store that would be emptied.
    """
    if store.steps() and not folder.saves_checkpoints_to(store.location):
        raise InputError(
            f"{store.location} has checkpoints, but not of a run in {folder.path}. "
            "--overwrite leaves them alone: delete them, or choose another place."
        )
    if not folder.contains_run():
        return []
    candidates = (store, open_store(folder.checkpoints))
    stores = {candidate.location: candidate for candidate in candidates if candidate.steps()}
    if not stores:
        return []
    init_froms = [settings.init_from]
    init_froms += [companion.init_from for companion in settings.companions.values()]
    for init_from in filter(None, init_froms):
        source = init_from.path
        source_location = SavedRun(source).store.location if SavedRun.exists_at(source) else source
        if any(is_same_location(source_location, location) for location in stores):
            raise InputError(
                f"init_from: --overwrite would delete {source}, the only copy of the starting "
                "weights. Choose another --out, or start from an export."
            )
    return list(stores.values())
