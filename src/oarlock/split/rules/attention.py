"""Rules for attention.

A rank computes the heads and the queries that it has. It gathers those heads' keys and values for
the whole sequence, and takes its own rows of any mask.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock.compat import subclasses
from oarlock.split import layouts
from oarlock.split.alignment import Choices, choose, layout_for, local_operand
from oarlock.split.dispatch import Function, rule
from oarlock.split.layouts import Layout
from oarlock.split.state import state
from oarlock.split.tensor import wrap


class LocalAttention(NamedTuple):
    """This rank's part of an attention call.

    Attributes:
        splits: How the queries are split, and so the output.
        spans: Where this rank's queries lie in the sequence, or None if it has them all.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    splits: Layout
    spans: list[range] | None
    choices: Choices

    def of_scores(self, tensor: Tensor | None) -> Any:
        """Returns this rank's part of a tensor that is broadcast against the scores."""
        return local_operand(tensor, _labels(self.query.ndim, "queries"), self.choices)

    def by_span(self, attend: Callable[[slice, range], Tensor]) -> Tensor:
        """Joins the outputs of `attend`, which gets each span's local rows and its positions."""
        outputs = []
        start = 0
        for span in self.spans or ():
            outputs.append(attend(slice(start, start + len(span)), span))
            start += len(span)
        if len(outputs) == 1:
            return outputs[0]
        # Fused kernels give the output the layout of the queries, and a model may take a view.
        if self.query.ndim == 4 and self.query.stride(1) < self.query.stride(2):
            return torch.cat([output.transpose(1, 2) for output in outputs], 1).transpose(1, 2)
        return torch.cat(outputs, -2)


def _labels(ndim: int, rows: str | None) -> list[Any]:
    return [*range(ndim - 2), rows, None]


def local_attention(query: Tensor, key: Tensor, value: Tensor, is_grouped: bool) -> LocalAttention:
    """Aligns the inputs with the queries. With `is_grouped`, keys may have fewer heads."""
    labels = _labels(query.ndim, "queries")
    choices = choose([(query, labels)])
    splits = layout_for(choices, labels)
    if state.observer is not None:
        state.observer.on_product(splits)
    is_sequence_split = query.ndim - 2 in layouts.split_dims(splits)
    return LocalAttention(
        local_operand(query, labels, choices),
        _local_keys(key, query, choices, is_grouped),
        _local_keys(value, query, choices, is_grouped),
        splits,
        layouts.held_spans(splits, query.ndim - 2) if is_sequence_split else None,
        choices,
    )


def _local_keys(key: Tensor, query: Tensor, choices: Choices, is_grouped: bool) -> Tensor:
    heads_dim = query.ndim - 3
    of_heads = [choice for choice in choices if choice.label == heads_dim]
    if is_grouped and of_heads and key.shape[-3] not in (1, query.shape[-3]):
        group = int(query.shape[-3] // key.shape[-3])
        if any(layouts.granularity(choice.owners) % group for choice in of_heads):
            key = key.repeat_interleave(group, -3)  # Several ranks need the same head.
        else:
            choices = tuple(
                choice._replace(owners=choice.owners[::group]) if choice in of_heads else choice
                for choice in choices
            )
    return local_operand(key, _labels(query.ndim, None), choices)


def can_align(query: Tensor, others: Sequence[Tensor | None]) -> bool:
    """Returns whether the queries have all the batch dimensions, as `local_attention` needs."""
    return query.ndim > 1 and all(x is None or x.ndim <= query.ndim for x in others)


@rule("scaled_dot_product_attention")
def _attention(
    function: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if attn_mask is not None and hasattr(attn_mask, "variant"):  # It is a `CausalBias`.
        if is_causal or query.shape[-2] != key.shape[-2]:
            return NotImplemented
        attn_mask = None
        is_causal = True
    if not can_align(query, [key, value, attn_mask]) or (is_causal and attn_mask is not None):
        return NotImplemented
    local = local_attention(query, key, value, enable_gqa)
    options = {"dropout_p": dropout_p, "scale": scale, "enable_gqa": enable_gqa}

    def attend_causally(rows: slice, span: range) -> Tensor:
        queries = local.query[..., rows, :]
        keys = local.key[..., : span.stop, :]
        values = local.value[..., : span.stop, :]
        if not span.start:
            return function(queries, keys, values, is_causal=True, **options)
        return _attend_after(function, span.start, queries, keys, values, options)

    draws = dropout_p > 0 and not subclasses.is_traced(local.query)
    with _own_draws(query, local.splits) if draws else contextlib.nullcontext():
        if is_causal and local.spans:
            output = local.by_span(attend_causally)
        else:
            mask = local.of_scores(attn_mask)
            output = function(*local[:3], mask, is_causal=is_causal, **options)
    return wrap(output, local.splits)


@contextlib.contextmanager
def _own_draws(query: Tensor, splits: Layout) -> Iterator[None]:
    """Gives each rank its own dropout, and leaves the ranks' generators in step afterwards."""
    seed = int(torch.randint(1 << 48, (), generator=torch.default_generator, device="cpu"))
    for split in splits:
        seed = seed * split.axis.size + split.axis.rank
    with torch.random.fork_rng([] if query.is_cpu else [query.device]):
        torch.manual_seed(seed % 2**63)
        yield


def _attend_after(
    function: Function, start: int, query: Tensor, key: Tensor, value: Tensor, options: Any
) -> Tensor:
    """Attends causally with queries that begin at position `start`, without a dense mask."""
    queries = query.shape[-2]
    keys = key.shape[-2]
    if query.is_cuda and keys == start + queries and not subclasses.is_traced(query):
        from torch.nn.attention.bias import causal_lower_right

        # Such a mask acts only on the function that `F` has now, which may be a stand-in.
        causal = causal_lower_right(queries, keys)
        return F.scaled_dot_product_attention(query, key, value, causal, **options)
    # With the queries in reverse, an entry of the mask depends only on its row plus its column. The
    # mask is then a view of one vector.
    sums = torch.arange(queries + keys - 1, device=query.device)
    is_autocast = not query.is_meta and torch.is_autocast_enabled(query.device.type)
    is_cast = is_autocast and query.dtype != torch.float64
    dtype = torch.get_autocast_dtype(query.device.type) if is_cast else query.dtype
    vector = torch.where(sums < start + queries, 0, -math.inf).to(dtype)
    mask = vector.as_strided((queries, keys), (1, 1))
    return function(query.flip(-2), key, value, mask, **options).flip(-2)


@rule("multi_head_attention_forward")
def _multi_head_attention(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return subclasses.without_dispatch(function)(*args, **kwargs)
