"""Runs micro-batches through this rank's stages of a pipeline."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock.data.loader import MicroBatch
from oarlock.data.transfer import map_tensors
from oarlock.engine.building.model import Model
from oarlock.engine.training.passes import Metrics, Pass, Passes, Score
from oarlock.errors import InputError
from oarlock.mesh import Mesh, objects
from oarlock.parallel.pipeline.deferred import Deferral, Pending, settle
from oarlock.parallel.pipeline.links import Links, Message
from oarlock.parallel.pipeline.schedules import Action, Delivery, Schedule
from oarlock.random.context import Mode
from oarlock.settings import Settings


class _InFlight(NamedTuple):
    """A stage's forward pass, waiting for its backward one."""

    inputs: list[Tensor]
    outputs: list[Tensor]


class _StageCall(functools.partial[Any]):
    """Goes through the model's own call, so that the hooks on it run."""


class PipelinedPasses(Passes):
    def __init__(
        self,
        model: Model,
        mesh: Mesh,
        settings: Settings,
        steps: Callable[[], int],
        passes: int,
    ) -> None:
        super().__init__(model, {}, settings.seed, steps)
        assert model.stages is not None
        self._stages, self._links = model.stages, Links(mesh, model.stages.owners)
        self._group = mesh.new_host_group("pipeline")
        self._schedule = Schedule.of(settings.pipeline, mesh.layout.pipeline)
        self._place, orders = mesh.place["pipeline"], self._schedule.training(passes)
        self._deliveries = self._schedule.deliveries(orders, self._place)
        self._final = self._final_gradients(orders[self._place])
        vars(model.module)["forward"] = self._call

    def _final_gradients(self, order: list[Action]) -> dict[Action, Set[str]]:
        """Returns, for each stage's last action, the parameters that no later action reaches."""
        model = self._model
        last_actions = {action.stage: action for action in order}
        final: dict[Action, Set[str]] = {}
        later: set[Tensor] = set()
        for action in sorted(last_actions.values(), key=order.index, reverse=True):
            final[action] = {name for name, p in model.dense.items() if p not in later}
            later |= self._stages.tensors_of(model.module, action.stage)
        return final

    def train(
        self, step: int, micro_batches: list[MicroBatch], factor: Tensor, score: Score
    ) -> Iterator[Metrics]:
        in_flight: dict[tuple[int, int], _InFlight] = {}
        put_off: dict[tuple[int, int], Pending] = {}
        deferral = Deferral()
        deferring = deferral.active() if self._schedule.defers_weights else contextlib.nullcontext()
        gradients = self._model.gradients
        with gradients.overlapping_passes(), deferring:
            for action in self._actions(self._deliveries):
                kind, stage, number = action
                micro, place = micro_batches[number], (stage, number)
                if kind == "F":
                    metrics, in_flight[place] = self._stage_forward(
                        step, "train", stage, number, micro, score
                    )
                    yield from [metrics] if metrics else ()
                if kind in "BI":
                    with self.keyed("train", micro.positions):
                        self._stage_backward(action, in_flight.pop(place), factor)
                    put_off[place] = deferral.take()
                if kind in "BW":
                    pending = put_off.pop(place)
                    if action in self._final:
                        compute = functools.partial(settle, pending)
                        gradients.finish_stage(self._final[action], compute)
                    settle(pending)
        self._links.flush()

    def forward(
        self, step: int, mode: Mode, micro_batches: list[MicroBatch], score: Score
    ) -> Iterator[Metrics]:
        needed = list(filter(self._is_needed, micro_batches))
        deliveries = self._schedule.deliveries(self._schedule.evaluation(len(needed)), self._place)
        for _, stage, number in self._actions(deliveries):
            yield self._stage_forward(step, mode, stage, number, needed[number], score)[0]
        self._links.flush()

    def _actions(self, deliveries: dict[Action, list[Delivery]]) -> Iterator[Action]:
        for action, before in deliveries.items():
            for delivery in before:
                self._links.expect(*delivery)
            yield action

    def _stage_forward(
        self, step: int, mode: Mode, stage: int, number: int, micro: MicroBatch, score: Score
    ) -> tuple[Metrics, _InFlight]:
        model, stages = self._model, self._stages
        message = self._links.receive(stage, stage - 1, ("F", number)) if stage else Message.of({})
        inputs, received = message.differentiable(), message.open()
        with model.gradients.forward_pass(f"{mode} {stage}"), self.keyed(mode, micro.positions):
            self._rewind(stage, micro)
            batch, context = self.prepared(step, mode, micro)
            named = (
                {"context": context}
                if batch is None
                else self._named(*self.inputs.of(batch, context))
            )
            with self.autocast():
                output = model.module(_StageCall(stages.run, model.module, stage, received, named))
                if stage == stages.last:
                    self._refuse_split_output()
                    metrics, root = score(Pass(output, batch, context, micro))
                    return metrics, _InFlight(inputs, [] if root is None else [root])
        self._links.send(stage + 1, ("F", number), message := Message.of(output))
        return {}, _InFlight(inputs, message.differentiable())

    def _stage_backward(self, action: Action, flight: _InFlight, factor: Tensor) -> None:
        _, stage, number = action
        if stage == self._stages.last:
            gradients = [factor.to(flight.outputs[0].dtype)]
        else:
            gradients = self._links.receive(stage, stage + 1, ("B", number)).open()
        pairs = [
            pair for pair in zip(flight.outputs, gradients, strict=True) if pair[1] is not None
        ]
        roots = [output for output, _ in pairs]
        # Where the weights' gradients are put off, this pass finishes none.
        final = set() if self._schedule.defers_weights else self._final.get(action, set())
        with self._model.gradients.last_backward(roots, final):
            if pairs:
                torch.autograd.backward(roots, [given for _, given in pairs])
        if stage:
            self._links.send(stage - 1, ("B", number), Message.of([x.grad for x in flight.inputs]))

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = self.inputs.by_name(args, kwargs)
        if new := [
            n for n, value in named.items() if value is not None and n not in self._stages.given
        ]:
            raise InputError(
                f"mesh.pipeline: forward is given '{new[0]}', which it did not have in the first "
                "training batch. A pipeline follows the calls that it made for that batch."
            )
        return named

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        """The model's `forward`. All ranks call it together, and all get the output."""
        if args and isinstance(args[0], _StageCall):
            return args[0]()
        stages = self._stages
        named = self._named(args, kwargs)
        result = None
        with torch.no_grad():
            for stage in stages.mine:
                received = self._links.receive(stage, stage - 1, "call").open() if stage else {}
                output = stages.run(self._model.module, stage, received, named)
                if stage == stages.last:
                    result = map_tensors(Tensor.cpu, output)
                else:
                    self._links.send(stage + 1, "call", Message.of(output))
        self._links.flush()
        result = objects.broadcast(result, self._group, stages.owners[-1], "The model's output")
        return map_tensors(lambda tensor: tensor.to(self._device), result)
