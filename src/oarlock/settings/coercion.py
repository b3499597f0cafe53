"""Text stays as it was typed, and a number in quotes is a number, by what a setting wants."""

import contextlib
import os
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError

from oarlock.settings.trees import map_leaves

Spellings = dict[str, str]
"""By dotted key, the text of what was read as a number, a boolean or a container."""


def spellings_of(key: str, value: Any, typed: Any) -> Spellings:
    """`typed` is the same data as `value`, with every scalar as its text."""
    if isinstance(typed, str):
        is_integer = type(value) is int and typed == str(value)
        return {} if value is None or isinstance(value, str) or is_integer else {key: typed}
    found: Spellings = {}
    if isinstance(value, list) and isinstance(typed, list):
        value = dict(enumerate(value))
        typed = dict(enumerate(typed))
    if isinstance(value, dict) and isinstance(typed, dict):
        for name in value.keys() & typed.keys():
            found |= spellings_of(f"{key}.{name}".lstrip("."), value[name], typed[name])
    return found


def spellings_within(key: str, spellings: Spellings) -> Spellings:
    return {k.removeprefix(f"{key}."): v for k, v in spellings.items() if k.startswith(f"{key}.")}


def _options(annotation: Any) -> list[Any]:
    origin = typing.get_origin(annotation)
    if origin is Annotated:
        return _options(typing.get_args(annotation)[0])
    if origin in (typing.Union, types.UnionType):
        return [each for member in typing.get_args(annotation) for each in _options(member)]
    return [] if annotation is type(None) else [annotation]


def as_text_if_wanted(value: Any, annotation: Any, key: str, spellings: Mapping[str, str]) -> Any:
    options = _options(annotation)
    lists = [option for option in options if typing.get_origin(option) in (list, Sequence)]
    if lists and isinstance(value, list):
        (item,) = typing.get_args(lists[0]) or [Any]
        return [as_text_if_wanted(v, item, f"{key}.{n}", spellings) for n, v in enumerate(value)]
    scalars = [typing.get_origin(option) or option for option in options if option not in lists]
    scalars = scalars or [each for option in lists for each in typing.get_args(option)]
    wants_text = scalars and all(option in (str, Path, os.PathLike) for option in scalars)
    if not wants_text or value is None or isinstance(value, str):
        return value
    return spellings.get(key, str(value) if type(value) is int else value)


def _leaf_types(annotation: Any) -> set[Any]:
    found: set[Any] = set()
    for option in _options(annotation):
        if typing.get_origin(option) in (list, tuple, Sequence):
            found.update(*map(_leaf_types, typing.get_args(option)))
        else:
            found.add(typing.get_origin(option) or option)
    return found


def as_numbers_if_wanted(value: Any, annotation: Any, default: Any) -> Any:
    """Without an annotation, the default says what is wanted."""
    kinds = _leaf_types(annotation)
    if annotation is Any:
        kinds = set(map(type, default if isinstance(default, list | tuple) else [default]))
        kinds |= {float} if int in kinds else set()
    if kinds & {str, Any, object, typing.Literal}:
        return value

    def converted(leaf: Any) -> Any:
        if isinstance(leaf, str):
            for kind in filter(kinds.__contains__, (int, float, bool)):
                with contextlib.suppress(ValidationError):
                    return TypeAdapter(kind).validate_python(leaf)
        return leaf

    return map_leaves(value, converted)
