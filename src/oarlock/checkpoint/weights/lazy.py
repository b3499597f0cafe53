"""Tensors that are read only when needed, and only in part, through another library's reshaping.

A library converts weights by joining, cutting and transposing them. Given these tensors, its own
code does that without reading anything. A box of a result is traced back to boxes of the files.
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
Read = Callable[[Box], Tensor]

_aten = torch.ops.aten
_SAME_VALUES = (_aten.detach, _aten.alias, _aten.clone, compat.to_copy)


class LazyTensor(Tensor):
    read: Read
    __torch_function__ = compat.no_torch_function

    @staticmethod
    def __new__(cls, form: Tensor, read: Read) -> "LazyTensor":
        made: LazyTensor = compat.make_wrapper_subclass(cls, form.shape, form.dtype)
        made.read = read
        return made

    def __init__(self, form: Tensor, read: Read) -> None:
        pass

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return f"Lazy({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}

        def run(change: Callable[[Tensor], Tensor]) -> Any:
            given = compat.tree_map(
                lambda x: change(x) if torch.is_tensor(x) else x, (args, kwargs)
            )
            return operator(*given[0], **given[1])

        if operator.overloadpacket in (_aten.equal, compat.local_scalar_dense):
            return run(whole_of)
        if compat.mutated_arguments(operator, args, kwargs):
            target = args[0]
            values = run(lambda x: whole_of(x).clone() if x is target else whole_of(x))
            if isinstance(target, LazyTensor):
                target.read = functools.partial(_within, values)
                return target
            return target.copy_(values)
        on_meta = {name: value for name, value in kwargs.items() if name != "device"}
        forms = operator(*compat.tree_map(_form_of, args), **on_meta)

        def result(form: Tensor, number: int | None) -> LazyTensor:
            def computed(box: Box) -> Tensor:
                whole = run(lambda x: whole_of(x).contiguous())  # As a `view` takes it to be.
                return _within(whole if number is None else whole[number], box)

            return LazyTensor(
                form, _traced(operator.overloadpacket, args, forms, number) or computed
            )

        if isinstance(forms, Tensor):
            return result(forms, None)
        return [result(form, number) for number, form in enumerate(forms)]


def _form_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return value


def _within(whole: Tensor, box: Box) -> Tensor:
    return whole[tuple(slice(span.start, span.stop) for span in box)]


def _read(tensor: Tensor, box: Box) -> Tensor:
    return (
        tensor.read(box).to(tensor.dtype)
        if isinstance(tensor, LazyTensor)
        else _within(tensor, box)
    )


def whole_of(tensor: Tensor) -> Tensor:
    return _read(tensor, list(map(range, tensor.shape)))


def rows_of(tensor: Tensor, rows: range) -> Tensor:
    return _read(tensor, [rows, *map(range, tensor.shape[1:])])


def _traced(operator: Any, args: Any, forms: Any, number: int | None) -> Read | None:
    """Returns how to read a box of the result, for the operators that only move values."""
    source = args[0]
    if operator in _SAME_VALUES:
        return functools.partial(_read, source)
    if operator in (_aten.cat, _aten.stack):
        dim = (args[1] if len(args) > 1 else 0) % forms.ndim
        parts = [part.unsqueeze(dim) if operator is _aten.stack else part for part in source]
        return functools.partial(_joined, parts, dim)
    if operator in (_aten.transpose, _aten.t, _aten.permute):
        # The strides of a small stand-in show where each dimension went.
        strides = operator(torch.empty([2] * source.ndim, device="meta"), *args[1:]).stride()
        order = [source.ndim - stride.bit_length() for stride in strides]
        return lambda box: _read(source, [box[order.index(n)] for n in sorted(order)]).permute(
            order
        )
    if operator is _aten.unsqueeze:
        dim = args[1] % forms.ndim
        return lambda box: _read(source, [*box[:dim], *box[dim + 1 :]]).unsqueeze(dim)
    if operator is _aten.squeeze and len(args) == 2 and isinstance(args[1], int):
        dim = args[1] % source.ndim
        if source.shape[dim] == 1:
            return lambda box: _read(source, [*box[:dim], range(1), *box[dim:]]).squeeze(dim)
    if operator in (_aten.split, _aten.split_with_sizes):
        dim = (args[2] if len(args) > 2 else 0) % source.ndim
        start = sum(form.shape[dim] for form in forms[:number])

        def cut(box: Box) -> Tensor:
            moved = range(box[dim].start + start, box[dim].stop + start)
            return _read(source, [*box[:dim], moved, *box[dim + 1 :]])

        return cut
    return None


def _joined(parts: list[Tensor], dim: int, box: Box) -> Tensor:
    found = []
    start = 0
    for part in parts:
        span = range(max(box[dim].start - start, 0), min(box[dim].stop - start, part.shape[dim]))
        if span:
            found.append(_read(part, [*box[:dim], span, *box[dim + 1 :]]))
        start += part.shape[dim]
    return torch.cat(found, dim) if found else torch.empty(list(map(len, box)), device="cpu")


def lazy_tensors(weights: WeightSource) -> dict[str, Tensor]:
    def read(name: str, box: Box) -> Tensor:
        form = weights.meta_tensors[name]
        values = torch.empty(list(map(len, box)), dtype=form.dtype, device="cpu")
        piece = ShardPiece(tuple(span.start for span in box), values)
        weights.read_into(name, LocalShard(tuple(form.shape), values, [piece]))
        return values

    return {
        name: LazyTensor(form, functools.partial(read, name))
        for name, form in weights.meta_tensors.items()
    }


class LazyWeights(WeightSource):
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.meta_tensors = {name: _form_of(tensor) for name, tensor in tensors.items()}

    def read(self, name: str) -> Tensor:
        return whole_of(self._tensors[name]).clone(memory_format=torch.contiguous_format)

    def read_into(self, name: str, part: LocalShard) -> None:
        for offsets, tensor in part.pieces:
            box = [range(at, at + size) for at, size in zip(offsets, tensor.shape, strict=True)]
            tensor.copy_(_read(self._tensors[name], box))


def with_more_rows(tensor: Tensor, rows: int) -> Tensor:
    """Returns it with new rows at the end, each the mean of those that it has."""

    def mean(box: Box) -> Tensor:
        blocks = tensor.split(max(1, 2**22 * len(tensor) // tensor.numel()))
        total = torch.stack([whole_of(b).sum(0, dtype=torch.float64) for b in blocks]).sum(0)
        return _within((total / len(tensor)).expand(new.shape), box)

    new = torch.empty(rows - len(tensor), *tensor.shape[1:], dtype=tensor.dtype, device="meta")
    return torch.cat([tensor, LazyTensor(new, mean)])
