"""From a target, keywords and overrides to checked settings."""

import copy
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from oarlock.errors import InputError
from oarlock.settings.coercion import spellings_within
from oarlock.settings.ds_config import translate
from oarlock.settings.environment import Environment, current
from oarlock.settings.paths import absolute_source
from oarlock.settings.reading.interpolation import interpolated
from oarlock.settings.reading.layers import PATHS, Layers, settled_path
from oarlock.settings.reading.sources import (
    file_layers,
    find_target,
    keyword_layers,
    override_layer,
)
from oarlock.settings.schema import Settings
from oarlock.settings.schema.base import Section
from oarlock.settings.schema.errors import as_input_error
from oarlock.settings.trees import map_leaves


def load_settings(
    target: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    keywords: Mapping[str, Any] | None = None,
    *,
    may_lack_variables: bool = False,
) -> Settings:
    """Checks everything that can be checked without importing the code that the blocks name.

    With `may_lack_variables`, one that is not set is refused only by a block that is built from it.
    """
    environment = Environment(may_lack=may_lack_variables)
    current.set(environment)
    files = [] if target is None else file_layers(find_target(target, Path.cwd()))
    layers = Layers([*files, *keyword_layers(keywords or {}), override_layer(overrides)])
    settings = _checked(layers)
    for key, borrowed in environment.variable_values.items():
        base = layers.base_of(layers.origin(".".join(key)))
        environment.variable_values[key] = borrowed._replace(base=str(base))
    settings.environment = copy.deepcopy(environment)
    _note_origins(settings, layers)
    return settings


def _checked(layers: Layers) -> Settings:
    if "zero_optimization" in layers.tree or "train_batch_size" in layers.tree:
        raise InputError(
            "These are DeepSpeed's keys. Put them under ds_config, or name their file in an "
            "override, as in ds_config=ds_config.json."
        )
    translation = None
    if layers.tree.get("ds_config") is not None:
        translation = translate(interpolated(layers.tree, only="ds_config"), layers)
    tree = interpolated(layers.tree) | {"ds_config": translation}
    tree = {key: value for key, value in tree.items() if key not in layers.variables}
    try:
        # An empty section, or one set to null, means its defaults.
        settings = Settings.model_validate({k: v for k, v in tree.items() if _is_set(k, v)})
    except ValidationError as error:
        raise as_input_error(error, Settings) from None
    if settings.steps is None and settings.epochs is None:
        raise InputError("steps is missing: give the run's length as steps or as epochs.")
    return settings


def _note_origins(settings: Settings, layers: Layers) -> None:
    """Paths that came through `${...}`, and blocks' arguments, start where they were written."""
    sections = {key: getattr(settings, key.removesuffix(".path")) for key in PATHS}
    for name, companion in settings.companions.items():
        sections[f"companions.{name}.init_from.path"] = companion.init_from
    for key, section in sections.items():
        if section is not None and section.path is not None:
            settled = functools.partial(settled_path, key, base=layers.base_of(key))
            section.path = map_leaves(section.path, settled)
    for key, block in settings.type_blocks():
        block.key = key
        if isinstance(block.type, str):
            block.type = absolute_source(block.type, layers.base_of(f"{key}.type"))
        block.bases = {n: layers.base_of(layers.origin(f"{key}.{n}")) for n in block.arguments}
        block.spellings = spellings_within(key, layers.spellings)
        for name in block.arguments:
            if typed := layers.spellings.get(layers.origin(f"{key}.{name}")):
                block.spellings[name] = typed
        block.leftovers = {name for name in block.arguments if f"{key}.{name}" in layers.leftovers}


def _is_set(key: str, value: Any) -> bool:
    known = Settings.model_fields.get(key)
    return (
        value is not None or known is None or not isinstance(known.default, Section | list | dict)
    )
