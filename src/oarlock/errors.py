"""Errors whose message is the whole story, so that the command line shows no traceback."""

import difflib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from oarlock.secrets import redact


class OarlockError(Exception):
    """The run cannot go on, for a cause that the message names."""

    exit_status = 1

    def __init__(self, *parts: object) -> None:
        super().__init__(*redact(parts))


class InputError(OarlockError):
    """The settings, or a file or object that they name, are wrong."""

    exit_status = 2


class Diverged(OarlockError):
    """The gradients stay unusable, and would again after a restart."""


class Stopped(SystemExit):
    """A signal has stopped the run, and its last step is saved."""

    def __init__(self, signal: int) -> None:
        super().__init__(128 + signal)


class Disagreement(InputError):
    """Ranks differ in their settings, code or data."""

    def __init__(self, message: str, ranks: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.ranks = ranks
        """Those that differ from the first."""


class LayoutMismatch(InputError):
    """On this layout, the model would not compute what it does in one process."""

    def __init__(self, message: str, module: str = "the model") -> None:
        super().__init__(message)
        self.module = module


def is_users_code(file: str) -> bool:
    """Whether a frame's file is neither Oarlock's, nor Python's, nor an installed library's."""
    others = (Path(__file__).parent, Path(os.__file__).parent)
    path = Path(file)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return not (file.startswith("<") or is_installed or any(map(path.is_relative_to, others)))


def closest_name(name: object, known: Iterable[str], cutoff: float = 0.55) -> str | None:
    """The known name that is most like it, if any is like it."""
    by_lower_case = {known_name.lower(): known_name for known_name in known}
    found = difflib.get_close_matches(str(name).lower(), by_lower_case, 1, cutoff)
    return by_lower_case[found[0]] if found else None


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the known names, or lists them."""
    names = list(dict.fromkeys(known))
    if found := closest_name(name, names):
        return f"Did you mean '{found}'?"
    return f"Choose from: {join_names(names, most=30)}." if names else "There are none."


def describe_validation_error(key: str, value: object, finding: Mapping[str, Any]) -> str:
    """One of pydantic's findings, in words."""
    reason = finding["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{key}: {short_repr(value)} is not allowed: {reason}."


def first_line(error: BaseException) -> str:
    """What a library's error says, without the advice that follows, or else its kind."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def short_repr(value: object) -> str:
    return text if len(text := redact(repr(value))) <= 100 else f"{text[:60]}...{text[-30:]}"


def join_names(names: Iterable[object], most: int = 6) -> str:
    items = [str(name) for name in names]
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more
