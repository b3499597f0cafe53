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

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from oarlock.compat import tracing
from oarlock.data.batch_split import BatchSplit, split_evenly
from oarlock.data.loader import MicroBatch
from oarlock.data.transfer import map_tensors
from oarlock.distributed.mesh import Mesh
from oarlock.engine.batch_result import BatchResult
from oarlock.engine.building.model import ParallelModel
from oarlock.engine.building.task import Task
from oarlock.engine.forward_backward import ForwardBackward, ForwardResult, Metrics, backward_root
from oarlock.engine.gathering import (
    OutputGatherer,
    OutputGradients,
    refuse_use_of_activations,
    surrogate_loss,
)
from oarlock.engine.loss_terms import Counts, LossTermWeights
from oarlock.engine.whole_batch.changed_tensors import ChangedTensors
from oarlock.engine.whole_batch.mean_weights import MeanWeights
from oarlock.errors import OarlockError
from oarlock.metrics.accumulators import reset_metric_objects
from oarlock.metrics.metric_objects import is_metric_object
from oarlock.metrics.values import Mean
from oarlock.object_state import RepeatedSnapshots
from oarlock.parallel.buffers import preserve_buffers
from oarlock.patching import source_modules
from oarlock.random.context import Context, Mode
from oarlock.random.seeds import snapshot_generators
from oarlock.split.tensor import whole
from oarlock.watchdog.memory import is_out_of_memory

_NO_CONTEXT = contextlib.nullcontext()


def _unsplit(result: ForwardResult) -> ForwardResult:
    """Gathers what the tensor and context axes have left split in the model's output."""
    return result._replace(output=map_tensors(whole, result.output))


class Objective:
    """Connects the task to the model's forward and backward passes.

    `needs_every_rank` says that the task may call sharded companions, which all ranks have to run
    together. A rank that has no real samples then calls the task anyway, and discards the result.

    Attributes:
        task: The task that is called.
        passes: Runs the model.
        runs_task: Whether this rank calls the task. In a pipeline only the last stage does.
        means: For each mode, what weights the means in the task's results.
        changed_tensors: The tensors that training changes in the model, and those in the task.
        needs_grad_mode: Whether `forward` fails under `no_grad`, as one that calls autograd does.
        output_observer: An optional function that is shown the model's output in each pass.
        task_errors: If it is a list, it gets the task's errors, and those passes score nothing.
    """

    def __init__(
        self,
        model: ParallelModel,
        task: Task,
        passes: ForwardBackward,
        batch_split: BatchSplit,
        mesh: Mesh,
        needs_every_rank: bool,
        keys_every_draw: bool,
    ) -> None:
        self.task = task
        self.passes = passes
        self.runs_task = model.stages is None or model.stages.last in model.stages.local_stages
        self.needs_grad_mode = model.stages is not None  # A pipeline cannot find out by failing.
        self.task_errors: list[Exception] | None = None
        self.output_observer: Callable[[ForwardResult], None] | None = None
        self._model = model
        self._mesh = mesh
        self._group_sizes = dict.fromkeys(("train", "validation"), batch_split.group)
        self._gathers_whole_batch = False
        self._needs_every_rank = needs_every_rank
        self._term_weights = LossTermWeights(mesh) if task.has_terms else None
        may_gather = batch_split.group > 1 or task.coupled == "all"
        self._gatherer = OutputGatherer(mesh, model.dtype) if may_gather else None
        self._around_task: Callable[[], contextlib.AbstractContextManager[None]]
        self._around_task = contextlib.nullcontext
        if model.stages is not None and self.runs_task and keys_every_draw:
            self._around_task = model.stages.around_task

        callers = [*model.module.modules(), task.user_task, *task.modules]
        sources = source_modules(callers)
        blocks = model.inner_blocks()
        self.means = {mode: MeanWeights(mesh, blocks, sources) for mode in self._group_sizes}
        free_weights = None if model.stages else model.gradients.free_weights
        self._model_tensors = self._find_tensors(dict(model.module.named_modules()), free_weights)
        self._task_snapshots = RepeatedSnapshots([task.user_task])
        self._task_tensors = self._find_tensors(task.named_modules)
        self.changed_tensors = (self._model_tensors, self._task_tensors)
        passes.wants_context |= task.wants_context
        passes.around_model = self._around_model
        passes.key_draws_of(callers, keys_every_draw)

    def _find_tensors(
        self, modules: dict[str, nn.Module], free_weights: Callable[[], None] | None = None
    ) -> ChangedTensors:
        norms = self._model.batch_norms
        # Statistics of the whole batch are the same on all ranks already.
        left_out = set(map(id, norms.layers.values())) if norms.uses_whole_batch else set()
        for module in filter(is_metric_object, modules.values()):
            left_out.update(map(id, module.modules()))
        kept = {path: module for path, module in modules.items() if id(module) not in left_out}
        return ChangedTensors(kept, free_weights)

    def couple_whole_batch(self, mode: Mode, batch_size: int) -> None:
        """Has micro-batches that are marked with `splits_groups` scored as one batch."""
        self._group_sizes[mode] = batch_size
        self._gathers_whole_batch |= mode == "train"
        self._gatherer = self._gatherer or OutputGatherer(self._mesh, self._model.dtype)

    def resize(self, split: BatchSplit) -> None:
        """Adapts to the split of the next training batch, in a run whose batches vary in size."""
        self._group_sizes["train"] = split.size if self._gathers_whole_batch else split.group

    def begin_step(self, samples: int, is_trial: bool = False) -> None:
        """Notes the values of the tensors that a training batch of this size may change."""
        self._batch_samples = samples
        for tensors in self.changed_tensors:
            tensors.begin_step(self._batch_samples, is_trial)

    def train(self, step: int, micro_batches: list[MicroBatch], loss_scale: Tensor) -> BatchResult:
        """Runs a step's forward and backward passes."""
        self._begin_batch("train")
        passes = self.passes
        is_one_pass = len(micro_batches) == 1 and not self._model.stages
        counts_in_advance = self._means.counts_in_advance
        self._sums_counts_in_pass = counts_in_advance and is_one_pass

        def loss_of_only_pass(result: ForwardResult) -> tuple[Metrics, Tensor]:
            result = _unsplit(result)
            self._observe(result)
            metrics, gradients = self._score_groups(step, "train", [result], loss_scale)
            return metrics, surrogate_loss(result, gradients, self.task.is_trained)

        if micro_batches[0].splits_groups and is_one_pass:
            all_metrics = passes.train(step, micro_batches, loss_scale, loss_of_only_pass)
        elif micro_batches[0].splits_groups:
            all_metrics = self._train_with_gradient_cache(step, micro_batches, loss_scale)
        else:
            if self._term_weights and self.runs_task:
                counts = [self._count_terms(step, micro) for micro in micro_batches]
                self._term_weights.compute(counts, sum(micro.size for micro in micro_batches))
            if counts_in_advance and not is_one_pass:
                all_metrics = self._train_after_counting(step, micro_batches, loss_scale)
            else:
                all_metrics = passes.train(step, micro_batches, loss_scale, self._training_loss)
        return self._finish_batch(all_metrics)

    def evaluate(self, step: int, mode: Mode, micro_batches: list[MicroBatch]) -> BatchResult:
        """Runs only the forward passes of a batch."""
        self._begin_batch(mode)
        if not micro_batches[0].splits_groups:
            return self._finish_batch(self._score_passes(step, mode, micro_batches))
        results = self._collect_outputs(step, mode, micro_batches)
        with self._without_backward(mode):
            all_metrics = [self._score_groups(step, mode, results, None)[0]] if results else []
        return self._finish_batch(iter(all_metrics))

    def try_pass(self, step: int, mode: Mode, micro: MicroBatch, calls_task: bool) -> None:
        """Runs one forward pass, with no collective but those of the model and the task."""
        self._begin_batch(mode)
        if not calls_task:
            self._collect_outputs(step, mode, [micro])
            return
        for metrics in self._score_passes(step, mode, [micro]):
            reset_metric_objects(metrics)

    def _begin_batch(self, mode: Mode) -> None:
        self.passes.around_model = self._around_model  # The passes may serve several objectives.
        update = self.passes.update
        self.task.update = update[0] if update and mode == "train" else None
        coordinates = self._mesh.coordinates
        self._result = BatchResult(
            is_duplicate_rank=coordinates["tensor"] + coordinates["context"] > 0
        )
        self._means = self.means[mode]
        self._is_watching = self._means.watches != "nothing"
        if self._is_watching:
            self._means.begin_batch()

    def _finish_batch(self, all_metrics: Iterator[Metrics]) -> BatchResult:
        """Runs the passes that yield the metrics, and adds those up."""
        result = self._result
        for metrics in all_metrics:
            result.add_metrics(metrics)
        if self._is_watching and self.runs_task:
            result.add_metrics(self._means.finish_batch())
            result.loss_count.add(self._means.missing_count)
        return result

    def _around_model(
        self, mode: Mode, micro: MicroBatch
    ) -> contextlib.AbstractContextManager[None]:
        if mode == "train":
            self._model_tensors.begin_pass(micro.size)
        means = self.means[mode]
        return means.in_model() if means.watches == "model" and self.runs_task else _NO_CONTEXT

    def _observe(self, result: ForwardResult) -> None:
        if self.output_observer is not None:
            self.output_observer(result)

    @property
    def task_needs_every_rank(self) -> bool:
        """Whether the task calls a sharded companion, or uses the sharded model's weights."""
        return self._needs_every_rank or self._model.gradients.task_needs_every_rank

    def _count_terms(self, step: int, micro: MicroBatch) -> Counts:
        with self.passes.keyed_randomness("train", micro.positions):
            return self.task.counts(*self.passes.prepare_batch(step, "train", micro))

    def _call_task(
        self, output: Any, batch: Any, context: Context | None, samples: int, is_dummy: bool = False
    ) -> Metrics:
        """Returns the task's metrics for an output. A dummy's are not meant to be counted."""
        counts = None
        if self._term_weights:
            # The task must draw the same random numbers that its `counts` method drew.
            rewind_randomness = self._model.scope.snapshot()
            counts = self.task.counts(batch, context)
            rewind_randomness()
        if self._means is self.means["train"]:
            self._task_tensors.begin_pass(0 if is_dummy else samples)
        watch = self._means.in_task() if self._is_watching else _NO_CONTEXT
        try:
            with self._around_task():
                metrics = self.task(output, batch, context, samples, counts, watch)
        except Exception as error:
            is_tasks = not isinstance(error, OarlockError) and not is_out_of_memory(error)
            if self.task_errors is None or not is_tasks:
                raise
            self.task_errors.append(error.with_traceback(None))
            return {"loss": Mean(0.0, samples)}
        if self._is_watching and not is_dummy:
            self._means.record(metrics)
        return metrics

    def _with_combined_loss(self, metrics: Metrics, samples: int) -> Metrics:
        """Returns the metrics with one `loss` to backpropagate, if the task gave several terms."""
        if self._term_weights is None or "loss" in metrics:
            return metrics
        return metrics | {"loss": self._term_weights.combine(metrics, samples)}

    def _training_loss(self, result: ForwardResult) -> tuple[Metrics, Tensor]:
        self._observe(result)
        output, batch, context, micro = result
        metrics = self._call_task(output, batch, context, micro.size)
        metrics = self._with_combined_loss(metrics, micro.size)
        loss = self._weigh(metrics["loss"], micro.size, self._sums_counts_in_pass)
        self._result.add_loss(loss)
        return metrics, backward_root(loss.total, output)

    def _weigh(self, loss: Mean, samples: int, sums_counts: bool) -> Mean:
        """Returns the loss to backpropagate. `sums_counts` needs this call on every data rank."""
        if not self._is_watching:
            return loss
        if sums_counts:
            self._model.gradients.check_memory(is_within_pass=True)
            self._means.sum_in_advance()
        return self._means.weigh_loss(loss, samples, self._batch_samples)

    def _score_passes(
        self, step: int, mode: Mode, micro_batches: list[MicroBatch]
    ) -> Iterator[Metrics]:
        """Runs the model and the task on each micro-batch, and yields the metrics."""

        def score(result: ForwardResult) -> tuple[Metrics, None]:
            self._observe(result)
            output, batch, context, micro = result
            if micro.size:
                return self._call_task(output, batch, context, micro.size), None
            if self.task_needs_every_rank or self._model.batch_norms.needs_every_rank:
                samples = len(micro.positions)
                reset_metric_objects(self._call_task(output, batch, context, samples, True))
            return {}, None

        with self._without_backward(mode):
            yield from self.passes.forward(step, mode, micro_batches, score)

    def _collect_outputs(
        self, step: int, mode: Mode, micro_batches: list[MicroBatch]
    ) -> list[ForwardResult]:
        """Returns each pass's output, without gradients. A pipeline's earlier stages get none."""
        results: list[ForwardResult] = []

        def collect(result: ForwardResult) -> tuple[Metrics, None]:
            result = _unsplit(result)
            self._observe(result)
            if self.needs_grad_mode:
                result = result._replace(output=map_tensors(Tensor.detach, result.output))
            results.append(result._replace(batch=None))
            return {}, None

        with self._without_backward(mode):
            for _ in self.passes.forward(step, mode, micro_batches, collect):
                pass
        return results

    @contextlib.contextmanager
    def _without_backward(self, mode: Mode) -> Iterator[None]:
        """Wraps forward passes that will have no backward pass."""
        needs_grad_mode = self.needs_grad_mode and mode == "train"
        with torch.set_grad_enabled(needs_grad_mode):
            yield
        if needs_grad_mode:
            self._model.gradients.end_forward_passes()
            self._model.tables.begin_step()

    @contextlib.contextmanager
    def _passes_to_repeat(self) -> Iterator[None]:
        """Wraps forward passes that will be run again, and undoes what they do to the model.

        Buffers and the experts' loads must count each sample once.
        """
        with preserve_buffers(self._model.module):
            yield
            self._model_tensors.forget_passes()
        self._model.balancer.begin_step()

    def _train_after_counting(
        self, step: int, micro_batches: list[MicroBatch], loss_scale: Tensor
    ) -> Iterator[Metrics]:
        """Runs each micro-batch twice: to count what its means are over, then to backpropagate."""
        with self.passes.replay_randomness():
            self._model.gradients.reshard()
            snapshot = self._task_snapshots.take()
            with self._passes_to_repeat():
                for metrics in self._score_passes(step, "train", micro_batches):
                    reset_metric_objects(metrics)
                self._model.gradients.reshard()
            self._task_snapshots.restore(snapshot)
            self._task_tensors.forget_passes()
            if self.runs_task:
                self._means.sum_in_advance()
                self._means.forget_passes()
            yield from self.passes.train(step, micro_batches, loss_scale, self._training_loss)

    def _train_with_gradient_cache(
        self, step: int, micro_batches: list[MicroBatch], loss_scale: Tensor
    ) -> Iterator[Metrics]:
        """Runs each micro-batch twice: to find its outputs' gradients, then to backpropagate."""
        with self.passes.replay_randomness():
            with self._passes_to_repeat():
                results = self._collect_outputs(step, "train", micro_batches)
            metrics: Metrics = {}
            gradients: OutputGradients = {}
            if results:
                metrics, gradients = self._score_groups(step, "train", results, loss_scale)
            del results
            yield metrics

            def cached_loss(result: ForwardResult) -> tuple[Metrics, Tensor]:
                return {}, surrogate_loss(_unsplit(result), gradients, self.task.is_trained)

            restore_generators = snapshot_generators(self._model.device)
            yield from self.passes.train(step, micro_batches, loss_scale, cached_loss)
        restore_generators()

    def _score_groups(
        self, step: int, mode: Mode, results: list[ForwardResult], loss_scale: Tensor | None
    ) -> tuple[Metrics, OutputGradients]:
        """Computes the loss of groups of coupled samples that span micro-batches or ranks.

        It gathers the model's outputs from all data-parallel ranks, divides the groups evenly among
        those ranks, and calls the task on this rank's groups. With 2 groups and 4 ranks, two ranks
        get none. Each of them calls the task on the first rank's groups and discards the result,
        because the task may make collective calls. Without a backward pass, `loss_scale` is None.

        Returns:
            The task's metrics, and in training the gradients of the outputs in `results`.
        """
        gatherer = self._gatherer
        passes = self.passes
        assert gatherer is not None
        has_backward = loss_scale is not None
        first_node = tracing.next_sequence_number()
        outputs = gatherer.gather_outputs(results, requires_grad=has_backward)
        shares = split_evenly(outputs.positions, gatherer.size, self._group_sizes[mode])
        is_dummy = not shares[gatherer.rank]
        positions = shares[0] if is_dummy else shares[gatherer.rank]
        batch = gatherer.lazy_batch([result.micro for result in results], positions)
        output = outputs.select(positions)
        context = passes.make_context(step, mode, positions) if passes.wants_context else None

        if self._term_weights and has_backward:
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
                metrics = self._call_task(output, batch, context, len(positions), is_dummy)
            gatherer.serve_other_ranks()
            if self._means.is_trial:
                refuse_use_of_activations(metrics, first_node)
            if loss_scale is not None:
                metrics = self._with_combined_loss(metrics, len(positions))
                loss = self._weigh(metrics["loss"], len(positions), sums_counts=True)
                if not is_dummy:
                    self._result.add_loss(loss)
                self._backward_to_outputs(backward_root(loss.total, output), loss_scale, is_dummy)
        if is_dummy:
            reset_metric_objects(metrics)
            metrics = {}
        gradients = gatherer.scatter_gradients(outputs) if has_backward else {}
        return metrics, gradients

    def _backward_to_outputs(self, loss: Tensor, loss_scale: Tensor, is_dummy: bool) -> None:
        """Backpropagates through the task, as far as the gathered outputs."""
        # A rank whose result is discarded needs no backward pass, unless the task has called a
        # sharded companion, whose backward pass needs every rank. It then backpropagates a zero.
        if not is_dummy or self.task_needs_every_rank:
            with torch.autocast(loss.device.type, enabled=False):
                loss.backward((loss_scale * (not is_dummy)).to(loss.dtype))
