"""Builds one PyTorch optimizer on a rank's parameters, steps it, and names its state."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.compat.cpu_kernels import make_direct_adam_step
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.scalars import Scalar
from oarlock.errors import InputError
from oarlock.optim.bf16_adamw import Bf16AdamW
from oarlock.optim.groups import ParamGroup
from oarlock.optim.lr_scheduler import SCHEDULED_OPTIONS
from oarlock.settings import Settings, TypeBlock

# These optimizers update each element on its own. So they can run on a rank's shard as a plain
# tensor, which avoids the cost of DTensor's dispatch.
_ELEMENTWISE = (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD, torch.optim.Adagrad)

_OPTIONS_THAT_PREVENT_FUSING = ("foreach", "differentiable", "dampening")

HOST_STATE_KEYS = ("step", "mu_product")
"""The state that PyTorch's optimizers keep on the host, unless they are fused or capturable."""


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
            f"{block.key}: {block.name} is not an optimizer's class, or a function of the "
            "parameter groups that makes one."
        )
    if not block.is_factory():
        raise InputError(f"{block.key}: give a class or a factory. Oarlock passes the parameters.")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise InputError(f"{block.key}: {block.name} needs a closure, but an update is one pass.")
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


class TorchOptimizer:
    """The PyTorch optimizer of some parameter groups.

    Args:
        block: The optimizer's type and arguments.
        groups: The parameter groups, with only the parameters that this rank holds.
        parameters: This rank's parameters, under their names in the whole model.

    Attributes:
        inner: The PyTorch optimizer.
        tensors: For each parameter, the tensor that `inner` updates. That is the local shard for
            an elementwise optimizer, and otherwise the parameter itself.
        initial_options: Each group's options before any scheduling.
    """

    def __init__(
        self,
        block: TypeBlock,
        groups: list[ParamGroup],
        parameters: Mapping[str, nn.Parameter],
        settings: Settings,
        mesh: Mesh,
    ) -> None:
        self.groups = groups
        self._key = block.key
        own = {name: parameters[name] for group in groups for name in group.parameters}
        self.tensors: dict[str, Tensor] = dict(own)
        if block.target() in (*_ELEMENTWISE, Bf16AdamW):
            self.tensors = {name: compat.local_tensor(p) for name, p in own.items()}
        # Pairs of a DTensor parameter and its local shard, where `inner` was given the shard.
        self._unwrapped = [
            (own[name], tensor) for name, tensor in self.tensors.items() if tensor is not own[name]
        ]
        # If the model is offloaded, the task's parameters are on another device than the model's.
        devices = [compat.local_tensor(parameter).device for parameter in own.values()]
        self._flag_device = min(devices, key=lambda device: device.type != "cpu", default=None)

        param_groups = [
            {**group.options, "params": [self.tensors[name] for name in group.parameters]}
            for group in groups
        ]
        self.inner = create_optimizer(block, param_groups)
        if len(self.inner.param_groups) != len(groups):
            raise InputError(f"{block.key}: the factory must keep the groups that it is given.")
        if isinstance(self.inner, Bf16AdamW):
            if block.target() is not Bf16AdamW:
                raise InputError(
                    f"{block.key}: give {{type: adamw_bf16}}, and not a factory for it."
                )
            self.inner.locate(self.tensors, own, settings.seed)
        # Muon has this method, with which it divides its work among the ranks.
        lay_out_on_mesh = getattr(self.inner, "lay_out_on_mesh", None)
        if lay_out_on_mesh:
            lay_out_on_mesh(mesh, groups, settings)
        self.initial_options = [_options_of(group) for group in self.inner.param_groups]
        self._direct_adam_step = None
        if settings.runtime.cpu.direct_adam:
            self._direct_adam_step = make_direct_adam_step(self.inner)

    def zero_shard_gradients(self) -> None:
        """Drops the gradients that `step` has given to local shards."""
        for _, shard in self._unwrapped:
            shard.grad = None

    def step(self, skipped: Scalar) -> None:
        """Steps the PyTorch optimizer, or has it change nothing if `skipped` is true."""
        for parameter, shard in self._unwrapped:
            shard.grad = None if parameter.grad is None else compat.local_tensor(parameter.grad)
        if isinstance(skipped, Tensor) and self.tensors and compat.supports_found_inf(self.inner):
            # A fused kernel reads `found_inf` on the device, so the host need not wait for it.
            # With offloaded weights it is copied to the host here, and that copy does wait.
            # PyTorch would copy it without blocking, and could read it before it had arrived.
            vars(self.inner)["found_inf"] = skipped.to(self._flag_device, torch.float32)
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
                f"{self._key}: {type(self.inner).__name__} cannot update parameters that are "
                "split between ranks. Use mesh.replicate, or another optimizer.\n"
                f"PyTorch says: {error}"
            ) from error

    def state_dict(self) -> OptimizerState:
        """Returns the PyTorch optimizer's state on this rank. Its tensors are not copies."""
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
            self.groups, self.inner.param_groups, self.initial_options, strict=True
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
        states = {name: state for name, state in saved["state"].items() if name in self.tensors}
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
