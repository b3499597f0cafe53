"""Evaluates a run's checkpoints, apart from the run."""

import functools
import logging
import time
from collections.abc import Iterator
from typing import Any

from oarlock.checkpoint.manifest import Damaged
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.weights import chosen_weights
from oarlock.engine.building.checks import check_settings
from oarlock.engine.keeping.run_state import read_objects, stateful_objects
from oarlock.engine.stored.model_state import check_left_out, check_same_model
from oarlock.engine.stored.saved_run import Choice, SavedRun
from oarlock.engine.training.trainer import Trainer
from oarlock.errors import InputError
from oarlock.mesh import Mesh
from oarlock.settings import Settings

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 1


def load_for_use(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """The weights and the task's state. The optimizer's is not read."""
    mesh, state = trainer.mesh, trainer.model.state
    if checkpoint.run["left_out"]:
        check_left_out(checkpoint, state.frozen_checksums(mesh))
    for name in trainer.companions.changed_since(checkpoint):
        log.warning("companions.%s does not have the weights that it had in training.", name)
    with mesh.together(), checkpoint:
        check_same_model(trainer.model.module, checkpoint, trainer.settings)
        if problems := state.problems(checkpoint):
            raise InputError(
                f"{checkpoint.location} is not of this model: {'; '.join(problems[:5])}."
            )
        trainer.measured = chosen_weights(checkpoint, trainer.settings.evaluate.weights)
        state.restore(checkpoint, None, mesh.device, trainer.measured)
        task = {k: item for k, item in stateful_objects(trainer, {}).items() if k == "task"}
        read_objects(task, checkpoint, None, mesh.device)()
    trainer.finished_steps, trainer.steps = checkpoint.step, checkpoint.run["steps"]


def evaluations(
    run: SavedRun, settings: Settings, choice: Choice, follow: bool
) -> Iterator[dict[str, Any]]:
    """The chosen checkpoint's record, or with `follow` the newest's and those of all after it."""
    mesh = Mesh(settings)
    with mesh.tuned():
        with mesh.together():
            check_settings(settings, mesh.size)
        trainer = None
        for step in _following(run, mesh, choice) if follow else [_chosen(run, mesh, choice)]:
            try:
                with mesh.together():
                    checkpoint = Checkpoint(run.store, step)
                trainer = trainer or Trainer(settings, mesh, not checkpoint.run["left_out"])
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


def _chosen(run: SavedRun, mesh: Mesh, choice: Choice) -> int:
    """One rank looks, because a live run may save between two ranks' looks."""
    return mesh.on_main(lambda: run.open(choice).step)


def _following(run: SavedRun, mesh: Mesh, choice: Choice) -> Iterator[int]:
    look = functools.partial(mesh.on_main, run.store.steps)
    start = _chosen(run, mesh, choice) if choice is not None else max(look(), default=0)
    while True:
        if later := [step for step in look() if step >= start]:
            yield later[0]
            start = later[0] + 1
        else:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
