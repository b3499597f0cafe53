"""Makes the run folder and the store ready for the steps to come. The first rank does this."""

from pathlib import Path

from oarlock.checkpoint.storage import Store, open_store
from oarlock.errors import InputError
from oarlock.settings import Settings, to_yaml
from oarlock.tracking.folder import RunFolder


def take_over(
    folder: RunFolder,
    store: Store,
    settings: Settings,
    resumed_at: int | None,
    data_ranks: int,
    anew: bool,
) -> None:
    store.check_writable()
    text = to_yaml(settings)
    if resumed_at is None:
        _delete_earlier_checkpoints(folder, store, settings)
        folder.clear(is_repeat=not anew and folder.has_settings(text))
    store.sweep()
    folder.cut_records_after(resumed_at or 0)
    folder.write_settings(text)
    folder.note_progress(location=store.location, data_ranks=data_ranks, finished=False)


def _delete_earlier_checkpoints(folder: RunFolder, store: Store, settings: Settings) -> None:
    if store.steps() and not folder.saves_to(store.location):
        raise InputError(
            f"{store.location} has checkpoints, but not of a run in {folder.path}. "
            "--overwrite leaves them alone: delete them, or choose another place."
        )
    if folder.holds_a_run():
        stores = {s.location: s for s in (store, open_store(folder.checkpoints)) if s.steps()}
        starts = [settings.init_from, *(given.init_from for given in settings.companions.values())]
        for source in (Path(start.path) for start in starts if start and stores):
            if source == folder.path or any(map(source.is_relative_to, stores)):
                raise InputError(
                    f"init_from: --overwrite would delete {source}, the only copy of the starting "
                    "weights. Choose another --out, or start from an export."
                )
        folder.note_progress(saved=None)
        for each in stores.values():
            for step in each.steps():
                each.remove(step)
