"""Attention written as plain matrix products, for short sequences in compiled code on a CPU.

Once compiled, it is faster than PyTorch's fused CPU kernel, whose backward pass is slow.
"""

import math

import torch
from torch import Tensor

from oarlock.cpu.switches import cpu_switches

# Past this length, keeping the scores costs more memory than the speed is worth.
_MAX_SEQUENCE_LENGTH = 512
_MAX_BANDS = 4
_MIN_BAND_LENGTH = 64


def applies_to(key: Tensor) -> bool:
    """Returns whether attention over these keys should use `attend`."""
    is_compiled = key.is_cpu and torch.compiler.is_compiling()
    return is_compiled and cpu_switches.banded_attention and key.shape[2] <= _MAX_SEQUENCE_LENGTH


def attend(
    query: Tensor, key: Tensor, value: Tensor, allowed: Tensor | None, causal: bool
) -> Tensor:
    """Computes scaled dot-product attention on tensors of `[batch, heads, length, size]`.

    Keys and values may have fewer heads than the queries, and may be longer: their first tokens
    then come before the first query, as with a KV cache.

    Args:
        query: The queries.
        key: The keys.
        value: The values.
        allowed: Says which keys each query may see. It has to include the causal mask, if any.
        causal: Whether to save work by cutting the queries into bands of consecutive tokens, each
            of which skips the keys that come after it.
    """
    from torch.fx.experimental.symbolic_shapes import has_static_value

    length, head_size = query.shape[2:]
    is_banded = causal and has_static_value(length)
    bands = max(1, min(_MAX_BANDS, length // _MIN_BAND_LENGTH)) if is_banded else 1
    softmax_dtype = torch.promote_types(query.dtype, torch.float32)
    # With the scale on the queries and the mask as a bias, the compiler does not swap in a slower
    # form of softmax.
    bias = None if allowed is None else torch.where(allowed, 0.0, -math.inf).unsqueeze(-3)
    # Each band is shaped [batch, key heads, query heads for each key head, tokens, size].
    query_bands = (query * head_size**-0.5).unflatten(1, (key.shape[1], -1)).chunk(bands, 3)
    # Keys and values are split and joined, and not sliced. The gradient of a slice is padded with
    # zeros, which compiles to slow masked loads.
    key_lengths = [band.shape[3] for band in query_bands]
    key_lengths[0] += key.shape[2] - length
    key_bands = key.split(key_lengths, 2)
    value_bands = value.split(key_lengths, 2)
    outputs = []
    start = 0
    for visible, band in enumerate(query_bands, 1):
        scores = band.flatten(2, 3) @ torch.cat(key_bands[:visible], 2).mT
        scores = scores.unflatten(2, band.shape[2:4]).to(softmax_dtype)
        if bias is not None:
            scores = scores + bias[..., start : start + band.shape[3], : scores.shape[-1]]
        weights = scores.softmax(-1).to(value.dtype).flatten(2, 3)
        output = weights @ torch.cat(value_bands[:visible], 2)
        outputs.append(output.unflatten(2, band.shape[2:4]))
        start += band.shape[3]
    return torch.cat(outputs, 3).flatten(1, 2)
