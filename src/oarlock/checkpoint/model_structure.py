"""What a model is made of, beyond its weights' shapes: a changed activation shows only here."""

import functools
import inspect
import re
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

# These may change between starts, or say only where or how fast a module runs.
_FREE = re.compile(r"drop|^p$|inplace|device|training|checkpoint|implementation|path|verbose|debug")
_WITHOUT_EFFECT = re.compile(r"Identity|.*Drop(out|Path).*")

# A run changes its model in place, and the same object may be given to the next run.
_described = weakref.WeakKeyDictionary[nn.Module, dict[str, Any]]()


def describe_structure(model: nn.Module) -> dict[str, Any]:
    """Returns each module's class and plain arguments, as the model had them when first seen."""
    if model not in _described:
        _described[model] = {
            path: dict(_description(module))
            for path, module in model.named_modules(remove_duplicate=False)
            if not _WITHOUT_EFFECT.fullmatch(type(module).__name__)
        }
    return _described[model]


@functools.cache
def _arguments(kind: type) -> set[str]:
    return set(inspect.signature(kind.__init__).parameters)  # type: ignore[misc]


def _description(module: nn.Module) -> Iterator[tuple[str, str]]:
    kind: type = type(module)
    yield "type", kind.__name__
    for name, value in vars(module).items():
        if name.startswith("_") or name == "type" or _FREE.search(name):
            continue
        parts = value if type(value) in (list, tuple) and len(value) < 8 else [value]
        if inspect.isroutine(value) and not inspect.ismethod(value):
            yield name, value.__name__
        elif name in _arguments(kind) and all(map(_is_plain, parts)):
            yield name, ", ".join(str(float(p) if type(p) is int else p) for p in parts)


def _is_plain(value: Any) -> bool:
    """Longer texts are paths, names or secrets, and not choices."""
    is_word = isinstance(value, str) and re.fullmatch(r"[a-zA-Z_]{1,16}\d?", value)
    return bool(is_word) or type(value) in (bool, int, float)


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """The outermost class may be renamed. An argument that only one side has is passed over."""
    found = []
    for path in {**before, **after}:
        old, new = (side.get(path, {"type": "nothing"}) for side in (before, after))
        for name in old.keys() & new.keys() - ({"type"} if not path else set()):
            if old[name] != new[name]:
                place = path if name == "type" else f"{path}.{name}".lstrip(".")
                was, now = (side[name].removesuffix(".0") for side in (old, new))
                found.append(f"model.{place} was {was}, and is {now}")
    return found
