"""From a target, keywords and overrides to checked settings, and back to YAML."""

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from oarlock.errors import InputError, suggest
from oarlock.settings.blocks import FACT, Block
from oarlock.settings.ds_config import Translation, translate
from oarlock.settings.layers import (
    PATHS,
    Layers,
    assignments_of,
    extending,
    file_layers,
    find_target,
    override_layer,
    settled_path,
)
from oarlock.settings.paths import absolute_source
from oarlock.settings.problems import as_input_error
from oarlock.settings.registry import describe
from oarlock.settings.schema import Settings
from oarlock.settings.section import Section
from oarlock.settings.syntax import dump_yaml, escaped, flatten

_SCALARS = (bool, int, float, str, type(None))
_HELD = "\0held:"
_DATASETS = ("data.train", "data.validation")


def load_settings(
    target: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    keywords: Mapping[str, Any] | None = None,
) -> Settings:
    """Checks everything that can be checked without importing the code that the blocks name."""
    files = [] if target is None else file_layers(find_target(target, Path.cwd()))
    from_python = extending(assignments_of(keywords or {}, Path.cwd()))
    layers = Layers([*files, *from_python, override_layer(overrides)])
    if "zero_optimization" in layers.tree or "train_batch_size" in layers.tree:
        raise InputError(
            "These are DeepSpeed's keys. Put them under ds_config, or name their file in an "
            "override, as in ds_config=ds_config.json."
        )
    translation = None
    if layers.tree.get("ds_config") is not None:
        translation = translate(_interpolated(layers.tree, only="ds_config"), layers)
    tree = _interpolated(layers.tree) | {"ds_config": translation}
    tree = {key: value for key, value in tree.items() if key not in layers.variables}
    try:
        # An empty section, or one set to null, means its defaults.
        settings = Settings.model_validate({k: v for k, v in tree.items() if _is_set(k, v)})
    except ValidationError as error:
        raise as_input_error(error, Settings) from None
    if settings.steps is None and settings.epochs is None:
        raise InputError("steps is missing: give the run's length as steps or as epochs.")
    sections = {key: getattr(settings, key.removesuffix(".path")) for key in PATHS}
    for name, companion in settings.companions.items():
        sections[f"companions.{name}.init_from.path"] = companion.init_from
    for key, section in sections.items():
        if section is not None and section.path is not None:
            settled = functools.partial(settled_path, key, base=layers.base_of(key))
            section.path = _map_leaves(section.path, settled)
    for key, block in settings.type_blocks():
        block.key = key
        if isinstance(block.type, str):
            block.type = absolute_source(block.type, layers.base_of(f"{key}.type"))
        block.bases = {n: layers.base_of(layers.origin(f"{key}.{n}")) for n in block.arguments}
        block.leftovers = {name for name in block.arguments if f"{key}.{name}" in layers.leftovers}
    return settings


def _is_set(key: str, value: Any) -> bool:
    known = Settings.model_fields.get(key)
    return (
        value is not None or known is None or not isinstance(known.default, Section | list | dict)
    )


def _map_leaves(value: Any, change: Callable[[Any], Any], key: str = "") -> Any:
    if type(value) is dict:
        return {n: _map_leaves(v, change, f"{key}.{n}".lstrip(".")) for n, v in value.items()}
    if type(value) is list and key not in _DATASETS:
        return [_map_leaves(item, change, key) for item in value]
    return change(value)


def _interpolated(tree: dict[str, Any], only: str | None = None) -> Any:
    """Resolves `${a.b}`. Python objects, and facts that no dataset has given yet, pass through."""
    held: list[Any] = []
    references: list[str] = []

    def hold(value: Any) -> Any:
        if type(value) not in _SCALARS:
            held.append(value)
            return f"{_HELD}{len(held) - 1}"
        if isinstance(value, str) and "${" in FACT.sub("", value):
            references.append(value)
        return FACT.sub(r"\\\g<0>", value) if isinstance(value, str) else value

    def release(value: Any) -> Any:
        is_held = isinstance(value, str) and value.startswith(_HELD)
        return held[int(value.removeprefix(_HELD))] if is_held else value

    plain = _map_leaves(tree, hold)
    if not references:
        return tree[only] if only else tree
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        whole = OmegaConf.create(plain)
        part = whole[only] if only else whole
        data = OmegaConf.to_container(part, resolve=True) if OmegaConf.is_config(part) else part
        return _map_leaves(data, release)
    except (OmegaConfBaseException, RecursionError) as error:
        problem = str(error).splitlines()[0]
        missing = re.search(r"Interpolation key '(.*)' not found", problem)
        hint = suggest(missing[1], flatten(plain)) if missing else "Write \\${ for a literal ${."
        raise InputError(f"{getattr(error, 'full_key', 'settings')}: {problem}. {hint}") from None


def to_data(value: Any) -> Any:
    """Settings as plain data. An object given from Python appears as `<module:Class>`."""
    if isinstance(value, Section):
        return {name: to_data(item) for name, item in value}
    if isinstance(value, Translation):  # The other settings hold all that it said.
        return None
    if isinstance(value, Block):
        if hasattr(value.type, "as_settings") and not isinstance(value.type, type):
            return to_data(value.type.as_settings())
        if isinstance(value.type, functools.partial):
            given = {"args": value.type.args} if value.type.args else {}
            return to_data(Block(value.type.func, given | value.type.keywords | value.arguments))
        is_object = not isinstance(value.type, str) and not value.is_factory()
        name = f"<{describe(value.type)}>" if is_object else to_data(value.type)
        written = {n: item for n, item in value.arguments.items() if n not in value.implied}
        return {"type": name, **to_data(written)}
    if isinstance(value, dict):
        return {
            name if type(name) in _SCALARS else str(name): to_data(item)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [to_data(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value) in _SCALARS:
        return value
    return describe(value) if hasattr(value, "__qualname__") else f"<{describe(value)}>"


def to_yaml(settings: Settings) -> str:
    """A settings file that repeats the run."""
    return dump_yaml(_map_leaves(to_data(settings), escaped))
