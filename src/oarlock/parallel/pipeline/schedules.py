"""The order in which a rank works through its stages and the micro-batches."""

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


class Action(NamedTuple):
    kind: Literal["F", "B", "I", "W"]
    """Forward; backward; or backward to the inputs alone, and later to the weights."""
    stage: int
    micro: int


@dataclass(frozen=True)
class Schedule:
    name: str
    ranks: int
    per_rank: int

    @classmethod
    def of(cls, settings: schema.Pipeline, ranks: int) -> "Schedule":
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

    def takes(self, micro_batches: int) -> bool:
        if self.name == "dualpipev":
            return micro_batches >= 2 * self.ranks
        if self.name.startswith("interleaved"):  # They go round in groups of equal size.
            return micro_batches % max(1, micro_batches // self.ranks) == 0
        return True

    def micro_batches(self, least: int | None, most: int) -> int | None:
        """The fewest that are enough, or with no `least` as many as keep the ranks busy."""
        counts = range(least, most + 1) if least else range(min(4 * self.ranks, most), 0, -1)
        return next(filter(self.takes, counts), None)

    def actions(self, rank: int, count: int) -> list[Action]:
        if self.name in _CLASSES:
            order = compat.pipeline_order(_CLASSES[self.name], self.ranks, self.per_rank, count)
            return [Action(*action) for action in order[rank]]
        ahead = count if self.name == "gpipe" else min(self.ranks - rank, count)
        actions = [Action("F", rank, micro) for micro in range(ahead)]
        for micro in range(count):
            actions.append(Action("B", rank, micro))
            actions += [Action("F", rank, micro + ahead)] if micro + ahead < count else []
        return actions
