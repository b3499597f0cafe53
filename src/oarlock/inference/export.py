"""Exports the weights of a checkpoint, or of a model in training."""

import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oarlock.checkpoint.export import refuse_overwriting_source, write_adapter, write_weights
from oarlock.checkpoint.model_state import check_same_model
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.saved_facts import TOKENIZER_FOLDER
from oarlock.checkpoint.saved_run import SavedRun, StepChoice, drop_unused_data
from oarlock.checkpoint.user_state import TASK_KEY, UserState
from oarlock.checkpoint.weights.model_files import ModelFiles
from oarlock.checkpoint.weights.safetensors_writer import SHARD_BYTES
from oarlock.checkpoint.weights.sources import (
    CheckpointWeights,
    TensorWeights,
    WeightSource,
    choose_weights_kind,
)
from oarlock.checkpoint.weights.transformers_format import TransformersFormat
from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.datasets import Datasets
from oarlock.engine.building.settings_checks import check_settings
from oarlock.errors import InputError
from oarlock.inference.loading import load_trainer
from oarlock.io import pins
from oarlock.parallel import meta
from oarlock.settings import Settings
from oarlock.settings.schema import WeightsKind
from oarlock.settings.schema.weight_rules import WeightRule, parse_weight_rules

log = logging.getLogger(__name__)


def _settings_for_export(run: SavedRun, overrides: Sequence[str]) -> Settings:
    settings = run.settings(["runtime.device=cpu", "sharding=null", "companions=null", *overrides])
    drop_unused_data(settings, run)
    check_settings(settings, 1)
    return settings


def _built_weights(settings: Settings, checkpoint: Checkpoint) -> WeightSource:
    """For a checkpoint that left the frozen parameters out: the model is built to have them."""
    state = load_trainer(checkpoint, settings, Mesh(settings)).model.module.state_dict()
    return TensorWeights({n: value for n, value in state.items() if isinstance(value, Tensor)})


def _built_portable(
    run: SavedRun, checkpoint: Checkpoint, overrides: Sequence[str]
) -> ModelFiles | None:
    """The model as its constructor makes it, but without memory, and the task."""
    tokenizer = run.folder.facts / TOKENIZER_FOLDER
    if not overrides:
        try:
            run.settings([])
        except InputError as error:
            if described := checkpoint.metadata.get("library"):
                with tempfile.TemporaryDirectory() as folder:
                    library = TransformersFormat.from_description(described, Path(folder))
                return ModelFiles(None, None, library, tokenizer)
            log.warning("The export has only the weights, under their plain names. %s", error)
            return None
    pins.restore(checkpoint.metadata.get("pins", {}))
    try:
        settings = _settings_for_export(run, overrides)
        facts = Datasets(settings, Mesh(settings)).facts
        with meta.parameters_on_meta():
            model = settings.model.build(facts=facts)
        check_same_model(model, checkpoint, settings)
        task = settings.task.build_function(2, facts)
        if checkpoint.metadata.get("prepared") and hasattr(task, "prepare_model"):
            task.prepare_model(model, facts)
        if checkpoint.has_tree(TASK_KEY):
            task_state = UserState.of_task(task)
            task_state.load_state_dict(task_state.read(checkpoint, None, torch.device("cpu")))
        return ModelFiles.of(model, task, tokenizer)
    except InputError as error:
        raise InputError(
            f"{error}\nThis export builds the model and the task, for the files that they add. "
            "With --plain it writes the weights alone."
        ) from None


def export(
    run: str | os.PathLike[str],
    to: str | os.PathLike[str],
    *,
    step: StepChoice = None,
    dtype: torch.dtype | None = None,
    shard_bytes: int = SHARD_BYTES,
    weight_map: Sequence[Mapping[str, Any] | WeightRule] = (),
    overrides: Sequence[str] = (),
    weights: WeightsKind | None = None,
    plain: bool = False,
    adapter: bool = False,
) -> int:
    """Writes a run's weights as safetensors, in one process. Returns their step.

    A model's own layout is used, unless `plain` or a `weight_map` is given. LoRA is merged into
    the weights, or with `adapter` is written alone, for `peft`.
    """
    if plain and weight_map:
        raise InputError("An export has plain names or those of a map, not both.")
    saved = SavedRun(run)
    rules = parse_weight_rules(list(weight_map))
    with saved.open(step) as checkpoint:
        refuse_overwriting_source(checkpoint.metadata["settings"], Path(to))
        if adapter and not checkpoint.metadata["lora"]:
            raise InputError(f"{checkpoint.location} has no adapter: the run did not use lora.")
        is_partial = checkpoint.metadata["left_out"] and not adapter
        is_portable = checkpoint.metadata["portable"] and not plain and not weight_map
        if overrides and not is_partial and not is_portable:
            raise InputError(
                f"{overrides[0]} has no effect: this export needs only the checkpoint."
            )
        portable = _built_portable(saved, checkpoint, overrides) if is_portable else None
        if kind := choose_weights_kind(checkpoint, weights):
            log.info("Exporting the '%s' weights.", kind)
        source: WeightSource = CheckpointWeights(checkpoint, kind)
        if is_partial:
            chosen = f"evaluate.weights={kind or 'null'}"
            source = _built_weights(_settings_for_export(saved, [*overrides, chosen]), checkpoint)
        if adapter:
            write_adapter(source, checkpoint, Path(to), dtype, portable, rules)
        else:
            write_weights(source, checkpoint, Path(to), dtype, portable, plain, rules, shard_bytes)
    return checkpoint.step
