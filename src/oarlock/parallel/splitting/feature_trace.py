"""Follows the features of each weight through one call of `forward`, to see how it can be split.

Every index of every dimension of a weight is a *feature*, with an id. A product with the weight
gives its result the ids of the weight's outer dimension. They follow the activations through views
and elementwise operations, until a product with another weight uses them up. Features that meet on
the way have to be on the same rank, and are united. What is left at the end are sets such as an
attention head, with its queries, keys, values and output columns, or one neuron of an MLP.

Nothing here depends on names or classes, so a fused or interleaved projection needs no description.
An operator that is not known just ends the trail. A mistake here costs speed, and never changes a
result, because `oarlock.split` computes the right thing however the weights are split.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from oarlock import compat
from oarlock.compat import subclasses
from oarlock.parallel.splitting import feature_ids
from oarlock.parallel.splitting.feature_ids import NONE, FeatureSets, Ids, compact, varying_dims

_COPIES = {"clone", "_to_copy", "detach", "alias", "native_dropout", "tril", "triu"}
_RESHAPES = {"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze"}
_VIEWS = {
    *("t", "transpose", "permute", "expand", "slice", "select"),
    *("split", "split_with_sizes", "unbind"),
}
# These leave the last dimensions alone, if they keep their sizes.
_ALONG_OTHER_DIMS = {"index", "index_select", "gather", "constant_pad_nd", "cumsum", "flip", "roll"}
_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "_grouped_mm", "grouped_mm_fallback"), 0),
    **dict.fromkeys(("addmm", "baddbmm"), 1),
}


@dataclass
class WeightUses:
    """How `forward` has used a weight.

    Attributes:
        ids: The ids of the features of each dimension.
        outer: The dimensions that have given a product its features.
        inner: The dimensions that a product has summed over.
        latest_product: A number that is larger for a weight whose last product came later.
        is_looked_up: Whether it has served as an embedding.
        is_written: Whether an operator has changed it, as an embedding with `max_norm` does.
    """

    ids: list[Ids]
    outer: set[int] = field(default_factory=set)
    inner: set[int] = field(default_factory=set)
    latest_product: int = 0
    is_looked_up: bool = False
    is_written: bool = False


@dataclass
class _WeightView:
    """A tensor that is a weight or is made from one, with the ids of each of its dimensions."""

    uses: WeightUses
    ids: list[Ids | None]


class FeatureTrace(compat.TorchDispatchMode):
    """Watches the operators that run within it.

    Attributes:
        sets: The features that have met.
        uses: For each of the `weights`, how it has been used.
    """

    def __init__(self, weights: Mapping[str, Tensor], ranks: int) -> None:
        super().__init__()
        self.sets = FeatureSets(ranks)
        self.uses: dict[str, WeightUses] = {}
        self._products = itertools.count(1)
        self._ids = WeakIdKeyDictionary()
        self._views = WeakIdKeyDictionary()
        for name, weight in weights.items():
            uses = WeightUses([self.sets.new_ids(size) for size in weight.shape])
            self.uses[name] = uses
            self._views[weight] = _WeightView(uses, list(map(compact, np.ix_(*uses.ids))))

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        name = operator.overloadpacket.__name__.removesuffix("_")
        inputs = [leaf for leaf in compat.tree_leaves(args) if isinstance(leaf, Tensor)]
        outputs = [leaf for leaf in compat.tree_leaves(result) if isinstance(leaf, Tensor)]
        weights = [tensor for tensor in inputs if tensor in self._views]
        if not outputs or name.endswith("_like") or name.startswith("new_"):
            return result
        if name in _PRODUCTS:
            left, right = args[_PRODUCTS[name] :][:2]
            ids = self._product(left, right, outputs[0])
            self._note(outputs[0], None if "out" in kwargs else ids)
        elif weights:
            self._follow_weights(operator, name, args, kwargs, weights, outputs)
        elif any(tensor in self._ids for tensor in inputs):
            moved = None
            if inputs[0] in self._ids and inputs[0] is args[0]:
                moved = _moved(operator, name, self._ids[args[0]], args, kwargs, outputs)
            found = moved or [self._computed(operator, name, args, kwargs, inputs, outputs[0])]
            for output, ids in zip(outputs, found, strict=False):
                self._note(output, ids)
        return result

    def _note(self, tensor: Tensor, ids: Ids | None) -> None:
        ids = None if ids is None or ids.ndim > tensor.ndim else ids
        if ids is not None:
            ids = feature_ids.with_ndim(ids, tensor.ndim)
        if ids is None or any(ids.shape[d] != tensor.shape[d] for d in varying_dims(ids)):
            self._ids.pop(tensor, None)
        else:
            self._ids[tensor] = ids

    def _follow_weights(
        self,
        operator: Any,
        name: str,
        args: Any,
        kwargs: Any,
        weights: list[Tensor],
        outputs: list[Tensor],
    ) -> None:
        """Handles an operator other than a product that takes a weight."""
        view: _WeightView = self._views[weights[0]]
        written = compat.mutated_arguments(operator, args, kwargs)
        view.uses.is_written |= any(tensor is weights[0] for tensor in written)
        if name == "embedding" and weights[0].shape == tuple(map(len, view.uses.ids)):
            view.uses.is_looked_up = True
            return
        inputs = [leaf for leaf in compat.tree_leaves(args) if isinstance(leaf, Tensor)]
        is_elementwise = torch.Tag.pointwise in operator.tags and len(weights) == 1
        meets_features = any(tensor in self._ids for tensor in inputs)
        if is_elementwise and outputs[0].shape == weights[0].shape and not meets_features:
            self._views[outputs[0]] = view
        elif weights[0] is args[0] and name in _COPIES | _RESHAPES | _VIEWS | {"index"}:
            moved = [
                None if ids is None else _moved(operator, name, ids, args, kwargs, outputs)
                for ids in view.ids
            ]
            for position, output in enumerate(outputs):
                own = [None if each is None else each[position] for each in moved]
                self._views[output] = _WeightView(view.uses, own)
        elif is_elementwise or name == "convolution":
            self._note(outputs[0], self._computed(operator, name, args, kwargs, inputs, outputs[0]))

    def _product(self, left: Tensor, right: Tensor, output: Tensor) -> Ids | None:
        if right in self._views:
            return self._apply_weight(self._ids.get(left), self._views[right], -1, -2)
        if left in self._views:
            return self._apply_weight(self._ids.get(right), self._views[left], -2, -1)
        return self._multiply(self._ids.get(left), self._ids.get(right), output.ndim)

    def _apply_weight(
        self, ids: Ids | None, weight: _WeightView, outer: int, inner: int
    ) -> Ids | None:
        """`outer` and `inner` are dimensions of the weight. The input has them the other way."""
        if ids is not None and ids.size > ids.shape[outer]:  # It is applied to each head.
            return self.sets.merged(ids, [outer])
        weight.uses.latest_product = next(self._products)
        results = None
        is_linked = False
        for dim, own in enumerate(weight.ids):
            if own is not None and own.size == own.shape[inner] and not is_linked:
                is_linked = True
                weight.uses.inner.add(dim)
                if ids is not None:
                    self.sets.unite(ids.flatten(), own.flatten())
            elif own is not None and own.size == own.shape[outer] and results is None:
                weight.uses.outer.add(dim)
                results = own.reshape(own.shape[-2:])
        return results

    def _multiply(self, left: Ids | None, right: Ids | None, ndim: int) -> Ids | None:
        """Returns the ids of a product of two activations."""
        factors = [
            self.sets.merged(feature_ids.with_ndim(ids, ndim), [inner])
            for ids, inner in ((left, -1), (right, -2))
            if ids is not None
        ]
        return self.sets.combined([ids for ids in factors if ids is not None])

    def _computed(
        self, operator: Any, name: str, args: Any, kwargs: Any, inputs: list[Tensor], output: Tensor
    ) -> Ids | None:
        """Returns the ids of the first result of an operator that does more than move values."""
        if torch.Tag.pointwise in operator.tags or name in ("masked_fill", "copy"):
            found = (self._ids[tensor] for tensor in inputs if tensor in self._ids)
            return self.sets.combined([feature_ids.with_ndim(ids, output.ndim) for ids in found])
        if name in ("cat", "stack"):
            dim = compat.named_arguments(operator, args, kwargs)["dim"] % output.ndim
            return self._joined(args[0], dim, name == "stack")
        if name.startswith("_scaled_dot_product"):
            return self._attention(*args[:3])
        ids = self._ids.get(inputs[0])
        if ids is None or name not in _MIXED_DIMS:
            return None
        arguments = compat.named_arguments(operator, args, kwargs)
        dims = [dim % ids.ndim for dim in _MIXED_DIMS[name](arguments, ids.ndim)]
        if not output.ndim or (name in ("sum", "mean") and set(varying_dims(ids)) <= set(dims)):
            return None  # An all-reduce of the sums is cheap.
        if not set(dims) & set(varying_dims(ids)) and output.ndim == ids.ndim:
            return ids
        ids = self.sets.merged(ids, dims)
        return ids if ids is None or output.ndim == ids.ndim else ids.squeeze(tuple(dims))

    def _joined(self, tensors: Sequence[Tensor], dim: int, is_stack: bool) -> Ids | None:
        tensors = [tensor for tensor in tensors if tensor.shape != (0,) or is_stack]
        pieces = [self._ids.get(tensor, np.full([1] * tensor.ndim, NONE)) for tensor in tensors]
        if is_stack:
            pieces = [np.expand_dims(ids, dim) for ids in pieces]
        # A piece that all heads share, as a rotary key may be, is left out.
        others = [set(varying_dims(ids)) - {dim} for ids in pieces]
        first = min(set().union(*others), default=None)
        pieces = [
            ids if first is None or first in dims else np.full([1] * ids.ndim, NONE)
            for ids, dims in zip(pieces, others, strict=True)
        ]
        if first is not None and all(ids.shape[dim] == 1 for ids in pieces):
            return self.sets.combined([ids for ids in pieces if ids.size > 1])
        shape = [max(sizes) for sizes in zip(*(ids.shape for ids in pieces), strict=True)]
        parts = []
        for tensor, ids in zip(tensors, pieces, strict=True):
            shape[dim] = 1 if is_stack else tensor.shape[dim]
            parts.append(np.broadcast_to(ids, shape))
        return compact(np.concatenate(parts, dim))

    def _attention(self, query: Tensor, key: Tensor, value: Tensor) -> Ids | None:
        def for_each_query_head(tensor: Tensor) -> Ids | None:
            ids = self._ids.get(tensor)
            if ids is None or ids.ndim < 3 or ids.shape[-3] == 1:
                return ids
            return ids.repeat(query.shape[-3] // ids.shape[-3], -3)

        keys = for_each_query_head(key)
        keys = None if keys is None else keys.swapaxes(-1, -2)
        scores = self._multiply(self._ids.get(query), keys, query.ndim)
        return self._multiply(scores, for_each_query_head(value), query.ndim)


def _moved(
    operator: Any, name: str, ids: Ids, args: Any, kwargs: Any, outputs: list[Tensor]
) -> list[Ids | None] | None:
    """Returns the ids of each result, if the operator only moves its first argument's values."""
    old = args[0].shape
    new = outputs[0].shape
    if name in _COPIES:
        return [ids] + [None] * (len(outputs) - 1)
    if name in _RESHAPES and old.numel() == new.numel() and ids.ndim == len(old):
        return [feature_ids.reshaped(ids, old, new)]
    if name in _VIEWS and ids.ndim == len(old):
        with subclasses.without_dispatch_modes():
            expanded = torch.from_numpy(ids.copy()).expand(old)
            views = compat.tree_leaves(operator(expanded, *args[1:], **kwargs))
            return [compact(view.numpy()) for view in views]
    if name == "view_as_real":
        return [ids[..., None]]
    if name == "repeat":
        ids = feature_ids.with_ndim(ids, len(new))
        return [
            np.tile(ids, [n if size > 1 else 1 for n, size in zip(args[1], ids.shape, strict=True)])
        ]
    if name in _ALONG_OTHER_DIMS:
        kept = len(old) - varying_dims(ids)[0]
        if len(new) == len(old) and all(new[dim] == old[dim] for dim in varying_dims(ids)):
            return [ids]
        if old[-kept:] == new[-kept:]:
            return [feature_ids.with_ndim(ids.reshape(ids.shape[-kept:]), len(new))]
    return None


def _given_dims(arguments: dict[str, Any], ndim: int) -> Sequence[int]:
    dim = arguments.get("dim")
    return [dim] if isinstance(dim, int) else dim or range(ndim)


def _normalised_dims(arguments: dict[str, Any], ndim: int) -> Sequence[int]:
    return range(ndim - len(arguments["normalized_shape"]), ndim)


def _convolved_dims(arguments: dict[str, Any], ndim: int) -> Sequence[int]:
    is_depthwise = arguments["groups"] == arguments["input"].shape[1] == len(arguments["weight"])
    return range(2 if is_depthwise else 1, ndim)


# For each operator that mixes values, a function that says along which dimensions it does.
_MIXED_DIMS: dict[str, Callable[[dict[str, Any], int], Sequence[int]]] = {
    **dict.fromkeys(("sum", "mean", "amax", "max", "var", "logsumexp"), _given_dims),
    **dict.fromkeys(("_softmax", "_safe_softmax", "_log_softmax"), _given_dims),
    **dict.fromkeys(("native_layer_norm", "_fused_rms_norm"), _normalised_dims),
    "linalg_vector_norm": _given_dims,
    "view_as_complex": lambda arguments, ndim: [-1],
    "convolution": _convolved_dims,
}
