"""The pipeline runtime: runs a step's micro-batches through this rank's stages.

The schedule (`parallel.pipeline.schedules`) gives each rank a list of actions, each of which is one
pass of one stage on one micro-batch. A stage sends its activations on at the end of
`_stage_forward`, and their gradients back at the end of `_stage_backward`, through the `P2PChannel`
of `parallel.pipeline.p2p`.

PyTorch's `PipelineStage` is not used, because it fixes the shapes of the first micro-batch and
makes an extra forward pass to learn them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock import compat
from oarlock.data.loader import MicroBatch
from oarlock.data.transfer import map_tensors
from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.model import ParallelModel
from oarlock.engine.forward_backward import ForwardBackward, ForwardResult, LossFn, Metrics
from oarlock.parallel.pipeline.p2p import P2PChannel, StageMessage
from oarlock.parallel.pipeline.schedules import PipelineAction, PipelineSchedule, StageTransfer
from oarlock.parallel.pipeline.stage_pass import Handover, StagePass
from oarlock.parallel.pipeline.staged_forward import StagedForward
from oarlock.parallel.pipeline.weight_grads import (
    PendingWeightGrads,
    WeightGradStore,
    compute_weight_grads,
)
from oarlock.random.context import Mode
from oarlock.random.seeds import derive_key, seed_python_and_numpy
from oarlock.settings import Settings


class _InFlight(NamedTuple):
    """The inputs and outputs of a stage's forward pass, kept for its backward pass."""

    inputs: list[Tensor]
    outputs: list[Tensor]


class TrainingOrder(NamedTuple):
    """This rank's actions with the receives before each, and what `_find_final_gradients` gives."""

    receives: dict[PipelineAction, list[StageTransfer]]
    final: dict[PipelineAction, Set[str]]


class PipelineForwardBackward(ForwardBackward):
    """Runs micro-batches through a model that is cut into pipeline stages."""

    def __init__(
        self,
        model: ParallelModel,
        companions: Mapping[str, Any],
        mesh: Mesh,
        settings: Settings,
        total_steps: Callable[[], int],
    ) -> None:
        super().__init__(model, companions, settings.seed, total_steps)
        assert model.stages is not None
        self._stages = model.stages
        self._channel = P2PChannel(mesh, model.stages.owners)
        self._staged = StagedForward(model.module, model.stages, model.scope, self._channel, mesh)
        self._is_keyed = settings.layout_independent
        self._sends_arguments = not all(map(model.stages.needs_batch, model.stages.owners))
        self._schedule = PipelineSchedule.from_settings(settings.pipeline, mesh.layout.pipeline)
        self._pipeline_rank = mesh.coordinates["pipeline"]
        self._orders: dict[int, TrainingOrder] = {}

    def _training_order(self, passes: int) -> TrainingOrder:
        """Works out the schedule for a training step of this many micro-batches."""
        if passes not in self._orders:
            actions_by_rank = self._schedule.training_order(passes)
            receives = self._schedule.receives_by_action(actions_by_rank, self._pipeline_rank)
            final = self._find_final_gradients(actions_by_rank[self._pipeline_rank])
            self._orders[passes] = TrainingOrder(receives, final)
        return self._orders[passes]

    def accepts(self, passes: int) -> bool:
        """Returns whether the schedule can run a training step of this many micro-batches."""
        return self._schedule.accepts(passes)

    def _find_final_gradients(
        self, actions: list[PipelineAction]
    ) -> dict[PipelineAction, Set[str]]:
        """Maps each stage's last action to the parameters that no later action on this rank uses.

        Their gradients are final after that action, so their sum over the ranks can start early.
        """
        model = self._model
        last_actions = {action.stage: action for action in actions}
        final_names: dict[PipelineAction, Set[str]] = {}
        used_later: set[Tensor] = set()
        for action in sorted(last_actions.values(), key=actions.index, reverse=True):
            final_names[action] = {
                name
                for name, parameter in model.dense_parameters.items()
                if parameter not in used_later
            }
            used_later |= self._stages.tensors_of(action.stage)
        return final_names

    def train(
        self, step: int, micro_batches: list[MicroBatch], loss_scale: Tensor, loss_fn: LossFn
    ) -> Iterator[Metrics]:
        """Follows the training schedule, and yields each micro-batch's metrics on the last stage.

        An action's kind is `F` for forward or `B` for backward. Zero-bubble schedules split
        backward into `I`, for the gradients of the stage's inputs, and a later `W`, for those of
        its weights.
        """
        receives, final = self._training_order(len(micro_batches))
        gradients = self._model.gradients
        in_flight: dict[tuple[int, int], _InFlight] = {}
        deferred: dict[tuple[int, int], PendingWeightGrads] = {}
        weight_grad_store = WeightGradStore()
        with contextlib.ExitStack() as stack:
            stack.enter_context(gradients.pipeline_step())
            if self._schedule.defers_weights:
                stack.enter_context(weight_grad_store.deferring())
            for action in self._actions(receives):
                kind, stage, number = action
                micro = micro_batches[number]
                if kind == "F":
                    metrics, in_flight[stage, number] = self._stage_forward(
                        step, "train", stage, number, micro, loss_fn
                    )
                    if metrics:
                        yield metrics
                if kind in ("B", "I"):
                    with self.keyed_randomness("train", micro.positions):
                        forward = in_flight.pop((stage, number))
                        self._stage_backward(action, forward, loss_scale, final.get(action, set()))
                    deferred[stage, number] = weight_grad_store.take()
                if kind in ("B", "W"):
                    pending = deferred.pop((stage, number))
                    if action in final:
                        compute = functools.partial(compute_weight_grads, pending)
                        gradients.finish_stage(final[action], compute)
                    compute_weight_grads(pending)
        self._channel.flush()
        self._model.gradients.check_memory()

    def forward(
        self, step: int, mode: Mode, micro_batches: list[MicroBatch], loss_fn: LossFn
    ) -> Iterator[Metrics]:
        """Runs only the forward passes. The metrics are empty on all stages but the last."""
        needed = list(filter(self._needs_forward, micro_batches))
        actions_by_rank = self._schedule.evaluation_order(len(needed))
        receives = self._schedule.receives_by_action(actions_by_rank, self._pipeline_rank)
        for _, stage, number in self._actions(receives):
            yield self._stage_forward(step, mode, stage, number, needed[number], loss_fn)[0]
        self._channel.flush()
        self._model.gradients.check_memory()

    def _actions(
        self, receives: dict[PipelineAction, list[StageTransfer]]
    ) -> Iterator[PipelineAction]:
        """Yields this rank's actions in order, each after posting the receives that precede it."""
        for action, transfers in receives.items():
            for transfer in transfers:
                self._channel.start_receive(*transfer)
            yield action

    def _stage_forward(
        self, step: int, mode: Mode, stage: int, number: int, micro: MicroBatch, loss_fn: LossFn
    ) -> tuple[Metrics, _InFlight]:
        """Receives a stage's inputs and runs it, then sends its outputs on or computes the loss."""
        model = self._model
        stages = self._stages
        received = None
        packed_arguments = None
        inputs = []
        if stage > 0:
            message = self._channel.receive(stage, stage - 1, ("F", number))
            inputs = message.tensors_requiring_grad()
            packed_arguments, *fields = message.unpack(model.split.axes if model.split else ())
            received = Handover(*fields)
        with (
            model.gradients.forward_pass(f"{mode} {stage}"),
            self.keyed_randomness(mode, micro.positions, is_dummy=not micro.size),
            contextlib.closing(StagePass(stages, stage, received, model.scope.frame)) as stage_pass,
        ):
            self._replay_generators(stage, micro)
            if model.scope.observer is not None:
                model.scope.observer.begin_stage()
            if not self._is_keyed:  # A draw in `forward` has to be the same on every stage.
                seed_python_and_numpy(derive_key(self._keys[mode], step, micro.start))
            batch, context = self.prepare_batch(step, mode, micro)
            if batch is None:  # This rank reads no data.
                args, kwargs = self._staged.unpack_arguments(packed_arguments, context)
            else:
                batch = map_tensors(self._copy_if_shared, batch)
                args, kwargs = self.inputs.from_batch(batch, context)
            if stage == 0 and self._sends_arguments:
                packed_arguments = self._staged.pack_arguments(args, kwargs, context)
            with self.autocast():
                with self.around_model(mode, micro):
                    output, handover = self._staged.run_stage(stage_pass, args, kwargs)
                if handover is None:
                    with self._staged.refusing_calls():
                        metrics, loss = loss_fn(ForwardResult(output, batch, context, micro))
                    return metrics, _InFlight(inputs, [] if loss is None else [loss])
        message = StageMessage.pack([packed_arguments, *handover])
        self._channel.send(stage + 1, ("F", number), message)
        return {}, _InFlight(inputs, message.tensors_requiring_grad())

    def _copy_if_shared(self, field: Tensor) -> Tensor:
        """Copies a field of the batch if a write by `forward` could reach another pass."""
        is_shared = len(self._stages.local_stages) > 1 or compat.is_view(field)
        return field.clone() if is_shared else field

    def _stage_backward(
        self, action: PipelineAction, forward: _InFlight, loss_scale: Tensor, final: Set[str]
    ) -> None:
        """Receives the gradients of a stage's outputs, and sends back those of its inputs."""
        _, stage, number = action
        if stage == self._stages.last:
            output_gradients = [loss_scale.to(forward.outputs[0].dtype)]
        else:
            output_gradients = self._channel.receive(stage, stage + 1, ("B", number)).unpack()
        roots = []
        root_gradients = []
        for output, gradient in zip(forward.outputs, output_gradients, strict=True):
            if gradient is not None:
                roots.append(output)
                root_gradients.append(gradient)
        # A zero-bubble schedule computes the weights' gradients after this pass, so none is final
        # yet.
        final_names = set() if self._schedule.defers_weights else final
        with self._model.gradients.last_backward(roots, final_names):
            if roots:
                torch.autograd.backward(roots, root_gradients)
        if stage > 0:
            message = StageMessage.pack([tensor.grad for tensor in forward.inputs])
            self._channel.send(stage - 1, ("B", number), message)
