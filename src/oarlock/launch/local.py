"""Runs a function once on ranks of this host. They meet through a file, and talk on loopback."""

import signal
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from oarlock.launch.failures import Failure, raise_for
from oarlock.launch.ranks import START_METHOD, Ranks
from oarlock.launch.signals import Signals

Result = TypeVar("Result")


def run_on_ranks(
    work: Callable[[], Result], ranks: int, method: str = START_METHOD
) -> list[Result]:
    """Every rank's result. If one fails, all end, and the first failure is raised."""
    with Signals(saves=False) as signals, Ranks(work, range(ranks), {}, method) as started:
        raise_for(attend(started, signals))
        return started.results()


def attend(
    ranks: Ranks,
    signals: Signals,
    should_stop: Callable[[], bool] = bool,
    should_end: Callable[[], bool] = bool,
) -> Failure | None:
    """Waits for the ranks. Those that should stop save first, and those that should end do not."""
    signals.pause, has_asked = ranks.signal_groups, False
    while not ranks.have_ended():
        if should_end():
            if not ranks.have_ended(0.3):  # One of these may have been the first to fail.
                message = "The hosts lost touch with each other for a while."
                ranks.failure = Failure(message, kind="echo", step=ranks.step())
            break
        if not has_asked and (signals.first or should_stop()):
            has_asked = True
            ranks.send(signals.first or signal.SIGUSR1)
    failure = ranks.failure
    if failure and failure.kind == "silent" and failure.status > 128 and has_asked:
        return replace(failure, kind="stop")  # They had not begun, so there was nothing to save.
    return failure
