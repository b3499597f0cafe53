"""Evaluates a run's checkpoints, apart from the run."""

import functools
import logging
import time
from collections.abc import Iterator
from typing import Any

from oarlock.checkpoint.manifest import Damaged
from oarlock.checkpoint.reader import open_together
from oarlock.engine.building.checks import check_settings
from oarlock.engine.inference.loading import load_for_use, trainer_at
from oarlock.engine.stored.saved_run import Choice, SavedRun
from oarlock.mesh import Mesh
from oarlock.settings import Settings

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 1


def evaluations(
    run: SavedRun, settings: Settings, choice: Choice, follow: bool
) -> Iterator[dict[str, Any]]:
    """The chosen checkpoint's record, or with `follow` the newest's and those of all after it."""
    mesh = Mesh(settings)
    with mesh.tuned():
        with mesh.together():
            check_settings(settings, mesh.size)
        trainer = None
        steps = (
            _following(run, mesh, choice) if follow else [mesh.on_main(lambda: run.step(choice))]
        )
        for step in steps:
            try:
                checkpoint = open_together(run.store, step, mesh)
                if trainer is None:
                    trainer = trainer_at(checkpoint, settings, mesh)
                else:
                    load_for_use(trainer, checkpoint)
            except Damaged as error:
                if not follow:
                    raise
                is_gone = step not in run.store.steps()
                log.warning(
                    "%s", f"Step {step} was pruned before it could be read." if is_gone else error
                )
                continue
            yield trainer.evaluate()
            if step >= (settings.steps or checkpoint.run["steps"]):
                return


def _following(run: SavedRun, mesh: Mesh, choice: Choice) -> Iterator[int]:
    look = functools.partial(mesh.on_main, run.store.steps)
    start = max(look(), default=0) if choice is None else mesh.on_main(lambda: run.step(choice))
    while True:
        if later := [step for step in look() if step >= start]:
            yield later[0]
            start = later[0] + 1
        else:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
