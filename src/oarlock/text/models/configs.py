"""A model's config, as `transformers` reads it, and with the changes of `model.config`."""

import copy
import dataclasses
import difflib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import oarlock
from oarlock.extras import import_extra
from oarlock.io.records.streams import read_text

CONFIG_FILE = "config.json"
GENERATION_CONFIG_FILE = "generation_config.json"

# These choose how the library computes, and are no entries of config.json.
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")
_ALSO_READ = {"head_dim", "tie_word_embeddings", "output_router_logits", "is_causal"}
_ROTARY = ("rope_theta", "rope_scaling", "partial_rotary_factor")
_NOT_SCALING = ("rope_theta", "partial_rotary_factor")


def import_transformers() -> Any:
    return import_extra("transformers", "text", "A transformers model")


def read_json(file: Path) -> dict[str, Any]:
    """Empty where there is no such file."""
    if not file.is_file():
        return {}
    try:
        config = json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise oarlock.InputError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise oarlock.InputError(f"{file} should hold one JSON object.")
    return config


def load_config(folder: Path) -> Any:
    kind = read_json(folder / CONFIG_FILE).get("model_type")
    if kind not in import_transformers().CONFIG_MAPPING:
        version = import_transformers().__version__
        raise oarlock.InputError(f"transformers {version} has no model_type {kind!r}.")
    try:
        return import_transformers().AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each config has checks of its own.
        raise oarlock.InputError(
            f"transformers cannot read {folder / CONFIG_FILE}: {error}"
        ) from error


def load_generation_config(folder: Path, config: Any) -> Any:
    if read_json(folder / GENERATION_CONFIG_FILE):
        return import_transformers().GenerationConfig.from_pretrained(folder)
    return import_transformers().GenerationConfig.from_model_config(config)


def override_config(config: Any, changes: Mapping[str, Any]) -> Any:
    """Returns a new config. A change that the library would pass over is refused."""
    if not changes:
        return config
    entries = {key: value for key, value in changes.items() if key not in _IMPLEMENTATIONS}
    wanted = _spelt_out(config, entries, "config")
    try:
        made = type(config).from_dict(_merged(config.to_dict(), wanted))
    except Exception as error:
        raise oarlock.InputError(f"config: transformers refuses the change. {error}") from error
    _refuse_idle(made.to_dict(), wanted, "config")
    for key in changes.keys() - entries.keys():
        setattr(made, f"_{key}", changes[key])
    return made


def _spelt_out(config: Any, changes: Mapping[str, Any], place: str) -> dict[str, Any]:
    """Returns the changes under the names that the config keeps them by."""
    fields = {field.name for field in dataclasses.fields(config)}
    known = fields | (vars(config).keys() & _ALSO_READ)
    found: dict[str, Any] = {}
    for given, value in changes.items():
        key = config.attribute_map.get(given, given)
        if key in _ROTARY and getattr(config, "rope_parameters", None):
            rotary = found.get("rope_parameters") or config.rope_parameters
            found["rope_parameters"] = _Whole(_rotary_with(rotary, key, value, place))
        elif key not in known:
            text = config.get_text_config()
            is_inside = text is not config and hasattr(text, key)
            near = [f"text_config.{key}"] if is_inside else difflib.get_close_matches(key, known, 1)
            hint = f" Did you mean '{near[0]}'?" if near else ""
            raise oarlock.InputError(f"{place}.{key}: {config.model_type} has no such entry.{hint}")
        elif key in config.sub_configs and isinstance(value, dict):
            found[key] = _spelt_out(getattr(config, key), value, f"{place}.{key}")
        elif key == "rope_parameters" and isinstance(value, dict):
            _refuse_unknown_layers(config.rope_parameters or {}, value, place)
            found[key] = _Whole(_merged(found.get(key) or config.rope_parameters or {}, value))
        else:
            found[key] = value
    return found


class _Whole(dict[str, Any]):
    """A mapping that replaces the old one, where others are merged into it."""


def _layer_kinds(rotary: Mapping[str, Any]) -> list[str]:
    return [name for name, value in rotary.items() if isinstance(value, dict)]


def _refuse_unknown_layers(
    rotary: Mapping[str, Any], changes: Mapping[str, Any], place: str
) -> None:
    if (kinds := _layer_kinds(rotary)) and (strays := changes.keys() - rotary.keys()):
        raise oarlock.InputError(
            f"{place}: {min(strays)} is apart for each kind of layer ({', '.join(kinds)}). Name "
            f"one, as in {place}.rope_parameters.{kinds[0]}.{min(strays)}."
        )


def _rotary_with(rotary: Mapping[str, Any], key: str, value: Any, place: str) -> dict[str, Any]:
    if key != "rope_scaling":
        _refuse_unknown_layers(rotary, {key: value}, place)
        return {**rotary, key: value}
    _refuse_unknown_layers(rotary, {"rope_type": value}, place)
    if value is not None and not isinstance(value, dict):
        raise oarlock.InputError(f"{place}.rope_scaling should be a mapping, or null.")
    scaling = {"rope_type" if name == "type" else name: v for name, v in (value or {}).items()}
    kind = scaling.get("rope_type", rotary.get("rope_type") if scaling else "default")
    if kind == "default" and scaling.keys() - {"rope_type", *_NOT_SCALING}:
        raise oarlock.InputError(f"{place}.rope_scaling has no effect without a rope_type.")
    is_kept = kind == rotary.get("rope_type")
    kept = {name: v for name, v in rotary.items() if is_kept or name in _NOT_SCALING}
    return kept | scaling | {"rope_type": kind}


def _merged(old: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(old)
    for key, value in changes.items():
        if type(value) is dict and isinstance(merged.get(key), dict):
            merged[key] = _merged(merged[key], value)
        else:
            merged[key] = copy.deepcopy(dict(value) if isinstance(value, dict) else value)
    return merged


def _refuse_idle(made: Mapping[str, Any], wanted: Mapping[str, Any], place: str) -> None:
    for key, value in wanted.items():
        found = made.get(key)
        if isinstance(value, dict) and isinstance(found, dict):
            _refuse_idle(found, value, f"{place}.{key}")
        elif value is not None and json.dumps(found) != json.dumps(value) and found != value:
            raise oarlock.InputError(
                f"{place}.{key} has no effect: transformers makes it {found!r}, by other entries."
            )
    if wanted.get("rope_type") == "default" and "factor" in wanted:
        raise oarlock.InputError(f"{place}.factor has no effect without another rope_type.")
