"""Formats numbers, times and text for the report, and hides secrets in them."""

import math
import re
from datetime import UTC, datetime

from oarlock.secrets import redact

# Matches the names of secrets. It does not match every name with "token" or "key" in it, because
# names such as `eos_token` and `text_key` describe the data.
_SECRET_NAME = (
    r"(?:(?<![\w-])token|(?:hf|hub|auth|access|api|session|bearer)[_-]?token"
    r"|(?:api|access|secret|private|openai|wandb)[_-]?key"
    r"|secret|password|passwd|credentials?|authorization)"
)
_SECRET_KEY = re.compile(rf"{_SECRET_NAME}$", re.IGNORECASE)
# Matches the credentials in a URL, and the value after `NAME=`, `NAME: `, `--NAME ` or `Bearer `.
# The two groups hold the text before the secret, which is kept.
_SECRET_VALUE = re.compile(
    rf"(://)[^/@\s]+(?=@)|((?:{_SECRET_NAME}|-token|signature|\bsig)[\"']?(?:=|: )"
    rf"|--(?:[\w-]*?{_SECRET_NAME}|token)\s+(?!-)|\bBearer )(?:Bearer )?[^\s&,}}]+",
    re.IGNORECASE,
)
HIDDEN = "(hidden)"


def hide_secrets(text: str, key: str = "") -> str:
    """Returns `text` with everything that looks like a secret replaced by a placeholder.

    If `text` is the value of a setting, pass the setting's name as `key`. For a name such as
    `api_key`, the whole text is hidden. Reports get passed around, and settings may have taken an
    API key from the environment.
    """
    if _SECRET_KEY.search(key):
        return HIDDEN
    return _SECRET_VALUE.sub(rf"\1\2{HIDDEN}", redact(text))


def format_number(value: object) -> str:
    """Formats a number as `12,345` or with four significant digits, and anything else by `str`."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if isinstance(value, int):
        return f"{value:,}"
    if not math.isfinite(value):
        return "not finite"
    needs_no_decimals = abs(value) < 1e12 and (abs(value) >= 999.95 or value.is_integer())
    return f"{value:,.0f}" if needs_no_decimals else f"{value:#.4g}"


def format_count(count: int, noun: str) -> str:
    """Formats a count with its noun, as in `1 restart` and `2 restarts`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_duration(seconds: float) -> str:
    """Formats a duration in at most two units, as in `250 ms`, `1.5 s` and `3 h 20 min`."""
    if seconds < 59.95:
        return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"
    if round(seconds) < 3600:
        return "{} min {} s".format(*divmod(round(seconds), 60))
    if round(seconds / 60) < 48 * 60:
        return "{} h {} min".format(*divmod(round(seconds / 60), 60))
    return "{} d {} h".format(*divmod(round(seconds / 3600), 24))


def format_timestamp(timestamp: float) -> str:
    """Formats a Unix time as a date and a time in UTC."""
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M:%S} UTC"


def truncate(text: str, max_length: int) -> str:
    """Cuts a text after `max_length` characters, and says how many were left out."""
    if len(text) <= max_length:
        return text
    return f"{text[:max_length]}… ({len(text) - max_length:,} more characters)"
