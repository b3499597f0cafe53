"""The settings for readers, which are processes on other machines that load a job's data."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from oarlock.settings.schema.base import PositiveFloat, Seconds, Section

DEFAULT_PORT = 8815
# The environment variable that holds the secret which trainers and readers share.
TOKEN_VARIABLE = "OARLOCK_READER_TOKEN"
_ADDRESS = re.compile(r"(\w[\w.-]*|\[[0-9a-fA-F:.]+\])(?::(\d{1,5}))?", re.ASCII)


def _split_addresses(value: object) -> object:
    """Lets one text hold several addresses, with commas or spaces between them."""
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _normalize_address(text: str) -> str:
    """Returns an address as `host:port`, with the default port if it has none."""
    match = _ADDRESS.fullmatch(text)
    if match:
        host = match[1]
        port = int(match[2] or DEFAULT_PORT)
        if not host.isdecimal() and 0 < port < 2**16:
            return f"{host}:{port}"
    raise ValueError(
        f"it should be like node7:{DEFAULT_PORT}, 10.0.0.7:{DEFAULT_PORT} or [::1]:{DEFAULT_PORT}"
    )


Address = Annotated[str, AfterValidator(_normalize_address)]


class ReadersConfig(Section):
    """The `data.readers` section: the readers' addresses, and how long to wait for them."""

    addresses: Annotated[list[Address], BeforeValidator(_split_addresses), Field(min_length=1)]
    """Each reader's `host:port`. `data.readers: [ADDRESS, ...]` is a short form of this."""
    timeout: Annotated[PositiveFloat, Field(le=10**6)] = 30
    """Seconds that a reader has for a micro-batch, before another is asked."""
    patience: Seconds = 300
    """Seconds without an answer from any reader, after which the run fails."""
    certificate: str | None = None
    """A PEM file with the readers' certificate, or their authority's. It turns on TLS."""
