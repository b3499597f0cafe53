"""How much of the devices' peak speed a run uses."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.compat.flops import flop_counter
from oarlock.compat.graph_walk import dry_run_backward
from oarlock.data.transfer import to_host
from oarlock.engine.building.inputs import ModelInputs
from oarlock.errors import OarlockError
from oarlock.parallel.meta import SubprocessFailure, run_in_subprocess
from oarlock.settings import Settings
from oarlock.tracking.gpu_specs import peak_flops

_META = torch.device("meta")
_MOST_SECONDS = 120


class FlopCountError(Exception):
    pass


def device_peak_flops(settings: Settings, device: torch.device) -> float | None:
    """One device's FLOP/s."""
    if settings.log.peak_flops or device.type != "cuda":
        return settings.log.peak_flops
    precision = "tf32" if settings.tf32 and settings.precision == "fp32" else settings.precision
    return peak_flops(torch.cuda.get_device_name(device), precision)


def count_flops(twin: nn.Module, batch: Any, samples: int, dtype: torch.dtype) -> int:
    """Those of products, convolutions and attention, in a forward and a backward pass."""
    count = functools.partial(_count, twin, to_host(batch), samples, dtype)
    try:
        return run_in_subprocess(count, _MOST_SECONDS)
    except (SubprocessFailure, OarlockError) as error:
        raise FlopCountError(str(error)) from None


def _count(twin: nn.Module, batch: Any, samples: int, dtype: torch.dtype) -> int:
    given = ModelInputs(twin).trial_arguments(batch, range(samples), _META, dtype)
    with given as (args, kwargs, _), torch.enable_grad(), flop_counter() as counter:
        with _META:
            leaves = compat.tree_leaves(twin(*args, **kwargs))
        outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
        dry_run_backward(outputs)
    return counter.get_total_flops()
