"""Gives a run's model and task their trained state, without an optimizer."""

import logging

from oarlock.checkpoint.model_state import check_left_out_weights, check_same_model
from oarlock.checkpoint.reader import Checkpoint, open_on_all_ranks
from oarlock.checkpoint.saved_run import SavedRun, StepChoice
from oarlock.checkpoint.user_state import UserState
from oarlock.checkpoint.weights.sources import choose_weights_kind
from oarlock.distributed.mesh import Mesh
from oarlock.engine.trainer import Trainer
from oarlock.errors import InputError
from oarlock.settings import Settings

log = logging.getLogger(__name__)


def open_chosen_checkpoint(run: SavedRun, mesh: Mesh, choice: StepChoice) -> Checkpoint:
    """One rank chooses, because a live run may save between two ranks' looks."""
    return open_on_all_ranks(run.store, mesh.run_on_main(lambda: run.step(choice)), mesh)


def load_trainer(checkpoint: Checkpoint, settings: Settings, mesh: Mesh) -> Trainer:
    trainer = Trainer(
        settings, mesh, weights_follow=not checkpoint.metadata["left_out"], saved=checkpoint
    )
    load_weights_and_task(trainer, checkpoint)
    return trainer


def load_weights_and_task(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """The weights and the task's state. The optimizer's is not read."""
    mesh = trainer.mesh
    state = trainer.model.state
    if checkpoint.metadata["left_out"]:
        check_left_out_weights(checkpoint, state.frozen_checksums(mesh))
    for name in trainer.companions.changed_since(checkpoint):
        log.warning("companions.%s does not have the weights that it had in training.", name)
    with mesh.sync_errors(), checkpoint:
        check_same_model(trainer.model.module, checkpoint, trainer.settings)
        if problems := state.find_mismatches(checkpoint):
            raise InputError(
                f"{checkpoint.location} is not of this model: {'; '.join(problems[:5])}."
            )
        trainer.evaluated_weights = choose_weights_kind(
            checkpoint, trainer.settings.evaluate.weights
        )
        state.restore(checkpoint, None, mesh.device, trainer.evaluated_weights)
        task_state = UserState.of_task(trainer.task.user_task)
        task_state.load_state_dict(task_state.read(checkpoint, None, mesh.device))
    trainer.finished_steps = checkpoint.step
    trainer.steps = checkpoint.metadata["steps"]
