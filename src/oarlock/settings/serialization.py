"""From checked settings back to plain data, and to YAML."""

import functools
import os
from collections.abc import Callable
from typing import Any

from oarlock import secrets
from oarlock.errors import InputError
from oarlock.settings.blocks import TypeBlock
from oarlock.settings.ds_config import Translation
from oarlock.settings.limits import MOST_BYTES, Allowance
from oarlock.settings.reading.formats import dump_yaml
from oarlock.settings.reading.interpolation import escaped
from oarlock.settings.registry import qualified_name
from oarlock.settings.schema import Settings
from oarlock.settings.schema.base import Section
from oarlock.settings.trees import SCALARS, leaves, map_leaves, within

_LONG = 10_000
_ROOM_FOR_A_COMMENT = 100


def to_data(value: Any) -> Any:
    """Settings as plain data. An object given from Python appears as `<module:Class>`."""
    if isinstance(value, Section):
        return {name: to_data(item) for name, item in value}
    if isinstance(value, Translation):  # The other settings hold all that it said.
        return None
    if isinstance(value, TypeBlock):
        if hasattr(value.type, "as_settings") and not isinstance(value.type, type):
            return to_data(value.type.as_settings())
        if isinstance(value.type, functools.partial):
            given = {"args": value.type.args} if value.type.args else {}
            return to_data(
                TypeBlock(value.type.func, given | value.type.keywords | value.arguments)
            )
        is_object = not isinstance(value.type, str) and not value.is_factory()
        name = f"<{qualified_name(value.type)}>" if is_object else to_data(value.type)
        written = {n: item for n, item in value.arguments.items() if n not in value.implied}
        return {"type": name, **to_data(written)}
    if isinstance(value, dict):
        return {
            name if type(name) in SCALARS else str(name): to_data(item)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [to_data(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value) in SCALARS:
        return value
    return qualified_name(value) if hasattr(value, "__qualname__") else f"<{qualified_name(value)}>"


def to_stored_data(settings: Settings, change: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """Returns `to_data` with references in the place of text from the environment.

    A number stays, because the weights and the records depend on it. `change` gets all else.
    """
    keys = {
        key: secrets.env_reference(name) for name, key in secrets.secrets_in_environment().items()
    }

    def stored(leaf: Any) -> Any:
        leaf = change(leaf)
        return secrets.replace_texts(leaf, keys) if keys and isinstance(leaf, str) else leaf

    plain = to_data(settings)
    data = map_leaves(plain, stored)
    for key, borrowed in settings.environment.variable_values.items():
        value = within(plain, key)
        holder = within(data, key[:-1])
        has_text = any(isinstance(leaf, str) for _, leaf in leaves(value))
        if has_text and isinstance(holder, dict | list):
            place: Any = int(key[-1]) if isinstance(holder, list) else key[-1]
            holder[place] = borrowed.written(value)
    return data


def to_yaml(settings: Settings) -> str:
    """A settings file that repeats the run. What is too large for one appears as an object."""
    data = to_stored_data(settings, escaped)
    for part, name in _long_arguments(settings, data):
        if text := _yaml_within_limits(data):
            return text
        part[name] = f"<{qualified_name(part[name])}>"
    return dump_yaml(data)


def _long_arguments(settings: Settings, data: Any) -> list[tuple[dict[str, Any], str]]:
    """Where they are in `data`, the longest first."""
    keys = ["vars", *(key for key, _ in settings.type_blocks())]
    parts = [part for key in keys if isinstance(part := within(data, tuple(key.split("."))), dict)]
    found = [(len(repr(value)), part, name) for part in parts for name, value in part.items()]
    found.sort(key=lambda each: -each[0])
    return [(part, name) for length, part, name in found if length > _LONG]


def _yaml_within_limits(data: Any) -> str | None:
    """None if a settings file could not hold it."""
    try:
        Allowance().spend(data, "settings")
    except InputError:
        return None
    text = dump_yaml(data)
    return text if len(text.encode()) + _ROOM_FOR_A_COMMENT <= MOST_BYTES else None
