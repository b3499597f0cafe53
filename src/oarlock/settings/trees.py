"""Helpers for settings as plain data: trees of dicts and lists with values at their leaves.

A `Key` is a path through such a tree, so `log.trackers.0` is `("log", "trackers", "0")`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

Key = tuple[str, ...]

# Marks a key that has no value at all. None cannot, because `null` is a value.
ABSENT = object()
SCALAR_TYPES = (bool, int, float, str, type(None))
# A list that Python code gives for one of these keys is a dataset, whose samples are left alone.
DATASET_KEYS = ("data.train", "data.validation", "data.predict")


class Assignment(NamedTuple):
    """One `key = value` from a file, a keyword argument or an override."""

    key: Key
    value: Any
    base: Path
    """The folder against which relative paths in the value are resolved."""


def value_at(tree: object, key: Key) -> Any:
    """Returns the value at `key`, or `ABSENT` if the tree has none."""
    for name in key:
        if isinstance(tree, list):
            tree = {str(index): item for index, item in enumerate(tree)}
        tree = tree.get(name, ABSENT) if isinstance(tree, Mapping) else ABSENT
    return tree


def nest(key: Key, value: object) -> Any:
    """Returns a tree that has `value` at `key`: `nest(("a", "b"), 1)` is `{"a": {"b": 1}}`."""
    return {key[0]: nest(key[1:], value)} if key else value


def keys_overlap(one: Sequence[str], other: Sequence[str]) -> bool:
    """Returns whether two keys are equal, or one is a prefix of the other."""
    return one[: len(other)] == other[: len(one)]


def merge_trees(old: object, new: object) -> Any:
    """Returns `old` updated with `new`, and changes neither.

    Dicts merge key by key, and a dict whose keys are all numbers updates those items of a list.
    Any other new value replaces the old one.
    """
    if not isinstance(new, dict):
        return new
    if isinstance(old, list) and new and all(str(name).isdecimal() for name in new):
        return [
            merge_trees(item, new[str(index)]) if str(index) in new else item
            for index, item in enumerate(old)
        ]
    kept = old if isinstance(old, dict) else {}
    return kept | {name: merge_trees(kept.get(name), item) for name, item in new.items()}


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested dicts as one dict with dotted keys. Lists and empty dicts stay whole."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def iter_leaves(tree: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Yields the key and the value of every leaf. A list's items are keyed by their index."""
    if type(tree) not in (dict, list):
        yield key, tree
        return
    children = tree.items() if isinstance(tree, dict) else enumerate(tree)
    for name, child in children:
        yield from iter_leaves(child, (*key, str(name)))


def map_leaves(tree: object, function: Callable[[Any], Any], key: str = "") -> Any:
    """Returns a copy of the tree with `function` applied to every leaf.

    A list at one of the `DATASET_KEYS` counts as one leaf.
    """
    if type(tree) is dict:
        return {
            name: map_leaves(child, function, f"{key}.{name}".lstrip("."))
            for name, child in tree.items()
        }
    if type(tree) is list and key not in DATASET_KEYS:
        return [map_leaves(child, function, key) for child in tree]
    return function(tree)
