"""Puts samples of like length into one pass, and gives each rank about the same work.

A pass is padded to its longest sample, so it costs that length times its number of samples. This
module calls that its *tokens*. The arrangement depends only on the lengths, so a resume repeats it.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from oarlock.data.batch_split import BatchSplit
from oarlock.data.lengths import LengthRule

Positions = Sequence[int]
Reach = Literal["batch", "exchange", "share"]

# Without a limit on its samples, a pass may have this many times those of an even cut.
_MAX_GROWTH = 4


class Schedule(Protocol):
    """A pipeline's schedule."""

    def accepts(self, micro_batches: int) -> bool:
        """Returns whether a step can have this many passes."""


@dataclass(frozen=True)
class Regrouping:
    """How a run rearranges its training batches.

    Attributes:
        rule: What a sample's length is.
        reach: With `batch`, each rank reads the whole batch anyway. With `exchange`, each reads its
            share, and the ranks trade samples. With `share`, a rank rearranges only its own share.
        is_elastic: Whether a pass of short samples may have more of them than an even cut gives it.
        tokens: The most tokens in a pass, if that is to decide the number of passes.
        least_passes: With `tokens`, the fewest passes.
        schedule: The pipeline's schedule, if there is a pipeline.
    """

    rule: LengthRule
    reach: Reach
    is_elastic: bool = False
    tokens: int | None = None
    least_passes: int = 1
    schedule: Schedule | None = None

    def arrange(
        self, positions: range, lengths: Sequence[int], split: BatchSplit
    ) -> list[list[Positions]]:
        """Returns the positions of each rank's passes, given each sample's length.

        With a reach of `share`, the positions are those of one rank, and so is the result.
        """
        ranks = 1 if self.reach == "share" else split.ranks
        unit = split.unit
        starts = range(0, len(positions), unit)
        unit_lengths = {start: max(lengths[start : start + unit]) for start in starts}
        longest_first = sorted(starts, key=lambda start: -unit_lengths[start])
        costs = [unit_lengths[start] * unit for start in longest_first]
        sizes = self._sizes_of_passes(costs, ranks, split)
        passes = []
        first = 0
        for size in sizes:
            units = sorted(longest_first[first : first + size])
            members = tuple(each for start in units for each in positions[start : start + unit])
            passes.append((costs[first] * size, members))
            first += size
        by_rank = _deal(passes, ranks)
        return by_rank if self.schedule is None else list(map(_largest_in_the_middle, by_rank))

    def _sizes_of_passes(self, costs: list[int], ranks: int, split: BatchSplit) -> list[int]:
        """Divides units, longest first, into all ranks' passes. The largest is kept small."""
        passes = split.passes
        most = split.largest_pass // split.unit
        if self.tokens is not None:
            most = len(costs)
            passes = self._passes_within(self.tokens, costs, ranks, split)
        elif self.is_elastic:
            most = max(most, split.micro // split.unit) if split.micro else most * _MAX_GROWTH
        count = ranks * passes
        # Much code fails on a pass of one sample, as `squeeze()` does.
        fits_two = self.tokens is None or 2 * costs[0] <= self.tokens
        least = 2 if split.unit == 1 and len(costs) >= 2 * count and fits_two else 1

        def sizes_within(tokens: int) -> list[int]:
            sizes = []
            left = len(costs)
            for later in reversed(range(count)):
                size = min(most, tokens // costs[-left], left - later * least)
                if size < max(least, left - later * most):
                    return []
                sizes.append(size)
                left -= size
            return sizes

        limits = range(most * costs[0] + 1)
        return sizes_within(bisect.bisect_left(limits, True, key=lambda n: bool(sizes_within(n))))

    def _passes_within(self, tokens: int, costs: list[int], ranks: int, split: BatchSplit) -> int:
        """Returns the fewest passes for each rank that keep to the limit, or else the most."""
        needed = 0
        first = 0
        while first < len(costs):
            first += max(1, tokens // costs[first])
            needed += 1
        counts = range(self.least_passes, len(costs) // ranks + 1)
        possible = [n for n in counts if self.schedule is None or self.schedule.accepts(n)]
        enough = (passes for passes in possible if passes * ranks >= needed)
        return next(enough, possible[-1] if possible else split.passes)


def _deal(passes: list[tuple[int, tuple[int, ...]]], ranks: int) -> list[list[Positions]]:
    """Deals passes, with their tokens, out in rounds. The least loaded rank gets the largest.

    The passes of one round are alike, which suits sharded ranks, because those wait for each other
    in every pass. The largest pass comes first, so that later ones reuse its memory.
    """
    passes = sorted(passes, key=lambda each: -each[0])
    loads = [0] * ranks
    by_rank: list[list[Positions]] = [[] for _ in range(ranks)]
    for first in range(0, len(passes), ranks):
        takers = sorted(range(ranks), key=loads.__getitem__)
        for rank, (tokens, members) in zip(takers, passes[first : first + ranks], strict=True):
            loads[rank] += tokens
            by_rank[rank].append(members)
    return by_rank


def _largest_in_the_middle(largest_first: list[Positions]) -> list[Positions]:
    """Orders passes for a pipeline, whose stages wait for the first one and the last."""
    return largest_first[1::2][::-1] + largest_first[::2]
