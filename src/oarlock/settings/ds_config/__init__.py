"""Translates a DeepSpeed configuration, given as `ds_config`, into Oarlock's settings.

`rules` has a function for each part of the configuration. Those read keys and write settings
through the `Translator` in `translation`. A key that no rule reads is looked up in the tables of
`keys`: it is ignored if it only tunes DeepSpeed, and an error if it would change the result.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from oarlock.errors import InputError, closest_name
from oarlock.settings.ds_config import keys, rules
from oarlock.settings.ds_config.translation import (
    AUTO,
    Translation,
    Translator,
    fit_batch_to_ranks,
    unsupported_error,
)
from oarlock.settings.limits import MAX_PROBLEMS
from oarlock.settings.paths import absolute_path
from oarlock.settings.reading.formats import parse_json, parse_yaml, read_settings_text
from oarlock.settings.reading.layers import LayerStack
from oarlock.settings.trees import flatten, merge_trees, value_at

__all__ = ["Translation", "fit_batch_to_ranks", "run_translator", "translate"]


def translate(ds_config: object, layers: LayerStack) -> Translation:
    """Writes the settings that `ds_config` means into `layers`, and returns a report of them.

    A layer is one settings file, the keyword arguments or the overrides. The translated settings
    replace values from the layers before the one that has `ds_config`. They do not replace values
    from that layer or from later ones.
    """
    config, source = _read_config(ds_config, layers)
    return run_translator(config, source, layers).result


def run_translator(config: dict[str, Any], source: str, layers: LayerStack) -> Translator:
    """Applies all the rules to a configuration, which messages call `source`."""
    translator = Translator(config, layers, Translation(source))
    rules.translate_batch(translator)
    rules.translate_zero(translator)
    rules.translate_precision(translator)
    rules.translate_gradients(translator)
    rules.translate_optimizer(translator)
    rules.translate_scheduler(translator)
    _check_remaining_keys(translator)
    for title, names in (
        ('"auto", so as the settings have it', translator.auto_keys),
        ("Unused", translator.unused_keys),
    ):
        if names:
            translator.result.remarks.append(f"{title}: {', '.join(dict.fromkeys(names))}")
    return translator


def _read_config(ds_config: object, layers: LayerStack) -> tuple[dict[str, Any], str]:
    """Returns the DeepSpeed configuration, and a name for it to use in messages.

    The configuration is the content of `ds_config.file`, updated with any other keys under
    `ds_config`.
    """
    if not isinstance(ds_config, dict):
        raise InputError(
            f"ds_config: {ds_config!r} is not allowed: it should be a file or a block."
        )
    config = ds_config.get("file") or {}
    inline = {key: value for key, value in ds_config.items() if key != "file"}
    source = "ds_config"
    if isinstance(config, str):
        base = layers.base_of(layers.follow_reference("ds_config.file"))
        path = Path(absolute_path(config, base))
        text = read_settings_text(path)
        source = path.name
        if path.suffix.lower() in (".yaml", ".yml"):
            config = parse_yaml(text, str(path))
        else:
            config = parse_json(text, str(path), allow_hjson=True)
    if not isinstance(config, dict) or not (config or inline):
        raise InputError(
            f"{source} is not a DeepSpeed configuration: it should map keys to values."
        )
    config = merge_trees(config, inline)
    # DeepSpeed still accepts these two older spellings.
    if "bfloat16" in config and "bf16" not in config:
        config["bf16"] = config.pop("bfloat16")
    if isinstance(config.get("zero_optimization"), bool):
        config["zero_optimization"] = {"stage": int(config["zero_optimization"])}
    return config, source


def _check_remaining_keys(translator: Translator) -> None:
    """Lists the harmless keys that no rule has read as unused, and raises for all the others."""
    problems: list[str] = []
    for key in translator.remaining:
        if len(problems) == MAX_PROBLEMS:
            break
        problem = _check_key(key, translator)
        if problem:
            problems.append(problem)
    if problems:
        raise InputError("\n".join(dict.fromkeys(problems)))


def _check_key(key: str, translator: Translator) -> str | None:
    """Returns what is wrong with a key that no rule has read, or else lists the key as unused."""
    feature = keys.matching_pattern(key, keys.UNSUPPORTED)
    if feature:
        if _is_enabled(value_at(translator.config, tuple(feature.split(".")))):
            return str(unsupported_error(feature, keys.UNSUPPORTED[feature]))
        translator.unused_keys.append(feature)
        return None
    if keys.is_tuning(key):
        section = key.partition(".")[0]
        alternative = keys.ALTERNATIVES.get(section)
        translator.unused_keys.append(f"{section} (see {alternative})" if alternative else key)
        return None
    for known_key in translator.known_keys:
        if known_key.startswith(f"{key}."):
            return f"ds_config.{key} should be a block, with keys such as {known_key}."
    known = [*translator.known_keys, *keys.UNSUPPORTED, *keys.TUNING]
    # A misspelt tuning key does no harm, and files that have one are common.
    very_similar = closest_name(key, known, cutoff=0.9)
    if very_similar and keys.is_tuning(very_similar):
        translator.unused_keys.append(key)
        return None
    similar = closest_name(key, known)
    hint = f" Did you mean '{similar}'?" if similar else ""
    return (
        f"ds_config.{key} is not a key that Oarlock knows.{hint} "
        f"To go on without it, add ds_config.{key}=null."
    )


def _is_enabled(value: object) -> bool:
    """Returns whether a feature's value or block turns it on."""
    if not isinstance(value, Mapping):
        return str(value).lower() not in ("false", "0", "none", AUTO)
    if "enabled" in value:
        return _is_enabled(value["enabled"])
    switches = [item for key, item in flatten(value).items() if key.endswith(".enabled")]
    return any(map(_is_enabled, switches)) if switches else bool(value)
