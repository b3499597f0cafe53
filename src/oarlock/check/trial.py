"""Runs one trial on this rank: a few steps of training, recorded for a later comparison."""

import contextlib
import itertools
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from oarlock.check.activations import ActivationRecorder, ActivationTrace
from oarlock.check.upcast import upcast_fp32_to_fp64
from oarlock.checkpoint.snapshot import Snapshot
from oarlock.checkpoint.storage import folder_name, open_store
from oarlock.checkpoint.writer import AsyncWriter
from oarlock.data.fingerprint import digests_by_position
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.shards import local_shard
from oarlock.engine.components import build
from oarlock.engine.loop import TrainingLoop
from oarlock.engine.step import Step
from oarlock.engine.trainer import Trainer
from oarlock.settings import Settings
from oarlock.tracking.run_folder import RunFolder

# The number of steps in a trial. A trial saves a checkpoint before its last step, for another trial
# to resume from.
STEPS = 3


@dataclass
class Trial:
    """The result of a trial.

    Attributes:
        folder: Its subfolder `run` is the trial's run folder. Its subfolder `tensors` has each
            step's weights and gradients, saved as checkpoints so that no rank has to gather them.
        layout: A description of the layout.
        batch_split: A description of how the batch was divided.
        trainable: The names of the trainable parameters.
        norms_see_whole_batch: Whether batch norm takes its statistics from the whole batch, or from
            the groups that `batch_norm.group` makes of it.
        losses: The loss of each step that the trial ran.
        samples: A digest of each sample that was read, by its position in the training data.
        traces: The activations that each rank recorded in the first step.
    """

    folder: Path
    layout: str
    batch_split: str
    trainable: list[str]
    norms_see_whole_batch: bool
    losses: dict[int, float] = field(default_factory=dict)
    samples: dict[int, str] = field(default_factory=dict)
    traces: list[ActivationTrace] = field(default_factory=list)


def run_trial(settings: Settings, folder: Path, upcast: bool) -> Trial:
    """Trains up to step `STEPS`. All ranks call this together, and only rank 0 gets the `traces`.

    If `copy_checkpoint` has put a checkpoint in the folder, the trial resumes from it, and runs
    only the last step. With `upcast`, code that asks for fp32 gets fp64.
    """
    with contextlib.ExitStack() as cleanup:
        if upcast:
            cleanup.enter_context(upcast_fp32_to_fp64())
        parts = build(settings, RunFolder(folder / "run"), cleanup, is_trial=True)
        steps: Iterator[Step] = TrainingLoop(parts).steps()
        trainer = parts.trainer
        mesh = trainer.mesh
        model = trainer.model
        writer = AsyncWriter(mesh)
        trial = _describe_trial(trainer, folder)
        source = trainer.data.train_loader.source
        source.observe = lambda *read: trial.samples.update(digests_by_position(*read))
        recorder = ActivationRecorder(model.module, trainer.task, model.scope)
        if trainer.finished_steps == 0:
            _save_tensors(trainer, writer, folder)
            for check in trainer.layout_checks.values():
                check.on_trial = recorder.start_over
            with recorder.record():
                first_step = next(steps)
            for check in trainer.layout_checks.values():
                check.on_trial = contextlib.nullcontext
            steps = itertools.chain([first_step], steps)
        for step in steps:
            trial.losses[step.number] = step.loss
            _save_tensors(trainer, writer, folder)
            if step.number == STEPS:
                break
            if step.number == STEPS - 1:
                step.save()
        _gather_samples(trial, mesh)
        trial.traces = mesh.gather_object(recorder.trace)
    return trial


def copy_checkpoint(source: Trial, folder: Path) -> None:
    """Copies a trial's checkpoint to a new folder, so that a trial there resumes from it."""
    checkpoint = Path("run", "checkpoints", folder_name(STEPS - 1))
    shutil.copytree(source.folder / checkpoint, folder / checkpoint)


def _describe_trial(trainer: Trainer, folder: Path) -> Trial:
    """Returns a `Trial` with the layout and the batch split. `run_trial` adds the results."""
    model = trainer.model
    layout = trainer.mesh.layout
    split = trainer.data.batch_split
    norms = model.batch_norms
    norms_see_all_ranks = norms.is_synchronised or split.ranks == 1
    return Trial(
        folder=folder,
        layout=str(layout),
        batch_split=str(split),
        trainable=[name for name, size in model.parameter_sizes.items() if size.is_trained],
        norms_see_whole_batch=(
            norms.is_layout_independent or (split.passes == 1 and norms_see_all_ranks)
        ),
    )


def _gather_samples(trial: Trial, mesh: Mesh) -> None:
    """Adds the other ranks' sample digests to `trial.samples`.

    If two ranks read different samples at one position, that position gets an empty digest, which
    then matches nothing in the reference.
    """
    for digests in mesh.all_gather_object(dict(trial.samples)):
        for position, digest in digests.items():
            if trial.samples.setdefault(position, digest) != digest:
                trial.samples[position] = ""


@torch.no_grad()
def _save_tensors(trainer: Trainer, writer: AsyncWriter, folder: Path) -> None:
    """Saves the current weights and gradients, as a checkpoint of the step just finished."""
    snapshot = Snapshot({"step": trainer.finished_steps})
    for name, parameter in trainer.model.parameters.items():
        snapshot.shared[f"weight/{name}"] = local_shard(parameter)
        gradient = trainer.model.gradient_of(name)
        if gradient is not None:
            snapshot.shared[f"gradient/{name}"] = local_shard(gradient, like=parameter)
    writer.save(open_store(folder / "tensors"), trainer.finished_steps, snapshot, wait=True)
