"""Converts between text and numbers, according to the annotation of the setting or argument.

YAML reads `version: 1.10` as the float 1.1. If `version` is annotated as `str`, it should get
"1.10", so the raw text of such values is kept beside them. In the other direction, `lr: "0.1"`
becomes a float if `lr` takes only numbers.
"""

import contextlib
import os
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError

from oarlock.settings.trees import map_leaves

RawTexts = dict[str, str]
"""For each dotted key, the text that was parsed into a number, a boolean or a container."""


def collect_raw_texts(key: str, value: object, raw: object) -> RawTexts:
    """Returns the typed text of each value under `key` that parsing has changed, as with 1.10.

    Args:
        key: The dotted key of `value`.
        value: Parsed data.
        raw: The same data, with every scalar left as the text that was typed.
    """
    if isinstance(raw, str):
        is_plain_integer = type(value) is int and raw == str(value)
        if value is None or isinstance(value, str) or is_plain_integer:
            return {}
        return {key: raw}
    texts: RawTexts = {}
    if isinstance(value, list) and isinstance(raw, list):
        value = dict(enumerate(value))
        raw = dict(enumerate(raw))
    if isinstance(value, dict) and isinstance(raw, dict):
        for name in value.keys() & raw.keys():
            texts |= collect_raw_texts(f"{key}.{name}".lstrip("."), value[name], raw[name])
    return texts


def raw_texts_under(key: str, raw_texts: RawTexts) -> RawTexts:
    """Returns the entries that lie under `key`, with that prefix removed from their keys."""
    prefix = f"{key}."
    return {
        name.removeprefix(prefix): text
        for name, text in raw_texts.items()
        if name.startswith(prefix)
    }


def coerce_to_text(value: Any, annotation: object, key: str, raw_texts: Mapping[str, str]) -> Any:
    """Returns the text that was typed for `value`, if the annotation takes only text or paths.

    That text is looked up in `raw_texts` under `key`. For any other annotation, the value is
    returned unchanged. The items of a list are treated one by one.
    """
    members = _union_members(annotation)
    lists = [member for member in members if typing.get_origin(member) in (list, Sequence)]
    if lists and isinstance(value, list):
        (item_type,) = typing.get_args(lists[0]) or [Any]
        return [
            coerce_to_text(item, item_type, f"{key}.{index}", raw_texts)
            for index, item in enumerate(value)
        ]
    scalars = [typing.get_origin(member) or member for member in members if member not in lists]
    if not scalars:  # A single value may stand for a list of one.
        scalars = [item_type for member in lists for item_type in typing.get_args(member)]
    wants_text = scalars and all(scalar in (str, Path, os.PathLike) for scalar in scalars)
    if not wants_text or value is None or isinstance(value, str):
        return value
    return raw_texts.get(key, str(value) if type(value) is int else value)


def coerce_to_numbers(value: Any, annotation: object, default: object) -> Any:
    """Parses the text in `value` as numbers or booleans, unless the annotation allows text.

    If the annotation is `Any`, the type of the argument's `default` is used in its place.
    """
    wanted = _leaf_types(annotation)
    if annotation is Any:
        defaults = default if isinstance(default, list | tuple) else [default]
        wanted = set(map(type, defaults))
        if int in wanted:
            wanted.add(float)
    if wanted & {str, Any, object, typing.Literal}:
        return value

    def convert(leaf: object) -> object:
        if isinstance(leaf, str):
            for kind in (int, float, bool):
                if kind in wanted:
                    with contextlib.suppress(ValidationError):
                        return TypeAdapter(kind).validate_python(leaf)
        return leaf

    return map_leaves(value, convert)


def _union_members(annotation: object) -> list[object]:
    """Returns the types that an annotation allows, apart from None, with `Annotated` removed."""
    origin = typing.get_origin(annotation)
    if origin is Annotated:
        return _union_members(typing.get_args(annotation)[0])
    if origin in (typing.Union, types.UnionType):
        return [each for member in typing.get_args(annotation) for each in _union_members(member)]
    return [] if annotation is type(None) else [annotation]


def _leaf_types(annotation: object) -> set[object]:
    """Returns the types that an annotation allows, looking inside its lists and tuples."""
    leaf_types: set[object] = set()
    for member in _union_members(annotation):
        if typing.get_origin(member) in (list, tuple, Sequence):
            leaf_types.update(*map(_leaf_types, typing.get_args(member)))
        else:
            leaf_types.add(typing.get_origin(member) or member)
    return leaf_types
