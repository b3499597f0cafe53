"""Finds settings files, and reads them, keyword arguments and overrides as layers of assignments.

A command's `TARGET` is a settings file or the name of a built-in recipe. A file may name others
under `extends`, whose layers come before its own.
"""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oarlock import secrets
from oarlock.errors import InputError, suggest
from oarlock.settings.coercion import RawTexts, collect_raw_texts
from oarlock.settings.limits import MAX_DEPTH, MAX_FILES, nesting_error
from oarlock.settings.paths import absolute_path, check_reachable
from oarlock.settings.reading import hocon
from oarlock.settings.reading.formats import (
    parse_raw_yaml,
    parse_scalar,
    parse_yaml,
    read_settings_with_raw_texts,
)
from oarlock.settings.trees import ABSENT, Assignment

_RECIPES_FOLDER = Path(__file__).parents[2] / "recipes"
# Text that only starts like a list or a mapping, such as "[INST] Hello" or "{name} says".
_TEXT_AFTER_BRACKETS = re.compile(r"(\[[^][]*\]|\{[^{}]*\})\s*[^\s,\]}#]")


@dataclass
class Layer:
    """The assignments of one file, of the keyword arguments, or of all the overrides."""

    assignments: list[Assignment]
    is_overrides: bool = False
    raw_texts: RawTexts = field(default_factory=dict)


def _recipe_files() -> dict[str, Path]:
    """Returns the recipes by name: `lm/settings.yaml` is `lm`, and `lm/8b.yaml` is `lm-8b`."""
    files = _RECIPES_FOLDER.glob("*/*.yaml")
    return {f"{file.parent.name}-{file.stem}".removesuffix("-settings"): file for file in files}


def recipe_names() -> list[str]:
    """Returns the names of the built-in recipes, sorted."""
    return sorted(_recipe_files())


def find_settings_file(target: str | os.PathLike[str], base: Path) -> Path:
    """Returns the file that a path or a recipe's name means. A file wins over a recipe."""
    path = Path(absolute_path(str(target), base))
    recipe = _recipe_files().get(str(target))
    if recipe and not os.path.isfile(path):  # noqa: PTH113
        return recipe
    check_reachable(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a settings file, such as {path}/config.yaml.")
    if path.exists():
        return path
    suffixes = (".yaml", ".yml", ".json", ".toml", *hocon.SUFFIXES)
    nearby = [
        file.name for suffix in suffixes for file in path.parent.glob(f"*{suffix}") if file != path
    ]
    hint = suggest(path.name, [*recipe_names(), *nearby])
    raise InputError(f"'{target}' is neither a settings file nor a built-in recipe. {hint}")


def default_run_folder(target: str | os.PathLike[str] | None) -> Path:
    """Returns `runs/NAME`, named after the target, or after the script if there is no target."""
    if target:
        return Path("runs", Path(target).stem)
    script = Path(sys.argv[0]).stem
    is_script = script and not script.startswith("-")  # It is "-c" under `python -c`.
    return Path("runs", script if is_script else "run")


def file_layers(path: Path, extended_by: tuple[Path, ...] = ()) -> list[Layer]:
    """Returns the layers of the files that a settings file extends, followed by its own.

    Args:
        path: The settings file.
        extended_by: The chain of files whose `extends` led to this one.
    """
    if path.resolve() in extended_by:
        loop = " -> ".join(file.name for file in (*extended_by, path))
        raise InputError(f"extends: the files extend each other in a loop: {loop}.")
    chain = (*extended_by, path.resolve())
    if path.suffix.lower() in hocon.SUFFIXES:
        return _expand_extends(hocon.HoconReader().read(path), chain)
    values, raw_texts = read_settings_with_raw_texts(path)
    layers = _expand_extends(_to_assignments(values, path.parent), chain)
    layers[-1].raw_texts = raw_texts
    return layers


def keyword_layers(keywords: Mapping[str, Any]) -> list[Layer]:
    """Returns the layers for settings given from Python, which may also have an `extends`."""
    return _expand_extends(_to_assignments(keywords, Path.cwd()), ())


def override_layer(overrides: Sequence[str]) -> Layer:
    """Parses texts of the form `key=value` into one layer. `a[0]` means the same as `a.0`."""
    assignments = []
    raw_texts: RawTexts = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        key = re.sub(r"\[(\d+)\]", r".\1", key.strip())
        if not equals or not all(key.split(".")):
            raise InputError(f"'{override}' is not an override. Write key=value, as in steps=100.")
        if key == "extends":
            raise InputError("extends is no override. Write it in a settings file.")
        value = _parse_override_value(text, override)
        assignments += _to_assignments({key: value}, Path.cwd())
        # Forget the texts of earlier overrides at or under this key.
        raw_texts = {
            other: raw for other, raw in raw_texts.items() if not f"{other}.".startswith(f"{key}.")
        }
        raw_texts |= collect_raw_texts(key, value, text)
        if isinstance(value, list | dict):
            raw_texts |= collect_raw_texts(key, value, parse_raw_yaml(text))
    return Layer(assignments, is_overrides=True, raw_texts=raw_texts)


def _expand_extends(assignments: list[Assignment], chain: tuple[Path, ...]) -> list[Layer]:
    """Returns the layers of the files under `extends`, then a layer of the other assignments."""
    parents = None
    base = Path()
    resolver = hocon.SubstitutionResolver(assignments)
    for index, assignment in enumerate(assignments):
        if assignment.key[0] == "extends":
            resolved = resolver.resolve(index)
            if resolved.value is not ABSENT:
                parents = resolved.value
                base = resolved.base
    if not isinstance(parents, list):
        parents = [parents] if parents else []
    layers: list[Layer] = []
    for parent in parents:
        if len(chain) + len(layers) >= MAX_FILES:
            raise InputError(f"extends: settings may come from {MAX_FILES} files at most.")
        file = find_settings_file(secrets.resolve_references(str(parent)), base)
        layers += file_layers(file, chain)
    own = [assignment for assignment in assignments if assignment.key[0] != "extends"]
    return [*layers, Layer(own)]


def _to_assignments(values: Mapping[str, Any], base: Path) -> list[Assignment]:
    """Returns an assignment for each top-level key. Such a key may be dotted."""
    assignments = []
    for name, value in values.items():
        key = tuple(re.sub(r"\.type_\b", ".type", str(name)).split("."))
        if len(key) > MAX_DEPTH:
            raise nesting_error(key[0])
        assignments.append(Assignment(key, value, base))
    return assignments


def _parse_override_value(text: str, override: str) -> Any:
    """Parses a list, a mapping, quoted text, a number, a boolean or null. Other text stays text."""
    if not text.startswith(("[", "{", '"', "'")):
        return parse_scalar(text)
    try:
        return parse_yaml(text, f"The override {override[:200]}")
    except InputError:
        if text.startswith(("[", "{")) and not _TEXT_AFTER_BRACKETS.match(text):
            raise
        return text
