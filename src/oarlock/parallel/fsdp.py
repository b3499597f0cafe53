"""Sharded data parallelism (`mesh.shard`), as in FSDP and ZeRO-3, built on PyTorch's `fully_shard`.

Each rank keeps one shard of every weight, and the matching shard of its gradient and optimizer
state. The model is divided into *units*: usually its blocks, and the root for everything else.
Just before a unit runs, FSDP all-gathers its weights, and after the unit's backward pass it
reduce-scatters the gradients. With `mesh.replicate` as well, replicas then sum their shards.

`ShardedDataParallel` adds what the engine needs on top of that: gradients are summed and not
averaged, unused parameters are tracked, and a pipeline gathers and reduces each unit once a step.
`LockstepCheck` turns ranks that run different units into an error.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any, ParamSpec, TypeVar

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
from oarlock.distributed.mesh import Mesh
from oarlock.parallel.data_parallel import late_gradient_error
from oarlock.parallel.expert_parallel import ExpertPrefetch, FsdpUnit
from oarlock.parallel.lockstep import LockstepCheck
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
    ) -> None:
        self._root: FsdpUnit = model
        self._device = mesh.device
        self._keep_gathered = settings.keep_gathered or mesh.layout.pipeline > 1
        self._is_in_pass = False
        self.used_names: set[str] = set()
        self.gathered_names: dict[Tensor, str] = {}
        # The parameters whose reduction a pipeline has started in this step.
        self._reduced: set[str] = set()
        self._lockstep = None
        if mesh.layout.data_ranks > 1 and any(mesh.all_gather_object(bool(units))):
            self._lockstep = LockstepCheck(mesh)

        _prepare_parameters(model, "cpu" if settings.offload else mesh.device)
        shared = _shared_parameters(model, units)
        shared_names = {names[name] for name, p in model.named_parameters() if p in shared}
        # Inner units have to be sharded before the units around them, so the root comes last.
        self._units: dict[str, FsdpUnit] = {
            path: model.get_submodule(path) for path in [*experts, *units, ""]
        }
        self._shard_units(experts, shared, mesh, settings, compute_dtype)
        if experts and mesh.layout.expert_shard > 1:
            blocks = {path: self._units[path] for path in units if path and path not in experts}
            expert_units = {path: self._units[path] for path in experts}
            ExpertPrefetch(model, blocks, expert_units, self._keep_gathered)
        model.register_forward_hook(self._reshard_outside_passes)

        # From here on, the model's parameters are the shards.
        self._names = {parameter: names[name] for name, parameter in model.named_parameters()}
        self.managed_names = {name for parameter, name in self._names.items() if parameter.ndim}
        self._unhooked = {path: dict(unit.named_parameters()) for path, unit in self._units.items()}
        self._trainable_by_unit = self._find_trainable_by_unit(shared_names)
        for path, unit in self._units.items():
            unit.register_forward_pre_hook(functools.partial(self._hook_gathered_parameters, path))
            # FSDP has to sum the gradients, because its own averaging is wrong in some layouts. The
            # optimizer divides them later by the loss's global count, such as the number of tokens.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            compat.reduce_unused_parameters(unit)

    def _shard_units(
        self,
        experts: list[str],
        shared: set[nn.Parameter],
        mesh: Mesh,
        settings: ShardingConfig,
        compute_dtype: torch.dtype | None,
    ) -> None:
        """Applies `fully_shard` to each unit, with the hooks that must come before FSDP's own."""
        precision = MixedPrecisionPolicy(cast_forward_inputs=False)
        if settings.gather_in == "compute" and compute_dtype is not None:
            precision = MixedPrecisionPolicy(
                compute_dtype, torch.float32, cast_forward_inputs=False
            )
        offload = OffloadPolicy()
        if settings.offload:
            offload = CPUOffloadPolicy(pin_memory=mesh.device.type != "cpu")
        scalars = {parameter for parameter in self._root.parameters() if parameter.ndim == 0}
        for path, unit in self._units.items():
            is_root = not path
            prefix = "expert_" if path in experts else ""
            axes = [f"{prefix}shard"]
            if getattr(mesh.layout, f"{prefix}replicate") > 1:
                axes.insert(0, f"{prefix}replicate")
            unit.register_forward_hook(_clone_output_views)
            if self._lockstep and not is_root:
                unit.register_forward_hook(functools.partial(self._check_backward_order, path))
            fully_shard(
                unit,
                mesh=mesh.device_mesh(*axes),
                reshard_after_forward=not is_root and not self._keep_gathered,
                mp_policy=precision,
                offload_policy=offload,
                ignored_params=scalars if is_root else scalars | shared,
            )
            if self._lockstep and not is_root:
                check = functools.partial(self._check_forward_order, path)
                unit.register_forward_pre_hook(check, prepend=True)

    def _find_trainable_by_unit(self, shared_names: set[str]) -> dict[str, set[str]]:
        """Maps each unit that has trainable parameters to the names of the ones that it reduces."""
        unclaimed = {name for p, name in self._names.items() if p.requires_grad and p.ndim}
        by_unit = {}
        for path, unit in self._units.items():
            names = unclaimed.intersection(self._names[p] for p in unit.parameters())
            if path:  # Shared parameters belong to the root.
                names -= shared_names
            unclaimed -= names
            if names:
                by_unit[path] = names
        return by_unit

    def lazy_init(self) -> None:
        """Runs FSDP's lazy set-up now, after which each shard stays where it is in memory."""
        compat.fsdp_lazy_init(self._root)

    # Hooks on the units.

    def _reshard_outside_passes(self, *_: object) -> None:
        """Reshards after a call of the model that the engine did not make.

        The user's loop may run the model and then change a weight. If the weight were still
        gathered, that would change FSDP's temporary copy, and not the shard.
        """
        if not self._is_in_pass and not torch.is_grad_enabled():
            self.reshard()

    def _hook_gathered_parameters(self, path: str, unit: nn.Module, _inputs: object) -> None:
        """Puts gradient hooks on a unit's unsharded parameters, which its first pass creates."""
        for local_name, shard in self._unhooked.pop(path, {}).items():
            whole = unit.get_parameter(local_name)
            if whole is not shard and shard.requires_grad and whole not in self.gathered_names:
                self.gathered_names[whole] = self._names[shard]
                hook = functools.partial(self._gradient_hook, self._names[shard])
                whole.register_post_accumulate_grad_hook(hook)

    def _gradient_hook(self, name: str, parameter: Tensor) -> None:
        if name in self._reduced:
            raise late_gradient_error(name)
        if parameter.grad is not None:
            self.used_names.add(name)

    def _check_forward_order(self, path: str, *_: object) -> None:
        self.check_lockstep(f"the forward pass of {path}")

    def _check_backward_order(self, path: str, _unit: object, _inputs: object, output: Any) -> None:
        """Arranges a lockstep check for when the backward pass first reaches a unit's output."""
        has_checked = False

        def check_once(_gradient: Tensor) -> None:
            nonlocal has_checked
            if not has_checked:
                has_checked = True
                self.check_lockstep(f"the backward pass of {path}")

        for tensor in compat.tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(check_once)

    # Passes.

    def begin_pass(self, kind: str) -> None:
        """Marks the start of a pass that the engine makes. `kind` names it for `LockstepCheck`."""
        self._is_in_pass = True
        if self._lockstep:
            self._lockstep.begin_pass(kind)

    def begin_training_pass(self, is_first: bool, is_last: bool) -> None:
        """Marks the start of a micro-batch, which may be the first or the last of its step."""
        if is_first:
            self.used_names = set()
            self.reshard()  # The user's loop may have run the model.
            compat.fsdp_drop_gradients(self._root)  # The last step may have been left unfinished.
        # Every micro-batch reduce-scatters its gradients, so that a rank keeps only their shards.
        # The all-reduce over `mesh.replicate` runs only once, in the last micro-batch.
        self._root.set_requires_all_reduce(is_last)
        self._root.set_reshard_after_backward(is_last or not self._keep_gathered)
        self.begin_pass("training")

    def end_pass(self) -> None:
        """Marks the end of a pass, and checks that the other ranks have also reached the end."""
        self._is_in_pass = False
        if self._lockstep:
            self._lockstep.end_pass()

    def abandon_pass(self) -> None:
        """Forgets a pass that has no backward pass or that an exception ended, and reshards."""
        self._is_in_pass = False
        if self._lockstep:
            self._lockstep.abandon_pass()
        compat.fsdp_abandon_pass(self._root)

    def check_lockstep(self, event: str) -> None:
        """Checks that all of FSDP's ranks reach `event` at the same point of the current pass."""
        if self._lockstep:
            self._lockstep.check(event)

    def with_gathered_weights(self, function: Callable[Params, Result]) -> Callable[Params, Result]:
        """Wraps a function in the hooks that FSDP runs around the root's `forward`."""
        # FSDP can wrap only a method of the root, so the function becomes one for a moment.
        root: nn.Module = self._root
        vars(root)["like_forward"] = lambda *args, **kwargs: function(*args, **kwargs)
        register_fsdp_forward_method(root, "like_forward")
        return vars(root).pop("like_forward")

    def reshard(self) -> None:
        """Frees the gathered weights. It is needed where no backward pass follows to free them."""
        for unit in self._units.values():
            unit.reshard()

    # Pipelines.

    @contextlib.contextmanager
    def pipeline_step(self) -> Iterator[None]:
        """Wraps a pipeline's step, in which each unit is gathered once and reduced once.

        The passes of a pipeline's micro-batches interleave, so FSDP cannot tell which is the last.
        Its reductions are held back until `reduce_during_backward` or `reduce_unit` starts them.
        The units that are left are reduced at the end.
        """
        self.used_names = set()
        self.reshard()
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
            self._units[path].set_requires_gradient_sync(True, recurse=False)
        yield
        for path in paths:
            self._units[path].set_requires_gradient_sync(False, recurse=False)

    def _run_empty_backward(self) -> None:
        """Runs a trivial backward pass, at whose end FSDP reduces the units that are set to sync.

        PyTorch has no other public way to reduce some units between backward passes.
        """
        with torch.enable_grad():
            leaf = torch.zeros((), device=self._device, requires_grad=True)
            self.with_gathered_weights(torch.clone)(leaf).backward()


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


def _clone_output_views(_unit: object, _inputs: object, output: Any) -> Any:
    """Replaces the views in a unit's output with copies. It is a forward hook.

    A view that is later changed in place loses the hook with which FSDP gathers the unit's weights
    again for the backward pass.
    """

    def is_view(leaf: object) -> bool:
        return isinstance(leaf, Tensor) and leaf.requires_grad and compat.is_view(leaf)

    if not any(map(is_view, compat.tree_leaves(output))):
        return None
    return compat.tree_map(lambda leaf: leaf.clone() if is_view(leaf) else leaf, output)
