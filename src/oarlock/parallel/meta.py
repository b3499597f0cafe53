"""Builds a model without memory for its parameters, and allocates each rank's shards."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from oarlock import compat


@contextlib.contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Buffers and plain tensors stay real, so rotary tables and masks are right by construction."""

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta:
            return None  # It is being tied.
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):
        yield


@contextlib.contextmanager
def hidden(parameters: Iterable[tuple[nn.Module, str]]) -> Iterator[None]:
    """Takes these out of their modules meanwhile, away from code that goes through them all."""
    slots = [(compat.tensor_tables(module)[0], name) for module, name in parameters]
    taken = [table.pop(name) for table, name in slots]
    try:
        yield
    finally:
        for (table, name), parameter in zip(slots, taken, strict=True):
            table[name] = parameter


def allocate(model: nn.Module, device: torch.device, buffer_device: torch.device) -> list[str]:
    """Like `to_empty`, but keeps ties and real buffers. Returns the names of what has no values."""
    empty = []
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            real = nn.Parameter(torch.empty_like(parameter, device=device), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, real)
            empty.append(name)
    for name, buffer in model.named_buffers():
        if buffer.is_meta:
            torch.utils.swap_tensors(buffer, torch.empty_like(buffer, device=buffer_device))
            empty.append(name)
    return empty
