"""Joins the axes, so that after a step every gradient is the sum over the global batch."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oarlock.distributed.layout import STAGE_AXES
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.shards import sharded_dims
from oarlock.parallel.data_parallel import GradientReducer
from oarlock.parallel.overlap import ReductionOverlap
from oarlock.parallel.tables import EmbeddingTables
from oarlock.rank_waits import waits_for_ranks

if TYPE_CHECKING:
    from oarlock.parallel.fsdp import ShardedDataParallel


def _split_axes(parameter: Any) -> dict[str, int]:
    mesh = getattr(parameter, "device_mesh", None)
    axes = sharded_dims(parameter)
    return {mesh.mesh_dim_names[axis]: mesh.size(axis) for axis in axes} if mesh else {}


class GradientSync:
    """Each is summed over all the ranks that hold the same part of its parameter."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        mesh: Mesh,
        shards: "ShardedDataParallel | None",
        tables: EmbeddingTables,
    ) -> None:
        self._mesh = mesh
        self._shards = shards
        self._tables = tables
        tables.set_lookup_listener(self.check_lockstep)
        self._parameters = {n: p for n, p in parameters.items() if p.requires_grad}
        self._managed = shards.managed if shards else set()
        stages: dict[str, set[int]] = {}
        for stage, names in mesh.all_gather_object(
            (mesh.coordinates["pipeline"], list(self._parameters))
        ):
            for name in names:
                stages.setdefault(name, set()).add(stage)
        self._every_name = list(stages)
        self.replica_counts = {
            name: len(stages[name]) * mesh.layout.stage_ranks // math.prod(_split_axes(p).values())
            for name, p in self._parameters.items()
        }
        """How many ranks hold the same part as this one."""
        self._sums = self._sums_within_stage() + self._sums_across_stages(stages)
        self._overlap = self._overlap_if_useful()
        self._usage: dist.Work | None = None
        self._is_last_pass = False
        self._complete: Set[str] = frozenset()
        """The parameters whose stages have made their last pass of this step."""

    def _sums_within_stage(self) -> list[GradientReducer]:
        layout = self._mesh.layout
        kinds = dict[Any, dict[str, nn.Parameter]]()
        for name, parameter in self._parameters.items():
            split = _split_axes(parameter)
            is_managed = name in self._managed
            axes = (
                ["expert_replicate"]
                if "expert" in split
                else ["replicate", "shard", "context", "tensor"]
            )
            # FSDP has summed over its own axes.
            axes = [
                a for a in axes if a not in split and not (is_managed and a.endswith("replicate"))
            ]
            if axes := [axis for axis in axes if getattr(layout, axis) > 1]:
                kinds.setdefault((is_managed, *axes), {})[name] = parameter
        wanted = sorted(
            {kind for theirs in self._mesh.all_gather_object(list(kinds)) for kind in theirs}
        )
        groups = {kind: self._mesh.new_group(*kind[1:]) for kind in wanted}
        return [self._replicas(kinds[k], groups[k], watch=not k[0]) for k in wanted if k in kinds]

    def _replicas(
        self, held: Mapping[str, nn.Parameter], group: Any, watch: bool
    ) -> GradientReducer:
        return GradientReducer(
            held, group, watch, is_async=not self._mesh.uses_shared_memory(group)
        )

    def _overlap_if_useful(self) -> ReductionOverlap | None:
        """A sum that blocks gains nothing from an early start, and a lone one has none."""
        mesh = self._mesh
        if mesh.layout.stage_ranks == 1:
            return None
        watched = (bucket for replicas in self._sums for bucket in replicas.watched)
        # The gradient of an offloaded scalar arrives on another of autograd's threads.
        buckets = [b for b in watched if b.is_async and b.flat.device == mesh.device]
        # Outside a pipeline, FSDP reduces within every backward pass.
        is_held = mesh.layout.pipeline > 1 and not mesh.uses_shared_memory(mesh.host_group)
        shards = self._shards if is_held and self._parameters else None
        if not any(mesh.all_gather_object(len(buckets) > 1 or shards is not None)):
            return None
        return ReductionOverlap(self._parameters, buckets, shards, mesh.new_host_group(*STAGE_AXES))

    def _sums_across_stages(self, stages: Mapping[str, set[int]]) -> list[GradientReducer]:
        """For tied weights."""
        sums = []
        pipelines = self._mesh.layout.groups(("pipeline",))
        for holders in sorted({tuple(sorted(held)) for held in stages.values() if len(held) > 1}):
            ranks = [[pipeline[stage] for stage in holders] for pipeline in pipelines]
            group = self._mesh.new_group_among(ranks)
            if self._mesh.coordinates["pipeline"] in holders:
                tied = {
                    n: self._parameters[n] for n, held in stages.items() if held == set(holders)
                }
                sums.append(self._replicas(tied, group, watch=False))
        return sums

    @property
    def needs_every_rank(self) -> bool:
        """Whether a rank with no samples must still take part in each forward pass."""
        return self._shards is not None or self._mesh.layout.expert > 1 or self._tables.are_sharded

    @waits_for_ranks
    def close(self) -> None:
        for replicas in self._sums:
            replicas.close()
        # After an error it may never end, and its own would hide that one.
        with contextlib.suppress(RuntimeError):
            if self._usage:
                self._usage.wait(timedelta(seconds=5))

    @contextlib.contextmanager
    def training_pass(self, is_first: bool, is_last: bool) -> Iterator[None]:
        self._is_last_pass = is_last
        if self._shards:
            self._shards.before_pass(is_first, is_last)
        yield
        if self._shards:
            self._shards.after_pass()

    def backward_pass(self, root: Tensor) -> contextlib.AbstractContextManager[None]:
        """Wraps the backward pass of a `training_pass`. The last one starts the sums."""
        return self.last_backward([root], self._parameters.keys() if self._is_last_pass else set())

    def last_backward(
        self, roots: Sequence[Tensor], final: Set[str]
    ) -> contextlib.AbstractContextManager[None]:
        """Wraps a backward pass after which the gradients in `final` change no more."""
        if self._overlap is None or not final:
            return contextlib.nullcontext()
        self._tables.end_pass()  # Or a rank that is still at a lookup would never come.
        return self._overlap.last_backward(roots, final, self._complete)

    def finish_stage(self, final: Set[str], compute: Callable[[set[Tensor]], None]) -> None:
        """Starts the sums of the gradients in `final`, each once `compute` has finished it."""
        self._complete = final
        if self._overlap:
            self._overlap.start_sums(final, compute)

    def pipeline_step(self) -> contextlib.AbstractContextManager[None]:
        return self._shards.holding() if self._shards else contextlib.nullcontext()

    @contextlib.contextmanager
    def forward_pass(self, kind: str = "forward") -> Iterator[None]:
        if self._shards:
            self._shards.begin(kind)
        yield
        if self._shards:
            self._shards.after_pass()

    def end_forward(self, is_training: bool) -> None:
        """Replicas in training wait for nothing until the step ends, and are checked then."""
        if self._shards or not is_training:
            self.check_lockstep("the end of forward")
            self._tables.end_pass()

    def check_lockstep(self, event: str) -> None:
        """Something that all sharded ranks have to do at the same point of a pass."""
        if self._shards:
            self._shards.reach(event)

    def with_gathered_weights(self, function: Any) -> Any:
        """Around this method or part of the model, weights are gathered as for `forward`."""
        return self._shards.like_forward(function) if self._shards else function

    def reshard(self) -> None:
        if self._shards:
            self._shards.release()

    def finish_step(self) -> None:
        """As in one process, a parameter that no sample used ends with no gradient, not zeros."""
        self._complete = frozenset()
        self._tables.finish_step()
        if self._mesh.size == 1 and not self._shards:
            return
        used = {n for n, p in self._parameters.items() if p.grad is not None} - self._managed
        used |= self._shards.used if self._shards else set()
        used_anywhere = self._compare_usage(used)
        for replicas in self._sums:
            replicas.finish()
        if len(used) < len(self._parameters):  # Or this rank need not wait for the answer.
            for name in self._parameters.keys() - used_anywhere():
                self._parameters[name].grad = None

    @waits_for_ranks
    def _compare_usage(self, used: set[str]) -> Callable[[], set[str]]:
        """Starts to, on the host, and gives a function that waits for the end."""
        mesh = self._mesh
        names = self._every_name
        if mesh.size == 1 or not names:
            return lambda: used
        if mesh.uses_shared_memory(mesh.host_group):
            everyones = mesh.all_gather_object(used)
            return lambda: used.union(*everyones)
        flags = torch.tensor([name in used for name in names], dtype=torch.uint8, device="cpu")
        if self._usage:
            self._usage.wait()
        self._usage = work = dist.all_reduce(
            flags, dist.ReduceOp.MAX, mesh.host_group, async_op=True
        )

        @waits_for_ranks
        def answer() -> set[str]:
            work.wait()
            return set(itertools.compress(names, flags.tolist()))

        return answer
