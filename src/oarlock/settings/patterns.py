"""Patterns over module and parameter paths: `*` stays within one part, `**` spans any number."""

import functools
import re
from collections.abc import Iterable, Sequence

from oarlock.errors import InputError, suggest


@functools.cache
def _compiled(pattern: str, below: bool) -> re.Pattern[str]:
    # Repeated wildcards mean no more than one, but would take exponential time.
    names = re.sub(r"(?<![^.])(\*\*\.)+(?=\*\*(\.|$))", "", pattern).split(".")
    parts = [
        r"(?:[^.]+\.)*" if name == "**" else re.sub(r"(\\\*)+", "[^.]*", re.escape(name)) + r"\."
        for name in names
    ]
    return re.compile("".join(parts) + (".*" if below else ""))


def matches(pattern: str, path: str, below: bool = False) -> bool:
    """With `below`, a pattern that names a module also matches everything inside it."""
    return _compiled(pattern, below).fullmatch(path + ".") is not None


def wildcard_indices(path: str) -> str:
    """`blocks.3.up` as `blocks.*.up`."""
    return ".".join("*" if part.isdigit() else part for part in path.split("."))


def select(
    patterns: Sequence[str], paths: Iterable[str], key: str, below: bool = False
) -> list[str]:
    """The matching paths, in the patterns' order. A pattern that matches nothing is an error."""
    paths = list(paths)
    selected: list[str] = []
    for pattern in patterns:
        found = [path for path in paths if matches(pattern, path, below)]
        if not found:
            anywhere = "**." + pattern.removeprefix("*.")
            if any(matches(anywhere, path, below) for path in paths):
                hint = f"'*' stands for one part of a path. Did you mean '{anywhere}'?"
            else:
                hint = suggest(pattern, map(wildcard_indices, paths))
            raise InputError(f"{key}: '{pattern}' matches nothing in the model. {hint}")
        selected += found
    return list(dict.fromkeys(selected))
