"""Attention, by the fastest route for the device, and over a sequence that ranks share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oarlock.cpu import banded_attention
from oarlock.mesh.collectives import Team, gathered
from oarlock.random.places import Places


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
    is_banded = banded_attention.suits(key)
    if length == 1 and owners is None:  # The last token sees them all.
        causal = False
    if owners is None and not is_banded and (length == seen or not causal):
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
    if is_banded:
        return banded_attention.attend(query, key, value, allowed, causal)
    if grouped:  # The kernels that take a mask do not take groups.
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    return F.scaled_dot_product_attention(query, key, value, allowed)
