"""Finds a rank that the others keep waiting for."""

import math
import statistics
from dataclasses import dataclass
from typing import NamedTuple

from oarlock.watchdog.status import RankStatus

SECONDS_BETWEEN_SAMPLES = 0.05
_LEAST_SPELLS = 5
_LEAST_EXCESS = 0.15
_SECONDS_BETWEEN_WARNINGS = 1800


class Straggler(NamedTuple):
    rank: int
    work: str
    share: float
    """Of the time, what it spends on that work."""
    usual: float


@dataclass
class _Streak:
    spells: int = 0
    watched: float = 0
    own: float = 0
    usual: float = 0


class StragglerDetector:
    """It compares ranks of one stage over spells, each of which has at least a step and a tick."""

    def __init__(self) -> None:
        self._before: list[RankStatus] = []
        self._streaks: dict[tuple[int, str], _Streak] = {}
        self._warned: dict[int, float] = {}

    def update(self, statuses: list[RankStatus]) -> list[Straggler]:
        self._before = self._before or statuses
        pairs = list(zip(self._before, statuses, strict=True))
        if any(now.step <= then.step or now.watched <= then.watched for then, now in pairs):
            return []
        self._before = statuses
        streaks = self._streaks
        self._streaks = {}
        seconds = [now.watched - then.watched for then, now in pairs]
        for work in statuses[0].busy:
            stages: dict[int, dict[int, float]] = {}
            for rank, (then, now) in enumerate(pairs):
                busy = now.busy.get(work, 0) - then.busy.get(work, 0)
                stages.setdefault(now.stage, {})[rank] = busy / seconds[rank]
            for shares in stages.values():
                usual = statistics.median_low(shares.values())
                for rank in (r for r, share in shares.items() if share > usual + _LEAST_EXCESS):
                    streak = self._streaks[rank, work] = streaks.get((rank, work), _Streak())
                    streak.spells += 1
                    streak.watched += seconds[rank]
                    streak.own += shares[rank] * seconds[rank]
                    streak.usual += usual * seconds[rank]
        return self._certain(statuses[0].watched)

    def _certain(self, now: float) -> list[Straggler]:
        found = []
        for (rank, work), streak in self._streaks.items():
            share = streak.own / streak.watched
            usual = streak.usual / streak.watched
            # The shares are sampled. This is over three standard errors of their difference.
            noise = 2.2 / math.sqrt(streak.watched / SECONDS_BETWEEN_SAMPLES)
            is_due = now > self._warned.get(rank, -math.inf) + _SECONDS_BETWEEN_WARNINGS
            if streak.spells >= _LEAST_SPELLS and share - usual > 0.1 + noise and is_due:
                self._warned[rank] = now
                found.append(Straggler(rank, work, share, usual))
        return found
