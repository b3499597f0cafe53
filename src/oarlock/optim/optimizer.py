"""One update: it normalises and clips the gradients, and steps the PyTorch optimizers.

When `Optimizer.update` is called, each gradient is already the sum over all ranks (see
`parallel.gradients`). A step's loss is a total divided by a *count*, such as the number of tokens.
One all-reduce gives the global total, count and gradient norm, and one multiplication of the
gradients then divides them by the count and clips them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.distributed import scalars
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.scalars import Scalar
from oarlock.errors import InputError
from oarlock.optim.groups import ParamGroup
from oarlock.optim.loss_scaling import create_loss_scaler
from oarlock.optim.lr_scheduler import GroupScheduler
from oarlock.optim.row_optimizer import RowOptimizer
from oarlock.optim.skip_step import SkipStepPolicy
from oarlock.optim.torch_optimizer import OptimizerState, TorchOptimizer
from oarlock.optim.validation_history import ValidationHistory
from oarlock.settings import Settings

_GradientsByReplicas = list[tuple[int, list[Tensor]]]
"""Lists of local gradients, each with the number of ranks that hold the same values."""


@dataclass(slots=True)
class UpdateResult:
    """The numbers of one update, over the global batch. They are equal on all ranks.

    Attributes:
        loss_total: The sum of the losses.
        count: The number that the total is divided by, such as the number of tokens.
        grad_norm: The norm of the gradient of the mean loss, before clipping.
        skipped: Whether the update was skipped.
        stop_votes: How many ranks have asked to stop the run.
        name: The update's name, if the run has several.
    """

    loss_total: Scalar
    count: Scalar
    grad_norm: Scalar
    skipped: Scalar
    stop_votes: Scalar
    name: str = ""


class Optimizer:
    """Updates this rank's parameters and embedding tables, on any parallel layout.

    Args:
        groups: The parameter groups of the whole model.
        parameters: This rank's parameters, under their names in the whole model.
        replica_counts: For each parameter, how many ranks hold the same shard of it as this rank.
        tables: The sparse optimizer of each trainable embedding table.
        steps: The length of the run, which the schedules need.
        history: The past evaluations, which a plateau schedule needs.

    Attributes:
        parts: A PyTorch optimizer for the groups that have no `type`, and one for each that has.
        parameters: This rank's parameters that are in a group.
        tensors: For each parameter, the tensor that its part updates.
        before_step: A function to call once the gradients are clipped. It runs before the
            optimizer's step, because some optimizers overwrite the gradients.
    """

    def __init__(
        self,
        groups: list[ParamGroup],
        parameters: Mapping[str, nn.Parameter],
        replica_counts: Mapping[str, int],
        tables: Mapping[str, RowOptimizer],
        settings: Settings,
        steps: int,
        mesh: Mesh,
        history: ValidationHistory,
    ) -> None:
        self._mesh = mesh
        self._max_norm = settings.clip
        self._history = history
        self.tables = tables
        # A model that has only tables has one empty group, whose rate is not reported.
        self._group_names = [group.name for group in groups if group.parameters]
        by_owner: dict[str, list[ParamGroup]] = {}
        for group in groups:
            local = replace(group, parameters=[n for n in group.parameters if n in parameters])
            by_owner.setdefault(group.key if group.optimizer else "", []).append(local)
        self.parts = [
            TorchOptimizer(own[0].optimizer or settings.optimizer, own, parameters, settings, mesh)
            for own in by_owner.values()
        ]
        self.tensors = {name: each for part in self.parts for name, each in part.tensors.items()}
        self.parameters = {name: parameters[name] for name in self.tensors}
        # The parameters by their number of replicas and their device. If the model is offloaded,
        # the task's parameters are on another device than the model's.
        self._alike: dict[tuple[int, torch.device], list[nn.Parameter]] = {}
        for name, parameter in self.parameters.items():
            key = (replica_counts[name], compat.local_tensor(parameter).device)
            self._alike.setdefault(key, []).append(parameter)

        self.set_total_steps(steps)
        if settings.data.validation is None and self.watched_metrics:
            raise InputError("schedule: a rate that falls on a plateau needs data.validation.")
        self.loss_scaler = create_loss_scaler(settings, mesh.device)
        self.skip_policy = SkipStepPolicy(settings.guard, mesh.device)
        self.before_step: Callable[[], None] | None = None

    def zero_grad(self) -> None:
        """Sets every parameter's gradient to None."""
        for parameter in self.parameters.values():
            parameter.grad = None
        for part in self.parts:
            part.zero_shard_gradients()

    def update(
        self,
        step: int,
        total: Scalar,
        count: Scalar,
        vote: bool,
        change_gradients: Callable[[], None] | None = None,
    ) -> UpdateResult:
        """Normalises and clips the gradients, and updates the weights unless the step is skipped.

        All ranks call this together, after the gradients have been summed over the ranks.

        Args:
            step: The number of this step, counted from 1.
            total: The sum of this rank's losses.
            count: What this rank adds to the loss's divisor, such as its number of tokens.
            vote: Whether this rank asks to stop the run. The votes are summed in the same
                all-reduce as the totals, so that they cost no collective of their own.
            change_gradients: A function to call when the gradients are those of the mean loss, and
                are not clipped yet. That takes a second all-reduce.
        """
        with torch.set_grad_enabled(False):
            if change_gradients is not None:
                (global_count,) = self._mesh.all_reduce_scalars([count])
                self._multiply(self._local_gradients(), self._mean_multiplier(global_count))
                change_gradients()
            gradients = self._local_gradients()
            # A gradient that several ranks hold must count only once in the global norm.
            squares = sum(
                scalars.sum_of_squares(tensors) / replicas for replicas, tensors in gradients
            )
            total, count, squares, votes = self._mesh.all_reduce_scalars(
                [total, count, squares, vote]
            )
            multiplier = self._mean_multiplier(count) if change_gradients is None else 1.0
            norm = squares**0.5 * multiplier
            if self._max_norm is not None:
                multiplier = multiplier * scalars.clamp_max(self._max_norm / (norm + 1e-6), 1.0)
            self._multiply(gradients, multiplier)
            self.loss_scaler.update(norm, count)
            skipped = self.skip_policy.should_skip(step, norm)
            if self.before_step:
                self.before_step()
            for part in self.parts:
                for group, options in zip(part.groups, part.inner.param_groups, strict=True):
                    options.update(self._schedulers[id(group)].options_at(step, self._history))
                part.step(skipped)
            if self.tables and not skipped:
                for table in self.tables.values():
                    table.step(step, self._history)
        return UpdateResult(total, count, norm, skipped, votes)

    def _local_gradients(self) -> _GradientsByReplicas:
        """Returns this rank's gradients as plain tensors, including the tables' gradients."""
        gradients = []
        for (replicas, _), parameters in self._alike.items():
            tensors = [compat.local_tensor(p.grad) for p in parameters if p.grad is not None]
            if tensors:
                gradients.append((replicas, tensors))
        for table in self.tables.values():
            if table.rows is not None:
                assert table.rows.gradient is not None
                gradients.append((table.rows.replica_count, [table.rows.gradient]))
        return gradients

    def _mean_multiplier(self, count: Scalar) -> Scalar:
        """Returns the factor that undoes the loss scaler's, and divides by the global count."""
        divisor = scalars.item_if_free(self.loss_scaler.factor) * count
        # This is 1 / divisor, or 0 if the step counted nothing. An `if` would wait for the device.
        return (count != 0) / (divisor + (count == 0))

    @staticmethod
    def _multiply(gradients: _GradientsByReplicas, multiplier: Scalar) -> None:
        for _, tensors in gradients:
            scalars.multiply_(tensors, multiplier)

    def set_total_steps(self, steps: int) -> None:
        """Starts every schedule afresh, for a run of this many steps."""
        self._schedulers: dict[int, GroupScheduler] = {}
        by_name = {}
        for part in self.parts:
            for group, options in zip(part.groups, part.initial_options, strict=True):
                by_name[group.name] = GroupScheduler(group.schedule, options, steps)
                self._schedulers[id(group)] = by_name[group.name]
        self._reported = {name: by_name[name] for name in self._group_names}
        for table in self.tables.values():
            table.set_total_steps(steps)
            self._reported[table.path] = table.scheduler

    @property
    def watched_metrics(self) -> set[str]:
        """The validation metrics on which a learning rate depends."""
        return {each.metric for each in self._reported.values() if each.metric is not None}

    def learning_rates_at(self, step: int) -> dict[str, float]:
        """Returns the learning rates of a step, under the names with which they are logged.

        `lr` is the first parameter group's rate. Each table, and each parameter group other than
        the default one, also has its rate under `lr/<name>`.
        """
        rates = {}
        for name, scheduler in self._reported.items():
            rate = scheduler.options_at(max(step, 1), self._history).get("lr")
            if name and rate is not None:
                rates[f"lr/{name}"] = float(rate)
        if not rates:
            return {}
        first = next(iter(rates.values()))
        rates.pop("lr/default", None)
        return {"lr": first, **rates}

    def state_dict(self) -> OptimizerState:
        """Returns the PyTorch optimizers' state on this rank. Its tensors are not copies.

        The loss scaler, the skip policy and each table have a `state_dict` of their own.
        """
        merged: OptimizerState = {"state": {}, "groups": {}}
        for state in (part.state_dict() for part in self.parts):
            merged["state"] |= state["state"]
            merged["groups"] |= state["groups"]
        return merged

    def load_state_dict(self, saved: OptimizerState) -> None:
        """Loads saved state. Parameters and options that it does not name stay as they are."""
        for part in self.parts:
            part.load_state_dict(saved)
