"""Describes the modules of a model, so that a resume notices changes that the weights do not show.

If the user's code swaps ReLU for GELU, the settings and every weight's shape stay the same, and the
checkpoint would load without complaint. So a checkpoint also stores each module's class and plain
arguments, by the module's path. Plain arguments are the constructor's arguments that are numbers,
flags or single words, or short lists of such values:

    {"": {"type": "Net"}, "norm": {"type": "LayerNorm", "eps": "1e-05", ...}, ...}

The class names of Oarlock's own layers are therefore part of the stored format.
"""

import functools
import inspect
import re
import weakref

from torch import nn

Structure = dict[str, dict[str, str]]

# These attributes may change between starts, or only say where or how fast a module runs.
_IGNORED_ATTRIBUTES = re.compile(
    r"drop|^p$|inplace|device|training|checkpoint|implementation|path|verbose|debug"
)
# These modules may be added or removed without changing what the weights mean.
_IGNORED_CLASSES = re.compile(r"Identity|.*Drop(out|Path).*")
_MAX_SEQUENCE_LENGTH = 7

# A run changes its model in place, as by adding adapters, and the same object may then be given to
# another run. So the description from before those changes is cached.
_first_seen_structures = weakref.WeakKeyDictionary[nn.Module, Structure]()


def describe_structure(model: nn.Module) -> Structure:
    """Returns each module's class and plain arguments, as of the first call for this model."""
    if model not in _first_seen_structures:
        _first_seen_structures[model] = {
            path: _describe_module(module)
            for path, module in model.named_modules(remove_duplicate=False)
            if not _IGNORED_CLASSES.fullmatch(type(module).__name__)
        }
    return _first_seen_structures[model]


def _describe_module(module: nn.Module) -> dict[str, str]:
    """Returns a module's class, the functions that it holds, and its constructor's plain arguments.

    An argument is found only if the module keeps it in an attribute of the same name.
    """
    module_class: type = type(module)
    description = {"type": module_class.__name__}
    for name, value in vars(module).items():
        if name.startswith("_") or name == "type" or _IGNORED_ATTRIBUTES.search(name):
            continue
        is_short_sequence = type(value) in (list, tuple) and len(value) <= _MAX_SEQUENCE_LENGTH
        items = value if is_short_sequence else [value]
        if inspect.isroutine(value) and not inspect.ismethod(value):
            description[name] = value.__name__
        elif name in _constructor_parameters(module_class) and all(map(_is_plain, items)):
            description[name] = ", ".join(map(_format_plain, items))
    return description


@functools.cache
def _constructor_parameters(module_class: type) -> set[str]:
    return set(inspect.signature(module_class.__init__).parameters)  # type: ignore[misc]


def _is_plain(value: object) -> bool:
    """Returns whether a value is a number, a flag or a word, and so is no path and no secret."""
    if isinstance(value, str):
        return re.fullmatch(r"[a-zA-Z_]{1,16}\d?", value) is not None
    return type(value) in (bool, int, float)


def _format_plain(value: object) -> str:
    """Returns a plain value as text, in which 1 and 1.0 are the same."""
    return str(float(value) if type(value) is int else value)


def describe_differences(before: Structure, after: Structure) -> list[str]:
    """Returns a line for each difference, such as `model.act was ReLU, and is GELU`.

    An argument that is in only one of `before` and `after` does not count, and neither does the
    class name of the root module.
    """
    absent_module = {"type": "nothing"}
    lines = []
    for path in before | after:
        old = before.get(path, absent_module)
        new = after.get(path, absent_module)
        for name in old.keys() & new.keys():
            is_models_class = not path and name == "type"
            if old[name] == new[name] or is_models_class:
                continue
            place = path if name == "type" else f"{path}.{name}".lstrip(".")
            old_text = old[name].removesuffix(".0")
            new_text = new[name].removesuffix(".0")
            lines.append(f"model.{place} was {old_text}, and is {new_text}")
    return lines
