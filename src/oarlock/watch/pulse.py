"""What this rank is doing now, and how long it has spent on each kind of work."""

import collections
import contextlib
import time
from collections.abc import Iterator
from typing import Literal, get_args

import torch

Phase = Literal["start", "data", "compute", "body", "evaluate", "save", "finish"]
PHASES: tuple[Phase, ...] = get_args(Phase)


class Pulse:
    def __init__(self) -> None:
        self.step = 0
        """The one that is under way."""
        self.phase: Phase = "start"
        self.is_patient = True
        """Whether this may take as long as `timeout.start`."""
        self.since = time.monotonic()
        self.seconds: dict[Phase, float] = dict.fromkeys(PHASES, 0.0)
        """On the host's clock, since this process began the run. The present phase is not in it."""
        self.device_seconds = 0.0
        """What the passes took on an accelerator."""
        self._mark: torch.Event | None = None
        self._timed: collections.deque[list[torch.Event]] = collections.deque()

    def enter(self, phase: Phase, is_patient: bool = True) -> None:
        now = time.monotonic()
        self.seconds[self.phase] += now - self.since
        self.phase, self.is_patient, self.since = phase, is_patient, now

    @contextlib.contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        before = self.phase, self.is_patient
        self.enter(phase)
        try:
            yield
        finally:
            self.enter(*before)

    def mark(self, device: torch.device) -> None:
        """After the step's last collective."""
        if device.type != "cpu":
            mark = torch.Event(device)
            mark.record()
            self._mark = mark

    def is_device_behind(self) -> bool:
        """If it stays so, the device waits for other ranks, wherever the host has got to."""
        with contextlib.suppress(RuntimeError):  # The loop will get that error too.
            return self._mark is not None and not self._mark.query()
        return False

    @contextlib.contextmanager
    def timing(self, device: torch.device) -> Iterator[None]:
        """Adds to `device_seconds` once the device has got that far."""
        if device.type == "cpu":
            yield
            return
        marks = [torch.Event(device, enable_timing=True) for _ in range(2)]
        marks[0].record()
        yield
        marks[1].record()
        self._timed.append(marks)
        while self._timed and self._timed[0][1].query():
            start, end = self._timed.popleft()
            self.device_seconds += start.elapsed_time(end) / 1000
