"""Implements `oarlock.export`, which writes the weights of a saved run as safetensors.

An export normally needs only the checkpoint. It builds the user's model in two cases: on the meta
device if the model has a file format of its own, and in full if the checkpoint has left out the
frozen weights. `checkpoint.export` does the writing.
"""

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
from oarlock.engine.building.task_parameters import TaskParameters
from oarlock.errors import InputError
from oarlock.inference.loading import load_trainer
from oarlock.io import pins
from oarlock.parallel import meta
from oarlock.settings import Settings
from oarlock.settings.schema import WeightsKind
from oarlock.settings.schema.weight_rules import WeightRule, parse_weight_rules

log = logging.getLogger(__name__)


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
    """Writes a run's weights as safetensors, in one process, and returns their step.

    The export has the model's own file format, if there is one, unless `plain` or a `weight_map` is
    given.

    Args:
        run: A run folder, a folder or URL of checkpoints, or a single checkpoint.
        to: The folder of the export.
        step: A step, `best`, or by default the last checkpoint's.
        dtype: The dtype for floating-point tensors. By default each keeps its own.
        shard_bytes: The most bytes of tensors in one file.
        weight_map: Rules to apply in reverse, from the model's names to the file's.
        overrides: `key=value` changes to the run's settings, for an export that builds the model.
        weights: `trained` or `ema`. The default is the weights that the run evaluates.
        plain: Whether to write only the weights, under the names of the model's `state_dict`.
        adapter: Whether to write the LoRA adapters alone, for `peft`, rather than merge them.
    """
    if plain and weight_map:
        raise InputError("An export has plain names or those of a map, not both.")
    saved_run = SavedRun(run)
    rules = parse_weight_rules(list(weight_map))
    with saved_run.open(step) as checkpoint:
        folder = Path(to)
        metadata = checkpoint.metadata
        refuse_overwriting_source(metadata["settings"], folder)
        if adapter and not metadata["lora"]:
            raise InputError(f"{checkpoint.location} has no adapter: the run did not use lora.")
        needs_frozen_weights = bool(metadata["left_out"]) and not adapter
        uses_own_format = metadata["portable"] and not plain and not weight_map
        if overrides and not needs_frozen_weights and not uses_own_format:
            raise InputError(
                f"{overrides[0]} has no effect: this export needs only the checkpoint."
            )

        kind = choose_weights_kind(checkpoint, weights)
        model_files = None
        if uses_own_format:
            model_files = _load_model_files(saved_run, checkpoint, overrides, kind)
        if kind:
            log.info("Exporting the '%s' weights.", kind)
        if needs_frozen_weights:
            kind_override = f"evaluate.weights={kind or 'null'}"
            settings = _settings_for_export(saved_run, [*overrides, kind_override])
            source = _load_whole_model(settings, checkpoint)
        else:
            source = CheckpointWeights(checkpoint, kind)

        if adapter:
            write_adapter(source, checkpoint, folder, dtype, model_files, rules)
        else:
            write_weights(source, checkpoint, folder, dtype, model_files, plain, rules, shard_bytes)
    return checkpoint.step


def _settings_for_export(run: SavedRun, overrides: Sequence[str]) -> Settings:
    """Returns the run's settings for one CPU process, without companions and unneeded datasets."""
    settings = run.settings(["runtime.device=cpu", "sharding=null", "companions=null", *overrides])
    drop_unused_data(settings, run)
    check_settings(settings, 1)
    return settings


def _load_whole_model(settings: Settings, checkpoint: Checkpoint) -> WeightSource:
    """Returns all weights, building the model to get the frozen ones that the checkpoint lacks."""
    state = load_trainer(checkpoint, settings, Mesh(settings)).model.module.state_dict()
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    return TensorWeights(tensors)


def _load_model_files(
    run: SavedRun, checkpoint: Checkpoint, overrides: Sequence[str], kind: WeightsKind | None
) -> ModelFiles | None:
    """Returns what writes the export in the model's own file format, such as Hugging Face's.

    That normally takes the model and the task, which are built from the run's settings. They cannot
    be built if the run was given them as Python objects. For a `transformers` model, the class and
    the config in the checkpoint then serve instead. For any other model, this warns and returns
    None.
    """
    tokenizer = run.folder.facts / TOKENIZER_FOLDER
    if not overrides:
        try:
            run.settings([])
        except InputError as error:
            if description := checkpoint.metadata.get("library"):
                with tempfile.TemporaryDirectory() as scratch:
                    hf_format = TransformersFormat.from_description(description, Path(scratch))
                return ModelFiles(model=None, task=None, hf_format=hf_format, tokenizer=tokenizer)
            log.warning("The export has only the weights, under their plain names. %s", error)
            return None
    pins.restore(checkpoint.metadata.get("pins", {}))
    try:
        model, task = _build_model_and_task(_settings_for_export(run, overrides), checkpoint, kind)
        return ModelFiles.of(model, task, tokenizer)
    except InputError as error:
        raise InputError(
            f"{error}\nThis export builds the model and the task, for the files that they add. "
            "With --plain it writes the weights alone."
        ) from None


def _build_model_and_task(
    settings: Settings, checkpoint: Checkpoint, kind: WeightsKind | None
) -> tuple[object, object]:
    """Returns the model with meta parameters, and the task with its saved state."""
    facts = Datasets(settings, Mesh(settings)).facts
    with meta.parameters_on_meta():
        model = settings.model.build(facts=facts)
    check_same_model(model, checkpoint, settings)
    task = settings.task.build_function(2, facts)  # A task is called with an output and a batch.
    if checkpoint.metadata.get("prepared") and hasattr(task, "prepare_model"):
        task.prepare_model(model, facts)
    if checkpoint.has_tree(TASK_KEY):
        task_state = UserState.of_task(task)
        task_state.load_state_dict(task_state.read(checkpoint, None, torch.device("cpu")))
    TaskParameters(task, [model]).restore(checkpoint, kind)
    return model, task
