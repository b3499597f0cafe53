"""Keeps account of one rank's tensors: when each came and went, and what it was for."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Kind = Literal["weights", "gradients", "optimizer", "gathered", "activations"]


@dataclass(eq=False, slots=True)
class Allocation:
    ledger: "Ledger"
    size: int = 0
    values: Literal["known", "guessed", "unknown"] = "known"
    kind: Kind = "activations"
    """It may be learned late: a tensor is a gradient once a parameter has taken it."""
    is_on_host: bool = False
    is_of_weights: bool = False
    """Made from weights alone, as autocast's copies are, and so no larger in a larger batch."""
    place: Any = None
    watcher: Any = None

    def resize(self, size: int) -> None:
        self.ledger.changes.append((self, size - self.size))
        self.size = size


class Stretch(NamedTuple):
    """How much more memory there is at the end of some changes, and at their highest."""

    growth: int
    rise: int


@dataclass
class Ledger:
    changes: list[tuple[Allocation, int]] = field(default_factory=list)
    operators: int = 0
    place: Any = None
    """Where in the model the step is. New allocations carry it."""

    def now(self) -> int:
        return len(self.changes)

    def allocate(self, size: int) -> Allocation:
        allocation = Allocation(self, place=self.place)
        allocation.resize(size)
        return allocation

    def stretch(self, span: range, kinds: Iterable[Kind], on_host: bool = False) -> Stretch:
        wanted = set(kinds)
        changes = self.changes[span.start : span.stop]
        sizes = (size for a, size in changes if a.kind in wanted and a.is_on_host == on_host)
        levels = list(itertools.accumulate(sizes, initial=0))
        return Stretch(levels[-1], max(levels))

    def live_at(self, moment: int) -> dict[Allocation, int]:
        live: dict[Allocation, int] = {}
        for allocation, size in self.changes[:moment]:
            live[allocation] = live.get(allocation, 0) + size
        return {allocation: size for allocation, size in live.items() if size}


def highest(stretches: Iterable[Stretch]) -> int:
    """Of stretches that follow each other."""
    level = peak = 0
    for growth, rise in stretches:
        level, peak = level + growth, max(peak, level + rise)
    return peak
