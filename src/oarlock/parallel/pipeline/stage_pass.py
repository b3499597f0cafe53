"""Runs one stage of the model's `forward` on one micro-batch.

The stage replays the tape of the earlier stages, runs its own part for real, and ends when
`forward` calls a link of a later stage. What it then sends on is a `Handover`.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from oarlock import compat
from oarlock.errors import LayoutMismatch
from oarlock.parallel import effects
from oarlock.parallel.effects import Snapshot
from oarlock.parallel.pipeline.interception import Call, Interceptor, tensors_in
from oarlock.parallel.pipeline.stages import PipelineStages
from oarlock.parallel.pipeline.stand_ins import StandIn
from oarlock.parallel.pipeline.tape import other_path_error
from oarlock.random.frames import KeyFrame

_END = "the end of forward"
# A stand-in could not follow these, which change the shape of a tensor in place.
_RESHAPES_IN_PLACE = frozenset(
    {"squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "resize_", "set_"}
)


class Handover(NamedTuple):
    """What a stage sends to the next one. All but its `tensors` is plain data.

    Attributes:
        stage: The stage that is to go on. Any stage before that one only passes the handover on.
        next_call: The link at which `forward` has stopped, or "the end of forward".
        tape: The calls so far.
        numbers: The number on the tape of each of the `tensors`.
        tensors: The values that later stages need.
        aliases: The numbers of those values that share their memory with another.
        draws: How many random draws the modules that several stages run have made.
    """

    stage: int
    next_call: str
    tape: list[Any]
    numbers: list[int]
    tensors: list[Tensor]
    aliases: list[int]
    draws: list[Any]


class _StageEnd(BaseException):
    """Leaves `forward`. It is no `Exception`, which the model's own code might catch."""

    def __init__(self, handover: Handover) -> None:
        self.handover = handover


class StagePass(Interceptor):
    """One call of `forward` for one stage. Call `close` once the task has seen the output.

    Args:
        stages: The pipeline's stages.
        stage: The stage to run.
        received: What the stage before has sent. The first stage has None.
        frame: The source of the pass's random keys, if its draws are keyed.
        sends_all: Whether to send every value that is still referred to, and not only those that
            the trace has shown later stages to need.
    """

    def __init__(
        self,
        stages: PipelineStages,
        stage: int,
        received: Handover | None,
        frame: KeyFrame | None,
        sends_all: bool = False,
    ) -> None:
        super().__init__(stages.model, stages.new_tape())
        self._stages = stages
        self._stage = stage
        self._received = received
        self._frame = frame
        self._sends_all = sends_all
        self._has_begun = received is None
        self._roots = stages.lasting_roots(stage) if stage < stages.last else {}
        self._at_start = Snapshot({}, self._roots)
        self._aliases: list[tuple[int, Tensor, int]] = []  # Each has its number and its version.

    def run(self, forward: Callable[[], Any]) -> tuple[Any, Handover | None]:
        """Returns the model's output and None on the last stage, or else None and a handover."""
        received = self._received
        if received is not None and received.stage > self._stage:
            return None, received
        if received is not None:
            values = dict(zip(received.numbers, received.tensors, strict=True))
            self.tape.load(received.tape, values)
            self._aliases = [(n, values[n], compat.version_of(values[n])) for n in received.aliases]
        open_sites = len(self._frame.site_stack) if self._frame else 0
        with self._stages.around_forward():
            self.tape.state = self._stages.buffer_ids()
            try:
                with self.active():
                    output = forward()
            except _StageEnd as end:
                if self._frame:  # The hooks that would have left these sites have not run.
                    del self._frame.site_stack[open_sites:]
                return None, end.handover
        self._begin(_END)
        if self._stage < self._stages.last:
            return None, self._hand_over(self._stages.last, _END, tensors_in([output]))
        self._check_aliases()
        return output, None

    def close(self) -> None:
        """Takes the earlier stages' results out of the model's attributes again."""
        self.tape.close()

    def call_link(self, call: Call) -> Any:
        """Skips a link of an earlier stage, runs one of this stage, or ends the stage."""
        if self.tape.is_replaying:
            return self.replay_link(call)
        self._begin(call.name)
        stage = self._stages.stage_for(call.name, self._stage)
        if stage > self._stage:
            # If a link has been left out, an older value may have taken the place of its result.
            self._sends_all |= not self._stages.has_traced(self.previous_call, self.latest_call)
            raise _StageEnd(self._hand_over(stage, call.name, call.tensors()))
        if stage < self._stages.last:
            return self.record_link(call)
        self.watches_operations = False  # No later stage will replay them.
        return call.run()

    def call_operation(self, call: Call) -> Any:
        """Skips an operation of an earlier stage, or runs one of this stage."""
        if self.tape.is_replaying:
            return self.tape.replay(call.name, call.roots)
        self._begin(call.name)
        if call.name in _RESHAPES_IN_PLACE:
            raise LayoutMismatch(
                f"mesh.pipeline: forward calls {call.name} after {self.latest_call or 'its start'}"
                ", and later stages cannot follow a change of shape in place. Assign the result of "
                "the method that makes a new tensor.",
                "forward",
            )
        return self.record_operation(call)

    def _begin(self, reached: str) -> None:
        """Checks that the replay has ended where the earlier stage did, if it has just ended."""
        if self._has_begun:
            return
        assert self._received is not None
        expected = self.tape.next_name if self.tape.is_replaying else self._received.next_call
        if self.tape.is_replaying or reached != expected:
            raise other_path_error(reached, expected)
        self._has_begun = True
        if self._frame:
            self._frame.set_counts(self._stages.shared_sites, self._received.draws)

    def _hand_over(self, stage: int, next_call: str, arguments: Iterable[Tensor]) -> Handover:
        """Returns the handover to a stage, which will begin with a call of these arguments."""
        self._check_aliases()
        tape = self.tape
        given = set(map(id, arguments))
        values = {
            number: tensor
            for number, tensor in tape.live_values()
            if not isinstance(tensor, StandIn)
            and (
                self._sends_all
                or id(tensor) in given
                or self._stages.may_need(stage, tape.specs[number])
            )
        }
        bases = {number: compat.base_of(tensor) for number, tensor in values.items()}
        sharers = Counter(map(id, bases.values()))
        aliases = {number for number, base in bases.items() if sharers[id(base)] > 1}
        aliases.update(number for number, _, _ in self._aliases if number in values)
        self._take_back_collected(stage)
        draws = self._frame.counts_of(self._stages.shared_sites) if self._frame else []
        tensors = list(values.values())
        return Handover(stage, next_call, tape.to_data(), list(values), tensors, [*aliases], draws)

    def _take_back_collected(self, stage: int) -> None:
        """Removes from lasting lists the results that this pass has collected for later stages.

        The end of `forward`, or the task, would empty such a list, but this stage stops earlier.
        """

        def is_for_later(tensor: Tensor) -> bool:
            number = self.tape.number_of(tensor)
            if number is None:
                return False
            return tensor.requires_grad or self._stages.is_needed(stage, self.tape.specs[number])

        for place, kind, content in list(self._at_start.changes()):
            if kind == "extend":
                items = [item for item in content if any(map(is_for_later, tensors_in([item])))]
                with contextlib.suppress(LookupError):  # The list has been replaced since.
                    effects.remove_items(effects.find(self._roots, place), items)

    def _check_aliases(self) -> None:
        """Refuses a write to a value, if another value should have changed with it."""
        for number, tensor, version in self._aliases:
            if compat.version_of(tensor) != version:
                raise LayoutMismatch(
                    f"mesh.pipeline: stage {self._stage} writes in place to the result of "
                    f"{self.tape.specs[number].origin.rpartition(' ')[0]}, which shares its memory "
                    "with another tensor that crosses the cut. Clone one of them, or move the cut "
                    "with pipeline.cuts.",
                    "forward",
                )
