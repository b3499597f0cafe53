"""Sums the gradients of the task's own parameters, after those of the model.

Every rank holds those parameters, so their gradients are summed over all ranks. A rank that did not
backpropagate through the task, such as an early pipeline stage, adds zeros. The sum starts only
when the step's passes are over, so it does not matter when or how often a rank ran the task.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch.distributed as dist
from torch import nn

from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.task_parameters import TaskParameters
from oarlock.parallel.data_parallel import GradientReducer
from oarlock.parallel.gradients import GradientSync
from oarlock.parallel.tables import EmbeddingTables

if TYPE_CHECKING:
    from oarlock.parallel.fsdp import ShardedDataParallel


class GradientSyncWithTask(GradientSync):
    """A `GradientSync` whose `finish_step` and `replica_counts` also cover the task."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        mesh: Mesh,
        fsdp: "ShardedDataParallel | None",
        tables: EmbeddingTables,
        task: TaskParameters,
    ) -> None:
        super().__init__(parameters, mesh, fsdp, tables)
        self._task = task
        self._task_parameters = task.trained
        self.replica_counts |= dict.fromkeys(self._task_parameters, mesh.size)
        self._task_reducer: GradientReducer | None = None
        self._reduced_names: list[str] = []

    def finish_step(self) -> None:
        """Completes all the sums of a step, the task's included."""
        super().finish_step()
        self._task.check_none_is_new()
        if not self._task_parameters:
            return
        used = {name for name, p in self._task_parameters.items() if p.grad is not None}
        usage = self._mesh.all_gather_object((used, self._task.has_reached_model))
        self._task.has_reached_model = False
        used_by_rank, has_reached_model = zip(*usage, strict=True)
        if not any(has_reached_model):
            # The model has only the zeros that kept the ranks' backward passes in step.
            for parameter in self._parameters.values():
                parameter.grad = None
        used = used.union(*used_by_rank)
        if used and self._mesh.size > 1:
            self._sum([name for name in self._task_parameters if name in used])

    def _sum(self, names: list[str]) -> None:
        """Sums these gradients. A module that the task calls without gradients takes no bucket."""
        if self._task_reducer is None or names != self._reduced_names:
            assert dist.group.WORLD is not None
            parameters = {name: self._task_parameters[name] for name in names}
            self._task_reducer = self._make_reducer(parameters, dist.group.WORLD, use_hooks=False)
            self._reduced_names = names
        self._task_reducer.finish()
