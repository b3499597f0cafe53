"""Decides on the device whether a step's update is made."""

import math

import torch
from torch import Tensor

from oarlock.settings.faults import Guard

_LEAST_STEPS_SEEN = 10


class Gate:
    def __init__(self, settings: Guard, device: torch.device) -> None:
        self._settings = settings
        self.passed_over = set(settings.pass_over)
        self._usual = torch.zeros((), dtype=torch.float64, device=device)
        """The mean logarithm of recent gradient norms."""
        self._seen = torch.zeros_like(self._usual)

    def skips(self, step: int, norm: Tensor) -> Tensor:
        if step in self.passed_over:
            return torch.ones_like(norm, dtype=torch.bool)
        is_finite, spike, window = norm < math.inf, self._settings.spike, self._settings.window
        if spike is None:
            return ~is_finite
        is_known = self._seen >= min(window, _LEAST_STEPS_SEEN)
        limit, size = torch.where(is_known, self._usual + math.log(spike), math.inf), norm.log()
        counts = size.isfinite()
        self._seen += counts
        # A spike counts as far as the limit, so a lasting rise becomes the usual norm.
        change = (size.minimum(limit) - self._usual) / self._seen.clamp(1, window)
        self._usual += torch.where(counts, change, 0)
        return ~is_finite | (size > limit)

    def state(self) -> dict[str, Tensor]:
        return {"usual": self._usual, "seen": self._seen}

    def load(self, state: dict[str, Tensor]) -> None:
        for name, tensor in state.items():
            self.state()[name].copy_(tensor)
