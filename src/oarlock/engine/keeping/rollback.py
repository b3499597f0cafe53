"""Takes a live run back to a checkpoint, and records how to repeat what the guard decided."""

import logging

from oarlock.checkpoint.manifest import Damaged
from oarlock.checkpoint.reader import Checkpoint, open_together
from oarlock.checkpoint.storage import Store
from oarlock.engine.keeping.run_state import RunState
from oarlock.engine.training.trainer import Trainer
from oarlock.errors import Diverged
from oarlock.settings import Settings
from oarlock.settings.reading.syntax import dump_yaml
from oarlock.system.durable import write_whole
from oarlock.tracking.folder import RunFolder

log = logging.getLogger(__name__)

_MARK = b"# Repeats this run, with the decisions of its guard.\n"


def restore_before(first: int, trainer: Trainer, state: RunState, store: Store) -> Checkpoint:
    """Which checkpoint it is changes nothing: the steps up to `first` come out as they did."""
    mesh = trainer.mesh
    for step in reversed([step for step in mesh.on_main(store.steps) if step < first]):
        try:
            checkpoint = open_together(store, step, mesh)
            trainer.forget()
            state.restore(checkpoint)
            return checkpoint
        except Damaged as error:
            log.warning("%s", error)
    raise Diverged(
        f"guard.rollback: the run has to go back to before step {first}, but {store.location} has "
        "no whole checkpoint that early. Lower guard.rollback, or take it out."
    )


def write_repeat(folder: RunFolder, settings: Settings, decided: set[int]) -> None:
    """Settings that make the same decisions, even where rounding would tip one."""
    file = folder.path / "repeat.yaml"
    if file.exists() and not file.read_bytes().startswith(_MARK):
        if decided:
            log.warning("%s is not the run's, so events.jsonl alone has the decisions.", file)
        return
    if not decided:
        file.unlink(missing_ok=True)
        return
    given = settings.guard
    guard = type(given)(
        most_skipped=given.most_skipped, pass_over=sorted({*given.pass_over, *decided})
    )
    tree = {"extends": folder.settings.name, "guard": guard.model_dump()}
    write_whole(file, _MARK + dump_yaml(tree).encode())
