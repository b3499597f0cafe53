"""Names a class on one machine, and finds it on another."""

import functools
import importlib
import sys
from pathlib import Path
from types import ModuleType

from oarlock.errors import InputError


def module_name(module: ModuleType) -> str:
    """The same on every machine, wherever its file is."""
    file = getattr(module, "__file__", None)
    is_by_path = module.__name__.startswith(("oarlock_file_", "__main__", "__mp_main__"))
    return Path(file).stem if is_by_path and file else module.__name__


def name_of(kind: type) -> str | None:
    """None unless its module has it under its own name."""
    module = sys.modules.get(kind.__module__)
    if module is None or _within(module, kind.__qualname__) is not kind:
        return None
    return f"{module_name(module)}:{kind.__qualname__}"


@functools.cache
def find(name: str) -> type:
    """Only in packages that are imported already: a name off the network brings in no other."""
    source, _, inner = name.partition(":")
    parts = source.split(".")
    is_module = all(part.isidentifier() and not part.startswith("__") for part in parts)
    if is_module and parts[0] in sys.modules and source not in sys.modules:
        try:
            importlib.import_module(source)
        except ImportError as error:
            raise InputError(f"A reader sent a {name}, which cannot be had: {error}") from error
    for key, module in list(sys.modules.items()):
        is_candidate = key == source or key.startswith(("oarlock_file_", "__main__"))
        if is_candidate and module_name(module) == source and (kind := _within(module, inner)):
            return kind
    raise InputError(
        f"A reader sent a {inner} from {source}, which the trainer has not imported. "
        "List that module or file under imports."
    )


def _within(module: ModuleType, name: str) -> type | None:
    found: object = module
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) else None
