"""Gives a run's model and task their trained state, without an optimizer."""

import logging

from oarlock.checkpoint.reader import Checkpoint, open_together
from oarlock.checkpoint.weights import chosen_weights
from oarlock.engine.keeping.run_state import read_objects, stateful_objects
from oarlock.engine.stored.model_state import check_left_out, check_same_model
from oarlock.engine.stored.saved_run import Choice, SavedRun
from oarlock.engine.training.trainer import Trainer
from oarlock.errors import InputError
from oarlock.mesh import Mesh
from oarlock.settings import Settings

log = logging.getLogger(__name__)


def chosen(run: SavedRun, mesh: Mesh, choice: Choice) -> Checkpoint:
    """One rank chooses, because a live run may save between two ranks' looks."""
    return open_together(run.store, mesh.on_main(lambda: run.step(choice)), mesh)


def trainer_at(checkpoint: Checkpoint, settings: Settings, mesh: Mesh) -> Trainer:
    trainer = Trainer(
        settings, mesh, weights_follow=not checkpoint.run["left_out"], saved=checkpoint
    )
    load_for_use(trainer, checkpoint)
    return trainer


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
