"""The parts of a run on this rank, and what they do together: a step and an evaluation."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from oarlock import secrets
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.warm_start import WarmStart, initialize_weights
from oarlock.data.loader import MicroBatch
from oarlock.distributed.devices import has_bf16
from oarlock.distributed.mesh import Mesh
from oarlock.engine.buffer_backup import BufferBackup
from oarlock.engine.building.companions import Companions
from oarlock.engine.building.datasets import Datasets
from oarlock.engine.building.layout_dependence import LayoutDependenceCheck
from oarlock.engine.building.model import build_model, weights_dtype
from oarlock.engine.building.task import Task
from oarlock.engine.forward_backward import ForwardBackward
from oarlock.engine.objective import Objective
from oarlock.engine.pipeline_forward_backward import PipelineForwardBackward
from oarlock.errors import InputError
from oarlock.io import pins
from oarlock.metrics.accumulators import Accumulator, MetricTotals
from oarlock.metrics.values import Sum
from oarlock.optim.ema import ExponentialMovingAverage
from oarlock.optim.optimizer import Optimizer, UpdateResult
from oarlock.optim.row_optimizer import RowOptimizer
from oarlock.random.seeds import derive_key, seed_generators
from oarlock.settings import Settings
from oarlock.settings.schema import WeightsKind
from oarlock.watchdog.heartbeat import Heartbeat


def _with_precision_chosen(settings: Settings, mesh: Mesh) -> Settings:
    if settings.precision != "auto":
        return settings
    precision = "bf16" if all(mesh.all_gather_object(has_bf16(mesh.device))) else "fp32"
    return settings.model_copy(update={"precision": precision})


def _agreed_pins(mesh: Mesh) -> dict[str, str]:
    for theirs in mesh.all_gather_object(dict(pins.values)):
        for name, value in theirs.items():
            if (mine := pins.values.setdefault(name, value)) != value:
                raise InputError(
                    f"The hosts do not agree on {name}: {mine} against {value}. Start again, with "
                    "one time zone, and with one cache of the hub or a way to it for each."
                )
    return {secrets.with_references(name): value for name, value in pins.values.items()}


class Trainer:
    optimizer: Optimizer

    def __init__(
        self,
        settings: Settings,
        mesh: Mesh,
        weights_follow: bool,
        pulse: Heartbeat | None = None,
        saved: Checkpoint | None = None,
    ) -> None:
        """With `weights_follow`, the caller will load all of them from the checkpoint `saved`."""
        self.resets_in_tiles: bool = saved is None or saved.metadata.get("resets_in_tiles", False)
        """Weights that a checkpoint leaves out have to be made again in the way that they were."""
        self._saved = saved.metadata if saved else None
        self.is_prepared = False
        """Whether the task has had the model to prepare. A run of version 0.1.0 goes on without."""
        pins.restore((self._saved or {}).get("pins", {}))
        self.settings = settings
        self.mesh = mesh
        self.heartbeat = pulse or Heartbeat()
        settings = self.resolved_settings = _with_precision_chosen(settings, mesh)
        """The settings on these devices. Those that are saved keep `auto`, for other devices."""
        self.stop_requested: Callable[[], object] = bool
        """It is asked at each update, whose sum over the ranks carries the answer."""
        self._warm_start = None if weights_follow else WarmStart.of(settings, mesh)
        self.data = data = Datasets(settings, mesh)
        dtype = weights_dtype(settings)
        with mesh.sync_errors():
            self.seed("task")
            self.task = Task(settings.task, data.facts, mesh.device, dtype)
            data.set_group_size(self.task.group_size(settings.batch.size))
        self.steps = data.total_steps()
        sample = data.sample_batch()
        # First, because one may be a copy of a model that was given as an object.
        self.companions = Companions(settings, mesh, data.facts, sample, self.resets_in_tiles)
        self.model = model = build_model(settings, mesh, data.facts, sample, self._prepare)
        with mesh.sync_errors():
            data.set_group_size(self.task.group_size(settings.batch.size))
        self.companions.attach_to(model)
        data.open_where_needed(model.stages is None or model.stages.needs_batch())
        initialize_weights(model, self._warm_start, mesh, weights_follow, self.resets_in_tiles)
        self.pins = _agreed_pins(mesh)
        self.forward_backward = self._create_forward_backward()
        self.objective = Objective(
            model,
            self.task,
            self.forward_backward,
            data.batch_split,
            mesh,
            self.companions.need_every_rank,
        )
        self._is_copy = mesh.coordinates["tensor"] > 0
        self.totals = MetricTotals()
        self.finished_steps = 0
        self.position = 0
        """How many samples the run has consumed."""
        self.ema: ExponentialMovingAverage | None = None
        self.evaluated_weights: WeightsKind | None = None
        """Which weights are evaluated, where there is a choice."""
        self._lookout = LayoutDependenceCheck(model, self.task, mesh, settings.log.every)
        self._buffers = BufferBackup(model.module)

    def _prepare(self, module: nn.Module) -> Mapping[str, Any]:
        saved = self._saved
        if hasattr(self.task.user_task, "prepare_model") and (
            saved is None or saved.get("prepared")
        ):
            self.task.user_task.prepare_model(module, self.data.facts)
            self.is_prepared = True
        if self._warm_start is not None:
            self._warm_start.convert(module)
        if saved is not None:
            return saved["lora"] or {}
        if self.settings.lora is None or self._warm_start is None:
            return {}
        return {"rows": self._warm_start.rows_to_train(module)}

    def _create_forward_backward(self) -> ForwardBackward:
        model = self.model
        settings = self.settings
        if model.stages is None:
            return ForwardBackward(model, self.companions, settings.seed, lambda: self.steps)
        passes = self.data.batch_split.passes
        return PipelineForwardBackward(model, self.mesh, settings, lambda: self.steps, passes)

    def close(self) -> None:
        self.model.close()
        self.companions.close()

    def create_optimizer(self, is_new_run: bool) -> None:
        model = self.model
        settings = self.resolved_settings
        with self.mesh.sync_errors():
            held = model.parameter_groups, model.parameters, model.gradients.replica_counts
            tables = {
                name: RowOptimizer(name, entry, model.tables.rows.get(name), settings)
                for name, entry in model.tables.entries.items()
                if model.parameter_sizes[name][1]
            }
            self.optimizer = Optimizer(*held, tables, settings, self.steps, self.mesh)
            if self._warm_start and is_new_run:
                self._warm_start.load_optimizer(self.optimizer)
        if settings.ema:
            self.ema = ExponentialMovingAverage(model.dense_parameters, settings.ema)
            self.evaluated_weights = settings.evaluate.weights or "ema"

    def forget(self) -> None:
        """Leaves nothing that a checkpoint's state would be added to, and not replace."""
        self.model.gradients.reshard()
        self.optimizer.zero_grad()
        self.create_optimizer(is_new_run=False)
        self.totals = MetricTotals()

    def move_to(self, finished_steps: int, position: int) -> None:
        self.finished_steps = finished_steps
        self.position = position
        self.steps = self.data.total_steps(finished_steps, position)
        self.optimizer.set_total_steps(max(self.steps, finished_steps))

    def seed(self, *place: object) -> None:
        """The global generators are a function of the place in the run, so they need no saving."""
        seed_generators(derive_key(self.settings.seed, *place) >> 1, self.mesh.device)

    def step(self, micro_batches: list[MicroBatch]) -> UpdateResult:
        number = self.finished_steps + 1
        device = self.mesh.device
        self._begin_step(number)
        with self._lookout.watch(number):
            total, count = self._run_passes(number, micro_batches)
            self.model.gradients.finish_step()
        self.model.zero_frozen_row_gradients()
        vote = bool(self.stop_requested())
        update = self.optimizer.update(
            number, total.as_scalar(device), count.as_scalar(device), vote
        )
        self.heartbeat.mark_step_end(device)
        self._follow_update(number, update)
        self.finished_steps = number
        self.position = self.position + self.data.batch_split.size
        return update

    def _begin_step(self, number: int) -> None:
        self.seed("step", number, self.mesh.data_rank, self.mesh.coordinates["context"])
        self.model.balancer.begin_step()
        self.model.tables.begin_step()
        self.model.check_still_frozen()
        self.optimizer.zero_grad()
        self._buffers.begin_step()

    def _run_passes(
        self, number: int, micro_batches: list[MicroBatch]
    ) -> tuple[Accumulator, Accumulator]:
        """Forward and backward. Returns the total and the count of this rank's loss."""
        total = Accumulator()
        count = Accumulator()
        factor = self.optimizer.loss_scaler.factor
        with self.heartbeat.time_device(self.mesh.device):
            for metrics in filter(None, self.objective.train(number, micro_batches, factor)):
                total.add(metrics["loss"].total)
                count.add(metrics["loss"].count)
                self.totals.add(metrics, self._is_copy)
        return total, count

    def _follow_update(self, number: int, update: UpdateResult) -> None:
        """Moves the state that no optimizer moves."""
        if self.ema:
            self.ema.update(number)
        self.model.batch_norms.finish_step()
        if loads := self.model.balancer.finish_step():
            self.totals.add({f"load/{path}": Sum(load) for path, load in loads.items()})
        self._buffers.finish_step(update.skipped)

    @contextlib.contextmanager
    def use_weights(self, weights: WeightsKind | None) -> Iterator[None]:
        """The model has these weights meanwhile: by default those that the run evaluates."""
        if weights not in (None, "trained", *(["ema"] if self.ema else [])):
            raise InputError(
                f"There are no '{weights}' weights. A run has 'trained' ones, and with a setting "
                "such as ema.decay=0.999, 'ema' ones."
            )
        before = self._hold(self.ema is not None and (weights or self.evaluated_weights) == "ema")
        try:
            yield
        finally:
            self._hold(before)

    def _hold(self, averaged: bool) -> bool:
        self.model.gradients.reshard()
        return self.ema is not None and self.ema.put_in_model(averaged)

    @contextlib.contextmanager
    def eval_mode(self) -> Iterator[None]:
        roots = [self.model.module, *self.task.modules]
        # Not in a dict, because the hash of a torchmetrics object changes with its state.
        modes = [(module, module.training) for root in roots for module in root.modules()]
        try:
            for root in roots:
                root.eval()
            with torch.no_grad(), self.use_weights(None):
                yield
        finally:
            # Through `train`, which a module may override, and then one by one as they were.
            self.model.module.train(modes[0][1])
            for module, mode in modes:
                module.training = mode

    def validation_head(self) -> dict[str, Any]:
        head = {"step": self.finished_steps, "split": "validation"}
        return head | ({"weights": self.evaluated_weights} if self.evaluated_weights else {})

    def evaluate(self, before_batch: Callable[[int], None] = lambda number: None) -> dict[str, Any]:
        """The validation record. Each sample counts once, whatever the layout."""
        if not self.data.has_validation:
            raise InputError("There is nothing to evaluate on: data.validation is not set.")
        totals = MetricTotals()
        samples = 0
        with self.heartbeat.in_phase("evaluate"), self.eval_mode():
            for number, micro_batches in enumerate(self.data.validation_batches()):
                self.heartbeat.enter_phase("evaluate", is_patient=number == 0)
                before_batch(number)
                self.seed("validation", micro_batches[0].start)
                samples += sum(micro.size for micro in micro_batches)
                for metrics in self.objective.evaluate(self.finished_steps, micro_batches):
                    totals.add(metrics, self._is_copy)
        values = totals.compute_and_reset(self.mesh)
        head = self.validation_head() | {"loss": values["loss"]}
        repeats = self.mesh.size // self.mesh.layout.data_ranks
        return head | values | {"samples": sum(self.mesh.all_gather_object(samples)) // repeats}

    def call_task_hook(self, method: str) -> Mapping[str, Any]:
        """Runs an optional method of the task. All ranks do, alike, because sharded ones must."""
        if not hasattr(self.task.user_task, method):
            return {}
        self.seed(method)
        keyed = self.forward_backward.keyed_randomness("predict", range(1), is_whole=True)
        with self.eval_mode(), keyed, self.forward_backward.autocast():
            context = self.forward_backward.make_context(self.finished_steps, "predict", range(1))
            return self.task.call_if_defined(method, model=self.model.module, context=context)
