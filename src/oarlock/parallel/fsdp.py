"""Checks that sharded ranks gather the same blocks in the same order.

If they did not, they would hang, or worse, exchange the weights of two blocks of equal size.

Sharded data parallel, on FSDP2: a rank keeps its part of each weight, gradient and state.
"""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Set
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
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
from oarlock.errors import OarlockError
from oarlock.parallel.data_parallel import late_gradient_error
from oarlock.parallel.expert_parallel import ExpertPrefetch
from oarlock.random.seeds import derive_key
from oarlock.rank_waits import waits_for_ranks
from oarlock.settings.schema import ShardingConfig

# How long a rank that leaves a known path waits for the others to leave it too.
LOCKSTEP_TIMEOUT = timedelta(seconds=20)
_MOST_REMEMBERED = 100_000


class LockstepCheck:
    """Ranks confer at each turn that no pass has taken before. Known paths cost no traffic."""

    def __init__(self, mesh: Mesh) -> None:
        self._group = mesh.new_host_group("replicate", "shard")
        self._rank = mesh.rank
        # What followed each beginning of a pass, on all ranks. None where passes have differed.
        self._next: dict[int, str | None] = {}
        self._path: int | None = None

    def begin(self, kind: str) -> None:
        self._path = derive_key(kind)

    def end(self) -> None:
        self.reach("the end of the pass")
        self._path = None

    def reach(self, event: str) -> None:
        if self._path is None:
            return
        expected = self._next.get(self._path)
        if expected != event:
            self._confer(event, expected)
            if len(self._next) < _MOST_REMEMBERED or expected is not None:
                self._next[self._path] = None if self._path in self._next else event
        self._path = derive_key(self._path, event)

    @waits_for_ranks
    def _confer(self, event: str, expected: str | None) -> None:
        code = derive_key(event) >> 2
        extremes = torch.tensor([code, -code], device="cpu")
        work = dist.all_reduce(extremes, dist.ReduceOp.MAX, self._group, async_op=True)
        done = threading.Event()
        work.get_future().add_done_callback(lambda _: done.set())
        # Ranks that took the expected turn are not here: they wait in that block's collective.
        if done.wait(LOCKSTEP_TIMEOUT.total_seconds() if expected else None):
            work.wait()
            if extremes.tolist() == [code, -code]:
                return
        raise OarlockError(
            f"Sharded ranks took different paths through the model: rank {self._rank} reached "
            f"{event}, and another did not. Every rank must run the same blocks in the same "
            "order. Set plan.blocks to modules that hold the branches inside them "
            "(plan.blocks=[] for the whole model), or use mesh.replicate without offloading."
        )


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


def _without_views(_module: nn.Module, _inputs: Any, output: Any) -> Any:
    """A view that is later changed in place loses the hook that gathers the weights again."""

    def is_view(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf.requires_grad and compat.is_view(leaf)

    if not any(map(is_view, compat.tree_leaves(output))):
        return None
    return compat.tree_map(lambda leaf: leaf.clone() if is_view(leaf) else leaf, output)


class ShardedDataParallel:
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
        """`experts` are modules that are spread over the expert axis already."""
        self.used: set[str] = set()
        self._root: Any = model
        self._keep_gathered = settings.keep_gathered or mesh.layout.pipeline > 1
        self._lockstep = (
            LockstepCheck(mesh)
            if mesh.layout.data_ranks > 1 and any(mesh.all_gather_object(bool(units)))
            else None
        )
        self.gathered: dict[Tensor, str] = {}
        """The names of FSDP's whole parameters, at which gradients arrive."""
        self._device = mesh.device
        self._units: dict[str, Any] = {}
        self._reduced: set[str] = set()
        """The parameters whose reduction a pipeline has started in this step."""
        precision = MixedPrecisionPolicy(cast_forward_inputs=False)
        if settings.gather_in == "compute" and compute_dtype is not None:
            precision = MixedPrecisionPolicy(
                compute_dtype, torch.float32, cast_forward_inputs=False
            )
        offload = CPUOffloadPolicy(pin_memory=mesh.device.type != "cpu")
        shard = functools.partial(
            fully_shard,
            mp_policy=precision,
            offload_policy=offload if settings.offload else OffloadPolicy(),
        )
        # FSDP cannot cut a scalar, and cuts only what is contiguous.
        scalars = {parameter for parameter in model.parameters() if parameter.ndim == 0}
        for parameter in model.parameters():
            if parameter.ndim == 0 and not parameter.is_meta:
                parameter.data = parameter.data.to("cpu" if settings.offload else mesh.device)
            if not parameter.is_contiguous():
                parameter.data = parameter.data.contiguous()
        shared = _shared_parameters(model, units)
        shared_names = {names[name] for name, p in model.named_parameters() if p in shared}
        paths = list(dict.fromkeys([*experts, *units, ""]))
        for path in paths:
            unit = model.get_submodule(path)
            prefix = "expert_" if path in experts else ""
            axes = [f"{prefix}replicate"] if getattr(mesh.layout, f"{prefix}replicate") > 1 else []
            # These come before FSDP's own hook.
            unit.register_forward_hook(_without_views)
            if path and self._lockstep:
                unit.register_forward_hook(functools.partial(self._leaving, path))
            shard(
                unit,
                mesh=mesh.device_mesh(*axes, f"{prefix}shard"),
                reshard_after_forward=bool(path) and not self._keep_gathered,
                ignored_params=scalars | shared if path else scalars,
            )
            if path and self._lockstep:
                unit.register_forward_pre_hook(
                    functools.partial(self._entering, path), prepend=True
                )
            self._units[path] = unit
        if experts and mesh.layout.expert_shard > 1:
            blocks = {path: self._units[path] for path in units if path and path not in experts}
            spread = {path: self._units[path] for path in experts}
            ExpertPrefetch(model, blocks, spread, self._keep_gathered)
        self._is_in_pass = False
        model.register_forward_hook(self._release_outside_passes)
        self._names = {parameter: names[name] for name, parameter in model.named_parameters()}
        self.managed = {name for parameter, name in self._names.items() if parameter.ndim}
        self._unwatched = {
            path: dict(model.get_submodule(path).named_parameters()) for path in paths
        }
        self._trained = self._trained_by_unit(shared_names)
        for path, unit in self._units.items():
            unit.register_forward_pre_hook(functools.partial(self._watch_gathered, path))
            # The step divides by the global count. FSDP's own division is wrong in some layouts.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            compat.reduce_unused_parameters(unit)

    def _trained_by_unit(self, shared_names: set[str]) -> dict[str, set[str]]:
        """Returns the names of the parameters that each unit reduces, if it has any."""
        left = {n for p, n in self._names.items() if p.requires_grad and p.ndim}
        found = {}
        for path, unit in self._units.items():
            names = left.intersection(self._names[parameter] for parameter in unit.parameters())
            found[path] = names - shared_names if path else names
            left -= found[path]
        return {path: names for path, names in found.items() if names}

    def _release_outside_passes(self, *_: Any) -> None:
        """The loop's body may run the model and then change a weight, which must be the shard."""
        if not self._is_in_pass and not torch.is_grad_enabled():
            self.release()

    def _watch_gathered(self, path: str, unit: nn.Module, _: Any) -> None:
        """Gradients arrive at FSDP's gathered parameters, which exist from the first pass on."""
        for inner, shard in self._unwatched.pop(path, {}).items():
            parameter = unit.get_parameter(inner)
            if parameter is not shard and shard.requires_grad and parameter not in self.gathered:
                self.gathered[parameter] = self._names[shard]
                hook = functools.partial(self._arrived, self._names[shard])
                parameter.register_post_accumulate_grad_hook(hook)

    def _arrived(self, name: str, parameter: Tensor) -> None:
        if name in self._reduced:
            raise late_gradient_error(name)
        if parameter.grad is not None:
            self.used.add(name)

    def reach(self, event: str) -> None:
        if self._lockstep:
            self._lockstep.reach(event)

    def like_forward(self, function: Any) -> Any:
        vars(self._root)["like_forward"] = lambda *args, **kwargs: function(*args, **kwargs)
        register_fsdp_forward_method(self._root, "like_forward")
        return vars(self._root).pop("like_forward")

    def _entering(self, path: str, *_: Any) -> None:
        self.reach(f"the forward pass of {path}")

    def _leaving(self, path: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        lockstep = self._lockstep
        pending = [f"the backward pass of {path}"]

        def reached(_: Tensor) -> None:
            if lockstep and pending:
                lockstep.reach(pending.pop())

        for tensor in compat.tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(reached)

    def settle(self) -> None:
        """After this, each shard stays where it is in memory."""
        compat.fsdp_lazy_init(self._root)

    def before_pass(self, is_first: bool, is_last: bool) -> None:
        if is_first:
            self.used = set()
            self.release()  # The loop's body may have run the model.
        # Each pass scatters its gradients, so they stay small. Replicas add them up only once.
        self._root.set_requires_all_reduce(is_last)
        self._root.set_reshard_after_backward(is_last or not self._keep_gathered)
        self.begin("training")

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """For a pipeline, whose passes overlap: each unit is gathered once, and reduced once.

        Units that `reducing` and `reduce` have not taken are reduced at the end.
        """
        self.used = set()
        self.release()
        self._root.set_requires_gradient_sync(False)
        self._root.set_reshard_after_backward(False)
        self._root.set_is_last_backward(False)  # Or each pass would wait for the reductions.
        yield
        self._root.set_reshard_after_backward(True)
        self._root.set_is_last_backward(True)
        with self._synchronising(list(self.held(self.managed))):
            self._run_empty_backward()
        self._root.set_requires_gradient_sync(True)
        self._reduced = set()

    def held(self, final: Set[str]) -> dict[str, set[str]]:
        """Returns the parameters of each unreduced unit that has only `final` ones."""
        return {
            path: names
            for path, names in reversed(self._trained.items())
            if names <= final and names.isdisjoint(self._reduced)
        }

    @contextlib.contextmanager
    def reducing(self, final: Set[str], reached: Set[str]) -> Iterator[None]:
        """Wraps a backward pass, which then reduces each `held` unit as it leaves it.

        `reached` are the parameters in the pass's graph, which must be alike on all ranks.
        """
        due = {path: names for path, names in self.held(final).items() if names & reached}
        with self._synchronising(list(due)):
            yield
        # FSDP does not hear of a pass that reaches a weight by way of no unit's output.
        missed = {name for parameter, name in self.gathered.items() if parameter.grad is not None}
        self._reduced.update(*(names for names in due.values() if names.isdisjoint(missed)))

    def reduce(self, path: str) -> None:
        """Starts the reduction of a `held` unit, between passes."""
        with self._synchronising([path]):
            self._run_empty_backward()
        self._reduced |= self._trained[path]

    @contextlib.contextmanager
    def _synchronising(self, paths: list[str]) -> Iterator[None]:
        for path in paths:
            self._units[path].set_requires_gradient_sync(True, recurse=False)
        yield
        for path in paths:
            self._units[path].set_requires_gradient_sync(False, recurse=False)

    def _run_empty_backward(self) -> None:
        """Has FSDP end a backward pass, when it reduces every unit that is set to synchronise.

        No other public call does that for chosen units, in any release.
        """
        with torch.enable_grad():
            leaf = torch.zeros((), device=self._device, requires_grad=True)
            self.like_forward(torch.clone)(leaf).backward()

    def begin(self, kind: str) -> None:
        self._is_in_pass = True
        if self._lockstep:
            self._lockstep.begin(kind)

    def after_pass(self) -> None:
        self._is_in_pass = False
        if self._lockstep:
            self._lockstep.end()

    def release(self) -> None:
        """Frees gathered weights that no backward pass will."""
        for unit in self._units.values():
            unit.reshard()
