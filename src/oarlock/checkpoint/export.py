"""Exports a checkpoint's weights: as a whole model, or as a LoRA adapter for `peft`.

This module puts together the conversions in `weights`. It serves both `Step.export`, through
`export_live_model`, and `oarlock.export`, which is in `inference.export`.
"""

import contextlib
import json
import logging
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from oarlock import secrets
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.run_state import StatefulTrainer
from oarlock.checkpoint.saved_facts import TOKENIZER_FOLDER
from oarlock.checkpoint.saved_run import SavedRun
from oarlock.checkpoint.snapshot import Snapshot
from oarlock.checkpoint.storage import FolderStore
from oarlock.checkpoint.weights.adapters import (
    PEFT_CONFIG,
    PEFT_FILE,
    MergedWeights,
    convert_to_peft,
)
from oarlock.checkpoint.weights.model_files import ModelFiles
from oarlock.checkpoint.weights.row_ids import write_parquet_tables
from oarlock.checkpoint.weights.safetensors_writer import SHARD_BYTES, write_export
from oarlock.checkpoint.weights.sources import CheckpointWeights, WeightSource
from oarlock.checkpoint.weights.weight_map import MappedWeights
from oarlock.checkpoint.writer import AsyncWriter
from oarlock.errors import InputError, join_names
from oarlock.io.files import is_same_location
from oarlock.settings import to_data
from oarlock.settings.schema.weight_rules import WeightRule
from oarlock.tracking.run_folder import RunFolder

log = logging.getLogger(__name__)


def write_weights(
    source: WeightSource,
    checkpoint: Checkpoint,
    to: Path,
    dtype: torch.dtype | None,
    model_files: ModelFiles | None,
    plain: bool,
    weight_map: Sequence[WeightRule] = (),
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Exports a whole model, with any LoRA adapters merged into its weights.

    Args:
        source: The weights, under the model's names.
        checkpoint: The checkpoint that they belong to.
        to: The folder of the export.
        dtype: The dtype for floating-point tensors. By default each keeps its own.
        model_files: The model's own file format, if the export should have it.
        plain: Whether to leave out the Parquet files of tables whose rows have ids.
        weight_map: Rules that convert the model's tensors to the file's. If there are any, they
            replace the conversion of `model_files`.
        shard_bytes: The most bytes of tensors in one file.
    """
    names = checkpoint.metadata["names"]
    if non_tensors := [name for name in names if name not in source.meta_tensors]:
        log.warning("Left out, because safetensors holds only tensors: %s", join_names(non_tensors))
    if lora := checkpoint.metadata["lora"]:
        source = MergedWeights(source, lora["layers"])
    converted = source
    if weight_map:
        converted = MappedWeights(source, weight_map, to_model=False)
    elif model_files is not None:
        converted = model_files.export_weights(source, names)

    def write_extra_files(folder: Path) -> None:
        if model_files is not None:
            model_files.write_files(folder, dtype or _first_floating_dtype(converted))
        if not plain:
            write_parquet_tables(checkpoint, source, folder, dtype)

    write_export(converted, to, checkpoint.step, dtype, shard_bytes, write_extra_files)


def _first_floating_dtype(weights: WeightSource) -> torch.dtype:
    dtypes = (meta.dtype for meta in weights.meta_tensors.values() if meta.is_floating_point())
    return next(dtypes, torch.float32)


def write_adapter(
    source: WeightSource,
    checkpoint: Checkpoint,
    to: Path,
    dtype: torch.dtype | None,
    model_files: ModelFiles | None,
    weight_map: Sequence[WeightRule],
) -> None:
    """Exports a run's LoRA adapters alone, for `peft`. The arguments are as in `write_weights`."""
    rules = model_files.adapter_rules() if model_files else weight_map
    hf_format = model_files.hf_format if model_files else None
    peft_name = hf_format.peft_name if hf_format else None
    tensors, config = convert_to_peft(source, checkpoint.metadata, rules, peft_name)
    if model_files:
        config |= model_files.adapter_config()
        if changes := getattr(model_files.model, "config_changes", None):
            raise InputError(
                f"An adapter cannot hold model.config.{changes[0]}, so peft would compute other "
                "logits than the run did. Export it merged, without --adapter."
            )

    def write_extra_files(folder: Path) -> None:
        (folder / PEFT_CONFIG).write_text(json.dumps(config, indent=2))
        if model_files:
            # The model's files, such as `config.json`, are left out. With them, other programs
            # would take the folder for a whole model.
            task_files = ModelFiles(None, model_files.task, tokenizer=model_files.tokenizer)
            task_files.write_files(folder, dtype or torch.float32)

    write_export(
        tensors,
        to,
        checkpoint.step,
        dtype,
        shard_bytes=sys.maxsize,
        write_extra_files=write_extra_files,
        single_file=PEFT_FILE,
    )


def export_live_model(
    trainer: StatefulTrainer,
    task: object,
    step: int,
    writer: AsyncWriter,
    folder: RunFolder,
    to: Path,
    dtype: torch.dtype | None,
    plain: bool,
) -> None:
    """Exports a model in training. All ranks call this together.

    The ranks write a scratch checkpoint of the weights alone, which the first rank then converts.
    So no rank has to gather the whole model.
    """
    mesh = trainer.mesh
    model = trainer.model_state
    mesh.run_on_main(lambda: refuse_overwriting_source(to_data(trainer.settings), to))
    metadata = model.metadata()
    snapshot = Snapshot({"step": step, **metadata})
    model.add_to_snapshot(snapshot)
    model_files = None
    if metadata["portable"] and not plain:
        model_files = ModelFiles.of(model.module, task, folder.facts / TOKENIZER_FOLDER)
    store = FolderStore(str(folder.scratch))
    try:
        writer.save(store, step, snapshot, wait=True)
        with mesh.sync_errors():
            if mesh.is_main:
                with Checkpoint(store, step) as checkpoint:
                    weights = CheckpointWeights(checkpoint)
                    write_weights(weights, checkpoint, to, dtype, model_files, plain)
    finally:
        if mesh.is_main:
            with contextlib.suppress(OSError):
                store.clear()


def refuse_overwriting_source(settings: Mapping[str, Any], to: Path) -> None:
    """Raises if an export to `to` would replace starting weights that the run still needs.

    A checkpoint does not hold the weights of the `companions`, which are extra frozen models. Under
    `checkpoint.only_trainable` it does not hold the model's frozen weights either. Each resume
    reads such weights again from their `init_from`.

    Args:
        settings: The run's settings, as plain data.
        to: The folder of the export.
    """
    needed = [companion["init_from"] for companion in settings["companions"].values()]
    # A companion without an `init_from` of its own may start from the model's.
    if settings["checkpoint"]["only_trainable"] or None in needed:
        needed.append(settings["init_from"])
    for init_from in needed:
        if not init_from:
            continue
        source = Path(secrets.resolve_references(init_from["path"]))
        if SavedRun.exists_at(str(source)):
            continue  # An export never replaces a checkpoint.
        source_folder = source.parent if source.is_file() else source
        if is_same_location(source_folder, to.expanduser()):
            raise InputError(
                f"{to} has the weights that the run started from, which it still needs. "
                "Choose another folder."
            )
