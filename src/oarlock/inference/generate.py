"""Runs the task's `generate` method, on a checkpoint's weights or those of `init_from`."""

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

_SUPPLIED = ("self", "model", "prompt", "context")


def generate(
    run: SavedRun | None,
    settings: Settings,
    choice: StepChoice,
    prompt: str,
    options: Mapping[str, Any],
) -> Iterator[str | Mapping[str, Any]]:
    """Pieces of text, and a record after each sample's. All ranks get the same."""
    mesh = Mesh(settings)
    with mesh.configure_process():
        with mesh.sync_errors():
            drop_unused_data(settings, run)
            check_settings(settings, mesh.size)
            if isinstance(kind := settings.task.target(), type):  # Before the model is loaded.
                _checked(kind, settings.task.name, options)
        if run is None:
            trainer = Trainer(settings, mesh, weights_follow=False)
        else:
            trainer = load_trainer(open_chosen_checkpoint(run, mesh, choice), settings, mesh)
        task = trainer.task.user_task
        passes = trainer.forward_backward
        options = _checked(task, settings.task.name, options)
        if "context" in Signature(task.generate).parameters:
            options["context"] = passes.make_context(trainer.finished_steps, "predict", range(1))
        keyed = passes.keyed_randomness("predict", range(1), is_whole=True)
        with trainer.eval_mode(), keyed, passes.autocast():
            yield from task.generate(trainer.model.module, prompt, **options)


def _checked(task: Any, name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    if not callable(getattr(task, "generate", None)):
        raise InputError(f"task: {name} has no method generate(model, prompt).")
    signature = Signature(task.generate)
    known = [parameter for parameter in signature.parameters if parameter not in _SUPPLIED]
    for option in options:
        if option not in known:
            raise InputError(
                f"{_flag(option)} is not an option of {name}.generate, "
                f"which takes {join_names(map(_flag, known), 30) or 'none'}."
            )
    if missing := [n for n in signature.required() if n in known and n not in options]:
        raise InputError(f"{name}.generate needs {_flag(missing[0])}.")
    return {n: signature.validate(n, value, _flag(n)) for n, value in options.items()}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
