"""The layers of a Llama-style decoder. `Decoder` is built from them, and your own model can be."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import oarlock.nn

__all__ = ["Attention", "Block", "Cache", "RMSNorm", "Rotary", "SwiGLU"]


class Cache:
    """A key-value cache for generation, with an entry for each attention layer.

    A model that is given a cache needs only the tokens that follow those it has already seen.
    """

    def __init__(self) -> None:
        self._layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def length(self, layer: nn.Module) -> int:
        """Returns the number of tokens that are cached for a layer."""
        return self._layers[layer][0].shape[2] if layer in self._layers else 0

    def extend(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Appends a layer's new keys and values, and returns all its keys and values so far.

        They are shaped `[batch, heads, length, head_size]`.
        """
        if layer in self._layers:
            keys, values = self._layers[layer]
            key = torch.cat([keys, key], 2)
            value = torch.cat([values, value], 2)
        self._layers[layer] = key, value
        return key, value

    def keep(self, samples: Tensor) -> bool:
        """Keeps only these rows of the batch, of which some may repeat. It returns True."""
        self._layers = self.copy(samples)._layers
        return True

    def copy(self, samples: Tensor | None = None) -> "Cache":
        """Returns a cache that can be extended independently of this one, as in beam search.

        `samples` has the indices of the batch's rows to keep, and may repeat one. By default all
        rows are kept.
        """
        rows = slice(None) if samples is None else samples
        other = Cache()
        other._layers = {
            layer: (keys[rows], values[rows]) for layer, (keys, values) in self._layers.items()
        }
        return other


class RMSNorm(nn.Module):
    """Root-mean-square normalisation, computed in at least fp32.

    The output has the input's dtype, whatever the dtype of the weight.
    """

    def __init__(self, width: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def reset_parameters(self) -> None:
        """Sets the weight to ones."""
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        """Normalises the last dimension."""
        upcast = x.to(torch.promote_types(x.dtype, torch.float32))
        return F.rms_norm(upcast, x.shape[-1:], self.weight.to(upcast.dtype), self.eps).to(x.dtype)


def _scale_frequencies(
    frequencies: Tensor,
    factor: float,
    low_freq_factor: float | None = None,
    high_freq_factor: float = 4.0,
    original_max_position_embeddings: float = 8192,
) -> Tensor:
    """Lowers rotary frequencies to extend a model's context. The arguments are `rope_scaling`'s.

    Without `low_freq_factor`, every frequency is divided by `factor`. With it, as in Llama 3, the
    number of full rotations that a frequency makes over the original context decides. Below
    `low_freq_factor` rotations the frequency is divided by `factor`, above `high_freq_factor` it is
    unchanged, and in between it is interpolated.
    """
    if low_freq_factor is None:
        return frequencies / factor
    turns = original_max_position_embeddings * frequencies / (2 * math.pi)
    unscaled = ((turns - low_freq_factor) / (high_freq_factor - low_freq_factor)).clamp(0, 1)
    return frequencies * (unscaled + (1 - unscaled) / factor)


class Rotary(nn.Module):
    """Rotary position embedding (RoPE).

    It rotates each pair of channels `(i, i + head_size / 2)` by an angle that grows with position.

    Args:
        head_size: The number of channels in an attention head.
        length: The longest sequence for which angles are tabulated.
        base: The base of the frequencies, which `transformers` calls `rope_theta`.
        scaling: The numbers of a linear or Llama 3 `rope_scaling`, such as `{"factor": 2.0}`.
    """

    cos: Tensor
    sin: Tensor

    def __init__(
        self, head_size: int, length: int, base: float, scaling: Mapping[str, float] | None = None
    ) -> None:
        super().__init__()
        frequencies = base ** -(torch.arange(0, head_size, 2, dtype=torch.float64) / head_size)
        if scaling:
            frequencies = _scale_frequencies(frequencies, **scaling)
        angles = torch.arange(length, dtype=torch.float64)[:, None, None] * frequencies
        self.register_buffer("cos", angles.cos().float(), persistent=False)
        self.register_buffer("sin", angles.sin().float(), persistent=False)
        self.positions = oarlock.nn.Positions()

    def forward(self, x: Tensor, positions: Tensor | None = None, start: int = 0) -> Tensor:
        """Rotates `[batch, length, heads, head_size]`. By default, positions count from `start`."""
        length = start + x.shape[1]
        if length > len(self.cos):
            raise oarlock.InputError(f"model.length is {len(self.cos)}, but got {length} tokens.")
        if positions is None:
            positions = self.positions(x) + start if start else self.positions(x)
        cos = self.cos[positions]
        sin = self.sin[positions]
        # Flipping the halves takes fewer kernels than concatenating them, and the compiled kernels
        # need no masks.
        halves = x.unflatten(-1, (2, -1))
        signed_sin = torch.stack([-sin, sin], -2)
        rotated = halves * cos.unsqueeze(-2) + halves.flip(-2) * signed_sin
        return rotated.flatten(-2).to(x.dtype)


class Attention(nn.Module):
    """Causal grouped-query self-attention. One fused layer projects queries, keys and values.

    Args:
        width: The size of the input and of the output.
        heads: The number of query heads.
        kv_heads: The number of key and value heads, which must divide `heads`.
        rotary: The position embedding, which all layers may share.
        qk_norm: Whether each head's queries and keys go through an `RMSNorm`.
        eps: The epsilon of those norms.
        head_size: The size of a head. By default it is `width // heads`.
        qkv_bias: Whether the fused projection has a bias.
        out_bias: Whether the output projection has a bias.
    """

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
        """Attends over `[batch, length, width]`. The other arguments are as for `Decoder`."""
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
        attended = self.attend(query, key, value, documents)
        return self.out(attended.transpose(1, 2).flatten(2))


class SwiGLU(nn.Module):
    """A gated feed-forward layer. Its gate and up projections are one fused layer."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate_up = nn.Linear(width, 2 * hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """Returns `down(silu(gate(x)) * up(x))`."""
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


def _share_document_mask(block: nn.Module, args: tuple[object, ...]) -> tuple[object, ...] | None:
    """Replaces a block's `documents` argument by the mask that all blocks share for this batch.

    This is a forward pre-hook, because a hook runs outside the block's compiled `forward`. If the
    mask were made inside the compiled code, each block would build the mask again.
    """
    if len(args) < 2 or not isinstance(args[1], Tensor) or type(block.attention) is not Attention:
        return None
    attend = block.attention.attend
    if type(attend) is not oarlock.nn.Attention:
        return None
    return args[0], attend.mask(args[1]), *args[2:]


class Block(nn.Module):
    """A pre-norm transformer block, of attention and then a feed-forward layer."""

    def __init__(
        self, width: int, attention: nn.Module, feed_forward: nn.Module, dropout: float, eps: float
    ) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(width, eps)
        self.attention = attention
        self.feed_forward_norm = RMSNorm(width, eps)
        self.feed_forward = feed_forward
        self.dropout = dropout
        self.register_forward_pre_hook(_share_document_mask)

    def forward(
        self,
        x: Tensor,
        documents: Tensor | oarlock.nn.DocumentMask | None = None,
        positions: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """Transforms `[batch, length, width]`. The other arguments go to the attention layer."""
        update = self.attention(self.attention_norm(x), documents, positions, cache)
        x = x + F.dropout(update, self.dropout, self.training)
        update = self.feed_forward(self.feed_forward_norm(x))
        return x + F.dropout(update, self.dropout, self.training)
