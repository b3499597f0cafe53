"""What this rank is doing now, and how long it has spent on each kind of work."""

import time
from typing import Literal, get_args

Phase = Literal["start", "data", "compute", "body", "evaluate", "save", "finish"]


class Pulse:
    def __init__(self) -> None:
        self.step = 0
        """The one that is under way."""
        self.phase: Phase = "start"
        self.since = time.monotonic()
        self.seconds: dict[Phase, float] = dict.fromkeys(get_args(Phase), 0.0)
        """On the host's clock, since this process began the run. The present phase is not in it."""

    def enter(self, phase: Phase) -> None:
        now = time.monotonic()
        self.seconds[self.phase] += now - self.since
        self.phase, self.since = phase, now
