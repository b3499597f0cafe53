"""Attention whose dropout is keyed, in memory that is linear in the length.

PyTorch's fused kernels draw their own masks, so they cannot be used. `attention_with_dropout`
brings its arguments into one form and calls an operator of its own, whose kernels are in
`attention_kernels`. The compiler, the planner and fake tensors see only that operator.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.compat import flops, interception
from oarlock.random import attention_kernels, stateless
from oarlock.split.dispatch import rule
from oarlock.split.rules.attention import local_attention
from oarlock.split.tensor import wrap


def attention_with_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    keys: Tensor,
) -> Tensor:
    """Computes `F.scaled_dot_product_attention`, whose arguments come first, with keyed dropout.

    The scores have the shape `[samples, ..., queries, keys]`, to which the inputs are broadcast.
    Their mask is `stateless.keep_mask(keys, scores.shape[1:], dropout_p)`.

    Only second derivatives and the transforms of `torch.func` hold all the scores at once.

    Args:
        keys: The 32-bit key of each sample.
    """
    # A query sees the keys up to this many places after its own index.
    diagonal = 0 if is_causal else None
    if attn_mask is not None and hasattr(attn_mask, "variant"):
        diagonal = _diagonal_of(attn_mask, is_causal)
        attn_mask = None
    is_autocast = attention_kernels.is_autocast_enabled(query)
    if is_autocast:
        query, key, value = _autocast(query), _autocast(key), _autocast(value)
    _check_arguments(query, key, value, attn_mask, dropout_p)
    if enable_gqa:
        key = _repeat_heads(key, query.shape[-3])
        value = _repeat_heads(value, query.shape[-3])

    batch = _broadcast_batch([query, key, value] + ([] if attn_mask is None else [attn_mask]))
    query, key, value = (x.expand(*batch, *x.shape[-2:]) for x in (query, key, value))
    scores_shape = (*batch, query.shape[-2], key.shape[-2])
    if attn_mask is not None:
        attn_mask.expand(scores_shape)  # This raises an error if the mask does not fit.
        attn_mask = attn_mask[(None,) * (len(scores_shape) - attn_mask.ndim)]
    rows, columns = stateless.row_and_column_hashes(keys, scores_shape[1:])
    rows = rows.expand(*scores_shape[:-1], 1)

    arguments = query, key, value, attn_mask, rows, columns, dropout_p, diagonal, scale, is_autocast
    if interception.is_in_function_transform():
        return attention_kernels.dense(*arguments)
    output = _forward(*arguments)
    is_accelerator = not query.is_cpu and not query.is_meta
    if is_accelerator and query.ndim == 4 and query.stride(1) < query.stride(2):
        # PyTorch's fused kernels keep the query's layout, and a model may take a view of that.
        return output.transpose(1, 2).contiguous().transpose(1, 2)
    return output


@rule("oarlock::attention_with_dropout")
def _on_split_tensors(
    operator: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    rows: Tensor,
    columns: Tensor,
    p: float,
    diagonal: int | None,
    *options: Any,
) -> Tensor:
    """Runs the operator on this rank's heads and queries, with their own rows of the hashes."""
    local = local_attention(query, key, value, is_grouped=False)
    own_rows = local.of_scores(rows)
    if diagonal is None or not local.spans:
        own_mask = local.of_scores(mask)
        output = operator(*local[:3], own_mask, own_rows, columns, p, diagonal, *options)
        return wrap(output, local.splits)
    if mask is not None:
        return NotImplemented

    def attend_causally(part: slice, span: range) -> Tensor:
        inputs = local.query[..., part, :], local.key, local.value, None, own_rows[..., part, :]
        return operator(*inputs, columns, p, diagonal + span.start, *options)

    return wrap(local.by_span(attend_causally), local.splits)


def _diagonal_of(bias: Any, is_causal: bool) -> int:
    """Returns the diagonal of a `CausalBias`. Importing that class would import the compiler."""
    if is_causal:
        raise ValueError("Attention takes either a CausalBias or is_causal=True, but not both.")
    return bias.seq_len_kv - bias.seq_len_q if bias.variant.name == "LOWER_RIGHT" else 0


def _autocast(x: Tensor) -> Tensor:
    if x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def _check_arguments(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float
) -> None:
    """Raises a `RuntimeError`, as PyTorch does, for mistakes that the kernels would let pass."""
    if not query.dtype == key.dtype == value.dtype or not query.is_floating_point():
        raise RuntimeError(
            "Attention's query, key and value must have the same floating-point dtype, but have "
            f"{query.dtype}, {key.dtype} and {value.dtype}."
        )
    if mask is not None and mask.dtype != torch.bool and not mask.is_floating_point():
        raise RuntimeError(f"attn_mask must be boolean or floating-point, but is {mask.dtype}.")
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise RuntimeError(
            "Attention's key must be as wide as the query and as long as the value, but the "
            f"query is {list(query.shape)}, the key {list(key.shape)} and the value "
            f"{list(value.shape)}."
        )
    if not 0 <= dropout_p <= 1:
        raise RuntimeError(f"dropout_p must be between 0 and 1, but is {dropout_p}.")


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    """Repeats each head of grouped keys or values, once for each query head of its group."""
    groups = x.shape[-3]
    if groups == heads or groups == 1:
        return x
    if heads % groups:
        raise RuntimeError(f"{groups} key or value heads do not divide {heads} query heads.")
    return x.repeat_interleave(heads // groups, dim=-3)


def _broadcast_batch(tensors: Sequence[Tensor]) -> list[int]:
    """Broadcasts all but the last two dimensions. `torch.broadcast_shapes` has slow imports."""
    batch = [1] * max([x.ndim - 2 for x in tensors])
    for x in tensors:
        for dim in range(3, x.ndim + 1):
            if x.shape[-dim] != 1:
                batch[2 - dim] = x.shape[-dim]
    return batch


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.options = inputs[6:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    is_needed = ctx.needs_input_grad[:4]
    if torch.is_grad_enabled():  # The gradients may be differentiated in turn.
        # The views keep the inputs apart, where they are one tensor or depend on each other.
        inputs: list[Any] = [x if x is None else x.view_as(x) for x in tensors[:4]]
        output = attention_kernels.dense(*inputs, *tensors[4:], *ctx.options)
        wanted = [x for x, needed in zip(inputs, is_needed, strict=True) if needed]
        found = iter(torch.autograd.grad(output, wanted, grad, create_graph=True))
        grads = [next(found) if needed else None for needed in is_needed]
    else:
        computed = _backward(grad, is_needed[3], *tensors, *ctx.options)
        grads = [x if needed else None for x, needed in zip(computed, is_needed, strict=True)]
    return *grads, None, None, None, None, None, None


def _forward_flops(query: Tensor, key: Tensor, value: Tensor, *others: Any, **_: object) -> int:
    """Counts two products, of which a causal mask saves half."""
    is_causal = others[4] is not None
    scores = query.shape[:-1].numel() * key.shape[-2]
    return (1 if is_causal else 2) * scores * (query.shape[-1] + value.shape[-1])


def _backward_flops(_grad: Tensor, _needs_mask_grad: bool, *inputs: Any, **_: object) -> int:
    """Counts four products for the gradients, and one to compute the scores again."""
    return _forward_flops(*inputs) * 5 // 2


# `torch.library.custom_op` would import the compiler on the operator's first call.
_library = torch.library.Library("oarlock", "FRAGMENT")


def _define(name: str, signature: str, kernel: Any, meta_kernel: Any, formula: Any) -> Any:
    _library.define(name + signature)
    _library.impl(name, interception.run_uncompiled(kernel), "CompositeExplicitAutograd")
    _library.impl(name, meta_kernel, "Meta")
    operator = getattr(torch.ops.oarlock, name)
    flops.add_formula(operator, formula)
    return operator.default


_INPUTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor rows, Tensor columns, "
    "float p, SymInt? diagonal, float? scale, bool is_autocast"
)
_forward = _define(
    "attention_with_dropout",
    f"({_INPUTS}) -> Tensor",
    attention_kernels.forward,
    attention_kernels.empty_output,
    _forward_flops,
)
_backward = _define(
    "attention_with_dropout_backward",
    f"(Tensor grad, bool needs_mask_grad, {_INPUTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    attention_kernels.backward,
    attention_kernels.empty_gradients,
    _backward_flops,
)
torch.library.register_autograd(_forward, _differentiate, setup_context=_save_inputs, lib=_library)
