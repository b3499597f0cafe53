"""Loads settings: reads and merges the layers, resolves `${...}`, and validates the result."""

import copy
import functools
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from oarlock.errors import InputError
from oarlock.settings.blocks import TypeBlock
from oarlock.settings.coercion import raw_texts_under
from oarlock.settings.ds_config import translate
from oarlock.settings.environment import Environment, current_environment
from oarlock.settings.paths import absolute_source
from oarlock.settings.reading.interpolation import interpolate
from oarlock.settings.reading.layers import PATH_KEYS, LayerStack, resolve_path_setting
from oarlock.settings.reading.sources import (
    file_layers,
    find_settings_file,
    keyword_layers,
    override_layer,
)
from oarlock.settings.schema import Settings
from oarlock.settings.schema.base import Section
from oarlock.settings.schema.errors import as_input_error
from oarlock.settings.trees import map_leaves, value_at


def load_settings(
    target: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    keywords: Mapping[str, Any] | None = None,
    *,
    may_lack_variables: bool = False,
) -> Settings:
    """Loads the settings, and checks all that can be checked without importing the user's code.

    Args:
        target: A settings file, or the name of a built-in recipe.
        overrides: Texts of the form `key=value`, which win over the file and the keywords.
        keywords: Settings given from Python, which win over the file.
        may_lack_variables: Makes an unset environment variable an error only when a `type` block
            that uses it is checked, so that a run can be exported without its data's credentials.
    """
    environment = Environment(allows_unset=may_lack_variables)
    current_environment.set(environment)
    path = None if target is None else find_settings_file(target, Path.cwd())
    files = [] if path is None else file_layers(path)
    try:
        layers = LayerStack([*files, *keyword_layers(keywords or {}), override_layer(overrides)])
        settings = _validate(layers)
    except InputError:
        if path is not None:
            _check_not_another_trainers(path, str(target))
        raise
    for parts, value in environment.variable_values.items():
        base = layers.base_of(layers.follow_reference(".".join(parts)))
        environment.variable_values[parts] = value._replace(base=str(base))
    settings.environment = copy.deepcopy(environment)
    _resolve_paths(settings, layers)
    for key, block in settings.type_blocks():
        _record_origins(block, key, layers)
    return settings


def _check_not_another_trainers(path: Path, name: str) -> None:
    """Raises an error that points to `oarlock convert`, if the file is another trainer's config."""
    from oarlock.settings.conversion import trainer_of

    trainer = trainer_of(path)
    if trainer is not None:
        raise InputError(
            f"{name} is a config of {trainer}, and not Oarlock's settings. Convert it with:\n"
            f"  oarlock convert {shlex.quote(name)} --to settings.yaml"
        ) from None


def _validate(layers: LayerStack) -> Settings:
    """Translates any `ds_config`, resolves the references, and validates against the schema."""
    if "zero_optimization" in layers.tree or "train_batch_size" in layers.tree:
        raise InputError(
            "These are DeepSpeed's keys. Put them under ds_config, or name their file in an "
            "override, as in ds_config=ds_config.json."
        )
    translation = None
    if layers.tree.get("ds_config") is not None:
        translation = translate(interpolate(layers.tree, only="ds_config"), layers)
    tree = interpolate(layers.tree) | {"ds_config": translation}
    tree = {
        key: value
        for key, value in tree.items()
        if key not in layers.hocon_variables and not _is_null_section(key, value)
    }
    _take_from_data_loader(tree)
    _complete_optimizers(tree)
    try:
        settings = Settings.model_validate(tree)
    except ValidationError as error:
        raise as_input_error(error, Settings) from None
    if settings.steps is None and settings.epochs is None:
        raise InputError("steps is missing: give the run's length as steps or as epochs.")
    return settings


def _take_from_data_loader(tree: dict[str, Any]) -> None:
    """Gives a missing `batch.size` the batch size of a `DataLoader` in `data.train`."""
    loader = value_at(tree, ("data", "train"))
    torch_data = sys.modules.get("torch.utils.data")
    batch = tree.get("batch", {})
    if torch_data is None or not isinstance(loader, torch_data.DataLoader):
        return
    if type(batch) is dict and not batch.keys() & {"size", "tokens"} and loader.batch_sampler:
        replicas = getattr(loader.sampler, "num_replicas", 1)
        tree["batch"] = batch | {"size": getattr(loader.batch_sampler, "batch_size", 1) * replicas}


def _complete_optimizers(tree: dict[str, Any]) -> None:
    """Lets an update's `optimizer` without a `type` change arguments of the run's optimizer."""
    if type(tree.get("updates")) is not dict:
        return
    of_run = tree["optimizer"] if type(tree["optimizer"]) is dict else {"type": tree["optimizer"]}
    for update in tree["updates"].values():
        own = value_at(update, ("optimizer",))
        if type(own) is dict and "type" not in own:
            update["optimizer"] = of_run | own


def _is_null_section(key: str, value: object) -> bool:
    """Returns whether a top-level section or list is empty or null, which means its default."""
    field = Settings.model_fields.get(key)
    return value is None and field is not None and isinstance(field.default, Section | list | dict)


def _resolve_paths(settings: Settings, layers: LayerStack) -> None:
    """Makes the path settings, such as `data.path`, absolute.

    Most were made absolute when the layers were merged. A path that is given as a `${...}`
    reference was not known then.
    """
    sections = {key: getattr(settings, key.removesuffix(".path")) for key in PATH_KEYS}
    for name, companion in settings.companions.items():
        sections[f"companions.{name}.init_from.path"] = companion.init_from
    for key, section in sections.items():
        if section is not None and section.path is not None:
            resolve = functools.partial(resolve_path_setting, key, base=layers.base_of(key))
            section.path = map_leaves(section.path, resolve)


def _record_origins(block: TypeBlock, key: str, layers: LayerStack) -> None:
    """Fills in a block's `key`, `bases`, `raw_texts` and `stale`, for `TypeBlock.check` to use.

    If the block's `type` names a file, that path is made absolute too.
    """
    block.key = key
    if isinstance(block.type, str):
        block.type = absolute_source(block.type, layers.base_of(f"{key}.type"))
    block.raw_texts = raw_texts_under(key, layers.raw_texts)
    origins = {name: layers.follow_reference(f"{key}.{name}") for name in block.arguments}
    block.bases = {name: layers.base_of(origin) for name, origin in origins.items()}
    for name, origin in origins.items():
        if layers.raw_texts.get(origin):
            block.raw_texts[name] = layers.raw_texts[origin]
    block.stale = {name for name in block.arguments if f"{key}.{name}" in layers.stale_keys}
