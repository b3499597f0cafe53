"""Makes the run folder and the store ready for the steps to come. The first rank does this."""

from oarlock.checkpoint.storage import FolderStore, Store, open_store
from oarlock.engine.keeping.ownership import check_places
from oarlock.engine.stored.saved_run import SavedRun
from oarlock.errors import InputError
from oarlock.settings import Settings, to_yaml
from oarlock.system.places import is_same_place
from oarlock.tracking.folder import RunFolder
from oarlock.tracking.records import cut_after


def take_over(
    folder: RunFolder,
    store: Store,
    settings: Settings,
    resumed_at: int | None,
    data_ranks: int,
    anew: bool,
) -> None:
    check_places(store, folder, settings)  # Again, because the build may have taken long.
    text = to_yaml(settings)
    with folder.writing():
        earlier = [] if resumed_at is not None else _to_empty(folder, store, settings)
        store.claim(str(folder.path))
        folder.written.begin()
        FolderStore(str(folder.scratch)).clear()
        if earlier:
            folder.note_progress(saved=None)
        for each in earlier:
            for step in each.steps():
                each.remove(step)
        if resumed_at is None:
            folder.clear(is_repeat=not anew and folder.has_settings(text))
        store.sweep()
        cut_after(folder.metrics, resumed_at or 0)
        folder.write_settings(text, location=store.location, data_ranks=data_ranks, finished=False)


def _to_empty(folder: RunFolder, store: Store, settings: Settings) -> list[Store]:
    """Those that have checkpoints of the run that was in the folder."""
    if store.steps() and not folder.saves_to(store.location):
        raise InputError(
            f"{store.location} has checkpoints, but not of a run in {folder.path}. "
            "--overwrite leaves them alone: delete them, or choose another place."
        )
    if not folder.holds_a_run():
        return []
    stores = {s.location: s for s in (store, open_store(folder.checkpoints)) if s.steps()}
    starts = [settings.init_from, *(given.init_from for given in settings.companions.values())]
    for source in (start.path for start in starts if start and stores):
        theirs = SavedRun(source).store.location if SavedRun.is_at(source) else source
        if any(is_same_place(theirs, location) for location in stores):
            raise InputError(
                f"init_from: --overwrite would delete {source}, the only copy of the starting "
                "weights. Choose another --out, or start from an export."
            )
    return list(stores.values())
