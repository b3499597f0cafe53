"""Creates the optimizer, and turns summed gradients into one update."""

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
from oarlock.optim.lr_scheduler import SCHEDULED, GroupScheduler
from oarlock.optim.row_optimizer import RowOptimizer
from oarlock.optim.skip_step import SkipStepPolicy
from oarlock.settings import Settings, TypeBlock

# These treat each element alone, so they can run on a rank's plain shard, past DTensor's dispatch.
_ELEMENTWISE = (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD, torch.optim.Adagrad)

HOST_STATE_KEYS = ("step", "mu_product")
"""State that PyTorch's optimizers keep on the host, unless they are fused or capturable."""


@dataclass(slots=True)
class UpdateResult:
    """A step's figures over the global batch. They are equal on all ranks."""

    loss_total: Scalar
    count: Scalar
    grad_norm: Scalar
    skipped: Scalar
    stop_votes: Scalar
    """How many ranks wish to stop."""


class OptimizerState(TypedDict):
    state: dict[str, dict[str, Any]]
    groups: dict[str, dict[str, Any]]


def create_optimizer(block: TypeBlock, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    target = block.target()
    fused: dict[str, Any] = {}
    options = [{**block.arguments, **group} for group in groups]
    tensors = [tensor for group in groups for tensor in group["params"]]
    if (
        target in _ELEMENTWISE
        and tensors
        and compat.has_fused_kernel(target, tensors[0].device.type)
        and all(tensor.is_floating_point() for tensor in tensors)
        and not any(o.get(n) for o in options for n in ("foreach", "differentiable", "dampening"))
    ):
        fused = {"fused": True}
        block = replace(block, type=compat.without_dynamo_wrappers(target))
    optimizer = block.build(groups, **fused)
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
        # The fused kernel fails if a parameter joins late, or if the first update is skipped.
        for group in optimizer.param_groups:
            for tensor in group["params"] if group["momentum"] else ():
                optimizer.state[tensor]["momentum_buffer"] = torch.zeros_like(tensor)
    return optimizer


def _without_parameters(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name != "params"}


class Optimizer:
    def __init__(
        self,
        groups: list[ParamGroup],
        parameters: Mapping[str, nn.Parameter],
        copies: Mapping[str, int],
        tables: Mapping[str, RowOptimizer],
        settings: Settings,
        steps: int,
        mesh: Mesh,
    ) -> None:
        """The groups are the whole model's. Of this rank's parameters, `copies` ranks have each."""
        self._mesh = mesh
        self._clip = settings.clip
        self.tables = tables
        self._names = [group.name for group in groups if group.parameters]
        self.groups = [
            replace(g, parameters=[n for n in g.parameters if n in parameters]) for g in groups
        ]
        self.parameters = {n: parameters[n] for g in self.groups for n in g.parameters}
        # What the PyTorch optimizer holds for each parameter.
        self.tensors: dict[str, Tensor] = dict(self.parameters)
        if settings.optimizer.target() in _ELEMENTWISE:
            self.tensors = {name: compat.local_tensor(p) for name, p in self.parameters.items()}
        self._shards = [
            (self.parameters[name], tensor)
            for name, tensor in self.tensors.items()
            if tensor is not self.parameters[name]
        ]
        self.inner = create_optimizer(
            settings.optimizer,
            [{**g.options, "params": [self.tensors[n] for n in g.parameters]} for g in self.groups],
        )
        if len(self.inner.param_groups) != len(self.groups):
            raise InputError("optimizer: the factory must keep the groups that it is given.")
        if lay_out := getattr(self.inner, "lay_out_on_mesh", None):  # Muon shares its work out.
            lay_out(mesh, self.groups, settings)
        self._options = [_without_parameters(group) for group in self.inner.param_groups]
        self._shortcut = (
            make_direct_adam_step(self.inner) if settings.runtime.cpu.direct_adam else None
        )
        self.set_total_steps(steps)
        if settings.data.validation is None and any(r.needs_validation for r in self._rates):
            raise InputError("schedule: ReduceLROnPlateau needs data.validation.")
        self.loss_scaler = create_loss_scaler(settings, mesh.device)
        self.before_step: Callable[[], None] | None = None
        """It sees the clipped gradients, which some optimizers then write over."""
        self.skip_policy = SkipStepPolicy(settings.guard, mesh.device)
        self.validation_losses: dict[int, float] = {}
        self._by_copies: dict[int, list[nn.Parameter]] = {}
        for name, parameter in self.parameters.items():
            self._by_copies.setdefault(copies[name], []).append(parameter)

    def record_validation(self, step: int, record: Mapping[str, Any]) -> None:
        if any(rates.needs_validation for rates in self._rates):
            self.validation_losses[step] = record["loss"]

    def set_total_steps(self, steps: int) -> None:
        pairs = zip(self.groups, self._options, strict=True)
        self._rates = [GroupScheduler(group.schedule, options, steps) for group, options in pairs]
        for table in self.tables.values():
            table.set_length(steps)
        self._rates += [table.rates for table in self.tables.values()]

    def learning_rates_at(self, step: int) -> dict[str, float]:
        """`lr` for the first group, and `lr/<name>` for each table, and group but the default."""
        options = [rates.options_at(max(step, 1), self.validation_losses) for rates in self._rates]
        names = [*(self._names or [""]), *(table.path for table in self.tables.values())]
        pairs = zip(names, options, strict=True)
        rates = {f"lr/{n}": float(o["lr"]) for n, o in pairs if n and o.get("lr") is not None}
        first = {"lr": next(iter(rates.values()))} if rates else {}
        return first | {name: rate for name, rate in rates.items() if name != "lr/default"}

    def adapted_options(self) -> dict[str, dict[str, Any]]:
        """What the optimizer itself has written into its groups, as some keep their state."""
        groups = zip(self.groups, self.inner.param_groups, self._options, strict=True)
        return {
            group.name: {
                name: value
                for name, value in _without_parameters(now).items()
                if name not in SCHEDULED and (isinstance(value, Tensor) or value != first.get(name))
            }
            for group, now, first in groups
        }

    def state_dict(self) -> OptimizerState:
        state = {}
        for name, tensor in self.tensors.items():
            if self.inner.state.get(tensor):
                state[name] = self.inner.state[tensor]
        return {"state": state, "groups": self.adapted_options()}

    def load_state_dict(self, saved: OptimizerState) -> None:
        self.load(saved["state"], saved["groups"])

    def load(self, states: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        """The rest of each group's options stay those of the settings."""
        whole = self.inner.state_dict()
        for group, packed in zip(self.groups, whole["param_groups"], strict=True):
            packed.update(options.get(group.name, {}))
            for name, number in zip(group.parameters, packed["params"], strict=True):
                if name in states:
                    whole["state"][number] = whole["state"].get(number, {}) | states[name]
        self.inner.load_state_dict(whole)
        # That gives even scalars the parameter's type and device, though it spares `step`.
        for name, state in states.items():
            tensor = self.tensors[name]
            for key, value in state.items():
                is_scalar = isinstance(value, Tensor) and value.ndim == 0
                if is_scalar and key != "step" and (tensor.ndim or key in HOST_STATE_KEYS):
                    self.inner.state[tensor][key] = value

    def zero_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None
        for _, shard in self._shards:
            shard.grad = None

    def update(self, step: int, total: Scalar, count: Scalar, vote: bool) -> UpdateResult:
        """The figures are this rank's. The gradients are already summed over all ranks."""
        gradients = [
            (copies, [compat.local_tensor(p.grad) for p in parameters if p.grad is not None])
            for copies, parameters in self._by_copies.items()
        ]
        rows = [table.rows for table in self.tables.values() if table.rows is not None]
        gradients = [g for g in gradients if g[1]] + [(r.copies, [r.gradient]) for r in rows]
        with torch.set_grad_enabled(False):
            squares = sum(scalars.sum_of_squares(some) / copies for copies, some in gradients)
            total, count, squares, votes = self._mesh.all_reduce_scalars(
                [total, count, squares, vote]
            )
            scaled = scalars.item_if_free(self.loss_scaler.factor) * count
            correction = (count != 0) / (scaled + (count == 0))  # No count, no gradient.
            norm = squares**0.5 * correction
            if self._clip is not None:
                correction = correction * scalars.clamp_max(self._clip / (norm + 1e-6), 1.0)
            for _, some in gradients:
                scalars.multiply_(some, correction)
            self.loss_scaler.adapt(norm, count)
            skipped = self.skip_policy.should_skip(step, norm)
            for options, rates in zip(self.inner.param_groups, self._rates, strict=False):
                options.update(rates.options_at(step, self.validation_losses))
            if self.before_step:
                self.before_step()
            self._step(skipped)
            if self.tables and not skipped:
                for table in self.tables.values():
                    table.step(step, self.validation_losses)
        return UpdateResult(total, count, norm, skipped, votes)

    def _step(self, skipped: Scalar) -> None:
        for parameter, shard in self._shards:
            shard.grad = None if parameter.grad is None else compat.local_tensor(parameter.grad)
        if isinstance(skipped, Tensor) and self.tensors and compat.supports_found_inf(self.inner):
            # Offloaded weights are on the host, and PyTorch would not wait for this copy.
            home = compat.local_tensor(next(iter(self.tensors.values()))).device
            vars(self.inner)["found_inf"] = skipped.to(home, torch.float32)
        elif skipped or (self._shortcut and self._shortcut()):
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
