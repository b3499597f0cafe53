"""Sharded data parallelism (`mesh.shard`), as in FSDP and ZeRO-3, built on PyTorch's `fully_shard`.

Each rank keeps one shard of every weight, and the matching shard of its gradient and optimizer
state. The model is divided into *units*: usually its blocks, and the root for everything else.
Just before a unit runs, FSDP all-gathers its weights, and after the unit's backward pass it
reduce-scatters the gradients. With `mesh.replicate` as well, replicas then sum their shards.

`ShardedDataParallel` adds what the engine needs on top of that: gradients are summed and not
averaged, unused parameters are tracked, and a pipeline gathers and reduces each unit once a step.
`fsdp_unit` lets the model and the task use a unit's weights outside the unit's `forward`, and
`lockstep` turns ranks that run different units into an error.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Set
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)

from oarlock import compat
from oarlock.compat import fsdp as fsdp_compat
from oarlock.distributed.mesh import Mesh
from oarlock.errors import InputError, join_names
from oarlock.parallel.data_parallel import late_gradient_error
from oarlock.parallel.expert_parallel import ExpertPrefetch, FsdpUnit, find_expert_weights
from oarlock.parallel.fsdp_unit import PassState, ShardedWeight, Unit
from oarlock.parallel.lockstep import LockstepCheck
from oarlock.parallel.weight_writes import WriteBack, watch_data_attribute
from oarlock.settings.schema import ShardingConfig

Params = ParamSpec("Params")
Result = TypeVar("Result")


class ShardedDataParallel:
    """Shards a model in place with `fully_shard`, and controls when it gathers and reduces.

    Args:
        names: For each name of a parameter on this rank, its name in the whole model.
        units: The paths of the modules that are gathered one at a time.
        experts: The paths of modules that are already split over the expert axis. Each becomes a
            unit too, and is sharded over the ranks that hold the same experts.
        compute_dtype: The dtype of mixed precision, if the run uses it.
        compares_writes: Whether to refuse a model whose ranks write different values to a weight.
        is_pipelined: Whether the model is cut into pipeline stages, which a companion is not.

    Attributes:
        managed_names: The parameters that FSDP shards, which are all but the scalars.
        used_names: The managed parameters that have got a gradient on this rank in this step.
        gathered_names: Maps each unsharded parameter that FSDP has gathered so far to its name.
            Autograd accumulates the gradients in these tensors, and not in the shards.
    """

    def __init__(
        self,
        model: nn.Module,
        names: Mapping[str, str],
        units: list[str],
        experts: list[str],
        mesh: Mesh,
        settings: ShardingConfig,
        compute_dtype: torch.dtype | None,
        compares_writes: bool,
        is_pipelined: bool,
    ) -> None:
        self._root: FsdpUnit = model
        self._device = mesh.device
        self._is_pipelined = is_pipelined
        self._keep_gathered = settings.keep_gathered or self._is_pipelined
        self.used_names: set[str] = set()
        self.gathered_names: dict[Tensor, str] = {}
        # The parameters whose reduction a pipeline has started in this step.
        self._reduced: set[str] = set()
        self._lockstep = LockstepCheck(mesh) if mesh.layout.data_ranks > 1 else None
        self._has_blocks = self._lockstep is not None and any(mesh.all_gather_object(bool(units)))
        self._state = PassState(self.check_lockstep, self._hook_gathered_weight)
        self._data_attribute = watch_data_attribute()
        self._is_in_free_call = False
        self._is_backward_finished = False
        # Whether the step has begun with forward passes, after which the task may have gradients.
        self._follows_forward_passes = False
        # The units that an earlier call has held, and whose backward pass is still to come.
        self._held_for_earlier_calls: list[Unit] = []

        _prepare_parameters(model, "cpu" if settings.offload else mesh.device)
        shared = _shared_parameters(model, units)
        original_names = {parameter: names[name] for name, parameter in model.named_parameters()}
        scalars = {parameter for parameter in model.parameters() if parameter.ndim == 0}
        split = find_expert_weights(model) if experts else set()
        _refuse_shared_experts([original_names[weight] for weight in split & shared])
        # Inner units have to be sharded before the units around them, so the root comes last.
        self._units: dict[str, Unit] = {}
        for path in dict.fromkeys([*experts, *units, ""]):
            axes = _mesh_axes(mesh, is_expert=path in experts)
            ignored = scalars | shared if path else scalars
            if path in experts:  # A weight that all experts share is left to the unit around them.
                ignored = ignored | (original_names.keys() - split)
            shard = functools.partial(
                fully_shard,
                mesh=mesh.device_mesh(*axes),
                reshard_after_forward=bool(path) and not self._keep_gathered,
                mp_policy=_precision_policy(settings, compute_dtype),
                offload_policy=_offload_policy(settings, mesh.device),
                ignored_params=ignored,
            )
            write_back = WriteBack(mesh, axes, self._lockstep if compares_writes else None)
            self._units[path] = Unit(
                path,
                model.get_submodule(path),
                shard,
                original_names,
                self._state,
                write_back,
                self._finish_backward,
                mesh.device,
            )
        if experts and mesh.layout.expert_shard > 1:
            modules = {path: unit.module for path, unit in self._units.items()}
            blocks = {path: modules[path] for path in units if path and path not in experts}
            expert_units = {path: modules[path] for path in experts}
            ExpertPrefetch(model, blocks, expert_units, self._keep_gathered)
        model.register_forward_pre_hook(self._enter_model, prepend=True)
        model.register_forward_hook(self._leave_model, always_call=True)

        # From here on, the model's parameters are the shards.
        self.managed_names = {w.name for unit in self._units.values() for w in unit.weights}
        self._trainable_by_unit = {
            path: trainable
            for path, unit in self._units.items()
            if (trainable := {w.name for w in unit.weights if w.shard.requires_grad})
        }

    def lazy_init(self) -> None:
        """Runs FSDP's lazy set-up now, after which each shard stays where it is in memory."""
        fsdp_compat.lazy_init(self._root)

    @property
    def is_used_by_task(self) -> bool:
        """Whether the task has ever used a weight or called the model, which takes all ranks."""
        return self._state.is_used_by_task

    # Hooks.

    @compat.disable_dynamo
    def _enter_model(self, *_: object) -> None:
        """Begins a call of the model. If the engine did not make it, it is a pass of its own."""
        if not self._state.shows_proxies:
            self._is_in_free_call = True
            self._show_proxies(True)

    @compat.disable_dynamo
    def _leave_model(self, *_: object) -> None:
        if self._units[""].is_running:
            return
        self._state.is_after_forward = not self._is_in_free_call
        if self._is_in_free_call:
            self._is_in_free_call = False
            self._keep_writes()
            self._show_proxies(False)
            # The user's loop may go on to change a weight. If the weight were still gathered, that
            # would change FSDP's temporary copy, and not the shard.
            if not torch.is_grad_enabled():
                self.reshard()

    def _hook_gathered_weight(self, weight: ShardedWeight) -> None:
        if weight.whole is not None and weight.whole.requires_grad:
            self.gathered_names[weight.whole] = weight.name
            hook = functools.partial(self._gradient_hook, weight.name)
            weight.whole.register_post_accumulate_grad_hook(hook)

    def _gradient_hook(self, name: str, parameter: Tensor) -> None:
        if name in self._reduced:
            raise late_gradient_error(name)
        if parameter.grad is not None:
            self.used_names.add(name)

    def _finish_backward(self, reduce_remaining_units: Callable[[], object]) -> None:
        """Ends a backward pass, in which the held units are the last to be reduced."""
        self._is_backward_finished = True
        self._state.is_finishing = True
        try:
            reduce_remaining_units()
        finally:
            self._state.is_finishing = False
        if not self._is_pipelined:  # A pipeline has the graphs of other micro-batches in flight.
            self._held_for_earlier_calls = []
            self._release()

    # The form of the weights.

    def _show_proxies(self, is_on: bool) -> None:
        """Switches between the proxies that passes need, and the shards that all else needs."""
        if is_on == self._state.shows_proxies:
            return
        self._state.shows_proxies = is_on
        self._state.is_after_forward = False
        self._state.awaits_backward = is_on
        if is_on:
            self._data_attribute.__enter__()
        else:
            self._follows_forward_passes = False
            self._data_attribute.__exit__()
        for unit in self._units.values():
            unit.show_weights()

    def _keep_writes(self) -> None:
        for unit in self._state.held:
            unit.keep_writes()

    def _release(self) -> list[Unit]:
        """Ends the holds that no backward pass is waiting for, and returns those units."""
        units = [unit for unit in self._state.held if unit not in self._held_for_earlier_calls]
        for unit in units:
            unit.release()
        return units

    def reshard(self) -> None:
        """Frees the gathered weights, and leaves the model with its shards."""
        self.free_weights()
        self._show_proxies(False)

    def free_weights(self) -> None:
        """Frees the gathered weights between two passes, so that the next one reads the shards."""
        self._release()
        for unit in self._units.values():
            unit.reset()
            unit.module.reshard()

    def close(self) -> None:
        """Takes the proxies out of the model, if an error has ended the run during a pass."""
        self._show_proxies(False)

    def set_requires_grad(self, names: Set[str], requires_grad: bool) -> None:
        """Freezes or thaws all forms of these weights."""
        for unit in self._units.values():
            for weight in unit.weights:
                if weight.name in names:
                    weight.set_requires_grad(requires_grad)

    def weight_sources(self) -> dict[str, Callable[[], Tensor]]:
        """Returns, by name, a function that gives the form that a weight has at that moment."""
        return {w.name: w.shown for unit in self._units.values() for w in unit.weights}

    def with_gathered_weights(self, function: Callable[Params, Result]) -> Callable[Params, Result]:
        """Wraps a function in the hooks that run around the root's `forward`."""
        hooked = self._with_fsdp_hooks(function)

        def call(*args: Params.args, **kwargs: Params.kwargs) -> Result:
            with self._units[""].running():
                return hooked(*args, **kwargs)

        return call

    def _with_fsdp_hooks(self, function: Callable[Params, Result]) -> Callable[Params, Result]:
        # FSDP can wrap only a method of the root, so the function becomes one for a moment.
        root: nn.Module = self._root
        vars(root)["like_forward"] = lambda *args, **kwargs: function(*args, **kwargs)
        register_fsdp_forward_method(root, "like_forward")
        return vars(root).pop("like_forward")

    # Passes. The proxies stay between a step's passes, because the task may be called there.

    def _begin_step(self) -> None:
        """Clears what the user's loop or an unfinished step may have left behind."""
        self.reshard()
        self.used_names = set()
        for unit in self._units.values():
            fsdp_compat.drop_gradients(unit.module)

    def _begin_pass(self, kind: str) -> None:
        self._show_proxies(True)
        self._state.is_after_forward = False
        if self._lockstep:
            self._lockstep.begin_pass(kind)

    def _end_pass(self) -> None:
        """Checks that the other ranks have also reached the end of the pass."""
        self._keep_writes()
        if self._lockstep:
            self._lockstep.end_pass()

    @contextlib.contextmanager
    def training_pass(self, is_first: bool, is_last: bool) -> Iterator[None]:
        """Wraps a micro-batch, which may be the first or the last of its step."""
        if is_first and not self._follows_forward_passes:
            self._begin_step()
        self._follows_forward_passes = False
        # Every micro-batch reduce-scatters its gradients, so that a rank keeps only their shards.
        # The all-reduce over `mesh.replicate` runs only once, in the last micro-batch.
        self._root.set_requires_all_reduce(is_last)
        self._root.set_reshard_after_backward(is_last or not self._keep_gathered)
        self._begin_pass("training")
        yield
        self._end_pass()

    @contextlib.contextmanager
    def forward_pass(self, kind: str) -> Iterator[None]:
        """Wraps any other forward pass of the engine's. `kind` names it for `LockstepCheck`."""
        if not self._state.shows_proxies:
            self._begin_step()
            self._follows_forward_passes = True
        self._begin_pass(kind)
        yield
        self._end_pass()
        if not torch.is_grad_enabled():
            for unit in self._release():
                if unit.path and not self._keep_gathered:
                    unit.module.reshard()

    @contextlib.contextmanager
    def call_pass(self) -> Iterator[None]:
        """Wraps a call of this model that is part of another model's pass."""
        self._held_for_earlier_calls = list(self._state.held)
        self._begin_pass("call")
        try:
            yield
            self._end_pass()
        finally:
            self._show_proxies(False)

    @contextlib.contextmanager
    def backward_pass(self) -> Iterator[None]:
        """Wraps the engine's backward pass, which is the only one that reduces gradients."""
        self._keep_writes()
        self._state.awaits_backward = False
        self._is_backward_finished = False
        yield
        # FSDP has not noticed the pass if that reached the weights only through their proxies.
        if not self._is_backward_finished and not self._is_pipelined:
            fsdp_compat.finish_backward(self._root)
        self._state.awaits_backward = True

    def abandon_pass(self) -> None:
        """Forgets a pass that has no backward pass or that an exception ended, and reshards."""
        self._held_for_earlier_calls = []
        self._reduced = set()
        if self._lockstep:
            self._lockstep.abandon_pass()
        fsdp_compat.abandon_pass(self._root)
        self._root.set_requires_gradient_sync(True)
        self._root.set_is_last_backward(True)
        self.reshard()

    def end_forward_passes(self) -> None:
        """Forgets forward passes that made a graph, but lets the task go on to use the weights."""
        self.abandon_pass()
        self._show_proxies(True)
        self._follows_forward_passes = True
        self._state.is_after_forward = True

    def check_lockstep(self, event: str) -> None:
        """Checks that all of FSDP's ranks reach `event` at the same point of the current pass."""
        if self._state.before_collectives:
            self._state.before_collectives()
        if self._lockstep and self._has_blocks:
            self._lockstep.check(event)

    def call_before_collectives(self, function: Callable[[], None] | None) -> None:
        """Has a function called before each unit is gathered or reduced, or ends that."""
        self._state.before_collectives = function

    # Pipelines.

    @contextlib.contextmanager
    def pipeline_step(self) -> Iterator[None]:
        """Wraps a pipeline's step, in which each unit is gathered once and reduced once.

        The passes of a pipeline's micro-batches interleave, so FSDP cannot tell which is the last.
        Its reductions are held back until `reduce_during_backward` or `reduce_unit` starts them.
        The units that are left are reduced at the end.
        """
        if not self._follows_forward_passes:
            self._begin_step()
        self._show_proxies(True)
        self._follows_forward_passes = False
        self._root.set_requires_gradient_sync(False)
        self._root.set_reshard_after_backward(False)
        self._root.set_is_last_backward(False)  # Otherwise each pass would wait for the reductions.
        yield
        self._root.set_reshard_after_backward(True)
        self._root.set_is_last_backward(True)
        with self._gradient_sync_for(list(self.reducible_units(self.managed_names))):
            self._run_empty_backward()
        self._root.set_requires_gradient_sync(True)
        self._reduced = set()

    def reducible_units(self, final: Set[str]) -> dict[str, set[str]]:
        """Returns the units that are not reduced yet, and whose gradients are all in `final`.

        The result maps a unit's path to the names of its trainable parameters.
        """
        return {
            path: names
            for path, names in reversed(self._trainable_by_unit.items())
            if names <= final and names.isdisjoint(self._reduced)
        }

    @contextlib.contextmanager
    def reduce_during_backward(self, final: Set[str], reached: Set[str]) -> Iterator[None]:
        """Wraps a backward pass, in which FSDP reduces each of the `reducible_units` when done.

        Args:
            final: The parameters whose gradients no later pass of this step changes.
            reached: The parameters in the pass's graph. They must be the same on all ranks.
        """
        reducible = self.reducible_units(final)
        due = {path: names for path, names in reducible.items() if names & reached}
        with self._gradient_sync_for(list(due)):
            yield
        # FSDP misses a unit if the pass reaches its weight without going through the unit's
        # output. Such a weight still has its unsharded gradient, and has to be reduced later.
        missed = {name for whole, name in self.gathered_names.items() if whole.grad is not None}
        for names in due.values():
            if names.isdisjoint(missed):
                self._reduced |= names

    def reduce_unit(self, path: str) -> None:
        """Starts the reduction of one of the `reducible_units`, between passes."""
        with self._gradient_sync_for([path]):
            self._run_empty_backward()
        self._reduced |= self._trainable_by_unit[path]

    @contextlib.contextmanager
    def _gradient_sync_for(self, paths: list[str]) -> Iterator[None]:
        """Lets FSDP reduce the gradients of these units, until the `with` block ends."""
        for path in paths:
            self._units[path].module.set_requires_gradient_sync(True, recurse=False)
        yield
        for path in paths:
            self._units[path].module.set_requires_gradient_sync(False, recurse=False)

    def _run_empty_backward(self) -> None:
        """Runs a trivial backward pass, at whose end FSDP reduces the units that are set to sync.

        PyTorch has no other public way to reduce some units between backward passes.
        """
        with torch.enable_grad(), self.backward_pass():
            leaf = torch.zeros((), device=self._device, requires_grad=True)
            self._with_fsdp_hooks(torch.clone)(leaf).backward()


def _refuse_shared_experts(names: list[str]) -> None:
    if names:
        raise InputError(
            f"mesh.expert: several blocks share {join_names(sorted(names))}, and such experts "
            "cannot be sharded or offloaded as well. Use mesh.expert or mesh.shard alone."
        )


def _mesh_axes(mesh: Mesh, is_expert: bool) -> list[str]:
    """Returns the axes of a unit's device mesh. The last is the one that shards it."""
    prefix = "expert_" if is_expert else ""
    if getattr(mesh.layout, f"{prefix}replicate") > 1:
        return [f"{prefix}replicate", f"{prefix}shard"]
    return [f"{prefix}shard"]


def _precision_policy(
    settings: ShardingConfig, compute_dtype: torch.dtype | None
) -> MixedPrecisionPolicy:
    if settings.gather_in == "compute" and compute_dtype is not None:
        return MixedPrecisionPolicy(compute_dtype, torch.float32, cast_forward_inputs=False)
    return MixedPrecisionPolicy(cast_forward_inputs=False)


def _offload_policy(settings: ShardingConfig, device: torch.device) -> OffloadPolicy:
    return (
        CPUOffloadPolicy(pin_memory=device.type != "cpu") if settings.offload else OffloadPolicy()
    )


def _prepare_parameters(model: nn.Module, scalar_device: torch.device | str) -> None:
    """Makes the parameters contiguous, as FSDP needs, and moves the scalars, which it ignores."""
    for parameter in model.parameters():
        if parameter.ndim == 0 and not parameter.is_meta:
            parameter.data = parameter.data.to(scalar_device)
        if not parameter.is_contiguous():
            parameter.data = parameter.data.contiguous()


def _shared_parameters(model: nn.Module, units: list[str]) -> set[nn.Parameter]:
    """Returns the parameters that are tied between two units, or between a unit and the root.

    FSDP is told to gather these with the root, and not with any of the other units.
    """
    unit_modules = [model.get_submodule(path) for path in units]
    holders = Counter(parameter for unit in unit_modules for parameter in unit.parameters())
    pending = [model]
    while pending:
        module = pending.pop()
        holders.update(module.parameters(recurse=False))
        pending += [child for child in module.children() if child not in unit_modules]
    return {parameter for parameter, count in holders.items() if count > 1}
