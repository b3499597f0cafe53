"""`oarlock.Schedule`: a learning-rate multiplier, made of phases that follow one another.

A schedule does not know the length of the run, so its phases may end at fractions of the run.
`Schedule.over` turns it into a function of the step. This module must not import PyTorch.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, ValidationError, model_validator

from oarlock.errors import InputError
from oarlock.settings.schema.base import NonNegativeInt, PositiveFloat, Section
from oarlock.settings.schema.errors import as_input_error

Curve = Literal["linear", "cosine", "polynomial", "exponential"]


class Phase(Section):
    """One phase of a schedule, in which the multiplier moves from `start` to `end` along a curve.

    It lasts for `steps` steps, or `until` a fraction of the run. With neither, it lasts for the
    rest of the run.
    """

    curve: Curve = "linear"
    start: float | None = Field(None, ge=0)
    """By default where the phase before ended, or 1."""
    end: float | None = Field(None, ge=0)
    """By default the same as `start`."""
    steps: NonNegativeInt | None = None
    until: float | None = Field(None, ge=0, le=1)
    power: PositiveFloat | None = None

    @model_validator(mode="after")
    def _check_consistent(self) -> "Phase":
        if self.steps is not None and self.until is not None:
            raise ValueError("it may have 'steps' or 'until', not both")
        if (self.power is None) == (self.curve == "polynomial"):
            raise ValueError("a polynomial curve needs a 'power', and no other takes one")
        return self


@dataclass(frozen=True)
class _PlacedPhase:
    """A phase in a run of known length. `first` is the number of steps before the phase."""

    phase: Phase
    first: int
    length: int
    start: float
    end: float

    def multiplier_after(self, finished: int) -> float:
        """Returns the multiplier of the step that follows `finished` steps of the run."""
        start = self.start
        end = self.end
        progress = (finished - self.first) / self.length
        match self.phase.curve:
            case "cosine":
                return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2
            case "exponential":
                return start * (end / start) ** progress
        return start + (end - start) * progress ** (self.phase.power or 1)


class Schedule:
    """A learning-rate multiplier, built as in `Schedule(start=0).linear(1, steps=9).cosine(0)`."""

    def __init__(self, start: float = 1.0, phases: Sequence[Phase] = ()) -> None:
        self._start = start
        self._phases = tuple(phases)

    def hold(self, *, steps: int | None = None, until: float | None = None) -> "Schedule":
        """Keeps the value for `steps`, or `until` a fraction of the run, or else for the rest."""
        return self._then(steps=steps, until=until)

    def jump(self, to: float) -> "Schedule":
        """Changes the value at once."""
        return self._then(start=to, steps=0)

    def linear(
        self, end: float, *, steps: int | None = None, until: float | None = None
    ) -> "Schedule":
        """Moves to `end` in a straight line."""
        return self._then(end=end, steps=steps, until=until)

    def cosine(
        self, end: float, *, steps: int | None = None, until: float | None = None
    ) -> "Schedule":
        """Moves to `end` along half a cosine wave."""
        return self._then(curve="cosine", end=end, steps=steps, until=until)

    def polynomial(
        self, end: float, power: float, *, steps: int | None = None, until: float | None = None
    ) -> "Schedule":
        """Moves to `end` as the progress to this `power`."""
        return self._then(curve="polynomial", end=end, power=power, steps=steps, until=until)

    def exponential(
        self, end: float, *, steps: int | None = None, until: float | None = None
    ) -> "Schedule":
        """Moves to `end` by the same factor at each step."""
        return self._then(curve="exponential", end=end, steps=steps, until=until)

    def _then(self, **phase: Any) -> "Schedule":
        """Returns a copy of this schedule with one more phase."""
        try:
            return Schedule(self._start, (*self._phases, Phase(**phase)))
        except ValidationError as error:
            raise as_input_error(error, Phase, f"phases.{len(self._phases)}") from None

    @staticmethod
    def constant() -> "Schedule":
        """Returns the schedule whose multiplier is always 1."""
        return Schedule()

    @staticmethod
    def from_phases(phases: list[dict[str, Any]]) -> "Schedule":
        """Builds a schedule from a list of phases, as a settings file gives them."""
        schedule = Schedule()
        if not isinstance(phases, list) or not all(isinstance(phase, dict) for phase in phases):
            raise InputError(
                "phases should be a list of mappings, such as {end: 0, curve: cosine}."
            )
        for phase in phases:
            schedule = schedule._then(**phase)
        return schedule

    @staticmethod
    def warmup_cosine(warmup: float = 0.05, end: float = 0.0) -> "Schedule":
        """Rises from 0 in a straight line, then falls to `end` along a cosine.

        Here and in the other presets, a `warmup` below 1 is a fraction of the run. Any other
        `warmup` is a number of steps.
        """
        return _linear_warmup(warmup).cosine(end)

    @staticmethod
    def warmup_stable_decay(
        warmup: float = 0.05, decay: float = 0.2, end: float = 0.0, curve: Curve = "linear"
    ) -> "Schedule":
        """Warms up, holds, and then falls to `end` over the last fraction `decay` of the run."""
        if not 0 <= decay <= 1:
            raise InputError(f"decay is {decay}, but it should be a fraction of the run.")
        return _linear_warmup(warmup).hold(until=1 - decay)._then(curve=curve, end=end)

    @staticmethod
    def step_drops(at: list[float], factor: float = 0.1, warmup: float = 0) -> "Schedule":
        """Multiplies by `factor` at each point, all given in steps or all as fractions."""
        mixes_steps_and_fractions = len({point < 1 for point in [*at, warmup] if point}) > 1
        if at != sorted(at) or mixes_steps_and_fractions:
            raise InputError(f"at is {at}: with warmup, use rising steps or rising fractions.")
        schedule = _linear_warmup(warmup)
        reached = warmup
        for drops, point in enumerate(at, 1):
            length = _length_argument(point) if point < 1 else {"steps": point - reached}
            schedule = schedule.hold(**length).jump(factor**drops)
            reached = point
        return schedule

    def over(self, steps: int) -> Callable[[int], float]:
        """Returns a function from a step, counted from 1, to its multiplier in a run of `steps`."""
        placed: list[_PlacedPhase] = []
        reached = 0
        value = self._start
        for number, phase in enumerate(self._phases):
            if phase.steps is not None:
                last = reached + phase.steps
            elif phase.until is not None:
                last = round(phase.until * steps)
            else:
                last = steps
            if last > steps:
                raise InputError(
                    f"phase {number} ends at step {last}, but the run has {steps} steps. "
                    "Shorten it, or give it as a fraction of the run."
                )
            if last < reached:
                raise InputError(
                    f"phase {number} ends at step {last}, before it starts at {reached}."
                )
            if phase.steps is None and phase.until is None and number < len(self._phases) - 1:
                raise InputError(f"phase {number} takes the rest of the run, but others follow it.")
            start = value if phase.start is None else phase.start
            value = start if phase.end is None else phase.end
            if phase.curve == "exponential" and not (start and value):
                raise InputError(f"phase {number} is exponential, so it cannot start or end at 0.")
            placed.append(_PlacedPhase(phase, reached, last - reached, start, value))
            reached = last

        def multiplier(step: int) -> float:
            for phase in placed:
                if step <= phase.first + phase.length:
                    return phase.multiplier_after(step - 1)
            return value  # After the last phase, the multiplier stays where that phase ended.

        return multiplier

    def as_settings(self) -> dict[str, Any]:
        """Returns the schedule as a `type` block of the settings."""
        phases = [phase.model_dump(exclude_defaults=True) for phase in self._phases]
        first, *others = phases or [{}]
        return {"type": "phases", "phases": [{"start": self._start, **first}, *others]}


def _length_argument(amount: float) -> dict[str, Any]:
    """Returns a phase's `until` for an amount between 0 and 1, and otherwise its `steps`."""
    return {"until": amount} if 0 < amount < 1 else {"steps": amount}


def _linear_warmup(warmup: float) -> Schedule:
    return Schedule(start=0).linear(1, **_length_argument(warmup))
