"""Makes one loss of several terms, each of which is a mean over things of its own.

Has the task score the model's outputs: pass by pass, or in groups that passes have split.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock.data.batch_split import BatchSplit, split_evenly
from oarlock.data.loader import MicroBatch
from oarlock.distributed import objects
from oarlock.distributed.layout import STAGE_AXES
from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.model import ParallelModel
from oarlock.engine.building.task import Task
from oarlock.engine.forward_backward import ForwardBackward, ForwardResult, Metrics, backward_root
from oarlock.engine.gathering import JoinedValue, OutputGatherer, given_gradients
from oarlock.errors import InputError, join_names
from oarlock.metrics.accumulators import Accumulator, reset_metric_objects
from oarlock.metrics.values import LossTerm, Mean
from oarlock.parallel.buffers import preserve_buffers
from oarlock.random.context import Context, Mode
from oarlock.random.seeds import snapshot_generators

Counts = Mapping[str, Tensor | float]


class LossTermWeights:
    """One backward pass serves all terms, so their global counts have to be known before it."""

    def __init__(self, mesh: Mesh) -> None:
        self._device = mesh.device
        is_alone = mesh.layout.stage_ranks == 1
        self._group = None if is_alone else mesh.new_group(*STAGE_AXES)
        self._host = None if is_alone else mesh.new_host_group(*STAGE_AXES)
        self._names: list[str] | None = None
        self._weights: dict[str, Tensor] = {}

    def weigh(self, parts: Iterable[Counts], samples: int) -> None:
        """From all that this rank will score in the step. One that scores nothing gives zeros."""
        tallies: dict[str, Accumulator] = {}
        for counts in parts:
            self._check_names(sorted(counts))
            for name in sorted(counts):
                tallies.setdefault(name, Accumulator()).add(counts[name])
        sums = torch.stack(
            [tally.as_tensor(self._device) for tally in (Accumulator(samples), *tallies.values())]
        )
        if self._group is not None:
            dist.all_reduce(sums, group=self._group)
        # The step divides by the number of samples, as it does for a plain mean.
        weights = torch.where(sums[1:] != 0, sums[0] / sums[1:], 0)
        self._weights = dict(zip(tallies, weights.unbind(), strict=True))

    def _check_names(self, names: list[str]) -> None:
        seen = [self._names or names]
        if self._names is None and self._host is not None:
            seen = objects.all_gather_object(names, self._host)
        self._names = seen[0]
        if other := next((theirs for theirs in seen if theirs != names), None):
            raise InputError(
                f"task: counts gave {join_names(names)} for one micro-batch and {join_names(other)} for "
                "another. Give every term each time, with a count of 0 where it has nothing."
            )

    def combined(self, metrics: Metrics, samples: int) -> Mean:
        terms = (value for value in metrics.values() if isinstance(value, LossTerm))
        return Mean(sum(term.total * self._weights[term.name] for term in terms), samples)


class Objective:
    def __init__(
        self,
        model: ParallelModel,
        task: Task,
        passes: ForwardBackward,
        shares: BatchSplit,
        mesh: Mesh,
        in_step: bool,
    ) -> None:
        """With `in_step`, the task may call models that all ranks have to run together."""
        self.task = task
        self._model = model
        self._passes = passes
        self._group = shares.group
        self._in_step = in_step
        self._terms = LossTermWeights(mesh) if task.has_terms else None
        self._gathering = OutputGatherer(mesh, model.dtype) if shares.group > 1 else None
        self.runs_task = model.stages is None or model.stages.last in model.stages.local_stages
        passes.wants_context |= task.wants_context

    def train(
        self, step: int, micro_batches: list[MicroBatch], factor: Tensor
    ) -> Iterator[Metrics]:
        if not micro_batches[0].splits_groups:
            if self._terms and self.runs_task:
                counts = [self._counts(step, micro) for micro in micro_batches]
                self._terms.weigh(counts, sum(micro.size for micro in micro_batches))
            return self._passes.train(step, micro_batches, factor, self._for_training)
        if len(micro_batches) > 1 or self._model.stages:
            return self._train_twice(step, micro_batches, factor)

        def score(done: ForwardResult) -> tuple[Metrics, Tensor]:
            metrics, gradients = self._score_groups(step, [done], factor)
            return metrics, given_gradients(done, gradients)

        return self._passes.train(step, micro_batches, factor, score)

    def evaluate(self, step: int, micro_batches: list[MicroBatch]) -> Iterator[Metrics]:
        if not micro_batches[0].splits_groups:
            yield from self._passes.forward(step, "validation", micro_batches, self._for_validation)
        elif done := self._outputs(step, "validation", micro_batches):
            yield self._score_groups(step, done, None)[0]

    def _counts(self, step: int, micro: MicroBatch) -> Counts:
        with self._passes.keyed_randomness("train", micro.positions):
            return self.task.counts(*self._passes.prepare_batch(step, "train", micro))

    def _scored(self, output: Any, batch: Any, context: Context | None, samples: int) -> Metrics:
        counts = None
        if self._terms:  # The task's draws are those that `counts` had.
            go_back = self._model.scope.snapshot()
            counts = self.task.counts(batch, context)
            go_back()
        return self.task(output, batch, context, samples, counts)

    def _with_loss(self, metrics: Metrics, samples: int) -> Metrics:
        return (
            metrics | {"loss": self._terms.combined(metrics, samples)} if self._terms else metrics
        )

    def _for_training(self, done: ForwardResult) -> tuple[Metrics, Tensor]:
        samples = done.micro.size
        metrics = self._with_loss(self._scored(*done[:3], samples), samples)
        return metrics, backward_root(metrics["loss"].total, done.output)

    def _for_validation(self, done: ForwardResult) -> tuple[Metrics, None]:
        if done.micro.size:
            return self._scored(*done[:3], done.micro.size), None
        if self._in_step:
            reset_metric_objects(self._scored(*done[:3], len(done.micro.positions)))
        return {}, None

    def _outputs(
        self, step: int, mode: Mode, micro_batches: list[MicroBatch]
    ) -> list[ForwardResult]:
        """None on a pipeline's earlier stages."""
        kept: list[ForwardResult] = []

        def keep(done: ForwardResult) -> tuple[Metrics, None]:
            kept.append(done._replace(batch=None))
            return {}, None

        with torch.no_grad():
            list(self._passes.forward(step, mode, micro_batches, keep))
        return kept

    def _train_twice(
        self, step: int, micro_batches: list[MicroBatch], factor: Tensor
    ) -> Iterator[Metrics]:
        """Gradient caching: a first round finds each output's gradient, and a second uses it."""
        with self._passes.replay_randomness():
            with preserve_buffers(self._model.module):
                done = self._outputs(step, "train", micro_batches)
            self._model.balancer.begin_step()
            metrics, gradients = self._score_groups(step, done, factor) if done else ({}, {})
            del done
            yield metrics
            go_on = snapshot_generators(self._model.device)
            yield from self._passes.train(
                step, micro_batches, factor, lambda again: ({}, given_gradients(again, gradients))
            )
        go_on()

    def _score_groups(
        self, step: int, done: list[ForwardResult], factor: Tensor | None
    ) -> tuple[Metrics, dict[int, list[Tensor | None]]]:
        """Ranks share the groups out. One that is left with none scores a copy, to keep in step."""
        gathering = self._gathering
        passes = self._passes
        assert gathering is not None
        joined = gathering.outputs(done, differentiable=factor is not None)
        spans = split_evenly(joined.positions, gathering.size, self._group)
        is_copy = not spans[gathering.rank]
        positions = spans[0] if is_copy else spans[gathering.rank]
        micro_batches = [
            d.micro._replace(batch=passes.split_for_context_parallel(d.micro.batch)) for d in done
        ]
        batch = gathering.batch(micro_batches, positions)
        output = joined.at(positions)
        mode: Mode = "validation" if factor is None else "train"
        context = passes.make_context(step, mode, positions) if passes.wants_context else None
        keyed = functools.partial(passes.keyed_randomness, mode, positions)
        if self._terms and factor is not None:
            with keyed():
                counts = self.task.counts(batch, context)
            gathering.settle()
            own = {name: 0.0 if is_copy else count for name, count in counts.items()}
            self._terms.weigh([own], 0 if is_copy else len(positions))
        # These rows are those of all ranks already.
        with keyed(), self._model.batch_norms.active(across_ranks=False):
            with passes.autocast():
                metrics = self._scored(output, batch, context, len(positions))
            gathering.settle()
            if factor is not None:
                metrics = self._with_loss(metrics, len(positions))
                self._backward(backward_root(metrics["loss"].total, output), factor, is_copy)
        if is_copy:
            reset_metric_objects(metrics)
        return {} if is_copy else metrics, self._gradients(joined, factor)

    def _backward(self, root: Tensor, factor: Tensor, is_copy: bool) -> None:
        # A copy adds nothing, but a sharded companion on the way back needs every rank.
        if not is_copy or self._in_step:
            with torch.autocast(root.device.type, enabled=False):
                root.backward((factor * (not is_copy)).to(root.dtype))

    def _gradients(
        self, joined: JoinedValue, factor: Tensor | None
    ) -> dict[int, list[Tensor | None]]:
        assert self._gathering is not None
        return {} if factor is None else self._gathering.gradients(joined)
