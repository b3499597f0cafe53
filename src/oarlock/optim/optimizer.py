"""The update of one step: it normalises and clips the gradients, and steps the optimizer.

`Optimizer` wraps the user's PyTorch optimizer. When `Optimizer.update` is called, each gradient is
already the sum over all ranks (see `parallel.gradients`). A step's loss is a total divided by a
*count*, such as the number of tokens. One all-reduce gives the global total, count and gradient
norm, and one multiplication of the gradients then divides them by the count and clips them.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.compat.cpu_kernels import make_direct_adam_step
from oarlock.distributed import scalars
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.scalars import Scalar
from oarlock.errors import InputError
from oarlock.optim.groups import ParamGroup
from oarlock.optim.loss_scaling import create_loss_scaler
from oarlock.optim.lr_scheduler import SCHEDULED_OPTIONS, GroupScheduler
from oarlock.optim.row_optimizer import RowOptimizer
from oarlock.optim.skip_step import SkipStepPolicy
from oarlock.settings import Settings, TypeBlock

# These optimizers update each element on its own. So they can run on a rank's shard as a plain
# tensor, which avoids the cost of DTensor's dispatch.
_ELEMENTWISE = (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD, torch.optim.Adagrad)

_OPTIONS_THAT_PREVENT_FUSING = ("foreach", "differentiable", "dampening")

HOST_STATE_KEYS = ("step", "mu_product")
"""The state that PyTorch's optimizers keep on the host, unless they are fused or capturable."""

_GradientsByReplicas = list[tuple[int, list[Tensor]]]
"""Lists of local gradients, each with the number of ranks that hold the same values."""


@dataclass(slots=True)
class UpdateResult:
    """The numbers of one step, over the global batch. They are equal on all ranks.

    Attributes:
        loss_total: The sum of the losses.
        count: The number that the total is divided by, such as the number of tokens.
        grad_norm: The norm of the gradient of the mean loss, before clipping.
        skipped: Whether the update was skipped.
        stop_votes: How many ranks have asked to stop the run.
    """

    loss_total: Scalar
    count: Scalar
    grad_norm: Scalar
    skipped: Scalar
    stop_votes: Scalar


class OptimizerState(TypedDict):
    """The state of the PyTorch optimizer, keyed by names so that any layout can load it.

    Attributes:
        state: For each parameter that has any state, its entries, such as `exp_avg`.
        groups: For each parameter group, the options that the optimizer has changed itself.
    """

    state: dict[str, dict[str, Any]]
    groups: dict[str, dict[str, Any]]


def create_optimizer(block: TypeBlock, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    """Builds the PyTorch optimizer that the settings name, with a fused kernel where possible."""
    target = block.target()
    defaults: dict[str, Any] = {}
    if _can_fuse(block, groups):
        defaults = {"fused": True}
        block = replace(block, type=compat.without_dynamo_wrappers(target))
    optimizer = block.build(groups, **defaults)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(
            f"optimizer: {block.name} is not an optimizer's class, or a function of the "
            "parameter groups that makes one."
        )
    if not block.is_factory():
        raise InputError("optimizer: give its class or a factory. Oarlock passes the parameters.")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise InputError(f"optimizer: {block.name} needs a closure, but a step is one pass only.")
    if target is torch.optim.SGD and optimizer.defaults["fused"]:
        # Without these buffers, the fused kernel fails if a parameter gets its first gradient
        # later than the others, or if the first update is skipped.
        for group in optimizer.param_groups:
            if group["momentum"]:
                for tensor in group["params"]:
                    optimizer.state[tensor]["momentum_buffer"] = torch.zeros_like(tensor)
    return optimizer


def _can_fuse(block: TypeBlock, groups: list[dict[str, Any]]) -> bool:
    """Returns whether PyTorch has a fused kernel for this optimizer, its options and tensors."""
    target = block.target()
    tensors = [tensor for group in groups for tensor in group["params"]]
    if target not in _ELEMENTWISE or not tensors:
        return False
    if not compat.has_fused_kernel(target, tensors[0].device.type):
        return False
    for group in groups:
        options = {**block.arguments, **group}
        if any(options.get(name) for name in _OPTIONS_THAT_PREVENT_FUSING):
            return False
    return all(tensor.is_floating_point() for tensor in tensors)


def _options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name != "params"}


class Optimizer:
    """Updates this rank's parameters and embedding tables, on any parallel layout.

    Args:
        groups: The parameter groups of the whole model.
        parameters: This rank's parameters, under their names in the whole model.
        replica_counts: For each parameter, how many ranks hold the same shard of it as this rank.
        tables: The sparse optimizer of each trainable embedding table.
        steps: The length of the run, which the schedules need.

    Attributes:
        inner: The PyTorch optimizer.
        groups: The parameter groups, with only the parameters that this rank holds.
        parameters: This rank's parameters that are in a group.
        tensors: For each parameter, the tensor that `inner` updates. That is the local shard for
            an elementwise optimizer, and otherwise the parameter itself.
        before_step: A function to call once the gradients are clipped. It runs before the
            optimizer's step, because some optimizers overwrite the gradients.
        validation_losses: The validation loss by step, if a `ReduceLROnPlateau` needs it.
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
    ) -> None:
        self._mesh = mesh
        self._max_norm = settings.clip
        self.tables = tables
        self._group_names = [group.name for group in groups if group.parameters]
        self.groups = [
            replace(group, parameters=[name for name in group.parameters if name in parameters])
            for group in groups
        ]
        self.parameters = {
            name: parameters[name] for group in self.groups for name in group.parameters
        }
        # The parameters by their number of replicas and their device. If the model is offloaded,
        # the task's parameters are on another device than the model's.
        self._alike: dict[tuple[int, torch.device], list[nn.Parameter]] = {}
        for name, parameter in self.parameters.items():
            key = (replica_counts[name], compat.local_tensor(parameter).device)
            self._alike.setdefault(key, []).append(parameter)

        self.tensors: dict[str, Tensor] = dict(self.parameters)
        if settings.optimizer.target() in _ELEMENTWISE:
            self.tensors = {name: compat.local_tensor(p) for name, p in self.parameters.items()}
        # Pairs of a DTensor parameter and its local shard, where `inner` was given the shard.
        self._unwrapped = [
            (self.parameters[name], tensor)
            for name, tensor in self.tensors.items()
            if tensor is not self.parameters[name]
        ]

        self.inner = self._create_inner(settings)
        self._initial_options = [_options_of(group) for group in self.inner.param_groups]
        self._direct_adam_step = None
        if settings.runtime.cpu.direct_adam:
            self._direct_adam_step = make_direct_adam_step(self.inner)

        self.set_total_steps(steps)
        if settings.data.validation is None and self._needs_validation():
            raise InputError("schedule: ReduceLROnPlateau needs data.validation.")
        self.validation_losses: dict[int, float] = {}
        self.loss_scaler = create_loss_scaler(settings, mesh.device)
        self.skip_policy = SkipStepPolicy(settings.guard, mesh.device)
        self.before_step: Callable[[], None] | None = None

    def _create_inner(self, settings: Settings) -> torch.optim.Optimizer:
        param_groups = [
            {**group.options, "params": [self.tensors[name] for name in group.parameters]}
            for group in self.groups
        ]
        inner = create_optimizer(settings.optimizer, param_groups)
        if len(inner.param_groups) != len(self.groups):
            raise InputError("optimizer: the factory must keep the groups that it is given.")
        # Muon has this method, with which it divides its work among the ranks.
        lay_out_on_mesh = getattr(inner, "lay_out_on_mesh", None)
        if lay_out_on_mesh:
            lay_out_on_mesh(self._mesh, self.groups, settings)
        return inner

    def zero_grad(self) -> None:
        """Sets every parameter's gradient to None."""
        for parameter in self.parameters.values():
            parameter.grad = None
        for _, shard in self._unwrapped:
            shard.grad = None

    def update(self, step: int, total: Scalar, count: Scalar, vote: bool) -> UpdateResult:
        """Normalises and clips the gradients, and updates the weights unless the step is skipped.

        All ranks call this together, after the gradients have been summed over the ranks.

        Args:
            step: The number of this step, counted from 1.
            total: The sum of this rank's losses.
            count: What this rank adds to the loss's divisor, such as its number of tokens.
            vote: Whether this rank asks to stop the run. The votes are summed in the same
                all-reduce as the totals, so that they cost no collective of their own.
        """
        gradients = self._local_gradients()
        with torch.set_grad_enabled(False):
            # A gradient that several ranks hold must count only once in the global norm.
            squares = sum(
                scalars.sum_of_squares(tensors) / replicas for replicas, tensors in gradients
            )
            total, count, squares, votes = self._mesh.all_reduce_scalars(
                [total, count, squares, vote]
            )
            norm = self._normalise_and_clip_gradients(gradients, squares, count)
            self.loss_scaler.update(norm, count)
            skipped = self.skip_policy.should_skip(step, norm)
            # The zip stops before the tables' schedulers, which `RowOptimizer.step` applies.
            for group, scheduler in zip(self.inner.param_groups, self._schedulers, strict=False):
                group.update(scheduler.options_at(step, self.validation_losses))
            if self.before_step:
                self.before_step()
            self._step_inner(skipped)
            if self.tables and not skipped:
                for table in self.tables.values():
                    table.step(step, self.validation_losses)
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

    def _normalise_and_clip_gradients(
        self, gradients: _GradientsByReplicas, squares: Scalar, count: Scalar
    ) -> Scalar:
        """Turns the gradients into those of the mean loss, and clips them by their global norm.

        One multiplication undoes the loss scaler's factor, divides by `count` and clips. `squares`
        is the squared global norm of the gradients as they are given. Returns the norm of the mean
        loss's gradient, before clipping.
        """
        divisor = scalars.item_if_free(self.loss_scaler.factor) * count
        # This is 1 / divisor, or 0 if the step counted nothing. An `if` would wait for the device.
        multiplier = (count != 0) / (divisor + (count == 0))
        norm = squares**0.5 * multiplier
        if self._max_norm is not None:
            clip_coefficient = scalars.clamp_max(self._max_norm / (norm + 1e-6), 1.0)
            multiplier = multiplier * clip_coefficient
        for _, tensors in gradients:
            scalars.multiply_(tensors, multiplier)
        return norm

    def _step_inner(self, skipped: Scalar) -> None:
        """Steps the PyTorch optimizer, or has it change nothing if `skipped` is true."""
        for parameter, shard in self._unwrapped:
            shard.grad = None if parameter.grad is None else compat.local_tensor(parameter.grad)
        if isinstance(skipped, Tensor) and self.tensors and compat.supports_found_inf(self.inner):
            # A fused kernel reads `found_inf` on the device, so the host need not wait for it.
            # With offloaded weights it is copied to the host here, and that copy does wait.
            # PyTorch would copy it without blocking, and could read it before it had arrived.
            devices = [device for _, device in self._alike]
            device = min(devices, key=lambda device: device.type != "cpu")
            vars(self.inner)["found_inf"] = skipped.to(device, torch.float32)
        elif skipped:
            return
        elif self._direct_adam_step:
            has_stepped = self._direct_adam_step()
            if has_stepped:
                return
        try:
            self.inner.step()
        except RuntimeError as error:
            if not compat.is_dtensor_error(error):
                raise
            raise InputError(
                f"optimizer: {type(self.inner).__name__} cannot update parameters that are split "
                f"between ranks. Use mesh.replicate, or another optimizer.\nPyTorch says: {error}"
            ) from error

    def set_total_steps(self, steps: int) -> None:
        """Starts every schedule afresh, for a run of this many steps."""
        self._schedulers = [
            GroupScheduler(group.schedule, options, steps)
            for group, options in zip(self.groups, self._initial_options, strict=True)
        ]
        for table in self.tables.values():
            table.set_total_steps(steps)
            self._schedulers.append(table.scheduler)

    def _needs_validation(self) -> bool:
        return any(scheduler.needs_validation for scheduler in self._schedulers)

    def record_validation(self, step: int, record: Mapping[str, Any]) -> None:
        """Keeps the `loss` from a validation's metrics, if a `ReduceLROnPlateau` needs it."""
        if self._needs_validation():
            self.validation_losses[step] = record["loss"]

    def learning_rates_at(self, step: int) -> dict[str, float]:
        """Returns the learning rates of a step, under the names with which they are logged.

        `lr` is the first parameter group's rate. Each table, and each parameter group other than
        the default one, also has its rate under `lr/<name>`.
        """
        # A model that has only tables has one empty group, whose rate is not reported.
        group_names = self._group_names or [""]
        names = [*group_names, *(table.path for table in self.tables.values())]
        rates = {}
        for name, scheduler in zip(names, self._schedulers, strict=True):
            rate = scheduler.options_at(max(step, 1), self.validation_losses).get("lr")
            if name and rate is not None:
                rates[f"lr/{name}"] = float(rate)
        if not rates:
            return {}
        first = next(iter(rates.values()))
        rates.pop("lr/default", None)
        return {"lr": first, **rates}

    def state_dict(self) -> OptimizerState:
        """Returns the PyTorch optimizer's state on this rank. Its tensors are not copies.

        The loss scaler, the skip policy and each table have a `state_dict` of their own.
        """
        state = {}
        for name, tensor in self.tensors.items():
            if self.inner.state.get(tensor):
                state[name] = self.inner.state[tensor]
        return {"state": state, "groups": self._changed_group_options()}

    def _changed_group_options(self) -> dict[str, dict[str, Any]]:
        """Returns the options that the optimizer has written into its groups.

        Some optimizers keep state in `param_groups`. An option that is a tensor always counts as
        changed. The `SCHEDULED_OPTIONS`, such as `lr`, are always left out.
        """
        changed = {}
        for group, current, initial in zip(
            self.groups, self.inner.param_groups, self._initial_options, strict=True
        ):
            changed[group.name] = {
                name: value
                for name, value in _options_of(current).items()
                if name not in SCHEDULED_OPTIONS
                and (isinstance(value, Tensor) or value != initial.get(name))
            }
        return changed

    def load_state_dict(self, saved: OptimizerState) -> None:
        """Loads saved state. Parameters and options that it does not name stay as they are."""
        states = saved["state"]
        merged = self.inner.state_dict()
        for group, packed in zip(self.groups, merged["param_groups"], strict=True):
            packed.update(saved["groups"].get(group.name, {}))
            for name, index in zip(group.parameters, packed["params"], strict=True):
                if name in states:
                    merged["state"][index] = merged["state"].get(index, {}) | states[name]
        self.inner.load_state_dict(merged)
        # PyTorch has just cast every tensor but `step` to its parameter's dtype and device. That
        # is wrong for scalar state, so the saved scalars are put back.
        for name, state in states.items():
            tensor = self.tensors[name]
            for key, value in state.items():
                is_scalar = isinstance(value, Tensor) and value.ndim == 0
                if is_scalar and key != "step" and (tensor.ndim or key in HOST_STATE_KEYS):
                    self.inner.state[tensor][key] = value
