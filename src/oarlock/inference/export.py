"""Exports the weights of a checkpoint, or of a model in training."""

import contextlib
import json
import logging
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oarlock import secrets
from oarlock.checkpoint.model_state import check_same_model
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.run_state import read_user_state
from oarlock.checkpoint.saved_facts import TOKENIZER_FOLDER
from oarlock.checkpoint.saved_run import SavedRun, StepChoice, drop_unused_data
from oarlock.checkpoint.snapshot import Snapshot
from oarlock.checkpoint.storage import FolderStore
from oarlock.checkpoint.weights.adapters import PEFT_CONFIG, PEFT_FILE, MergedWeights, as_peft
from oarlock.checkpoint.weights.export import SHARD_BYTES, write_export
from oarlock.checkpoint.weights.model_files import ModelFiles
from oarlock.checkpoint.weights.row_ids import write_parquet
from oarlock.checkpoint.weights.sources import (
    CheckpointWeights,
    TensorWeights,
    WeightSource,
    choose_weights_kind,
)
from oarlock.checkpoint.weights.transformers_format import TransformersFormat
from oarlock.checkpoint.weights.weight_map import MappedWeights
from oarlock.checkpoint.writer import AsyncWriter
from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.datasets import Datasets
from oarlock.engine.building.settings_checks import check_settings
from oarlock.engine.trainer import Trainer
from oarlock.errors import InputError, join_names
from oarlock.inference.loading import load_trainer
from oarlock.io import pins
from oarlock.io.files import is_same_location
from oarlock.parallel import meta
from oarlock.settings import Settings, to_data
from oarlock.settings.schema import WeightsKind
from oarlock.settings.schema.weight_rules import WeightRule, parse_weight_rules
from oarlock.tracking.run_folder import RunFolder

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
        if checkpoint.has_tree("task") and hasattr(task, "load_state_dict"):
            read_user_state({"task": task}, checkpoint, None, torch.device("cpu"))()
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
        _spare_sources(checkpoint.metadata["settings"], Path(to))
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
            _write_adapter(source, checkpoint, Path(to), dtype, portable, rules)
        else:
            _write(source, checkpoint, Path(to), dtype, portable, plain, rules, shard_bytes)
    return checkpoint.step


def _spare_sources(settings: Mapping[str, Any], to: Path) -> None:
    """Frozen weights that are in no checkpoint are read from their source at each resume."""
    starts = [companion["init_from"] for companion in settings["companions"].values()]
    if settings["checkpoint"]["only_trainable"] or None in starts:
        starts.append(settings["init_from"])
    for source in (Path(secrets.resolve_references(start["path"])) for start in starts if start):
        is_export = not SavedRun.is_at(str(source))
        if is_export and is_same_location(
            source.parent if source.is_file() else source, to.expanduser()
        ):
            raise InputError(
                f"{to} has the weights that the run started from, which it still needs. "
                "Choose another folder."
            )


def _write_adapter(
    source: WeightSource,
    checkpoint: Checkpoint,
    to: Path,
    dtype: torch.dtype | None,
    portable: ModelFiles | None,
    weight_map: Sequence[WeightRule],
) -> None:
    rules = portable.rules() if portable else weight_map
    peft_name = portable.library.peft_name if portable and portable.library else str
    tensors, config = as_peft(source, checkpoint.metadata, rules, peft_name)
    config |= portable.adapter_config() if portable else {}
    if portable and (changes := getattr(portable.model, "config_changes", None)):
        raise InputError(
            f"An adapter cannot hold model.config.{changes[0]}, so peft would compute other logits "
            "than the run did. Export it merged, without --adapter."
        )

    def write_files(folder: Path) -> None:
        (folder / PEFT_CONFIG).write_text(json.dumps(config, indent=2))
        if portable:  # Not the model's, or the folder would pass for a whole one.
            ModelFiles(None, portable.task, None, portable.tokenizer).write_files(
                folder, dtype or torch.float32
            )

    write_export(tensors, to, checkpoint.step, dtype, sys.maxsize, write_files, PEFT_FILE)


def _write(
    source: WeightSource,
    checkpoint: Checkpoint,
    to: Path,
    dtype: torch.dtype | None,
    portable: ModelFiles | None,
    plain: bool,
    weight_map: Sequence[WeightRule] = (),
    shard_bytes: int = SHARD_BYTES,
) -> None:
    names = checkpoint.metadata["names"]
    if lost := [name for name in names if name not in source.meta_tensors]:
        log.warning("Left out, because safetensors holds only tensors: %s", join_names(lost))
    if lora := checkpoint.metadata["lora"]:
        source = MergedWeights(source, lora["layers"])
    unmapped = source
    if weight_map:
        source = MappedWeights(source, weight_map, to_model=False)
    elif portable is not None:
        source = portable.mapped(source, names)

    def write_files(folder: Path) -> None:
        if portable is not None:
            floating = (
                form.dtype for form in source.meta_tensors.values() if form.is_floating_point()
            )
            portable.write_files(folder, dtype or next(floating, torch.float32))
        if not plain:
            write_parquet(checkpoint, unmapped, folder, dtype)

    write_export(source, to, checkpoint.step, dtype, shard_bytes, write_files)


def export_live(
    trainer: Trainer,
    saver: AsyncWriter,
    scratch: Path,
    to: Path,
    dtype: torch.dtype | None,
    plain: bool,
) -> None:
    """By way of a checkpoint of the weights alone, so that no rank gathers the model."""
    step = trainer.finished_steps
    mesh = trainer.mesh
    mesh.run_on_main(lambda: _spare_sources(to_data(trainer.settings), to))
    snapshot = Snapshot({"step": step})
    store = FolderStore(str(scratch))
    trainer.model.state.add_to_snapshot(snapshot)
    is_portable = snapshot.metadata["portable"] and not plain
    tokenizer = RunFolder(scratch.parent).facts / TOKENIZER_FOLDER
    portable = (
        ModelFiles.of(trainer.model.module, trainer.task.user_task, tokenizer)
        if is_portable
        else None
    )
    try:
        saver.save(store, step, snapshot, wait=True)
        with mesh.sync_errors():
            if mesh.is_main:
                with Checkpoint(store, step) as checkpoint:
                    _write(CheckpointWeights(checkpoint), checkpoint, to, dtype, portable, plain)
    finally:
        if mesh.is_main:
            with contextlib.suppress(OSError):
                store.clear()
