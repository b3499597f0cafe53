"""Logs the lines at the start of a run that say what is about to be trained."""

import logging

from oarlock.engine.trainer import Trainer
from oarlock.errors import join_names
from oarlock.optim.groups import describe_muon_split

log = logging.getLogger(__name__)


def log_run_summary(trainer: Trainer, first_batch: object) -> None:
    """Logs the model, the layout, the batch, the run's length, the stages and the companions."""
    settings = trainer.resolved_settings
    model = trainer.model
    inputs = trainer.forward_backward.inputs.describe(first_batch)
    lines = {
        "Model": _describe_model(trainer),
        "Layout": _describe_layout(trainer),
        "Batch": f"{trainer.data.batch_split}; {inputs}",
        "Length": _describe_length(trainer),
    }
    if settings.batch.tokens is not None:
        lines["Sizes"] = (
            f"each batch has as many samples as fit in {settings.batch.tokens:,} tokens"
        )
    elif settings.batch.schedule:
        changes = (f"{each.size:,} from step {each.step:,}" for each in settings.batch.schedule)
        lines["Sizes"] = ", ".join(changes)
    if trainer.memory_fit.is_on:
        lines["Memory"] = f"starts with {trainer.memory_fit}"
    if trainer.task.is_trained:
        lines["Task"] = f"trains {join_names(trainer.task_parameters.trained)}"
    if model.stages:
        share = f"a rank holds up to {model.stages.largest_share:.0%} of the parameters"
        lines["Stages"] = f"{model.stages}, under {settings.pipeline.schedule}; {share}"
    if model.split:
        lines |= model.split.summary
    if model.expert_split:
        lines["Experts"] = model.expert_split
    if settings.updates:
        lines["Updates"] = ", then ".join(
            f"{name} ({sum(model.parameter_sizes[n].numel for n in names):,} parameters)"
            for name, names in model.updated.items()
        )
    lines |= describe_muon_split([g for own in model.parameter_groups.values() for g in own])
    for title, line in lines.items():
        log.info("%-7s %s", title, line)
    for name, companion in trainer.companions.models.items():
        class_name = type(companion.module).__name__.removeprefix("FSDP")
        size = sum(size for size, _ in companion.parameter_sizes.values())
        log.info("Frozen  %s: %s, %s parameters", name, class_name, f"{size:,}")


def _describe_model(trainer: Trainer) -> str:
    in_task = trainer.task_parameters.all
    sizes = [size for name, size in trainer.model.parameter_sizes.items() if name not in in_task]
    total = sum(size for size, _ in sizes)
    frozen = sum(size for size, is_trained in sizes if not is_trained)
    text = f"{trainer.resolved_settings.model.name}, {total:,} parameters"
    return f"{text} ({frozen:,} frozen)" if frozen else text


def _describe_layout(trainer: Trainer) -> str:
    settings = trainer.resolved_settings
    words = [f"{trainer.mesh.layout} on {trainer.mesh.device.type}", settings.precision]
    if settings.compile:
        words.append("compile")
    if settings.recompute:
        words.append(
            "recompute" if settings.recompute is True else f"recompute {settings.recompute}"
        )
    return ", ".join(words)


def _describe_length(trainer: Trainer) -> str:
    text = f"{trainer.steps:,} steps"
    dataset_size = trainer.data.train_loader.source.size
    if not dataset_size or trainer.settings.batch.varies:
        return text
    epochs = trainer.steps * trainer.resolved_settings.batch.size / dataset_size
    return f"{text} = {epochs:.3g} epochs of {dataset_size:,} samples"
