"""Finds out how long a sample is, for a collate function that pads its samples to one length."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

LengthRule = dict[str, list[int]]
"""The fields that make up a sample's length, each with its dimensions that vary."""

Shape = tuple[int, ...]

_TEXT = " as text"


def learn_length_rule(samples: Sequence[Any]) -> LengthRule:
    """Returns the fields whose sizes differ between these samples.

    Of fields that are always equally long, such as tokens and their labels, only one counts. Texts
    count only if no field of numbers varies, because they may be left over from tokenising.
    """
    all_shapes = [field_shapes(sample) for sample in samples]
    by_sizes: dict[tuple[int, ...], tuple[str, list[int]]] = {}
    for name in all_shapes[0]:
        shapes = [shapes.get(name, ()) for shapes in all_shapes]
        if len(set(map(len, shapes))) == 1:
            dims = [dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if len({*sizes}) > 1]
            sizes = tuple(math.prod(shape[dim] for dim in dims) for shape in shapes)
            if dims:
                by_sizes.setdefault(sizes, (name, dims))
    rule = dict(by_sizes.values())
    return {name: dims for name, dims in rule.items() if not name.endswith(_TEXT)} or rule


def learn_token_rule(samples: Sequence[Any]) -> LengthRule:
    """Is like `learn_length_rule`, but takes the longest field if all samples are alike."""
    rule = learn_length_rule(samples)
    shapes = {name: shape for name, shape in field_shapes(samples[0]).items() if shape}
    if rule or not shapes:
        return rule
    longest = max(shapes, key=lambda name: (not name.endswith(_TEXT), shapes[name][-1]))
    return {longest: [len(shapes[longest]) - 1]}


def length_of(sample: Any, rule: LengthRule) -> int:
    """Returns a sample's length, which is at least 1."""
    shapes = field_shapes(sample)
    lengths = (
        math.prod(size for dim, size in enumerate(shapes[name]) if dim in dims)
        for name, dims in rule.items()
        if name in shapes
    )
    return max(1, sum(lengths))


def is_mostly_length(samples: Sequence[Any], rule: LengthRule) -> bool:
    """Returns whether no field of one size, such as an image, outweighs the samples' lengths."""
    all_shapes = [field_shapes(sample) for sample in samples]
    mean_length = sum(length_of(sample, rule) for sample in samples) / len(samples)
    return all(
        math.prod(shape) <= mean_length
        for name, shape in all_shapes[0].items()
        if all(shapes.get(name) == shape for shapes in all_shapes)
    )


def field_shapes(sample: Any, name: str = "") -> dict[str, Shape]:
    """Returns the shape of each field of a sample. A list within a sample counts as one field."""
    if isinstance(sample, Tensor | np.ndarray):
        return {} if getattr(sample, "is_nested", False) else {name: tuple(sample.shape)}
    if isinstance(sample, str | bytes):
        return {name + _TEXT: (len(sample),)}
    if dataclasses.is_dataclass(sample) and not isinstance(sample, type):
        sample = {field.name: getattr(sample, field.name) for field in dataclasses.fields(sample)}
    if isinstance(sample, list | tuple):
        if not sample or (_is_number(sample[0]) and _is_number(sample[-1])):
            return {name: (len(sample),)}
        if name and isinstance(sample, list):
            items = [field for item in sample for field in field_shapes(item).items()]
            is_text = all(inner.endswith(_TEXT) for inner, _ in items)
            return {name + _TEXT * is_text: (sum(math.prod(shape) for _, shape in items),)}
        sample = dict(enumerate(sample))
    shapes: dict[str, Shape] = {}
    if isinstance(sample, Mapping):
        for key, field in sample.items():
            shapes |= field_shapes(field, f"{name}/{key}")
    return shapes


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Number)
