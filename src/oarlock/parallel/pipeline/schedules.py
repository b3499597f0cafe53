"""The order in which a rank works through its stages and the micro-batches."""

import collections
from dataclasses import dataclass
from typing import Literal, NamedTuple

from oarlock import compat
from oarlock.errors import InputError
from oarlock.settings import schema

# These come from torch.distributed.pipelining.
_CLASSES = {
    "interleaved_1f1b": "ScheduleInterleaved1F1B",
    "looped_bfs": "ScheduleLoopedBFS",
    "interleaved_zero_bubble": "ScheduleInterleavedZeroBubble",
    "zbv": "ScheduleZBVZeroBubble",
    "dualpipev": "ScheduleDualPipeV",
}
_V_SHAPED = ("zbv", "dualpipev")


class PipelineAction(NamedTuple):
    kind: Literal["F", "B", "I", "W"]
    """Forward; backward; or backward to the inputs alone, and later to the weights."""
    stage: int
    micro: int


class StageTransfer(NamedTuple):
    """A message that one stage needs from its neighbour."""

    stage: int
    source: int
    label: tuple[str, int]


def _messages(
    action: PipelineAction, stages: int
) -> tuple[StageTransfer | None, StageTransfer | None]:
    """The one that the action needs, and the one that it sends."""
    kind, stage, micro = action
    way, label = (1, ("F", micro)) if kind == "F" else (-1, ("B", micro))

    def to(target: int) -> StageTransfer | None:
        exists = kind != "W" and 0 <= target < stages and 0 <= target - way < stages
        return StageTransfer(target, target - way, label) if exists else None

    return to(stage), to(stage + way)


@dataclass(frozen=True)
class PipelineSchedule:
    name: str
    ranks: int
    per_rank: int

    @classmethod
    def from_settings(cls, settings: schema.PipelineConfig, ranks: int) -> "PipelineSchedule":
        name = settings.schedule
        usual = 2 if name in _CLASSES else 1
        per_rank = settings.stages_per_rank or usual
        if per_rank != usual and (name in _V_SHAPED or usual == 1):
            raise InputError(
                f"pipeline.stages_per_rank: {name} has {usual}, not {per_rank}. "
                "interleaved_1f1b, looped_bfs and interleaved_zero_bubble take any number."
            )
        return cls(name, ranks, per_rank)

    @property
    def owners(self) -> list[int]:
        """The rank of each stage."""
        there = list(range(self.ranks))
        return there + there[::-1] if self.name in _V_SHAPED else there * self.per_rank

    @property
    def defers_weights(self) -> bool:
        return self.name in (*_V_SHAPED, "interleaved_zero_bubble")

    def accepts(self, micro_batches: int) -> bool:
        if self.name == "dualpipev":
            return micro_batches >= 2 * self.ranks
        if self.name.startswith("interleaved"):  # They go round in groups of equal size.
            return micro_batches % max(1, micro_batches // self.ranks) == 0
        return True

    def choose_micro_batches(self, least: int | None, most: int) -> int | None:
        """The fewest that are enough, or with no `least` as many as keep the ranks busy."""
        counts = range(least, most + 1) if least else range(min(4 * self.ranks, most), 0, -1)
        return next(filter(self.accepts, counts), None)

    def training_order(self, count: int) -> list[list[PipelineAction]]:
        """Each rank's actions, for this many micro-batches."""
        if self.name not in _CLASSES:
            return [self._of_one_stage(rank, count) for rank in range(self.ranks)]
        order = compat.pipeline_order(_CLASSES[self.name], self.ranks, self.per_rank, count)
        return [[PipelineAction(*action) for action in order[rank]] for rank in range(self.ranks)]

    def evaluation_order(self, count: int) -> list[list[PipelineAction]]:
        orders: list[list[PipelineAction]] = [[] for _ in range(self.ranks)]
        for stage, owner in enumerate(self.owners):
            orders[owner] += [PipelineAction("F", stage, micro) for micro in range(count)]
        return orders

    def receives_by_action(
        self, orders: list[list[PipelineAction]], rank: int
    ) -> dict[PipelineAction, list[StageTransfer]]:
        """Before each of the rank's actions, what has been sent to it by then, if stages are even.

        It starts to receive these at once, so they travel while it computes. And on a GPU, a send
        that nobody receives yet would block whatever waits for the whole device, as tuning or
        loading a kernel does: two ranks could then wait for each other.
        """
        owners = self.owners
        queues = [collections.deque(order) for order in orders]
        clocks = [0] * self.ranks
        starts = dict[PipelineAction, int]()
        sent = dict[StageTransfer, int]()
        while any(queues):
            for place, queue in enumerate(queues):
                while queue:
                    needed, made = _messages(queue[0], len(owners))
                    if needed and needed not in sent:
                        break
                    action = queue.popleft()
                    starts[action] = max(clocks[place], sent[needed] if needed else 0)
                    clocks[place] = starts[action] + 1 + (action.kind == "B")
                    sent |= {made: clocks[place]} if made else {}
        mine = [delivery for delivery in sent if owners[delivery.stage] == rank]
        due = collections.deque(sorted(mine, key=sent.__getitem__))
        before: dict[PipelineAction, list[StageTransfer]] = {action: [] for action in orders[rank]}
        for action, deliveries in before.items():
            while due and sent[due[0]] <= starts[action]:
                deliveries.append(due.popleft())
        return before

    def _of_one_stage(self, rank: int, count: int) -> list[PipelineAction]:
        ahead = count if self.name == "gpipe" else min(self.ranks - rank, count)
        actions = [PipelineAction("F", rank, micro) for micro in range(ahead)]
        for micro in range(count):
            actions.append(PipelineAction("B", rank, micro))
            actions += [PipelineAction("F", rank, micro + ahead)] if micro + ahead < count else []
        return actions
