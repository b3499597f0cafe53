"""Finds the two figures behind `peak_flops_share`: a pass's FLOPs and the device's peak FLOP/s."""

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
_TIMEOUT_SECONDS = 120


class FlopCountError(Exception):
    """The model could not be run on the meta device, so its FLOPs are not known."""


def device_peak_flops(settings: Settings, device: torch.device) -> float | None:
    """Returns one device's peak FLOP/s, from `log.peak_flops` or else by the GPU's name."""
    if settings.log.peak_flops or device.type != "cuda":
        return settings.log.peak_flops
    precision = "tf32" if settings.tf32 and settings.precision == "fp32" else settings.precision
    return peak_flops(torch.cuda.get_device_name(device), precision)


def count_flops(meta_copy: nn.Module, batch: Any, samples: int, dtype: torch.dtype) -> int:
    """Returns the FLOPs of one forward and backward pass over a batch of `samples` samples.

    It counts matrix products, convolutions and attention. The pass runs in a subprocess, on a copy
    of the model that is on the meta device.
    """
    count = functools.partial(_run_and_count, meta_copy, to_host(batch), samples, dtype)
    try:
        return run_in_subprocess(count, _TIMEOUT_SECONDS)
    except (SubprocessFailure, OarlockError) as error:
        raise FlopCountError(str(error)) from None


def _run_and_count(meta_copy: nn.Module, batch: Any, samples: int, dtype: torch.dtype) -> int:
    with (
        ModelInputs(meta_copy).trial_arguments(batch, range(samples), _META, dtype) as arguments,
        torch.enable_grad(),
        flop_counter() as counter,
    ):
        with _META:
            leaves = compat.tree_leaves(meta_copy(*arguments.args, **arguments.kwargs))
        outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
        dry_run_backward(outputs)
    return counter.get_total_flops()
