"""The model, the data, the task and the optimizer on one rank, and a training step with them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import Any, Literal

import torch
from torch import nn

from oarlock.checkpoint.metadata import EarlyEnd, TrainerMetadata
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.warm_start import WarmStart
from oarlock.data.bookmarks import Bookmarks, merge_bookmarks
from oarlock.data.loader import MicroBatch, Uncollated
from oarlock.data.streams import StreamDigest, StreamSource
from oarlock.distributed.devices import has_bf16
from oarlock.distributed.mesh import Mesh
from oarlock.engine import consistency
from oarlock.engine.batch_runner import Batch, BatchRunner
from oarlock.engine.buffer_backup import BufferBackup
from oarlock.engine.building import huggingface, mistakes
from oarlock.engine.building.companions import Companions
from oarlock.engine.building.datasets import Datasets, Mode
from oarlock.engine.building.gradient_changes import GradientChanger
from oarlock.engine.building.initialization import initialize_weights
from oarlock.engine.building.lora import LoraOptions
from oarlock.engine.building.model import ModelFactory, ParallelModel, build_model, weights_dtype
from oarlock.engine.building.reference import with_reference
from oarlock.engine.building.task import Task
from oarlock.engine.forward_backward import ForwardBackward
from oarlock.engine.independence.check import LayoutCheck
from oarlock.engine.memory_fit import MemoryFit
from oarlock.engine.objective import Objective
from oarlock.engine.pipeline_forward_backward import PipelineForwardBackward
from oarlock.engine.preparation import SamplePreparation
from oarlock.engine.updates import Update, refusing_own_optimizers
from oarlock.errors import InputError
from oarlock.io import pins
from oarlock.metrics.accumulators import MetricTotals
from oarlock.metrics.values import Sum
from oarlock.optim.ema import ExponentialMovingAverage
from oarlock.optim.optimizer import Optimizer, UpdateResult
from oarlock.optim.validation_history import ValidationHistory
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
        ended_early: Why the run has finished before its last step, if it has.
        updates: The updates of a step, by name. A run's only update has the name "".
        validation_history: What the evaluations so far have given, as far as settings watch it.
        ema: The moving average of the weights, if the run keeps one.
        evaluated_weights: Whether the `ema` or the `trained` weights are evaluated, if both exist.
        totals: This rank's sums of the metrics since the last training record.
        model_state: Reads and writes the model's tensors in a checkpoint.
        task_parameters: The task's own parameters, which are trained with the model's.
        layout_checks: What runs the batches so that their result does not depend on the layout.
            There is one for each update, and one for each named validation set.
        memory_fit: Keeps the passes within the memory, if the settings leave that to the run.
        runs_task: Whether this rank computes the loss. In a pipeline only the last stage does.
        stop_requested: Says whether this rank wants to stop. Each update's all-reduce carries the
            answer to the other ranks.
    """

    steps: int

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
        self.ended_early: EarlyEnd | None = None
        self.validation_history = ValidationHistory()
        self.gradient_changer: GradientChanger | None = None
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
        self.updates = {
            name: Update(name, own_settings, self._create_layout_check())
            for name, own_settings in self.resolved_settings.of_updates().items()
        }
        first, *later = self.updates.values()
        self.layout_checks = {"": first.layout_check}
        self.layout_checks |= {update.name: update.layout_check for update in later}
        for split in self.data.validation_splits:
            if split != "validation":
                self.layout_checks[split] = self._create_layout_check()
        self.runs_task = first.layout_check.runner.objective.runs_task
        checks = list(self.layout_checks.values())
        self.memory_fit = MemoryFit(self.resolved_settings, self.data, checks)
        self._preparation = self._create_preparation()
        self._mistakes = mistakes.MistakeWarnings(self.model, self.task, mesh, settings.log.every)
        self._buffer_backup = BufferBackup(self.model.module)
        self._refusing_own_optimizers = refusing_own_optimizers(self.model)
        # The updates of the step under way, which are not made again if a later one lacks memory.
        self._made_updates: list[UpdateResult] = []

    def _create_layout_check(self) -> LayoutCheck:
        objective = Objective(
            self.model,
            self.task,
            self.forward_backward,
            self.data.batch_split,
            self.mesh,
            needs_every_rank=self.companions.need_every_rank,
            keys_every_draw=self.settings.layout_independent,
        )
        runner = BatchRunner(self.model, objective, self.mesh, self.settings.seed)
        frozen = [companion.module for companion in self.companions.models.values()]
        return LayoutCheck(runner, self.resolved_settings, self.data, frozen)

    def _create_preparation(self) -> SamplePreparation | None:
        if not self.task.prepares_samples:
            return None
        passes = self.forward_backward
        return SamplePreparation(
            self.task, self.model, passes, self.data, self.mesh, self.settings, self.companions
        )

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """Each update's optimizer, once `create_optimizer` has been called."""
        return {name: update.optimizer for name, update in self.updates.items()}

    def begin_step(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        """Adapts to the next step's batch, and returns it as the task has prepared it."""
        if self.settings.batch.varies:
            self.data.begin_batch(micro_batches[0].batch_size)
            for update in self.updates.values():
                update.layout_check.runner.objective.resize(self.data.batch_split)
        if not isinstance(micro_batches[0].batch, Uncollated):
            return micro_batches
        with self.eval_mode("trained"):
            return self._prepared("train", self.finished_steps + 1, micro_batches)

    def _prepared(self, mode: Mode, step: int, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        if self._preparation is None:
            return micro_batches
        return self._preparation(mode, step, micro_batches)

    def check_layout(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        """Adapts the run to its layout, or refuses it, before the first update.

        It returns the first step's micro-batches, which may have had to be read again.
        """
        number = self.finished_steps + 1
        with self.memory_fit.guarding(number, micro_batches):
            for update in self.updates.values():
                check = update.layout_check
                batch = update.batch(number, micro_batches, self.data.batch_split.size)
                with update.selected(number), self._watching_optimizers():
                    if check.prepare("train", number):
                        micro_batches = check.reload(batch).micro_batches
            for split in self.data.validation_splits:
                with self.eval_mode(), self.data.evaluating(split):
                    self._check_validation(split)
        return micro_batches

    def _check_validation(self, split: str) -> LayoutCheck:
        """Makes the trial of the validation set that is being evaluated, if that is still due."""
        check = self.layout_checks.get(split, self.layout_checks[""])
        if self._preparation is not None and check.needs_trial("validation"):
            with contextlib.closing(self.data.validation_batches()) as batches:
                self._prepared("validation", self.finished_steps, next(batches))
        check.prepare("validation", self.finished_steps)
        return check

    def _watching_optimizers(self) -> contextlib.AbstractContextManager[object]:
        is_spread = self.data.batch_split.is_cut or self.mesh.size > 1
        if self.settings.layout_independent and is_spread:
            return self._refusing_own_optimizers()
        return contextlib.nullcontext()

    def step(self, micro_batches: list[MicroBatch]) -> list[UpdateResult]:
        """Makes one training step on this rank's share of the global batch."""
        if self.memory_fit.is_on and not all(
            u.layout_check.is_prepared for u in self.updates.values()
        ):
            micro_batches = self.check_layout(micro_batches)
        number = self.finished_steps + 1
        self.model.check_still_frozen()
        due = [(u, n) for u in self.updates.values() for n in range(u.config.count_in(number))]
        for update, repetition in due[len(self._made_updates) :]:
            with update.selected(number, repetition):
                self._made_updates.append(self._make_update(update, number, micro_batches))
        self.heartbeat.mark_step_end(self.mesh.device)
        if self.ema:
            self.ema.update(number)

        self.finished_steps = number
        self.position += self.data.batch_split.size
        self.stream_digest = micro_batches[0].stream_digest
        results = self._made_updates
        self._made_updates = []
        return results

    def _make_update(
        self, update: Update, number: int, micro_batches: list[MicroBatch]
    ) -> UpdateResult:
        model = self.model
        device = self.mesh.device
        batch = update.batch(number, micro_batches, self.data.batch_split.size)
        for other in self.updates.values():
            other.optimizer.zero_grad()
        self._buffer_backup.begin_step()  # A skipped update must leave the buffers unchanged.

        # This runs every forward and backward pass, and sums the gradients over the ranks.
        with (
            self.memory_fit.guarding(number, micro_batches),
            self.heartbeat.time_device(device),
            self._watching_optimizers(),
        ):
            passes = update.layout_check.run(batch, self._buffer_backup.restore)
        if update.name:
            is_main = update.name == self.settings.main_update
            self.totals.add_update(passes.metrics, update.name, is_main)
        else:
            self.totals.add_totals(passes.metrics)
        self._mistakes.check(number)
        model.batch_norms.check_group_is_used()
        model.zero_frozen_row_gradients()  # LoRA may train only some rows of an embedding.

        # The update divides by the global count, clips the gradient and steps the optimizer.
        result = update.optimizer.update(
            number,
            passes.loss_total.as_scalar(device),
            passes.loss_count.as_scalar(device),
            bool(self.stop_requested()),
            self._change_gradients if self.gradient_changer else None,
        )
        result.name = update.name

        model.batch_norms.finish_step()
        self._balance_experts()
        self._buffer_backup.finish_step(result.skipped)
        return result

    def _change_gradients(self) -> None:
        assert self.gradient_changer is not None
        number = self.finished_steps + 1
        passes = self.forward_backward
        self.seed("gradients", number, *passes.update)
        positions = range(self.position, self.position + self.data.batch_split.size)
        self.gradient_changer(passes.make_context(number, "train", positions))
        self.model.zero_frozen_row_gradients()

    def learning_rates_at(self, step: int) -> dict[str, float]:
        """Returns the learning rates of a step, under the names with which they are logged."""
        rates: dict[str, float] = {}
        for name, optimizer in self.optimizers.items():
            own = optimizer.learning_rates_at(step)
            if name == self.settings.main_update:
                rates = ({"lr": own["lr"]} if name and own else own) | rates
            if name:
                rates |= {key.replace("lr", f"lr/{name}", 1): rate for key, rate in own.items()}
        return rates

    def record_validation(self, metrics: Mapping[str, Any]) -> None:
        """Notes an evaluation's metrics for plateau schedules, and finishes if `stop` says so."""
        stop = self.settings.stop
        watched = {name for each in self.optimizers.values() for name in each.watched_metrics}
        watched |= {stop.metric} if stop else set()
        self.validation_history.record(self.finished_steps, metrics, sorted(watched))
        if stop and self.validation_history.has_stalled(stop):
            self.finish_early("stop")

    def finish_early(self, by: Literal["stop", "finish"]) -> None:
        """Makes the step that was finished last the run's last. The schedules stay as planned."""
        if self.finished_steps < self.steps:
            self.ended_early = {"by": by, "planned_steps": self.steps}
            self.steps = self.finished_steps

    def _balance_experts(self) -> None:
        """Updates the routing biases of mixtures of experts, and logs their loads."""
        loads = self.model.balancer.finish_step()
        if loads:
            self.totals.add({f"load/{path}": Sum(load) for path, load in loads.items()})

    def seed(self, *place: object) -> None:
        """Seeds the global generators from the run's seed and `place`, such as `("sample",)`."""
        seed_for_place(self.settings.seed, self.mesh.device, *place)

    def evaluate(self, before_batch: Callable[[int], None] | None = None) -> list[Record]:
        """Returns a record for each validation set, in which each sample counts once on any layout.

        `before_batch` is called with the number of each batch, and may raise to end the evaluation.
        """
        if not self.data.has_validation:
            raise InputError("There is nothing to evaluate on: data.validation is not set.")
        records = []
        with self.heartbeat.in_phase("evaluate"), self.eval_mode():
            for split in self.data.validation_splits:
                with self.data.evaluating(split):
                    records.append(self._evaluate_set(split, before_batch))
        return records

    def _evaluate_set(self, split: str, before_batch: Callable[[int], None] | None) -> Record:
        totals = MetricTotals()
        samples = 0
        self.heartbeat.enter_phase("evaluate", is_patient=True)
        check = self._check_validation(split)
        for number, micro_batches in enumerate(self.data.validation_batches()):
            # The first batch may start workers and compile, so the watchdog allows it longer.
            self.heartbeat.enter_phase("evaluate", is_patient=number == 0)
            if before_batch:
                before_batch(number)
            samples += sum(micro.size for micro in micro_batches)
            micro_batches = self._prepared("validation", self.finished_steps, micro_batches)
            batch = Batch("validation", self.finished_steps, number, micro_batches)
            totals.add_totals(check.run(batch).metrics)
        values = totals.compute_and_reset(self.mesh)
        ranks_per_sample = self.mesh.size // self.mesh.layout.data_ranks
        total_samples = sum(self.mesh.all_gather_object(samples)) // ranks_per_sample
        record = self.new_validation_record(split)
        return {**record, "loss": values["loss"], **values, "samples": total_samples}

    def new_validation_record(self, split: str = "validation") -> Record:
        """Returns a validation record for the current step that has no metrics yet."""
        record: Record = {"step": self.finished_steps, "split": split}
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
    def eval_mode(self, weights: WeightsKind | None = None) -> Iterator[None]:
        """Puts the model and the task in eval mode without gradients, and calls `use_weights`."""
        roots = [self.model.module, *self.task.modules]
        # This is not a dict, because the hash of a torchmetrics object changes with its state.
        modes = [(module, module.training) for root in roots for module in root.modules()]
        was_training = self.model.module.training
        try:
            for root in roots:
                root.eval()
            with torch.no_grad(), self.use_weights(weights):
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
            "rates": self.learning_rates_at(self.finished_steps),
            "evaluated_weights": self.evaluated_weights,
            "companions": self.companions.checksums,
        }
        if self._is_model_prepared:
            state["prepared"] = True
        if self._pins:
            state["pins"] = self._pins
        if self.ended_early:
            state["ended_early"] = self.ended_early
        if self.stream_digest and self.stream_digest.summary:
            state["stream"] = [self.stream_digest.position, self.stream_digest.summary]
        has_meta_companion = any(other.meta_device for other in settings.companions.values())
        if self._init_in_tiles and (settings.meta_device or has_meta_companion):
            state["resets_in_tiles"] = True
        remedies = {
            f"{label}/{mode}".lstrip("/"): cut
            for label, check in self.layout_checks.items()
            for mode, cut in check.state_dict().items()
        }
        if remedies:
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
        for optimizer in self.optimizers.values():
            optimizer.set_total_steps(max(self.steps, self.finished_steps))
        self.ended_early = None
        if self._is_still_finished(state.get("ended_early")):
            self.finish_early(state["ended_early"]["by"])
        if self._preparation is not None:
            self._preparation.forget()
        self.memory_fit.load_state_dict(state.get("pass_limits"))
        if self.memory_fit.state_dict():
            self.memory_fit.apply(self.finished_steps)
        for label, check in self.layout_checks.items():
            named = {key.rpartition("/")[::2]: cut for key, cut in state.get("cut", {}).items()}
            own = {mode: cut for (owner, mode), cut in named.items() if owner == label}
            is_set = label in self.data.validation_splits
            with self.data.evaluating(label) if is_set else contextlib.nullcontext():
                check.load_state_dict(own)

    def _is_still_finished(self, ended: EarlyEnd | None) -> bool:
        """Returns whether the present settings leave a run that has ended early as it is."""
        if ended is None:
            return False
        if ended["by"] == "finish":
            return self.steps <= ended["planned_steps"]
        stop = self.settings.stop
        return stop is not None and self.validation_history.has_stalled(stop)

    def gather_bookmarks(self) -> Bookmarks:
        """Returns where all ranks are in the training stream, if a resume can go on from there."""
        own = self.stream_digest.bookmarks if self.stream_digest else None
        return merge_bookmarks(self.mesh.all_gather_object(own or {}))

    def load_bookmarks(self, bookmarks: Bookmarks) -> None:
        """Has the training stream go on from what `gather_bookmarks` has returned."""
        source = self.data.train_loader.source
        if isinstance(source, StreamSource):
            source.load_bookmarks(bookmarks)

    def reset_for_rollback(self) -> None:
        """Clears the gradients, the optimizer and the metric totals before a rollback.

        Restoring a checkpoint expects them as they are in a new process. For example, it adds the
        saved totals to the present ones.
        """
        self.model.gradients.reshard()
        for optimizer in self.optimizers.values():
            optimizer.zero_grad()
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
            updates = sorted(settings.updates, key=lambda name: name != settings.main_update)
            self.task = Task(settings.task, self.data.facts, self.mesh.device, dtype, updates)
            self.data.set_collating(not self.task.prepares_samples)
            self.data.fit_to_task(self.task.coupled, self.task.group_size)
        self.steps = self.data.total_steps()

    def _build_models(self, model_factory: ModelFactory) -> None:
        settings = self.resolved_settings
        mesh = self.mesh
        data = self.data
        sample = data.sample_batch()
        # Companions come first, because one may be a copy of a model that was given as an object.
        self.companions = Companions(
            with_reference(settings) if self.task.needs_reference else settings,
            mesh,
            data.facts,
            sample,
            self._init_in_tiles,
            model_factory,
            self.task.prepare_reference,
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
            data.fit_to_task(self.task.coupled, self.task.group_size)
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
        """Creates each update's optimizer, and the EMA.

        A new run may load the optimizer's state from `init_from`.
        """
        model = self.model
        settings = self.resolved_settings
        with self.mesh.sync_errors():
            for name, update in self.updates.items():
                update.create_optimizer(self.steps, self.validation_history)
                if self._warm_start and is_new_run:
                    self._warm_start.load_optimizer(update.optimizer, name)
        if settings.change_gradients is not None and self.gradient_changer is None:
            self.seed("change_gradients")
            block = settings.change_gradients
            self.gradient_changer = GradientChanger(block, self.data.facts, model, self.mesh)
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


def flatten_evaluation(records: list[Record]) -> Record:
    """Returns an evaluation's records as one, in which a named set's `loss` is `NAME/loss`.

    If there is only one such set, its metrics are also there under their plain names.
    """
    named = [record for record in records if record["split"] != "validation"]
    flat: Record = {}
    for record in records:
        prefix = record["split"].partition("/")[2]
        for name, value in record.items():
            is_metric = name not in ("step", "split", "weights")
            if not (prefix and is_metric) or len(named) == 1:
                flat[name] = value
            if prefix and is_metric:
                flat[f"{prefix}/{name}"] = value
    return flat | {"split": "validation"}


def _resolve_precision(settings: Settings, mesh: Mesh) -> Settings:
    """Returns the settings with `precision: auto` set to bf16 if all devices have it, else fp32."""
    if settings.precision != "auto":
        return settings
    precision = "bf16" if all(mesh.all_gather_object(has_bf16(mesh.device))) else "fp32"
    return settings.model_copy(update={"precision": precision})
