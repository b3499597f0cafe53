"""Matches the wildcard patterns with which settings select modules and parameters.

`*` matches within one part of a dotted path, and `**` matches any number of parts. So
`blocks.*.up` and `**.up` both match `blocks.3.up`, and `*.up` does not.
"""

import functools
import re
from collections.abc import Iterable, Sequence

from oarlock.errors import InputError, suggest


@functools.cache
def _compile(pattern: str, below: bool) -> re.Pattern[str]:
    """Compiles a wildcard pattern to a regular expression, to be matched against `path + "."`.

    With `below`, the expression also matches everything inside a matching module.
    """
    # Repeated wildcards match no more than one does, but would take exponential time.
    names = re.sub(r"(?<![^.])(\*\*\.)+(?=\*\*(\.|$))", "", pattern).split(".")
    expression = ""
    for name in names:
        if name == "**":
            expression += r"(?:[^.]+\.)*"
        else:
            expression += re.sub(r"(\\\*)+", "[^.]*", re.escape(name)) + r"\."
    if below:
        expression += ".*"
    return re.compile(expression)


def matches(pattern: str, path: str, below: bool = False) -> bool:
    """Returns whether the pattern matches the path.

    With `below`, a pattern that matches a module also matches everything inside that module.
    """
    return _compile(pattern, below).fullmatch(path + ".") is not None


def wildcard_indices(path: str) -> str:
    """Replaces each index in a path with `*`, so that `blocks.3.up` becomes `blocks.*.up`."""
    return ".".join("*" if part.isdigit() else part for part in path.split("."))


def select(
    patterns: Sequence[str], paths: Iterable[str], key: str, below: bool = False
) -> list[str]:
    """Returns the paths that match, in the order of the patterns and without repeats.

    A pattern that matches nothing raises an `InputError`, which names the setting `key`.
    """
    paths = list(paths)
    selected: list[str] = []
    for pattern in patterns:
        matching = [path for path in paths if matches(pattern, path, below)]
        if not matching:
            at_any_depth = "**." + pattern.removeprefix("*.")
            if any(matches(at_any_depth, path, below) for path in paths):
                hint = f"'*' stands for one part of a path. Did you mean '{at_any_depth}'?"
            else:
                hint = suggest(pattern, map(wildcard_indices, paths))
            raise InputError(f"{key}: '{pattern}' matches nothing in the model. {hint}")
        selected += matching
    return list(dict.fromkeys(selected))
