"""Implements `oarlock eval`, which evaluates a run's checkpoints as a job separate from the run."""

import logging
import time
from collections.abc import Iterator

from oarlock.checkpoint.manifest import CorruptCheckpoint
from oarlock.checkpoint.reader import open_on_all_ranks
from oarlock.checkpoint.saved_run import SavedRun, StepChoice
from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.settings_checks import check_settings
from oarlock.engine.trainer import Record
from oarlock.inference.loading import choose_step, load_trainer, load_weights_and_task
from oarlock.settings import Settings

log = logging.getLogger(__name__)

_POLL_SECONDS = 1


def evaluate_checkpoints(
    run: SavedRun, settings: Settings, choice: StepChoice, follow: bool
) -> Iterator[Record]:
    """Yields the validation records of the chosen checkpoint. All ranks call this together.

    With `follow`, it goes on to each later checkpoint as the run saves it, up to the run's last
    step. In that mode, a checkpoint that is damaged, or that the run deletes before it is read, is
    skipped with a warning.
    """
    mesh = Mesh(settings)
    with mesh.configure_process():
        with mesh.sync_errors():
            check_settings(settings, mesh.size)
        steps = _follow_steps(run, mesh, choice) if follow else [choose_step(run, mesh, choice)]
        trainer = None
        for step in steps:
            try:
                checkpoint = open_on_all_ranks(run.store, step, mesh)
                if trainer is None:
                    trainer = load_trainer(checkpoint, settings, mesh)
                else:
                    load_weights_and_task(trainer, checkpoint)
            except CorruptCheckpoint as error:
                if not follow:
                    raise
                if step in run.store.steps():
                    log.warning("%s", error)
                else:
                    log.warning("Step %d was pruned before it could be read.", step)
                continue
            yield from trainer.evaluate()
            last_step = settings.steps or checkpoint.metadata["steps"]
            if step >= last_step or "ended_early" in checkpoint.metadata:
                return


def _follow_steps(run: SavedRun, mesh: Mesh, choice: StepChoice) -> Iterator[int]:
    """Yields the chosen or the newest checkpoint's step, and then waits for each later one."""
    if choice is None:  # The run may have no checkpoint yet.
        next_step = max(mesh.run_on_main(run.store.steps), default=0)
    else:
        next_step = choose_step(run, mesh, choice)
    while True:
        pending = [step for step in mesh.run_on_main(run.store.steps) if step >= next_step]
        if pending:
            yield pending[0]
            next_step = pending[0] + 1
        else:
            time.sleep(_POLL_SECONDS)
