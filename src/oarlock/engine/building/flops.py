"""How much of the devices' peak speed a run uses."""

import multiprocessing
import os
from multiprocessing.connection import wait
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.data.transfer import to_device
from oarlock.engine.building.inputs import Inputs
from oarlock.parallel.counting import flop_counter
from oarlock.random.context import Context
from oarlock.random.places import Places
from oarlock.random.scope import Scope
from oarlock.settings import Settings
from oarlock.settings.registry import explain
from oarlock.system.orphans import end_with_parent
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


def count_flops(
    twin: nn.Module, batch: Any, samples: int, dtype: torch.dtype, was_traced: bool = False
) -> int:
    """Those of products, convolutions and attention, in a forward and a backward pass.

    In a fork, because a cache that the model fills outside itself would keep meta tensors. But a
    pipeline's model has run on the meta device already, backward too, and on a host with a GPU
    autograd refuses to work in a fork after that.
    """
    if was_traced:
        try:
            return _count(twin, batch, samples, dtype)
        except Exception as error:
            raise Uncounted(explain(error)) from None
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def count() -> None:
        end_with_parent()
        try:
            with torch.autograd.set_multithreading_enabled(False):
                writer.send(_count(twin, batch, samples, dtype))
        except Exception as error:  # It reads values, which the meta device does not have.
            writer.send(explain(error))
        os._exit(0)

    process = context.Process(target=count)
    with reader, writer:
        process.start()
        is_done = reader in wait([reader, process.sentinel], _MOST_SECONDS)
        answer = reader.recv() if is_done else "it gave no result"
    process.kill()
    process.join()
    if isinstance(answer, str):
        raise Uncounted(answer)
    return answer


def _count(twin: nn.Module, batch: Any, samples: int, dtype: torch.dtype) -> int:
    scope, counter = Scope(nn.Module(), [], _META, Places()), flop_counter()
    with scope.samples(0, range(samples)), torch.enable_grad(), counter:
        context = Context(1, 1, "train", torch.arange(samples, device=_META), {}, dtype, scope)
        args, kwargs = Inputs(twin).of(to_device(batch, _META, dtype), context)
        with _META:
            leaves = compat.tree_leaves(twin(*args, **kwargs))
        outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
        torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])
    return counter.get_total_flops()
