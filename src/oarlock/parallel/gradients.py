"""Sums the gradients over all axes, so that after a step each is the sum over the global batch.

One rule serves every layout: a gradient is summed over all the ranks that hold the same part of its
parameter. That is enough because the backward of every collective inside the model is its exact
adjoint (see `distributed.collectives`). FSDP, if it is in use, sums over `mesh.shard` and
`mesh.replicate`. The buckets of `data_parallel` sum over the remaining axes, and finally over the
pipeline stages that share a tied weight.

Clipping comes later, in `optim.optimizer`.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from datetime import timedelta
from typing import TYPE_CHECKING, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oarlock.distributed.layout import STAGE_AXES
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.shards import sharded_dims
from oarlock.parallel.data_parallel import GradientReducer
from oarlock.parallel.memory_votes import MemoryVotes
from oarlock.parallel.overlap import ReductionOverlap
from oarlock.parallel.tables import EmbeddingTables
from oarlock.rank_waits import waits_for_ranks

if TYPE_CHECKING:
    from oarlock.parallel.fsdp import ShardedDataParallel

Params = ParamSpec("Params")
Result = TypeVar("Result")


def _split_axes(parameter: Tensor) -> dict[str, int]:
    """Returns the size of each mesh axis that splits the parameter."""
    mesh = getattr(parameter, "device_mesh", None)
    if not mesh:
        return {}
    return {mesh.mesh_dim_names[axis]: mesh.size(axis) for axis in sharded_dims(parameter)}


class GradientSync:
    """Keeps the ranks' gradients in sync, on any combination of axes.

    The engine wraps each forward and backward pass in one of the context managers here, and calls
    `finish_step` after a step's last pass. The constructor is a collective, which all ranks call.

    Args:
        parameters: This rank's parameters other than tables, under their names in the whole model.
        fsdp: The sharded model, or None if the weights are neither sharded nor offloaded.
        tables: The model's embedding tables, which exchange their own gradients.

    Attributes:
        replica_counts: For each trainable parameter, how many ranks hold the same part of it as
            this rank does, this rank included.
    """

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        mesh: Mesh,
        fsdp: "ShardedDataParallel | None",
        tables: EmbeddingTables,
    ) -> None:
        self._mesh = mesh
        self._fsdp = fsdp
        self._tables = tables
        tables.set_lookup_listener(self.check_lockstep)
        self._parameters = {name: p for name, p in parameters.items() if p.requires_grad}
        self._fsdp_names = fsdp.managed_names if fsdp else set()

        holding_stages = self._find_holding_stages()
        self._names_on_all_stages = list(holding_stages)
        self.replica_counts: dict[str, int] = {}
        for name, parameter in self._parameters.items():
            holders = len(holding_stages[name]) * mesh.layout.stage_ranks
            self.replica_counts[name] = holders // math.prod(_split_axes(parameter).values())

        self._reducers = self._reducers_within_stage() + self._reducers_for_ties(holding_stages)
        self._overlap = self._overlap_if_useful()
        self._usage_work: dist.Work | None = None
        self._is_last_pass = False
        self._votes: MemoryVotes | None = None
        # A pipeline's stages do not pass the same points, so they vote only after their last pass.
        self._votes_within_passes = mesh.layout.pipeline == 1
        # In a pipeline, the parameters whose gradients no remaining pass of this step changes.
        self._complete: Set[str] = frozenset()

    def _find_holding_stages(self) -> dict[str, set[int]]:
        """Returns the pipeline ranks that hold each trainable parameter of the whole model."""
        local = (self._mesh.coordinates["pipeline"], list(self._parameters))
        holding_stages: dict[str, set[int]] = {}
        for stage, names in self._mesh.all_gather_object(local):
            for name in names:
                holding_stages.setdefault(name, set()).add(stage)
        return holding_stages

    def _axes_to_sum(self, name: str) -> tuple[str, ...]:
        """Returns the axes, other than the pipeline's, over which a bucket sums this gradient."""
        split = _split_axes(self._parameters[name])
        if "expert" in split:
            axes = ["expert_replicate"]
        else:
            axes = ["replicate", "shard", "context", "tensor"]
        if name in self._fsdp_names:  # FSDP sums over the replicas itself.
            axes = [axis for axis in axes if not axis.endswith("replicate")]
        layout = self._mesh.layout
        return tuple(axis for axis in axes if axis not in split and getattr(layout, axis) > 1)

    def _reducers_within_stage(self) -> list[GradientReducer]:
        """Returns a reducer for each set of axes over which some of the parameters are summed."""
        # A key says whether FSDP reduces the parameters first, and which axes are left to sum.
        by_key: dict[tuple[bool, tuple[str, ...]], dict[str, nn.Parameter]] = {}
        for name, parameter in self._parameters.items():
            axes = self._axes_to_sum(name)
            if axes:
                by_key.setdefault((name in self._fsdp_names, axes), {})[name] = parameter
        # Every rank has to create every process group, even one that only other stages use.
        keys_by_rank = self._mesh.all_gather_object(list(by_key))
        keys = sorted({key for rank_keys in keys_by_rank for key in rank_keys})
        groups = [self._mesh.new_group(*axes) for _, axes in keys]
        reducers = []
        for key, group in zip(keys, groups, strict=True):
            if key in by_key:
                follows_fsdp, _ = key
                reducers.append(self._make_reducer(by_key[key], group, use_hooks=not follows_fsdp))
        return reducers

    def _reducers_for_ties(self, holding_stages: Mapping[str, set[int]]) -> list[GradientReducer]:
        """Returns reducers that sum tied weights over the pipeline stages that hold them."""
        reducers = []
        pipelines = self._mesh.layout.groups(("pipeline",))
        shared_by = {tuple(sorted(stages)) for stages in holding_stages.values() if len(stages) > 1}
        for holders in sorted(shared_by):
            ranks = [[pipeline[stage] for stage in holders] for pipeline in pipelines]
            group = self._mesh.new_group_among(ranks)
            if self._mesh.coordinates["pipeline"] in holders:
                names = [name for name, stages in holding_stages.items() if stages == set(holders)]
                tied = {name: self._parameters[name] for name in names}
                reducers.append(self._make_reducer(tied, group, use_hooks=False))
        return reducers

    def _make_reducer(
        self, parameters: Mapping[str, nn.Parameter], group: dist.ProcessGroup, use_hooks: bool
    ) -> GradientReducer:
        is_async = not self._mesh.uses_shared_memory(group)
        return GradientReducer(parameters, group, use_hooks, is_async)

    def _overlap_if_useful(self) -> ReductionOverlap | None:
        """Returns the object that starts sums early, or None if no rank would gain by that.

        A blocking all-reduce, as over shared memory, gains nothing from an early start. Nor does a
        rank with only one bucket, because that bucket is not full until the backward pass ends.
        """
        mesh = self._mesh
        if mesh.layout.stage_ranks == 1:
            return None
        hooked = (bucket for reducer in self._reducers for bucket in reducer.hooked_buckets)
        # A bucket of offloaded scalar parameters is left out. It is on the host, so autograd fills
        # it from another thread than the one that runs the device's backward pass.
        buckets = [b for b in hooked if b.is_async and b.flat.device == mesh.device]
        # Outside a pipeline, FSDP already reduces during every backward pass.
        can_overlap_fsdp = mesh.layout.pipeline > 1 and not mesh.uses_shared_memory(mesh.host_group)
        fsdp = self._fsdp if can_overlap_fsdp and self._parameters else None
        if not any(mesh.all_gather_object(len(buckets) > 1 or fsdp is not None)):
            return None
        return ReductionOverlap(self._parameters, buckets, fsdp, mesh.new_host_group(*STAGE_AXES))

    @property
    def needs_every_rank(self) -> bool:
        """Whether a rank with no samples must still take part in each forward pass."""
        return self._fsdp is not None or self._mesh.layout.expert > 1 or self._tables.are_sharded

    @property
    def task_needs_every_rank(self) -> bool:
        """Whether the task uses sharded weights, so that a rank with no samples must call it."""
        return self._fsdp is not None and self._fsdp.is_used_by_task

    def training_pass(
        self, is_first: bool, is_last: bool
    ) -> contextlib.AbstractContextManager[None]:
        """Wraps the forward and backward pass of one micro-batch, outside a pipeline.

        The flags say whether it is the first and whether it is the last micro-batch of the step.
        """
        self._is_last_pass = is_last
        if self._fsdp:
            return self._fsdp.training_pass(is_first, is_last)
        return contextlib.nullcontext()

    def backward_pass(self, root: Tensor) -> contextlib.AbstractContextManager[None]:
        """Wraps the backward pass from `root`, within a `training_pass`.

        In the step's last micro-batch, gradients may start to be summed during the pass.
        """
        final = self._parameters.keys() if self._is_last_pass else set[str]()
        return self.last_backward([root], final)

    @contextlib.contextmanager
    def last_backward(self, roots: Sequence[Tensor], final: Set[str]) -> Iterator[None]:
        """Wraps the backward pass from `roots`, and lets gradient sums start during it.

        `final` names the parameters whose gradients no later pass of this step changes. Only their
        sums may start.
        """
        with contextlib.ExitStack() as stack:
            if self._overlap is not None and final:
                # The ranks are about to compare their autograd graphs, which would hang if one of
                # them were still waiting at a table lookup. This check raises in that case.
                self._tables.end_pass()
                self.check_memory(is_within_pass=True)
                stack.enter_context(self._overlap.last_backward(roots, final, self._complete))
            if self._fsdp:
                stack.enter_context(self._fsdp.backward_pass())
            yield

    def pipeline_step(self) -> contextlib.AbstractContextManager[None]:
        """Wraps all the passes of a pipeline's step, so that FSDP gathers and reduces only once."""
        return self._fsdp.pipeline_step() if self._fsdp else contextlib.nullcontext()

    def finish_stage(self, final: Set[str], compute: Callable[[set[Tensor]], None]) -> None:
        """Starts to sum the gradients named in `final`, after a pipeline stage's last pass.

        A zero-bubble schedule may have deferred some of these gradients. So just before each sum
        starts, `compute` is called with the parameters in that sum, to finish their gradients.
        """
        self._complete = final
        if self._overlap:
            self._overlap.start_sums(final, compute)

    def forward_pass(self, kind: str | None = None) -> contextlib.AbstractContextManager[None]:
        """Wraps a forward pass outside `training_pass`, as in evaluation or in a pipeline.

        `kind` is a name such as "predict". `LockstepCheck` expects the FSDP units to run in the
        same order as in earlier passes with that name. The task may use the weights afterwards, so
        the model gets its shards back only with `reshard`, `abandon_pass` or `finish_step`.

        A pass without a `kind` is a call of a companion, within a pass of the main model.
        """
        if self._fsdp is None:
            return contextlib.nullcontext()
        return self._fsdp.call_pass() if kind is None else self._fsdp.forward_pass(kind)

    def abandon_pass(self) -> None:
        """Ends a forward pass that will have no backward pass, or that an exception has left.

        All ranks call it together. It leaves the model with its shards, ready for another pass.
        """
        if self._fsdp:
            self._fsdp.abandon_pass()

    @contextlib.contextmanager
    def watching_memory(self, votes: MemoryVotes | None) -> Iterator[None]:
        """Has the ranks vote before they wait for each other, for the length of a `with` block."""
        outer = self._votes
        self._set_votes(votes)
        try:
            yield
        finally:
            self._set_votes(outer)

    def _set_votes(self, votes: MemoryVotes | None) -> None:
        self._votes = votes
        if self._fsdp and self._votes_within_passes:
            self._fsdp.call_before_collectives(votes.check if votes else None)

    def check_memory(self, is_within_pass: bool = False) -> None:
        """Within `watching_memory`, raises `PeerOutOfMemory` if another rank has run out."""
        if self._votes is not None and (self._votes_within_passes or not is_within_pass):
            self._votes.check()

    def abandon_step(self) -> None:
        """Ends a step's passes after an error on some rank. All ranks call it together."""
        self._complete = frozenset()
        if self._overlap:
            self._overlap.abandon_step()
        self.abandon_pass()

    def end_forward_passes(self) -> None:
        """Leaves forward passes that made a graph as if they had run under `no_grad`."""
        if self._fsdp:
            self._fsdp.end_forward_passes()

    def end_forward(self, is_training: bool) -> None:
        """Checks that no other rank is still waiting for a block's weights or a table lookup.

        In training without FSDP this does nothing, so that the ranks need not wait for each other
        after every micro-batch. `last_backward` or `finish_step` checks the table lookups instead.
        """
        if self._fsdp or not is_training:
            self.check_lockstep("the end of forward")
            self._tables.end_pass()

    def check_lockstep(self, event: str) -> None:
        """Under FSDP, checks that all ranks reach `event` at the same point of the current pass."""
        if self._fsdp:
            self._fsdp.check_lockstep(event)

    def with_gathered_weights(self, function: Callable[Params, Result]) -> Callable[Params, Result]:
        """Wraps a method or a submodule, so that FSDP gathers weights for it as for `forward`."""
        return self._fsdp.with_gathered_weights(function) if self._fsdp else function

    def reshard(self) -> None:
        """Frees the weights that FSDP has gathered, which leaves the model with its shards."""
        if self._fsdp:
            self._fsdp.reshard()

    def free_weights(self) -> None:
        """Frees those weights between two passes, outside a pipeline, after a shard has changed."""
        if self._fsdp:
            self._fsdp.free_weights()

    def finish_step(self) -> None:
        """Completes all the sums of a step.

        A parameter that no rank used ends with no gradient, as it would in one process. With a
        gradient of zeros, the optimizer would still apply momentum and weight decay to it.
        """
        self._complete = frozenset()
        self.reshard()
        self._tables.finish_step()
        if self._mesh.size == 1 and not self._fsdp:
            return
        used = {name for name, p in self._parameters.items() if p.grad is not None}
        if self._fsdp:  # FSDP gives zeros to unused parameters, so it keeps its own list.
            used = (used - self._fsdp_names) | self._fsdp.used_names
        wait_for_usage = self._start_usage_exchange(used)
        for reducer in self._reducers:
            reducer.finish()
        # A rank that used every parameter need not wait to hear what the others used.
        if len(used) < len(self._parameters):
            for name in self._parameters.keys() - wait_for_usage():
                self._parameters[name].grad = None

    @waits_for_ranks
    def _start_usage_exchange(self, used: set[str]) -> Callable[[], set[str]]:
        """Starts to tell the other ranks, on the host, which parameters this rank has used.

        Returns a function that waits for the exchange, and gives the names that any rank used.
        """
        mesh = self._mesh
        names = self._names_on_all_stages
        if mesh.size == 1 or not names:
            return lambda: used
        if mesh.uses_shared_memory(mesh.host_group):
            used_by_rank = mesh.all_gather_distinct(sorted(used))
            return lambda: used.union(*used_by_rank)
        flags = torch.tensor([name in used for name in names], dtype=torch.uint8, device="cpu")
        if self._usage_work:
            self._usage_work.wait()
        work = dist.all_reduce(flags, dist.ReduceOp.MAX, mesh.host_group, async_op=True)
        self._usage_work = work

        @waits_for_ranks
        def wait_for_usage() -> set[str]:
            work.wait()
            return set(itertools.compress(names, flags.tolist()))

        return wait_for_usage

    @waits_for_ranks
    def close(self) -> None:
        """Removes the hooks, and waits briefly for the last `_start_usage_exchange` to finish."""
        if self._fsdp:
            self._fsdp.close()
        for reducer in self._reducers:
            reducer.close()
        # If the run has failed, the wait may time out. That error must not hide the run's error.
        with contextlib.suppress(RuntimeError):
            if self._usage_work:
                self._usage_work.wait(timedelta(seconds=5))
