"""Implements `oarlock generate`, which calls the task's `generate` method on a trained model."""

from collections.abc import Iterator, Mapping
from typing import Any

from oarlock.checkpoint.saved_run import SavedRun, StepChoice, drop_unused_data
from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.settings_checks import check_settings
from oarlock.engine.trainer import Trainer
from oarlock.errors import InputError, join_names
from oarlock.inference.loading import load_trainer, open_chosen_checkpoint
from oarlock.settings import Settings
from oarlock.settings.blocks import Signature

# Oarlock passes these parameters of a task's `generate` itself. Any others are command-line
# options.
_SUPPLIED_PARAMETERS = ("self", "model", "prompt", "context")


def generate(
    run: SavedRun | None,
    settings: Settings,
    choice: StepChoice,
    prompt: str,
    options: Mapping[str, Any],
) -> Iterator[str | Mapping[str, Any]]:
    """Yields what the task generates: pieces of text, and a dict at the end of each sample.

    All ranks call this together, and get the same items.

    Args:
        run: The run whose weights to use, or None for those of `init_from`.
        settings: The settings of the model and the task.
        choice: Which of the run's checkpoints to use.
        prompt: The text to continue.
        options: More keyword arguments for the task's `generate`, from the command line.
    """
    mesh = Mesh(settings)
    with mesh.configure_process():
        with mesh.sync_errors():
            drop_unused_data(settings, run)
            check_settings(settings, mesh.size)
            # If the task is a class, a wrong option can be reported before the model is loaded.
            task_factory = settings.task.target()
            if isinstance(task_factory, type):
                _validate_options(task_factory, settings.task.name, options)
        if run is None:
            trainer = Trainer(settings, mesh, weights_follow=False)
        else:
            trainer = load_trainer(open_chosen_checkpoint(run, mesh, choice), settings, mesh)
        task = trainer.task.user_task
        arguments = _validate_options(task, settings.task.name, options)
        with trainer.free_model_calls() as context:
            if "context" in Signature(task.generate).parameters:
                arguments["context"] = context
            yield from task.generate(trainer.model.module, prompt, **arguments)


def _validate_options(task: Any, task_name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Checks and converts the options for the `generate` method of a task or of its class."""
    if not callable(getattr(task, "generate", None)):
        raise InputError(f"task: {task_name} has no method generate(model, prompt).")
    signature = Signature(task.generate)
    accepted = [name for name in signature.parameters if name not in _SUPPLIED_PARAMETERS]
    for name in options:
        if name not in accepted:
            raise InputError(
                f"{_as_flag(name)} is not an option of {task_name}.generate, "
                f"which takes {join_names(map(_as_flag, accepted), 30) or 'none'}."
            )
    for name in signature.required():
        if name in accepted and name not in options:
            raise InputError(f"{task_name}.generate needs {_as_flag(name)}.")
    return {
        name: signature.validate(name, value, _as_flag(name)) for name, value in options.items()
    }


def _as_flag(parameter: str) -> str:
    return "--" + parameter.replace("_", "-")
