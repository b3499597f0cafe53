"""Pipeline schedules: the order in which each rank runs the passes of its stages.

GPipe and 1F1B, which have one stage a rank, are written out here. The schedules with several stages
a rank take their order from `torch.distributed.pipelining`. A schedule is only lists of actions,
and the engine carries them out.
"""

import collections
from dataclasses import dataclass
from typing import Literal, NamedTuple

from oarlock import compat
from oarlock.errors import InputError
from oarlock.settings import schema

# The class in torch.distributed.pipelining for each schedule that has several stages a rank.
_TORCH_SCHEDULES = {
    "interleaved_1f1b": "ScheduleInterleaved1F1B",
    "looped_bfs": "ScheduleLoopedBFS",
    "interleaved_zero_bubble": "ScheduleInterleavedZeroBubble",
    "zbv": "ScheduleZBVZeroBubble",
    "dualpipev": "ScheduleDualPipeV",
}
# In these, the stages go down the ranks and back up, so the first rank also has the last stage.
_V_SHAPED = ("zbv", "dualpipev")


class PipelineAction(NamedTuple):
    """One pass of one stage over one micro-batch.

    Attributes:
        kind: "F" is the forward pass, and "B" the backward pass. Zero-bubble schedules may split
            the latter into "I", for the gradients of the inputs, and "W", for those of the weights.
        stage: The number of the stage.
        micro: The number of the micro-batch.
    """

    kind: Literal["F", "B", "I", "W"]
    stage: int
    micro: int


class StageTransfer(NamedTuple):
    """A message that a stage needs from its neighbour.

    Attributes:
        stage: The stage that receives the message.
        source: The stage that sends it.
        label: "F" for activations or "B" for gradients, and the number of the micro-batch.
    """

    stage: int
    source: int
    label: tuple[str, int]


@dataclass(frozen=True)
class PipelineSchedule:
    """A schedule for a pipeline of `ranks` ranks, each of which has `per_rank` stages."""

    name: str
    ranks: int
    per_rank: int

    @classmethod
    def from_settings(cls, settings: schema.PipelineConfig, ranks: int) -> "PipelineSchedule":
        """Returns the schedule that the settings name, after checking `stages_per_rank`."""
        name = settings.schedule
        default = 2 if name in _TORCH_SCHEDULES else 1
        per_rank = settings.stages_per_rank or default
        takes_any_number = name in _TORCH_SCHEDULES and name not in _V_SHAPED
        if per_rank != default and not takes_any_number:
            raise InputError(
                f"pipeline.stages_per_rank: {name} has {default}, not {per_rank}. "
                "interleaved_1f1b, looped_bfs and interleaved_zero_bubble take any number."
            )
        return cls(name, ranks, per_rank)

    @property
    def owners(self) -> list[int]:
        """The pipeline rank of each stage."""
        ranks = list(range(self.ranks))
        if self.name in _V_SHAPED:
            return ranks + ranks[::-1]
        return ranks * self.per_rank

    @property
    def defers_weights(self) -> bool:
        """Whether the gradients of weights are computed later than those of the inputs."""
        return self.name in (*_V_SHAPED, "interleaved_zero_bubble")

    def accepts(self, micro_batches: int) -> bool:
        """Returns whether the schedule can run a step of this many micro-batches."""
        if self.name == "dualpipev":
            return micro_batches >= 2 * self.ranks
        if self.name.startswith("interleaved"):
            # The micro-batches go through the ranks in rounds of equal size.
            rounds = max(1, micro_batches // self.ranks)
            return micro_batches % rounds == 0
        return True

    def choose_micro_batches(self, least: int | None, most: int) -> int | None:
        """Returns a number of micro-batches, up to `most`, that the schedule accepts, or None.

        Given `least`, it is the lowest such number that is at least `least`. Otherwise it is the
        highest such number up to four times `ranks`, which is enough to keep the ranks busy.
        """
        counts = range(least, most + 1) if least else range(min(4 * self.ranks, most), 0, -1)
        return next(filter(self.accepts, counts), None)

    def training_order(self, count: int) -> list[list[PipelineAction]]:
        """Returns each rank's actions, for a training step of `count` micro-batches."""
        if self.name not in _TORCH_SCHEDULES:
            return [self._single_stage_order(rank, count) for rank in range(self.ranks)]
        order = compat.pipeline_order(_TORCH_SCHEDULES[self.name], self.ranks, self.per_rank, count)
        return [[PipelineAction(*action) for action in order[rank]] for rank in range(self.ranks)]

    def _single_stage_order(self, rank: int, count: int) -> list[PipelineAction]:
        """Returns one rank's actions under GPipe or 1F1B.

        The rank runs some forward passes first, and then alternates backward and forward ones.
        GPipe runs all of its forward passes first.
        """
        warmup = count if self.name == "gpipe" else min(self.ranks - rank, count)
        actions = [PipelineAction("F", rank, micro) for micro in range(warmup)]
        for micro in range(count):
            actions.append(PipelineAction("B", rank, micro))
            if micro + warmup < count:
                actions.append(PipelineAction("F", rank, micro + warmup))
        return actions

    def evaluation_order(self, count: int) -> list[list[PipelineAction]]:
        """Returns each rank's actions, for forward passes alone over `count` micro-batches."""
        orders: list[list[PipelineAction]] = [[] for _ in range(self.ranks)]
        for stage, owner in enumerate(self.owners):
            orders[owner] += [PipelineAction("F", stage, micro) for micro in range(count)]
        return orders

    def receives_by_action(
        self, orders: list[list[PipelineAction]], rank: int
    ) -> dict[PipelineAction, list[StageTransfer]]:
        """Returns a rank's actions in order, each with the receives to start before it.

        `orders` has every rank's actions. Before each action, the rank starts to receive all the
        messages that will have been sent to it by then, assuming that all stages take equally long.
        So the messages travel while the rank computes.

        Receiving early also prevents a deadlock on GPUs. A send that nobody is receiving blocks
        anything that waits for the whole device, as tuning or loading a kernel does. Two ranks with
        such sends could then wait for each other.
        """
        owners = self.owners
        start_times, send_times = _simulate(orders, len(owners))
        incoming = [transfer for transfer in send_times if owners[transfer.stage] == rank]
        due = collections.deque(sorted(incoming, key=send_times.__getitem__))
        receives: dict[PipelineAction, list[StageTransfer]] = {}
        for action in orders[rank]:
            receives[action] = []
            while due and send_times[due[0]] <= start_times[action]:
                receives[action].append(due.popleft())
        return receives


def _simulate(
    orders: list[list[PipelineAction]], stages: int
) -> tuple[dict[PipelineAction, int], dict[StageTransfer, int]]:
    """Returns when each action starts, and when each message is sent.

    A "B" action takes two units of time, and any other action takes one.
    """
    queues = [collections.deque(order) for order in orders]
    clocks = [0] * len(orders)
    start_times: dict[PipelineAction, int] = {}
    send_times: dict[StageTransfer, int] = {}
    while any(queues):
        for rank, queue in enumerate(queues):
            while queue:
                needed, sent = _transfers_of(queue[0], stages)
                if needed and needed not in send_times:
                    break
                action = queue.popleft()
                start_times[action] = max(clocks[rank], send_times[needed] if needed else 0)
                clocks[rank] = start_times[action] + (2 if action.kind == "B" else 1)
                if sent:
                    send_times[sent] = clocks[rank]
    return start_times, send_times


def _transfers_of(
    action: PipelineAction, stages: int
) -> tuple[StageTransfer | None, StageTransfer | None]:
    """Returns the message that an action needs, and the one that it sends. Either may be None."""
    kind, stage, micro = action
    if kind == "W":
        return None, None
    direction = 1 if kind == "F" else -1
    label = ("F" if kind == "F" else "B", micro)

    def transfer_to(target: int) -> StageTransfer | None:
        source = target - direction
        if 0 <= target < stages and 0 <= source < stages:
            return StageTransfer(target, source, label)
        return None

    return transfer_to(stage), transfer_to(stage + direction)
