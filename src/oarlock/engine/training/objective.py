"""Has the task score the model's outputs: pass by pass, or in groups that passes have split."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from oarlock.data.loader import MicroBatch
from oarlock.data.shares import Shares, cut
from oarlock.engine.building.model import Model
from oarlock.engine.building.task import Task
from oarlock.engine.training.gathering import Gathering, Joined, given_gradients
from oarlock.engine.training.passes import Metrics, Pass, Passes, backward_root
from oarlock.engine.training.terms import Counts, Terms
from oarlock.mesh import Mesh
from oarlock.metrics.totals import discard
from oarlock.parallel.buffers import on_copies_of_buffers
from oarlock.random.context import Context, Mode
from oarlock.random.seeds import remember_generators


class Objective:
    def __init__(
        self, model: Model, task: Task, passes: Passes, shares: Shares, mesh: Mesh, in_step: bool
    ) -> None:
        """With `in_step`, the task may call models that all ranks have to run together."""
        self.task, self._model, self._passes = task, model, passes
        self._group, self._in_step = shares.group, in_step
        self._terms = Terms(mesh) if task.has_terms else None
        self._gathering = Gathering(mesh, model.dtype) if shares.group > 1 else None
        self.runs_task = model.stages is None or model.stages.last in model.stages.mine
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

        def score(done: Pass) -> tuple[Metrics, Tensor]:
            metrics, gradients = self._score_groups(step, [done], factor)
            return metrics, given_gradients(done, gradients)

        return self._passes.train(step, micro_batches, factor, score)

    def evaluate(self, step: int, micro_batches: list[MicroBatch]) -> Iterator[Metrics]:
        if not micro_batches[0].splits_groups:
            yield from self._passes.forward(step, "validation", micro_batches, self._for_validation)
        elif done := self._outputs(step, "validation", micro_batches):
            yield self._score_groups(step, done, None)[0]

    def _counts(self, step: int, micro: MicroBatch) -> Counts:
        with self._passes.keyed("train", micro.positions):
            return self.task.counts(*self._passes.prepared(step, "train", micro))

    def _scored(self, output: Any, batch: Any, context: Context | None, samples: int) -> Metrics:
        counts = None
        if self._terms:  # The task's draws are those that `counts` had.
            go_back = self._model.scope.bookmark()
            counts = self.task.counts(batch, context)
            go_back()
        return self.task(output, batch, context, samples, counts)

    def _with_loss(self, metrics: Metrics, samples: int) -> Metrics:
        return (
            metrics | {"loss": self._terms.combined(metrics, samples)} if self._terms else metrics
        )

    def _for_training(self, done: Pass) -> tuple[Metrics, Tensor]:
        samples = done.micro.size
        metrics = self._with_loss(self._scored(*done[:3], samples), samples)
        return metrics, backward_root(metrics["loss"].total, done.output)

    def _for_validation(self, done: Pass) -> tuple[Metrics, None]:
        if done.micro.size:
            return self._scored(*done[:3], done.micro.size), None
        if self._in_step:
            discard(self._scored(*done[:3], len(done.micro.positions)))
        return {}, None

    def _outputs(self, step: int, mode: Mode, micro_batches: list[MicroBatch]) -> list[Pass]:
        """None on a pipeline's earlier stages."""
        kept: list[Pass] = []

        def keep(done: Pass) -> tuple[Metrics, None]:
            kept.append(done._replace(batch=None))
            return {}, None

        with torch.no_grad():
            list(self._passes.forward(step, mode, micro_batches, keep))
        return kept

    def _train_twice(
        self, step: int, micro_batches: list[MicroBatch], factor: Tensor
    ) -> Iterator[Metrics]:
        """Gradient caching: a first round finds each output's gradient, and a second uses it."""
        with self._passes.repeating_draws():
            with on_copies_of_buffers(self._model.module):
                done = self._outputs(step, "train", micro_batches)
            self._model.balancer.begin_step()
            metrics, gradients = self._score_groups(step, done, factor) if done else ({}, {})
            del done
            yield metrics
            go_on = remember_generators(self._model.device)
            yield from self._passes.train(
                step, micro_batches, factor, lambda again: ({}, given_gradients(again, gradients))
            )
        go_on()

    def _score_groups(
        self, step: int, done: list[Pass], factor: Tensor | None
    ) -> tuple[Metrics, dict[int, list[Tensor | None]]]:
        """Ranks share the groups out. One that is left with none scores a copy, to keep in step."""
        gathering, passes = self._gathering, self._passes
        assert gathering is not None
        joined = gathering.outputs(done, differentiable=factor is not None)
        spans = cut(joined.positions, gathering.size, self._group)
        is_copy = not spans[gathering.rank]
        positions = spans[0] if is_copy else spans[gathering.rank]
        micro_batches = [d.micro._replace(batch=passes.own_tokens(d.micro.batch)) for d in done]
        batch, output = gathering.batch(micro_batches, positions), joined.at(positions)
        mode: Mode = "validation" if factor is None else "train"
        context = passes.context(step, mode, positions) if passes.wants_context else None
        keyed = functools.partial(passes.keyed, mode, positions)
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
            discard(metrics)
        return {} if is_copy else metrics, self._gradients(joined, factor)

    def _backward(self, root: Tensor, factor: Tensor, is_copy: bool) -> None:
        # A copy adds nothing, but a sharded companion on the way back needs every rank.
        if not is_copy or self._in_step:
            with torch.autocast(root.device.type, enabled=False):
                root.backward((factor * (not is_copy)).to(root.dtype))

    def _gradients(self, joined: Joined, factor: Tensor | None) -> dict[int, list[Tensor | None]]:
        assert self._gathering is not None
        return {} if factor is None else self._gathering.gradients(joined)
