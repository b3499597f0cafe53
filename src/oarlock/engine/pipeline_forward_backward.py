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
    """The inputs and outputs of a stage's forward pass, kept for its backward pass."""

    inputs: list[Tensor]
    outputs: list[Tensor]


class _StageCall(functools.partial[Any]):
    """A call of one stage, which is made as `model(stage_call)`.

    `_call_model` recognizes it and runs it. Going through the model's `__call__` makes the hooks on
    the model's root module run.
    """


class PipelineForwardBackward(ForwardBackward):
    """Runs micro-batches through a model that is cut into pipeline stages.

    It also replaces the model's `forward`, so that users can call the model as if it were whole.
    `passes` is the number of micro-batches in a training step.
    """

    def __init__(
        self,
        model: ParallelModel,
        mesh: Mesh,
        settings: Settings,
        total_steps: Callable[[], int],
        passes: int,
    ) -> None:
        super().__init__(model, {}, settings.seed, total_steps)
        assert model.stages is not None
        self._stages = model.stages
        self._channel = P2PChannel(mesh, model.stages.owners)
        self._host_group = mesh.new_host_group("pipeline")
        self._schedule = PipelineSchedule.from_settings(settings.pipeline, mesh.layout.pipeline)
        self._pipeline_rank = mesh.coordinates["pipeline"]
        self.set_passes(passes)
        vars(model.module)["forward"] = self._call_model

    def set_passes(self, passes: int) -> None:
        """Works out the schedule for training steps of this many micro-batches."""
        if passes != self.passes:
            self.passes = passes
            actions_by_rank = self._schedule.training_order(passes)
            self._receives = self._schedule.receives_by_action(actions_by_rank, self._pipeline_rank)
            self._final = self._find_final_gradients(actions_by_rank[self._pipeline_rank])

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
            used_later |= self._stages.tensors_of(model.module, action.stage)
        return final_names

    def train(
        self, step: int, micro_batches: list[MicroBatch], loss_scale: Tensor, loss_fn: LossFn
    ) -> Iterator[Metrics]:
        """Follows the training schedule, and yields each micro-batch's metrics on the last stage.

        An action's kind is `F` for forward or `B` for backward. Zero-bubble schedules split
        backward into `I`, for the gradients of the stage's inputs, and a later `W`, for those of
        its weights.
        """
        gradients = self._model.gradients
        in_flight: dict[tuple[int, int], _InFlight] = {}
        deferred: dict[tuple[int, int], PendingWeightGrads] = {}
        weight_grad_store = WeightGradStore()
        with contextlib.ExitStack() as stack:
            stack.enter_context(gradients.pipeline_step())
            if self._schedule.defers_weights:
                stack.enter_context(weight_grad_store.deferring())
            for action in self._actions(self._receives):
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
                        self._stage_backward(action, in_flight.pop((stage, number)), loss_scale)
                    deferred[stage, number] = weight_grad_store.take()
                if kind in ("B", "W"):
                    pending = deferred.pop((stage, number))
                    if action in self._final:
                        compute = functools.partial(compute_weight_grads, pending)
                        gradients.finish_stage(self._final[action], compute)
                    compute_weight_grads(pending)
        self._channel.flush()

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
        if stage == 0:
            message = StageMessage.pack({})
        else:
            message = self._channel.receive(stage, stage - 1, ("F", number))
        inputs = message.tensors_requiring_grad()
        received = message.unpack()
        with (
            model.gradients.forward_pass(f"{mode} {stage}"),
            self.keyed_randomness(mode, micro.positions, is_dummy=not micro.size),
        ):
            self._replay_generators(stage, micro)
            batch, context = self.prepare_batch(step, mode, micro)
            if batch is None:  # This stage reads no data.
                arguments: dict[str, Any] = {"context": context}
            else:
                arguments = self._arguments_by_name(*self.inputs.from_batch(batch, context))
            with self.autocast():
                call = _StageCall(stages.run, model.module, stage, received, arguments)
                with self.around_model(mode, micro):
                    output = model.module(call)
                if stage == stages.last:
                    self._refuse_sharded_output()
                    metrics, loss = loss_fn(ForwardResult(output, batch, context, micro))
                    return metrics, _InFlight(inputs, [] if loss is None else [loss])
        message = StageMessage.pack(output)
        self._channel.send(stage + 1, ("F", number), message)
        return {}, _InFlight(inputs, message.tensors_requiring_grad())

    def _stage_backward(
        self, action: PipelineAction, forward: _InFlight, loss_scale: Tensor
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
        final_names = set() if self._schedule.defers_weights else self._final.get(action, set())
        with self._model.gradients.last_backward(roots, final_names):
            if roots:
                torch.autograd.backward(roots, root_gradients)
        if stage > 0:
            message = StageMessage.pack([tensor.grad for tensor in forward.inputs])
            self._channel.send(stage - 1, ("B", number), message)

    def _arguments_by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Names the arguments of `forward`, and refuses any that the traced call did not have."""
        arguments = self.inputs.by_name(args, kwargs)
        for name, value in arguments.items():
            if value is not None and name not in self._stages.traced_arguments:
                raise InputError(
                    f"mesh.pipeline: forward is given '{name}', which it did not have in the first "
                    "training batch. A pipeline follows the calls that it made for that batch."
                )
        return arguments

    def _call_model(self, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the model's `forward`.

        Given a `_StageCall`, it runs that one stage. Any other call, such as the user's `model(x)`,
        runs all stages without gradients. All ranks must make such a call together, and all get the
        output.
        """
        if args and isinstance(args[0], _StageCall):
            return args[0]()
        stages = self._stages
        arguments = self._arguments_by_name(args, kwargs)
        result = None
        with torch.no_grad():
            for stage in stages.local_stages:
                received = self._channel.receive(stage, stage - 1, "call").unpack() if stage else {}
                output = stages.run(self._model.module, stage, received, arguments)
                if stage == stages.last:
                    result = map_tensors(Tensor.cpu, output)
                else:
                    self._channel.send(stage + 1, "call", StageMessage.pack(output))
        self._channel.flush()
        last_rank = stages.owners[-1]
        result = objects.broadcast_object(result, self._host_group, last_rank, "The model's output")
        return map_tensors(lambda tensor: tensor.to(self._device), result)
