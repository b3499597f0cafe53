"""Loads a model's `config.json` through `transformers`, and applies the changes in `model.config`.

The library silently accepts a change that has no effect, such as a misspelt key. `override_config`
refuses such a change. It also accepts the older names for the rotary settings, such as
`rope_theta`, which the library keeps within `rope_parameters`.
"""

import copy
import dataclasses
import difflib
import json
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import oarlock
from oarlock.extras import import_extra
from oarlock.io.records.streams import read_text

TransformersConfig = Any
"""A config or generation config of `transformers`, whose attributes differ between families."""

CONFIG_FILE = "config.json"
GENERATION_CONFIG_FILE = "generation_config.json"

# These choose the library's kernels. They are attributes of a config, but not entries in its file.
_IMPLEMENTATION_KEYS = ("attn_implementation", "experts_implementation")
# The library reads these even from a config whose class does not declare them.
_UNDECLARED_KEYS = {"head_dim", "tie_word_embeddings", "output_router_logits", "is_causal"}
_LEGACY_ROPE_KEYS = ("rope_theta", "rope_scaling", "partial_rotary_factor")
# These entries of `rope_parameters` apply whatever the type of scaling is.
_NON_SCALING_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")


def import_transformers() -> ModuleType:
    """Returns the `transformers` module, or raises an error that says how to install it."""
    return import_extra("transformers", "text", "A transformers model")


def read_json(file: Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or an empty one if the file does not exist."""
    if not file.is_file():
        return {}
    try:
        config = json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise oarlock.InputError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise oarlock.InputError(f"{file} should hold one JSON object.")
    return config


def load_config(folder: Path) -> TransformersConfig:
    """Loads the config of the model in a folder. It never runs code from that folder."""
    model_type = read_json(folder / CONFIG_FILE).get("model_type")
    transformers = import_transformers()
    if model_type not in transformers.CONFIG_MAPPING:
        raise oarlock.InputError(
            f"transformers {transformers.__version__} has no model_type {model_type!r}."
        )
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each config class has checks and errors of its own.
        raise oarlock.InputError(
            f"transformers cannot read {folder / CONFIG_FILE}: {error}"
        ) from error


def load_generation_config(folder: Path, config: TransformersConfig) -> TransformersConfig:
    """Loads the folder's generation config, or derives one from `config` if it has none."""
    if read_json(folder / GENERATION_CONFIG_FILE):
        return import_transformers().GenerationConfig.from_pretrained(folder)
    return import_transformers().GenerationConfig.from_model_config(config)


def override_config(config: TransformersConfig, changes: Mapping[str, Any]) -> TransformersConfig:
    """Returns the config with the user's changes, and raises for a change that has no effect."""
    if not changes:
        return config
    entries = {key: value for key, value in changes.items() if key not in _IMPLEMENTATION_KEYS}
    entries = _canonical_changes(config, entries, "config")
    try:
        changed = type(config).from_dict(_merge(config.to_dict(), entries))
    except Exception as error:
        raise oarlock.InputError(f"config: transformers refuses the change. {error}") from error
    _check_changes_applied(changed.to_dict(), entries, "config")
    for key in _IMPLEMENTATION_KEYS:
        if key in changes:
            setattr(changed, f"_{key}", changes[key])
    return changed


class _Replacement(dict[str, Any]):
    """A mapping that `_merge` puts in place of the old one. A plain `dict` is merged into it."""


def _canonical_changes(
    config: TransformersConfig, changes: Mapping[str, Any], path: str
) -> dict[str, Any]:
    """Returns the changes under the keys that the config itself uses.

    For example, a change to `rope_theta` becomes one to `rope_parameters`. `path` is the config's
    key in the settings, such as `config.text_config`, for error messages.
    """
    declared = {field.name for field in dataclasses.fields(config)}
    known = declared | (vars(config).keys() & _UNDECLARED_KEYS)
    canonical: dict[str, Any] = {}
    for given_key, value in changes.items():
        key = config.attribute_map.get(given_key, given_key)
        if key in _LEGACY_ROPE_KEYS and getattr(config, "rope_parameters", None):
            rope = canonical.get("rope_parameters") or config.rope_parameters
            canonical["rope_parameters"] = _Replacement(_apply_legacy_rope(rope, key, value, path))
        elif key not in known:
            hint = _suggest_key(config, key, known)
            raise oarlock.InputError(f"{path}.{key}: {config.model_type} has no such entry.{hint}")
        elif key in config.sub_configs and isinstance(value, dict):
            canonical[key] = _canonical_changes(getattr(config, key), value, f"{path}.{key}")
        elif key == "rope_parameters" and isinstance(value, dict):
            original = config.rope_parameters or {}
            _check_layer_type_named(original, value, path)
            canonical[key] = _Replacement(_merge(canonical.get(key) or original, value))
        else:
            canonical[key] = value
    return canonical


def _suggest_key(config: TransformersConfig, key: str, known: set[str]) -> str:
    """Returns a sentence that suggests what an unknown key was meant to be, or an empty string."""
    text_config = config.get_text_config()
    if text_config is not config and hasattr(text_config, key):
        suggestions = [f"text_config.{key}"]
    else:
        suggestions = difflib.get_close_matches(key, known, 1)
    return f" Did you mean '{suggestions[0]}'?" if suggestions else ""


def _apply_legacy_rope(rope: Mapping[str, Any], key: str, value: Any, path: str) -> dict[str, Any]:
    """Returns the `rope_parameters` that result from setting one of `_LEGACY_ROPE_KEYS`."""
    if key != "rope_scaling":
        _check_layer_type_named(rope, {key: value}, path)
        return {**rope, key: value}
    _check_layer_type_named(rope, {"rope_type": value}, path)
    if value is not None and not isinstance(value, dict):
        raise oarlock.InputError(f"{path}.rope_scaling should be a mapping, or null.")
    scaling = {
        "rope_type" if name == "type" else name: entry for name, entry in (value or {}).items()
    }
    old_type = rope.get("rope_type")
    new_type = scaling.get("rope_type", old_type) if scaling else "default"
    if new_type == "default" and scaling.keys() - {"rope_type", *_NON_SCALING_ROPE_KEYS}:
        raise oarlock.InputError(f"{path}.rope_scaling has no effect without a rope_type.")
    # The old scaling's parameters are kept only if its type stays the same.
    kept = {
        name: entry
        for name, entry in rope.items()
        if new_type == old_type or name in _NON_SCALING_ROPE_KEYS
    }
    return kept | scaling | {"rope_type": new_type}


def _check_layer_type_named(rope: Mapping[str, Any], changes: Mapping[str, Any], path: str) -> None:
    """Raises if the model has rotary parameters for each type of layer, and a change names none."""
    layer_types = [name for name, value in rope.items() if isinstance(value, dict)]
    unknown = changes.keys() - rope.keys()
    if layer_types and unknown:
        key = min(unknown)
        raise oarlock.InputError(
            f"{path}: {key} is apart for each kind of layer ({', '.join(layer_types)}). Name "
            f"one, as in {path}.rope_parameters.{layer_types[0]}.{key}."
        )


def _merge(old: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `old` with the changes merged in, at any depth."""
    merged = dict(old)
    for key, value in changes.items():
        if type(value) is dict and isinstance(merged.get(key), dict):
            merged[key] = _merge(merged[key], value)
        else:
            merged[key] = copy.deepcopy(dict(value) if isinstance(value, dict) else value)
    return merged


def _check_changes_applied(
    result: Mapping[str, Any], changes: Mapping[str, Any], path: str
) -> None:
    """Raises for a change that the library has overruled, or that it will not use."""
    for key, value in changes.items():
        actual = result.get(key)
        if isinstance(value, dict) and isinstance(actual, dict):
            _check_changes_applied(actual, value, f"{path}.{key}")
        # Values may agree either as JSON, as a tuple and a list do, or in Python, as 1 and 1.0 do.
        elif value is not None and json.dumps(actual) != json.dumps(value) and actual != value:
            raise oarlock.InputError(
                f"{path}.{key} has no effect: transformers makes it {actual!r}, by other entries."
            )
    if changes.get("rope_type") == "default" and "factor" in changes:
        raise oarlock.InputError(f"{path}.factor has no effect without another rope_type.")
