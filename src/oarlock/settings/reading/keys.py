"""Looks keys up in the schema, and normalizes their spelling.

A settings file may write the schema's keys in any letter case, and `type_` for `type`. Names that
the user chose, such as a block's arguments, keep their case.
"""

import functools
import typing
from collections.abc import Mapping
from typing import Any

from oarlock.errors import InputError
from oarlock.settings.blocks import TypeBlock
from oarlock.settings.schema import Settings
from oarlock.settings.schema.base import Section
from oarlock.settings.trees import Key, nest


def annotation_at(key: str) -> object:
    """Returns the annotation of the setting at a dotted key, or `Any` if the schema has none."""
    section: type | None = Settings
    annotation: object = Any
    for name in key.split("."):
        if name.isdecimal():
            continue
        if section is None or not issubclass(section, Section) or name not in section.model_fields:
            return Any
        annotation = section.model_fields[name].annotation
        section = _mapping_type(annotation)
    return annotation


def lowercase_keys(value: object, source: object, kind: type | None = Settings) -> Any:
    """Returns a copy of `value` in which the schema's keys are in lower case.

    Args:
        value: Plain data.
        source: The file that an error names.
        kind: The class that `value` will be validated as, or None if the schema does not say.
    """
    if kind is None:
        return value
    if isinstance(value, list):
        return [lowercase_keys(item, source, kind) for item in value]
    if not isinstance(value, dict):
        return value
    known = _known_keys(kind)
    lowered = {}
    for key, item in value.items():
        name = str(key).lower() if str(key).lower() in known else key
        if name in lowered:
            raise InputError(f"{source}: the key '{name}' is repeated, in another letter case.")
        lowered[name] = lowercase_keys(item, source, known.get(name))
    return lowered


def normalize_key(key: Key) -> Key:
    """Returns a key with the schema's parts in lower case, and with `type_` as `type`."""
    tree = lowercase_keys(nest(key, None), "")
    names = []
    while tree:
        ((name, tree),) = normalize_type_key(tree).items()
        names.append(name)
    return tuple(names)


def normalize_type_key(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    """Renames `type_` to `type`. If the mapping has both, `type_` is an ordinary argument."""
    renames = {} if "type" in mapping else {"type_": "type"}
    return {renames.get(name, name): item for name, item in mapping.items()}


def _mapping_type(annotation: object) -> type | None:
    """Returns the section or block class that a field holds, either alone or in a list."""
    if annotation is TypeBlock:
        return TypeBlock
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    if typing.get_origin(annotation) is dict:  # The user chooses its keys.
        return None
    return next(filter(None, map(_mapping_type, typing.get_args(annotation))), None)


@functools.cache
def _known_keys(kind: type) -> dict[str, type | None]:
    """Returns the keys that a section or a block knows, each with the class of what it holds."""
    if not issubclass(kind, Section):
        return {"type": None, "type_": None}
    known = {name: _mapping_type(field.annotation) for name, field in kind.model_fields.items()}
    if kind is Settings:
        known["extends"] = None
    return known
