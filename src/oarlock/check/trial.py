"""Runs a few steps on this rank, and keeps all that there is to compare."""

import contextlib
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from oarlock.check.widening import fp32_as_fp64
from oarlock.check.witness import Testimony, Witness
from oarlock.checkpoint.saver import Saver
from oarlock.checkpoint.snapshot import Snapshot
from oarlock.checkpoint.storage import folder_name, open_store
from oarlock.data.fingerprint import digests_by_position
from oarlock.engine.assembly import Assembly
from oarlock.engine.job import Job
from oarlock.engine.training.trainer import Trainer
from oarlock.mesh.parts import part_of
from oarlock.parallel.plan import Plan
from oarlock.settings import Settings
from oarlock.tracking.folder import RunFolder

STEPS = 3


@dataclass
class Trial:
    """Its tensors are in `folder`, as checkpoints, so that no rank has to gather them."""

    folder: Path
    layout: str
    batch: str
    plan: Plan
    trainable: list[str]
    norms_whole_batch: bool
    """Whether batch norm has the statistics of the whole batch."""
    losses: dict[int, float] = field(default_factory=dict)
    samples: dict[int, str] = field(default_factory=dict)
    testimonies: list[Testimony] = field(default_factory=list)


class _WatchedTask:
    def __init__(self, task: Any, witness: Witness) -> None:
        self._task, self._witness = task, witness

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
        job = Job(Assembly(settings, run, False, {}, cleanup, is_quiet=True))
        trainer = job.trainer
        mesh, model, saver = trainer.mesh, trainer.model, Saver(trainer.mesh)
        trainable = [name for name, (_, is_trained) in model.sizes.items() if is_trained]
        shares, is_joined = trainer.data.shares, model.batch_norms.is_synchronised
        is_whole = shares.passes == 1 and (is_joined or shares.ranks * mesh.layout.context == 1)
        trial = Trial(folder, str(mesh.layout), str(shares), model.plan, trainable, is_whole)
        source = trainer.data.train.source
        source.observe = lambda *read: trial.samples.update(digests_by_position(*read))
        witness = Witness(model.module, model.scope, mesh.place)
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
        for samples in mesh.gather(trial.samples):
            # Ranks that have the same position must have the same sample.
            trial.samples |= {
                n: d if trial.samples.get(n, d) == d else "" for n, d in samples.items()
            }
        trial.testimonies = mesh.gather_on_main(witness.testimony)
    return trial


def hand_over_checkpoint(source: Trial, folder: Path) -> None:
    name = Path("run", "checkpoints", folder_name(STEPS - 1))
    shutil.copytree(source.folder / name, folder / name)


@torch.no_grad()
def _dump(trainer: Trainer, saver: Saver, folder: Path) -> None:
    snapshot = Snapshot({"step": trainer.finished_steps})
    for name, parameter in trainer.model.parameters.items():
        snapshot.shared[f"weight/{name}"] = part_of(parameter)
        if (gradient := trainer.model.gradient_of(name)) is not None:
            snapshot.shared[f"gradient/{name}"] = part_of(gradient, like=parameter)
    saver.save(open_store(folder / "tensors"), trainer.finished_steps, snapshot, wait=True)
