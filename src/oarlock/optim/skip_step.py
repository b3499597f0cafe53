"""Decides from the gradient norm whether to skip a step's update.

On an accelerator the decision is a tensor, which a fused optimizer reads there, so the host does
not have to wait for the norm.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from oarlock.distributed import scalars
from oarlock.distributed.scalars import Scalar
from oarlock.settings.schema.monitoring import GuardConfig

# No norm counts as a spike until this many norms have been seen, or `guard.window` if it is less.
_MIN_NORMS_SEEN = 10


class SkipStepPolicy:
    """Skips an update whose gradient norm is not finite, or is a spike.

    A spike is a norm of more than `guard.spike` times the running geometric mean of the norms.

    Attributes:
        steps_to_skip: The steps that are skipped whatever their norm. It starts as
            `guard.pass_over`, and a rollback adds to it.
    """

    def __init__(self, settings: GuardConfig, device: torch.device) -> None:
        self._settings = settings
        self.steps_to_skip = set(settings.pass_over)
        self._mean_log_norm = torch.zeros((), dtype=torch.float64, device=device)
        self._norms_seen = torch.zeros_like(self._mean_log_norm)

    def should_skip(self, step: int, norm: Scalar) -> Scalar:
        """Returns whether to skip this step's update, as a bool or as a tensor on the device.

        Call it once a step, because it also adds the norm to the running mean.
        """
        if step in self.steps_to_skip:
            return True
        is_not_finite = ~norm.isfinite() if isinstance(norm, Tensor) else not math.isfinite(norm)
        if self._settings.spike is None:
            return is_not_finite
        norm = scalars.as_tensor(norm, self._mean_log_norm.device)
        is_spike = scalars.item_if_free(self._observe_norm(norm, self._settings.spike))
        return is_not_finite | (is_spike if isinstance(is_spike, Tensor) else bool(is_spike))

    def _observe_norm(self, norm: Tensor, spike_factor: float) -> Tensor:
        """Adds a norm to the running mean, and returns whether the norm is a spike."""
        window = self._settings.window
        has_history = self._norms_seen >= min(window, _MIN_NORMS_SEEN)
        log_limit = torch.where(has_history, self._mean_log_norm + math.log(spike_factor), math.inf)
        log_norm = norm.log()
        is_finite = log_norm.isfinite()
        self._norms_seen += is_finite
        # A spike enters the mean capped at the limit, so a lasting rise becomes the new normal.
        deviation = log_norm.minimum(log_limit) - self._mean_log_norm
        change = deviation / self._norms_seen.clamp(1, window)
        self._mean_log_norm += torch.where(is_finite, change, 0)
        return log_norm > log_limit

    def state_dict(self) -> dict[str, Tensor]:
        """Returns the running mean of the norms' logarithms, and how many norms it has seen."""
        return {"usual": self._mean_log_norm, "seen": self._norms_seen}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restores the state that `state_dict` returned."""
        for name, tensor in state.items():
            self.state_dict()[name].copy_(tensor)
