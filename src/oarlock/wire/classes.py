"""Names a class on one machine, and finds it on another."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

from oarlock.errors import InputError

_BY_PATH = ("oarlock_file_", "__main__", "__mp_main__")


def module_name(module: ModuleType) -> str:
    """The same on every machine, wherever its file is."""
    file = getattr(module, "__file__", None)
    is_by_path = module.__name__.startswith(_BY_PATH)
    return Path(file).stem if is_by_path and file else module.__name__


def name_of(kind: type) -> str | None:
    """None unless its module has it under its own name."""
    module = sys.modules.get(kind.__module__)
    if module is None or _within(module, kind.__qualname__) is not kind:
        return None
    return f"{module_name(module)}:{kind.__qualname__}"


def find(name: str) -> type:
    """Only in packages that are imported already: a name off the network brings in no other."""
    source, _, inner = name.partition(":")
    parts = source.split(".")
    is_module = all(part.isidentifier() and not part.startswith("__") for part in parts)
    if is_module and parts[0] in sys.modules and source not in sys.modules:
        try:
            importlib.import_module(source)
        except ImportError as error:
            raise InputError(
                f"Another process sent a {name}, which cannot be had: {error}"
            ) from error
    if source in sys.modules and (kind := _within(sys.modules[source], inner)):
        return kind
    # The newest first, because files of one name may have been loaded from several folders.
    for key in reversed([key for key in list(sys.modules) if key.startswith(_BY_PATH)]):
        if module_name(sys.modules[key]) == source and (kind := _within(sys.modules[key], inner)):
            return kind
    raise InputError(
        f"Another process sent a {inner} from {source}, which this one has not imported. "
        "List that module or file under imports."
    )


def _within(module: ModuleType, name: str) -> type | None:
    found: object = module
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) else None
