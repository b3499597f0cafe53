"""Cuts a run of positions among the ranks, and each rank's share into micro-batches."""

from dataclasses import dataclass, replace

from oarlock.errors import InputError


def split_evenly(positions: range, parts: int, unit: int = 1) -> list[range]:
    """Consecutive parts whose lengths differ by one unit at most, the longer ones first."""
    if parts == 1:
        return [positions]
    length, longer = divmod(-(-len(positions) // unit), parts)
    bounds = [(part * length + min(part, longer)) * unit for part in range(parts + 1)]
    return [positions[bounds[part] : bounds[part + 1]] for part in range(parts)]


@dataclass(frozen=True)
class BatchSplit:
    """Every rank makes the same number of passes, because sharded ranks gather weights together."""

    size: int
    micro: int | None
    ranks: int
    given_passes: int | None = None
    group: int = 1
    """How many consecutive samples the task needs together."""
    splits_groups: bool = False

    @property
    def unit(self) -> int:
        """The samples that are never parted."""
        return 1 if self.splits_groups else self.group

    @property
    def min_units_per_rank(self) -> int:
        """In a rank's share."""
        return -(-self.size // self.unit) // self.ranks

    @property
    def _most_units(self) -> int:
        return -(-self.size // (self.unit * self.ranks))

    @property
    def passes(self) -> int:
        by_size = -(-self._most_units // max(1, self.micro // self.unit)) if self.micro else 1
        return self.given_passes or by_size

    @property
    def largest_pass(self) -> int:
        return -(-self._most_units // self.passes) * self.unit

    @property
    def fits(self) -> bool:
        """Whether every rank has something for every pass."""
        return self.min_units_per_rank >= self.passes and self.unit <= (self.micro or self.unit)

    def for_size(self, size: int) -> "BatchSplit":
        """For a last, smaller batch: passes that are no larger."""
        if size == self.size:
            return self
        return replace(self, size=size, micro=self.largest_pass, given_passes=None)

    def check(self) -> None:
        if self.fits:
            return
        below = self.size // self.ranks * self.ranks
        sizes = " or ".join(str(size) for size in (below, below + self.ranks) if size)
        passes = f" in passes of batch.micro={self.micro}" if below else ""
        raise InputError(
            f"batch.size: {self.size} samples do not divide among {self.ranks} ranks{passes}. "
            f"Use {sizes}."
        )

    def micro_batches(self, positions: range, rank: int) -> list[range]:
        """Some are empty when `positions` is less than a whole batch."""
        share = split_evenly(positions, self.ranks, self.unit)[rank]
        return split_evenly(share, self.passes, self.unit)

    def __str__(self) -> str:
        everyone = [self.micro_batches(range(self.size), rank) for rank in (0, self.ranks - 1)]
        lengths = sorted({len(part) for parts in everyone for part in parts})
        how = "gathered into" if self.splits_groups else "in"
        return (
            f"{self.size} samples = {_counted(self.ranks, 'rank', 'ranks')} x "
            f"{_counted(self.passes, 'pass', 'passes')} x {' or '.join(map(str, lengths))} "
            f"sample{'s' * (lengths != [1])}"
        ) + (f", {how} groups of {self.group}" if self.group > 1 else "")


def _counted(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"
