"""Attention, by the fastest route for the device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# Past this length, keeping the scores costs more memory than the speed is worth.
_LONGEST_UNFUSED = 512


def attention(query: Tensor, key: Tensor, value: Tensor, causal: bool = True) -> Tensor:
    """Scaled dot-product attention on `[batch, heads, length, size]`.

    Keys and values may have fewer heads, each shared by a group of neighbouring query heads.
    """
    if query.is_cpu and torch.compiler.is_compiling() and key.shape[2] <= _LONGEST_UNFUSED:
        return _by_matmul(query, key, value, causal)
    grouped = query.shape[1] != key.shape[1]
    return F.scaled_dot_product_attention(query, key, value, is_causal=causal, enable_gqa=grouped)


def _by_matmul(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
    """Compiled, this beats the CPU's fused kernel, whose backward pass is slow."""
    batch, heads, length, size = query.shape
    scores = query.reshape(batch, key.shape[1], -1, size) @ key.transpose(-1, -2)
    scores = scores.unflatten(2, (-1, length)).to(torch.promote_types(scores.dtype, torch.float32))
    if causal:
        places = torch.arange(length, device=query.device)
        scores = scores.masked_fill(places[:, None] < places, -math.inf)
    weights = (scores * size**-0.5).softmax(-1).to(value.dtype)
    return (weights.flatten(2, 3) @ value).view(batch, heads, length, -1)
