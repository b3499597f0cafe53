"""Sharded data parallel, on FSDP2: a rank keeps its part of each weight, gradient and state."""

import functools
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)

from oarlock import compat
from oarlock.mesh import Mesh
from oarlock.parallel.lockstep import Lockstep
from oarlock.settings.schema import Sharding


def _shared_parameters(model: nn.Module, units: list[str]) -> set[nn.Parameter]:
    """Those that two units, or a unit and the rest, both hold. They are gathered with the rest."""
    inside = [model.get_submodule(unit) for unit in units]
    holders = Counter(parameter for unit in inside for parameter in unit.parameters())
    pending = [model]
    while pending:
        module = pending.pop()
        holders.update(module.parameters(recurse=False))
        pending += [child for child in module.children() if child not in inside]
    return {parameter for parameter, count in holders.items() if count > 1}


class Shards:
    def __init__(
        self,
        model: nn.Module,
        units: list[str],
        mesh: Mesh,
        settings: Sharding,
        compute_dtype: torch.dtype | None,
    ) -> None:
        self.used: set[str] = set()
        self._root: Any = model
        self._keep_gathered = settings.keep_gathered
        self._lockstep = Lockstep(mesh) if mesh.layout.shard > 1 and units else None
        self._watched: set[nn.Parameter] = set()
        self._units: list[Any] = []
        axes = ("replicate", "shard") if mesh.layout.replicate > 1 else ("shard",)
        precision = MixedPrecisionPolicy(cast_forward_inputs=False)
        if settings.gather_in == "compute" and compute_dtype is not None:
            precision = MixedPrecisionPolicy(
                compute_dtype, torch.float32, cast_forward_inputs=False
            )
        offload = CPUOffloadPolicy(pin_memory=mesh.device.type != "cpu")
        shard = functools.partial(
            fully_shard,
            mesh=mesh.device_mesh(*axes),
            mp_policy=precision,
            offload_policy=offload if settings.offload else OffloadPolicy(),
        )
        # FSDP cannot cut a scalar, and cuts only what is contiguous.
        scalars = {parameter for parameter in model.parameters() if parameter.ndim == 0}
        for parameter in model.parameters():
            parameter.data = parameter.data.contiguous()
        shared = _shared_parameters(model, units)
        for path in [*units, ""]:
            unit = model.get_submodule(path)
            if path and self._lockstep:  # Before FSDP's own hook, which this must precede.
                unit.register_forward_hook(functools.partial(self._leaving, path))
            shard(
                unit,
                reshard_after_forward=bool(path) and not settings.keep_gathered,
                ignored_params=scalars | shared if path else scalars,
            )
            if path and self._lockstep:
                unit.register_forward_pre_hook(
                    functools.partial(self._entering, path), prepend=True
                )
            self._units.append(unit)
        self._names = {path: self._names_within(path) for path in [*units, ""]}
        for path, unit in zip(self._names, self._units, strict=True):
            unit.register_forward_pre_hook(functools.partial(self._watch_gathered, path))
            # The step divides by the global count. FSDP's own division is wrong in some layouts.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            compat.reduce_unused_parameters(unit)

    def _names_within(self, path: str) -> dict[str, str]:
        """The model's name for each trainable shard that the module at `path` can reach."""
        names = {parameter: name for name, parameter in self._root.named_parameters()}
        within = self._root.get_submodule(path).named_parameters()
        return {n: names[p] for n, p in within if p.requires_grad and compat.local(p) is not p}

    def _watch_gathered(self, path: str, unit: nn.Module, _: Any) -> None:
        """Gradients arrive at FSDP's gathered parameters, which exist from the first pass on."""
        for inner, name in self._names.pop(path, {}).items():
            parameter = unit.get_parameter(inner)
            if compat.local(parameter) is parameter and parameter not in self._watched:
                self._watched.add(parameter)
                parameter.register_post_accumulate_grad_hook(functools.partial(self._arrived, name))

    def _arrived(self, name: str, parameter: Tensor) -> None:
        if parameter.grad is not None:
            self.used.add(name)

    def _entering(self, path: str, *_: Any) -> None:
        assert self._lockstep is not None
        self._lockstep.reach(f"the forward pass of {path}")

    def _leaving(self, path: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        lockstep, pending = self._lockstep, [f"the backward pass of {path}"]

        def reached(_: Tensor) -> None:
            if lockstep and pending:
                lockstep.reach(pending.pop())

        for tensor in compat.tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(reached)

    def settle(self) -> None:
        """After this, each shard stays where it is in memory."""
        compat.settle_shards(self._root)

    def before_pass(self, is_first: bool, is_last: bool) -> None:
        if is_first:
            self.used = set()
            self.release()  # The loop's body may have run the model.
        # Each pass scatters its gradients, so they stay small. Replicas add them up only once.
        self._root.set_requires_all_reduce(is_last)
        self._root.set_reshard_after_backward(is_last or not self._keep_gathered)
        self.begin("training")

    def begin(self, kind: str) -> None:
        if self._lockstep:
            self._lockstep.begin(kind)

    def after_pass(self) -> None:
        if self._lockstep:
            self._lockstep.end()

    def release(self) -> None:
        """Frees gathered weights that no backward pass will."""
        for unit in self._units:
            unit.reshard()
