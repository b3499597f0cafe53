"""What a `TARGET` names: a settings file, or a built-in recipe."""

import os
import sys
from pathlib import Path

from oarlock.errors import InputError, suggest
from oarlock.settings.paths import absolute, check_reachable
from oarlock.settings.reading import hocon

_RECIPES = Path(__file__).parents[2] / "recipes"


def _recipes() -> dict[str, Path]:
    """`lm/settings.yaml` is `lm`, and its variant `lm/8b.yaml` is `lm-8b`."""
    files = _RECIPES.glob("*/*.yaml")
    return {f"{file.parent.name}-{file.stem}".removesuffix("-settings"): file for file in files}


def recipe_names() -> list[str]:
    return sorted(_recipes())


def find_target(target: str | os.PathLike[str], base: Path) -> Path:
    """The settings file that a path or a recipe's name stands for."""
    path, recipe = Path(absolute(str(target), base)), _recipes().get(str(target))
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


def default_folder(target: str | os.PathLike[str] | None) -> Path:
    """`runs/` and the name of the target, or without one, of the script."""
    name = Path(target or sys.argv[0]).stem
    return Path("runs", name if target or (not name.startswith("-") and name) else "run")
