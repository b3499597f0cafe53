"""Exports the weights of a checkpoint, or of a model in training."""

import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from oarlock.checkpoint.export import SHARD_BYTES, write_export
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.saver import Saver
from oarlock.checkpoint.snapshot import Snapshot
from oarlock.checkpoint.storage import open_store
from oarlock.checkpoint.weight_map import MappedWeights
from oarlock.checkpoint.weights import CheckpointWeights, Weights, chosen_weights
from oarlock.engine.checks import check_settings
from oarlock.engine.evaluation import load_for_use
from oarlock.engine.saved_run import Choice, SavedRun
from oarlock.engine.trainer import Trainer
from oarlock.errors import InputError, listing
from oarlock.mesh import Mesh
from oarlock.settings.schema import WeightsKind
from oarlock.settings.weight_rules import WeightRule

log = logging.getLogger(__name__)


class _BuiltWeights(Weights):
    """For a checkpoint that left the frozen parameters out: the model is built to have them."""

    def __init__(self, run: SavedRun, checkpoint: Checkpoint, overrides: Sequence[str]) -> None:
        settings = run.settings(
            ["runtime.device=cpu", "sharding=null", "companions=null", *overrides]
        )
        check_settings(settings, 1)
        trainer = Trainer(settings, Mesh(settings), weights_follow=False)
        load_for_use(trainer, checkpoint)
        state = trainer.model.module.state_dict()
        self._tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
        self.forms = {name: tensor.to("meta") for name, tensor in self._tensors.items()}

    def read(self, name: str) -> Tensor:
        return self._tensors[name].clone()


def export(
    run: str | os.PathLike[str],
    to: str | os.PathLike[str],
    step: Choice = None,
    dtype: torch.dtype | None = None,
    shard_bytes: int = SHARD_BYTES,
    weight_map: Sequence[WeightRule] = (),
    overrides: Sequence[str] = (),
    weights: WeightsKind | None = None,
) -> int:
    """Writes a run's weights as safetensors, in one process. Returns their step."""
    saved = SavedRun(run)
    with saved.open(step) as checkpoint:
        is_partial = checkpoint.run["left_out"]
        if overrides and not is_partial:
            raise InputError(
                f"{overrides[0]} has no effect: this export needs only the checkpoint."
            )
        if kind := chosen_weights(checkpoint, weights):
            log.info("Exporting the '%s' weights.", kind)
        source: Weights = (
            _BuiltWeights(saved, checkpoint, [*overrides, f"evaluate.weights={kind or 'null'}"])
            if is_partial
            else CheckpointWeights(checkpoint, kind)
        )
        if lost := [name for name in checkpoint.run["names"] if name not in source.forms]:
            log.warning("Left out, because safetensors holds only tensors: %s", listing(lost))
        source = MappedWeights(source, weight_map, to_model=False) if weight_map else source
        write_export(source, Path(to), checkpoint.step, dtype, shard_bytes)
    return checkpoint.step


def export_live(
    trainer: Trainer, saver: Saver, scratch: Path, to: Path, dtype: torch.dtype | None
) -> None:
    """By way of a checkpoint of the weights alone, so that no rank gathers the model."""
    step, mesh = trainer.finished_steps, trainer.mesh
    snapshot = Snapshot({"step": step, "left_out": None})
    trainer.model.state.capture(snapshot)
    try:
        saver.save(open_store(scratch), step, snapshot, wait=True)
        with mesh.together():
            if mesh.is_main:
                export(scratch, to, step, dtype)
    finally:
        if mesh.is_main:
            shutil.rmtree(scratch, ignore_errors=True)
