"""Attention within packed documents on a GPU, with no tensor of `length x length`.

A packed sequence holds several documents, and a token may see only the tokens of its own document.
The mask for that goes to FlexAttention as a list of blocks. Where FlexAttention has no kernel, or
cannot be compiled, PyTorch's usual attention runs on one *band* of consecutive queries at a time,
with a small dense mask for each band.
"""

import functools
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from oarlock import compat
from oarlock.errors import first_line
from oarlock.patching import Patches, patch

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

log = logging.getLogger(__name__)

_BLOCK_SIZE = 128
_MIN_FLEX_HEAD_SIZE = 16
_MAX_FLEX_HEAD_SIZE = 256
_MAX_BAND_ROWS = 1024
_MIN_BANDS = 4


class DocumentMask:
    """Describes which keys each query of a batch may see. `Attention.mask` makes one.

    It holds each token's document number, and lists the blocks of 128 x 128 scores that
    FlexAttention has to compute.

    Args:
        documents: The document of each key, shaped `[batch, length]`.
        runs: The ranges of positions at which the queries lie among the keys. Under context
            parallelism a rank has one or two such ranges, and otherwise one that covers all keys.
        causal: Whether a query also may not see the keys that come after it.
    """

    def __init__(self, documents: Tensor, runs: list[slice], causal: bool) -> None:
        self.runs = runs
        self.causal = causal
        self.documents = documents.clone()
        self.blocks = _block_mask(self.documents, runs, causal)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Computes attention under this mask, on tensors of `[batch, heads, length, size]`.

        The tensors must have one dtype. Keys and values may have fewer heads than the queries.
        """
        head_sizes = query.shape[-1], value.shape[-1]
        fits = all(_MIN_FLEX_HEAD_SIZE <= size <= _MAX_FLEX_HEAD_SIZE for size in head_sizes)
        if fits and query.dtype != torch.float64:
            if torch.compiler.is_compiling():
                return _flex_attention(query, key, value, self.blocks)
            output = _compiled_flex_attention(query, key, value, self.blocks)
            if output is not None:
                return output
        return self._attend_in_bands(query, key, value)

    def _attend_in_bands(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Computes attention for one band of consecutive queries at a time.

        Each band is recomputed in the backward pass, so only one band's dense mask exists at once.
        """
        rows = min(_MAX_BAND_ROWS, -(-key.shape[2] // _MIN_BANDS))
        bands = [
            slice(start, min(start + rows, run.stop))
            for run in self.runs
            for start in range(run.start, run.stop, rows)
        ]
        band_queries = query.split([band.stop - band.start for band in bands], 2)
        key = repeat_kv_heads(key, query.shape[1])
        value = repeat_kv_heads(value, query.shape[1])
        outputs = []
        for band, band_query in zip(bands, band_queries, strict=True):
            attend = functools.partial(self._attend_band, band)
            output = checkpoint(
                attend, band_query, key, value, use_reentrant=False, preserve_rng_state=False
            )
            outputs.append(output)
        return torch.cat(outputs, 2)

    def _attend_band(self, band: slice, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        visible = band.stop if self.causal else key.shape[2]
        allowed = dense_mask(self.documents[:, band], self.documents[:, :visible], self.causal)
        return F.scaled_dot_product_attention(
            query, key[:, :, :visible], value[:, :, :visible], allowed
        )


def repeat_kv_heads(x: Tensor, heads: int) -> Tensor:
    """Repeats the heads of keys or values, so that each of `heads` query heads has its own copy."""
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def dense_mask(query_documents: Tensor, key_documents: Tensor, causal: bool) -> Tensor:
    """Returns whether each query may see each key, shaped `[batch, 1, queries, keys]`.

    With `causal`, the queries are taken to be the last tokens among the keys.
    """
    allowed = query_documents[:, None, :, None] == key_documents[:, None, None, :]
    if not causal:
        return allowed
    positions = torch.arange(key_documents.shape[1], device=key_documents.device)
    first_query = key_documents.shape[1] - query_documents.shape[1]
    return allowed & (positions[first_query:, None] >= positions)


def _block_mask(documents: Tensor, runs: list[slice], causal: bool) -> "BlockMask":
    """Builds FlexAttention's `BlockMask`, without ever comparing all pairs of tokens.

    It compares only the lowest and the highest document of each block. If the documents are not
    numbered in order, that lists some blocks needlessly, but the result is still right.
    """
    from torch.nn.attention.flex_attention import BlockMask

    keys = torch.arange(documents.shape[1], device=documents.device)
    queries = torch.cat([keys[run] for run in runs])
    query_positions = _split_into_blocks(queries)
    key_positions = _split_into_blocks(keys)
    query_documents = documents[:, query_positions]
    key_documents = documents[:, key_positions]
    query_low, query_high = query_documents.unsqueeze(2).aminmax(dim=-1)
    key_low, key_high = key_documents.unsqueeze(1).aminmax(dim=-1)
    # These are shaped [batch, query blocks, key blocks]. A full block has no masked score.
    is_needed = (query_low <= key_high) & (key_low <= query_high)
    is_full = (query_low == key_high) & (key_low == query_high)
    if causal:
        is_needed = is_needed & (query_positions[:, -1:] >= key_positions[:, 0])
        is_full = is_full & (query_positions[:, :1] >= key_positions[:, -1])
    # As in PyTorch's own masks, a short last block never counts as full.
    is_full[:, len(queries) // _BLOCK_SIZE :] = False
    is_full[:, :, len(keys) // _BLOCK_SIZE :] = False

    document_of_query = query_documents.flatten(1)
    document_of_key = key_documents.flatten(1)
    position_of_query = query_positions.flatten()
    is_broadcast = len(documents) == 1

    def is_allowed(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        row = sample * 0 if is_broadcast else sample
        is_same = document_of_query[row, query] == document_of_key[row, key]
        return is_same & (position_of_query[query] >= key) if causal else is_same

    return BlockMask.from_kv_blocks(
        *_counts_and_indices(is_needed & ~is_full),
        *_counts_and_indices(is_full),
        BLOCK_SIZE=_BLOCK_SIZE,
        mask_mod=is_allowed,
        seq_lengths=(len(queries), len(keys)),
    )


def _split_into_blocks(positions: Tensor) -> Tensor:
    """Reshapes positions to `[blocks, 128]`. A short last block repeats its last position."""
    padding = positions[-1:].expand(-len(positions) % _BLOCK_SIZE)
    return torch.cat([positions, padding]).view(-1, _BLOCK_SIZE)


def _counts_and_indices(is_selected: Tensor) -> tuple[Tensor, Tensor]:
    """Converts a boolean matrix of blocks to the form that `BlockMask` takes.

    Returns the number of selected blocks in each row, and each row's column indices, sorted so that
    the selected blocks come first.
    """
    selected = is_selected.unsqueeze(1).int()  # All heads share the mask.
    indices = selected.argsort(dim=-1, descending=True, stable=True)
    return selected.sum(-1, dtype=torch.int32), indices.int()


def _flex_attention(query: Tensor, key: Tensor, value: Tensor, blocks: "BlockMask") -> Any:
    """Runs FlexAttention within compiled code. If it is called eagerly, it returns None.

    In eager mode FlexAttention would materialise all the scores.
    """
    from torch.nn.attention.flex_attention import flex_attention

    if not torch.compiler.is_compiling():
        return None
    # Short sequences would otherwise get a kernel that is made for decoding.
    return flex_attention(
        query, key, value, block_mask=blocks, enable_gqa=True, kernel_options={"BACKEND": "TRITON"}
    )


class _CompiledFlexAttention:
    """Compiles FlexAttention on its own, for a model that runs eagerly.

    A call returns None if the kernel cannot be built. It then warns, and does not try again for the
    same dtype and head sizes.
    """

    def __init__(self) -> None:
        self.is_suspended = False
        self._compiled: Callable[..., Tensor | None] | None = None
        self._failed: set[tuple[torch.dtype, int, int]] = set()

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, blocks: "BlockMask"
    ) -> Tensor | None:
        signature = query.dtype, query.shape[-1], value.shape[-1]
        if self.is_suspended or signature in self._failed:
            return None
        if self._compiled is None:
            self._compiled = torch.compile(_flex_attention)
        try:
            with compat.compile_backward_eagerly():
                return self._compiled(query, key, value, blocks)
        except compat.compiler_errors() as error:
            self._failed.add(signature)
            log.warning(
                "Cannot compile here, so packed documents take slower attention: %s",
                first_line(error),
            )
            return None


_compiled_flex_attention = _CompiledFlexAttention()


def without_flex_attention() -> Patches:
    """Returns a context in which eager code compiles no kernel, for passes of unusual shapes."""
    return patch(_compiled_flex_attention, is_suspended=True)
