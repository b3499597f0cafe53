"""Stacks defaults, files and overrides, and remembers where each value came from."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from oarlock.errors import InputError, suggest
from oarlock.settings.paths import absolute, absolute_source, is_hub_name
from oarlock.settings.syntax import parse_yaml, read_settings_file

RECIPES = Path(__file__).parent.parent / "recipes"
PATHS = ("data.path", "checkpoint.path", "init_from.path")
_LENGTHS = {"steps": "epochs", "epochs": "steps"}
_BLOCKS = (
    "model",
    "task",
    "data.train",
    "data.validation",
    "data.predict",
    "data.collate",
    "optimizer",
    "schedule",
)


def _as_the_models(key: str) -> str:
    """A companion's `model` and `init_from` are written as the run's own are."""
    return re.sub(r"^companions\.[^.]+\.", "", key)


def _recipes() -> dict[str, Path]:
    """`lm/settings.yaml` is `lm`, and its variant `lm/8b.yaml` is `lm-8b`."""
    files = RECIPES.glob("*/*.yaml")
    return {f"{file.parent.name}-{file.stem}".removesuffix("-settings"): file for file in files}


def recipe_names() -> list[str]:
    return sorted(_recipes())


def find_target(target: str | os.PathLike[str], base: Path) -> Path:
    """The settings file that a path or a recipe's name stands for."""
    path = Path(absolute(str(target), base))
    if path.exists() and not path.is_dir():
        return path
    if str(target) in recipe_names():
        return _recipes()[str(target)]
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a settings file, such as {path}/config.yaml.")
    files = [f.name for kind in ("yaml", "yml", "json") for f in path.parent.glob(f"*.{kind}")]
    hint = suggest(path.name, [*recipe_names(), *files])
    raise InputError(f"'{target}' is neither a settings file nor a built-in recipe. {hint}")


def default_folder(target: str | os.PathLike[str] | None) -> Path:
    """`runs/` and the name of the target, or without one, of the script."""
    name = Path(target or sys.argv[0]).stem
    return Path("runs", name if target or (not name.startswith("-") and name) else "run")


class Layers:
    """Mappings merge key by key. Anything else, a list too, replaces what was there."""

    def __init__(self) -> None:
        self.tree: dict[str, Any] = {"optimizer": {"type": "adamw"}}
        self.bases: dict[str, Path] = {}
        self.leftovers: set[str] = set()
        self._overridden: set[str] = set()

    def add_file(self, path: Path, within: tuple[Path, ...] = ()) -> None:
        if path.resolve() in within:
            loop = " -> ".join(file.name for file in (*within, path))
            raise InputError(f"extends: the files extend each other in a loop: {loop}.")
        self.add_extending(read_settings_file(path), path.parent, (*within, path.resolve()))

    def add_extending(
        self, layer: Mapping[str, Any], base: Path, within: tuple[Path, ...] = ()
    ) -> None:
        parents = layer.get("extends") or []
        for parent in parents if isinstance(parents, list) else [parents]:
            self.add_file(find_target(str(parent), base), within)
        self.add({key: value for key, value in layer.items() if key != "extends"}, base)

    def add_override(self, override: str) -> None:
        key, equals, text = override.partition("=")
        key = re.sub(r"\[(\d+)\]", r".\1", key.strip())
        if not equals or not all(key.split(".")):
            raise InputError(f"'{override}' is not an override. Write key=value, as in steps=100.")
        self.add({key: _override_value(text, override)}, Path.cwd(), self._overridden)

    def add(self, layer: Mapping[str, Any], base: Path, written: set[str] | None = None) -> None:
        """Top-level keys may be dotted. `written` holds the keys that this layer has set so far."""
        if all(layer.get(key) is not None for key in _LENGTHS):
            raise InputError("steps and epochs both give the run's length. Keep one of them.")
        written = set() if written is None else written
        for dotted, value in layer.items():
            if dotted in _LENGTHS and value is not None:
                self.tree.pop(_LENGTHS[dotted], None)
            *parents, name = str(dotted).split(".")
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
        if isinstance(value, str) and kind in _BLOCKS and "${" not in value:
            value = {"type": value}
        if isinstance(value, str | os.PathLike) and kind == "init_from":
            value = {"path": value}
        if isinstance(value, Mapping) and (type(value) is dict or kind not in _BLOCKS):
            if not isinstance(old, dict):
                node[place] = {}
            for name, item in value.items():
                self._merge(node[place], name, item, f"{key}.{name}", base, written)
            return
        value = _anchored(value, key, base)
        if place == "type" and old is not None and old != value:
            block = key.removesuffix("type")
            self.leftovers |= {f"{block}{name}" for name in node} - written
        node[place] = value
        written.add(key)
        self.bases.pop(key, None)
        self.bases[key] = base
        self.leftovers.discard(key)

    def origin(self, key: str) -> str:
        """The key at which a value was written, if `key` only refers to it."""
        node: Any = self.tree
        for part in key.split("."):
            node = node.get(part) if isinstance(node, dict) else None
        found = re.fullmatch(r"\$\{([\w.]+)\}", node) if isinstance(node, str) else None
        return self.origin(found[1]) if found else key

    def base_of(self, key: str) -> Path:
        """The folder of the file that set `key`, or something above or below it."""
        for known in reversed(self.bases):
            if f"{key}.".startswith(f"{known}.") or known.startswith(f"{key}."):
                return self.bases[known]
        return Path.cwd()


def _place(node: Any, part: str, key: str) -> Any:
    if not isinstance(node, list):
        return part
    if not part.isdigit() or int(part) >= len(node):
        raise InputError(f"{key}{part}: {key[:-1]} is a list of {len(node)}, numbered from 0.")
    return int(part)


def _anchored(value: Any, key: str, base: Path) -> Any:
    """A copy of the value, with the paths that are known to be paths made absolute."""
    name, is_path = key.rpartition(".")[2], _as_the_models(key) in PATHS
    if isinstance(value, os.PathLike):
        return absolute(os.fspath(value), base)
    if type(value) is list and key not in ("data.train", "data.validation"):
        return [_anchored(item, key, base) for item in value]
    if type(value) is dict:
        return {inner: _anchored(item, f"{key}.{inner}", base) for inner, item in value.items()}
    if is_path and type(value) is int:
        value = str(value)
    if not isinstance(value, str) or value.startswith("${"):
        return value
    if name == "type" or key == "imports":
        return absolute_source(value, base)
    return settled_path(key, value, base) if is_path else value


def settled_path(key: str, path: str, base: Path) -> str:
    return (
        path if key.endswith("init_from.path") and is_hub_name(path, base) else absolute(path, base)
    )


def _override_value(text: str, override: str) -> Any:
    """Lists, mappings, quoted text, numbers, booleans and null as in YAML; else the text itself."""
    if text.startswith(("[", "{", '"', "'")) or re.fullmatch(r"[\w.+~-]+", text):
        try:
            value = parse_yaml(text, f"The override {override}")
        except InputError:
            if text.startswith(("[", "{")):
                raise
            return text
        return text if text in ("-", "---", "...") else value
    return text
