"""The layers of a modern decoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import oarlock.nn


class RMSNorm(nn.Module):
    """Normalises in fp32 at least, and returns the input's dtype, whatever the weight's is."""

    def __init__(self, width: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        exact = x.to(torch.promote_types(x.dtype, torch.float32))
        return F.rms_norm(exact, x.shape[-1:], self.weight.to(exact.dtype), self.eps).to(x.dtype)


class Rotary(nn.Module):
    """Turns each pair of channels `(i, i + size/2)` by an angle that grows with position."""

    cos: Tensor
    sin: Tensor

    def __init__(self, head_size: int, length: int, base: float) -> None:
        super().__init__()
        speeds = base ** -(torch.arange(0, head_size, 2, dtype=torch.float64) / head_size)
        angles = torch.arange(length, dtype=torch.float64)[:, None, None] * speeds
        self.register_buffer("cos", angles.cos().float(), persistent=False)
        self.register_buffer("sin", angles.sin().float(), persistent=False)
        self.positions = oarlock.nn.Positions()

    def forward(self, x: Tensor) -> Tensor:
        """On `[batch, length, heads, size]`."""
        length = x.shape[1]
        if length > len(self.cos):
            raise oarlock.InputError(f"model.length is {len(self.cos)}, but got {length} tokens.")
        positions = self.positions(x)
        cos, sin = self.cos[positions], self.sin[positions]
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(x.dtype)


class Attention(nn.Module):
    """Causal grouped-query attention. Queries, keys and values come from one matrix."""

    def __init__(
        self, width: int, heads: int, kv_heads: int, rotary: Rotary, qk_norm: bool, eps: float
    ) -> None:
        super().__init__()
        self.head_size, self.group = width // heads, heads // kv_heads
        self.qkv = nn.Linear(width, (heads + 2 * kv_heads) * self.head_size, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.query_norm = RMSNorm(self.head_size, eps) if qk_norm else nn.Identity()
        self.key_norm = RMSNorm(self.head_size, eps) if qk_norm else nn.Identity()
        self.rotary, self.attend = rotary, oarlock.nn.Attention()

    def forward(self, x: Tensor, documents: Tensor | None = None) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (-1, self.head_size))
        kv_heads = heads.shape[2] // (self.group + 2)
        query, key, value = heads.split([self.group * kv_heads, kv_heads, kv_heads], 2)
        query, key = self.rotary(self.query_norm(query)), self.rotary(self.key_norm(key))
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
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


class Block(nn.Module):
    def __init__(
        self, width: int, attention: nn.Module, feed_forward: nn.Module, dropout: float, eps: float
    ) -> None:
        super().__init__()
        self.attention_norm, self.attention = RMSNorm(width, eps), attention
        self.feed_forward_norm, self.feed_forward = RMSNorm(width, eps), feed_forward
        self.dropout = dropout

    def forward(self, x: Tensor, documents: Tensor | None = None) -> Tensor:
        change = self.attention(self.attention_norm(x), documents)
        x = x + F.dropout(change, self.dropout, self.training)
        change = self.feed_forward(self.feed_forward_norm(x))
        return x + F.dropout(change, self.dropout, self.training)
