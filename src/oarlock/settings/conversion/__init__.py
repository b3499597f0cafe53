"""Converts another trainer's config into a settings file that extends one of the recipes.

- `trainers`: a `Translation` for each trainer, which is a table of rules.
- `rules`: the kinds of rule that those tables are made of.
- `source`: reads the other trainer's config, and keeps track of the keys that have been read.
- `result`: the settings that come out, and the report on what did not carry over.
"""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from oarlock.errors import InputError
from oarlock.settings.conversion.result import Conversion
from oarlock.settings.conversion.rules import Translation
from oarlock.settings.conversion.source import Source, read_config
from oarlock.settings.conversion.trainers import TRANSLATIONS
from oarlock.settings.reading.interpolation import interpolate
from oarlock.settings.trees import ABSENT, value_at

__all__ = ["Conversion", "convert", "trainer_of"]

# No other trainer's config has any of these, and Oarlock's settings need one of them.
_OWN_KEYS = ("extends", "task", "data.train")


def convert(path: Path, folder: Path, overrides: Sequence[str] = (), ranks: int = 1) -> Conversion:
    """Translates a config, or raises if it asks for a model or a loss that the recipe lacks.

    Args:
        path: The other trainer's config.
        folder: The folder of the settings file, to which the paths in it are relative.
        overrides: Texts of the form `key=value`, which change keys of the config.
        ranks: The number of ranks on which the other trainer ran.
    """
    tree, variables = read_config(path, overrides)
    translation = _find_translation(tree)
    if translation is None:
        if _has_any(tree, _OWN_KEYS):
            raise InputError(f"{path} has Oarlock's own settings, so it needs no conversion.")
        trainers = ", ".join(dict.fromkeys(each.trainer for each in TRANSLATIONS))
        raise InputError(
            f"{path} is not a config of a trainer that Oarlock knows: {trainers}. A DeepSpeed "
            f"config needs no conversion: train with ds_config={path}."
        )
    source = Source(interpolate(tree), translation.keys(), folder, ranks)
    result = Conversion(path.name, translation.trainer)
    translation.apply(source, result, variables)
    return result


def trainer_of(path: Path) -> str | None:
    """Returns the name of the trainer whose config a file is, or None if it is no such config."""
    with contextlib.suppress(InputError):
        if path.is_file():  # A pipe could not be read a second time.
            translation = _find_translation(read_config(path, ())[0])
            return translation.trainer if translation else None
    return None


def _find_translation(tree: Mapping[str, Any]) -> Translation | None:
    if _has_any(tree, _OWN_KEYS):
        return None
    return next((each for each in TRANSLATIONS if _has_any(tree, each.signs)), None)


def _has_any(tree: Mapping[str, Any], signs: Sequence[str]) -> bool:
    """Returns whether the tree has all the keys of any sign, which spaces separate."""

    def has(key: str) -> bool:
        return value_at(tree, tuple(key.split("."))) is not ABSENT

    return any(all(map(has, sign.split())) for sign in signs)
