"""The values that validation has given so far, for plateau schedules and for `stop`."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from oarlock.errors import InputError, suggest
from oarlock.settings.schema import StopConfig


def metric_key(name: str) -> str:
    """Returns a metric's name as an evaluation has it. Settings may put its whole split first."""
    return name.removeprefix("validation/")


class ValidationHistory:
    """Keeps some metrics of every evaluation. What follows from them needs no state of its own."""

    def __init__(self) -> None:
        self._by_step: dict[int, dict[str, float]] = {}

    def record(self, step: int, metrics: Mapping[str, Any], wanted: Iterable[str]) -> None:
        """Keeps the `wanted` metrics of the evaluation after a step."""
        for name in map(metric_key, wanted):
            value = metrics.get(name, "")
            if not isinstance(value, int | float | None):
                known = [other for other in metrics if other not in ("step", "split")]
                raise InputError(
                    f"The settings watch '{name}', but validation gave no such number. "
                    f"{suggest(name, known)}"
                )
            self._by_step.setdefault(step, {})[name] = math.nan if value is None else value

    def value_at(self, step: int, metric: str) -> float | None:
        """Returns a metric's value after a step, or None if it was not evaluated there."""
        return self._by_step.get(step, {}).get(metric_key(metric))

    def has_stalled(self, config: StopConfig) -> bool:
        """Returns whether the last `patience` evaluations have brought no new best."""
        sign = 1 if config.lowest else -1
        best = math.inf
        since_best = 0
        for step in sorted(self._by_step):
            value = self.value_at(step, config.metric)
            if value is not None and sign * value < best:
                best = sign * value
                since_best = 0
            elif value is not None:
                since_best += 1
        return since_best >= config.patience

    def state_dict(self) -> dict[int, dict[str, float]]:
        """Returns the metrics by step."""
        return self._by_step

    def load_state_dict(self, state: Mapping[int, Any]) -> None:
        """Takes saved metrics. Checkpoints of version 0.1.0 have only the loss of each step."""
        self._by_step = {
            step: values if isinstance(values, dict) else {"loss": values}
            for step, values in state.items()
        }
