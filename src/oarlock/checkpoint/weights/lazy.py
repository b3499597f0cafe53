"""Lazy tensors, which let another library's code convert weights without reading them.

`transformers` converts weights by concatenating, splitting and transposing them. On a `LazyTensor`,
those operators only compute shapes and remember their inputs. When a rank later reads its shard of
a result, the request is traced back to the parts of the files that hold those values.

A request is a box: a `range` of indices for each dimension. An operator that cannot be traced still
gives the right values, but reads its inputs whole.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock import compat
from oarlock.checkpoint.weights.sources import WeightSource
from oarlock.distributed.shards import LocalShard, ShardPiece

Box = Sequence[range]
BoxReader = Callable[[Box], Tensor]

_aten = torch.ops.aten
_IDENTITY_OPERATORS = (_aten.detach, _aten.alias, _aten.clone, compat.to_copy)
_ELEMENTS_PER_BLOCK = 2**22


class LazyTensor(Tensor):
    """A tensor without storage, whose values come from a function when they are needed.

    Args:
        meta: A tensor with the shape and the dtype that this one should have.
        read_box: Returns the values within a box.
    """

    read_box: BoxReader
    __torch_function__ = compat.no_torch_function

    @staticmethod
    def __new__(cls, meta: Tensor, read_box: BoxReader) -> "LazyTensor":
        tensor: LazyTensor = compat.make_wrapper_subclass(cls, meta.shape, meta.dtype)
        tensor.read_box = read_box
        return tensor

    def __init__(self, meta: Tensor, read_box: BoxReader) -> None:
        pass

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"LazyTensor({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        """Returns an ATen operator's results as lazy tensors, unless it needs the values now."""
        kwargs = kwargs or {}

        def run_eagerly(load: Callable[[Tensor], Tensor]) -> Any:
            loaded_args, loaded_kwargs = compat.tree_map(
                lambda value: load(value) if torch.is_tensor(value) else value, (args, kwargs)
            )
            return operator(*loaded_args, **loaded_kwargs)

        # These two return Python values, as `torch.equal` and `Tensor.item` do.
        if operator.overloadpacket in (_aten.equal, compat.local_scalar_dense):
            return run_eagerly(_read_whole)

        # An in-place operator runs at once on a copy, and its target then holds the result.
        if compat.mutated_arguments(operator, args, kwargs):
            target = args[0]

            def load_with_target_copied(tensor: Tensor) -> Tensor:
                whole = _read_whole(tensor)
                return whole.clone() if tensor is target else whole

            values = run_eagerly(load_with_target_copied)
            if isinstance(target, LazyTensor):
                target.read_box = functools.partial(_slice_box, values)
                return target
            return target.copy_(values)

        meta_kwargs = {name: value for name, value in kwargs.items() if name != "device"}
        meta_outputs = operator(*compat.tree_map(_to_meta, args), **meta_kwargs)

        def make_output(meta: Tensor, index: int | None) -> LazyTensor:
            def compute_whole_and_slice(box: Box) -> Tensor:
                # The inputs are made contiguous, because the operator may be a `view`, and its
                # output's shape was worked out on contiguous meta tensors.
                outputs = run_eagerly(lambda tensor: _read_whole(tensor).contiguous())
                return _slice_box(outputs if index is None else outputs[index], box)

            traced = _trace_operator(operator.overloadpacket, args, meta_outputs, index)
            return LazyTensor(meta, traced or compute_whole_and_slice)

        if isinstance(meta_outputs, Tensor):
            return make_output(meta_outputs, None)
        return [make_output(meta, index) for index, meta in enumerate(meta_outputs)]


class LazyWeights(WeightSource):
    """A weight source made of lazy tensors. Ordinary tensors may be among them."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.meta_tensors = {name: _to_meta(tensor) for name, tensor in tensors.items()}

    def read(self, name: str) -> Tensor:
        """Returns a contiguous copy of a whole tensor."""
        return _read_whole(self._tensors[name]).clone(memory_format=torch.contiguous_format)

    def read_into(self, name: str, shard: LocalShard) -> None:
        """Fills a rank's shard by reading one box for each of its pieces."""
        for offsets, tensor in shard.pieces:
            extents = zip(offsets, tensor.shape, strict=True)
            box = [range(start, start + size) for start, size in extents]
            tensor.copy_(_read_box(self._tensors[name], box))


def lazy_tensors(weights: WeightSource) -> dict[str, Tensor]:
    """Returns a `state_dict` of lazy tensors that read from a weight source."""

    def read_box(name: str, box: Box) -> Tensor:
        meta = weights.meta_tensors[name]
        values = torch.empty(list(map(len, box)), dtype=meta.dtype, device="cpu")
        piece = ShardPiece(tuple(span.start for span in box), values)
        weights.read_into(name, LocalShard(tuple(meta.shape), values, [piece]))
        return values

    return {
        name: LazyTensor(meta, functools.partial(read_box, name))
        for name, meta in weights.meta_tensors.items()
    }


def read_rows(tensor: Tensor, rows: range) -> Tensor:
    """Reads a range of the rows of a lazy tensor."""
    return _read_box(tensor, [rows, *map(range, tensor.shape[1:])])


def append_mean_rows(tensor: Tensor, rows: int) -> Tensor:
    """Returns a lazy tensor of `rows` rows: those of `tensor`, and then copies of their mean."""
    added = torch.empty(rows - len(tensor), *tensor.shape[1:], dtype=tensor.dtype, device="meta")

    def read_mean(box: Box) -> Tensor:
        rows_per_block = max(1, _ELEMENTS_PER_BLOCK * len(tensor) // tensor.numel())
        blocks = tensor.split(rows_per_block)
        sums = [_read_whole(block).sum(0, dtype=torch.float64) for block in blocks]
        mean = torch.stack(sums).sum(0) / len(tensor)
        return _slice_box(mean.expand(added.shape), box)

    return torch.cat([tensor, LazyTensor(added, read_mean)])


def _trace_operator(
    operator: Any, args: Any, meta_outputs: Any, index: int | None
) -> BoxReader | None:
    """Returns a function that reads a box of an operator's output from boxes of its inputs.

    That is possible only for operators that move values around. For the others it returns None.

    Args:
        operator: The ATen operator, without its overload.
        args: Its positional arguments.
        meta_outputs: What it returns on the meta device: a tensor, or a list of tensors.
        index: Which output to read, if there is a list of them.
    """
    source = args[0]
    if operator in _IDENTITY_OPERATORS:
        return functools.partial(_read_box, source)
    if operator in (_aten.cat, _aten.stack):
        dim = (args[1] if len(args) > 1 else 0) % meta_outputs.ndim
        parts = [part.unsqueeze(dim) if operator is _aten.stack else part for part in source]
        return functools.partial(_read_concatenated, parts, dim)
    if operator in (_aten.transpose, _aten.t, _aten.permute):
        # A probe of shape [2, 2, ...] has a different power of two as each stride, so the strides
        # of the result show where each dimension went.
        probe = torch.empty([2] * source.ndim, device="meta")
        strides = operator(probe, *args[1:]).stride()
        order = [source.ndim - stride.bit_length() for stride in strides]
        return functools.partial(_read_permuted, source, order)
    if operator is _aten.unsqueeze:
        dim = args[1] % meta_outputs.ndim
        return lambda box: _read_box(source, [*box[:dim], *box[dim + 1 :]]).unsqueeze(dim)
    if operator is _aten.squeeze and len(args) == 2 and isinstance(args[1], int):
        dim = args[1] % source.ndim
        if source.shape[dim] == 1:
            return lambda box: _read_box(source, [*box[:dim], range(1), *box[dim:]]).squeeze(dim)
    if operator in (_aten.split, _aten.split_with_sizes):
        dim = (args[2] if len(args) > 2 else 0) % source.ndim
        offset = sum(meta.shape[dim] for meta in meta_outputs[:index])
        return functools.partial(_read_shifted, source, dim, offset)
    return None


def _read_concatenated(parts: list[Tensor], dim: int, box: Box) -> Tensor:
    """Reads a box of `torch.cat(parts, dim)`."""
    overlaps = []
    offset = 0
    for part in parts:
        start = max(box[dim].start - offset, 0)
        stop = min(box[dim].stop - offset, part.shape[dim])
        if start < stop:
            overlaps.append(_read_box(part, [*box[:dim], range(start, stop), *box[dim + 1 :]]))
        offset += part.shape[dim]
    if not overlaps:
        return torch.empty(list(map(len, box)), device="cpu")
    return torch.cat(overlaps, dim)


def _read_permuted(source: Tensor, order: list[int], box: Box) -> Tensor:
    """Reads a box of `source.permute(order)`."""
    source_box = [box[order.index(dim)] for dim in sorted(order)]
    return _read_box(source, source_box).permute(order)


def _read_shifted(source: Tensor, dim: int, offset: int, box: Box) -> Tensor:
    """Reads a box of the part of `source` that begins at `offset` along `dim`."""
    shifted = range(box[dim].start + offset, box[dim].stop + offset)
    return _read_box(source, [*box[:dim], shifted, *box[dim + 1 :]])


def _read_box(tensor: Tensor, box: Box) -> Tensor:
    """Returns the values within a box of a lazy or an ordinary tensor."""
    if isinstance(tensor, LazyTensor):
        return tensor.read_box(box).to(tensor.dtype)
    return _slice_box(tensor, box)


def _read_whole(tensor: Tensor) -> Tensor:
    return _read_box(tensor, list(map(range, tensor.shape)))


def _slice_box(tensor: Tensor, box: Box) -> Tensor:
    return tensor[tuple(slice(span.start, span.stop) for span in box)]


def _to_meta(value: Any) -> Any:
    """Returns a meta tensor of the same shape and dtype, or a value that is no tensor as it is."""
    if isinstance(value, Tensor):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return value
