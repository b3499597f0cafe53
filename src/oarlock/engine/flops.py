"""How much of the devices' peak speed a run uses."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.data.transfer import to_device
from oarlock.engine.inputs import Inputs
from oarlock.random.context import Context
from oarlock.random.places import Places
from oarlock.random.scope import Scope
from oarlock.settings import Settings
from oarlock.tracking.peaks import peak_flops

_META = torch.device("meta")


def peak_of(settings: Settings, device: torch.device) -> float | None:
    """One device's FLOP/s."""
    if settings.log.peak_flops or device.type != "cuda":
        return settings.log.peak_flops
    precision = "tf32" if settings.tf32 and settings.precision == "fp32" else settings.precision
    return peak_flops(torch.cuda.get_device_name(device), precision)


def _added_product(_sum: Any, left: Any, right: Any, **_: Any) -> int:
    return 2 * math.prod(left) * right[-1]


def count_flops(twin: nn.Module, batch: Any, samples: int, dtype: torch.dtype) -> int:
    """Those of products, convolutions and attention, in a forward and a backward pass."""
    from torch.utils.flop_counter import FlopCounterMode

    scope = Scope(nn.Module(), [], _META, Places())
    counter = FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: _added_product})
    with scope.samples(0, range(samples)), torch.enable_grad(), counter:
        context = Context(1, 1, "train", torch.arange(samples, device=_META), {}, dtype, scope)
        args, kwargs = Inputs(twin).of(to_device(batch, _META, dtype), context)
        with _META:
            leaves = compat.tree_leaves(twin(*args, **kwargs))
        outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
        torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])
    return counter.get_total_flops()
