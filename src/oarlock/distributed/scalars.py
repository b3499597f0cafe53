"""Arithmetic on a step's scalars, such as the loss and the gradient norm, on any device.

On an accelerator a scalar stays a tensor, because reading it would make the host wait for the
device. On a CPU it is a Python float, because an operator on a scalar tensor costs a hundred times
as much as the arithmetic. Code that uses only Python's operators and these functions serves both.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from oarlock import compat
from oarlock.cpu.switches import cpu_switches

Scalar = float | Tensor
"""A Python number on a CPU, and a tensor with no dimensions on an accelerator."""


def is_free_to_read(device: torch.device) -> bool:
    """Returns whether scalars are Python numbers on this device, and not tensors.

    That holds on a CPU, where reading a tensor waits for nothing, unless
    `runtime.cpu.plain_scalars` is off.
    """
    return device.type == "cpu" and cpu_switches.plain_scalars


def as_tensor(scalar: Scalar, device: torch.device) -> Tensor:
    """Returns the scalar as an fp64 tensor on the device, without waiting for an accelerator."""
    if isinstance(scalar, Tensor):
        # A copy to the host has to block, or the host might read it before it has arrived.
        return scalar.to(device, torch.float64, non_blocking=device.type != "cpu")
    # `torch.tensor` would copy from the host, which waits for the device.
    return torch.full((), scalar, dtype=torch.float64, device=device)


def stack(scalars: Sequence[Scalar], device: torch.device) -> Tensor:
    """Returns the scalars as one fp64 vector on the device."""
    if is_free_to_read(device):
        return torch.tensor(scalars, dtype=torch.float64, device=device)
    return torch.stack([as_tensor(scalar, device) for scalar in scalars])


def unstack(vector: Tensor) -> Sequence[Scalar]:
    """Splits a vector into scalars. It is the inverse of `stack`."""
    return vector.tolist() if is_free_to_read(vector.device) else vector.unbind()


def item_if_free(tensor: Tensor) -> Scalar:
    """Returns the tensor's number on a CPU, and the tensor itself on an accelerator."""
    return tensor.item() if is_free_to_read(tensor.device) else tensor


def clamp_max(scalar: Scalar, limit: float) -> Scalar:
    """Returns the smaller of the scalar and the limit."""
    return scalar.clamp(max=limit) if isinstance(scalar, Tensor) else min(scalar, limit)


def sum_of_squares(tensors: list[Tensor]) -> Scalar:
    """Returns the sum of the squares of all elements, added up in fp64 from the tensors' norms."""
    norms = compat.foreach_norm(tensors)
    if is_free_to_read(tensors[0].device):
        return sum(norm * norm for norm in map(Tensor.item, norms))
    vector = torch.stack(norms).double()
    return vector.dot(vector)


def multiply_(tensors: list[Tensor], factor: Scalar) -> None:
    """Multiplies tensors of one device and dtype by the factor, in place."""
    if isinstance(factor, Tensor):
        # The factor may be on another device, because offloaded gradients are on the host.
        compat.foreach_multiply_(tensors, factor.to(tensors[0].device, tensors[0].dtype.to_real()))
    elif factor != 1:
        compat.foreach_multiply_(tensors, factor)
