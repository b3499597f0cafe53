"""Fakes what a dry run lacks: the job's other ranks, and the planned device.

The dry run is rank 0 of a job whose other ranks are assumed to do exactly the same. It runs CPU
operators even when the plan is for GPUs. Where a GPU's kernel would keep less memory than the CPU's
kernel, the call is changed so that the CPU keeps no more than the GPU.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import bias

from oarlock.compat import tracing
from oarlock.cpu.gpu_emulation import emulate_gpu
from oarlock.cpu.switches import use_cpu_switches
from oarlock.patching import patch
from oarlock.settings.schema import CpuConfig
from oarlock.shape_only.inference import tensors_in
from oarlock.shape_only.mode import OperatorOverride, ShapeOnlyMode


@contextlib.contextmanager
def fake_job(ranks: int) -> Iterator[None]:
    """Makes this process rank 0 of a job of `ranks` ranks, with PyTorch's fake backend."""
    # `init_process_group` installs a hook that puts the rank in front of every traceback. This
    # patch restores the earlier hook afterwards.
    with patch(sys, excepthook=sys.excepthook):
        tracing.init_fake_process_group(ranks)
    try:
        with patch(dist, new_subgroups_by_enumeration=_new_fake_subgroup):
            yield
    finally:
        dist.destroy_process_group()


def _new_fake_subgroup(groups: list[list[int]], *_: object, **__: object) -> tuple[Any, list[Any]]:
    """Makes one process group with rank 0 in it, in place of `groups`. Only its size matters."""
    group = dist.new_group(list(range(len(groups[0]))))
    return group, [group]


def fake_collectives(mode: ShapeOnlyMode, is_gloo: bool) -> dict[str, OperatorOverride]:
    """Returns stand-ins for the collective operators, for use as `mode.overrides`.

    Each stand-in gives results of the right shapes. With `is_gloo`, the stand-ins also record the
    temporary buffer that gloo gathers into and scatters from.
    """

    def record_gloo_copy(tensor: Tensor) -> None:
        if is_gloo:
            copy = mode.tracker.allocate(tensor.nbytes)
            copy.kind = mode.allocation_of(tensor).kind
            copy.resize(0)

    def in_place_collective(operator: object, *args: object, **_: object) -> object:
        return tracing.fake_collective_result(operator, args)

    def fsdp_operator(operator: object, *args: object, **kwargs: object) -> object:
        tensors = tensors_in([args, *kwargs.values()])
        for tensor in tensors:
            allocation = mode.allocation_of(tensor)
            allocation.kind = "gathered"
            allocation.values = "unknown"
        if tracing.returns_nothing(operator):
            return None
        record_gloo_copy(max(tensors, key=Tensor.numel))
        return tracing.fake_collective_result(operator, args)

    def all_gather(_: object, local: Tensor, size: int, group: str) -> Tensor:
        full = torch.cat([local] * size)
        record_gloo_copy(full)
        return full

    def reduce_scatter(_: object, full: Tensor, reduction: str, size: int, group: str) -> Tensor:
        local = full.chunk(size)[0].clone()
        record_gloo_copy(full)
        return local

    def all_to_all(
        _: object, rows: Tensor, receive_counts: list[int], send_counts: list[int], group: str
    ) -> Tensor:
        # If the counts allow it, assume that every rank sends rank 0 the same rows that rank 0
        # sends to itself.
        if receive_counts == [send_counts[0]] * len(send_counts):
            return torch.cat([rows[: send_counts[0]]] * len(send_counts))
        return rows.new_empty(sum(receive_counts), *rows.shape[1:])

    overrides: dict[str, OperatorOverride] = {
        "c10d": in_place_collective,
        tracing.ALL_REDUCE: lambda _, local, *__: local.clone(),
        tracing.ALL_GATHER: all_gather,
        tracing.REDUCE_SCATTER: reduce_scatter,
        tracing.ALL_TO_ALL: all_to_all,
        tracing.WAIT: lambda _, tensor: tensor,
    }
    for name in tracing.FSDP_OPERATORS:
        overrides[name] = fsdp_operator
    return overrides


@contextlib.contextmanager
def emulate_device(is_cpu: bool, cpu_config: CpuConfig) -> Iterator[None]:
    """Makes the CPU's operators keep the same tensors in memory as the planned device would."""
    if is_cpu:
        # `plain_scalars` reads values, which shape-only tensors lack, and `huge_pages` allocates
        # real memory through NumPy.
        usable = cpu_config.model_copy(update={"plain_scalars": False, "huge_pages": False})
        with use_cpu_switches(usable), patch(bias, causal_lower_right=_dense_lower_right):
            yield
        return
    all_off = cpu_config.model_copy(update=dict.fromkeys(CpuConfig.model_fields, False))
    attend = functools.partial(_attend_without_dropout, F.scaled_dot_product_attention)
    functools.update_wrapper(attend, F.scaled_dot_product_attention)  # PyTorch reads its name.
    with (
        use_cpu_switches(all_off),
        emulate_gpu(),
        # A GPU's fused kernels need no mask for this bias.
        patch(bias, causal_lower_right=lambda queries, keys: None),
        patch(F, scaled_dot_product_attention=attend),
        # Without oneDNN, an LSTM keeps its gates and states, and not that kernel's workspace.
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
    ):
        yield


def _dense_lower_right(queries: int, keys: int) -> Tensor:
    """Returns the attention bias `causal_lower_right` as a boolean mask.

    PyTorch's version is a tensor subclass, which cannot be constructed under a dispatch mode.
    """
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)


def _attend_without_dropout(attend: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Calls `attend` with its fifth argument, `dropout_p`, set to 0.

    With dropout, the CPU's kernel saves all attention scores, whereas a GPU's kernel saves none.
    """
    later_args = dict(zip(["is_causal", "scale", "enable_gqa"], args[5:], strict=False))
    return attend(*args[:4], **later_args, **kwargs | {"dropout_p": 0.0})
