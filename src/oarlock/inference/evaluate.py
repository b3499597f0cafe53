"""Evaluates a run's checkpoints, apart from the run."""

import functools
import logging
import time
from collections.abc import Iterator
from typing import Any

from oarlock.checkpoint.manifest import CorruptCheckpoint
from oarlock.checkpoint.reader import open_on_all_ranks
from oarlock.checkpoint.saved_run import SavedRun, StepChoice
from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.settings_checks import check_settings
from oarlock.inference.loading import load_trainer, load_weights_and_task
from oarlock.settings import Settings

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 1


def evaluate_checkpoints(
    run: SavedRun, settings: Settings, choice: StepChoice, follow: bool
) -> Iterator[dict[str, Any]]:
    """The chosen checkpoint's record, or with `follow` the newest's and those of all after it."""
    mesh = Mesh(settings)
    with mesh.configure_process():
        with mesh.sync_errors():
            check_settings(settings, mesh.size)
        trainer = None
        steps = (
            _following(run, mesh, choice)
            if follow
            else [mesh.run_on_main(lambda: run.step(choice))]
        )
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
                is_gone = step not in run.store.steps()
                log.warning(
                    "%s", f"Step {step} was pruned before it could be read." if is_gone else error
                )
                continue
            yield trainer.evaluate()
            if step >= (settings.steps or checkpoint.metadata["steps"]):
                return


def _following(run: SavedRun, mesh: Mesh, choice: StepChoice) -> Iterator[int]:
    look = functools.partial(mesh.run_on_main, run.store.steps)
    start = max(look(), default=0) if choice is None else mesh.run_on_main(lambda: run.step(choice))
    while True:
        if later := [step for step in look() if step >= start]:
            yield later[0]
            start = later[0] + 1
        else:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
