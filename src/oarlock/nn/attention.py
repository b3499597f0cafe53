"""Attention with the fastest kernel for the device and the mask, also within packed documents.

Under the tensor and context axes it works on local tensors: a rank keeps some of the heads and some
of the queries, and gathers those heads' keys and values for the whole sequence.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from oarlock import compat
from oarlock.compat import assume_constant_result
from oarlock.cpu import banded_attention, gpu_emulation
from oarlock.nn.document_mask import DocumentMask, dense_mask, repeat_kv_heads
from oarlock.split.local import from_local, to_local, token_spans
from oarlock.split.state import state

_MAX_FLASH_HEAD_SIZE = 256
# The masks that have been made from each `documents` tensor. They last as long as that tensor.
_MASK_CACHE = WeakTensorKeyDictionary()


class Positions(nn.Module):
    """Gives the position of each token of `[batch, length, ...]` in its sequence, as `[length]`."""

    def forward(self, x: Tensor) -> Tensor:
        """Returns the positions. Only the length and the device of `x` matter."""
        return torch.arange(x.shape[1], device=x.device)


class Attention(nn.Module):
    """Scaled dot-product self-attention on `[batch, heads, length, size]`.

    Keys and values may have fewer heads, each shared by a group of neighbouring query heads. With
    `documents`, shaped `[batch, length]`, a token sees only those that have the same number.
    Keys and values may begin with those of earlier tokens, as from a cache.
    """

    def __init__(self, causal: bool = True) -> None:
        super().__init__()
        self.causal = causal

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        documents: Tensor | DocumentMask | None = None,
    ) -> Tensor:
        """Returns the attention output for each query. `documents` may be a result of `mask`."""
        if state.tensor.size == state.context.size == 1:
            return self._attend_locally(query, key, value, documents, None)
        heads, length = query.shape[1:3]
        heads_dim = None if heads % state.tensor.size else 1
        tokens_dim = 2 if _splits_tokens(length) and length == key.shape[2] else None
        if heads_dim is not None and key.shape[1] % state.tensor.size:
            key = repeat_kv_heads(key, heads)
            value = repeat_kv_heads(value, heads)
        if tokens_dim is None:
            key = to_local(key, heads_dim)
            value = to_local(value, heads_dim)
        else:  # One all-gather fetches both.
            key_and_value = to_local(torch.cat([key, value], -1), heads_dim)
            key, value = key_and_value.split([key.shape[-1], value.shape[-1]], -1)
        spans = None if tokens_dim is None else _own_spans(length)
        query = to_local(query, heads_dim, tokens_dim)
        output = self._attend_locally(query, key, value, documents, spans)
        of_tensor = None if heads_dim is None else (heads_dim, heads)
        return from_local(output, of_tensor, None if tokens_dim is None else (tokens_dim, length))

    def _attend_locally(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        documents: Tensor | DocumentMask | None,
        spans: list[slice] | None,
    ) -> Tensor:
        """`spans` says where the queries lie among the keys, if this rank has only some."""
        is_compiled_for_gpu = key.is_cuda and torch.compiler.is_compiling()
        if spans is not None and documents is None and self.causal and is_compiled_for_gpu:
            # The compiler cannot trace `causal_lower_right`, which the fused kernels need for
            # queries that do not start the sequence. So the sequence is treated as a single
            # document, which sends it to FlexAttention.
            documents = key.new_zeros(1, key.shape[2], dtype=torch.int32)
        mask = self.mask(documents) if isinstance(documents, Tensor) else documents
        if isinstance(mask, DocumentMask):
            if mask.causal != self.causal:
                raise ValueError(f"This mask is of an Attention with causal={mask.causal}.")
            dtype = _compute_dtype(query)
            return mask.attend(query.to(dtype), key.to(dtype), value.to(dtype))
        if spans is None:
            return _attend(query, key, value, self.causal, mask)
        outputs = []
        chunks = query.split([span.stop - span.start for span in spans], 2)
        for span, chunk in zip(spans, chunks, strict=True):
            visible = slice(span.stop if self.causal else None)
            keys = key[:, :, visible]
            values = value[:, :, visible]
            outputs.append(_attend(chunk, keys, values, self.causal, mask, span))
        return torch.cat(outputs, 2)

    def mask(self, documents: Tensor) -> Tensor | DocumentMask:
        """Describes the documents once, in a form that every layer takes in their place.

        On a GPU the result is a `DocumentMask`, and elsewhere it is `documents` itself. Calling
        this once and passing the result to every layer saves work in a compiled model, where each
        block that is given plain `documents` builds the mask again. Eager layers share a cached
        mask in any case.
        """
        if state.context.size > 1 or state.tensor.size > 1:
            documents = to_local(documents)
        if not documents.is_cuda:
            return documents
        if torch.compiler.is_compiling() or documents.is_inference():
            return self._make_mask(documents)
        cache_key = (compat.version_of(documents), self.causal, state.context)
        masks = _MASK_CACHE.setdefault(documents, {})
        if cache_key not in masks:
            masks[cache_key] = self._make_mask(documents)
        return masks[cache_key]

    def _make_mask(self, documents: Tensor) -> DocumentMask:
        length = documents.shape[1]
        spans = _own_spans(length) if _splits_tokens(length) else [slice(0, length)]
        return DocumentMask(documents, spans, self.causal)


def _splits_tokens(length: int) -> bool:
    return 1 < state.context.size <= length


def _own_spans(length: int) -> list[slice]:
    """Returns where this context rank's tokens lie in the sequence."""
    return [slice(start, stop) for start, stop in token_spans(length)]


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
