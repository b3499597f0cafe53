"""Stacks defaults, files and overrides, and remembers where each value came from."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from oarlock.errors import InputError
from oarlock.settings.coercion import Spellings, as_text_if_wanted
from oarlock.settings.paths import absolute, absolute_source, is_hub_name
from oarlock.settings.reading.hocon import Substitutions
from oarlock.settings.reading.keys import annotation_at, with_type
from oarlock.settings.reading.sources import Layer
from oarlock.settings.schema import Settings
from oarlock.settings.trees import ABSENT, DATASETS, Assignment, overlaps, within

PATHS = ("data.path", "checkpoint.path", "init_from.path")
_LENGTHS = {"steps": "epochs", "epochs": "steps"}
_BLOCKS = ("model", "task", *DATASETS, "data.collate", "optimizer", "schedule")


def _as_the_models(key: str) -> str:
    """A companion's `model` and `init_from` are written as the run's own are."""
    return re.sub(r"^companions\.[^.]+\.", "", key)


class Layers:
    """Mappings merge key by key. Anything else, a list too, replaces what was there."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.tree: dict[str, Any] = {"optimizer": {"type": "adamw"}}
        self.bases: dict[str, Path] = {}
        self.leftovers: set[str] = set()
        self.spellings: Spellings = {}
        self._newest: Spellings = {}
        # The number of the layer that set each key last.
        self.levels: dict[str, int] = {}
        self._level = 0
        every = [assignment for layer in layers for assignment in layer.assignments]
        substitutions = Substitutions(every)
        resolved = map(substitutions.final, itertools.count())
        for layer in layers:
            self._level += 1
            given = itertools.islice(resolved, len(layer.assignments))
            self._add_layer([each for each in given if each.value is not ABSENT], layer)
        # HOCON files keep their own values at the top level. A stray override is none of them.
        used = substitutions.used
        overridden = (a.key for layer in layers if layer.is_overrides for a in layer.assignments)
        stray = {key[0] for key in overridden if not any(overlaps(key, each) for each in used)}
        self.variables = {key[0] for key in used} - stray - Settings.model_fields.keys()

    def _add_layer(self, assignments: list[Assignment], layer: Layer) -> None:
        last = {key[0]: value for key, value, _ in assignments}
        if not layer.is_overrides and all(last.get(key) is not None for key in _LENGTHS):
            raise InputError("steps and epochs both give the run's length. Keep one of them.")
        written: set[str] = set()
        self._newest = layer.spellings
        for assignment in assignments:
            self.add(assignment, written)
        for key in list(self.spellings):
            if any(overlaps(key.split("."), other.split(".")) for other in written):
                del self.spellings[key]
        self.spellings |= layer.spellings

    def add(self, assignment: Assignment, written: set[str]) -> None:
        """`written` holds the keys that its layer has set so far."""
        (*parents, name), value, base = assignment
        if not parents and name in _LENGTHS and value is not None:
            self.tree.pop(_LENGTHS[name], None)
        node: Any = self.tree
        key = ""
        for parent in parents:
            place = _place(node, parent, key)
            key += parent + "."
            child = node[place] if isinstance(node, list) else node.get(place)
            if not isinstance(child, dict | list):
                # `model: net.py:Net` is short for a block without arguments.
                is_type = _as_the_models(key[:-1]) in _BLOCKS and child is not None
                child = node[place] = {"type": child} if is_type else {}
            node = child
        self._merge(node, _place(node, name, key), value, key + name, base, written)

    def _merge(
        self, node: Any, place: Any, value: Any, key: str, base: Path, written: set[str]
    ) -> None:
        old = node[place] if isinstance(node, list) else node.get(place)
        kind = _as_the_models(key)
        wanted = str if kind == "init_from" and type(value) is not dict else annotation_at(kind)
        value = as_text_if_wanted(value, wanted, key, self._newest)
        if isinstance(value, str) and kind in _BLOCKS and "${" not in value:
            value = {"type": value}
        if isinstance(value, str | os.PathLike) and kind == "init_from":
            value = {"path": value}
        if isinstance(value, str | list) and key == "data.readers":
            value = {"addresses": value}
        if isinstance(value, str | os.PathLike) and key == "ds_config":
            old = None
            value = {"file": value}
        if isinstance(value, Mapping) and (type(value) is dict or kind not in _BLOCKS):
            if not isinstance(old, dict):
                node[place] = {}
            for name, item in with_type(value).items():
                self._merge(node[place], name, item, f"{key}.{name}", base, written)
            return
        value = _anchored(value, key, base)
        if place == "type" and old is not None and old != value:
            block = key.removesuffix("type")
            self.leftovers |= {f"{block}{name}" for name in node} - written
        node[place] = value
        written.add(key)
        is_class = kind in _BLOCKS and isinstance(value, type)
        self.levels[key + ".type" * is_class] = self._level
        self.bases.pop(key, None)
        self.bases[key] = base
        self.leftovers.discard(key)

    def origin(self, key: str) -> str:
        """The key at which a value was written, if `key` only refers to it."""
        node = within(self.tree, tuple(key.split(".")))
        found = re.fullmatch(r"\$\{([\w.]+)\}", node) if isinstance(node, str) else None
        return self.origin(found[1]) if found else key

    def base_of(self, key: str) -> Path:
        """The folder of the file that set `key`, or something above or below it."""
        for known in reversed(self.bases):
            if overlaps(key.split("."), known.split(".")):
                return self.bases[known]
        return Path.cwd()


def _place(node: Any, part: str, key: str) -> Any:
    if not isinstance(node, list):
        return part
    if not part.isdecimal() or float(part) >= len(node):
        raise InputError(f"{key}{part}: {key[:-1]} is a list of {len(node)}, numbered from 0.")
    return int(part)


def _anchored(value: Any, key: str, base: Path) -> Any:
    """A copy of the value, with the paths that are known to be paths made absolute."""
    name = key.rpartition(".")[2]
    is_path = _as_the_models(key) in PATHS
    if isinstance(value, os.PathLike):
        return absolute(os.fspath(value), base)
    if type(value) is list and key not in DATASETS:
        return [_anchored(item, key, base) for item in value]
    if type(value) is dict:
        return {n: _anchored(item, f"{key}.{n}", base) for n, item in with_type(value).items()}
    if not isinstance(value, str) or value.startswith("${"):
        return value
    if name == "type" or key == "imports":
        return absolute_source(value, base)
    is_path |= key == "data.readers.certificate"
    return settled_path(key, value, base) if is_path else value


def settled_path(key: str, path: str, base: Path) -> str:
    if key.endswith("init_from.path") and is_hub_name(path, base):
        return path
    if not path:
        raise InputError(f"{key} is empty. Give a path, or null for none.")
    return absolute(path, base)
