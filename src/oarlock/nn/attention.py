"""Attention and token positions that also work under context parallelism.

`Attention` picks the fastest kernel for the device and the mask. Under `mesh.context`, each
sequence is cut into twice as many chunks as there are context ranks, and rank `r` holds chunk `r`
from the start and chunk `r` from the end. That zigzag gives all ranks the same work under a causal
mask. Each rank keeps its queries, and gathers the keys and values of the whole sequence.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from oarlock import compat
from oarlock.compat import assume_constant_result
from oarlock.cpu import banded_attention, gpu_emulation
from oarlock.distributed.collectives import GroupInfo, all_gather
from oarlock.nn.document_mask import DocumentMask, dense_mask, repeat_kv_heads
from oarlock.random.activation_sharding import ActivationSharding

_MAX_FLASH_HEAD_SIZE = 256
# The masks that have been made from each `documents` tensor. They last as long as that tensor.
_MASK_CACHE = WeakTensorKeyDictionary()


class Positions(nn.Module):
    """Gives the position of each token of `[batch, length, ...]` in its sequence, as `[length]`.

    Use it in place of `torch.arange(length)`: under `mesh.context` a rank has only some tokens.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sharding = ActivationSharding()

    def forward(self, x: Tensor) -> Tensor:
        """Returns the positions of this rank's tokens. Only the length and device of `x` matter."""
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
        # The engine replaces these two when it applies context parallelism.
        self.sharding = ActivationSharding()
        self.context_group = GroupInfo()

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        documents: Tensor | DocumentMask | None = None,
    ) -> Tensor:
        """Returns the attention output for each query. `documents` may be a result of `mask`."""
        if self._is_split:
            self.sharding.local_query_length = query.shape[2]
            # Each rank keeps its queries. The keys and values are concatenated, so that one
            # all-gather fetches both.
            key_and_value = self._gather_sequence(torch.cat([key, value], -1), 2)
            key, value = key_and_value.split([key.shape[-1], value.shape[-1]], -1)
            if documents is None and self.causal and key.is_cuda and torch.compiler.is_compiling():
                # The compiler cannot trace `causal_lower_right`, which the fused kernels need for
                # queries that do not start the sequence. So the sequence is treated as a single
                # document, which sends it to FlexAttention.
                documents = query.new_zeros(1, query.shape[2], dtype=torch.int32)
        mask = self.mask(documents) if isinstance(documents, Tensor) else documents
        if isinstance(mask, DocumentMask):
            if mask.causal != self.causal:
                raise ValueError(f"This mask is of an Attention with causal={mask.causal}.")
            dtype = _compute_dtype(query)
            return mask.attend(query.to(dtype), key.to(dtype), value.to(dtype))
        if not self._is_split:
            return _attend(query, key, value, self.causal, mask)
        all_documents = None if mask is None else self._gather_sequence(mask, 1)
        outputs = []
        for span, chunk in zip(self._local_spans(query.shape[2]), query.chunk(2, 2), strict=True):
            visible = slice(span.stop if self.causal else None)
            keys = key[:, :, visible]
            values = value[:, :, visible]
            outputs.append(_attend(chunk, keys, values, self.causal, all_documents, span))
        return torch.cat(outputs, 2)

    def mask(self, documents: Tensor) -> Tensor | DocumentMask:
        """Describes the documents once, in a form that every layer takes in their place.

        On a GPU the result is a `DocumentMask`, and elsewhere it is `documents` itself. Calling
        this once and passing the result to every layer saves work in a compiled model, where each
        block that is given plain `documents` builds the mask again. Eager layers share a cached
        mask in any case.
        """
        if not documents.is_cuda:
            return documents
        if torch.compiler.is_compiling() or documents.is_inference():
            return self._make_mask(documents)
        group = self.context_group if self._is_split else None
        cache_key = (compat.version_of(documents), self.causal, group)
        masks = _MASK_CACHE.setdefault(documents, {})
        if cache_key not in masks:
            masks[cache_key] = self._make_mask(documents)
        return masks[cache_key]

    def _make_mask(self, documents: Tensor) -> DocumentMask:
        all_documents = self._gather_sequence(documents, 1) if self._is_split else documents
        return DocumentMask(all_documents, self._local_spans(documents.shape[1]), self.causal)

    @property
    def _is_split(self) -> bool:
        """Whether this rank has only part of each sequence in the current call."""
        return self.context_group.size > 1 and self.sharding.splits_sequences

    def _local_spans(self, length: int) -> list[slice]:
        """Returns where this rank's `length` tokens lie in the whole sequence."""
        if not self._is_split:
            return [slice(0, length)]
        chunk_length = length // 2
        rank = self.context_group.rank
        chunks = (rank, 2 * self.context_group.size - 1 - rank)
        return [slice(chunk * chunk_length, (chunk + 1) * chunk_length) for chunk in chunks]

    def _gather_sequence(self, x: Tensor, dim: int) -> Tensor:
        """Gathers all ranks' chunks along `dim`, and puts them in the sequence's order."""
        chunks = all_gather(x, dim, self.context_group).chunk(2 * self.context_group.size, dim)
        return torch.cat([*chunks[0::2], *chunks[1::2][::-1]], dim)


def _compute_dtype(x: Tensor) -> torch.dtype:
    """Returns the dtype that autocast would give the tensor."""
    is_cast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype


@assume_constant_result
def _has_flash_attention(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _has_fused_gqa(query: Tensor, value: Tensor) -> bool:
    """Returns whether a fused kernel supports grouped-query attention for these tensors.

    On a GPU only flash attention does. Where it cannot run, `enable_gqa` would make PyTorch use its
    unfused kernel, which keeps all the attention scores in memory.
    """
    if not query.is_cuda:
        return True
    is_half = _compute_dtype(query) in (torch.bfloat16, torch.float16)
    head_size_fits = query.shape[-1] == value.shape[-1] <= _MAX_FLASH_HEAD_SIZE
    return is_half and head_size_fits and _has_flash_attention(query.device)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    documents: Tensor | None,
    query_span: slice = slice(None),
) -> Tensor:
    """Computes attention without FlexAttention.

    If there are fewer queries than keys, a causal mask treats the queries as the last tokens of the
    keys' sequence. `query_span` is where the queries lie in `documents`.
    """
    if gpu_emulation.is_on:
        documents = None  # A GPU would use FlexAttention, which keeps no dense mask.
    heads, query_length = query.shape[1:3]
    key_length = key.shape[2]
    is_banded = banded_attention.applies_to(key)
    if query_length == 1 and documents is None:  # The last token sees all the keys.
        causal = False
    if documents is None and not is_banded and (query_length == key_length or not causal):
        if not _has_fused_gqa(query, value):
            key = repeat_kv_heads(key, heads)
            value = repeat_kv_heads(value, heads)
        return F.scaled_dot_product_attention(
            query, key, value, is_causal=causal, enable_gqa=key.shape[1] != heads
        )
    mask: Tensor | None = None
    if documents is not None:
        mask = dense_mask(documents[:, query_span], documents[:, :key_length], causal)
    elif not torch.compiler.is_compiling() and not query.is_meta:
        from torch.nn.attention.bias import causal_lower_right

        # A GPU's fused kernels take this without ever making the mask.
        mask = causal_lower_right(query_length, key_length)
    elif causal:
        positions = torch.arange(key_length, device=query.device)
        mask = positions[key_length - query_length :, None] >= positions
    if is_banded:
        return banded_attention.attend(query, key, value, mask, causal)
    # The kernels that take a mask need as many heads of keys as of queries.
    key = repeat_kv_heads(key, heads)
    value = repeat_kv_heads(value, heads)
    return F.scaled_dot_product_attention(query, key, value, mask)
