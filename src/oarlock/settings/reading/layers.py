"""Merges the layers of files, keywords and overrides, and remembers where each value came from."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from oarlock.errors import InputError
from oarlock.settings.blocks import TypeBlock
from oarlock.settings.coercion import RawTexts, coerce_to_text
from oarlock.settings.paths import absolute_path, absolute_source, is_hub_name
from oarlock.settings.reading.hocon import SubstitutionResolver
from oarlock.settings.reading.keys import annotation_at, normalize_type_key
from oarlock.settings.reading.sources import Layer
from oarlock.settings.schema import Settings
from oarlock.settings.trees import (
    ABSENT,
    DATASET_KEYS,
    SCALAR_TYPES,
    Assignment,
    Key,
    keys_overlap,
    value_at,
)

PATH_KEYS = ("data.path", "checkpoint.path", "init_from.path")
_BLOCK_KEYS = (
    *("model", "task", *DATASET_KEYS, "data.collate", "data.weights"),
    *("optimizer", "schedule", "change_gradients"),
)
# A longer list of weights counts as an object, and is not written into the run's settings.
_MAX_LISTED_WEIGHTS = 1000
# Setting either of these removes the other, so that `steps=10` overrides a file's `epochs`.
_OTHER_LENGTH = {"steps": "epochs", "epochs": "steps"}


class LayerStack:
    """The result of applying layers in order, each on top of those before it.

    Mappings merge key by key. Any other value, a list too, replaces the earlier one.

    Attributes:
        tree: The merged settings, with their `${...}` references not yet resolved.
        raw_texts: The text that was typed for each value that was parsed as something else.
        layer_numbers: For each dotted key, the number of the last layer that set it, from 1.
        stale_keys: The keys of arguments whose block was given another `type` by a later layer.
        hocon_variables: The top-level keys that are not settings, but values that a HOCON file
            defines for its own substitutions.
    """

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.tree: dict[str, Any] = {"optimizer": {"type": "adamw"}}
        self.raw_texts: RawTexts = {}
        self.layer_numbers: dict[str, int] = {}
        self.stale_keys: set[str] = set()
        self._bases: dict[str, Path] = {}  # In the order in which the keys were last set.
        self._current_number = 0
        self._current_raw_texts: RawTexts = {}

        resolver = SubstitutionResolver([each for layer in layers for each in layer.assignments])
        indices = itertools.count()
        for layer in layers:
            resolved = [resolver.resolve(next(indices)) for _ in layer.assignments]
            self._add_layer(layer, [each for each in resolved if each.value is not ABSENT])
        self.hocon_variables = _find_hocon_variables(layers, resolver.referenced_keys)

    def _add_layer(self, layer: Layer, assignments: list[Assignment]) -> None:
        """Applies the `assignments` of a layer, whose HOCON substitutions have been resolved."""
        top_level = {key[0]: value for key, value, _ in assignments}
        if not layer.is_overrides and all(top_level.get(key) is not None for key in _OTHER_LENGTH):
            raise InputError("steps and epochs both give the run's length. Keep one of them.")
        self._current_number += 1
        self._current_raw_texts = layer.raw_texts
        written: set[str] = set()
        for assignment in assignments:
            self.assign(assignment, written)
        for key in list(self.raw_texts):
            if any(keys_overlap(key.split("."), other.split(".")) for other in written):
                del self.raw_texts[key]
        self.raw_texts |= layer.raw_texts

    def assign(self, assignment: Assignment, written: set[str]) -> None:
        """Applies one assignment to the tree.

        Args:
            assignment: The assignment.
            written: The dotted keys that the same layer has set so far. This adds to them.
        """
        (*parents, name), value, base = assignment
        if not parents and name in _OTHER_LENGTH and value is not None:
            self.tree.pop(_OTHER_LENGTH[name], None)
        node: Any = self.tree
        prefix = ""
        for parent in parents:
            index = _child_index(node, parent, prefix)
            child = _child(node, index)
            if not isinstance(child, dict | list):
                # `model: net.py:Net` is short for a block without arguments.
                is_type = _without_entry(prefix + parent) in _BLOCK_KEYS and child is not None
                child = {"type": child} if is_type else {}
                node[index] = child
            node = child
            prefix += parent + "."
        self._merge(node, _child_index(node, name, prefix), value, prefix + name, base, written)

    def _merge(
        self, node: Any, index: str | int, value: Any, key: str, base: Path, written: set[str]
    ) -> None:
        """Merges `value` into `node[index]`, which is the setting at the dotted `key`."""
        old = _child(node, index)
        schema_key = _without_entry(key)
        is_block = schema_key in _BLOCK_KEYS
        is_short_init_from = schema_key == "init_from" and type(value) is not dict
        annotation = str if is_short_init_from else annotation_at(schema_key)
        value = coerce_to_text(value, annotation, key, self._current_raw_texts)

        # Expand the short forms, in which one value stands for a whole section.
        if is_block and isinstance(value, str) and "${" not in value:
            value = {"type": value}
        elif schema_key == "init_from" and isinstance(value, str | os.PathLike):
            value = {"path": value}
        elif key == "data.readers" and isinstance(value, str | list):
            value = {"addresses": value}
        elif key == "ds_config" and isinstance(value, str | os.PathLike):
            value = {"file": value}
            old = None  # A new file replaces the earlier configuration, and is not merged into it.
        elif key == "data.weights" and type(value) is list and len(value) > _MAX_LISTED_WEIGHTS:
            value = TypeBlock(value)
        if key == "data.validation" and type(value) is dict:
            old, value = _prepare_validation(old, value)

        # In place of a block, any mapping but a plain dict is an object of the user's.
        if isinstance(value, Mapping) and (type(value) is dict or not is_block):
            if not isinstance(old, dict):
                node[index] = {}
            for name, item in normalize_type_key(value).items():
                self._merge(node[index], name, item, f"{key}.{name}", base, written)
            return

        value = _make_paths_absolute(value, key, base)
        if index == "type" and old is not None and old != value:
            block_prefix = key.removesuffix("type")
            self.stale_keys |= {f"{block_prefix}{name}" for name in node} - written
        node[index] = value
        written.add(key)
        is_class = is_block and isinstance(value, type)
        self.layer_numbers[f"{key}.type" if is_class else key] = self._current_number
        self._bases.pop(key, None)
        self._bases[key] = base
        self.stale_keys.discard(key)

    def follow_reference(self, key: str) -> str:
        """Returns the key at which a value was written, following any chain of `${other.key}`."""
        value = value_at(self.tree, tuple(key.split(".")))
        reference = re.fullmatch(r"\$\{([\w.]+)\}", value) if isinstance(value, str) else None
        return self.follow_reference(reference[1]) if reference else key

    def base_of(self, key: str) -> Path:
        """Returns the folder against which a relative path in the setting `key` is resolved.

        It is the folder of the last file that set `key`, a section that contains it, or a key
        inside it. For an override or a keyword argument it is the working directory.
        """
        for other in reversed(self._bases):
            if keys_overlap(key.split("."), other.split(".")):
                return self._bases[other]
        return Path.cwd()


def _prepare_validation(old: Any, new: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the old and the new `data.validation`, ready to be merged.

    One dataset replaces several named ones, and the other way round. A list or a mapping that is
    given as a named dataset is put in a block, so that its samples are left alone.
    """
    old = old if isinstance(old, dict) else None
    if "type" in normalize_type_key(new):
        has_sets = old and "type" not in old and any(map(_is_dataset, old.values()))
        return None if has_sets else old, new
    if old and "type" in old:
        is_named = len(new) > 1 and all(map(_is_dataset, new.values()))
        if not is_named or new.keys() & old.keys():
            return old, new
        old = None
    return old, {
        name: TypeBlock(item) if _holds_samples(item) else item for name, item in new.items()
    }


def _holds_samples(value: object) -> bool:
    return isinstance(value, list | Mapping) and type(value) is not dict


def _is_dataset(value: object) -> bool:
    if type(value) is dict:
        return "type" in value
    if isinstance(value, str):
        return re.fullmatch(r"[^:]+:[A-Za-z_][\w.]*", value) is not None
    if isinstance(value, list):
        return not all(isinstance(item, (*SCALAR_TYPES, os.PathLike)) for item in value)
    return not isinstance(value, (*SCALAR_TYPES, os.PathLike))


def _find_hocon_variables(layers: Sequence[Layer], referenced: set[Key]) -> set[str]:
    """Returns the top-level keys that substitutions refer to, and that are not in the schema.

    Such a key is a HOCON file's own variable, which validation does not see. But if an override
    sets something under that key which no substitution refers to, the override is probably
    misspelt. The key is then left out of the result, so that validation reports it.
    """
    overridden = [each.key for layer in layers if layer.is_overrides for each in layer.assignments]
    unused = {
        key[0] for key in overridden if not any(keys_overlap(key, other) for other in referenced)
    }
    return {key[0] for key in referenced} - unused - Settings.model_fields.keys()


def _without_entry(key: str) -> str:
    """Removes a leading `companions.NAME.` or `updates.NAME.` from a key.

    A companion's `model` and an update's `optimizer`, for example, are written in the same forms as
    the top-level settings of those names.
    """
    return re.sub(r"^(companions|updates)\.[^.]+\.", "", key)


def _child_index(node: object, part: str, prefix: str) -> str | int:
    """Returns the index into `node` for one `part` of a dotted key: an int if `node` is a list.

    `prefix` is the key of `node` itself with a dot at the end, for the error message.
    """
    if not isinstance(node, list):
        return part
    if not part.isdecimal() or float(part) >= len(node):  # `int` refuses thousands of digits.
        raise InputError(
            f"{prefix}{part}: {prefix[:-1]} is a list of {len(node)}, numbered from 0."
        )
    return int(part)


def _child(node: Any, index: str | int) -> Any:
    """Returns an item of a list or a dict, or None if the dict has no such key."""
    return node[index] if isinstance(index, int) and isinstance(node, list) else node.get(index)


def _make_paths_absolute(value: object, key: str, base: Path) -> object:
    """Returns a copy of `value` in which everything that is known to be a path is absolute."""
    if isinstance(value, os.PathLike):
        return absolute_path(os.fspath(value), base)
    if type(value) is list and key not in DATASET_KEYS:
        return [_make_paths_absolute(item, key, base) for item in value]
    if type(value) is dict:
        return {
            name: _make_paths_absolute(item, f"{key}.{name}", base)
            for name, item in normalize_type_key(value).items()
        }
    if not isinstance(value, str) or value.startswith("${"):
        return value
    if key.rpartition(".")[2] == "type" or key == "imports":
        return absolute_source(value, base)
    if _without_entry(key) in PATH_KEYS or key == "data.readers.certificate":
        return resolve_path_setting(key, value, base)
    return value


def resolve_path_setting(key: str, path: str, base: Path) -> str:
    """Returns the path at `key` as an absolute path. A hub name under `init_from` stays as is."""
    if key.endswith("init_from.path") and is_hub_name(path, base):
        return path
    if not path:
        raise InputError(f"{key} is empty. Give a path, or null for none.")
    return absolute_path(path, base)
