"""Notices that a job hangs, from the statuses of all its ranks, and names the rank that is behind.

When one rank stops, the others soon block in a collective, so all of them look stuck. The report
therefore groups the ranks by what they are doing, and puts the likeliest culprit first.
"""

import time
from typing import Literal

from oarlock.watchdog.heartbeat import PHASES
from oarlock.watchdog.status import HangReport, RankStatus, describe_ranks

_SECONDS_TO_FOLLOW_A_FAILURE = 5
_MAX_GROUPS_SHOWN = 12
_MAX_STACKS_SHOWN = 3
_MAX_LAP_SECONDS = 1.5


class PausableClock:
    """Measures time in laps, and caps each lap, so that time spent suspended hardly counts.

    With an ordinary clock, a job would look hung as soon as it continued after Ctrl-Z.
    """

    def __init__(self) -> None:
        self._last = time.monotonic()

    def lap(self) -> float:
        """Returns the seconds since the last call, up to a small limit."""
        now = time.monotonic()
        seconds = now - self._last
        self._last = now
        return min(seconds, _MAX_LAP_SECONDS)


class HangDetector:
    """Decides whether the job hangs. Call `check` about once a second.

    A job has several detectors, because the process that runs one may be the one that hangs. The
    backups add `delay` seconds to each timeout, so that a hang is reported only once.
    """

    def __init__(self, delay: float = 0) -> None:
        self._delay = delay
        self._clock = PausableClock()
        self._last_ticks: dict[int, int] = {}
        # For each rank, how long its status has not been updated.
        self._silent_seconds: dict[int, float] = {}
        # The time since any rank was last busy in a phase that has the longer limit,
        # `timeout.start`.
        self._seconds_since_long_work = 0.0
        self._seconds_since_failure = 0.0

    def check(self, statuses: list[RankStatus]) -> HangReport | None:
        """Takes all ranks' statuses in order of rank, and returns a report if the job must end."""
        step_limit = statuses[0].step_timeout + self._delay
        start_limit = statuses[0].start_timeout + self._delay
        running = {
            rank: status for rank, status in enumerate(statuses) if status.exit_error is None
        }
        failed = [rank for rank, status in enumerate(statuses) if status.exit_error]
        self._advance_timers(running, bool(failed), step_limit)

        # A rank has failed, and the others go on waiting for it.
        if self._seconds_since_failure > _SECONDS_TO_FOLLOW_A_FAILURE + self._delay:
            hosts = [status.host for status in statuses]
            error = statuses[failed[0]].exit_error
            return HangReport(f"{describe_ranks(failed[:1], hosts)} failed: {error}")

        # A rank's status has stopped changing. While the job starts, `timeout.start` applies to
        # that, because a library that prepares data may hold the GIL for long, and so stop the
        # threads that publish the status.
        is_starting = all(status.phase == "start" for status in statuses)
        silent = self._silent_ranks(running, start_limit if is_starting else step_limit)
        if silent:
            return _report(statuses, "start" if is_starting else "step", silent)

        # A rank has been in one phase for too long. If some rank's status has also been still for a
        # while, though not yet for a whole timeout, the report blames that rank.
        nearly_silent = self._silent_ranks(running, max(step_limit / 2, 1.5))
        if any(status.stalled_seconds > start_limit for status in running.values()):
            return _report(statuses, "start", nearly_silent)
        is_overdue = any(
            status.stalled_seconds > step_limit and not status.is_patient
            for status in running.values()
        )
        # A rank that is busy with long work, such as saving, is a good reason for others to wait.
        if is_overdue and self._seconds_since_long_work > step_limit:
            return _report(statuses, "step", nearly_silent)
        return None

    def _advance_timers(
        self, running: dict[int, RankStatus], has_failed_ranks: bool, step_limit: float
    ) -> None:
        """Adds the time since the last check to each timer, or resets the timer."""
        seconds = self._clock.lap()
        for rank, status in running.items():
            is_updated = self._last_ticks.get(rank) != status.tick
            self._silent_seconds[rank] = 0 if is_updated else self._silent_seconds[rank] + seconds
            self._last_ticks[rank] = status.tick
        has_long_work = any(
            status.is_patient and not status.is_waiting and self._silent_seconds[rank] < step_limit
            for rank, status in running.items()
        )
        if has_long_work:
            self._seconds_since_long_work = 0
        else:
            self._seconds_since_long_work += seconds
        if has_failed_ranks and running:
            self._seconds_since_failure += seconds
        else:
            self._seconds_since_failure = 0

    def _silent_ranks(self, running: dict[int, RankStatus], limit: float) -> list[int]:
        return [rank for rank in running if self._silent_seconds[rank] > limit]


def _report(
    statuses: list[RankStatus], timeout: Literal["start", "step"], silent: list[int]
) -> HangReport:
    """Returns the report of a hang, which says which ranks are behind and what each rank is doing.

    `timeout` names the limit that was passed, `timeout.start` or `timeout.step`. `silent` lists the
    ranks whose statuses have stopped changing.
    """
    hosts = [status.host for status in statuses]
    limit = statuses[0].start_timeout if timeout == "start" else statuses[0].step_timeout
    ranks_by_state: dict[tuple[str, str], list[int]] = {}
    for rank, status in enumerate(statuses):
        state = _describe_state(status, is_silent=rank in silent)
        ranks_by_state.setdefault((state, status.stack), []).append(rank)

    def suspects_first(ranks: list[int]) -> tuple[bool, bool, int, int, int]:
        """Sorts silent ranks first, then busy ones, those furthest behind, and small groups."""
        status = statuses[ranks[0]]
        phase = PHASES.index(status.phase)
        return ranks[0] not in silent, status.is_waiting, status.step, phase, len(ranks)

    groups = sorted(ranks_by_state.items(), key=lambda group: suspects_first(group[1]))
    behind = silent or groups[0][1]
    verb = "is" if len(behind) == 1 else "are"
    lines = [
        f"The job hangs: {describe_ranks(behind, hosts)} {verb} behind, "
        f"{statuses[behind[0]].position}. It has passed timeout.{timeout} ({limit:g} s)."
    ]
    for number, ((state, stack), ranks) in enumerate(groups[:_MAX_GROUPS_SHOWN]):
        lines.append(f"\n{describe_ranks(ranks, hosts)}: {state}")
        if stack and number < _MAX_STACKS_SHOWN:
            lines.append(stack)
    if not silent:
        lines.append(f"\nIf that work only takes long, raise timeout.{timeout}.")
    return HangReport("\n".join(lines), has_silent_ranks=bool(silent))


def _describe_state(status: RankStatus, is_silent: bool) -> str:
    if is_silent:
        return f"no sign of life, last seen {status.position}: stopped, dead or cut off"
    if status.exit_error is not None:
        return f"has left the loop {status.position}"
    activity = "waiting for others" if status.is_waiting else "busy"
    return f"{activity} {status.position}"
