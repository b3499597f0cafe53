"""Runs micro-batches through this rank's stages of a pipeline."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock.data.loader import MicroBatch
from oarlock.data.transfer import map_tensors
from oarlock.distributed import objects
from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.model import ParallelModel
from oarlock.engine.forward_backward import ForwardBackward, ForwardResult, LossFn, Metrics
from oarlock.errors import InputError
from oarlock.parallel.pipeline.p2p import P2PChannel, StageMessage
from oarlock.parallel.pipeline.schedules import PipelineAction, PipelineSchedule, StageTransfer
from oarlock.parallel.pipeline.weight_grads import (
    PendingWeightGrads,
    WeightGradStore,
    compute_weight_grads,
)
from oarlock.random.context import Mode
from oarlock.settings import Settings


class _InFlight(NamedTuple):
    """A stage's forward pass, waiting for its backward one."""

    inputs: list[Tensor]
    outputs: list[Tensor]


class _StageCall(functools.partial[Any]):
    """Goes through the model's own call, so that the hooks on it run."""


class PipelineForwardBackward(ForwardBackward):
    def __init__(
        self,
        model: ParallelModel,
        mesh: Mesh,
        settings: Settings,
        steps: Callable[[], int],
        passes: int,
    ) -> None:
        super().__init__(model, {}, settings.seed, steps)
        assert model.stages is not None
        self._stages = model.stages
        self._channel = P2PChannel(mesh, model.stages.owners)
        self._group = mesh.new_host_group("pipeline")
        self._schedule = PipelineSchedule.from_settings(settings.pipeline, mesh.layout.pipeline)
        self._place = mesh.coordinates["pipeline"]
        orders = self._schedule.training_order(passes)
        self._receives = self._schedule.receives_by_action(orders, self._place)
        self._final = self._final_gradients(orders[self._place])
        vars(model.module)["forward"] = self._call

    def _final_gradients(self, order: list[PipelineAction]) -> dict[PipelineAction, Set[str]]:
        """Returns, for each stage's last action, the parameters that no later action reaches."""
        model = self._model
        last_actions = {action.stage: action for action in order}
        final: dict[PipelineAction, Set[str]] = {}
        later: set[Tensor] = set()
        for action in sorted(last_actions.values(), key=order.index, reverse=True):
            final[action] = {name for name, p in model.dense_parameters.items() if p not in later}
            later |= self._stages.tensors_of(model.module, action.stage)
        return final

    def train(
        self, step: int, micro_batches: list[MicroBatch], factor: Tensor, score: LossFn
    ) -> Iterator[Metrics]:
        in_flight: dict[tuple[int, int], _InFlight] = {}
        put_off: dict[tuple[int, int], PendingWeightGrads] = {}
        deferral = WeightGradStore()
        deferring = (
            deferral.deferring() if self._schedule.defers_weights else contextlib.nullcontext()
        )
        gradients = self._model.gradients
        with gradients.pipeline_step(), deferring:
            for action in self._actions(self._receives):
                kind, stage, number = action
                micro = micro_batches[number]
                place = (stage, number)
                if kind == "F":
                    metrics, in_flight[place] = self._stage_forward(
                        step, "train", stage, number, micro, score
                    )
                    yield from [metrics] if metrics else ()
                if kind in "BI":
                    with self.keyed_randomness("train", micro.positions):
                        self._stage_backward(action, in_flight.pop(place), factor)
                    put_off[place] = deferral.take()
                if kind in "BW":
                    pending = put_off.pop(place)
                    if action in self._final:
                        compute = functools.partial(compute_weight_grads, pending)
                        gradients.finish_stage(self._final[action], compute)
                    compute_weight_grads(pending)
        self._channel.flush()

    def forward(
        self, step: int, mode: Mode, micro_batches: list[MicroBatch], score: LossFn
    ) -> Iterator[Metrics]:
        needed = list(filter(self._is_needed, micro_batches))
        deliveries = self._schedule.receives_by_action(
            self._schedule.evaluation_order(len(needed)), self._place
        )
        for _, stage, number in self._actions(deliveries):
            yield self._stage_forward(step, mode, stage, number, needed[number], score)[0]
        self._channel.flush()

    def _actions(
        self, deliveries: dict[PipelineAction, list[StageTransfer]]
    ) -> Iterator[PipelineAction]:
        for action, before in deliveries.items():
            for delivery in before:
                self._channel.start_receive(*delivery)
            yield action

    def _stage_forward(
        self, step: int, mode: Mode, stage: int, number: int, micro: MicroBatch, score: LossFn
    ) -> tuple[Metrics, _InFlight]:
        model = self._model
        stages = self._stages
        message = (
            self._channel.receive(stage, stage - 1, ("F", number))
            if stage
            else StageMessage.pack({})
        )
        inputs = message.tensors_requiring_grad()
        received = message.unpack()
        with (
            model.gradients.forward_pass(f"{mode} {stage}"),
            self.keyed_randomness(mode, micro.positions),
        ):
            self._rewind(stage, micro)
            batch, context = self.prepare_batch(step, mode, micro)
            named = (
                {"context": context}
                if batch is None
                else self._named(*self.inputs.from_batch(batch, context))
            )
            with self.autocast():
                output = model.module(_StageCall(stages.run, model.module, stage, received, named))
                if stage == stages.last:
                    self._refuse_split_output()
                    metrics, root = score(ForwardResult(output, batch, context, micro))
                    return metrics, _InFlight(inputs, [] if root is None else [root])
        self._channel.send(stage + 1, ("F", number), message := StageMessage.pack(output))
        return {}, _InFlight(inputs, message.tensors_requiring_grad())

    def _stage_backward(self, action: PipelineAction, flight: _InFlight, factor: Tensor) -> None:
        _, stage, number = action
        if stage == self._stages.last:
            gradients = [factor.to(flight.outputs[0].dtype)]
        else:
            gradients = self._channel.receive(stage, stage + 1, ("B", number)).unpack()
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
            self._channel.send(
                stage - 1, ("B", number), StageMessage.pack([x.grad for x in flight.inputs])
            )

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = self.inputs.by_name(args, kwargs)
        if new := [
            n
            for n, value in named.items()
            if value is not None and n not in self._stages.traced_arguments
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
            for stage in stages.local_stages:
                received = self._channel.receive(stage, stage - 1, "call").unpack() if stage else {}
                output = stages.run(self._model.module, stage, received, named)
                if stage == stages.last:
                    result = map_tensors(Tensor.cpu, output)
                else:
                    self._channel.send(stage + 1, "call", StageMessage.pack(output))
        self._channel.flush()
        result = objects.broadcast_object(
            result, self._group, stages.owners[-1], "The model's output"
        )
        return map_tensors(lambda tensor: tensor.to(self._device), result)
