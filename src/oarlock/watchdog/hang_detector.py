"""Decides from the ranks' statuses whether the job hangs, and says where."""

import time

from oarlock.watchdog.heartbeat import PHASES
from oarlock.watchdog.status import RankStatus, describe_ranks

_SECONDS_TO_FOLLOW_A_FAILURE = 5
_MOST_STACKS = 3


class PausableClock:
    """It stands still while the process does, so that a job survives Ctrl-Z."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def lap(self) -> float:
        before = self._last
        self._last = time.monotonic()
        return min(self._last - before, 1.5)


class HangDetector:
    """A job has several, in case one is what hangs. The later ones have a `delay`."""

    def __init__(self, delay: float = 0) -> None:
        self._delay = delay
        self._clock = PausableClock()
        self._ticks: dict[int, int] = {}
        self.silence: dict[int, float] = {}
        self._without_excuse = self._since_failure = 0.0

    def verdict(self, statuses: list[RankStatus]) -> str | None:
        seconds = self._clock.lap()
        first = statuses[0]
        short = first.step_timeout + self._delay
        long = first.start_timeout + self._delay
        live = {rank: status for rank, status in enumerate(statuses) if status.ending is None}
        for rank, status in live.items():
            is_new = self._ticks.get(rank) != status.tick
            self.silence[rank] = 0 if is_new else self.silence[rank] + seconds
            self._ticks[rank] = status.tick
        # A rank that is busy with something long is why the others wait.
        is_excused = any(
            status.is_patient and not status.is_waiting and self.silence[rank] < short
            for rank, status in live.items()
        )
        self._without_excuse = 0 if is_excused else self._without_excuse + seconds
        failed = [rank for rank, status in enumerate(statuses) if status.ending]
        self._since_failure = self._since_failure + seconds if failed and live else 0
        if self._since_failure > _SECONDS_TO_FOLLOW_A_FAILURE + self._delay:
            hosts = [status.host for status in statuses]
            return f"{describe_ranks(failed[:1], hosts)} failed: {statuses[failed[0]].ending}"
        # While data is prepared, a library may keep Python's lock for long.
        is_starting = all(status.phase == "start" for status in statuses)
        if silent := [r for r in live if self.silence[r] > (long if is_starting else short)]:
            return report(statuses, "start" if is_starting else "step", silent)
        if any(status.stalled > long for status in live.values()):
            return report(statuses, "start", self._quiet(live, short))
        is_late = any(s.stalled > short and not s.is_patient for s in live.values())
        if is_late and self._without_excuse > short:
            return report(statuses, "step", self._quiet(live, short))
        return None

    def _quiet(self, live: dict[int, RankStatus], limit: float) -> list[int]:
        return [rank for rank in live if self.silence[rank] > max(limit / 2, 1.5)]


def report(statuses: list[RankStatus], timeout: str, silent: list[int]) -> str:
    hosts = [status.host for status in statuses]
    limit = getattr(statuses[0], f"{timeout}_timeout")
    alike: dict[tuple[str, str], list[int]] = {}
    for rank, status in enumerate(statuses):
        if rank in silent:
            state = f"no sign of life, last seen {status.place}: stopped, dead or cut off"
        elif status.ending is not None:
            state = f"has left the loop {status.place}"
        else:
            state = f"{'waiting for others' if status.is_waiting else 'busy'} {status.place}"
        alike.setdefault((state, status.stack), []).append(rank)

    def suspicion(group: tuple[tuple[str, str], list[int]]) -> tuple[object, ...]:
        ranks = group[1]
        status = statuses[ranks[0]]
        place = status.step, PHASES.index(status.phase)
        return ranks[0] not in silent, status.is_waiting, place, len(ranks)

    groups = sorted(alike.items(), key=suspicion)
    behind = silent or groups[0][1]
    lines = [
        f"The job hangs: {describe_ranks(behind, hosts)} {'is' if len(behind) == 1 else 'are'} behind, "
        f"{statuses[behind[0]].place}. It has passed timeout.{timeout} ({limit:g} s)."
    ]
    for number, ((state, stack), ranks) in enumerate(groups[: 4 * _MOST_STACKS]):
        lines += [
            f"\n{describe_ranks(ranks, hosts)}: {state}",
            stack if number < _MOST_STACKS else "",
        ]
    advice = f"\nIf that work only takes long, raise timeout.{timeout}."
    return "\n".join(filter(None, [*lines, "" if silent else advice]))
