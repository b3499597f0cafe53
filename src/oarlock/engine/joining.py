"""Decides how each leaf of an output or a batch is joined from several passes, if it can be.

A leaf with a row for each sample is concatenated, and a single value that is the same in all passes
is kept once. Anything else becomes an `UnjoinableValue`. `engine.gathering` does the joining.
"""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from oarlock import compat
from oarlock.errors import InputError


def is_per_sample_list(value: Any, samples: int, is_output: bool = False) -> bool:
    """Returns whether a value is a list with an item for each sample, and not a list of fields.

    It is true of a list of texts. It is false of a pair of tensors `(inputs, targets)`, even in a
    batch of two samples. `is_output` says that the value is from the model, and not from the batch.
    """
    if type(value) not in (list, tuple) or len(value) != samples:
        return False
    tensors = [leaf for leaf in compat.tree_leaves(value) if isinstance(leaf, Tensor)]
    if is_output and any(tensor.is_floating_point() for tensor in tensors):
        return False  # Per-sample lists travel as plain data, which has no gradient.
    return not tensors or any(tensor.ndim and len(tensor) != samples for tensor in tensors)


class _Structure(NamedTuple):
    """How leaves are put together.

    Attributes:
        tree: The nested containers, as PyTorch describes them.
        parts: For each item in those, None for a leaf. For an instance of a dataclass, which
            PyTorch does not look into, it is the class and the structure of its attributes.
    """

    tree: Any
    parts: list["tuple[type, _Structure] | None"]


def flatten(value: Any, samples: int, is_output: bool) -> tuple[list[Any], _Structure]:
    """Returns a value's leaves and its structure. A per-sample list counts as one leaf."""
    is_leaf = functools.partial(is_per_sample_list, samples=samples, is_output=is_output)
    items, tree = compat.tree_flatten(value, is_leaf)
    structure = _Structure(tree, [])
    leaves = []
    for item in items:
        if dataclasses.is_dataclass(type(item)):
            fields = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
            inner_leaves, inner = flatten(fields, samples, is_output)
            leaves += inner_leaves
            structure.parts.append((type(item), inner))
        else:
            leaves.append(item)
            structure.parts.append(None)
    return leaves, structure


def unflatten(leaves: Iterable[Any], structure: _Structure) -> Any:
    """Puts together what `flatten` has taken apart."""
    remaining = iter(leaves)
    items = []
    for part in structure.parts:
        if part is None:
            items.append(next(remaining))
            continue
        cls, inner = part
        instance: object = object.__new__(cls)
        for name, value in unflatten(remaining, inner).items():
            object.__setattr__(instance, name, value)
        items.append(instance)
    return compat.tree_unflatten(items, structure.tree)


class LeafSpec(NamedTuple):
    """What the other ranks need to know about one leaf of one pass.

    Attributes:
        row_type: The dtype and the shape of a row, if the leaf has a row for each sample.
        value: The leaf as text, if it is a single value.
        description: What an error message calls the leaf.
    """

    row_type: str | None
    value: str | None
    description: str

    @classmethod
    def of(cls, leaf: object, samples: int) -> "LeafSpec":
        """Describes a leaf of a pass that has this many samples."""
        if isinstance(leaf, Tensor):
            has_rows = leaf.ndim > 0 and len(leaf) == samples
            row_type = f"{leaf.dtype}{list(leaf.shape[1:])}" if has_rows else None
            value = repr(leaf.tolist()) if leaf.numel() == 1 else None
            return cls(row_type, value, value or f"shape {list(leaf.shape)} for {samples} samples")
        if type(leaf) in (list, tuple):
            return cls("list", None, "a list")
        if isinstance(leaf, str | int | float | None):
            return cls(None, repr(leaf), repr(leaf))
        return cls(None, None, f"a {type(leaf).__name__}")


def can_concatenate(specs: list[LeafSpec]) -> bool:
    """Returns whether the leaf has a row for each sample, of one type and shape, in every pass."""
    row_type = specs[0].row_type
    return row_type is not None and all(spec.row_type == row_type for spec in specs)


def is_same_everywhere(specs: list[LeafSpec]) -> bool:
    """Returns whether the leaf is one and the same single value in every pass."""
    value = specs[0].value
    return value is not None and all(spec.value == value for spec in specs)


def why_unjoinable(what: str, descriptions: list[str]) -> str:
    """Returns the error message for `what`, given what it was in each pass."""
    found = " in one pass and ".join(list(dict.fromkeys(descriptions))[:2])
    return (
        f"task: coupled samples are joined from several passes, but {what} has {found}. Only "
        "tensors with a row for each sample and otherwise one shape can be joined, and single "
        "values that are the same in all passes. Pad to a fixed length, or reduce it in forward."
    )


class _UnjoinableValueUsed(InputError, AttributeError):
    """The task used an `UnjoinableValue`. It is an `AttributeError` so that `hasattr` works."""


class UnjoinableValue:
    """Takes the place of a leaf that cannot be joined, and raises an error only if it is used."""

    def __init__(self, message: str) -> None:
        self._message = message

    def _refuse(self, *_: object) -> NoReturn:
        raise _UnjoinableValueUsed(self._message)

    @classmethod
    def __torch_function__(
        cls, function: object, types: object, args: object = (), kwargs: object = None
    ) -> NoReturn:
        leaves = compat.tree_leaves((args, kwargs))
        unjoinable = next(leaf for leaf in leaves if isinstance(leaf, cls))
        unjoinable._refuse()

    __getattr__ = __getitem__ = __len__ = __neg__ = __float__ = __pow__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse
