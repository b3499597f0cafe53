"""Attention, by the fastest route for the device, and over a sequence that ranks share."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oarlock.mesh.collectives import Team, gathered
from oarlock.random.places import Places

# Past this length, keeping the scores costs more memory than the speed is worth.
_LONGEST_UNFUSED = 512
_MOST_BANDS, _LEAST_BAND = 4, 64


class Positions(nn.Module):
    """The position of each token of `[batch, length, ...]` in its whole sequence, as `[length]`.

    Use it in place of `torch.arange(length)`: under `mesh.context` a rank has only some tokens.
    """

    def __init__(self) -> None:
        super().__init__()
        self.places = Places()

    def forward(self, x: Tensor) -> Tensor:
        return self.places.positions(x.shape[1], x.device)


class Attention(nn.Module):
    """Scaled dot-product self-attention on `[batch, heads, length, size]`.

    Keys and values may have fewer heads, each shared by a group of neighbouring query heads. With
    `documents`, shaped `[batch, length]`, a token sees only those that have the same number.
    Keys and values may begin with those of earlier tokens, as from a cache.
    """

    def __init__(self, causal: bool = True) -> None:
        super().__init__()
        self.causal, self.places, self.team = causal, Places(), Team()

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, documents: Tensor | None = None
    ) -> Tensor:
        team = self.team
        if team.size == 1 or not self.places.splits_sequences:
            return _attend(query, key, value, self.causal, documents, documents)
        self.places.attended_length = query.shape[2]
        # Queries stay where they are. Keys and values are the smaller part, and one gather.
        both = self._whole(torch.cat([key, value], -1), 2)
        key, value = both.split([key.shape[-1], value.shape[-1]], -1)
        owners = None if documents is None else self._whole(documents, 1)
        half, outputs = query.shape[2] // 2, []
        for number, run in enumerate((team.rank, 2 * team.size - 1 - team.rank)):
            mine = slice(number * half, (number + 1) * half)
            seen = slice((run + 1) * half if self.causal else None)
            labels = (
                (None, None)
                if owners is None or documents is None
                else (documents[:, mine], owners[:, seen])
            )
            outputs.append(
                _attend(query[:, :, mine], key[:, :, seen], value[:, :, seen], self.causal, *labels)
            )
        return torch.cat(outputs, 2)

    def _whole(self, x: Tensor, dim: int) -> Tensor:
        runs = gathered(x, dim, self.team).chunk(2 * self.team.size, dim)
        return torch.cat([*runs[0::2], *runs[1::2][::-1]], dim)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    asking: Tensor | None,
    owners: Tensor | None,
) -> Tensor:
    """The queries are those of the last tokens among the keys'."""
    length, seen = query.shape[2], key.shape[2]
    is_compiling, grouped = torch.compiler.is_compiling(), query.shape[1] != key.shape[1]
    by_matmul = query.is_cpu and is_compiling and seen <= _LONGEST_UNFUSED
    if length == 1 and owners is None:  # The last token sees them all.
        causal = False
    if owners is None and not by_matmul and (length == seen or not causal):
        return F.scaled_dot_product_attention(
            query, key, value, is_causal=causal, enable_gqa=grouped
        )
    allowed: Any = None
    if owners is None and not is_compiling and not query.is_meta:
        from torch.nn.attention.bias import causal_lower_right

        allowed = causal_lower_right(length, seen)  # A GPU's fused kernels take it without a mask.
    elif causal:
        places = torch.arange(seen, device=query.device)
        allowed = places[seen - length :, None] >= places
    if owners is not None and asking is not None:
        same = asking[:, None, :, None] == owners[:, None, None, :]
        allowed = same if allowed is None else same & allowed
    if by_matmul:
        return _by_matmul(query, key, value, allowed, causal)
    if grouped:  # The kernels that take a mask do not take groups.
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    return F.scaled_dot_product_attention(query, key, value, allowed)


def _by_matmul(
    query: Tensor, key: Tensor, value: Tensor, allowed: Tensor | None, causal: bool
) -> Tensor:
    """Compiled, this beats the CPU's fused kernel, whose backward pass is slow.

    Causal queries go in bands, each of which leaves out the keys that come after it.
    """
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
    keys, values = key.split(lengths, 2), value.split(lengths, 2)
    outputs, start = [], 0
    for count, band in enumerate(queries, 1):
        scores = band.flatten(2, 3) @ torch.cat(keys[:count], 2).mT
        scores = scores.unflatten(2, band.shape[2:4]).to(exact)
        if bias is not None:
            scores = scores + bias[..., start : start + band.shape[3], : scores.shape[-1]]
        mixed = scores.softmax(-1).to(value.dtype).flatten(2, 3) @ torch.cat(values[:count], 2)
        outputs.append(mixed.unflatten(2, band.shape[2:4]))
        start += band.shape[3]
    return torch.cat(outputs, 3).flatten(1, 2)
