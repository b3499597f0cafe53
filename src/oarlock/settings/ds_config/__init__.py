"""Translates a DeepSpeed configuration into settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from oarlock.errors import InputError, closest_name
from oarlock.settings.ds_config import keys, layout, updates
from oarlock.settings.ds_config.sheet import AUTO, Sheet, refusal
from oarlock.settings.ds_config.translation import Translation, fit_batch_to_ranks
from oarlock.settings.limits import MOST_PROBLEMS
from oarlock.settings.paths import absolute
from oarlock.settings.reading.formats import parse_json, parse_yaml, read_settings_text
from oarlock.settings.reading.layers import Layers
from oarlock.settings.trees import flatten, merged, within

__all__ = ["Translation", "fit_batch_to_ranks", "translate"]


def translate(given: Any, layers: Layers) -> Translation:
    """Writes the settings into the layers, just below the layer that has the `ds_config`."""
    if not isinstance(given, dict):
        raise InputError(f"ds_config: {given!r} is not allowed: it should be a file or a block.")
    config = given.get("file") or {}
    source = "ds_config"
    if isinstance(config, str):
        path = Path(absolute(config, layers.base_of(layers.origin("ds_config.file"))))
        text = read_settings_text(path)
        source = path.name
        is_yaml = path.suffix.lower() in (".yaml", ".yml")
        config = parse_yaml(text, str(path)) if is_yaml else parse_json(text, str(path), True)
    if not isinstance(config, dict) or not (config or given.keys() - {"file"}):
        raise InputError(
            f"{source} is not a DeepSpeed configuration: it should map keys to values."
        )
    config = merged(config, {key: value for key, value in given.items() if key != "file"})
    if "bfloat16" in config and "bf16" not in config:  # Older spellings.
        config["bf16"] = config.pop("bfloat16")
    if isinstance(config.get("zero_optimization"), bool):
        config["zero_optimization"] = {"stage": int(config["zero_optimization"])}
    sheet = Sheet(config, layers, Translation(source))
    layout.batch(sheet)
    layout.zero(sheet)
    layout.precision(sheet)
    updates.gradients(sheet)
    updates.optimizer(sheet)
    updates.scheduler(sheet)
    _account_for_rest(sheet)
    lists = {'"auto", so as the settings have it': sheet.auto, "Unused": sheet.unused}
    sheet.result.remarks = [
        f"{title}: {', '.join(dict.fromkeys(names))}" for title, names in lists.items() if names
    ]
    return sheet.result


def _account_for_rest(sheet: Sheet) -> None:
    problems: list[str] = []
    for key in sheet.left:
        if len(problems) == MOST_PROBLEMS:
            break
        feature = keys.covering(key, keys.REFUSED)
        if feature and _is_on(within(sheet.config, tuple(feature.split(".")))):
            problems.append(str(refusal(feature, keys.REFUSED[feature])))
        elif feature or keys.is_tuning(key):
            top = key.partition(".")[0]
            hint = f"{top} (see {keys.INSTEAD[top]})" if top in keys.INSTEAD else None
            sheet.unused.append(feature or hint or key)
        elif inner := next((each for each in sheet.known if each.startswith(f"{key}.")), None):
            problems.append(f"ds_config.{key} should be a block, with keys such as {inner}.")
        else:
            known = [*sheet.known, *keys.REFUSED, *keys.TUNING]
            # A misspelt tuning key does no harm, and such files are common.
            if (near := closest_name(key, known, cutoff=0.9)) and keys.is_tuning(near):
                sheet.unused.append(key)
                continue
            hint = f" Did you mean '{near}'?" if (near := closest_name(key, known)) else ""
            problems.append(
                f"ds_config.{key} is not a key that Oarlock knows.{hint} "
                f"To go on without it, add ds_config.{key}=null."
            )
    if problems:
        raise InputError("\n".join(dict.fromkeys(problems)))


def _is_on(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return str(value).lower() not in ("false", "0", "none", AUTO)
    if "enabled" in value:
        return _is_on(value["enabled"])
    switches = [on for key, on in flatten(value).items() if key.endswith(".enabled")]
    return any(map(_is_on, switches)) if switches else bool(value)
