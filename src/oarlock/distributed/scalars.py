"""A step's scalars: tensors on an accelerator, which must not be waited for, and numbers on a CPU.

There, an operator on a scalar costs a hundred times the arithmetic. Code that uses Python's
operators and these functions serves both.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from oarlock import compat
from oarlock.cpu.switches import cpu_switches

Scalar = float | Tensor


def is_free_to_read(device: torch.device) -> bool:
    """Whether nothing is queued there."""
    return device.type == "cpu" and cpu_switches.plain_scalars


def as_tensor(figure: Scalar, device: torch.device) -> Tensor:
    if isinstance(figure, Tensor):
        # The host would read a copy from a device that it had not waited for.
        return figure.to(device, torch.float64, non_blocking=device.type != "cpu")
    return torch.full((), figure, dtype=torch.float64, device=device)  # A copy would wait.


def stack(figures: Sequence[Scalar], device: torch.device) -> Tensor:
    if is_free_to_read(device):
        return torch.tensor(figures, dtype=torch.float64, device=device)
    return torch.stack([as_tensor(figure, device) for figure in figures])


def unstack(figures: Tensor) -> Sequence[Scalar]:
    return figures.tolist() if is_free_to_read(figures.device) else figures.unbind()


def item_if_free(tensor: Tensor) -> Scalar:
    return tensor.item() if is_free_to_read(tensor.device) else tensor


def clamp_max(figure: Scalar, limit: float) -> Scalar:
    return figure.clamp(max=limit) if isinstance(figure, Tensor) else min(figure, limit)


def sum_of_squares(tensors: list[Tensor]) -> Scalar:
    """In fp64, from each tensor's norm."""
    norms = compat.foreach_norm(tensors)
    if is_free_to_read(tensors[0].device):
        return sum(norm * norm for norm in map(Tensor.item, norms))
    together = torch.stack(norms).double()
    return together.dot(together)


def multiply_(tensors: list[Tensor], factor: Scalar) -> None:
    if isinstance(factor, Tensor):  # Offloaded gradients are on the host.
        compat.foreach_multiply_(tensors, factor.to(tensors[0].device, tensors[0].dtype.to_real()))
    elif factor != 1:
        compat.foreach_multiply_(tensors, factor)
