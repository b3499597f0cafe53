"""What trainers and readers say to each other.

The Flight action `instance` gives the name of this start of the reader, which the `signatures` of
all else need. The action `greet` gives a `Greeting`, as JSON. `do_get` takes a `Request`, as JSON,
and gives a column of bytes, in which `wire` has put an outcome and its content.

Proves to a reader that a trainer has the token, without sending it or anything reusable.

A signed message is a line with the reader's instance, a session, a count and an HMAC, and then the
content. The HMAC covers all the rest, and a reader takes each count of a session once.
"""

import hashlib
import hmac
import itertools
import os
import stat
import threading
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from oarlock.errors import InputError
from oarlock.extras import import_extra
from oarlock.readers.identity import DataIdentity
from oarlock.settings.schema.readers import TOKEN_VARIABLE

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


class DatasetInfo(BaseModel):
    size: int
    parts: list[int]
    fingerprint: dict[str, Any]


class ReaderInfo(BaseModel):
    identity: DataIdentity
    datasets: dict[str, DatasetInfo]
    workers: Annotated[int, Field(gt=0)]
    instance: str
    """New at each start, so that a trainer notices another reader at the same address."""


class ReaderRequest(BaseModel):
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


# A trainer's threads may overtake each other by fewer requests than this.
_WINDOW = 4096


def token() -> bytes:
    return os.fsencode(os.environ.get(TOKEN_VARIABLE, "").strip())


def _key(instance: str) -> bytes:
    """It is slow to derive, so that overheard requests are little help in guessing the token."""
    return hashlib.scrypt(token(), salt=instance.encode(), n=2**14, r=8, p=1)


def _signature(key: bytes, head: bytes, content: bytes) -> bytes:
    return hmac.new(key, head + b"\n" + content, "sha256").hexdigest().encode()


class Signer:
    def __init__(self, instance: str) -> None:
        self._key = _key(instance) if token() else b""
        self._names = f"{instance} {uuid.uuid4().hex}"
        self._counts = itertools.count()

    def signed(self, content: bytes) -> bytes:
        head = f"{self._names} {next(self._counts)}".encode()
        return b"%s %s\n%s" % (head, _signature(self._key, head, content), content)


class Restarted(Exception):
    """The message was signed for another start of the reader."""


class Verifier:
    """A reader without a token takes every message."""

    def __init__(self, instance: str) -> None:
        self._instance = instance.encode()
        self._key = _key(instance) if token() else None
        self._seen: dict[bytes, tuple[int, set[int]]] = {}
        self._lock = threading.Lock()

    def content_of(self, message: bytes) -> bytes | None:
        """Returns None unless the message has the token's signature, and is new."""
        line, _, content = message.partition(b"\n")
        if self._key is None:
            return content
        if len(words := line.split(b" ")) != 4:
            return None
        instance, session, count, signature = words
        if instance != self._instance:
            raise Restarted
        is_signed = hmac.compare_digest(signature, _signature(self._key, line[:-65], content))
        return content if is_signed and self._is_new(session, int(count)) else None

    def _is_new(self, session: bytes, count: int) -> bool:
        with self._lock:
            floor, seen = self._seen.get(session, (0, set()))
            if count < floor or count in seen:
                return False
            seen.add(count)
            if len(seen) > 2 * _WINDOW:
                floor = max(seen) - _WINDOW
                seen = {number for number in seen if number >= floor}
            self._seen[session] = floor, seen
            return True
