"""The model, the data, the task and the optimizer on one rank, and a training step with them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from oarlock.checkpoint.metadata import TrainerMetadata
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.warm_start import WarmStart
from oarlock.data.loader import MicroBatch
from oarlock.data.streams import StreamDigest
from oarlock.distributed.devices import has_bf16
from oarlock.distributed.mesh import Mesh
from oarlock.engine import consistency
from oarlock.engine.batch_runner import Batch, BatchRunner
from oarlock.engine.buffer_backup import BufferBackup
from oarlock.engine.building import huggingface, mistakes
from oarlock.engine.building.companions import Companions
from oarlock.engine.building.datasets import Datasets
from oarlock.engine.building.initialization import initialize_weights
from oarlock.engine.building.lora import LoraOptions
from oarlock.engine.building.model import ModelFactory, ParallelModel, build_model, weights_dtype
from oarlock.engine.building.task import Task
from oarlock.engine.forward_backward import ForwardBackward
from oarlock.engine.independence.check import LayoutCheck
from oarlock.engine.memory_fit import MemoryFit
from oarlock.engine.objective import Objective
from oarlock.engine.pipeline_forward_backward import PipelineForwardBackward
from oarlock.errors import InputError
from oarlock.io import pins
from oarlock.metrics.accumulators import MetricTotals
from oarlock.metrics.values import Sum
from oarlock.optim.ema import ExponentialMovingAverage
from oarlock.optim.optimizer import Optimizer, UpdateResult
from oarlock.optim.row_optimizer import RowOptimizer
from oarlock.random.context import Context
from oarlock.random.seeds import seed_for_place
from oarlock.settings import Settings
from oarlock.settings.schema import WeightsKind
from oarlock.watchdog.heartbeat import Heartbeat

Record = dict[str, Any]
"""One line of `metrics.jsonl`: the step, the split, and metrics under the user's own names."""


class Trainer:
    """Builds the data, the task and the model on this rank, and steps and evaluates with them.

    It writes no logs or checkpoints itself. Evaluation and export use it too, without an
    optimizer. All ranks call each method together.

    Args:
        settings: The run's settings.
        mesh: The parallel layout, this rank's coordinates in it, and the process groups.
        weights_follow: Whether the caller will load every weight from `saved`, so that none has to
            be initialized.
        heartbeat: Where to report progress for the watchdog.
        saved: The checkpoint that the caller will restore, if any. The model is built as it was for
            that checkpoint, for example with the same LoRA adapters.
        model_factory: Makes the parallel model. The planner passes one that allocates nothing.

    Attributes:
        resolved_settings: The settings with `precision: auto` decided for these devices. The saved
            settings keep `auto`, because the run may resume on other devices.
        steps: The length of the run.
        finished_steps: The number of steps that have been made.
        position: The number of samples that the run has consumed.
        stream_digest: For an iterable dataset, a summary of the samples consumed.
        optimizer: The optimizer, once `create_optimizer` has been called.
        ema: The moving average of the weights, if the run keeps one.
        evaluated_weights: Whether the `ema` or the `trained` weights are evaluated, if both exist.
        totals: This rank's sums of the metrics since the last training record.
        model_state: Reads and writes the model's tensors in a checkpoint.
        task_parameters: The task's own parameters, which are trained with the model's.
        layout_check: Runs each batch so that its result does not depend on the layout.
        memory_fit: Keeps the passes within the memory, if the settings leave that to the run.
        runs_task: Whether this rank computes the loss. In a pipeline only the last stage does.
        stop_requested: Says whether this rank wants to stop. Each update's all-reduce carries the
            answer to the other ranks.
    """

    optimizer: Optimizer

    def __init__(
        self,
        settings: Settings,
        mesh: Mesh,
        weights_follow: bool,
        heartbeat: Heartbeat | None = None,
        saved: Checkpoint | None = None,
        model_factory: ModelFactory = ParallelModel,
    ) -> None:
        self.settings = settings
        self.mesh = mesh
        self.heartbeat = heartbeat or Heartbeat()
        self.finished_steps = 0
        self.position = 0
        self.stream_digest: StreamDigest | None = None
        self.ema: ExponentialMovingAverage | None = None
        self.evaluated_weights: WeightsKind | None = None
        self.totals = MetricTotals()
        self.stop_requested: Callable[[], object] = lambda: False

        self._saved = saved.metadata if saved else None
        self._is_model_prepared = False
        # A resume initializes again the frozen weights that a checkpoint leaves out. To get the
        # same values, it has to use the same method as the saved run: tile by tile, or each tensor
        # at once.
        self._init_in_tiles = self._saved is None or self._saved.get("resets_in_tiles", False)
        # What `oarlock.pinned` fixed at the first start, such as a hub revision, stays fixed.
        pins.restore(self._saved.get("pins", {}) if self._saved else {})
        self.resolved_settings = _resolve_precision(settings, mesh)
        self._warm_start = None if weights_follow else WarmStart.of(self.resolved_settings, mesh)

        self._build_data_and_task()
        self._build_models(model_factory)
        initialize_weights(self.model, self._warm_start, mesh, weights_follow, self._init_in_tiles)
        self._pins = consistency.agree_on_pins(mesh)

        self.forward_backward = self._create_forward_backward()
        self.objective = Objective(
            self.model,
            self.task,
            self.forward_backward,
            self.data.batch_split,
            mesh,
            needs_every_rank=self.companions.need_every_rank,
            keys_every_draw=settings.layout_independent,
        )
        self.runs_task = self.objective.runs_task
        runner = BatchRunner(self.model, self.objective, mesh, settings.seed)
        frozen = [companion.module for companion in self.companions.models.values()]
        self.layout_check = LayoutCheck(runner, self.resolved_settings, self.data, frozen)
        self.memory_fit = MemoryFit(runner, self.resolved_settings, self.data, self.layout_check)
        self._mistakes = mistakes.MistakeWarnings(self.model, self.task, mesh, settings.log.every)
        self._buffer_backup = BufferBackup(self.model.module)

    def check_layout(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        """Adapts the run to its layout, or refuses it, before the first update.

        It returns the first step's micro-batches, which may have had to be read again.
        """
        check = self.layout_check
        batch = self._training_batch(micro_batches)
        with self.memory_fit.guarding(batch.step, micro_batches):
            if check.prepare("train", batch.step):
                batch = check.reload(batch)
            if self.data.has_validation:
                with self.eval_mode():
                    check.prepare("validation", self.finished_steps)
        return batch.micro_batches

    def step(self, micro_batches: list[MicroBatch]) -> UpdateResult:
        """Makes one training step on this rank's share of the global batch."""
        if not self.layout_check.is_prepared and self.memory_fit.is_on:
            micro_batches = self.check_layout(micro_batches)
        batch = self._training_batch(micro_batches)
        number = batch.step
        model = self.model
        device = self.mesh.device

        model.check_still_frozen()
        self.optimizer.zero_grad()
        self._buffer_backup.begin_step()  # A skipped step must leave the buffers unchanged.

        # This runs every forward and backward pass, and sums the gradients over the ranks.
        with self.memory_fit.guarding(number, micro_batches), self.heartbeat.time_device(device):
            result = self.layout_check.run(batch, self._buffer_backup.restore)
        self.totals.add_totals(result.metrics)
        self._mistakes.check(number)
        model.batch_norms.check_group_is_used()
        model.zero_frozen_row_gradients()  # LoRA may train only some rows of an embedding.

        # The update divides by the global count, clips the gradient and steps the optimizer.
        loss_total = result.loss_total.as_scalar(device)
        loss_count = result.loss_count.as_scalar(device)
        update = self.optimizer.update(number, loss_total, loss_count, bool(self.stop_requested()))
        self.heartbeat.mark_step_end(device)

        if self.ema:
            self.ema.update(number)
        model.batch_norms.finish_step()
        self._balance_experts()
        self._buffer_backup.finish_step(update.skipped)

        self.finished_steps = number
        self.position += batch.samples
        self.stream_digest = micro_batches[0].stream_digest
        return update

    def _training_batch(self, micro_batches: list[MicroBatch]) -> Batch:
        step = self.finished_steps + 1
        samples = self.data.batch_split.size
        return Batch("train", step, step, micro_batches, samples, self.optimizer.loss_scaler.factor)

    def _balance_experts(self) -> None:
        """Updates the routing biases of mixtures of experts, and logs their loads."""
        loads = self.model.balancer.finish_step()
        if loads:
            self.totals.add({f"load/{path}": Sum(load) for path, load in loads.items()})

    def seed(self, *place: object) -> None:
        """Seeds the global generators from the run's seed and `place`, such as `("sample",)`."""
        seed_for_place(self.settings.seed, self.mesh.device, *place)

    def evaluate(self, before_batch: Callable[[int], None] | None = None) -> Record:
        """Returns the validation record, in which each sample counts once on any layout.

        `before_batch` is called with the number of each batch, and may raise to end the evaluation.
        """
        if not self.data.has_validation:
            raise InputError("There is nothing to evaluate on: data.validation is not set.")
        totals = MetricTotals()
        samples = 0
        with self.heartbeat.in_phase("evaluate"), self.eval_mode():
            self.heartbeat.enter_phase("evaluate", is_patient=True)
            self.layout_check.prepare("validation", self.finished_steps)
            for number, micro_batches in enumerate(self.data.validation_batches()):
                # The first batch may start workers and compile, so the watchdog allows it longer.
                self.heartbeat.enter_phase("evaluate", is_patient=number == 0)
                if before_batch:
                    before_batch(number)
                samples += sum(micro.size for micro in micro_batches)
                batch = Batch("validation", self.finished_steps, number, micro_batches)
                totals.add_totals(self.layout_check.run(batch).metrics)
        values = totals.compute_and_reset(self.mesh)
        ranks_per_sample = self.mesh.size // self.mesh.layout.data_ranks
        total_samples = sum(self.mesh.all_gather_object(samples)) // ranks_per_sample
        record = self.new_validation_record()
        return {**record, "loss": values["loss"], **values, "samples": total_samples}

    def new_validation_record(self) -> Record:
        """Returns a validation record for the current step that has no metrics yet."""
        record: Record = {"step": self.finished_steps, "split": "validation"}
        if self.evaluated_weights:
            record["weights"] = self.evaluated_weights
        return record

    def call_task_hook(self, method: str) -> Mapping[str, Any]:
        """Calls the task's `sample` or `finish` method, if it has one, and returns what to log.

        Every rank calls the method, with the same seed, because a sharded model can run only on all
        ranks together.
        """
        if not hasattr(self.task.user_task, method):
            return {}
        self.seed(method)
        with self.free_model_calls() as context:
            return self.task.call_if_defined(method, model=self.model.module, context=context)

    @contextlib.contextmanager
    def free_model_calls(self) -> Iterator[Context]:
        """Lets the task call the model on inputs that are not from a batch, as generation does.

        Within the block the model is in eval mode, under autocast and without gradients, and
        context parallelism leaves sequences unsplit. It yields the `Context` for those calls.
        """
        passes = self.forward_backward
        positions = range(1)  # These inputs have no position in the data, so any fixed one serves.
        with (
            self.eval_mode(),
            passes.keyed_randomness("predict", positions, is_whole=True, has_samples=False),
            passes.autocast(),
        ):
            yield passes.make_context(self.finished_steps, "predict", positions)

    @contextlib.contextmanager
    def eval_mode(self) -> Iterator[None]:
        """Puts the model and the task in eval mode, with no gradients and the evaluated weights."""
        roots = [self.model.module, *self.task.modules]
        # This is not a dict, because the hash of a torchmetrics object changes with its state.
        modes = [(module, module.training) for root in roots for module in root.modules()]
        was_training = self.model.module.training
        try:
            for root in roots:
                root.eval()
            with torch.no_grad(), self.use_weights(None):
                yield
        finally:
            # A module may override `train`, so that is called before each flag is put back.
            self.model.module.train(was_training)
            for module, mode in modes:
                module.training = mode

    @contextlib.contextmanager
    def use_weights(self, weights: WeightsKind | None) -> Iterator[None]:
        """Gives the model its `trained` or `ema` weights within the block.

        None means the weights that the run evaluates, which are `evaluated_weights`.
        """
        available = (None, "trained", "ema") if self.ema else (None, "trained")
        if weights not in available:
            raise InputError(
                f"There are no '{weights}' weights. A run has 'trained' ones, and with a setting "
                "such as ema.decay=0.999, 'ema' ones."
            )
        had_ema = self._swap_ema((weights or self.evaluated_weights) == "ema")
        try:
            yield
        finally:
            self._swap_ema(had_ema)

    def _swap_ema(self, use_ema: bool) -> bool:
        """Swaps the EMA weights into the model or out, and returns whether they were in before."""
        self.model.gradients.reshard()
        return self.ema is not None and self.ema.put_in_model(use_ema)

    def state_dict(self) -> TrainerMetadata:
        """Returns the run's progress, and what is needed to build its model in the same way."""
        settings = self.settings
        state: TrainerMetadata = {
            "step": self.finished_steps,
            "steps": self.steps,
            "position": self.position,
            "layout": asdict(self.mesh.layout),
            "optimizer": settings.optimizer.name,
            "rates": self.optimizer.learning_rates_at(self.finished_steps),
            "evaluated_weights": self.evaluated_weights,
            "companions": self.companions.checksums,
        }
        if self._is_model_prepared:
            state["prepared"] = True
        if self._pins:
            state["pins"] = self._pins
        if self.stream_digest:
            state["stream"] = [self.stream_digest.position, self.stream_digest.summary]
        has_meta_companion = any(other.meta_device for other in settings.companions.values())
        if self._init_in_tiles and (settings.meta_device or has_meta_companion):
            state["resets_in_tiles"] = True
        if remedies := self.layout_check.state_dict():
            state["cut"] = remedies
        if limits := self.memory_fit.state_dict():
            state["pass_limits"] = limits
        return state

    def load_state_dict(self, state: TrainerMetadata) -> None:
        """Moves to the saved step and position. The run's length follows the present settings."""
        self.finished_steps = state["step"]
        self.position = state["position"]
        self.stream_digest = StreamDigest(*state["stream"]) if "stream" in state else None
        self.steps = self.data.total_steps(self.finished_steps, self.position)
        self.optimizer.set_total_steps(max(self.steps, self.finished_steps))
        self.memory_fit.load_state_dict(state.get("pass_limits"))
        if self.memory_fit.state_dict():
            self.memory_fit.apply(self.finished_steps)
        self.layout_check.load_state_dict(state.get("cut", {}))

    def reset_for_rollback(self) -> None:
        """Clears the gradients, the optimizer and the metric totals before a rollback.

        Restoring a checkpoint expects them as they are in a new process. For example, it adds the
        saved totals to the present ones.
        """
        self.model.gradients.reshard()
        self.optimizer.zero_grad()
        self.create_optimizer(is_new_run=False)
        self.totals = MetricTotals()

    def changed_companions(self, checkpoint: Checkpoint) -> list[str]:
        """Returns the names of the companions whose weights differ from those at a checkpoint."""
        return self.companions.changed_since(checkpoint)

    def close(self) -> None:
        """Releases the hooks and the process groups of the model and its companions."""
        self.model.close()
        self.companions.close()

    def _build_data_and_task(self) -> None:
        settings = self.resolved_settings
        self.data = Datasets(settings, self.mesh)
        dtype = weights_dtype(settings)
        with self.mesh.sync_errors():
            self.seed("task")
            self.task = Task(settings.task, self.data.facts, self.mesh.device, dtype)
            self.data.set_group_size(self.task.group_size(settings.batch.size))
        self.steps = self.data.total_steps()

    def _build_models(self, model_factory: ModelFactory) -> None:
        settings = self.resolved_settings
        mesh = self.mesh
        data = self.data
        sample = data.sample_batch()
        # Companions come first, because one may be a copy of a model that was given as an object.
        self.companions = Companions(
            settings, mesh, data.facts, sample, self._init_in_tiles, model_factory
        )
        companions = [companion.module for companion in self.companions.models.values()]
        find_parameters = functools.partial(self.task.find_parameters, companions=companions)
        self.model = build_model(
            settings,
            mesh,
            data.facts,
            sample,
            self._prepare_module,
            find_parameters,
            self.companions.models,
            model_factory,
        )
        self.model_state = self.model.state
        assert self.task.parameters is not None
        self.task_parameters = self.task.parameters
        with mesh.sync_errors():  # The task's `prepare_model` may have changed its group size.
            data.set_group_size(self.task.group_size(settings.batch.size))
        self.companions.attach_to(self.model)
        self.model.batch_norms.attach(self.model.scope, self.task.modules, data)
        stages = self.model.stages
        data.open_where_needed(stages is None or stages.needs_batch(mesh.coordinates["pipeline"]))
        if data.lengths_vary:
            self.model.compile_for_any_length()

    def _prepare_module(self, module: nn.Module) -> LoraOptions:
        """Calls the task's `prepare_model`, and fits `init_from`'s weights to the new module.

        This runs before LoRA's adapters are attached and before the module is sharded. It returns
        what `apply_lora` has to know from the checkpoint or from the starting weights.
        """
        saved = self._saved
        task = self.task.user_task
        # A run whose checkpoint does not record a call of `prepare_model` resumes without one.
        if hasattr(task, "prepare_model") and (saved is None or saved.get("prepared")):
            task.prepare_model(module, self.data.facts)
            self._is_model_prepared = True
        if self._warm_start is not None:
            self._warm_start.convert(module)
        if saved is not None:
            lora = saved["lora"]
            if lora is None:
                return LoraOptions()
            return LoraOptions(rows=lora.get("rows", {}), saved_layers=lora["layers"])
        if self.settings.lora is None or self._warm_start is None:
            return LoraOptions()
        return LoraOptions(rows=self._warm_start.rows_to_train(module))

    def _create_forward_backward(self) -> ForwardBackward:
        model = self.model
        if model.stages is None:
            return ForwardBackward(model, self.companions, self.settings.seed, lambda: self.steps)
        return PipelineForwardBackward(
            model, self.companions, self.mesh, self.settings, lambda: self.steps
        )

    def create_optimizer(self, is_new_run: bool) -> None:
        """Creates the optimizer and the EMA.

        A new run may load the optimizer's state from `init_from`.
        """
        model = self.model
        settings = self.resolved_settings
        with self.mesh.sync_errors():
            table_optimizers = {}
            for name, config in model.tables.entries.items():
                _, is_trained = model.parameter_sizes[name]
                if is_trained:
                    rows = model.tables.rows.get(name)
                    table_optimizers[name] = RowOptimizer(name, config, rows, settings)
            self.optimizer = Optimizer(
                model.parameter_groups,
                model.parameters,
                model.gradients.replica_counts,
                table_optimizers,
                settings,
                self.steps,
                self.mesh,
            )
            if self._warm_start and is_new_run:
                self._warm_start.load_optimizer(self.optimizer)
        if settings.ema:
            averaged = model.dense_parameters | self.task_parameters.trained
            self.ema = ExponentialMovingAverage(averaged, settings.ema)
            self.evaluated_weights = settings.evaluate.weights or "ema"

    def check_model(self) -> None:
        """Refuses batch norm that a pipeline cannot serve, and warns of `sparse=True`."""
        model = self.model
        model.batch_norms.check_layers()
        with model.stages.with_all_stages() if model.stages else contextlib.nullcontext():
            mistakes.warn_of_sparse_embeddings(model.module)

    def tokenizer_to_save(self) -> Any:
        """Returns the tokenizer of a `transformers` model, unless the task exports its own."""
        task = self.task.user_task
        if hasattr(task, "write_files"):
            return None
        source = self.data.train_loader.source
        holders = (task, source.collate, source.dataset)
        return huggingface.find_tokenizer(self.model.module, holders)


def _resolve_precision(settings: Settings, mesh: Mesh) -> Settings:
    """Returns the settings with `precision: auto` set to bf16 if all devices have it, else fp32."""
    if settings.precision != "auto":
        return settings
    precision = "bf16" if all(mesh.all_gather_object(has_bf16(mesh.device))) else "fp32"
    return settings.model_copy(update={"precision": precision})
