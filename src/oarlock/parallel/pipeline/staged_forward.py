"""Takes the place of a pipelined model's `forward`, so that a call of the model runs stages.

The engine has it run one stage at a time. Any other call, such as the user's `model(x)`, runs the
whole pipeline without gradients. All ranks must make such a call together, and all get the output.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from oarlock import compat
from oarlock.distributed import objects
from oarlock.distributed.mesh import Mesh
from oarlock.errors import InputError, LayoutMismatch
from oarlock.parallel.effects import Snapshot
from oarlock.parallel.pipeline.p2p import P2PChannel, StageMessage
from oarlock.parallel.pipeline.stage_pass import Handover, StagePass
from oarlock.parallel.pipeline.stages import PipelineStages
from oarlock.parallel.pipeline.stand_ins import StandIn
from oarlock.parallel.pipeline.tape import Tape
from oarlock.random.keys import RngScope
from oarlock.split.state import state

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class StagedForward:
    """The `forward` of a model that is cut into stages. All ranks construct it together."""

    is_pipelined = True
    """Tells generation to do without a cache, which each call would send to every rank."""

    def __init__(
        self,
        module: nn.Module,
        stages: PipelineStages,
        scope: RngScope,
        channel: P2PChannel,
        mesh: Mesh,
    ) -> None:
        self.__signature__ = inspect.signature(module.forward)
        self._module = module
        self._stages = stages
        self._scope = scope
        self._channel = channel
        self._device = mesh.device
        self._host_group = mesh.new_host_group("pipeline")
        self._next_pass: StagePass | None = None
        self._handover: Handover | None = None
        self._is_in_forward = False
        self._is_in_task = False
        stages.prepare_for_passes(scope.paths)
        vars(module)["forward"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the stage that `run_stage` has been given, or else the whole pipeline."""
        if self._is_in_forward:  # The model calls itself.
            return self._stages.call_forward(args, kwargs)
        if self._is_in_task:
            raise InputError(
                "mesh.pipeline: the task calls the model, but only the last stage runs the task. "
                "Make that call in the model's own forward, or call a companion."
            )
        if self._next_pass is None:
            return self._run_all_stages(args, kwargs)
        output, self._handover = self._run(self._next_pass, args, kwargs)
        return output if self._handover is None else self._handover.tensors

    def _run(
        self, stage_pass: StagePass, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Handover | None]:
        self._is_in_forward = True
        try:
            return stage_pass.run(functools.partial(self._stages.call_forward, args, kwargs))
        finally:
            self._is_in_forward = False

    def run_stage(
        self, stage_pass: StagePass, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Handover | None]:
        """Returns what `StagePass.run` does.

        It goes through a call of the model, so that FSDP's hooks on the root see the tensors that
        leave the stage.
        """
        self._next_pass = stage_pass
        try:
            output = self._module(*args, **kwargs)
            if self._handover is None:
                return output, None
            return None, self._handover._replace(tensors=output)
        finally:
            self._next_pass = None
            self._handover = None

    @contextlib.contextmanager
    def refusing_calls(self) -> Iterator[None]:
        """Wraps the task, whose call of the model would wait for the other stages for ever."""
        self._is_in_task = True
        try:
            yield
        finally:
            self._is_in_task = False

    # A rank that reads no data gets only the shapes of the arguments.

    def pack_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any], context: object) -> Any:
        """Returns a description of the arguments of `forward`, without their tensors."""
        tape = self._stages.new_tape()
        tape.add_record("", "the batch", (args, kwargs), Snapshot(_root_for(context), {}))
        return tape.to_data()

    def unpack_arguments(self, packed: Any, context: object) -> _Arguments:
        """Returns the arguments that `pack_arguments` has described, with stand-ins."""
        tape = Tape(self._stages.model.modules, self._device, _refuse_use_of_batch)
        tape.load(packed, {})
        return tape.replay("", _root_for(context))

    # A call by the user.

    @torch.no_grad()
    def _run_all_stages(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns the model's output, and leaves an argument such as a cache as `forward` does."""
        stages = self._stages
        frame = self._scope.frame
        roots = {"args": args, "kwargs": kwargs}
        before = Snapshot(roots, {})
        versions = list(map(compat.version_of, before.tensors))
        draws = frame.counts_of(stages.shared_sites) if frame else []
        result = None
        for stage in stages.local_stages:
            if versions != list(map(compat.version_of, before.tensors)):
                raise LayoutMismatch(
                    "mesh.pipeline: forward writes to a tensor that it is given, and this rank "
                    "would do so once for each of its stages. Use pipeline.schedule=1f1b."
                )
            if frame:
                frame.set_counts(stages.shared_sites, draws)
            if self._scope.observer is not None:
                self._scope.observer.begin_stage()
            received = None
            if stage > 0:
                received = Handover(
                    *self._channel.receive(stage, stage - 1, "call").unpack(state.axes)
                )
            stage_pass = StagePass(stages, stage, received, frame, sends_all=True)
            with contextlib.closing(stage_pass):
                output, handover = self._run(stage_pass, args, kwargs)
                if handover is None:
                    result = self._pack_result(output, before, versions)
                else:
                    self._channel.send(stage + 1, "call", StageMessage.pack(list(handover)))
            before.restore()
        self._channel.flush()
        result = objects.broadcast_object(
            result, self._host_group, stages.owners[-1], "The model's output"
        )
        assert result is not None
        data, numbers, tensors, draws = result
        if frame:
            frame.set_counts(stages.shared_sites, draws)
        tape = stages.new_tape()
        tape.load(data, {})
        values = {
            number: tensor if tape.specs[number].is_on_host else tensor.to(self._device)
            for number, tensor in zip(numbers, tensors, strict=True)
        }
        tape.load(data, values)
        return tape.replay("", roots)

    def _pack_result(self, output: Any, before: Snapshot, versions: list[int]) -> list[Any]:
        """Returns the output and the changes to the arguments, with their tensors on the host."""
        frame = self._scope.frame
        tensors = zip(before.tensors, versions, strict=True)
        written = [tensor for tensor, version in tensors if compat.version_of(tensor) != version]
        tape = self._stages.new_tape()
        tape.add_record("", "the model", output, before, written)
        values = {
            n: value.cpu() for n, value in tape.live_values() if not isinstance(value, StandIn)
        }
        draws = frame.counts_of(self._stages.shared_sites) if frame else []
        return [tape.to_data(), list(values), list(values.values()), draws]


def _root_for(context: object) -> dict[str, object]:
    return {} if context is None else {"context": context}


def _refuse_use_of_batch(_origin: str) -> NoReturn:
    raise LayoutMismatch(
        "mesh.pipeline: forward uses the batch on a stage that reads no data. In the first batch "
        "it only called the modules of plan.chain, and gave that stage's modules no field. Add "
        "plan.chain=[] to have every stage read the data.",
        "forward",
    )
