"""What this rank is doing now, and how long it has spent on each kind of work."""

import collections
import contextlib
import time
from collections.abc import Iterator
from typing import Literal, get_args

import torch

Phase = Literal["start", "data", "compute", "body", "evaluate", "save", "finish"]
PHASES: tuple[Phase, ...] = get_args(Phase)


class Heartbeat:
    def __init__(self) -> None:
        self.step = 0
        """The one that is under way."""
        self.phase: Phase = "start"
        self.is_patient = True
        """Whether this may take as long as `timeout.start`."""
        self.phase_start = time.monotonic()
        self.phase_seconds: dict[Phase, float] = dict.fromkeys(PHASES, 0.0)
        """On the host's clock, since this process began the run. The present phase is not in it."""
        self.device_seconds = 0.0
        """What the passes took on an accelerator."""
        self._mark: torch.Event | None = None
        self._timed: collections.deque[list[torch.Event]] = collections.deque()

    def enter_phase(self, phase: Phase, is_patient: bool = True) -> None:
        now = time.monotonic()
        self.phase_seconds[self.phase] += now - self.phase_start
        self.phase = phase
        self.is_patient = is_patient
        self.phase_start = now

    @contextlib.contextmanager
    def in_phase(self, phase: Phase) -> Iterator[None]:
        before = self.phase, self.is_patient
        self.enter_phase(phase)
        try:
            yield
        finally:
            self.enter_phase(*before)

    def mark_step_end(self, device: torch.device) -> None:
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
    def time_device(self, device: torch.device) -> Iterator[None]:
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
