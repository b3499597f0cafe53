"""Builds a run's model and task, and restores their trained state without the optimizer's.

All ranks call each of these functions together.
"""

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


def choose_step(run: SavedRun, mesh: Mesh, choice: StepChoice) -> int:
    """Returns the step of the chosen checkpoint.

    The first rank decides for all, because a live run may save while the ranks are looking.
    """
    return mesh.run_on_main(lambda: run.step(choice))


def open_chosen_checkpoint(run: SavedRun, mesh: Mesh, choice: StepChoice) -> Checkpoint:
    """Opens the same checkpoint on every rank."""
    return open_on_all_ranks(run.store, choose_step(run, mesh, choice), mesh)


def load_trainer(checkpoint: Checkpoint, settings: Settings, mesh: Mesh) -> Trainer:
    """Returns a trainer that has the checkpoint's weights and task state, and no optimizer."""
    has_all_weights = not checkpoint.metadata["left_out"]
    trainer = Trainer(settings, mesh, weights_follow=has_all_weights, saved=checkpoint)
    load_weights_and_task(trainer, checkpoint)
    return trainer


def load_weights_and_task(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """Checks that a checkpoint fits the trainer's model, and restores the weights and the task."""
    mesh = trainer.mesh
    model_state = trainer.model.state
    if checkpoint.metadata["left_out"]:
        check_left_out_weights(checkpoint, model_state.frozen_checksums(mesh))
    for name in trainer.companions.changed_since(checkpoint):
        log.warning("companions.%s does not have the weights that it had in training.", name)
    with mesh.sync_errors(), checkpoint:
        check_same_model(trainer.model.module, checkpoint, trainer.settings)
        if mismatches := model_state.find_mismatches(checkpoint):
            raise InputError(
                f"{checkpoint.location} is not of this model: {'; '.join(mismatches[:5])}."
            )
        kind = choose_weights_kind(checkpoint, trainer.settings.evaluate.weights)
        trainer.evaluated_weights = kind
        # The task's state comes first. It may hold trained weights, where `kind` asks for averages.
        task_state = UserState.of_task(trainer.task.user_task)
        task_state.load_state_dict(task_state.read(checkpoint, None, mesh.device))
        trainer.task_parameters.put_back()
        trainer.task_parameters.restore(checkpoint, kind)
        model_state.restore(checkpoint, None, mesh.device, kind)
    trainer.finished_steps = checkpoint.step
    trainer.steps = checkpoint.metadata["steps"]
