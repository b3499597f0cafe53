"""Keeps text from the environment out of all that Oarlock writes or says.

That is the text of each variable that settings refer to, and of any other that looks like a secret.
"""

import functools
import json
import os
import re
from collections.abc import Iterable
from typing import Any

_SECRET_NAME = re.compile(
    r"(^|_)((API)?KEY|TOKEN|SECRET|PASS|PW|PIN|CREDENTIALS?)$|PASS(WORD|WD|PHRASE)$|_PWD$",
    re.IGNORECASE,
)
_PASSWORD_IN_A_URL = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
_NO_TEXT = re.compile(r"[-+]?[\d._]+(e[-+]?\d+)?|true|false|null", re.IGNORECASE)
_REFERENCE = re.compile(r"\$\{oc\.env:([\w.-]+)\}")
# Shorter values are in ordinary text too, so they are replaced only as whole words, or not at all.
DISTINCT_LENGTH = 8
_WORD_LENGTH = 4

_referred_to: dict[str, set[str]] = {}


def env_reference(name: str) -> str:
    return f"${{oc.env:{name}}}"


def register_reference(name: str, parts: Iterable[str] = ()) -> None:
    """Hides a variable's text from here on, with the `parts` that settings took out of it."""
    _referred_to.setdefault(name, set()).update(parts)


def secrets_in_environment() -> dict[str, str]:
    """Returns the values that look like secrets, by the names of their variables."""
    names = tuple(getattr(os, "environb", os.environ))  # Bytes need no decoding.
    values = {name: os.environ.get(name, "").strip() for name in _secret_among(names)}
    return {name: value for name, value in values.items() if _may_be_a_key(value)}


@functools.lru_cache(maxsize=1)
def _secret_among(names: tuple[bytes | str, ...]) -> list[str]:
    """Each line of the log asks, and the names seldom change."""
    return [
        name
        for name in map(os.fsdecode, names)
        if _SECRET_NAME.search(name) or _PASSWORD_IN_A_URL.search(os.environ.get(name, ""))
    ]


def _may_be_a_key(value: str) -> bool:
    is_a_file = value.startswith("/") and os.path.lexists(value)
    is_a_special_token = value.startswith("<") and value.endswith(">")
    return len(value) >= DISTINCT_LENGTH and not is_a_file and not is_a_special_token


def placeholders(least: int = _WORD_LENGTH) -> dict[str, str]:
    """Returns each text to hide that has at least that length, with what stands in for it."""
    whole = {value: f"<{name}>" for name, value in secrets_in_environment().items()}
    found: dict[str, str] = {}
    for name, parts in list(_referred_to.items()):
        value = os.environ.get(name, "").strip()
        if _SECRET_NAME.search(name) or not _NO_TEXT.fullmatch(value):
            whole[value] = env_reference(name)
            found |= {part: f"<part of {name}>" for part in parts if part in value}
    for value, placeholder in whole.items():
        found |= dict.fromkeys(_PASSWORD_IN_A_URL.findall(value), "<password>")
        found |= dict.fromkeys((json.dumps(value)[1:-1], repr(value)[1:-1], value), placeholder)
    return {text: placeholder for text, placeholder in found.items() if len(text) >= least}


def redact(value: Any, hidden: dict[str, str] | None = None) -> Any:
    """Returns text, bytes or plain data, with the `placeholders` in it."""
    hidden = placeholders() if hidden is None else hidden
    if isinstance(value, dict):
        return {name: redact(item, hidden) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item, hidden) for item in value]
    if hidden and isinstance(value, bytes):
        return os.fsencode(redact(os.fsdecode(value), hidden))
    return replace_texts(value, hidden) if hidden and isinstance(value, str) else value


def replace_texts(text: str, replacements: dict[str, str], words: int = DISTINCT_LENGTH) -> str:
    """Replaces in one pass, and leaves references alone. Texts below that length must be words."""
    patterns = [
        re.escape(old) if len(old) >= words else rf"(?<![^\W_]){re.escape(old)}(?![^\W_])"
        for old in sorted(filter(None, replacements), key=len, reverse=True)
    ]
    pattern = "|".join([_REFERENCE.pattern, *patterns])
    return re.sub(pattern, lambda found: replacements.get(found[0], found[0]), text)


def with_references(path: str) -> str:
    """Returns a path or a URL in a form to store, which `resolved` turns back."""
    names = (name for name in (*secrets_in_environment(), *_referred_to) if name in os.environ)
    values = {os.environ[name]: env_reference(name) for name in names}
    return replace_texts(path, {v: name for v, name in values.items() if len(v) >= DISTINCT_LENGTH})


def resolve_references(text: str) -> str:
    """Puts each variable that is set in the place of its reference."""
    return _REFERENCE.sub(lambda found: os.environ.get(found[1], found[0]), text)
