"""Checks everything in the settings that can be checked without building the data or the model.

The schema has checked each value by itself. These checks need more than that: the number of ranks,
the signatures of the classes that `type` blocks name, or PyTorch.
"""

import logging
import re
from typing import Any

import torch

from oarlock.distributed.layout import Layout
from oarlock.engine.building.batching import make_batch_split
from oarlock.engine.building.gradient_changes import is_gradient_function
from oarlock.errors import InputError, join_names, suggest
from oarlock.optim import lr_scheduler
from oarlock.optim.torch_optimizer import create_optimizer
from oarlock.optim.validation_history import metric_key
from oarlock.parallel.pipeline.schedules import PipelineSchedule
from oarlock.secrets import secrets_in_environment
from oarlock.settings import Settings, TypeBlock, flatten, registry, schema, to_data
from oarlock.settings.blocks import Signature
from oarlock.settings.ds_config import fit_batch_to_ranks

log = logging.getLogger(__name__)

# The blocks that may name a plain function, and how many inputs the engine passes to each.
_FUNCTION_INPUTS = {"task": 2, "data.collate": 1}
_OPTIMIZER_KEY = re.compile(r"(updates\.[^.]+\.)?optimizer|parameter_groups\.\d+")
_SECRET_ARGUMENT = re.compile(r"^key$|(api_?key|token|secret|password)$", re.IGNORECASE)


def check_settings(settings: Settings, ranks: int) -> None:
    """Raises an `InputError` if the settings cannot run on this many ranks.

    It also imports the user's files, and completes the arguments of each `type` block in place. So
    it has to be called before anything is built from the settings.
    """
    _check_no_secrets(settings)
    layout = Layout.fit(settings.mesh, ranks)
    if settings.ds_config is not None:
        fit_batch_to_ranks(settings, layout.data_ranks)
        log.info("%s", settings.ds_config)
    if settings.batch.tokens is None:
        make_batch_split(settings, layout)
    if layout.pipeline > 1:
        _check_pipeline(settings, layout.pipeline)
    _check_settings_have_effect(settings)
    for key, value in (("batch.micro", settings.batch.micro), ("recompute", settings.recompute)):
        if value == "auto" and not settings.layout_independent:
            raise InputError(
                f"{key}: auto repeats a step that has run out of memory, which would change the "
                "result with 'layout_independent: false'. Give it a value, or remove that line."
            )
    for source in settings.imports:
        registry.import_source(source, "imports")
    # Blocks that name a file come first, because the file may register names that others use.
    blocks = sorted(settings.type_blocks(), key=lambda entry: ":" not in str(entry[1].type))
    for _, block in blocks:
        block.target()
    _pass_data_path(settings, [block for _, block in blocks])
    dropped = [name for key, block in blocks for name in _check_block(key, block)]
    if dropped:
        log.info("Left out, because the new type does not take them: %s", join_names(dropped, 20))
    _check_parameter_groups(settings)


def _check_no_secrets(settings: Settings) -> None:
    """Refuses settings that hold an API key, without showing the key in the message.

    Settings are written into the run folder and its checkpoints.
    """
    advice = "Settings are written to files, so a tracker reads its key from the environment"
    for number, block in enumerate(settings.log.trackers):
        for name in block.arguments:
            if _SECRET_ARGUMENT.search(name):
                raise InputError(f"log.trackers.{number}.{name}: {advice}, as from WANDB_API_KEY.")
    for name, secret in secrets_in_environment().items():
        for key, value in flatten(to_data(settings)).items():
            if (name == "WANDB_API_KEY" or key == "log.trackers") and secret in str(value):
                raise InputError(f"{key} holds the value of {name}. {advice} itself.")


def _check_pipeline(settings: Settings, degree: int) -> None:
    """Refuses the features that cannot be combined with the pipeline."""
    config = settings.pipeline
    if settings.compile and PipelineSchedule.from_settings(config, degree).defers_weights:
        raise InputError(
            f"compile: pipeline.schedule={config.schedule} splits the backward pass in "
            "two, which compiled code cannot do. Use interleaved_1f1b, or compile=false."
        )


def _check_settings_have_effect(settings: Settings) -> None:
    """Refuses a setting that would do nothing, such as `loss_scale` without `precision=fp16`."""
    has_validation = settings.data.validation is not None
    best_metric = settings.checkpoint.keep_lowest or settings.checkpoint.keep_highest
    problems = []
    if best_metric is not None and not has_validation:
        problems.append("checkpoint: keeping the best needs data.validation.")
    if settings.stop is not None and not has_validation:
        problems.append("stop needs data.validation.")
    if isinstance(settings.data.validation, dict) and len(settings.data.validation) > 1:
        choices = " or ".join(f"{name}/loss" for name in settings.data.validation)
        watched = {"checkpoint": best_metric, "stop": settings.stop and settings.stop.metric}
        for key, metric in watched.items():
            if metric_key(metric or "") == "loss":
                problems.append(f"{key}: say which validation set's loss is meant: {choices}.")
    for number, group in enumerate(settings.parameter_groups):
        if group.thaw and settings.steps and group.thaw > settings.steps:
            log.warning("parameter_groups.%d thaws after the run's last step.", number)
    if settings.precision != "fp16" and settings.loss_scale != schema.LossScaleConfig():
        problems.append("loss_scale has no effect unless precision is fp16.")
    if settings.evaluate.weights == "ema" and settings.ema is None:
        problems.append(
            "evaluate.weights=ema needs an average to be kept, as with ema.decay=0.999."
        )
    if settings.evaluate.samples is not None and not has_validation:
        problems.append("evaluate.samples has no effect without data.validation.")
    if problems:
        raise InputError("\n".join(problems))


def _pass_data_path(settings: Settings, blocks: list[TypeBlock]) -> None:
    """Gives `data.path` to each dataset that has a `path` parameter and no value for it.

    It raises an error if the path then appears in the arguments of none of the `blocks`.
    """
    path = settings.data.path
    if not path:
        return
    for block in (
        settings.data.train,
        *settings.data.validation_sets.values(),
        settings.data.predict,
    ):
        if block is None or not block.is_factory():
            continue
        takes_path = "path" in Signature(block.target()).parameters
        if takes_path and block.arguments.get("path") is None:
            block.arguments["path"] = path
            block.implied.add("path")
    # The pattern matches the path itself or a file below it, also within the text of a list.
    mention = re.compile(re.escape(str(path)) + r"(?![^/'])")
    values = (value for block in blocks for value in block.arguments.values())
    if not any(mention.search(str(value)) for value in values):
        raise InputError(
            f"data.path: nothing reads {path}. It goes to datasets that take a 'path' and are "
            "given none, and to arguments that say ${data.path}."
        )


def _check_block(key: str, block: TypeBlock) -> list[str]:
    """Checks a block's arguments against the signature of what it names.

    Returns the keys of the arguments that were dropped, because they were meant for a type that a
    later file or override has replaced.
    """
    if key == "task" and block.is_function_of(1) and not block.arguments:
        _check_task_function(block)
    if key in _FUNCTION_INPUTS and block.is_function_of(_FUNCTION_INPUTS[key]):
        return block.check(_FUNCTION_INPUTS[key], ["context"])
    if key == "change_gradients" and is_gradient_function(block):
        return block.check(1, ["weights", "context"])
    if key == "data.weights":
        return block.check(0, ["dataset"])
    if _OPTIMIZER_KEY.fullmatch(key) and block.target() is torch.optim.SparseAdam:
        raise InputError(
            f"{key}: SparseAdam needs sparse gradients, and a run makes them dense. Use adam, "
            "and oarlock.nn.Table for the embeddings: their rows then get its sparse form."
        )
    if key.endswith("schedule") and lr_scheduler.takes_optimizer(block):
        return block.check(1, lr_scheduler.missing_length_arguments(block))
    return block.check(1 if _OPTIMIZER_KEY.fullmatch(key) else 0)


def _check_task_function(block: TypeBlock) -> None:
    """Refuses a plain function that cannot be called as `task(output, batch)`."""
    required = [name for name in Signature(block.target()).required() if name != "context"]
    if len(required) == 2:
        return
    message = f"task: {block.name} takes ({', '.join(required)}), but a task takes (output, batch)."
    if len(required) > 2:
        message += " Give the others in its block, or unpack them from the batch."
    raise InputError(message)


def _check_parameter_groups(settings: Settings) -> None:
    """Tries the optimizer and the schedule of each parameter group on a dummy parameter.

    An optimizer's constructor checks its own arguments, but not the options of its parameter
    groups. So a separate optimizer is constructed for each parameter group, with that group's
    options as its arguments.
    """
    shared = [each.optimizer for each in settings.of_updates().values()]
    for own in settings.of_updates().values():
        _try_optimizer(own.optimizer, {}, own.optimizer.key, own.schedule, settings.steps)
    for number, group in enumerate(settings.parameter_groups):
        key = f"parameter_groups.{number}"
        options = group.model_extra or {}
        block = group.own_optimizer(key)
        if block is not None:
            _check_block(key, block)
            options.update(block.arguments)
        else:
            takers = (each for each in shared if all(map(Signature(each.target()).takes, options)))
            block = next(takers, shared[0])
        _try_optimizer(block, options, key, group.schedule, settings.steps)


def _try_optimizer(
    block: TypeBlock,
    options: dict[str, Any],
    key: str,
    schedule: TypeBlock | None,
    steps: int | None,
) -> None:
    """Builds an optimizer with a group's `options`, which it converts in place, and a schedule."""
    optimizer_class = block.target()
    if not isinstance(optimizer_class, type) or "${facts." in str(block.arguments):
        return
    signature = Signature(optimizer_class)
    for name, value in options.items():
        if not signature.takes(name):
            known = [*schema.ParameterGroupConfig.model_fields, *list(signature.parameters)[1:]]
            hint = suggest(name, known)
            raise InputError(f"{key}.{name} is not a setting (given {value!r}). {hint}")
        options[name] = signature.validate(name, value, f"{key}.{name}")
    trial = TypeBlock(optimizer_class, block.arguments | options, key)
    parameter = torch.zeros(2, 2, device="cpu", requires_grad=True)
    try:
        optimizer = create_optimizer(trial, [{"params": [parameter]}])
    except TypeError as error:
        raise InputError(f"{key}: {block.name} refuses {trial.arguments}: {error}") from None
    if steps is not None:
        lr_scheduler.GroupScheduler(schedule, optimizer.param_groups[0], steps)
