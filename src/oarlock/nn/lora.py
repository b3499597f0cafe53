"""Low-rank adapters (LoRA), which add two small matrices beside a linear layer's frozen weight.

The layer is not wrapped or replaced. The matrices become parameters of the layer itself, and a
forward hook applies them, so the names of the model's own weights stay as they are.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DOWN = "lora_a"
"""The name of the parameter that projects a layer's input down to the adapter's rank."""
UP = "lora_b"
"""The name of the parameter that projects from the adapter's rank up to the layer's output."""


@dataclass(frozen=True)
class LoraAdapter:
    """The forward hook that adds `up(down(dropout(input)))` to a linear layer's output.

    Attributes:
        scale: The factor on the adapter's output.
        dropout: The dropout rate on the adapter's input.
        is_transposed: Whether the layer keeps its weight as `[inputs, outputs]`, as GPT-2's do.
    """

    scale: float
    dropout: float
    is_transposed: bool

    def __call__(
        self, layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: Tensor
    ) -> Tensor:
        if not layer.lora_is_on:
            return output
        x = args[0] if args else next(iter(kwargs.values()))
        if self.dropout:
            x = F.dropout(x, self.dropout, layer.training)
        low_rank = F.linear(x, getattr(layer, DOWN)) * self.scale
        return output + F.linear(low_rank, getattr(layer, UP))


def adapter_of(layer: nn.Module) -> LoraAdapter | None:
    """Returns the layer's adapter, if it has one."""
    return getattr(layer, "lora", None)


def attach_adapter(layer: Any, adapter: LoraAdapter, rank: int, seed: int) -> None:
    """Gives a linear layer an adapter whose matrices have the inner dimension `rank`.

    The matrices are initialised as in `peft`: `lora_a` like a linear layer's weight, and `lora_b`
    with zeros. If the layer is on the meta device, they are made on the CPU.
    """
    if adapter.is_transposed:
        inputs, outputs = layer.weight.shape
    else:
        outputs, inputs = layer.weight.shape
    generator = torch.Generator().manual_seed(seed)
    down = torch.empty(rank, inputs, device="cpu")
    down.uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
    up = torch.zeros(outputs, rank, device="cpu")
    device = "cpu" if layer.weight.is_meta else layer.weight.device
    layer.register_parameter(DOWN, nn.Parameter(down.to(device, layer.weight.dtype)))
    layer.register_parameter(UP, nn.Parameter(up.to(device, layer.weight.dtype)))
    layer.lora = adapter
    layer.lora_is_on = True
    layer.register_forward_hook(adapter, with_kwargs=True, prepend=True)


@contextlib.contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    """Has a model compute as it would without its adapters, for the length of a block."""
    layers: list[Any] = [layer for layer in model.modules() if adapter_of(layer) is not None]
    for layer in layers:
        layer.lora_is_on = False
    try:
        yield
    finally:
        for layer in layers:
            layer.lora_is_on = True


def trained_rows(model: nn.Module) -> dict[str, list[int]]:
    """Returns the trained rows of each weight whose other rows stay frozen, by weight name."""
    return getattr(model, "lora_rows", {})
