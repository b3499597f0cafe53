"""Runs single forward passes on a few samples, to learn how the model and the task behave.

All data ranks run the same samples, so they all learn the same. These passes show where the samples
lie in each random draw, which tensors `forward` changes, and at which sizes it runs at all.
"""

import contextlib
import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oarlock import compat
from oarlock.data.loader import MicroBatch
from oarlock.engine.batch_runner import Batch
from oarlock.engine.building.datasets import Datasets
from oarlock.engine.independence.rehearsal import Rehearsal
from oarlock.parallel.compile_and_recompute import count_saved_bytes
from oarlock.random import learning
from oarlock.random.learning import DrawLog
from oarlock.rank_waits import waits_for_ranks
from oarlock.watchdog.memory import is_out_of_memory

# How long a rank whose pass has failed waits for the others, which may be stuck in that pass.
_FAILURE_TIMEOUT = timedelta(seconds=30)
_ROW_ORDER_ATTEMPTS = 4


class _Failure(enum.IntEnum):
    """What has failed in a pass. The earlier in the pass, the greater."""

    NONE = 0
    TASK = 1
    MODEL = 2


class SmallPasses:
    """The small passes for one mode, at one point of the run. All ranks use it together.

    Args:
        rehearsal: Takes each pass back.
        data: The run's datasets.
        batch: The mode, the step and the number of the batch. Its micro-batches are not used.
        start: The position of the first sample to use.
        predict: A function that predicts a micro-batch, if that is to be run in place of the model
            and the task.
        calls_task: Whether to call the task too.

    Attributes:
        changed: The buffers and parameters that the passes have written to.
        has_run_out_of_memory: Whether that is why a pass has failed, on any rank.
        bytes_per_sample: The size of all the layers' outputs for one sample, on the largest rank.
    """

    def __init__(
        self,
        rehearsal: Rehearsal,
        data: Datasets,
        batch: Batch,
        start: int,
        predict: Callable[[MicroBatch], object] | None = None,
        calls_task: bool = True,
    ) -> None:
        self._predict = predict
        self.changed: set[str] = set()
        self.has_run_out_of_memory = False
        self.bytes_per_sample = 0
        self._rehearsal = rehearsal
        self._runner = rehearsal.runner
        self._data = data
        self._batch = batch
        self._start = start
        split = data.batch_split
        # A task that couples samples may fail on fewer than a group.
        self._unit = split.unit if split.unit < split.size else split.norm_group
        self._calls_task = calls_task and self._unit % split.group == 0
        self._logs: dict[int, DrawLog | None] = {}
        # The passes in which the task has failed, and whose logs therefore lack some of its draws.
        self._cut_short: list[DrawLog] = []
        self._sought: set[learning.Source] = set()
        scope = self._runner.model.scope
        self._unknown_before = scope.unknown_draws
        self._tables = scope.tables["predict" if predict else batch.mode]

    def runs_with(self, samples: int) -> bool:
        """Returns whether a pass of this many samples can be collated, and the model runs on it."""
        if samples == 1:
            self.runs_with(2)  # One sample cannot show which calls of batch norm are for a sample.
        if samples not in self._logs:
            # Copies of the first samples have the same padding in passes of all sizes.
            rows = [row % self._unit for row in range(samples)]
            log = DrawLog(samples)
            self._logs[samples] = log if self._try(rows, log) else None
        return self._logs[samples] is not None

    def may_run_with(self, samples: int) -> bool:
        """Is like `runs_with`, but takes a model that runs on two small sizes to run on all."""
        small_sizes = (2 * self._unit, 3 * self._unit)
        if samples > max(small_sizes) and all(map(self.runs_with, small_sizes)):
            return True
        return self.runs_with(samples)

    def saved_bytes_per_sample(self) -> float:
        """Returns how much more a pass saves for its backward pass with each sample, or else 0."""
        objective = self._runner.objective
        needs_grad_mode = objective.needs_grad_mode
        totals = []
        for samples in (2 * self._unit, 3 * self._unit):
            objective.needs_grad_mode = True
            with count_saved_bytes() as sizes:
                has_run = self._try([row % self._unit for row in range(samples)], None)
            totals.append(sum(sizes) * has_run)
        objective.needs_grad_mode = needs_grad_mode
        return (totals[1] - totals[0]) / self._unit if all(totals) else 0

    def learn_draws(self) -> None:
        """Finds the batch dimension of each draw, if there are any draws."""
        self._learn_from_first_samples()
        self.seek_draws(self._unknown_before)

    def seek_draws(self, unknown: dict[learning.Source, Sequence[int]]) -> bool:
        """Learns draws that only some samples reach, given the positions of passes that made them.

        Returns whether it has found any.
        """
        gather = self._runner.mesh.all_gather_object
        sought = self._sought
        self._sought = sought | unknown.keys()

        def wanted() -> set[learning.Source]:
            return {
                (site, kind) for site, kind in unknown if kind not in self._tables[site]
            } - sought

        at_first = wanted()
        spans = set().union(*gather({unknown[source] for source in at_first}))
        starts = range(self._start, self._start + self._data.batch_split.size, self._unit)
        for start in (start for start in starts if any(start in span for span in spans)):
            if any(gather(any(start in unknown[source] for source in wanted()))):
                other = SmallPasses(
                    self._rehearsal, self._data, self._batch, start, self._predict, self._calls_task
                )
                log = other._logs[2 * self._unit] if other.runs_with(2 * self._unit) else None
                if any(gather(log is not None and bool(wanted() & log.draws.keys()))):
                    other._learn_from_first_samples()
        self._runner.model.scope.unknown_draws = unknown
        return bool(spans) and any(gather(wanted() != at_first))

    def _learn_from_first_samples(self) -> None:
        mesh = self._runner.mesh
        largest = self._data.batch_split.largest_pass
        is_pipeline = mesh.layout.pipeline > 1  # It has the memory, and cannot survive an error.
        multiples = (2, 3, 4, 1) if largest > 2 * self._unit or is_pipeline else (2, 1, 3, 4)
        sizes = dict.fromkeys([*self._logs, *(n * self._unit for n in multiples), largest])
        logs = self._best_logs(sizes)
        first = next(logs, None)
        if first is None or not any(mesh.all_gather_object(bool(first.draws))):
            return
        second = next(logs, None)
        if second is None:
            return
        tables = self._tables
        learning.learn_batch_dims(tables, first, second)
        samples = 2 * self._unit
        folded = learning.folded_sizes(tables, first, samples)
        # The stages of a pipeline have to look at the same tensors.
        folded = folded.union(*mesh.all_gather_object(folded))
        if folded:
            self._learn_row_order(samples, folded)

    def _learn_row_order(self, samples: int, folded: frozenset[int]) -> None:
        """Swaps two samples. If a draw has dropped both whole, it tries another step's draws."""
        rows = list(range(samples))
        swapped_rows = rows[self._unit :] + rows[: self._unit]
        for attempt in range(_ROW_ORDER_ATTEMPTS):
            in_order = DrawLog(samples, folded, shares_keys=True)
            swapped = DrawLog(samples, folded, shares_keys=True)
            if not (
                self._try(rows, in_order, attempt) and self._try(swapped_rows, swapped, attempt)
            ):
                return
            is_learned = learning.learn_row_order(self._tables, in_order, swapped)
            if all(self._runner.mesh.all_gather_distinct(is_learned)):
                return

    def _best_logs(self, sizes: Iterable[int]) -> Iterator[DrawLog]:
        """Yields the logs of passes of these sizes, and last those in which the task has failed."""
        cut_short = []
        for size in sizes:
            log = self._logs[size] if self.runs_with(size) else None
            if log in self._cut_short:
                cut_short.append(log)
            elif log is not None:
                yield log
        yield from filter(None, cut_short)

    def _try(self, rows: Sequence[int], log: DrawLog | None, attempt: int = 0) -> bool:
        """Runs a pass on these rows of the batch, and returns whether the model has run on it."""
        objective = self._runner.objective
        start = self._start
        positions = range(start, start + 2 * self._unit)
        part = [start + row for row in rows]
        try:
            (samples,) = self._data.read_for_trial(self._batch.mode, positions, [part])
        except Exception:  # All ranks get here together. The collate function may need other rows.
            return False
        batch = self._batch._replace(
            micro_batches=[MicroBatch(start, len(rows), samples)],
            loss_scale=None,
            number=self._batch.number + attempt,
        )
        failure = self._run_pass(batch, log)
        if log is None:
            return not failure
        if failure and batch.mode == "train" and not objective.needs_grad_mode:
            objective.needs_grad_mode = True
            log.draws.clear()
            failure_without_grad = failure
            failure = self._run_pass(batch, log)
            objective.needs_grad_mode = failure < failure_without_grad
        if failure == _Failure.TASK:
            self._cut_short.append(log)
        return failure != _Failure.MODEL

    def _run_pass(self, batch: Batch, log: DrawLog | None) -> _Failure:
        runner = self._runner
        objective = runner.objective
        scope = runner.model.scope
        (micro,) = batch.micro_batches
        runner.begin(batch)
        objective.begin_step(micro.size)
        failure = None
        try:
            with (
                log.record(scope, runner.model.module) if log else contextlib.nullcontext(),
                self._measure() as sizes,
                runner.model.gradients.watching_memory(None),
                self._rehearsal.passes(survives_task=True) as task_errors,
            ):
                if self._predict is None:
                    objective.try_pass(batch.step, batch.mode, micro, self._calls_task)
                else:
                    self._predict(micro)
        except Exception as error:
            error.add_note(f"This was a trial pass of {micro.size} samples, to check the layout.")
            if runner.mesh.layout.pipeline > 1:  # The other stages are waiting for this one.
                raise
            failure = error
        worst = _Failure.MODEL
        if not self._has_any_rank_failed(failure):
            has_failed = any(runner.mesh.all_gather_distinct(bool(task_errors)))
            worst = _Failure.TASK if has_failed else _Failure.NONE

        means = objective.means[batch.mode]
        if not worst and means.watches != "nothing":
            if objective.runs_task:
                means.finish_batch()
            self._rehearsal.agree_on_weights(batch)
        has_run_out = failure is not None and is_out_of_memory(failure)
        del failure  # Its traceback holds the pass's activations.
        own = (self._rehearsal.take_back(), sum(sizes) // micro.size, has_run_out)
        for changed, size, has_run_out in runner.mesh.all_gather_object(own):
            self.has_run_out_of_memory |= has_run_out
            self.changed |= changed
            self.bytes_per_sample = max(self.bytes_per_sample, size)
        return worst

    @contextlib.contextmanager
    def _measure(self) -> Iterator[list[int]]:
        """Yields a list that gets the size of each layer's output."""
        sizes: list[int] = []

        def measure(_: nn.Module, __: object, output: object) -> None:
            tensors = (leaf for leaf in compat.tree_leaves(output) if isinstance(leaf, Tensor))
            sizes.extend(tensor.numel() * tensor.element_size() for tensor in tensors)

        with contextlib.ExitStack() as hooks:
            for module in self._runner.model.module.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_hook(measure))
            yield sizes

    @waits_for_ranks
    def _has_any_rank_failed(self, failure: Exception | None) -> bool:
        """Agrees on whether the pass has failed, or raises its error if others are stuck in it."""
        group = self._runner.mesh.host_group
        if group is None:
            return failure is not None
        has_failed = torch.tensor([failure is not None], dtype=torch.uint8, device="cpu")
        work = dist.all_reduce(has_failed, dist.ReduceOp.MAX, group, async_op=True)
        if failure is None:
            work.wait()
        else:
            try:
                work.wait(_FAILURE_TIMEOUT)
            except RuntimeError:
                raise failure from None
        return bool(has_failed)
