"""The parts of a run on this rank, and what they do together: a step and an evaluation."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from oarlock.data.loader import MicroBatch
from oarlock.engine.caveats import Lookout
from oarlock.engine.datasets import Datasets
from oarlock.engine.model import Model
from oarlock.engine.passes import Passes
from oarlock.engine.pipelined import PipelinedPasses
from oarlock.engine.task import Task
from oarlock.engine.warm_start import WarmStart
from oarlock.errors import InputError
from oarlock.mesh import Mesh
from oarlock.metrics.totals import Tally, Totals
from oarlock.metrics.values import Sum
from oarlock.optim.optimizer import Optimizer, Update
from oarlock.random.seeds import derive, seed_generators
from oarlock.settings import Settings

_LEAST_STEPS_UNWATCHED = 50


class Trainer:
    optimizer: Optimizer

    def __init__(self, settings: Settings, mesh: Mesh, weights_follow: bool) -> None:
        """With `weights_follow`, the caller will load all of them from a checkpoint."""
        self.settings, self.mesh = settings, mesh
        with mesh.together():
            self._warm_start = (
                WarmStart(settings) if settings.init_from and not weights_follow else None
            )
        self.data = Datasets(settings, mesh)
        self.steps = self.data.steps()
        self.model = Model(settings, mesh, self.data.facts, self.data.sample())
        stages = self.model.stages
        self.data.open_where_needed(stages is None or stages.needs_batch())
        self.runs_task = stages is None or stages.last in stages.mine
        self._is_copy = mesh.place["tensor"] > 0
        self._initialise(weights_follow)
        with mesh.together():
            self._seed("task")
            self.task = Task(settings.task, self.data.facts, mesh.device, self.model.dtype)
        self.passes = self._passes()
        self.totals = Totals()
        self.finished_steps = 0
        self.position = 0
        """How many samples the run has consumed."""
        self._lookout = Lookout(self.model.module, mesh)

    def _passes(self) -> Passes:
        parts = self.model, self.task, self.mesh
        if self.model.stages is None:
            return Passes(*parts, self.settings.seed, lambda: self.steps)
        return PipelinedPasses(*parts, self.settings, lambda: self.steps, self.data.shares.passes)

    def _initialise(self, weights_follow: bool) -> None:
        model, warm_start = self.model, self._warm_start
        with self.mesh.together():
            loaded = warm_start.match(model.state) if warm_start else ()
        with self.mesh.together():
            model.fill(model.state.names if weights_follow else loaded)
            if warm_start:
                warm_start.load_weights(model.state)

    def create_optimizer(self, is_new_run: bool) -> None:
        with self.mesh.together():
            model = self.model
            held = model.groups, model.parameters, model.gradients.copies
            self.optimizer = Optimizer(*held, self.settings, self.steps, self.mesh)
            if self._warm_start and is_new_run:
                self._warm_start.load_optimizer(self.optimizer)

    def move_to(self, finished_steps: int, position: int) -> None:
        self.finished_steps, self.position = finished_steps, position
        self.steps = self.data.steps(finished_steps, position)
        self.optimizer.set_length(max(self.steps, finished_steps))

    def _seed(self, *place: object) -> None:
        """The global generators are a function of the place in the run, so they need no saving."""
        seed_generators(derive(self.settings.seed, *place) >> 1, self.mesh.device)

    def step(self, micro_batches: list[MicroBatch]) -> Update:
        number, device = self.finished_steps + 1, self.mesh.device
        self._seed("step", number, self.mesh.data_rank, self.mesh.place["context"])
        self.model.balancer.begin_step()
        self.model.refuse_thawing()
        self.optimizer.clear_gradients()
        total, count = Tally(), Tally()
        is_watched = (
            number == 1 or number % max(self.settings.log.every, _LEAST_STEPS_UNWATCHED) == 0
        )
        with self._lookout.watching() if is_watched else contextlib.nullcontext():
            for metrics in self.passes.train(number, micro_batches, self.optimizer.scale.factor):
                total.add(metrics["loss"].total)
                count.add(metrics["loss"].count)
                self.totals.add(metrics, self._is_copy)
        self.model.gradients.finish_step()
        update = self.optimizer.update(number, total.on(device), count.on(device))
        loads = self.model.balancer.finish_step()
        self.totals.add({f"load/{path}": Sum(load) for path, load in loads.items()})
        self.finished_steps, self.position = number, self.position + self.data.shares.size
        return update

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        roots = [self.model.module, *self.task.modules]
        # Not in a dict, because the hash of a torchmetrics object changes with its state.
        modes = [(module, module.training) for root in roots for module in root.modules()]
        try:
            for root in roots:
                root.eval()
            with torch.no_grad():
                yield
        finally:
            self.model.gradients.release()
            # Through `train`, which a module may override, and then one by one as they were.
            self.model.module.train(modes[0][1])
            for module, mode in modes:
                module.training = mode

    def evaluate(self) -> dict[str, Any]:
        """The validation record. Each sample counts once, whatever the layout."""
        if not self.data.has_validation:
            raise InputError("There is nothing to evaluate on: data.validation is not set.")
        totals, samples = Totals(), 0
        with self._evaluating():
            for micro_batches in self.data.validation():
                self._seed("validation", micro_batches[0].start)
                samples += sum(micro.size for micro in micro_batches)
                for metrics in self.passes.evaluate(self.finished_steps, micro_batches):
                    totals.add(metrics, self._is_copy)
        values = totals.read(self.mesh)
        head = {"step": self.finished_steps, "split": "validation", "loss": values["loss"]}
        repeats = self.mesh.size // self.mesh.layout.data_ranks
        return head | values | {"samples": sum(self.mesh.gather(samples)) // repeats}

    def ask_task(self, method: str) -> Mapping[str, Any]:
        """Runs an optional method of the task. All ranks do, alike, because sharded ones must."""
        if not hasattr(self.task.object, method):
            return {}
        self._seed(method)
        with self._evaluating(), self.passes.keyed("predict", range(1)), self.passes.autocast():
            context = self.passes.context(self.finished_steps, "predict", range(1))
            return self.task.call_if_defined(method, model=self.model.module, context=context)
