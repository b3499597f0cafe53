"""Runs a few steps on this rank, and keeps all that there is to compare."""

import contextlib
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from oarlock.check.activations import Testimony, Witness
from oarlock.check.upcast import fp32_as_fp64
from oarlock.checkpoint.snapshot import Snapshot
from oarlock.checkpoint.storage import folder_name, open_store
from oarlock.checkpoint.writer import AsyncWriter
from oarlock.data.fingerprint import digests_by_position
from oarlock.distributed.shards import local_shard
from oarlock.engine.components import Assembly
from oarlock.engine.loop import TrainingLoop
from oarlock.engine.trainer import Trainer
from oarlock.parallel.plan import ResolvedPlan
from oarlock.settings import Settings
from oarlock.tracking.run_folder import RunFolder

STEPS = 3


@dataclass
class Trial:
    """Its tensors are in `folder`, as checkpoints, so that no rank has to gather them."""

    folder: Path
    layout: str
    batch: str
    plan: ResolvedPlan
    trainable: list[str]
    norms_whole_batch: bool
    """Whether batch norm has the statistics of the whole batch."""
    losses: dict[int, float] = field(default_factory=dict)
    samples: dict[int, str] = field(default_factory=dict)
    testimonies: list[Testimony] = field(default_factory=list)


class _WatchedTask:
    def __init__(self, task: Any, witness: Witness) -> None:
        self._task = task
        self._witness = witness

    def __getattr__(self, name: str) -> Any:
        return getattr(self._task, name)

    def __call__(self, output: Any, batch: Any, context: Any, samples: int, counts: Any) -> Any:
        self._witness.has_drawn()
        metrics = self._task(output, batch, context, samples, counts)
        testimony = self._witness.testimony
        testimony.task_draws |= self._witness.has_drawn()
        testimony.counts_samples &= counts is None and bool(metrics["loss"].count == samples)
        return metrics


def run_trial(settings: Settings, folder: Path, widens: bool) -> Trial:
    """All of the steps, or only the last if the folder has been handed a checkpoint."""
    run = RunFolder(folder / "run")
    with contextlib.ExitStack() as cleanup:
        if widens:
            cleanup.enter_context(fp32_as_fp64())
        job = TrainingLoop(Assembly(settings, run, False, {}, cleanup, is_quiet=True))
        trainer = job.trainer
        mesh = trainer.mesh
        model = trainer.model
        saver = AsyncWriter(trainer.mesh)
        trainable = [name for name, (_, is_trained) in model.parameter_sizes.items() if is_trained]
        shares = trainer.data.batch_split
        is_joined = model.batch_norms.is_synchronised
        is_whole = shares.passes == 1 and (is_joined or shares.ranks * mesh.layout.context == 1)
        trial = Trial(folder, str(mesh.layout), str(shares), model.plan, trainable, is_whole)
        source = trainer.data.train_loader.source
        source.observe = lambda *read: trial.samples.update(digests_by_position(*read))
        witness = Witness(model.module, model.scope, mesh.coordinates)
        if trainer.finished_steps == 0:
            _dump(trainer, saver, folder)
        for micro_batches in job.batches():
            with contextlib.ExitStack() as watch:
                if trainer.finished_steps == 0:
                    watch.enter_context(witness.watching())
                    watch.callback(setattr, trainer.objective, "task", trainer.task)
                    vars(trainer.objective)["task"] = _WatchedTask(trainer.task, witness)
                step = job.make_step(trainer.step(micro_batches))
            trial.losses[step.number] = step.loss
            _dump(trainer, saver, folder)
            if step.number == STEPS:
                break
            if step.number == STEPS - 1:
                step.save()
            job.after(step)
        for samples in mesh.all_gather_object(trial.samples):
            # Ranks that have the same position must have the same sample.
            trial.samples |= {
                n: d if trial.samples.get(n, d) == d else "" for n, d in samples.items()
            }
        trial.testimonies = mesh.gather_object(witness.testimony)
    return trial


def hand_over_checkpoint(source: Trial, folder: Path) -> None:
    name = Path("run", "checkpoints", folder_name(STEPS - 1))
    shutil.copytree(source.folder / name, folder / name)


@torch.no_grad()
def _dump(trainer: Trainer, saver: AsyncWriter, folder: Path) -> None:
    snapshot = Snapshot({"step": trainer.finished_steps})
    for name, parameter in trainer.model.parameters.items():
        snapshot.shared[f"weight/{name}"] = local_shard(parameter)
        if (gradient := trainer.model.gradient_of(name)) is not None:
            snapshot.shared[f"gradient/{name}"] = local_shard(gradient, like=parameter)
    saver.save(open_store(folder / "tensors"), trainer.finished_steps, snapshot, wait=True)
