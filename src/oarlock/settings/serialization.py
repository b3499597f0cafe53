"""Turns validated settings back into plain data or YAML, for trackers and for the run folder."""

import functools
import os
from collections.abc import Callable
from typing import Any

from oarlock import secrets
from oarlock.errors import InputError
from oarlock.io.decoding import MAX_SMALL_FILE_BYTES
from oarlock.settings.blocks import TypeBlock
from oarlock.settings.ds_config import Translation
from oarlock.settings.limits import SizeBudget
from oarlock.settings.reading.formats import dump_yaml
from oarlock.settings.reading.interpolation import escape_references
from oarlock.settings.registry import qualified_name
from oarlock.settings.schema import Settings
from oarlock.settings.schema.base import Section
from oarlock.settings.trees import SCALAR_TYPES, iter_leaves, map_leaves, value_at

# An argument with more characters than this may be left out of a file that would be too large.
_LONG_ARGUMENT = 10_000
# The caller may put a comment in front of the YAML.
_BYTES_FOR_A_COMMENT = 100


def to_data(value: Any) -> Any:
    """Returns settings, or any part of them, as dicts, lists and scalars.

    A class or a function appears as `module:Name`, and another Python object as `<module:Class>`.
    """
    if isinstance(value, Section):
        return {name: to_data(item) for name, item in value}
    if isinstance(value, Translation):  # The other settings hold everything that `ds_config` set.
        return None
    if isinstance(value, TypeBlock):
        return _block_to_data(value)
    if isinstance(value, dict):
        return {
            name if type(name) in SCALAR_TYPES else str(name): to_data(item)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [to_data(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value) in SCALAR_TYPES:
        return value
    return qualified_name(value) if hasattr(value, "__qualname__") else f"<{qualified_name(value)}>"


def _block_to_data(block: TypeBlock) -> Any:
    if hasattr(block.type, "as_settings") and not isinstance(block.type, type):
        return to_data(block.type.as_settings())  # A `Schedule` can describe itself.
    if isinstance(block.type, functools.partial):
        positional = {"args": block.type.args} if block.type.args else {}
        arguments = positional | block.type.keywords | block.arguments
        return to_data(TypeBlock(block.type.func, arguments))
    is_object = not isinstance(block.type, str) and not block.is_factory()
    type_name = f"<{qualified_name(block.type)}>" if is_object else to_data(block.type)
    arguments = {name: item for name, item in block.arguments.items() if name not in block.implied}
    return {"type": type_name, **to_data(arguments)}


def to_stored_data(settings: Settings, change: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """Returns the settings as plain data that is safe to store or to send to a tracker.

    Text from an environment variable is replaced with a `${oc.env:NAME}` reference. A number from
    a variable is kept as it is, because the run's results depend on it.

    Args:
        settings: The settings.
        change: A function that is applied to each leaf before the references are put in.
    """
    references = {
        secret: secrets.env_reference(name)
        for name, secret in secrets.secrets_in_environment().items()
    }

    def hide_secrets(leaf: object) -> object:
        leaf = change(leaf)
        if references and isinstance(leaf, str):
            return secrets.replace_texts(leaf, references)
        return leaf

    plain = to_data(settings)
    stored = map_leaves(plain, hide_secrets)
    for key, variable_value in settings.environment.variable_values.items():
        value = value_at(plain, key)
        if not any(isinstance(leaf, str) for _, leaf in iter_leaves(value)):
            continue
        parent = value_at(stored, key[:-1])
        if isinstance(parent, list):
            parent[int(key[-1])] = variable_value.expression_for(value)
        elif isinstance(parent, dict):
            parent[key[-1]] = variable_value.expression_for(value)
    return stored


def to_yaml(settings: Settings) -> str:
    """Returns the text of a settings file that repeats the run.

    If the file would be too large to load, the longest arguments are replaced one by one with a
    placeholder such as `<builtins:list>`, until it fits.
    """
    data = to_stored_data(settings, escape_references)
    for parent, name in _long_arguments(settings, data):
        text = _dump_if_loadable(data)
        if text:
            return text
        parent[name] = f"<{qualified_name(parent[name])}>"
    return dump_yaml(data)


def _long_arguments(settings: Settings, data: object) -> list[tuple[dict[str, Any], str]]:
    """Returns the parent dict and the name of each long argument in `data`, the longest first."""
    arguments = []
    for key in ["vars", *(key for key, _ in settings.type_blocks())]:
        parent = value_at(data, tuple(key.split(".")))
        if isinstance(parent, dict):
            arguments += [(len(repr(value)), parent, name) for name, value in parent.items()]
    arguments.sort(key=lambda argument: -argument[0])
    return [(parent, name) for length, parent, name in arguments if length > _LONG_ARGUMENT]


def _dump_if_loadable(data: object) -> str | None:
    """Returns `data` as YAML, or None if that would pass the limits on a settings file."""
    try:
        SizeBudget().spend(data, "settings")
    except InputError:
        return None
    text = dump_yaml(data)
    fits = len(text.encode()) + _BYTES_FOR_A_COMMENT <= MAX_SMALL_FILE_BYTES
    return text if fits else None
