"""Tracks what this rank's training loop is doing, and how long it has spent on each phase.

The loop only sets attributes here. The threads of `monitor` read them to see whether the loop is
moving, and the metrics logger reads the times.
"""

import collections
import contextlib
import time
from collections.abc import Iterator
from typing import Literal, get_args

import torch

Phase = Literal["start", "data", "compute", "body", "evaluate", "save", "finish"]
"""The parts of a run, in their order within a step. `body` is the body of the user's loop."""
PHASES: tuple[Phase, ...] = get_args(Phase)


class Heartbeat:
    """The training loop's present step and phase.

    Attributes:
        step: The step that is under way, or 0 before the first.
        phase: The phase that is under way.
        is_patient: Whether this phase has the long limit `timeout.start`, and not `timeout.step`.
        phase_start: When the phase began, by `time.monotonic`. The monitor takes a change in it as
            a sign that the loop is moving.
        phase_seconds: The wall-clock time spent in each phase since this process began the run. The
            phase that is under way is added only when it ends.
        device_seconds: The time that the forward and backward passes took on an accelerator.
    """

    def __init__(self) -> None:
        self.step = 0
        self.phase: Phase = "start"
        self.is_patient = True
        self.phase_start = time.monotonic()
        self.phase_seconds: dict[Phase, float] = dict.fromkeys(PHASES, 0.0)
        self.device_seconds = 0.0
        self._step_end: torch.Event | None = None
        self._timings: collections.deque[tuple[torch.Event, torch.Event]] = collections.deque()

    def enter_phase(self, phase: Phase, is_patient: bool = True) -> None:
        """Begins a phase, which restarts its timeout, even if it is the same phase as before."""
        now = time.monotonic()
        self.phase_seconds[self.phase] += now - self.phase_start
        self.phase = phase
        self.is_patient = is_patient
        self.phase_start = now

    @contextlib.contextmanager
    def in_phase(self, phase: Phase) -> Iterator[None]:
        """Runs the block in a phase limited by `timeout.start`, then restores the last phase."""
        previous = self.phase
        was_patient = self.is_patient
        self.enter_phase(phase)
        try:
            yield
        finally:
            self.enter_phase(previous, was_patient)

    def mark_step_end(self, device: torch.device) -> None:
        """Records an event on an accelerator's stream. Call it after the step's last collective."""
        if device.type != "cpu":
            event = torch.Event(device)
            event.record()
            self._step_end = event

    def is_device_behind(self) -> bool:
        """Returns whether the accelerator has yet to reach the last `mark_step_end`.

        If this stays True, the accelerator is presumably blocked in a collective. The Python stack
        would not show that, because the host runs ahead of the accelerator.
        """
        with contextlib.suppress(RuntimeError):  # The loop will get that error too.
            return self._step_end is not None and not self._step_end.query()
        return False

    @contextlib.contextmanager
    def time_device(self, device: torch.device) -> Iterator[None]:
        """Times the block on an accelerator, without making the host wait for it.

        The time is added to `device_seconds` once the accelerator has finished the block's work,
        which is checked at the end of this call and of each later call.
        """
        if device.type == "cpu":
            yield
            return
        start = torch.Event(device, enable_timing=True)
        end = torch.Event(device, enable_timing=True)
        start.record()
        yield
        end.record()
        self._timings.append((start, end))
        while self._timings:
            start, end = self._timings[0]
            if not end.query():
                break
            self._timings.popleft()
            self.device_seconds += start.elapsed_time(end) / 1000
