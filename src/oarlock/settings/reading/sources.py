"""What a `TARGET` names: a settings file, or a built-in recipe.

Reads files, keywords and overrides as layers of assignments.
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
from oarlock.settings.coercion import Spellings, spellings_of
from oarlock.settings.limits import MOST_DEPTH, MOST_FILES, too_deep
from oarlock.settings.paths import absolute, check_reachable
from oarlock.settings.reading import hocon
from oarlock.settings.reading.formats import (
    parse_word,
    parse_yaml,
    read_spelt_settings,
    yaml_as_typed,
)
from oarlock.settings.trees import ABSENT, Assignment

_RECIPES = Path(__file__).parents[2] / "recipes"


def _recipes() -> dict[str, Path]:
    """`lm/settings.yaml` is `lm`, and its variant `lm/8b.yaml` is `lm-8b`."""
    files = _RECIPES.glob("*/*.yaml")
    return {f"{file.parent.name}-{file.stem}".removesuffix("-settings"): file for file in files}


def recipe_names() -> list[str]:
    return sorted(_recipes())


def find_target(target: str | os.PathLike[str], base: Path) -> Path:
    """The settings file that a path or a recipe's name stands for."""
    path = Path(absolute(str(target), base))
    recipe = _recipes().get(str(target))
    if recipe and not os.path.isfile(path):  # noqa: PTH113
        return recipe
    check_reachable(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a settings file, such as {path}/config.yaml.")
    if path.exists():
        return path
    kinds = (".yaml", ".yml", ".json", ".toml", *hocon.SUFFIXES)
    files = [file.name for kind in kinds for file in path.parent.glob(f"*{kind}") if file != path]
    hint = suggest(path.name, [*recipe_names(), *files])
    raise InputError(f"'{target}' is neither a settings file nor a built-in recipe. {hint}")


def default_run_folder(target: str | os.PathLike[str] | None) -> Path:
    """`runs/` and the name of the target, or without one, of the script."""
    name = Path(target or sys.argv[0]).stem
    return Path("runs", name if target or (not name.startswith("-") and name) else "run")


# Such as "[INST] Hello" or "{name} says".
_TEXT_AFTER_BRACKETS = re.compile(r"(\[[^][]*\]|\{[^{}]*\})\s*[^\s,\]}#]")


@dataclass
class Layer:
    """A file, the keywords, or all the overrides."""

    assignments: list[Assignment]
    is_overrides: bool = False
    spellings: Spellings = field(default_factory=dict)


def file_layers(path: Path, within: tuple[Path, ...] = ()) -> list[Layer]:
    """Those of the files that it extends, and then its own."""
    if path.resolve() in within:
        loop = " -> ".join(file.name for file in (*within, path))
        raise InputError(f"extends: the files extend each other in a loop: {loop}.")
    if path.suffix.lower() in hocon.SUFFIXES:
        return _extending(hocon.HoconReader().read(path), (*within, path.resolve()))
    values, spellings = read_spelt_settings(path)
    layers = _extending(_assignments(values, path.parent), (*within, path.resolve()))
    layers[-1].spellings = spellings
    return layers


def keyword_layers(keywords: Mapping[str, Any]) -> list[Layer]:
    return _extending(_assignments(keywords, Path.cwd()), ())


def override_layer(overrides: Sequence[str]) -> Layer:
    assignments = []
    spellings: Spellings = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        key = re.sub(r"\[(\d+)\]", r".\1", key.strip())
        if not equals or not all(key.split(".")):
            raise InputError(f"'{override}' is not an override. Write key=value, as in steps=100.")
        if key == "extends":
            raise InputError("extends is no override. Write it in a settings file.")
        value = _override_value(text, override)
        assignments += _assignments({key: value}, Path.cwd())
        spellings = {k: v for k, v in spellings.items() if not f"{k}.".startswith(f"{key}.")}
        spellings |= spellings_of(key, value, text)
        if isinstance(value, list | dict):
            spellings |= spellings_of(key, value, yaml_as_typed(text))
    return Layer(assignments, is_overrides=True, spellings=spellings)


def _extending(own: list[Assignment], within: tuple[Path, ...]) -> list[Layer]:
    parents = None
    base = Path()
    substitutions = hocon.Substitutions(own)
    for number in (n for n, assignment in enumerate(own) if assignment.key[0] == "extends"):
        if (found := substitutions.final(number)).value is not ABSENT:
            _, parents, base = found
    layers: list[Layer] = []
    for parent in parents if isinstance(parents, list) else [parents] if parents else []:
        if len(within) + len(layers) >= MOST_FILES:
            raise InputError(f"extends: settings may come from {MOST_FILES} files at most.")
        layers += file_layers(find_target(secrets.resolve_references(str(parent)), base), within)
    return [*layers, Layer([assignment for assignment in own if assignment.key[0] != "extends"])]


def _assignments(values: Mapping[str, Any], base: Path) -> list[Assignment]:
    """Top-level keys may be dotted."""
    assignments = []
    for name, value in values.items():
        key = tuple(re.sub(r"\.type_\b", ".type", str(name)).split("."))
        if len(key) > MOST_DEPTH:
            raise too_deep(key[0])
        assignments.append(Assignment(key, value, base))
    return assignments


def _override_value(text: str, override: str) -> Any:
    """Lists, mappings, quoted text, numbers, booleans and null as in YAML; else the text itself."""
    if not text.startswith(("[", "{", '"', "'")):
        return parse_word(text)
    try:
        return parse_yaml(text, f"The override {override[:200]}")
    except InputError:
        if text.startswith(("[", "{")) and not _TEXT_AFTER_BRACKETS.match(text):
            raise
        return text
