"""Numbers and text, as the page spells them."""

import math
import re
from datetime import UTC, datetime
from typing import Any

from oarlock.secrets import redact

# Other tokens and keys, such as `eos_token` and `text_key`, are about the data.
_NAMED_SECRET = (
    r"(?:(?<![\w-])token|(?:hf|hub|auth|access|api|session|bearer)[_-]?token"
    r"|(?:api|access|secret|private|openai|wandb)[_-]?key"
    r"|secret|password|passwd|credentials?|authorization)"
)
_SECRET_KEY = re.compile(rf"{_NAMED_SECRET}$", re.IGNORECASE)
_SECRET_VALUE = re.compile(
    rf"(://)[^/@\s]+(?=@)|((?:{_NAMED_SECRET}|-token|signature|\bsig)[\"']?(?:=|: )"
    rf"|--(?:[\w-]*?{_NAMED_SECRET}|token)\s+(?!-)|\bBearer )(?:Bearer )?[^\s&,}}]+",
    re.IGNORECASE,
)
HIDDEN = "(hidden)"


def hide_secrets(text: str, key: str = "") -> str:
    """Reports are passed around. Settings may have taken a key from the environment."""
    if _SECRET_KEY.search(key):
        return HIDDEN
    return _SECRET_VALUE.sub(rf"\1\2{HIDDEN}", redact(text))


def number(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if isinstance(value, int):
        return f"{value:,}"
    if not math.isfinite(value):
        return "not finite"
    is_whole = abs(value) < 1e12 and (abs(value) >= 999.95 or value.is_integer())
    return f"{value:,.0f}" if is_whole else f"{value:#.4g}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'s' * (amount != 1)}"


def format_duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"
    if round(seconds) < 3600:
        return "{} min {} s".format(*divmod(round(seconds), 60))
    if round(seconds / 60) < 48 * 60:
        return "{} h {} min".format(*divmod(round(seconds / 60), 60))
    return "{} d {} h".format(*divmod(round(seconds / 3600), 24))


def moment(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC"


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}… ({len(text) - most:,} more characters)"
