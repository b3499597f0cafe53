"""Has the task compute the loss of a step's micro-batches, and backpropagates it.

Usually the task computes the loss of each micro-batch on its own. But a task may couple samples, as
a contrastive loss does: with `coupled = 64`, it needs each group of 64 consecutive samples in one
call. "Group" means such coupled samples throughout this module. If a group is spread over several
micro-batches or ranks, the model's outputs are first gathered from all of them
(`engine.gathering`), and the task is then called on whole groups.

If a rank has several micro-batches, that takes gradient caching. They are all run forward without a
graph, and the task's loss gives the gradient of each output. Then each is run forward again, and
that gradient is backpropagated through the model.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from oarlock.data.batch_split import BatchSplit, split_evenly
from oarlock.data.loader import MicroBatch
from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.model import ParallelModel
from oarlock.engine.building.task import Task
from oarlock.engine.forward_backward import ForwardBackward, ForwardResult, Metrics, backward_root
from oarlock.engine.gathering import OutputGatherer, OutputGradients, surrogate_loss
from oarlock.engine.loss_terms import Counts, LossTermWeights
from oarlock.metrics.accumulators import reset_metric_objects
from oarlock.parallel.buffers import preserve_buffers
from oarlock.random.context import Context, Mode
from oarlock.random.seeds import snapshot_generators


class Objective:
    """Connects the task to the model's forward and backward passes.

    `needs_every_rank` says that the task may call sharded companions, which all ranks have to run
    together. A rank that has no real samples then calls the task anyway, and discards the result.

    Attributes:
        task: The task that is called.
        runs_task: Whether this rank calls it. In a pipeline only the last stage does.
    """

    def __init__(
        self,
        model: ParallelModel,
        task: Task,
        passes: ForwardBackward,
        batch_split: BatchSplit,
        mesh: Mesh,
        needs_every_rank: bool,
    ) -> None:
        self.task = task
        self.runs_task = model.stages is None or model.stages.last in model.stages.local_stages
        self._model = model
        self._passes = passes
        self._group_size = batch_split.group
        self._needs_every_rank = needs_every_rank
        self._term_weights = LossTermWeights(mesh) if task.has_terms else None
        self._gatherer = OutputGatherer(mesh, model.dtype) if self._group_size > 1 else None
        passes.wants_context |= task.wants_context

    def train(
        self, step: int, micro_batches: list[MicroBatch], loss_scale: Tensor
    ) -> Iterator[Metrics]:
        """Returns an iterator that runs a step's passes, and yields the task's metrics."""
        if not micro_batches[0].splits_groups:
            if self._term_weights and self.runs_task:
                counts = [self._count_terms(step, micro) for micro in micro_batches]
                self._term_weights.compute(counts, sum(micro.size for micro in micro_batches))
            return self._passes.train(step, micro_batches, loss_scale, self._training_loss)
        if len(micro_batches) > 1 or self._model.stages:
            return self._train_with_gradient_cache(step, micro_batches, loss_scale)

        def loss_of_only_pass(result: ForwardResult) -> tuple[Metrics, Tensor]:
            metrics, gradients = self._score_groups(step, [result], loss_scale)
            return metrics, surrogate_loss(result, gradients, self.task.is_trained)

        return self._passes.train(step, micro_batches, loss_scale, loss_of_only_pass)

    def evaluate(self, step: int, micro_batches: list[MicroBatch]) -> Iterator[Metrics]:
        """Runs a validation batch's forward passes, and yields the task's metrics."""
        if not micro_batches[0].splits_groups:
            yield from self._passes.forward(
                step, "validation", micro_batches, self._validation_loss
            )
        elif results := self._collect_outputs(step, "validation", micro_batches):
            yield self._score_groups(step, results, None)[0]

    def _count_terms(self, step: int, micro: MicroBatch) -> Counts:
        with self._passes.keyed_randomness("train", micro.positions):
            return self.task.counts(*self._passes.prepare_batch(step, "train", micro))

    def _call_task(self, output: Any, batch: Any, context: Context | None, samples: int) -> Metrics:
        """Returns the task's metrics for an output."""
        counts = None
        if self._term_weights:
            # The task must draw the same random numbers that its `counts` method drew.
            rewind_randomness = self._model.scope.snapshot()
            counts = self.task.counts(batch, context)
            rewind_randomness()
        return self.task(output, batch, context, samples, counts)

    def _with_combined_loss(self, metrics: Metrics, samples: int) -> Metrics:
        """Returns the metrics with one `loss` to backpropagate, if the task gave several terms."""
        if self._term_weights is None:
            return metrics
        return metrics | {"loss": self._term_weights.combine(metrics, samples)}

    def _training_loss(self, result: ForwardResult) -> tuple[Metrics, Tensor]:
        output, batch, context, micro = result
        metrics = self._call_task(output, batch, context, micro.size)
        metrics = self._with_combined_loss(metrics, micro.size)
        return metrics, backward_root(metrics["loss"].total, output)

    def _validation_loss(self, result: ForwardResult) -> tuple[Metrics, None]:
        output, batch, context, micro = result
        if micro.size:
            return self._call_task(output, batch, context, micro.size), None
        if self._needs_every_rank or self._model.batch_norms.needs_every_rank:
            reset_metric_objects(self._call_task(output, batch, context, len(micro.positions)))
        return {}, None

    def _collect_outputs(
        self, step: int, mode: Mode, micro_batches: list[MicroBatch]
    ) -> list[ForwardResult]:
        """Returns each pass's output, without gradients. A pipeline's earlier stages get none."""
        results: list[ForwardResult] = []

        def collect(result: ForwardResult) -> tuple[Metrics, None]:
            results.append(result._replace(batch=None))
            return {}, None

        with torch.no_grad():
            for _ in self._passes.forward(step, mode, micro_batches, collect):
                pass
        return results

    def _train_with_gradient_cache(
        self, step: int, micro_batches: list[MicroBatch], loss_scale: Tensor
    ) -> Iterator[Metrics]:
        """Runs each micro-batch twice: to find its outputs' gradients, then to backpropagate."""
        with self._passes.replay_randomness():
            # Buffers and the experts' loads must count each sample once, so what these first
            # forward passes do to them is undone.
            with preserve_buffers(self._model.module):
                results = self._collect_outputs(step, "train", micro_batches)
            self._model.balancer.begin_step()
            metrics: Metrics = {}
            gradients: OutputGradients = {}
            if results:
                metrics, gradients = self._score_groups(step, results, loss_scale)
            del results
            yield metrics

            def cached_loss(result: ForwardResult) -> tuple[Metrics, Tensor]:
                return {}, surrogate_loss(result, gradients, self.task.is_trained)

            restore_generators = snapshot_generators(self._model.device)
            yield from self._passes.train(step, micro_batches, loss_scale, cached_loss)
        restore_generators()

    def _score_groups(
        self, step: int, results: list[ForwardResult], loss_scale: Tensor | None
    ) -> tuple[Metrics, OutputGradients]:
        """Computes the loss of groups of coupled samples that span micro-batches or ranks.

        It gathers the model's outputs from all data-parallel ranks, divides the groups evenly among
        those ranks, and calls the task on this rank's groups. With 2 groups and 4 ranks, two ranks
        get none. Each of them calls the task on the first rank's groups and discards the result,
        because the task may make collective calls. In validation `loss_scale` is None.

        Returns:
            The task's metrics, and in training the gradients of the outputs in `results`.
        """
        gatherer = self._gatherer
        passes = self._passes
        assert gatherer is not None
        mode: Mode = "validation" if loss_scale is None else "train"
        outputs = gatherer.gather_outputs(results, requires_grad=mode == "train")
        shares = split_evenly(outputs.positions, gatherer.size, self._group_size)
        is_dummy = not shares[gatherer.rank]
        positions = shares[0] if is_dummy else shares[gatherer.rank]
        micro_batches = [
            result.micro._replace(batch=passes.split_for_context_parallel(result.micro.batch))
            for result in results
        ]
        batch = gatherer.lazy_batch(micro_batches, positions)
        output = outputs.select(positions)
        context = passes.make_context(step, mode, positions) if passes.wants_context else None

        if self._term_weights and mode == "train":
            with passes.keyed_randomness(mode, positions):
                counts = self.task.counts(batch, context)
            gatherer.serve_other_ranks()
            if is_dummy:
                self._term_weights.compute([dict.fromkeys(counts, 0.0)], samples=0)
            else:
                self._term_weights.compute([counts], len(positions))

        # Batch norm must not sum over the ranks here, because these rows are already gathered.
        with (
            passes.keyed_randomness(mode, positions),
            self._model.batch_norms.active(across_ranks=False),
        ):
            with passes.autocast():
                metrics = self._call_task(output, batch, context, len(positions))
            gatherer.serve_other_ranks()
            if loss_scale is not None:
                metrics = self._with_combined_loss(metrics, len(positions))
                loss = backward_root(metrics["loss"].total, output)
                self._backward_to_outputs(loss, loss_scale, is_dummy)
        if is_dummy:
            reset_metric_objects(metrics)
            metrics = {}
        gradients = gatherer.scatter_gradients(outputs) if mode == "train" else {}
        return metrics, gradients

    def _backward_to_outputs(self, loss: Tensor, loss_scale: Tensor, is_dummy: bool) -> None:
        """Backpropagates through the task, as far as the gathered outputs."""
        # A rank whose result is discarded needs no backward pass, unless the task has called a
        # sharded companion, whose backward pass needs every rank. It then backpropagates a zero.
        if not is_dummy or self._needs_every_rank:
            with torch.autocast(loss.device.type, enabled=False):
                loss.backward((loss_scale * (not is_dummy)).to(loss.dtype))
