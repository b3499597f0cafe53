"""Plain data of mappings and lists, in which a key's parts lead to a value."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

Key = tuple[str, ...]

# No value at all, which null is not.
ABSENT: Any = object()
SCALARS = (bool, int, float, str, type(None))
# From Python, a list at one of these is a dataset, whose samples are left alone.
DATASETS = ("data.train", "data.validation", "data.predict")


class Assignment(NamedTuple):
    key: Key
    value: Any
    base: Path
    """The folder that its relative paths start from."""


def within(value: Any, key: Key) -> Any:
    for name in key:
        if isinstance(value, list):
            value = {str(number): item for number, item in enumerate(value)}
        value = value.get(name, ABSENT) if isinstance(value, Mapping) else ABSENT
    return value


def nested(key: Key, value: Any) -> Any:
    return {key[0]: nested(key[1:], value)} if key else value


def overlaps(one: Sequence[str], other: Sequence[str]) -> bool:
    """Whether they are the same, or one is inside the other."""
    return one[: len(other)] == other[: len(one)]


def merged(old: Any, new: Any) -> Any:
    """Mappings merge key by key, and one with numbers for keys goes into a list."""
    if not isinstance(new, dict):
        return new
    if isinstance(old, list) and new and all(str(name).isdecimal() for name in new):
        return [merged(item, new[str(n)]) if str(n) in new else item for n, item in enumerate(old)]
    old = old if isinstance(old, dict) else {}
    return old | {name: merged(old.get(name), item) for name, item in new.items()}


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def leaves(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Yields each with its key, in which a list's items have numbers."""
    if type(value) in (dict, list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*key, str(name)))
    else:
        yield key, value


def map_leaves(value: Any, change: Callable[[Any], Any], key: str = "") -> Any:
    if type(value) is dict:
        return {n: map_leaves(v, change, f"{key}.{n}".lstrip(".")) for n, v in value.items()}
    if type(value) is list and key not in DATASETS:
        return [map_leaves(item, change, key) for item in value]
    return change(value)
