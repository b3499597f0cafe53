"""Low-rank adapters: two small matrices beside a linear layer's frozen weight."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oarlock import compat

DOWN = "lora_a"
UP = "lora_b"


@dataclass(frozen=True)
class LoraAdapter:
    """It is the layer's forward hook. The matrices are the layer's own, so its names stay."""

    scale: float
    dropout: float
    is_transposed: bool
    """Whether the layer keeps its weight as `[inputs, outputs]`, as GPT-2's do."""

    def apply_dropout(self, layer: nn.Module, x: Tensor) -> Tensor:
        return F.dropout(x, self.dropout, layer.training) if self.dropout else x

    def down(self, layer: nn.Module, x: Tensor) -> Tensor:
        return F.linear(x, compat.to_local(getattr(layer, DOWN))) * self.scale

    def up(self, layer: nn.Module, low: Tensor) -> Tensor:
        return F.linear(low, compat.to_local(getattr(layer, UP)))

    def __call__(self, layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        if getattr(layer, "applies_adapter", False):  # It is split, and adds before it sums.
            return output
        x = args[0] if args else next(iter(kwargs.values()))
        return output + self.up(layer, self.down(layer, self.apply_dropout(layer, x)))


def adapter_of(layer: nn.Module) -> LoraAdapter | None:
    return getattr(layer, "lora", None)


def attach_adapter(layer: Any, adapter: LoraAdapter, rank: int, seed: int) -> None:
    """As `peft` starts them: the first like a linear layer's weight, and the second at zero."""
    outputs, inputs = layer.weight.shape[:: -1 if adapter.is_transposed else 1]
    generator = torch.Generator().manual_seed(seed)
    down = torch.empty(rank, inputs, device="cpu")
    down.uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
    up = torch.zeros(outputs, rank, device="cpu")
    device = "cpu" if layer.weight.is_meta else layer.weight.device
    layer.register_parameter(DOWN, nn.Parameter(down.to(device, layer.weight.dtype)))
    layer.register_parameter(UP, nn.Parameter(up.to(device, layer.weight.dtype)))
    layer.lora = adapter
    layer.register_forward_hook(adapter, with_kwargs=True, prepend=True)


def trained_rows(model: nn.Module) -> dict[str, list[int]]:
    """Returns, for each weight that is trained only in part, those of its rows that are."""
    return getattr(model, "lora_rows", {})
