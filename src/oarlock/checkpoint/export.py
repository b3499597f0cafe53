"""Writes a checkpoint's weights as an export: safetensors files, and the files beside them."""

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
from oarlock.checkpoint.weights.adapters import PEFT_CONFIG, PEFT_FILE, MergedWeights, as_peft
from oarlock.checkpoint.weights.model_files import ModelFiles
from oarlock.checkpoint.weights.row_ids import write_parquet
from oarlock.checkpoint.weights.safetensors_writer import SHARD_BYTES, write_export
from oarlock.checkpoint.weights.sources import (
    CheckpointWeights,
    WeightSource,
)
from oarlock.checkpoint.weights.weight_map import MappedWeights
from oarlock.checkpoint.writer import AsyncWriter
from oarlock.errors import InputError, join_names
from oarlock.io.files import is_same_location
from oarlock.settings import to_data
from oarlock.settings.schema.weight_rules import WeightRule
from oarlock.tracking.run_folder import RunFolder

log = logging.getLogger(__name__)


def refuse_overwriting_source(settings: Mapping[str, Any], to: Path) -> None:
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


def write_adapter(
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


def write_weights(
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
