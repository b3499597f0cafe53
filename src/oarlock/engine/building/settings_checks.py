"""Checks all that can be checked without building the data or the model."""

import logging
import re

import torch

from oarlock.distributed.layout import Layout
from oarlock.engine.building.datasets import make_batch_split
from oarlock.errors import InputError, join_names, suggest
from oarlock.optim import lr_scheduler
from oarlock.optim.optimizer import create_optimizer
from oarlock.parallel.pipeline.schedules import PipelineSchedule
from oarlock.secrets import secrets_in_environment
from oarlock.settings import Settings, TypeBlock, flatten, registry, schema, to_data
from oarlock.settings.blocks import Signature
from oarlock.settings.ds_config import fit_batch_to_ranks

log = logging.getLogger(__name__)

_FUNCTION_INPUTS = {"task": 2, "data.collate": 1}
_KEY_ARGUMENT = re.compile(r"^key$|(api_?key|token|secret|password)$", re.IGNORECASE)


def check_settings(settings: Settings, ranks: int) -> None:
    """Also settles each block's arguments, so it comes before anything is built."""
    _refuse_keys(settings)
    layout = Layout.fit(settings.mesh, ranks)
    if settings.ds_config is not None:
        fit_batch_to_ranks(settings, layout.data_ranks)
        log.info("%s", settings.ds_config)
    make_batch_split(settings, layout)
    if (
        layout.pipeline > 1
        and settings.compile
        and PipelineSchedule.from_settings(settings.pipeline, layout.pipeline).defers_weights
    ):
        raise InputError(
            f"compile: pipeline.schedule={settings.pipeline.schedule} splits the backward pass in "
            "two, which compiled code cannot do. Use interleaved_1f1b, or compile=false."
        )
    if layout.pipeline > 1 and settings.companions:
        raise InputError(
            f"mesh.pipeline cannot serve companions ({join_names(settings.companions)}): no stage "
            "runs a whole model. Use mesh.shard or mesh.tensor."
        )
    _refuse_idle_settings(settings)
    for source in settings.imports:
        registry.import_source(source, "imports")
    # Files first, because they may register the names that other blocks use.
    blocks = sorted(settings.type_blocks(), key=lambda entry: ":" not in str(entry[1].type))
    for _, block in blocks:
        block.target()
    _hand_out_path(settings, [block for _, block in blocks])
    if dropped := [name for key, block in blocks for name in _check_block(key, block)]:
        log.info("Left out, because the new type does not take them: %s", join_names(dropped, 20))
    _check_groups(settings)


def _refuse_keys(settings: Settings) -> None:
    """Settings are written into the run folder and its checkpoints. No message shows the key."""
    advice = "Settings are written to files, so a tracker reads its key from the environment"
    for number, block in enumerate(settings.log.trackers):
        if names := [name for name in block.arguments if _KEY_ARGUMENT.search(name)]:
            raise InputError(f"log.trackers.{number}.{names[0]}: {advice}, as from WANDB_API_KEY.")
    for name, secret in secrets_in_environment().items():
        for key, value in flatten(to_data(settings)).items():
            if (name == "WANDB_API_KEY" or key == "log.trackers") and secret in str(value):
                raise InputError(f"{key} holds the value of {name}. {advice} itself.")


def _check_block(key: str, block: TypeBlock) -> list[str]:
    is_plain_task = key == "task" and block.is_function_of(1) and not block.arguments
    needs = (
        [n for n in Signature(block.target()).required() if n != "context"] if is_plain_task else []
    )
    if is_plain_task and len(needs) != 2:
        raise InputError(
            f"task: {block.name} takes ({', '.join(needs)}), but a task takes (output, batch)."
            + " Give the others in its block, or unpack them from the batch." * (len(needs) > 2)
        )
    if key in _FUNCTION_INPUTS and block.is_function_of(_FUNCTION_INPUTS[key]):
        return block.check(_FUNCTION_INPUTS[key], ["context"])
    if key == "optimizer" and block.target() is torch.optim.SparseAdam:
        raise InputError(
            "optimizer: SparseAdam needs sparse gradients, and a run makes them dense. Use adam, "
            "and oarlock.nn.Table for the embeddings: their rows then get its sparse form."
        )
    if key.endswith("schedule") and lr_scheduler.takes_optimizer(block):
        return block.check(1, lr_scheduler.missing_length_arguments(block))
    return block.check(1 if key == "optimizer" else 0)


def _hand_out_path(settings: Settings, blocks: list[TypeBlock]) -> None:
    path = settings.data.path
    if not path:
        return
    for block in filter(
        None, (settings.data.train, settings.data.validation, settings.data.predict)
    ):
        takes_path = block.is_factory() and "path" in Signature(block.target()).parameters
        if takes_path and block.arguments.get("path") is None:
            block.arguments["path"] = path
            block.implied.add("path")
    mention = re.compile(re.escape(str(path)) + r"(?![^/'])")
    if not any(mention.search(str(v)) for block in blocks for v in block.arguments.values()):
        raise InputError(
            f"data.path: nothing reads {path}. It goes to datasets that take a 'path' and are "
            "given none, and to arguments that say ${data.path}."
        )


def _refuse_idle_settings(settings: Settings) -> None:
    best = settings.checkpoint.keep_lowest or settings.checkpoint.keep_highest
    idle = {
        "checkpoint: keeping the best needs data.validation.": (
            best is not None and settings.data.validation is None
        ),
        "loss_scale has no effect unless precision is fp16.": (
            settings.precision != "fp16" and settings.loss_scale != schema.LossScaleConfig()
        ),
        "evaluate.weights=ema needs an average to be kept, as with ema.decay=0.999.": (
            settings.evaluate.weights == "ema" and settings.ema is None
        ),
        "evaluate.samples has no effect without data.validation.": (
            settings.evaluate.samples is not None and settings.data.validation is None
        ),
    }
    if problems := [problem for problem, found in idle.items() if found]:
        raise InputError("\n".join(problems))


def _check_groups(settings: Settings) -> None:
    """Tries each group's arguments and schedule on a parameter of its own."""
    block = settings.optimizer
    if not isinstance(block.target(), type) or "${facts." in str(block.arguments):
        return
    signature = Signature(block.target())
    known = list(signature.parameters)[1:]
    trials = [("optimizer", dict[str, object](), settings.schedule)]
    for number, group in enumerate(settings.parameter_groups):
        key = f"parameter_groups.{number}"
        options = group.model_extra or {}
        for name, value in options.items():
            if not signature.takes(name):
                hint = suggest(name, [*type(group).model_fields, *known])
                raise InputError(f"{key}.{name} is not a setting (given {value!r}). {hint}")
            options[name] = signature.validate(name, value, f"{key}.{name}")
        trials.append((key, options, group.schedule))
    for key, options, schedule in trials:
        # Constructors check only their own arguments, not those of groups.
        trial = TypeBlock(block.type, {**block.arguments, **options}, block.key)
        try:
            optimizer = create_optimizer(
                trial, [{"params": [torch.zeros(2, 2, device="cpu", requires_grad=True)]}]
            )
        except TypeError as error:
            raise InputError(f"{key}: {block.name} refuses {trial.arguments}: {error}") from None
        except InputError as error:
            raise InputError(key + str(error).removeprefix("optimizer")) from None
        if settings.steps is not None:
            lr_scheduler.GroupScheduler(schedule, optimizer.param_groups[0], settings.steps)
