"""Attention, by the fastest route for the device, and over a sequence that ranks share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from oarlock import compat
from oarlock.compat import assume_constant_result
from oarlock.cpu import banded_attention
from oarlock.distributed.collectives import GroupInfo, all_gather
from oarlock.nn.document_mask import DocumentMask, dense_mask, repeat_kv_heads
from oarlock.random.activation_sharding import ActivationSharding

_LARGEST_FLASH_HEAD = 256
# The masks that have been made of a batch's documents. They last as long as that tensor.
_MASKS = WeakTensorKeyDictionary()


class Positions(nn.Module):
    """The position of each token of `[batch, length, ...]` in its whole sequence, as `[length]`.

    Use it in place of `torch.arange(length)`: under `mesh.context` a rank has only some tokens.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sharding = ActivationSharding()

    def forward(self, x: Tensor) -> Tensor:
        return self.sharding.positions(x.shape[1], x.device)


class Attention(nn.Module):
    """Scaled dot-product self-attention on `[batch, heads, length, size]`.

    Keys and values may have fewer heads, each shared by a group of neighbouring query heads. With
    `documents`, shaped `[batch, length]`, a token sees only those that have the same number.
    Keys and values may begin with those of earlier tokens, as from a cache.
    """

    def __init__(self, causal: bool = True) -> None:
        super().__init__()
        self.causal = causal
        self.sharding = ActivationSharding()
        self.context_group = GroupInfo()

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        documents: Tensor | DocumentMask | None = None,
    ) -> Tensor:
        if self._is_split:
            self.sharding.local_query_length = query.shape[2]
            # Queries stay where they are. Keys and values are the smaller part, and one gather.
            both = self._whole(torch.cat([key, value], -1), 2)
            key, value = both.split([key.shape[-1], value.shape[-1]], -1)
            if documents is None and self.causal and key.is_cuda and torch.compiler.is_compiling():
                # The compiler cannot follow the bias by which fused kernels take later queries.
                documents = query.new_zeros(1, query.shape[2], dtype=torch.int32)
        mask = self.mask(documents) if isinstance(documents, Tensor) else documents
        if isinstance(mask, DocumentMask):
            if mask.causal != self.causal:
                raise ValueError(f"This mask is of an Attention with causal={mask.causal}.")
            dtype = _compute_dtype(query)
            return mask.attend(query.to(dtype), key.to(dtype), value.to(dtype))
        if not self._is_split:
            return _attend(query, key, value, self.causal, mask)
        owners = None if mask is None else self._whole(mask, 1)
        outputs = []
        for run, asking in zip(self._runs(query.shape[2]), query.chunk(2, 2), strict=True):
            seen = slice(run.stop if self.causal else None)
            outputs.append(
                _attend(asking, key[:, :, seen], value[:, :, seen], self.causal, owners, run)
            )
        return torch.cat(outputs, 2)

    def mask(self, documents: Tensor) -> Tensor | DocumentMask:
        """Describes the documents once, in a form that every layer takes in their place.

        On a GPU that is the list of blocks for FlexAttention. Layers that run eagerly share it by
        themselves, and a compiled block that is given plain `documents` makes its own.
        """
        if not documents.is_cuda:
            return documents
        if torch.compiler.is_compiling() or documents.is_inference():
            return self._new_mask(documents)
        key = compat.version_of(documents), self.causal, self._is_split and self.context_group
        masks = _MASKS.setdefault(documents, {})
        if key not in masks:
            masks[key] = self._new_mask(documents)
        return masks[key]

    def _new_mask(self, documents: Tensor) -> DocumentMask:
        owners = self._whole(documents, 1) if self._is_split else documents
        return DocumentMask(owners, self._runs(documents.shape[1]), self.causal)

    @property
    def _is_split(self) -> bool:
        return self.context_group.size > 1 and self.sharding.splits_sequences

    def _runs(self, length: int) -> list[slice]:
        """Returns where this rank's `length` tokens lie in the whole sequence."""
        if not self._is_split:
            return [slice(0, length)]
        half = length // 2
        numbers = self.context_group.rank, 2 * self.context_group.size - 1 - self.context_group.rank
        return [slice(number * half, (number + 1) * half) for number in numbers]

    def _whole(self, x: Tensor, dim: int) -> Tensor:
        runs = all_gather(x, dim, self.context_group).chunk(2 * self.context_group.size, dim)
        return torch.cat([*runs[0::2], *runs[1::2][::-1]], dim)


def _compute_dtype(x: Tensor) -> torch.dtype:
    is_cast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype


@assume_constant_result
def _has_flash_attention(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _takes_groups(query: Tensor, value: Tensor) -> bool:
    """On a GPU only flash attention does. Any other call with groups would keep all the scores."""
    if not query.is_cuda:
        return True
    is_half = _compute_dtype(query) in (torch.bfloat16, torch.float16)
    fits = query.shape[-1] == value.shape[-1] <= _LARGEST_FLASH_HEAD
    return is_half and fits and _has_flash_attention(query.device)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    documents: Tensor | None,
    run: slice = slice(None),
) -> Tensor:
    """Causal queries are those of the last tokens. `run` is their place among the `documents`."""
    heads, length = query.shape[1:3]
    seen = key.shape[2]
    is_banded = banded_attention.applies_to(key)
    if length == 1 and documents is None:  # The last token sees them all.
        causal = False
    if documents is None and not is_banded and (length == seen or not causal):
        if not _takes_groups(query, value):
            key, value = (repeat_kv_heads(x, heads) for x in (key, value))
        return F.scaled_dot_product_attention(
            query, key, value, is_causal=causal, enable_gqa=key.shape[1] != heads
        )
    allowed: Any = None
    if documents is not None:
        allowed = dense_mask(documents[:, run], documents[:, :seen], causal)
    elif not torch.compiler.is_compiling() and not query.is_meta:
        from torch.nn.attention.bias import causal_lower_right

        allowed = causal_lower_right(length, seen)  # A GPU's fused kernels take it without a mask.
    elif causal:
        places = torch.arange(seen, device=query.device)
        allowed = places[seen - length :, None] >= places
    if is_banded:
        return banded_attention.attend(query, key, value, allowed, causal)
    # The kernels that take a mask do not take groups.
    key, value = (repeat_kv_heads(x, heads) for x in (key, value))
    return F.scaled_dot_product_attention(query, key, value, allowed)
