"""Dropout whose masks are keyed, so that they are the same on every layout.

These functions stand in for PyTorch's while a pass runs (see `random.patches`). They draw nothing
from PyTorch's generator. Whether an element is dropped is a hash of its row's key and of its
coordinates in the full, unsplit tensor (`random.stateless`).
"""

from collections.abc import Callable
from itertools import zip_longest

import torch
from torch import Tensor

from oarlock.compat.interception import is_in_vmap, run_uncompiled
from oarlock.random import stateless
from oarlock.random.attention import attention_with_dropout
from oarlock.random.draws import DrawKeys, active, is_in_pass, is_keyed, key_draw
from oarlock.split.local import split_like
from oarlock.split.tensor import SplitTensor

DropoutFn = Callable[..., Tensor]

_NEXT_TO_NONE = 1e-9
_SELU_LIMIT = -1.7580993408473766  # What SELU gives for very negative inputs.

BATCHED_NDIM = {"dropout": None, "dropout1d": 3, "dropout2d": 4, "dropout3d": 5}
"""The dropout functions of `F`. For those that drop channels, the dimensions of a batched input."""


def _hides_samples() -> bool:
    """Returns whether a trial is telling samples apart, which one mask for all might prevent."""
    observer = active.scope.observer
    return observer is not None and observer.shares_keys


def _keep_mask(draw: DrawKeys, p: float, input: Tensor) -> Tensor:
    """Returns the mask for an input. If that is split, each rank computes only its own part."""
    if not isinstance(input, SplitTensor) or not draw.row_shape:
        return draw.place(stateless.keep_mask(draw.keys, draw.row_shape, p))
    rows, columns = stateless.row_and_column_hashes(draw.keys, draw.row_shape)
    columns = columns[(None,) * len(draw.row_shape)]
    rows = split_like(draw.place(rows), input)
    columns = split_like(draw.place(columns), input)
    return stateless.keep_block(rows, columns, p).bool()


def keyed_dropout(original: DropoutFn, batched_ndim: int | None) -> DropoutFn:
    """Returns the keyed form of one of PyTorch's dropout functions.

    Unless every draw is keyed, it leaves to `original` an input whose first dimension cannot be
    divided among the samples.
    """

    @run_uncompiled
    def dropout(
        input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        if not training or not 0 < p < 1 or not is_in_pass() or input.is_nested:
            return original(input, p, training, inplace)
        sample_keys = active.scope.frame.sample_keys
        has_all_dims = batched_ndim is None or input.ndim == batched_ndim
        if active.keys_every_draw:
            if is_in_vmap():
                return original(input, p, training, inplace)
        elif input.ndim == 0 or input.shape[0] % sample_keys.shape[0] or not has_all_dims:
            return original(input, p, training, inplace)

        mask_shape = tuple(input.shape)
        if batched_ndim is not None:
            # As in PyTorch, `dropout2d` always takes the channels from the second dimension.
            leading = 2 if has_all_dims or batched_ndim == 4 else 1
            mask_shape = mask_shape[:leading] + (1,) * (input.ndim - leading)
        on_host = input.device != sample_keys.device
        draw = key_draw("dropout", mask_shape, on_host, input)
        if _hides_samples():
            return input
        keep = _keep_mask(draw, p, input)
        if keep.is_cpu and not torch.compiler.is_compiling():
            keep = keep.view(torch.uint8)  # A CPU converts bytes faster than booleans.
        masked = input.mul_(keep) if inplace else input * keep
        return masked.mul_(1 / (1 - p))

    return dropout


def keyed_alpha_dropout(original: DropoutFn, drops_channels: bool) -> DropoutFn:
    """Returns the keyed form of `F.alpha_dropout` or `F.feature_alpha_dropout`."""

    @run_uncompiled
    def dropout(
        input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
    ) -> Tensor:
        if not training or not 0 < p < 1 or not is_keyed() or input.is_nested:
            return original(input, p, training, inplace)
        shape = tuple(input.shape)
        if drops_channels:
            shape = shape[:2] + (1,) * (input.ndim - 2)
        on_host = input.device != active.scope.frame.sample_keys.device
        draw = key_draw("alpha_dropout", shape, on_host, input)
        if _hides_samples():
            return input
        drop = ~_keep_mask(draw, p, input)
        output = input if inplace else input.clone()
        # The shift and the scale keep a mean of 0 and a variance of 1.
        scale = ((1 - p) * (1 + p * _SELU_LIMIT**2)) ** -0.5
        return output.masked_fill_(drop, _SELU_LIMIT).sub_(p * _SELU_LIMIT).mul_(scale)

    return dropout


def keyed_attention(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Returns a form of `F.scaled_dot_product_attention` whose dropout is keyed."""

    @run_uncompiled
    def scaled_dot_product_attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if not 0 < dropout_p < 1 or not is_keyed() or query.is_nested:
            args = query, key, value, attn_mask, dropout_p, is_causal
            options = {"scale": scale, "enable_gqa": enable_gqa}
            if attn_mask is not None and hasattr(attn_mask, "variant"):
                # A `CausalBias` acts only on the function that `F` has under this name.
                patched = scaled_dot_product_attention
                return attn_mask.__torch_function__(patched, (type(attn_mask),), args, options)
            return original(*args, **options)
        key_batch = (*key.shape[:-3], 1) if enable_gqa else key.shape[:-2]
        sizes = zip_longest(query.shape[:-2][::-1], key_batch[::-1], fillvalue=1)
        batch_shape = [key_size if size == 1 else size for size, key_size in sizes][::-1]
        scores_shape = (*batch_shape, query.shape[-2], key.shape[-2])
        draw = key_draw("attention", scores_shape, values=query)

        # The rows of the draw have to be the first of the batch dimensions, and not the heads of
        # grouped-query attention. Otherwise all the scores are one row.
        ndim = len(scores_shape)
        has_rows = draw.dim is not None and draw.dim < len(batch_shape) - enable_gqa
        dim = draw.dim if has_rows and draw.dim is not None else 0

        def rows_first(tensor: Tensor) -> Tensor:
            if has_rows and dim == 0 and tensor.ndim == ndim:
                return tensor
            full_rank = tensor[(None,) * (ndim - tensor.ndim)]
            return full_rank.movedim(dim, 0) if has_rows else full_rank[None]

        is_dense_mask = attn_mask is not None and attn_mask.ndim > 2
        output = attention_with_dropout(
            rows_first(query),
            rows_first(key),
            rows_first(value),
            rows_first(attn_mask) if is_dense_mask and attn_mask is not None else attn_mask,
            _NEXT_TO_NONE if _hides_samples() else dropout_p,
            is_causal,
            scale,
            enable_gqa,
            draw.keys if has_rows else draw.keys[:1],
        )
        if not has_rows:
            return output[0]
        return output.movedim(0, dim).contiguous() if dim else output

    return scaled_dot_product_attention
