"""Errors whose message is the whole story, so that the command line shows no traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class OarlockError(Exception):
    """The run cannot go on, for a cause that the message names."""

    exit_status = 1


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


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the known names, or lists them."""
    names = list(dict.fromkeys(known))
    by_lower_case = {known_name.lower(): known_name for known_name in names}
    if nearest := difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.55):
        return f"Did you mean '{by_lower_case[nearest[0]]}'?"
    return f"Choose from: {listing(names, most=30)}." if names else "There are none."


def listing(names: Iterable[object], most: int = 6) -> str:
    items = [str(name) for name in names]
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the '{extra}' extra ({error}). "
            f'In Oarlock\'s folder, run: pip install ".[{extra}]"'
        ) from error
