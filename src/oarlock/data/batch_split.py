"""Divides a global batch among the data-parallel ranks, and then into micro-batches."""

import math
from dataclasses import dataclass, replace

from oarlock.errors import InputError


def split_evenly(positions: range, parts: int, unit: int = 1) -> list[range]:
    """Splits a range into consecutive parts, at multiples of `unit`.

    The lengths differ by one unit at most, and the longer parts come first.
    """
    if parts == 1:
        return [positions]
    units_each, longer_parts = divmod(_ceil_div(len(positions), unit), parts)
    bounds = [(part * units_each + min(part, longer_parts)) * unit for part in range(parts + 1)]
    return [positions[bounds[part] : bounds[part + 1]] for part in range(parts)]


@dataclass(frozen=True)
class BatchSplit:
    """How a global batch is divided among ranks and forward passes.

    The batch need not divide evenly: 10 samples on 2 ranks with `micro=3` give each rank passes of
    3 and 2 samples. But every rank makes the same number of passes, because sharded ranks gather
    their weights together in each pass.

    Attributes:
        size: The number of samples in the global batch.
        micro: The most samples in one pass, or None for no limit.
        ranks: The number of data-parallel ranks.
        given_passes: The number of passes, if a pipeline schedule has fixed it.
        group: How many consecutive samples the task needs together, as a contrastive loss does.
        splits_groups: Whether those `group` samples may be spread over several passes or ranks. The
            task's inputs are then gathered from all of these passes and ranks.
        norm_group: How many consecutive samples batch norm needs in the same pass.
        may_shrink: Whether the run may come to make smaller passes, for lack of memory.
        cuts_other_sizes: Whether the run has batches of other sizes that take several passes.
    """

    size: int
    micro: int | None
    ranks: int
    given_passes: int | None = None
    group: int = 1
    splits_groups: bool = False
    norm_group: int = 1
    may_shrink: bool = False
    cuts_other_sizes: bool = False

    @property
    def unit(self) -> int:
        """The number of consecutive samples that always stay in the same pass."""
        return math.lcm(self.norm_group, 1 if self.splits_groups else self.group)

    @property
    def is_cut(self) -> bool:
        """Whether a batch takes more than one forward pass, over all ranks."""
        return self.ranks > 1 or self.accumulates

    @property
    def accumulates(self) -> bool:
        """Whether a rank makes more than one pass for this batch, or for another of the run."""
        return self.passes > 1 or self.cuts_other_sizes

    @property
    def may_be_cut(self) -> bool:
        """Whether a batch takes more than one forward pass now, or may do so later in the run."""
        return self.is_cut or self.may_shrink

    @property
    def min_units_per_rank(self) -> int:
        """The fewest units, of `unit` samples each, that any rank gets from a batch."""
        return _ceil_div(self.size, self.unit) // self.ranks

    @property
    def _max_units_per_rank(self) -> int:
        return _ceil_div(self.size, self.unit * self.ranks)

    @property
    def passes(self) -> int:
        """The number of micro-batches on each rank in each step."""
        if self.given_passes:
            return self.given_passes
        if not self.micro:
            return 1
        units_per_pass = max(1, self.micro // self.unit)
        return _ceil_div(self._max_units_per_rank, units_per_pass)

    @property
    def largest_pass(self) -> int:
        """The number of samples in the largest micro-batch."""
        return _ceil_div(self._max_units_per_rank, self.passes) * self.unit

    @property
    def fits(self) -> bool:
        """Whether every rank has samples for every pass, and a unit fits in a micro-batch."""
        return self.min_units_per_rank >= self.passes and self.unit <= (self.micro or self.unit)

    def for_size(self, size: int) -> "BatchSplit":
        """Returns the split for an epoch's last, smaller batch, which has `size` samples.

        Its micro-batches are no larger than those of a full batch.
        """
        if size == self.size:
            return self
        return replace(self, size=size, micro=self.largest_pass, given_passes=None)

    def check(self) -> None:
        """Raises an `InputError` that offers nearby batch sizes, unless this split `fits`."""
        if self.fits:
            return
        if self.norm_group > 1:
            limit = f" with batch.micro={self.micro}" if self.micro else ""
            raise InputError(
                f"batch_norm.group: each pass needs whole groups of {self.norm_group} samples, but "
                f"{self.size} samples on {self.ranks} ranks{limit} do not give that. Use a smaller "
                "group, or a larger batch.micro or batch.size."
            )
        rounded_down = self.size // self.ranks * self.ranks
        sizes = " or ".join(str(size) for size in (rounded_down, rounded_down + self.ranks) if size)
        passes = f" in passes of batch.micro={self.micro}" if rounded_down else ""
        raise InputError(
            f"batch.size: {self.size} samples do not divide among {self.ranks} ranks{passes}. "
            f"Use {sizes}."
        )

    def micro_batches(self, positions: range, rank: int) -> list[range]:
        """Returns the positions of each of a rank's micro-batches, given those of a global batch.

        Some of them are empty if `positions` is much shorter than a whole batch.
        """
        share = split_evenly(positions, self.ranks, self.unit)[rank]
        return split_evenly(share, self.passes, self.unit)

    def __str__(self) -> str:
        """Describes the split, as in "10 samples = 2 ranks x 2 passes x 2 or 3 samples"."""
        first_and_last = (self.micro_batches(range(self.size), n) for n in (0, self.ranks - 1))
        lengths = sorted({len(part) for parts in first_and_last for part in parts})
        ranks = "1 rank" if self.ranks == 1 else f"{self.ranks} ranks"
        passes = "1 pass" if self.passes == 1 else f"{self.passes} passes"
        samples = "1 sample" if lengths == [1] else f"{' or '.join(map(str, lengths))} samples"
        text = f"{self.size} samples = {ranks} x {passes} x {samples}"
        if self.group > 1:
            how = "gathered into" if self.splits_groups else "in"
            text += f", {how} groups of {self.group}"
        return text


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
