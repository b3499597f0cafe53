"""Decides on the device whether a step's update is made."""

import math
from typing import Any

import torch
from torch import Tensor

from oarlock.distributed import scalars
from oarlock.distributed.scalars import Scalar
from oarlock.settings.schema.monitoring import GuardConfig

_LEAST_STEPS_SEEN = 10


class SkipStepPolicy:
    def __init__(self, settings: GuardConfig, device: torch.device) -> None:
        self._settings = settings
        self.steps_to_skip = set(settings.pass_over)
        self._usual = torch.zeros((), dtype=torch.float64, device=device)
        """The mean logarithm of recent gradient norms."""
        self._seen = torch.zeros_like(self._usual)

    def should_skip(self, step: int, norm: Scalar) -> Scalar:
        if step in self.steps_to_skip:
            return True
        is_broken: Any = ~norm.isfinite() if isinstance(norm, Tensor) else not math.isfinite(norm)
        if self._settings.spike is None:
            return is_broken
        norm = scalars.as_tensor(norm, self._usual.device)
        return is_broken | scalars.item_if_free(self._is_spike(norm, self._settings.spike))

    def _is_spike(self, norm: Tensor, spike: float) -> Tensor:
        window = self._settings.window
        is_known = self._seen >= min(window, _LEAST_STEPS_SEEN)
        limit = torch.where(is_known, self._usual + math.log(spike), math.inf)
        size = norm.log()
        counts = size.isfinite()
        self._seen += counts
        # A spike counts as far as the limit, so a lasting rise becomes the usual norm.
        change = (size.minimum(limit) - self._usual) / self._seen.clamp(1, window)
        self._usual += torch.where(counts, change, 0)
        return size > limit

    def state_dict(self) -> dict[str, Tensor]:
        return {"usual": self._usual, "seen": self._seen}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in state.items():
            self.state_dict()[name].copy_(tensor)
