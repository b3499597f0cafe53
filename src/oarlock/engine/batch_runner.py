"""Runs all the passes of one global batch, in a way that can still be taken back."""

import contextlib
from typing import NamedTuple

from torch import Tensor

from oarlock.data.loader import MicroBatch
from oarlock.distributed.mesh import Mesh
from oarlock.engine.batch_result import BatchResult
from oarlock.engine.building.datasets import Mode
from oarlock.engine.building.model import ParallelModel
from oarlock.engine.objective import Objective
from oarlock.random.seeds import seed_for_place


class Batch(NamedTuple):
    """This rank's part of a global batch, and where the run is.

    Attributes:
        mode: What the batch is for.
        step: The step under way. In validation, the last finished one.
        number: The step in training, and in validation the number of earlier batches.
        micro_batches: This rank's micro-batches.
        samples: The size of the global batch. Only training uses it.
        loss_scale: What the loss is multiplied by for the backward pass, or None for no such pass.
    """

    mode: Mode
    step: int
    number: int
    micro_batches: list[MicroBatch]
    samples: int = 0
    loss_scale: Tensor | None = None


class BatchRunner:
    """Runs batches through the model and the task. All ranks call each method together.

    After `run` on a training batch, call either `keep` or `discard`.
    """

    def __init__(self, model: ParallelModel, objective: Objective, mesh: Mesh, seed: int) -> None:
        self.model = model
        self.objective = objective
        self.mesh = mesh
        self._seed = seed

    def begin(self, batch: Batch, *variant: object) -> None:
        """Gets ready for a batch. A `variant` gives the global generators another seed."""
        model = self.model
        mesh = self.mesh
        place: tuple[object, ...] = ("validation", batch.micro_batches[0].start)
        if batch.mode == "train":
            place = ("step", batch.step, mesh.data_rank, 0)  # Stored runs have this seed.
            place += self.objective.passes.update
            model.balancer.begin_step()  # This counts the tokens that each expert gets.
            model.tables.begin_step()
        seed_for_place(self._seed, mesh.device, *place, *variant)
        model.scope.begin_batch(batch.number)

    def run(self, batch: Batch, is_trial: bool = False) -> BatchResult:
        """Runs a batch that `begin` was given. With a loss scale, it leaves summed gradients."""
        objective = self.objective
        if batch.mode == "train":
            objective.begin_step(batch.samples, is_trial)
        split = self.model.split
        try:
            with split.gathering_what_is_kept() if split else contextlib.nullcontext():
                if batch.loss_scale is None:
                    return objective.evaluate(batch.step, batch.mode, batch.micro_batches)
                result = objective.train(batch.step, batch.micro_batches, batch.loss_scale)
        finally:
            self.model.output_layers.finish_batch()
        self.model.gradients.finish_step()  # This completes the sum of gradients over the ranks.
        return result

    def keep(self) -> None:
        """Gives the buffers that the passes have changed their values for the next step."""
        for tensors in self.objective.changed_tensors:
            tensors.finish_step()

    def discard(self, mode: Mode) -> None:
        """Drops the gradients, and undoes the changes to the tensors that are tracked."""
        self.model.gradients.reshard()
        if mode == "train":  # The body of the loop may evaluate, and then read the gradients.
            for parameter in self.model.parameters.values():
                parameter.grad = None
        for tensors in self.objective.changed_tensors:
            tensors.discard_step()
