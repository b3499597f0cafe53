"""Cuts a run of positions among the ranks, and each rank's share into micro-batches."""

from dataclasses import dataclass

from oarlock.errors import InputError


def cut(positions: range, parts: int) -> list[range]:
    """Consecutive parts whose lengths differ by one at most, the longer ones first."""
    length, longer = divmod(len(positions), parts)
    bounds = [part * length + min(part, longer) for part in range(parts + 1)]
    return [positions[bounds[part] : bounds[part + 1]] for part in range(parts)]


@dataclass(frozen=True)
class Shares:
    """Every rank makes the same number of passes, because sharded ranks gather weights together."""

    size: int
    micro: int | None
    ranks: int
    given_passes: int | None = None

    @property
    def largest_share(self) -> int:
        return -(-self.size // self.ranks)

    @property
    def passes(self) -> int:
        return self.given_passes or (-(-self.largest_share // self.micro) if self.micro else 1)

    def for_size(self, size: int) -> "Shares":
        """For a last, smaller batch: passes that are no larger."""
        return (
            self
            if size == self.size
            else Shares(size, -(-self.largest_share // self.passes), self.ranks)
        )

    def check(self) -> None:
        if self.size // self.ranks >= self.passes:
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
        share = cut(positions, self.ranks)[rank]
        return cut(share, self.passes)

    def __str__(self) -> str:
        everyone = [self.micro_batches(range(self.size), rank) for rank in (0, self.ranks - 1)]
        lengths = sorted({len(part) for parts in everyone for part in parts})
        return (
            f"{self.size} samples = {_counted(self.ranks, 'rank', 'ranks')} x "
            f"{_counted(self.passes, 'pass', 'passes')} x {' or '.join(map(str, lengths))} samples"
        )


def _counted(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"
