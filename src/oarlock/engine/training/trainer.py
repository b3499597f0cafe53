"""The parts of a run on this rank, and what they do together: a step and an evaluation."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from oarlock import secrets
from oarlock.checkpoint.reader import Checkpoint
from oarlock.data.loader import MicroBatch
from oarlock.engine.building.caveats import Lookout
from oarlock.engine.building.companions import Companions
from oarlock.engine.building.datasets import Datasets
from oarlock.engine.building.model import model_to_train, weights_dtype
from oarlock.engine.building.task import Task
from oarlock.engine.building.warm_start import WarmStart, initialise
from oarlock.engine.training.kept_buffers import KeptBuffers
from oarlock.engine.training.objective import Objective
from oarlock.engine.training.passes import Passes
from oarlock.engine.training.pipelined import PipelinedPasses
from oarlock.errors import InputError
from oarlock.mesh import Mesh
from oarlock.mesh.devices import has_bf16
from oarlock.metrics.totals import Tally, Totals
from oarlock.metrics.values import Sum
from oarlock.optim.average import Average
from oarlock.optim.optimizer import Optimizer, Update
from oarlock.optim.rows import RowOptimizer
from oarlock.random.seeds import derive, seed_generators
from oarlock.settings import Settings
from oarlock.settings.schema import WeightsKind
from oarlock.system import pins
from oarlock.watch.pulse import Pulse


def _with_precision_chosen(settings: Settings, mesh: Mesh) -> Settings:
    if settings.precision != "auto":
        return settings
    precision = "bf16" if all(mesh.gather(has_bf16(mesh.device))) else "fp32"
    return settings.model_copy(update={"precision": precision})


def _agreed_pins(mesh: Mesh) -> dict[str, str]:
    for theirs in mesh.gather(dict(pins.values)):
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
        pulse: Pulse | None = None,
        saved: Checkpoint | None = None,
    ) -> None:
        """With `weights_follow`, the caller will load all of them from the checkpoint `saved`."""
        self.resets_in_tiles: bool = saved is None or saved.run.get("resets_in_tiles", False)
        """Weights that a checkpoint leaves out have to be made again in the way that they were."""
        self._saved = saved.run if saved else None
        self.is_prepared = False
        """Whether the task has had the model to prepare. A run of version 0.1.0 goes on without."""
        pins.restore((self._saved or {}).get("pins", {}))
        self.settings, self.mesh, self.pulse = settings, mesh, pulse or Pulse()
        settings = self.resolved = _with_precision_chosen(settings, mesh)
        """The settings on these devices. Those that are saved keep `auto`, for other devices."""
        self.wishes_to_stop: Callable[[], object] = bool
        """It is asked at each update, whose sum over the ranks carries the answer."""
        self._warm_start = None if weights_follow else WarmStart.of(settings, mesh)
        self.data = data = Datasets(settings, mesh)
        dtype = weights_dtype(settings)
        with mesh.together():
            self.seed("task")
            self.task = Task(settings.task, data.facts, mesh.device, dtype)
            data.couple(self.task.group(settings.batch.size))
        self.steps, sample = data.steps(), data.sample()
        # First, because one may be a copy of a model that was given as an object.
        self.companions = Companions(settings, mesh, data.facts, sample, self.resets_in_tiles)
        self.model = model = model_to_train(settings, mesh, data.facts, sample, self._prepare)
        with mesh.together():
            data.couple(self.task.group(settings.batch.size))
        self.companions.join(model)
        data.open_where_needed(model.stages is None or model.stages.needs_batch())
        initialise(model, self._warm_start, mesh, weights_follow, self.resets_in_tiles)
        self.pins = _agreed_pins(mesh)
        self.passes = self._passes()
        self.objective = Objective(
            model, self.task, self.passes, data.shares, mesh, self.companions.need_every_rank
        )
        self._is_copy = mesh.place["tensor"] > 0
        self.totals = Totals()
        self.finished_steps = 0
        self.position = 0
        """How many samples the run has consumed."""
        self.average: Average | None = None
        self.measured: WeightsKind | None = None
        """Which weights are evaluated, where there is a choice."""
        self._lookout = Lookout(model, self.task, mesh, settings.log.every)
        self._buffers = KeptBuffers(model.module)

    def _prepare(self, module: nn.Module) -> Mapping[str, Any]:
        saved = self._saved
        if hasattr(self.task.object, "prepare_model") and (saved is None or saved.get("prepared")):
            self.task.object.prepare_model(module, self.data.facts)
            self.is_prepared = True
        if self._warm_start is not None:
            self._warm_start.convert(module)
        if saved is not None:
            return saved["lora"] or {}
        if self.settings.lora is None or self._warm_start is None:
            return {}
        return {"rows": self._warm_start.rows_to_train(module)}

    def _passes(self) -> Passes:
        model, settings = self.model, self.settings
        if model.stages is None:
            return Passes(model, self.companions, settings.seed, lambda: self.steps)
        passes = self.data.shares.passes
        return PipelinedPasses(model, self.mesh, settings, lambda: self.steps, passes)

    def close(self) -> None:
        self.model.close()
        self.companions.close()

    def create_optimizer(self, is_new_run: bool) -> None:
        model, settings = self.model, self.resolved
        with self.mesh.together():
            held = model.groups, model.parameters, model.gradients.copies
            tables = {
                name: RowOptimizer(name, entry, model.tables.rows.get(name), settings)
                for name, entry in model.tables.entries.items()
                if model.sizes[name][1]
            }
            self.optimizer = Optimizer(*held, tables, settings, self.steps, self.mesh)
            if self._warm_start and is_new_run:
                self._warm_start.load_optimizer(self.optimizer)
        if settings.ema:
            self.average = Average(model.dense, settings.ema)
            self.measured = settings.evaluate.weights or "ema"

    def forget(self) -> None:
        """Leaves nothing that a checkpoint's state would be added to, and not replace."""
        self.model.gradients.release()
        self.optimizer.clear_gradients()
        self.create_optimizer(is_new_run=False)
        self.totals = Totals()

    def move_to(self, finished_steps: int, position: int) -> None:
        self.finished_steps, self.position = finished_steps, position
        self.steps = self.data.steps(finished_steps, position)
        self.optimizer.set_length(max(self.steps, finished_steps))

    def seed(self, *place: object) -> None:
        """The global generators are a function of the place in the run, so they need no saving."""
        seed_generators(derive(self.settings.seed, *place) >> 1, self.mesh.device)

    def step(self, micro_batches: list[MicroBatch]) -> Update:
        number, device = self.finished_steps + 1, self.mesh.device
        self._begin_step(number)
        with self._lookout.watching(number):
            total, count = self._run_passes(number, micro_batches)
            self.model.gradients.finish_step()
        self.model.keep_rows_frozen()
        vote = bool(self.wishes_to_stop())
        update = self.optimizer.update(number, total.figure(device), count.figure(device), vote)
        self.pulse.mark(device)
        self._follow_update(number, update)
        self.finished_steps, self.position = number, self.position + self.data.shares.size
        return update

    def _begin_step(self, number: int) -> None:
        self.seed("step", number, self.mesh.data_rank, self.mesh.place["context"])
        self.model.balancer.begin_step()
        self.model.tables.begin_step()
        self.model.refuse_thawing()
        self.optimizer.clear_gradients()
        self._buffers.begin_step()

    def _run_passes(self, number: int, micro_batches: list[MicroBatch]) -> tuple[Tally, Tally]:
        """Forward and backward. Returns the total and the count of this rank's loss."""
        total, count, factor = Tally(), Tally(), self.optimizer.scale.factor
        with self.pulse.timing(self.mesh.device):
            for metrics in filter(None, self.objective.train(number, micro_batches, factor)):
                total.add(metrics["loss"].total)
                count.add(metrics["loss"].count)
                self.totals.add(metrics, self._is_copy)
        return total, count

    def _follow_update(self, number: int, update: Update) -> None:
        """Moves the state that no optimizer moves."""
        if self.average:
            self.average.update(number)
        self.model.batch_norms.finish_step()
        if loads := self.model.balancer.finish_step():
            self.totals.add({f"load/{path}": Sum(load) for path, load in loads.items()})
        self._buffers.finish_step(update.skipped)

    @contextlib.contextmanager
    def using(self, weights: WeightsKind | None) -> Iterator[None]:
        """The model has these weights meanwhile: by default those that the run evaluates."""
        if weights not in (None, "trained", *(["ema"] if self.average else [])):
            raise InputError(
                f"There are no '{weights}' weights. A run has 'trained' ones, and with a setting "
                "such as ema.decay=0.999, 'ema' ones."
            )
        before = self._hold(self.average is not None and (weights or self.measured) == "ema")
        try:
            yield
        finally:
            self._hold(before)

    def _hold(self, averaged: bool) -> bool:
        self.model.gradients.release()
        return self.average is not None and self.average.put_in_model(averaged)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        roots = [self.model.module, *self.task.modules]
        # Not in a dict, because the hash of a torchmetrics object changes with its state.
        modes = [(module, module.training) for root in roots for module in root.modules()]
        try:
            for root in roots:
                root.eval()
            with torch.no_grad(), self.using(None):
                yield
        finally:
            # Through `train`, which a module may override, and then one by one as they were.
            self.model.module.train(modes[0][1])
            for module, mode in modes:
                module.training = mode

    def validation_head(self) -> dict[str, Any]:
        head = {"step": self.finished_steps, "split": "validation"}
        return head | ({"weights": self.measured} if self.measured else {})

    def evaluate(self, before_batch: Callable[[int], None] = lambda number: None) -> dict[str, Any]:
        """The validation record. Each sample counts once, whatever the layout."""
        if not self.data.has_validation:
            raise InputError("There is nothing to evaluate on: data.validation is not set.")
        totals, samples = Totals(), 0
        with self.pulse.during("evaluate"), self.evaluating():
            for number, micro_batches in enumerate(self.data.validation()):
                self.pulse.enter("evaluate", is_patient=number == 0)
                before_batch(number)
                self.seed("validation", micro_batches[0].start)
                samples += sum(micro.size for micro in micro_batches)
                for metrics in self.objective.evaluate(self.finished_steps, micro_batches):
                    totals.add(metrics, self._is_copy)
        values = totals.read(self.mesh)
        head = self.validation_head() | {"loss": values["loss"]}
        repeats = self.mesh.size // self.mesh.layout.data_ranks
        return head | values | {"samples": sum(self.mesh.gather(samples)) // repeats}

    def ask_task(self, method: str) -> Mapping[str, Any]:
        """Runs an optional method of the task. All ranks do, alike, because sharded ones must."""
        if not hasattr(self.task.object, method):
            return {}
        self.seed(method)
        keyed = self.passes.keyed("predict", range(1), is_whole=True)
        with self.evaluating(), keyed, self.passes.autocast():
            context = self.passes.context(self.finished_steps, "predict", range(1))
            return self.task.call_if_defined(method, model=self.model.module, context=context)
