"""Learns where each sample lies in a collated batch, and takes some samples' rows out of one.

A shape alone does not say which dimension is the batch's, because a sequence may be as long as the
batch is large. So one sample is collated several times over, at several batch sizes. Padding then
stays the same, and whatever grows in proportion to the size belongs to the samples.
"""

import collections
import copy
import dataclasses
import itertools
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from oarlock.object_graph import is_users

# The sizes are even, because some collate functions mix pairs of samples.
_REPEATS = (2, 4, 6)
_SWAP_SIZE = 6
_MAX_OTHER_SAMPLES = 4


class CannotCut(Exception):
    """A batch does not have rows that can be taken out of it. The message names the field."""


@dataclass
class _Axis:
    """A dimension, or a list, that is `outer` blocks of `inner` entries for each sample in turn."""

    dim: int
    outer: int
    inner: int

    def entries(self, rows: Sequence[int], size: int) -> list[int]:
        blocks = itertools.product(range(self.outer), rows, range(self.inner))
        return [(block * size + row) * self.inner + entry for block, row, entry in blocks]


@dataclass
class _Count:
    """A number that is this multiple of the number of samples."""

    each: int


# None stands for a field that all samples share. A dict has the plan of each field of a container.
_Plan = _Axis | _Count | dict[Any, "_Plan"] | None
# Collates the samples with these numbers, which may repeat.
Rebatch = Callable[[Sequence[int]], Any]


class BatchRows:
    """Where the samples lie in the batches of one dataset and collate function.

    Args:
        rebatch: Collates any of `count` samples, with the same seed at each call.
        count: The number of samples.
        reset: Undoes what collating has done to any state.

    Raises:
        CannotCut: The samples are joined in a way that slicing cannot undo, as graphs are.
    """

    def __init__(self, rebatch: Rebatch, count: int, reset: Callable[[], object]) -> None:
        repeated = [rebatch([0] * size) for size in _REPEATS]
        self._plan = _learn(repeated, "the batch")
        self.take(rebatch(range(count)), [0], count)
        # Joined samples may have the first one's length on average, but hardly each of them.
        for other in range(1, min(count, _MAX_OTHER_SAMPLES + 1)):
            self.take(rebatch([other, other]), [0], 2)
        folds = [axis for axis, _ in _axes(self._plan, repeated[0]) if axis.inner > 1]
        if folds:
            self._learn_folds(folds, rebatch, count, reset)

    def take(self, batch: Any, rows: Sequence[int], size: int) -> Any:
        """Returns a batch with copies of these rows of a batch of `size` samples."""
        return _take(self._plan, batch, rows, size, "the batch")

    @property
    def batch_dims(self) -> Any:
        """The batch dimension of each field, as plain data for `padded_shapes`."""
        return _dims(self._plan)

    def _learn_folds(
        self, folds: list[_Axis], rebatch: Rebatch, count: int, reset: Callable[[], object]
    ) -> None:
        """Finds the order of the entries of fields that have several entries for each sample.

        Two samples change places, and the entries that change with them are theirs.
        """
        decided: dict[int, _Axis] = {}
        for other in range(1, min(count, _MAX_OTHER_SAMPLES + 1)):
            pair = []
            for last_two in ([0, other], [other, 0]):
                reset()
                batch = rebatch([0] * (_SWAP_SIZE - 2) + last_two)
                pair.append(list(_axes(self._plan, batch)))
            for (axis, one), (_, swapped) in zip(*pair, strict=False):
                is_open = axis.inner > 1 and id(axis) not in decided
                if is_open and _choose_fold(axis, _changes_along(one, swapped, axis.dim)):
                    decided[id(axis)] = axis
        # A field that was the same for all these samples, such as a mask, follows the others.
        outers = {axis.outer * axis.inner: axis.outer for axis in decided.values()}
        for axis in folds:
            if id(axis) not in decided:
                axis.outer = outers.get(axis.inner, 1)
                axis.inner //= axis.outer


def padded_shapes(batch: Any, batch_dims: Any) -> tuple[Any, ...]:
    """Returns the sizes of a batch's dimensions, apart from its `BatchRows.batch_dims`."""
    if _is_array(batch):
        return tuple(length for dim, length in enumerate(batch.shape) if dim != batch_dims)
    if not isinstance(batch_dims, dict):
        return ()
    fields = (_fields(batch) or {}).items()
    return tuple(padded_shapes(field, batch_dims.get(str(key))) for key, field in fields)


def equals_apart_from_padding(part: Any, padded: Any) -> bool:
    """Returns whether two batches are the same, but for padding at either end in the second."""
    if _is_array(part) and _is_array(padded):
        if part.ndim != padded.ndim:
            return False
        ends = map(_both_ends, part.shape, padded.shape)
        return any(_is_close(part, padded[crop]) for crop in itertools.product(*ends))
    if type(part) is not type(padded):
        return False
    if isinstance(part, list | tuple):
        crops = (padded[end] for end in _both_ends(len(part), len(padded)))
        return any(all(map(equals_apart_from_padding, part, crop)) for crop in crops)
    fields = _fields(part)
    others = _fields(padded)
    if fields is None or others is None:
        return not isinstance(part, str | bytes | int | float) or part == padded or part != part
    if fields.keys() != others.keys():
        return False
    return all(equals_apart_from_padding(fields[name], others[name]) for name in fields)


def _both_ends(length: int, padded: int) -> list[slice]:
    if length >= padded:
        return [slice(None)] if length == padded else []
    return [slice(length), slice(padded - length, None)]


def _is_close(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        if one.dtype != other.dtype or not one.is_floating_point():
            return one.dtype == other.dtype and torch.equal(one, other)
        rounding = 16 * torch.finfo(one.dtype).eps
        return torch.allclose(one, other, rounding, rounding, equal_nan=True)
    if np.asarray(one).dtype.kind == "O":
        return equals_apart_from_padding(list(np.ravel(one)), list(np.ravel(other)))
    return np.array_equal(one, other, equal_nan=np.asarray(one).dtype.kind == "f")


def _is_array(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.layout == torch.strided and not value.is_nested
    return isinstance(value, np.ndarray | np.generic)


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """Returns the fields of a container by name or number, or None if it is not a container."""
    if isinstance(value, PackedSequence):
        return None
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, collections.UserDict):  # `BatchEncoding` keeps more than its items.
        return vars(value)
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    is_record = isinstance(value, types.SimpleNamespace) or is_users(type(value))
    return getattr(value, "__dict__", None) if is_record and not _is_array(value) else None


def _with_fields(container: Any, fields: dict[Any, Any]) -> Any:
    """Returns a container of the same type with other values in its fields."""
    if isinstance(container, list | tuple):
        kind: Any = type(container)
        return kind(*fields.values()) if hasattr(kind, "_fields") else kind(fields.values())
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return fields
    changed = copy.copy(container)
    for name, value in fields.items():
        if isinstance(changed, Mapping) and not isinstance(changed, collections.UserDict):
            changed[name] = value  # type: ignore[index]
        else:
            object.__setattr__(changed, name, value)
    return changed


def _each(lengths: Sequence[Any]) -> int:
    """Returns how much each sample adds to a length, or 0 if it is not in proportion to them."""
    each = lengths[0] // _REPEATS[0]
    return each if list(lengths) == [each * size for size in _REPEATS] else 0


def _learn(values: list[Any], name: str) -> _Plan:
    """Returns the plan of a field, given its value for each number of `_REPEATS`."""
    first = values[0]
    if all(map(_is_array, values)):
        return _learn_array(values, name)
    if all(value is first for value in values):
        return None
    if all(type(value) in (int, float) for value in values):
        if type(first) is int and _each(values):
            return _Count(_each(values))
        return _learn_array([np.asarray(value) for value in values], name)
    if all(isinstance(value, str | bytes | bool | torch.dtype | torch.device) for value in values):
        return None
    all_fields = [fields for fields in map(_fields, values) if fields is not None]
    if len(all_fields) < len(values):
        raise CannotCut(f"{name} is a {type(first).__name__}")
    if isinstance(first, list | tuple) and len(set(map(len, values))) > 1:
        each = _each(list(map(len, values)))
        if not each:
            raise CannotCut(f"{name} does not have the same length for each sample")
        if all(type(item) is int for item in first):
            _refuse_offsets(list(map(np.array, values)), 0, name)
        return _Axis(0, 1, each)
    shared = [key for key in all_fields[0] if all(key in fields for fields in all_fields)]
    return {key: _learn([each[key] for each in all_fields], f"field {key!r}") for key in shared}


def _learn_array(arrays: list[Any], name: str) -> _Plan:
    shapes = [tuple(array.shape) for array in arrays]
    dims = [dim for dim, lengths in enumerate(zip(*shapes, strict=False)) if _each(lengths)]
    if len(dims) == 1 and len(set(map(len, shapes))) == 1:
        _refuse_offsets(arrays, dims[0], name)
        return _Axis(dims[0], 1, _each([shape[dims[0]] for shape in shapes]))
    if len(set(shapes)) > 1 or 0 in shapes[0]:
        raise CannotCut(f"{name} has no one dimension with a row for each sample")
    totals = [_numbers(array) for array in arrays]
    means = [total / size for total, size in zip(totals, _REPEATS, strict=True)]
    if totals[0].any() and all(np.allclose(mean, means[0], atol=0) for mean in means):
        raise CannotCut(f"{name} is a sum over the samples")
    return None


def _numbers(array: Any) -> Any:
    """Returns an array as NumPy's floats, which are all 0 if it does not hold real numbers."""
    if isinstance(array, Tensor):
        return array.detach().real.cpu().double().numpy()
    return np.asarray(array, float) if array.dtype.kind in "biuf" else np.zeros(array.shape)


def _refuse_offsets(arrays: list[Any], dim: int, name: str) -> None:
    """Refuses integers that grow from one copy of a sample to the next, as a graph's edges do.

    They point to rows of the batch, and would point to the wrong rows of a part of it.
    """
    if "int" not in str(arrays[0].dtype):
        return
    first_rows = []
    for array, size in zip(arrays, _REPEATS, strict=True):
        rows = np.moveaxis(_numbers(array), dim, 0).reshape(size, -1)
        steps = np.diff(rows, axis=0)
        if not steps.any() or (steps != steps[0]).any():
            return
        first_rows.append(rows[0])
    # A count of all the samples so far also grows from one batch to the next.
    if all(np.array_equal(row, first_rows[0]) for row in first_rows):
        raise CannotCut(f"{name} holds places within the batch")


def _plan_of(plan: dict[Any, _Plan], container: Any, key: Any, value: Any) -> _Plan:
    if key in plan:
        return plan[key]
    if isinstance(container, list | tuple) and plan:  # It has an item for each step in time.
        return plan[len(plan) - 1]
    if value is None or isinstance(value, str):
        return None
    raise CannotCut(f"field {key!r} is only in some batches")


def _take(plan: _Plan, value: Any, rows: Sequence[int], size: int, name: str) -> Any:
    if value is None:
        return None
    if plan is None:
        return value
    if isinstance(plan, _Count):
        if value != plan.each * size:
            raise CannotCut(f"{name} is a sum over the samples")
        return plan.each * len(rows)
    if isinstance(plan, dict):
        fields = _fields(value)
        if fields is None:
            raise CannotCut(f"{name} is a {type(value).__name__}")
        taken = {
            key: _take(_plan_of(plan, value, key, field), field, rows, size, f"field {key!r}")
            for key, field in fields.items()
        }
        return _with_fields(value, taken)
    shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
    if tuple(shape[plan.dim : plan.dim + 1]) != (plan.outer * size * plan.inner,):
        raise CannotCut(f"{name} does not have the same length for each sample")
    entries = plan.entries(rows, size)
    if isinstance(value, Tensor):
        index = torch.tensor(entries, device="cpu").to(value.device, non_blocking=True)
        return value.index_select(plan.dim, index)
    if isinstance(value, np.ndarray):
        return value.take(entries, plan.dim)
    return type(value)(_own_copy(value[entry]) for entry in entries)


def _own_copy(item: Any) -> Any:
    """Copies a tensor that is a view, because it would keep and pickle all that it is a view of."""
    is_view = isinstance(item, Tensor) and _is_array(item)
    return item.clone() if is_view and item.untyped_storage().nbytes() > item.nbytes else item


def _axes(plan: _Plan, value: Any) -> Iterator[tuple[_Axis, Any]]:
    """Yields each field that has rows, with its axis."""
    if isinstance(plan, _Axis):
        yield plan, value
    elif isinstance(plan, dict):
        for key, field in (_fields(value) or {}).items():
            yield from _axes(plan.get(key), field)


def _dims(plan: _Plan) -> Any:
    if isinstance(plan, dict):
        return {str(key): _dims(field) for key, field in plan.items()}
    return plan.dim if isinstance(plan, _Axis) else None


def _changes_along(one: Any, other: Any, dim: int) -> Any:
    """Returns how much each entry along a dimension differs between two values of a field."""
    if isinstance(one, list | tuple):
        return 1.0 - np.array(list(map(equals_apart_from_padding, one, other)))
    if one.shape != other.shape:
        return np.zeros(one.shape[dim])
    changes = np.abs(np.nan_to_num(_numbers(one)) - np.nan_to_num(_numbers(other)))
    return np.moveaxis(changes, dim, 0).reshape(one.shape[dim], -1).sum(1)


def _choose_fold(axis: _Axis, changes: Any) -> bool:
    """Gives an axis the order in which the last two samples have most of the changes, if any."""
    each = axis.inner
    if len(changes) != each * _SWAP_SIZE or not changes.any():
        return False
    orders = [_Axis(axis.dim, n, each // n) for n in range(1, each + 1) if each % n == 0]
    last_two = range(_SWAP_SIZE - 2, _SWAP_SIZE)
    best = max(orders, key=lambda order: changes[order.entries(last_two, _SWAP_SIZE)].sum())
    axis.outer = best.outer
    axis.inner = best.inner
    return True
