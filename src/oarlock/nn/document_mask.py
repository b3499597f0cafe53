"""Attention within packed documents on a GPU, with no tensor of `length x length`."""

import functools
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from oarlock import compat
from oarlock.compat import compile_backward_eagerly
from oarlock.errors import first_line

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

log = logging.getLogger(__name__)

_BLOCK = 128
_SMALLEST_FLEX_HEAD = 16
_LARGEST_FLEX_HEAD = 256
_MOST_BAND_ROWS = 1024
_LEAST_BANDS = 4


class DocumentMask:
    """Describes which keys each query of a batch may see. `Attention.mask` makes one.

    The queries are the tokens at the `runs` of positions among the keys. It holds a number for each
    token, and lists the blocks of 128 x 128 scores that FlexAttention has to compute.
    """

    def __init__(self, documents: Tensor, runs: list[slice], causal: bool) -> None:
        self.runs = runs
        self.causal = causal
        self.documents = documents.clone()
        self.blocks = _block_mask(self.documents, runs, causal)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Takes tensors of one dtype, in which keys and values may have fewer heads."""
        sizes = query.shape[-1], value.shape[-1]
        fits = all(_SMALLEST_FLEX_HEAD <= size <= _LARGEST_FLEX_HEAD for size in sizes)
        has_kernel = fits and query.dtype != torch.float64
        if has_kernel and torch.compiler.is_compiling():
            return _flex(query, key, value, self.blocks)
        output = _flex_by_itself(query, key, value, self.blocks) if has_kernel else None
        return self._in_bands(query, key, value) if output is None else output

    def _in_bands(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each band of queries makes its rows of the mask, and again in the backward pass."""
        rows = min(_MOST_BAND_ROWS, -(-key.shape[2] // _LEAST_BANDS))
        bands = [
            slice(start, min(start + rows, run.stop))
            for run in self.runs
            for start in range(run.start, run.stop, rows)
        ]
        queries = query.split([band.stop - band.start for band in bands], 2)
        key, value = (repeat_kv_heads(x, query.shape[1]) for x in (key, value))
        outputs = []
        for band, asking in zip(bands, queries, strict=True):
            attend = functools.partial(self._band, band)
            outputs.append(
                checkpoint(
                    attend, asking, key, value, use_reentrant=False, preserve_rng_state=False
                )
            )
        return torch.cat(outputs, 2)

    def _band(self, band: slice, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        seen = band.stop if self.causal else key.shape[2]
        allowed = dense_mask(self.documents[:, band], self.documents[:, :seen], self.causal)
        return F.scaled_dot_product_attention(query, key[:, :, :seen], value[:, :, :seen], allowed)


def repeat_kv_heads(x: Tensor, heads: int) -> Tensor:
    """Gives each query head its own copy of its group's keys or values."""
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def dense_mask(asking: Tensor, owners: Tensor, causal: bool) -> Tensor:
    """Says whether each query may see each key, from their documents. Causal ones come last."""
    allowed = asking[:, None, :, None] == owners[:, None, None, :]
    if not causal:
        return allowed
    positions = torch.arange(owners.shape[1], device=owners.device)
    return allowed & (positions[owners.shape[1] - asking.shape[1] :, None] >= positions)


def _in_blocks(positions: Tensor) -> Tensor:
    """Returns `[blocks, 128]`. A short last block is filled up with its last position."""
    padding = positions[-1:].expand(-len(positions) % _BLOCK)
    return torch.cat([positions, padding]).view(-1, _BLOCK)


def _listed(is_wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Returns how many blocks each row wants, and the row's blocks with those first."""
    wanted = is_wanted.unsqueeze(1).int()  # All heads share the mask.
    order = wanted.argsort(dim=-1, descending=True, stable=True)
    return wanted.sum(-1, dtype=torch.int32), order.int()


def _block_mask(documents: Tensor, runs: list[slice], causal: bool) -> "BlockMask":
    """Works from each block's lowest and highest document, and never compares all tokens.

    Where documents are not numbered in order, that lists blocks in vain, and is still right.
    """
    from torch.nn.attention.flex_attention import BlockMask

    keys = torch.arange(documents.shape[1], device=documents.device)
    queries = torch.cat([keys[run] for run in runs])
    query_positions = _in_blocks(queries)
    key_positions = _in_blocks(keys)
    query_documents = documents[:, query_positions]
    key_documents = documents[:, key_positions]
    query_low, query_high = query_documents.unsqueeze(2).aminmax(dim=-1)
    key_low, key_high = key_documents.unsqueeze(1).aminmax(dim=-1)
    has_some = (query_low <= key_high) & (key_low <= query_high)
    has_all = (query_low == key_high) & (key_low == query_high)
    if causal:
        has_some = has_some & (query_positions[:, -1:] >= key_positions[:, 0])
        has_all = has_all & (query_positions[:, :1] >= key_positions[:, -1])
    # As in PyTorch's own masks, a short last block never counts as full.
    has_all[:, len(queries) // _BLOCK :] = False
    has_all[:, :, len(keys) // _BLOCK :] = False

    asking = query_documents.flatten(1)
    owners = key_documents.flatten(1)
    positions = query_positions.flatten()
    is_shared = len(documents) == 1

    def is_allowed(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        row = sample * 0 if is_shared else sample
        is_same = asking[row, query] == owners[row, key]
        return is_same & (positions[query] >= key) if causal else is_same

    return BlockMask.from_kv_blocks(
        *_listed(has_some & ~has_all),
        *_listed(has_all),
        BLOCK_SIZE=_BLOCK,
        mask_mod=is_allowed,
        seq_lengths=(len(queries), len(keys)),
    )


def _flex(query: Tensor, key: Tensor, value: Tensor, blocks: "BlockMask") -> Any:
    """Returns None unless it is compiled, because it would then make all the scores at once."""
    from torch.nn.attention.flex_attention import flex_attention

    if not torch.compiler.is_compiling():
        return None
    # Short rows would otherwise get a kernel that is made for decoding.
    return flex_attention(
        query, key, value, block_mask=blocks, enable_gqa=True, kernel_options={"BACKEND": "TRITON"}
    )


class _CompiledFlex:
    """Compiles FlexAttention for a model that runs eagerly. It gives None where that fails."""

    def __init__(self) -> None:
        self._compiled: Callable[..., Tensor | None] | None = None
        self._failed: set[object] = set()

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, blocks: "BlockMask"
    ) -> Tensor | None:
        kind = query.dtype, query.shape[-1], value.shape[-1]
        if kind in self._failed:
            return None
        self._compiled = self._compiled or torch.compile(_flex)
        try:
            with compile_backward_eagerly():
                return self._compiled(query, key, value, blocks)
        except compat.compiler_errors() as error:
            self._failed.add(kind)
            log.warning(
                "Cannot compile here, so packed documents take slower attention: %s",
                first_line(error),
            )
            return None


_flex_by_itself = _CompiledFlex()
