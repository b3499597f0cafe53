"""Brings the operands of a call into one layout, given a label for each of their dimensions.

Labels work as in `einsum`: dimensions with the same label belong together. Each axis splits one
label, which the first operand that it splits decides. An operand that has this label is cut to
match, which costs no traffic. An operand that is split in any other way is gathered. The label None
marks a dimension that the call needs whole.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from oarlock.split import layouts
from oarlock.split.layouts import Axis, Layout, Split
from oarlock.split.tensor import local_part, splits_of, wrap

Labels = Sequence[Hashable]
Operand = tuple[Any, Labels]
"""A value and its labels. If there are too many, the last ones count, as in broadcasting."""


class Choice(NamedTuple):
    """The label that an axis splits in a call, and the owners of its indices."""

    axis: Axis
    label: Hashable
    owners: bytes


Choices = tuple[Choice, ...]


def choose(operands: Sequence[Operand], chosen: Choices = ()) -> Choices:
    """Returns what each axis is to split, in addition to what has been `chosen` already."""
    for value, labels in operands:
        for axis, dim, owners in splits_of(value):
            label = labels[dim - value.ndim]
            if label is None or any(choice.axis == axis for choice in chosen):
                continue
            extended = (*chosen, Choice(axis, label, owners))
            if not chosen or layouts.is_shared_by_all(layout_for(extended, labels)):
                chosen = extended
    return chosen


def layout_for(choices: Choices, labels: Labels) -> Layout:
    """Returns the splits of a tensor with these labels."""
    return tuple(
        Split(axis, labels.index(label), owners)
        for axis, label, owners in choices
        if label in labels
    )


def local_operand(value: Any, labels: Labels, choices: Choices) -> Any:
    """Returns this rank's part of an operand. A dimension that is broadcast is left as it is."""
    if not isinstance(value, Tensor):
        return value
    shape = value.shape
    splits = layout_for(choices, labels[len(labels) - len(shape) :])
    for split in splits:
        if shape[split.dim] not in (1, len(split.owners)):
            raise RuntimeError(
                f"The size of a tensor ({shape[split.dim]}) must match the size of another "
                f"({len(split.owners)}) at dimension {split.dim} of the shape {list(shape)}."
            )
    return local_part(value, tuple(split for split in splits if shape[split.dim] != 1))


def align(operands: Sequence[Operand], chosen: Choices = ()) -> tuple[list[Any], Choices]:
    """Returns this rank's part of each operand, and what the axes split."""
    choices = choose(operands, chosen)
    return [local_operand(value, labels, choices) for value, labels in operands], choices


def wrap_all(result: Any, splits: Layout) -> Any:
    """Wraps a local result, or each tensor in a tuple of them."""
    if isinstance(result, Tensor):
        return wrap(result, splits)
    return type(result)([wrap(item, splits) for item in result])


def labels_except(ndim: int, dims: Sequence[int]) -> list[int | None]:
    """Labels each dimension with its number, apart from `dims`, which are needed whole."""
    labels: list[int | None] = list(range(ndim))
    for dim in dims:
        labels[dim] = None
    return labels
