"""Reads another trainer's config, and hands out its values with their types checked."""

import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from oarlock.errors import InputError, describe_validation_error
from oarlock.settings.paths import absolute_path, is_hub_name
from oarlock.settings.patterns import wildcard_indices
from oarlock.settings.reading.hocon import SubstitutionResolver
from oarlock.settings.reading.keys import normalize_type_key
from oarlock.settings.reading.sources import file_layers, override_layer
from oarlock.settings.trees import ABSENT, merge_trees, nest, value_at


def read_config(path: Path, overrides: Sequence[str]) -> tuple[dict[str, Any], set[str]]:
    """Returns a config as plain data, and the top-level keys that its substitutions refer to."""
    layers = [*file_layers(path), override_layer(overrides)]
    assignments = [assignment for layer in layers for assignment in layer.assignments]
    resolver = SubstitutionResolver(assignments)
    tree: dict[str, Any] = {}
    for index in range(len(assignments)):
        key, value, _ = resolver.resolve(index)
        if value is not ABSENT:
            value = normalize_type_key(value) if isinstance(value, dict) else value
            tree = merge_trees(tree, nest(key, value))
    return tree, {key[0] for key in resolver.referenced_keys}


class Source:
    """Another trainer's config. `source["a.b"]` is the value of a key, or that trainer's default.

    Args:
        tree: The config.
        declared: The type and the default of each key. A `*` stands for an index into a list, and
            a default of `ABSENT` makes the key required.
        folder: The folder of the settings file that is being written.
        ranks: The number of ranks on which the other trainer ran.

    Attributes:
        missing_paths: The paths that `path` has returned, and that do not exist.
    """

    def __init__(
        self,
        tree: dict[str, Any],
        declared: Mapping[str, tuple[Any, Any]],
        folder: Path,
        ranks: int,
    ) -> None:
        self.declared = declared
        self.ranks = ranks
        self.missing_paths: list[str] = []
        self._tree = tree
        self._folder = folder
        self._read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        kind, default = self.declared[wildcard_indices(key)]
        value = self.take(key, default)
        if value is ABSENT:
            raise InputError(f"{key} is missing.")
        if value is default:
            return value
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            raise InputError(describe_validation_error(key, value, error.errors()[0])) from None

    def peek(self, key: str, default: Any = None) -> Any:
        """Returns a key's value unchecked, and does not count the key as read."""
        value = value_at(self._tree, tuple(key.split(".")))
        return default if value is ABSENT else value

    def take(self, key: str, default: Any = None) -> Any:
        """Returns a key's value unchecked, and counts the key and all keys below it as read."""
        self._read.add(key)
        return self.peek(key, default)

    def entries(self, key: str) -> list[str]:
        """Returns the key of each entry of a list of blocks, such as `tables.0`."""
        items = self.peek(key)
        if not isinstance(items, list) or not items:
            raise InputError(f"{key} should be a list with one entry or more.")
        return [f"{key}.{index}" for index in range(len(items))]

    def unread_keys(self) -> list[str]:
        """Returns the keys of the values that have not been read, in the order of the file."""
        prefixes = tuple(f"{key}." for key in self._read)
        return [key for key in _leaf_keys(self._tree, "") if not f"{key}.".startswith(prefixes)]

    def path(self, text: str, suffix: str = "") -> str:
        """Returns a path of the config as the settings file has to give it.

        The other trainers resolve a relative path against the working directory, and Oarlock
        against the folder of the settings file. The file's name may add the `suffix`.
        """
        if "://" in text:
            return text
        path = absolute_path(text, Path.cwd())
        exists = os.path.lexists(path) or os.path.lexists(path + suffix)
        if not exists and not any(glob.iglob(path)):  # noqa: PTH207
            self.missing_paths.append(text)
        if text.startswith(("/", "~")):
            return text
        relative = os.path.relpath(path, self._folder)
        return relative if relative.startswith("../") else f"./{relative}"

    def path_or_hub_name(self, text: str) -> str:
        """Returns what `path` does, unless the text is a name on the Hugging Face Hub."""
        is_bare_name = "/" not in text and not os.path.lexists(text)
        return text if is_bare_name or is_hub_name(text, Path.cwd()) else self.path(text)


def _leaf_keys(tree: Any, prefix: str) -> Iterator[str]:
    """Yields the dotted key of each value. A list is one value, unless it holds blocks."""
    if isinstance(tree, list) and any(isinstance(item, dict) for item in tree):
        tree = dict(enumerate(tree))
    if not isinstance(tree, dict) or not tree:
        yield prefix.removesuffix(".")
        return
    for name, child in tree.items():
        yield from _leaf_keys(child, f"{prefix}{name}.")
