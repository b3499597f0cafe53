"""Chooses the factor that multiplies a micro-batch's loss before the backward pass.

A step's loss is a total divided by a count, such as the number of tokens in the global batch. That
count is not known until all ranks have run all their micro-batches. So each total is multiplied by
one over an estimate of the count, which keeps the gradients near their final size, and
`Optimizer.update` corrects them afterwards. The estimate is a power of two, so undoing it rounds
nothing. Under fp16, the factor also includes a dynamic loss scale.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from oarlock.distributed.scalars import Scalar, as_tensor
from oarlock.settings import Settings


class FixedLossScaler:
    """Takes the batch size as the estimate of the count, for the whole run.

    Attributes:
        factor: The scalar tensor that multiplies each loss total.
    """

    def __init__(self, settings: Settings, device: torch.device) -> None:
        estimated_count = 2.0 ** round(math.log2(settings.batch.size))
        self.factor = torch.tensor(1 / estimated_count, dtype=torch.float64, device=device)

    def update(self, norm: Scalar, count: Scalar) -> None:
        """Does nothing. A dynamic scaler adjusts its factor here, from a step's norm and count."""

    def state_dict(self) -> dict[str, Tensor]:
        """Returns the tensors that a checkpoint has to save."""
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restores the entries that `state` has, which is none if the saved run was not in fp16."""
        for name, tensor in self.state_dict().items():
            tensor.copy_(state.get(name, tensor))

    def logged_values(self) -> dict[str, float]:
        """Returns the values to log with a step's metrics."""
        return {}


class DynamicLossScaler(FixedLossScaler):
    """Scales the loss for fp16, as `torch.amp.GradScaler` does, without waiting for the device.

    The scale halves after an overflow, and doubles after `loss_scale.growth_every` steps without
    one. The factor is the scale divided by the last step's count, rounded to a power of two.
    """

    def __init__(self, settings: Settings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.scale = torch.full_like(self.factor, settings.loss_scale.initial)
        self.factor *= self.scale
        self._clean_steps = torch.zeros_like(self.factor)
        self._growth_every = settings.loss_scale.growth_every

    def update(self, norm: Scalar, count: Scalar) -> None:
        """Adjusts the scale and the estimated count. A non-finite norm means an overflow."""
        norm = as_tensor(norm, self.factor.device)
        count = as_tensor(count, self.factor.device)
        overflow = ~norm.isfinite()
        # A step that counted nothing keeps the previous estimate.
        estimate = torch.where(count > 0, count.log2().round().exp2(), self.scale / self.factor)
        self._clean_steps.add_(1).masked_fill_(overflow, 0)
        grow = self._clean_steps >= self._growth_every
        self._clean_steps.masked_fill_(grow, 0)
        self.scale.mul_(torch.where(overflow, 0.5, torch.where(grow, 2.0, 1.0)))
        self.scale.clamp_(2.0**-24, 2.0**48)
        self.factor.copy_(self.scale / estimate)

    def state_dict(self) -> dict[str, Tensor]:
        """Returns the factor, the scale, and the number of steps since the scale last changed."""
        return {"factor": self.factor, "scale": self.scale, "clean_steps": self._clean_steps}

    def logged_values(self) -> dict[str, float]:
        """Returns the loss scale, to log with a step's metrics. This waits for the device."""
        return {"loss_scale": self.scale.item()}


def create_loss_scaler(settings: Settings, device: torch.device) -> FixedLossScaler:
    """Returns a dynamic scaler under fp16, and otherwise a fixed one."""
    if settings.precision == "fp16":
        return DynamicLossScaler(settings, device)
    return FixedLossScaler(settings, device)
