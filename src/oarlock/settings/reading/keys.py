"""A settings file may spell the schema's keys in any letter case. Other names stay as given."""

import functools
import typing
from collections.abc import Mapping
from typing import Any

from oarlock.errors import InputError
from oarlock.settings.blocks import TypeBlock
from oarlock.settings.schema import Settings
from oarlock.settings.schema.base import Section
from oarlock.settings.trees import Key, nested


def _kind(annotation: Any) -> Any:
    """The section or block that a field holds, alone or in a list."""
    if annotation is TypeBlock or (
        isinstance(annotation, type) and issubclass(annotation, Section)
    ):
        return annotation
    if typing.get_origin(annotation) is dict:
        return None
    return next(filter(None, map(_kind, typing.get_args(annotation))), None)


@functools.cache
def _fields(kind: Any) -> dict[str, Any]:
    if kind is TypeBlock:
        return {"type": None, "type_": None}
    fields = {name: _kind(field.annotation) for name, field in kind.model_fields.items()}
    return fields | ({"extends": None} if kind is Settings else {})


def annotation_at(key: str) -> Any:
    """Returns that of a setting in the schema, and `Any` for a block's argument."""
    kind: Any = Settings
    annotation: Any = Any
    for name in (part for part in key.split(".") if not part.isdecimal()):
        if kind in (None, TypeBlock) or name not in kind.model_fields:
            return Any
        annotation = kind.model_fields[name].annotation
        kind = _kind(annotation)
    return annotation


def in_lower_case(value: Any, source: object, kind: Any = Settings) -> Any:
    if isinstance(value, list) and kind is not None:
        return [in_lower_case(item, source, kind) for item in value]
    if not isinstance(value, dict) or kind is None:
        return value
    fields = _fields(kind)
    settled = {}
    for key, item in value.items():
        name = str(key).lower() if str(key).lower() in fields else key
        if name in settled:
            raise InputError(f"{source}: the key '{name}' is repeated, in another letter case.")
        settled[name] = in_lower_case(item, source, fields.get(name))
    return settled


def path_in_lower_case(key: Key) -> Key:
    """The same for the parts of one key, with `type_` as `type`."""
    tree = in_lower_case(nested(key, None), "")
    names = []
    while tree:
        ((name, tree),) = with_type(tree).items()
        names.append(name)
    return tuple(names)


def with_type(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    """`type_` is another spelling of `type`. Beside a `type`, it is an argument like any other."""
    spelling = {} if "type" in mapping else {"type_": "type"}
    return {spelling.get(name, name): item for name, item in mapping.items()}
