"""Finds a straggler: a rank that is so slow that the others keep waiting for it.

Step times cannot reveal a straggler, because collectives make them the same on all ranks. What
differs is how that time is spent: the straggler works while the others wait. Each rank's monitor
samples this, and the first rank compares the ranks of each pipeline stage, which have the same work
to do.
"""

import math
import statistics
from dataclasses import dataclass
from typing import NamedTuple

from oarlock.watchdog.status import RankStatus

SECONDS_BETWEEN_SAMPLES = 0.05
# A straggler is busy for a fraction of its time that exceeds the median of its pipeline stage by
# `_MIN_EXCESS`, in at least `_MIN_INTERVALS` intervals in a row.
_MIN_EXCESS = 0.15
_MIN_INTERVALS = 5
_SECONDS_BETWEEN_WARNINGS = 1800


class Straggler(NamedTuple):
    """A slow rank.

    Attributes:
        rank: The rank's number.
        work: What it is slow at, as a key of `RankStatus.busy_seconds`.
        share: The fraction of its time that it spends on that work.
        usual_share: The median of that fraction over the ranks of its stage.
    """

    rank: int
    work: str
    share: float
    usual_share: float


@dataclass
class _Streak:
    """Sums over the consecutive intervals in which one rank was slow at one kind of work."""

    intervals: int = 0
    sampled_seconds: float = 0
    busy_seconds: float = 0
    usual_busy_seconds: float = 0


class StragglerDetector:
    """Compares the ranks over intervals, in each of which every rank has begun a new step."""

    def __init__(self) -> None:
        self._interval_start: list[RankStatus] = []
        self._streaks: dict[tuple[int, str], _Streak] = {}
        self._last_warned: dict[int, float] = {}

    def update(self, statuses: list[RankStatus]) -> list[Straggler]:
        """Takes every rank's latest status, and returns the stragglers to warn of now."""
        if not self._interval_start:
            self._interval_start = statuses
        pairs = list(zip(self._interval_start, statuses, strict=True))
        seconds = [now.sampled_seconds - then.sampled_seconds for then, now in pairs]
        if min(seconds) <= 0 or any(now.step <= then.step for then, now in pairs):
            return []
        self._interval_start = statuses
        earlier_streaks = self._streaks
        self._streaks = {}  # A streak that this interval does not extend has ended.
        for work in statuses[0].busy_seconds:
            shares_by_stage: dict[int, dict[int, float]] = {}
            for rank, (then, now) in enumerate(pairs):
                busy = now.busy_seconds.get(work, 0) - then.busy_seconds.get(work, 0)
                shares_by_stage.setdefault(now.stage, {})[rank] = busy / seconds[rank]
            for shares in shares_by_stage.values():
                usual_share = statistics.median_low(shares.values())
                for rank, share in shares.items():
                    if share > usual_share + _MIN_EXCESS:
                        streak = earlier_streaks.get((rank, work), _Streak())
                        streak.intervals += 1
                        streak.sampled_seconds += seconds[rank]
                        streak.busy_seconds += share * seconds[rank]
                        streak.usual_busy_seconds += usual_share * seconds[rank]
                        self._streaks[rank, work] = streak
        return self._significant_streaks(statuses[0].sampled_seconds)

    def _significant_streaks(self, now: float) -> list[Straggler]:
        """Returns a `Straggler` for each streak that sampling noise cannot explain.

        A rank that was warned of in the last `_SECONDS_BETWEEN_WARNINGS` is left out.
        """
        stragglers = []
        for (rank, work), streak in self._streaks.items():
            share = streak.busy_seconds / streak.sampled_seconds
            usual_share = streak.usual_busy_seconds / streak.sampled_seconds
            # Both fractions are estimated from samples. `noise` is a little over three standard
            # errors of their difference.
            noise = 2.2 / math.sqrt(streak.sampled_seconds / SECONDS_BETWEEN_SAMPLES)
            is_significant = (
                streak.intervals >= _MIN_INTERVALS and share - usual_share > 0.1 + noise
            )
            is_due = now > self._last_warned.get(rank, -math.inf) + _SECONDS_BETWEEN_WARNINGS
            if is_significant and is_due:
                self._last_warned[rank] = now
                stragglers.append(Straggler(rank, work, share, usual_share))
        return stragglers
