"""The `type=` functions for argparse, which turn the text after a flag into its value.

Each raises `ArgumentTypeError` with a message that says what the text should have been.
"""

import os
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

from oarlock.errors import InputError
from oarlock.planner.hardware import parse_amount
from oarlock.settings.limits import MAX_COUNT, MAX_PROCESSES
from oarlock.settings.paths import check_reachable


def int_between(minimum: int, maximum: int = MAX_COUNT) -> Callable[[str], int]:
    """Returns a parser for a whole number from `minimum` to `maximum`, both included."""

    def whole_number(text: str) -> int:
        # `int` refuses thousands of digits, and the first 30 are enough to compare with the bounds.
        if not text.isdecimal() or int(text[:30]) < minimum:
            raise ArgumentTypeError(f"'{text}' is not a whole number of {minimum} or more")
        if int(text[:30]) > maximum:
            raise ArgumentTypeError(f"{text} is too large: the limit is {maximum:,}")
        return int(text)

    return whole_number


positive_int = int_between(1)
process_count = int_between(1, MAX_PROCESSES)


def step_choice(text: str) -> int | str:
    """Parses the choice of a checkpoint: its step, `best` or `last`."""
    if text in ("last", "best"):
        return text
    if not text.isdecimal():
        raise ArgumentTypeError(f"'{text}' is not the number of a step, 'best' or 'last'")
    return int_between(0)(text)


def fraction(text: str) -> float:
    """Parses a number above 0 and up to 1, such as `0.4` or `40%`."""
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        value = 0
    if not 1e-6 <= value <= 1:
        raise ArgumentTypeError(f"'{text}' is not a share, such as 0.4 or 40%")
    return value


def amount_with_unit(unit: str, example: str) -> Callable[[str], float]:
    """Returns a parser for an amount such as `80GiB`, which gives it as a number of `unit`."""

    def amount(text: str) -> float:
        try:
            value = parse_amount(text, unit)
        except ValueError:
            value = 0
        if not 1 <= value < 1e30:
            raise ArgumentTypeError(f"'{text}' is not an amount with a unit, such as {example}")
        return value

    return amount


def utf8_text(text: str) -> str:
    """Returns an argument as valid Unicode, whatever the locale.

    Bytes that the locale cannot decode reach Python as lone surrogates. They are read as UTF-8.
    """
    try:
        return text.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise ArgumentTypeError(f"{text!a} is not text in UTF-8") from None


def path_or_url(text: str) -> str:
    """Checks a path or a URL, and expands a `~`, which the shell leaves alone in `--to=~/file`."""
    try:
        check_reachable(text)
    except InputError as error:
        raise ArgumentTypeError(str(error).removesuffix(".")) from None
    return os.path.expanduser(text)  # noqa: PTH111


def local_path(text: str) -> Path:
    """Parses a path on this host, which need not exist."""
    if "://" in text:
        raise ArgumentTypeError(f"'{text}' is a URL, and only a path of this host will do")
    return Path(path_or_url(text))


def existing_file(text: str) -> Path:
    """Parses the path of a file that exists on this host."""
    file = local_path(text)
    if not file.is_file():
        raise ArgumentTypeError(f"'{text}' is not a file")
    return file
