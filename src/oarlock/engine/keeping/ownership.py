"""Keeps a run from saving where it, or another run, would delete what is saved."""

import contextlib
import os
from pathlib import Path

from oarlock.checkpoint.storage import Store, refuse_inside_checkpoint
from oarlock.engine.stored.changes import is_accepted
from oarlock.errors import InputError
from oarlock.settings import Settings
from oarlock.system.places import is_same_place
from oarlock.tracking.folder import RunFolder


def check_places(store: Store, folder: RunFolder, settings: Settings) -> None:
    with folder.writing():
        refuse_inside_checkpoint(folder.path)
    for own in (folder.facts, folder.origin, folder.trackers, folder.scratch):
        if Path(os.path.realpath(store.location)).is_relative_to(os.path.realpath(own)):
            raise InputError(
                f"checkpoint.path: {own} is for other files of the run. Choose another folder."
            )
    _refuse_anothers(store, folder, settings)


def _refuse_anothers(store: Store, folder: RunFolder, settings: Settings) -> None:
    """A run folder that was moved still owns its checkpoints. A copy of it does not."""
    owner, place = store.owner(), store.location
    if owner is None or is_same_place(owner, folder.path):
        return
    is_ours = folder.saves_to(place) or is_same_place(place, folder.checkpoints)
    is_anothers = not is_ours and bool(store.steps())
    with contextlib.suppress(OSError):
        is_anothers |= RunFolder(owner).saves_to(place)
    if is_anothers and not is_accepted("checkpoint.path", settings.resume.accept):
        raise InputError(
            f"{place} is for the checkpoints of the run in {owner}. Give this run a "
            "checkpoint.path of its own, or take that run over with resume.accept=checkpoint.path."
        )
