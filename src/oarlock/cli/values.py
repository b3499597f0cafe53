"""Turns the word after a flag into its value, or says what it should be."""

import os
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

from oarlock.errors import InputError
from oarlock.planner.hardware import parse_amount
from oarlock.settings.limits import MAX_COUNT, MAX_PROCESSES
from oarlock.settings.paths import check_reachable


def between(least: int, most: int = MAX_COUNT) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text[:30]) < least:
            raise ArgumentTypeError(f"'{text}' is not a whole number of {least} or more")
        if int(text[:30]) > most:
            raise ArgumentTypeError(f"{text} is too large: the limit is {most:,}")
        return int(text)

    return whole_number


positive = between(1)
processes = between(1, MAX_PROCESSES)


def step(text: str) -> int | str:
    if not text.isdecimal() and text not in ("last", "best"):
        raise ArgumentTypeError(f"'{text}' is not the number of a step, 'best' or 'last'")
    return between(0)(text) if text.isdecimal() else text


def share(text: str) -> float:
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        value = 0
    if not 1e-6 <= value <= 1:
        raise ArgumentTypeError(f"'{text}' is not a share, such as 0.4 or 40%")
    return value


def amount(unit: str, example: str) -> Callable[[str], float]:
    def with_unit(text: str) -> float:
        try:
            value = parse_amount(text, unit)
        except ValueError:
            value = 0
        if not 1 <= value < 1e30:
            raise ArgumentTypeError(f"'{text}' is not an amount with a unit, such as {example}")
        return value

    return with_unit


def utf8(text: str) -> str:
    """Bytes that the locale cannot read reach Python as lone surrogates."""
    try:
        return text.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise ArgumentTypeError(f"{text!a} is not text in UTF-8") from None


def location(text: str) -> str:
    """A path or a URL. The shell leaves the `~` of `--to=~/file` as it is."""
    try:
        check_reachable(text)
    except InputError as error:
        raise ArgumentTypeError(str(error).removesuffix(".")) from None
    return os.path.expanduser(text)  # noqa: PTH111


def path(text: str) -> Path:
    if "://" in text:
        raise ArgumentTypeError(f"'{text}' is a URL, and only a path of this host will do")
    return Path(location(text))


def existing_file(text: str) -> Path:
    if not (file := path(text)).is_file():
        raise ArgumentTypeError(f"'{text}' is not a file")
    return file
