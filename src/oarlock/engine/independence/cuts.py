"""Chooses two ways to cut a batch, whose results have to be the same.

The whole batch in one pass would be the true reference, but it may not fit in memory. So the run's
own cut is compared with a finer one. A result that depends on which samples share a pass, or on how
many do, differs between any two cuts.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from oarlock.data.batch_split import BatchSplit


class _StaggeredSplit(BatchSplit):
    """A split whose passes all end one unit later, apart from the last.

    They then mix samples that the run's passes keep apart. Halving each pass would hide a fault if
    the samples of a pass are alike, as they are in sorted data.
    """

    def micro_batches(self, positions: range, rank: int) -> list[range]:
        def move(boundary: int) -> int:
            return boundary + self.unit * (positions.start < boundary < positions.stop)

        parts = super().micro_batches(positions, rank)
        return [range(move(part.start), move(part.stop)) for part in parts]


class CutPair(NamedTuple):
    """Two ways to cut the same samples. The first has passes of the sizes that the run has."""

    first: BatchSplit
    second: BatchSplit

    @property
    def is_second_larger(self) -> bool:
        """Whether the second cut has larger passes than the run, and so may need more memory."""
        return self.second.passes < self.first.passes


def candidate_pairs(split: BatchSplit, accepts: Callable[[int], bool]) -> Iterator[CutPair]:
    """Yields pairs of cuts, best first. `accepts` says which numbers of passes a step may have."""
    passes = split.passes
    units = split.min_units_per_rank
    # Passes of one sample come late, because `squeeze()` and the like fail on them. If outputs are
    # gathered they are left out, because a temperature of shape `[1]` would look like a sample's.
    finest_with_two = units if split.unit > 1 else units // 2
    limits = (finest_with_two,) if split.splits_groups else (finest_with_two, units)
    choices = (range(min(2 * passes, most), passes + passes // 4, -1) for most in limits)
    for finer in dict.fromkeys(next(filter(accepts, counts), None) for counts in choices):
        if finer is not None:
            second = replace(split, given_passes=finer)
            can_shrink = units // finer > (2 if split.splits_groups else 1)
            if can_shrink and second.largest_pass < split.largest_pass:
                yield CutPair(split, _StaggeredSplit(**vars(second)))
            yield CutPair(split, second)

    coarser = next(filter(accepts, range(-(-passes // 2), passes - passes // 4)), None)
    if coarser is not None:
        yield CutPair(split, replace(split, given_passes=coarser))
    elif accepts(2 * passes):
        # A rank has too few samples to put more of them in a pass, so the trial takes two batches.
        doubled = replace(split, size=2 * split.size)
        yield CutPair(
            replace(doubled, given_passes=2 * passes), replace(doubled, given_passes=passes)
        )


def pass_sizes(split: BatchSplit) -> list[int]:
    """Returns the different sizes that the passes of all ranks have, smallest first."""
    parts = (split.micro_batches(range(split.size), rank) for rank in range(split.ranks))
    return sorted({len(part) for rank_parts in parts for part in rank_parts})


def parts_of(split: BatchSplit, start: int, rank: int, is_shuffled: bool) -> list[range]:
    """Returns the positions of a rank's passes in the batch that begins at `start`.

    With `is_shuffled`, the rank takes the next rank's share, and runs its passes in reverse. That
    exposes code which depends on the rank, or on the passes that came before.
    """
    positions = range(start, start + split.size)
    if not is_shuffled:
        return split.micro_batches(positions, rank)
    return split.micro_batches(positions, (rank + 1) % split.ranks)[::-1]
