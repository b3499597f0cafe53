"""Keeps the keys that are in the environment out of all that a run writes."""

import functools
import os
import re
from typing import Any

_SECRET_NAME = re.compile(r"(^|_)((API)?KEY|TOKEN|SECRET|PASSWORD|PASSWD)$", re.IGNORECASE)
# Shorter values, such as "true", are in ordinary text too.
_LEAST_LENGTH = 10


def keys_in_environment() -> dict[str, str]:
    """By the names of their variables."""
    names = tuple(getattr(os, "environb", os.environ))  # Bytes need no decoding.
    values = {name: os.environ.get(name, "").strip() for name in _secret_among(names)}
    return {name: value for name, value in values.items() if _may_be_a_key(value)}


@functools.lru_cache(maxsize=1)
def _secret_among(names: tuple[bytes | str, ...]) -> list[str]:
    """Each line of the log asks, and the names seldom change."""
    return list(filter(_SECRET_NAME.search, map(os.fsdecode, names)))


def _may_be_a_key(value: str) -> bool:
    is_a_file = value.startswith("/") and os.path.lexists(value)
    is_a_special_token = value.startswith("<") and value.endswith(">")
    return len(value) >= _LEAST_LENGTH and not is_a_file and not is_a_special_token


def redacted(value: Any, keys: dict[str, str] | None = None) -> Any:
    """Text, bytes or plain data, with `<NAME>` in place of the key in the variable `NAME`."""
    keys = keys_in_environment() if keys is None else keys
    if isinstance(value, dict):
        return {name: redacted(item, keys) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redacted(item, keys) for item in value]
    for name, key in sorted(keys.items(), key=lambda entry: -len(entry[1])):
        if isinstance(value, str):
            value = value.replace(key, f"<{name}>")
        elif isinstance(value, bytes):
            value = value.replace(os.fsencode(key), os.fsencode(f"<{name}>"))
    return value
