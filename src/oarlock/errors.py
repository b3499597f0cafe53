"""Oarlock's exceptions, and helpers for writing their messages.

The message of an `OarlockError` gives the cause and the fix, so the command line prints it with no
traceback. Any other exception is taken for a bug, in Oarlock or in the user's code.
"""

import difflib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from oarlock.secrets import redact


class OarlockError(Exception):
    """The run cannot go on, for a cause that the message names.

    Secrets from the environment are removed from the message. The command line exits with the
    class's `exit_status`.
    """

    exit_status = 1

    def __init__(self, *parts: object) -> None:
        super().__init__(*redact(parts))


class InputError(OarlockError):
    """The settings, or a file or object that they name, are wrong."""

    exit_status = 2


class Diverged(OarlockError):
    """Training has diverged: the gradients stay unusable, and a restart would not help."""


class Stopped(SystemExit):
    """A signal has stopped the run, and its last step is saved. The exit status is 128 + signal."""

    def __init__(self, signal: int) -> None:
        super().__init__(128 + signal)


class Disagreement(InputError):
    """The ranks differ in their settings, code or data.

    Attributes:
        ranks: The ranks that differ from rank 0.
    """

    def __init__(self, message: str, ranks: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.ranks = ranks


class LayoutMismatch(InputError):
    """On this layout, the model would not compute what it does in one process.

    Attributes:
        module: Names the module at fault.
    """

    def __init__(self, message: str, module: str = "the model") -> None:
        super().__init__(message)
        self.module = module


def is_users_code(file: str) -> bool:
    """Returns whether a source file lies outside Oarlock, Python and the installed libraries."""
    if file.startswith("<"):  # It is no file, as with "<string>" or "<frozen runpy>".
        return False
    path = Path(file)
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        return False
    oarlock_folder = Path(__file__).parent
    standard_library = Path(os.__file__).parent
    return not path.is_relative_to(oarlock_folder) and not path.is_relative_to(standard_library)


def closest_name(name: object, known: Iterable[str], cutoff: float = 0.55) -> str | None:
    """Returns the known name that is most like `name`, ignoring case, or None if none is close."""
    by_lower_case = {known_name.lower(): known_name for known_name in known}
    matches = difflib.get_close_matches(str(name).lower(), by_lower_case, 1, cutoff)
    return by_lower_case[matches[0]] if matches else None


def suggest(name: object, known: Iterable[str]) -> str:
    """Returns a sentence that offers the closest of the known names, or else lists them."""
    names = list(dict.fromkeys(known))
    closest = closest_name(name, names)
    if closest:
        return f"Did you mean '{closest}'?"
    return f"Choose from: {join_names(names, most=30)}." if names else "There are none."


def describe_validation_error(key: str, value: object, finding: Mapping[str, Any]) -> str:
    """Returns a sentence about a setting, from one entry of a pydantic error's `errors()`."""
    reason = finding["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{key}: {short_repr(value)} is not allowed: {reason}."


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's error, or the error's type if it has no message.

    The later lines are mostly advice for those who call that library themselves.
    """
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def short_repr(value: object) -> str:
    """Returns the value's `repr` without secrets, cut in the middle if it is long."""
    text = redact(repr(value))
    return text if len(text) <= 100 else f"{text[:60]}...{text[-30:]}"


def join_names(names: Iterable[object], most: int = 6) -> str:
    """Joins the first `most` names with commas, and counts the rest, as in "a, b and 3 more"."""
    items = [str(name) for name in names]
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more
