"""Has the real engine build a layout and take one step, to learn how much memory that takes.

It all happens in this process, on shape-only tensors. All ranks that have the same pipeline stages
are taken to need the same memory, so one trainer is built for each rank of the pipeline.
"""

import contextlib
import copy
import gc
import logging
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from oarlock import compat
from oarlock.data.loader import MicroBatch
from oarlock.distributed.devices import COMPUTE_DTYPES
from oarlock.distributed.layout import Layout
from oarlock.engine.building.settings_checks import check_settings
from oarlock.engine.building.task import Task
from oarlock.errors import InputError, OarlockError, first_line
from oarlock.planner import emulation
from oarlock.planner.batches import SampleBatches, batch_bytes
from oarlock.planner.dry_run_trainer import (
    DISTINCT_PASSES,
    DryRunPipeline,
    DryRunTrainer,
    FakeChannel,
    TrialCache,
)
from oarlock.planner.hardware import Hardware
from oarlock.settings import Settings
from oarlock.shape_only.memory import MemoryTracker, MemoryUsage
from oarlock.shape_only.mode import ShapeOnlyMode, ValuesNeededError, find_user_line

# If every pass leaves something in memory, a dry run makes as many passes as fit within this many
# operators.
_MAX_OPERATORS_IN_PASSES = 50_000


@dataclass
class DryRunResult:
    """What one step of a dry run has shown."""

    memory: list[MemoryUsage] = field(default_factory=list)
    """The memory of each rank of the pipeline. Without a pipeline it has one item."""
    stages: str | None = None
    """A description of the pipeline's stages, if there is a pipeline."""
    failure: str | None = None
    """The error that ended the step, if any. The figures for activations then mean nothing."""

    @property
    def peak(self) -> int:
        """The peak memory of the rank that needs most."""
        return max(usage.peak for usage in self.memory)


class DryRun:
    """Builds and steps any number of layouts of one run, with data that is opened only once.

    For example:

        with dry_run.build(settings, devices=8) as trainers:
            result = dry_run.step(trainers)

    Attributes:
        operators: How many operators have run in all steps so far, and in building their trainers.
            The search limits its work by this count and not by time, so that plans are repeatable.
        has_left_passes_out: Whether a step was cut short although each further pass would have
            added memory. The estimate for that step is then too low.
    """

    def __init__(self, settings: Settings, hardware: Hardware) -> None:
        self.batches = SampleBatches(settings)
        self._task = settings.task  # Opening the data has checked it, and parsed its inner blocks.
        self._hardware = hardware
        self._total_steps = self.batches.data.total_steps()
        self._cpu_config = settings.runtime.cpu
        upcast_dtypes = []
        if hardware.is_cpu and self._cpu_config.widen_products:
            half_dtypes = COMPUTE_DTYPES.values()
            upcast_dtypes = [d for d in half_dtypes if not compat.cpu_has_fast_matmul(d)]
        self.mode = ShapeOnlyMode(upcast_dtypes)
        is_gloo = hardware.is_cpu and not self._cpu_config.shared_memory
        self.mode.overrides = emulation.fake_collectives(self.mode, is_gloo)
        self.operators = 0
        self.has_left_passes_out = False
        self._trials = TrialCache()
        self._operators_per_pass = 1

    def group_size(self, settings: Settings) -> int:
        """Builds the task, and returns how many consecutive samples it needs together."""
        with self.mode.active():
            task = Task(self._task, self.batches.data.facts, torch.device("cpu"), torch.float32)
        return task.group_size(settings.batch.size)

    def check_weights_can_be_initialised(self, trainer: DryRunTrainer) -> None:
        """Raises an `InputError` if a weight on the meta device would never be initialised."""
        with self.mode.active():
            # Initialising each tensor at once takes fewer operators than doing it tile by tile, and
            # the values do not matter here.
            trainer.model.init_dense_weights((), in_tiles=False)

    @contextlib.contextmanager
    def build(
        self, settings: Settings, devices: int, only_first: bool = False
    ) -> Iterator[list[DryRunTrainer]]:
        """Yields a trainer for each rank of the pipeline, or with `only_first` for the first.

        It raises the errors that the engine would raise for these settings on that many devices.
        """
        layout = Layout.fit(settings.mesh, devices)
        check_settings(settings, devices)
        with contextlib.ExitStack() as stack:
            stack.enter_context(emulation.fake_job(devices))
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            # The few tensors that are really computed are too small to gain from threads.
            torch.set_num_threads(1)
            stack.enter_context(emulation.emulate_device(self._hardware.is_cpu, self._cpu_config))
            gc.collect()  # Frees what earlier dry runs have left.
            trainers = []
            for pipeline_rank in range(1 if only_first else layout.pipeline):
                trainers.append(self._build_trainer(settings, pipeline_rank))
                stack.callback(trainers[-1].close)
            yield trainers

    def step(self, trainers: list[DryRunTrainer]) -> DryRunResult:
        """Takes one step on the trainers from `build`, and returns the memory that it took.

        If the user's code fails, the result's `failure` has the cause. Its `memory` is then that of
        an optimizer update with no forward or backward pass.
        """
        first = trainers[0]
        split = first.data.batch_split
        passes = self._choose_passes(first)
        micro_batches = self.batches.for_first_rank(split, passes)
        # A GPU gets one micro-batch at a time.
        micro_batches_held = split.passes if self._hardware.is_cpu else 1
        input_bytes = batch_bytes(micro_batches[0].batch) * micro_batches_held
        result = DryRunResult(stages=str(first.model.stages) if first.model.stages else None)
        with self.mode.active(), self._in_step():
            try:
                spans_by_rank = self._run_step(trainers, micro_batches)
            except OarlockError:
                raise
            except Exception as error:
                result.failure = _describe_error(error)
                spans_by_rank = [[self._run_update_alone(trainer)] for trainer in trainers]
            for trainer in trainers:
                self.mode.tracker = trainer.tracker
                trainer.label_allocations(self.mode, has_host=not self._hardware.is_cpu)
        for trainer, spans in zip(trainers, spans_by_rank, strict=True):
            tracker = trainer.tracker
            self.operators += tracker.operators
            # `label_allocations` has just recorded the tensors that were made outside the dispatch
            # mode. Extend the last span, so that they are counted.
            spans[-1] = range(spans[-1].start, tracker.now())
            result.memory.append(tracker.step_usage(spans, input_bytes))
        # The planner's very first step is the one that it profiles, which has a single pass.
        if self.operators == first.tracker.operators:
            self._operators_per_pass = self.operators
        return result

    def _build_trainer(self, settings: Settings, pipeline_rank: int) -> DryRunTrainer:
        tracker = MemoryTracker()
        self.mode.tracker = tracker
        with self.mode.active():
            try:
                adapted = self._adapt_settings(settings)
                return DryRunTrainer(adapted, pipeline_rank, tracker, self._trials)
            except ValuesNeededError as error:
                message = f"model: it cannot be built without memory: {_describe_error(error)}."
                raise InputError(message) from None

    def _adapt_settings(self, settings: Settings) -> Settings:
        """Returns settings that run eagerly on the CPU, load no weights and reuse the data."""
        model = settings.model
        if not model.is_factory():  # The engine changes the module that it is given.
            model = replace(model, type=copy.deepcopy(model.target()))
        companions = {
            name: config.model_copy(update={"init_from": None})
            for name, config in settings.companions.items()
        }
        changes = {
            "model": model,
            "data": self.batches.with_open_datasets(settings.data),
            "companions": companions,
            "init_from": None,
            "runtime": settings.runtime.model_copy(update={"device": "cpu"}),
            "steps": self._total_steps,
            "compile": False,
            "log": settings.log.model_copy(update={"peak_flops": None}),
        }
        return settings.model_copy(update=changes)

    def _choose_passes(self, trainer: DryRunTrainer) -> int:
        """Returns how many of a step's passes to run.

        Two are enough, unless each pass leaves something in memory: the rows that it has looked up
        in embedding tables, or the outputs that a task with `coupled` needs from several passes.
        """
        split = trainer.data.batch_split
        each_pass_adds_memory = split.splits_groups or bool(trainer.model.tables.entries)
        if not each_pass_adds_memory:
            return min(split.passes, DISTINCT_PASSES)
        max_passes = max(DISTINCT_PASSES, _MAX_OPERATORS_IN_PASSES // self._operators_per_pass)
        if split.passes > max_passes:
            self.has_left_passes_out = True
        return min(split.passes, max_passes)

    @contextlib.contextmanager
    def _in_step(self) -> Iterator[None]:
        self.mode.is_in_step = True
        try:
            yield
        finally:
            self.mode.is_in_step = False

    def _run_step(
        self, trainers: list[DryRunTrainer], micro_batches: list[MicroBatch]
    ) -> list[list[range]]:
        """Steps the trainers one after another, and returns the spans of each trainer's step.

        A span is a range of indices into the trainer's memory history (see `shape_only.memory`).
        """
        tied_buffers = []
        if len(trainers) > 1:
            tied_buffers = self._prepare_pipeline(trainers, micro_batches[0])
        gc.collect()  # Frees what the build has dropped.
        spans_by_rank = []
        for trainer in trainers:
            tracker = trainer.tracker
            self.mode.tracker = tracker
            start = tracker.now()
            trainer.label_allocations(self.mode, has_host=False)
            trainer.step(micro_batches)
            step = range(start, tracker.now())
            if isinstance(trainer.forward_backward, DryRunPipeline):
                spans_by_rank.append(list(trainer.forward_backward.schedule_spans(step)))
            else:
                spans_by_rank.append([step])
        del tied_buffers  # They have to last for the whole step.
        return spans_by_rank

    def _prepare_pipeline(
        self, trainers: list[DryRunTrainer], micro_batch: MicroBatch
    ) -> list[Tensor]:
        """Connects the ranks of a pipeline through a fake channel.

        Returns the buffers in which real ranks would add up the gradients of tied weights.
        """
        channel = FakeChannel()
        pipelines = []
        tied_buffers = []
        for trainer in trainers:
            pipeline = trainer.forward_backward
            assert isinstance(pipeline, DryRunPipeline)
            pipelines.append(pipeline)
            self.mode.tracker = trainer.tracker
            pipeline.prepare(channel, trainer.tracker, trainer.data.batch_split.passes)
            others = [other for other in trainers if other is not trainer]
            names_elsewhere = {name for other in others for name in other.model.parameters}
            tied_buffers += [
                torch.empty_like(compat.local_tensor(parameter))
                for name, parameter in trainer.model.parameters.items()
                if name in names_elsewhere and parameter.requires_grad
            ]
        # With one stage on each rank, a stage learns its input's shapes from the rank that was
        # stepped before it. With several stages on a rank, a stage may need the output of a rank
        # that has not been stepped yet. So each stage is first run forward once, in order.
        stages = trainers[0].model.stages
        assert stages is not None
        if len(stages.owners) > len(trainers):
            for stage, owner in enumerate(stages.owners[:-1]):
                self.mode.tracker = trainers[owner].tracker
                pipelines[owner].send_output_shapes(stage, micro_batch)
        return tied_buffers

    def _run_update_alone(self, trainer: DryRunTrainer) -> range:
        """Clears up after a step that has failed, runs only an update, and returns its span."""
        tracker = trainer.tracker
        self.mode.tracker = tracker
        trainer.model.gradients.reshard()
        gc.collect()
        start = tracker.now()
        trainer.update_with_zero_gradients()
        return range(start, tracker.now())


@contextlib.contextmanager
def silence_warnings() -> Iterator[None]:
    """Mutes logs and warnings, which would describe the dry run and not the real run."""
    level_before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level_before)


def _describe_error(error: Exception) -> str:
    """Returns the start of an error's message, after the user's line that raised it, if any."""
    frames = list(traceback.walk_tb(error.__traceback__))
    line = find_user_line(reversed(frames))
    message = first_line(error)[:300]
    return f"at {line}, {message}" if line else message
