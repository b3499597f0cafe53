"""The settings for data that other machines load."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from oarlock.settings.schema.base import PositiveFloat, Seconds, Section

DEFAULT_PORT = 8815
TOKEN_VARIABLE = "OARLOCK_READER_TOKEN"
_ADDRESS = re.compile(r"(\w[\w.-]*|\[[0-9a-fA-F:.]+\])(?::(\d{1,5}))?", re.ASCII)


def _listed(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _with_port(text: str) -> str:
    found = _ADDRESS.fullmatch(text)
    if not found or found[1].isdecimal() or not 0 < int(found[2] or DEFAULT_PORT) < 2**16:
        raise ValueError(
            f"it should be like node7:{DEFAULT_PORT}, 10.0.0.7:{DEFAULT_PORT} or [::1]:{DEFAULT_PORT}"
        )
    return f"{found[1]}:{int(found[2] or DEFAULT_PORT)}"


Address = Annotated[str, AfterValidator(_with_port)]


class ReadersConfig(Section):
    addresses: Annotated[list[Address], BeforeValidator(_listed), Field(min_length=1)]
    """Each reader's `host:port`. `data.readers: [ADDRESS, ...]` is short for it."""
    timeout: Annotated[PositiveFloat, Field(le=10**6)] = 30
    """Seconds that a reader has for a micro-batch, before another is asked."""
    patience: Seconds = 300
    """Seconds without an answer from any reader, after which the run fails."""
    certificate: str | None = None
    """Turns on TLS. A PEM file with the readers' certificate, or that of its authority."""
