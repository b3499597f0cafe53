"""What trainers and readers say to each other.

The Flight action `instance` gives the name of this start of the reader, which the `signatures` of
all else need. The action `greet` gives a `Greeting`, as JSON. `do_get` takes a `Request`, as JSON,
and gives a column of bytes, in which `wire` has put an outcome and its content.
"""

import os
import stat
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from oarlock.data.remote.identity import Identity
from oarlock.errors import InputError
from oarlock.extras import import_extra

GREET = "greet"
INSTANCE = "instance"
_MOST_PEM_BYTES = 4 << 20

Outcome = Literal[
    "done",
    "busy",  # No worker was free for a quarter of the time.
    "lost",  # The reader cannot serve this trainer for now.
    "died",  # The worker's process did.
    "refused",  # The rest are errors in the data: an InputError, an OSError and any other.
    "unreadable",
    "raised",
]


class Outline(BaseModel):
    size: int
    parts: list[int]
    fingerprint: dict[str, Any]


class Greeting(BaseModel):
    identity: Identity
    datasets: dict[str, Outline]
    workers: Annotated[int, Field(gt=0)]
    instance: str
    """New at each start, so that a trainer notices another reader at the same address."""


class Request(BaseModel):
    want: Literal["batch", "facts", "outlines"]
    key: str = ""
    start: Annotated[int, Field(ge=0)] = 0
    size: Annotated[int, Field(ge=0, le=2**26)] = 0
    with_digests: bool = False
    facts: list[str] = []
    instance: str = ""
    seconds: Annotated[float, Field(gt=0, le=10**6)] = 10**6

    def __str__(self) -> str:
        if self.want != "batch":
            return f"the data's {self.want}"
        return f"positions {self.start} to {self.start + self.size - 1} of {self.key}"


def flight_library() -> Any:
    # gRPC would log each failed connection, and the errors here say what it does.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    return import_extra("pyarrow.flight", "readers", "A reader")


def pem_content(path: Path) -> bytes:
    """TLS libraries would open it again, wait for a pipe, and read a file of any size."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MOST_PEM_BYTES:
            raise InputError(f"{path} is not a PEM file of 4 MiB or less.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
