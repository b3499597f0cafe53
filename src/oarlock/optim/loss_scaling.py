"""What a loss total is multiplied by before the backward pass, when its count is not yet known."""

import math

import torch
from torch import Tensor

from oarlock.distributed.scalars import Scalar, as_tensor
from oarlock.settings import Settings


class FixedLossScaler:
    """The batch size stands in for the count. A power of two, so undoing it rounds nothing."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        estimate = 2.0 ** round(math.log2(settings.batch.size))
        self.factor = torch.tensor(1 / estimate, dtype=torch.float64, device=device)

    def adapt(self, norm: Scalar, count: Scalar) -> None:
        """Learns from a finished step."""

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state.get(name, tensor))

    def logged_values(self) -> dict[str, float]:
        """For the training record."""
        return {}


class DynamicLossScaler(FixedLossScaler):
    """For fp16: a loss scale over the last step's count, kept on the device."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.scale = torch.full_like(self.factor, settings.loss_scale.initial)
        self.factor *= self.scale
        self._clean_steps = torch.zeros_like(self.factor)
        self._growth_every = settings.loss_scale.growth_every

    def adapt(self, norm: Scalar, count: Scalar) -> None:
        norm, count = (as_tensor(figure, self.factor.device) for figure in (norm, count))
        overflow = ~norm.isfinite()
        estimate = torch.where(count > 0, count.log2().round().exp2(), self.scale / self.factor)
        self._clean_steps.add_(1).masked_fill_(overflow, 0)
        grow = self._clean_steps >= self._growth_every
        self._clean_steps.masked_fill_(grow, 0)
        self.scale.mul_(torch.where(overflow, 0.5, torch.where(grow, 2.0, 1.0)))
        self.scale.clamp_(2.0**-24, 2.0**48)
        self.factor.copy_(self.scale / estimate)

    def state_dict(self) -> dict[str, Tensor]:
        return {"factor": self.factor, "scale": self.scale, "clean_steps": self._clean_steps}

    def logged_values(self) -> dict[str, float]:
        return {"loss_scale": self.scale.item()}


def create_loss_scaler(settings: Settings, device: torch.device) -> FixedLossScaler:
    return (DynamicLossScaler if settings.precision == "fp16" else FixedLossScaler)(
        settings, device
    )
