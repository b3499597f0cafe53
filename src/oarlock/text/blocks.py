"""The layers of a modern decoder."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import oarlock.nn

__all__ = ["Attention", "Block", "Cache", "RMSNorm", "Rotary", "SwiGLU"]


class Cache:
    """The keys and values of the tokens so far, so that a model needs only those that follow."""

    def __init__(self) -> None:
        self._layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def length(self, layer: nn.Module) -> int:
        return self._layers[layer][0].shape[2] if layer in self._layers else 0

    def extend(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Adds the layer's, shaped `[batch, heads, length, size]`, and returns all of them."""
        if layer in self._layers:
            keys, values = self._layers[layer]
            key = torch.cat([keys, key], 2)
            value = torch.cat([values, value], 2)
        self._layers[layer] = key, value
        return key, value

    def copy(self, samples: Tensor | None = None) -> "Cache":
        """One that goes its own way from here: of these samples, which may repeat, or of all."""
        other = Cache()
        rows = slice(None) if samples is None else samples
        other._layers = {layer: (k[rows], v[rows]) for layer, (k, v) in self._layers.items()}
        return other


class RMSNorm(nn.Module):
    """Normalises in fp32 at least, and returns the input's dtype, whatever the weight's is."""

    def __init__(self, width: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        exact = x.to(torch.promote_types(x.dtype, torch.float32))
        return F.rms_norm(exact, x.shape[-1:], self.weight.to(exact.dtype), self.eps).to(x.dtype)


def _slowed(
    speeds: Tensor,
    factor: float,
    low_freq_factor: float | None = None,
    high_freq_factor: float = 4.0,
    original_max_position_embeddings: float = 8192,
) -> Tensor:
    """Slows every pair by `factor`, or as Llama 3 does, those that turn few times in a sequence."""
    if low_freq_factor is None:
        return speeds / factor
    turns = original_max_position_embeddings * speeds / (2 * math.pi)
    kept = ((turns - low_freq_factor) / (high_freq_factor - low_freq_factor)).clamp(0, 1)
    return speeds * (kept + (1 - kept) / factor)


class Rotary(nn.Module):
    """Turns each pair of channels `(i, i + size/2)` by an angle that grows with position."""

    cos: Tensor
    sin: Tensor

    def __init__(
        self, head_size: int, length: int, base: float, scaling: Mapping[str, float] | None = None
    ) -> None:
        super().__init__()
        speeds = base ** -(torch.arange(0, head_size, 2, dtype=torch.float64) / head_size)
        speeds = _slowed(speeds, **scaling) if scaling else speeds
        angles = torch.arange(length, dtype=torch.float64)[:, None, None] * speeds
        self.register_buffer("cos", angles.cos().float(), persistent=False)
        self.register_buffer("sin", angles.sin().float(), persistent=False)
        self.positions = oarlock.nn.Positions()

    def forward(self, x: Tensor, positions: Tensor | None = None, start: int = 0) -> Tensor:
        """On `[batch, length, heads, size]`. Without `positions`, tokens count from `start`."""
        length = start + x.shape[1]
        if length > len(self.cos):
            raise oarlock.InputError(f"model.length is {len(self.cos)}, but got {length} tokens.")
        if positions is None:
            positions = self.positions(x) + start if start else self.positions(x)
        cos = self.cos[positions]
        sin = self.sin[positions]
        # A flip, not two halves put together: fewer kernels, and compiled ones without masks.
        pairs = x.unflatten(-1, (2, -1))
        signed = torch.stack([-sin, sin], -2)
        return (pairs * cos.unsqueeze(-2) + pairs.flip(-2) * signed).flatten(-2).to(x.dtype)


class Attention(nn.Module):
    """Causal grouped-query attention. Queries, keys and values come from one matrix."""

    def __init__(
        self,
        width: int,
        heads: int,
        kv_heads: int,
        rotary: Rotary,
        qk_norm: bool,
        eps: float,
        head_size: int | None = None,
        qkv_bias: bool = False,
        out_bias: bool = False,
    ) -> None:
        super().__init__()
        self.head_size = head_size or width // heads
        self.group = heads // kv_heads
        self.qkv = nn.Linear(width, (heads + 2 * kv_heads) * self.head_size, bias=qkv_bias)
        self.out = nn.Linear(heads * self.head_size, width, bias=out_bias)
        self.query_norm = RMSNorm(self.head_size, eps) if qk_norm else nn.Identity()
        self.key_norm = RMSNorm(self.head_size, eps) if qk_norm else nn.Identity()
        self.rotary = rotary
        self.attend = oarlock.nn.Attention()

    def forward(
        self,
        x: Tensor,
        documents: Tensor | oarlock.nn.DocumentMask | None = None,
        positions: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (-1, self.head_size))
        kv_heads = heads.shape[2] // (self.group + 2)
        query, key, value = heads.split([self.group * kv_heads, kv_heads, kv_heads], 2)
        start = 0 if cache is None else cache.length(self)
        query = self.rotary(self.query_norm(query), positions, start)
        key = self.rotary(self.key_norm(key), positions, start)
        query = query.transpose(1, 2)
        key = key.transpose(1, 2)
        value = value.transpose(1, 2)
        if cache is not None:
            if documents is not None:
                raise ValueError("A cache holds one document in each sample, so give no documents.")
            key, value = cache.extend(self, key, value)
        mixed = self.attend(query, key, value, documents)
        return self.out(mixed.transpose(1, 2).flatten(2))


class SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate_up = nn.Linear(width, 2 * hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


def _with_shared_mask(block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A hook runs outside the compiled `forward`, so that all blocks get one mask for a batch."""
    if len(args) < 2 or not isinstance(args[1], Tensor) or type(block.attention) is not Attention:
        return None
    x, documents, *others = args
    attend = block.attention.attend
    return (x, attend.mask(documents), *others) if type(attend) is oarlock.nn.Attention else None


class Block(nn.Module):
    def __init__(
        self, width: int, attention: nn.Module, feed_forward: nn.Module, dropout: float, eps: float
    ) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(width, eps)
        self.attention = attention
        self.feed_forward_norm = RMSNorm(width, eps)
        self.feed_forward = feed_forward
        self.dropout = dropout
        self.register_forward_pre_hook(_with_shared_mask)

    def forward(
        self,
        x: Tensor,
        documents: Tensor | oarlock.nn.DocumentMask | None = None,
        positions: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        change = self.attention(self.attention_norm(x), documents, positions, cache)
        x = x + F.dropout(change, self.dropout, self.training)
        change = self.feed_forward(self.feed_forward_norm(x))
        return x + F.dropout(change, self.dropout, self.training)
