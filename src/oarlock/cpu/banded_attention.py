"""Attention by matrix products. Compiled, it beats the fused kernel, whose backward is slow."""

import math

import torch
from torch import Tensor

from oarlock.cpu.switches import cpu_switches

# Past this length, keeping the scores costs more memory than the speed is worth.
_LONGEST_UNFUSED = 512
_MOST_BANDS = 4
_LEAST_BAND = 64


def applies_to(key: Tensor) -> bool:
    is_compiled = key.is_cpu and torch.compiler.is_compiling()
    return is_compiled and cpu_switches.banded_attention and key.shape[2] <= _LONGEST_UNFUSED


def attend(
    query: Tensor, key: Tensor, value: Tensor, allowed: Tensor | None, causal: bool
) -> Tensor:
    """Causal queries go in bands, each of which leaves out the keys that come after it."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    length, size = query.shape[2:]
    is_banded = causal and has_static_value(length)
    bands = max(1, min(_MOST_BANDS, length // _LEAST_BAND)) if is_banded else 1
    exact = torch.promote_types(query.dtype, torch.float32)
    # Scaled and masked like this, the compiler does not swap in a slower form of softmax.
    bias = None if allowed is None else torch.where(allowed, 0.0, -math.inf).unsqueeze(-3)
    queries = (query * size**-0.5).unflatten(1, (key.shape[1], -1)).chunk(bands, 3)
    # Split and joined, not sliced: a slice's gradient is padded, and so compiles to masked loads.
    lengths = [band.shape[3] for band in queries]
    lengths[0] += key.shape[2] - length
    keys = key.split(lengths, 2)
    values = value.split(lengths, 2)
    outputs = []
    start = 0
    for count, band in enumerate(queries, 1):
        scores = band.flatten(2, 3) @ torch.cat(keys[:count], 2).mT
        scores = scores.unflatten(2, band.shape[2:4]).to(exact)
        if bias is not None:
            scores = scores + bias[..., start : start + band.shape[3], : scores.shape[-1]]
        mixed = scores.softmax(-1).to(value.dtype).flatten(2, 3) @ torch.cat(values[:count], 2)
        outputs.append(mixed.unflatten(2, band.shape[2:4]))
        start += band.shape[3]
    return torch.cat(outputs, 3).flatten(1, 2)
