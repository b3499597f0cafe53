"""How much of the devices' peak speed a run uses."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.compat.graph_walk import rehearse_backward
from oarlock.data.transfer import to_host
from oarlock.engine.building.inputs import Inputs
from oarlock.errors import OarlockError
from oarlock.parallel.apart import FailedApart, apart
from oarlock.parallel.counting import flop_counter
from oarlock.settings import Settings
from oarlock.tracking.speed.peaks import peak_flops

_META = torch.device("meta")
_MOST_SECONDS = 120


class Uncounted(Exception):
    pass


def peak_of(settings: Settings, device: torch.device) -> float | None:
    """One device's FLOP/s."""
    if settings.log.peak_flops or device.type != "cuda":
        return settings.log.peak_flops
    precision = "tf32" if settings.tf32 and settings.precision == "fp32" else settings.precision
    return peak_flops(torch.cuda.get_device_name(device), precision)


def count_flops(twin: nn.Module, batch: Any, samples: int, dtype: torch.dtype) -> int:
    """Those of products, convolutions and attention, in a forward and a backward pass."""
    count = functools.partial(_count, twin, to_host(batch), samples, dtype)
    try:
        return apart(count, _MOST_SECONDS)
    except (FailedApart, OarlockError) as error:
        raise Uncounted(str(error)) from None


def _count(twin: nn.Module, batch: Any, samples: int, dtype: torch.dtype) -> int:
    given = Inputs(twin).for_a_trial(batch, range(samples), _META, dtype)
    with given as (args, kwargs, _), torch.enable_grad(), flop_counter() as counter:
        with _META:
            leaves = compat.tree_leaves(twin(*args, **kwargs))
        outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
        rehearse_backward(outputs)
    return counter.get_total_flops()
