"""How much of the devices' peak speed a run uses."""

import torch

from oarlock.settings import Settings
from oarlock.tracking.peaks import peak_flops


def peak_of(settings: Settings, device: torch.device) -> float | None:
    """One device's FLOP/s."""
    if settings.log.peak_flops or device.type != "cuda":
        return settings.log.peak_flops
    precision = "tf32" if settings.tf32 and settings.precision == "fp32" else settings.precision
    return peak_flops(torch.cuda.get_device_name(device), precision)
