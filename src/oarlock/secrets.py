"""Keeps secrets from the environment out of everything that Oarlock writes or prints.

Two kinds of variable are hidden. If the settings refer to a variable, as `${oc.env:NAME}`, its
value is shown as that reference. The value of any other variable is shown as `<NAME>` if it looks
like a secret, because of its name or because it holds a URL with a password.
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
_NUMBER_OR_KEYWORD = re.compile(r"[-+]?[\d._]+(e[-+]?\d+)?|true|false|null", re.IGNORECASE)
_REFERENCE = re.compile(r"\$\{oc\.env:([\w.-]+)\}")

DISTINCT_LENGTH = 8
"""A value at least this long is unlikely to occur by chance, so it is replaced anywhere."""
# A value shorter than `DISTINCT_LENGTH` is replaced only as a whole word, and a value shorter than
# `_MIN_WORD_LENGTH` is never replaced.
_MIN_WORD_LENGTH = 4

# Maps each variable that the settings refer to, to the `parts` of `register_reference`.
_referenced_variables: dict[str, set[str]] = {}


def env_reference(name: str) -> str:
    """Returns the text by which settings refer to an environment variable."""
    return f"${{oc.env:{name}}}"


def register_reference(name: str, parts: Iterable[str] = ()) -> None:
    """Hides the value of the variable `name` from here on.

    `parts` are substrings of that value which the settings use on their own, such as the items of a
    list that was parsed from it. Each of them is hidden too.
    """
    _referenced_variables.setdefault(name, set()).update(parts)


def secrets_in_environment() -> dict[str, str]:
    """Returns the values that look like secrets, by the names of their variables."""
    names = tuple(getattr(os, "environb", os.environ))  # Listing bytes saves decoding them.
    values = {name: os.environ.get(name, "").strip() for name in _secret_names(names)}
    return {name: value for name, value in values.items() if _may_be_a_secret(value)}


@functools.lru_cache(maxsize=1)
def _secret_names(names: tuple[bytes | str, ...]) -> list[str]:
    """Returns the variables that are named like a secret, or that hold a URL with a password.

    The result is cached, because each line of the log needs it and the names seldom change.
    """
    return [
        name
        for name in map(os.fsdecode, names)
        if _SECRET_NAME.search(name) or _PASSWORD_IN_A_URL.search(os.environ.get(name, ""))
    ]


def _may_be_a_secret(value: str) -> bool:
    """Returns False for a short value, a file's path, or a tokenizer's token such as `<pad>`."""
    is_a_file = value.startswith("/") and os.path.lexists(value)
    is_a_special_token = value.startswith("<") and value.endswith(">")
    return len(value) >= DISTINCT_LENGTH and not is_a_file and not is_a_special_token


def placeholders(least: int = _MIN_WORD_LENGTH) -> dict[str, str]:
    """Maps each text to hide, of at least `least` characters, to the text that replaces it."""
    by_value = {value: f"<{name}>" for name, value in secrets_in_environment().items()}
    hidden: dict[str, str] = {}
    for name, parts in list(_referenced_variables.items()):
        value = os.environ.get(name, "").strip()
        # A number or a flag is an ordinary setting, unless its variable is named like a secret.
        if _SECRET_NAME.search(name) or not _NUMBER_OR_KEYWORD.fullmatch(value):
            by_value[value] = env_reference(name)
            hidden |= {part: f"<part of {name}>" for part in parts if part in value}
    for value, placeholder in by_value.items():
        hidden |= dict.fromkeys(_PASSWORD_IN_A_URL.findall(value), "<password>")
        # The value may also appear escaped, in JSON or in a `repr`.
        spellings = (json.dumps(value)[1:-1], repr(value)[1:-1], value)
        hidden |= dict.fromkeys(spellings, placeholder)
    return {text: placeholder for text, placeholder in hidden.items() if len(text) >= least}


def redact(value: Any, hidden: dict[str, str] | None = None) -> Any:
    """Replaces the secrets in text, in bytes, or in the values of nested dicts and lists.

    Tuples come back as lists, and any other object as it is. `hidden` defaults to `placeholders()`.
    """
    if hidden is None:
        hidden = placeholders()
    if isinstance(value, dict):
        return {name: redact(item, hidden) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item, hidden) for item in value]
    if hidden and isinstance(value, bytes):
        return os.fsencode(redact(os.fsdecode(value), hidden))
    if hidden and isinstance(value, str):
        return replace_texts(value, hidden)
    return value


def replace_texts(text: str, replacements: dict[str, str], words: int = DISTINCT_LENGTH) -> str:
    """Makes all replacements in one pass, longest first, and leaves `${oc.env:NAME}` alone.

    A key of `replacements` with fewer than `words` characters is replaced only where it is a whole
    word.
    """
    patterns = [_REFERENCE.pattern]
    for old in sorted(filter(None, replacements), key=len, reverse=True):
        if len(old) >= words:
            patterns.append(re.escape(old))
        else:
            patterns.append(rf"(?<![^\W_]){re.escape(old)}(?![^\W_])")
    return re.sub("|".join(patterns), lambda match: replacements.get(match[0], match[0]), text)


def with_references(path: str) -> str:
    """Replaces the secrets in a path or a URL with references, so that it can be stored.

    `resolve_references` turns the result back.
    """
    references = {}
    for name in (*secrets_in_environment(), *_referenced_variables):
        value = os.environ.get(name, "")
        if len(value) >= DISTINCT_LENGTH:
            references[value] = env_reference(name)
    return replace_texts(path, references)


def resolve_references(text: str) -> str:
    """Replaces each `${oc.env:NAME}` with the variable's value, if the variable is set."""
    return _REFERENCE.sub(lambda match: os.environ.get(match[1], match[0]), text)
