"""The messages between trainers and readers, and the signatures that authenticate them.

A reader offers three Flight calls:

- The action `instance` returns a random name, which is new each time that the reader starts.
- The action `greet` returns a `ReaderInfo` as JSON.
- `do_get` takes a `ReaderRequest` as JSON, and returns a column of bytes. In it, `oarlock.wire` has
  encoded `[outcome, error text, sample digests]` and then the content.

A trainer signs its `greet` and `do_get` calls. That proves that it has the shared token, without
sending the token or anything that could be replayed. A signed message is the line `INSTANCE SESSION
COUNT HMAC` followed by the content. `SESSION` names the connection, `COUNT` numbers its messages,
and the HMAC covers the first three words and the content. A reader accepts each count of a session
only once.
"""

import hashlib
import hmac
import itertools
import os
import stat
import threading
import uuid
from pathlib import Path
from types import ModuleType
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from oarlock.data.batch_split import BatchSplit
from oarlock.data.cutting import Cut
from oarlock.data.digest import Fingerprint
from oarlock.errors import InputError
from oarlock.extras import import_extra
from oarlock.readers.identity import DataIdentity
from oarlock.settings.schema.readers import TOKEN_VARIABLE

GREET_ACTION = "greet"
INSTANCE_ACTION = "instance"

_MAX_PEM_BYTES = 4 << 20
# A trainer's threads may deliver their requests out of order. A request that is further than this
# behind the newest one may be rejected as a replay.
_REPLAY_WINDOW = 4096

Outcome = Literal[
    "done",  # The content follows.
    "busy",  # No worker became free within a quarter of the request's time.
    "lost",  # The reader cannot serve this trainer for now.
    "died",  # The worker's process died.
    "refused",  # The dataset raised an InputError.
    "unreadable",  # The dataset raised an OSError.
    "raised",  # The dataset raised any other error.
]


class DatasetInfo(BaseModel):
    """What a trainer needs to know about a dataset that it does not open. See `DataSource`."""

    size: int
    parts: list[int]
    fingerprint: Fingerprint


class ReaderInfo(BaseModel):
    """A reader's description of itself, which a trainer gets when it connects."""

    identity: DataIdentity
    datasets: dict[str, DatasetInfo]
    """The datasets by their keys, such as `data.train`."""
    workers: Annotated[int, Field(gt=0)]
    instance: str
    """A name that is new at each start, so that a trainer notices when a reader is replaced."""


class ReaderRequest(BaseModel):
    """A request to a reader.

    Attributes:
        want: What to send: "batch" for micro-batches, "facts" for the training dataset's facts,
            "traits" for a dataset's `Traits`, or "outlines" for each dataset's `DatasetInfo`.
        key: For micro-batches or traits, the dataset's key.
        start: The first position of the global batch.
        size: The number of samples in the global batch.
        parts: The positions of each micro-batch. With none, the whole batch is the only one.
        cut: At which stage to cut the global batch.
        split: How the run divides that batch, or None in a trial.
        with_digests: Whether to send a hash of each sample too.
        facts: If facts are wanted, the names of the facts that the settings use.
        instance: The `ReaderInfo.instance` that the trainer expects. A reader that has been
            restarted since has another, and refuses the request.
        seconds: How long the trainer waits for the answer.
    """

    want: Literal["batch", "facts", "traits", "outlines"]
    key: str = ""
    start: Annotated[int, Field(ge=0)] = 0
    size: Annotated[int, Field(ge=0, le=2**26)] = 0
    parts: list[list[Annotated[int, Field(ge=0)]]] = []
    cut: Cut = Cut.UNCHECKED
    split: BatchSplit | None = None
    with_digests: bool = False
    facts: list[str] = []
    instance: str = ""
    seconds: Annotated[float, Field(gt=0, le=10**6)] = 10**6

    def __str__(self) -> str:
        if self.want != "batch":
            return f"the data's {self.want}"
        positions = [position for part in self.parts for position in part]
        first = min(positions, default=self.start)
        last = max(positions, default=self.start + self.size - 1)
        return f"positions {first} to {last} of {self.key}"


def import_flight() -> ModuleType:
    """Imports and returns `pyarrow.flight`, or raises an error that says how to install it."""
    # gRPC would log each failed connection, which Oarlock's own messages already report.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    return import_extra("pyarrow.flight", "readers", "A reader")


def read_pem(path: Path) -> bytes:
    """Returns the content of a certificate or key, which must be a small regular file.

    The check protects the TLS library, which opens the same path later. It would block on a pipe,
    and would read a file of any size into memory.
    """
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_PEM_BYTES:
            raise InputError(f"{path} is not a PEM file of 4 MiB or less.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def shared_token() -> bytes:
    """Returns the secret that trainers and readers share, which is empty if none is set."""
    return os.fsencode(os.environ.get(TOKEN_VARIABLE, "").strip())


def _derive_signing_key(instance: str) -> bytes:
    """Derives the HMAC key slowly, so that overheard requests help little in guessing the token."""
    return hashlib.scrypt(shared_token(), salt=instance.encode(), n=2**14, r=8, p=1)


def _signature(key: bytes, header: bytes, content: bytes) -> bytes:
    return hmac.new(key, header + b"\n" + content, "sha256").hexdigest().encode()


class Signer:
    """Signs the messages of one session, from a trainer to one instance of a reader."""

    def __init__(self, instance: str) -> None:
        self._key = _derive_signing_key(instance) if shared_token() else b""
        self._instance_and_session = f"{instance} {uuid.uuid4().hex}"
        self._counts = itertools.count()

    def sign(self, content: bytes) -> bytes:
        """Returns the content with a signed header line in front of it."""
        header = f"{self._instance_and_session} {next(self._counts)}".encode()
        return b"%s %s\n%s" % (header, _signature(self._key, header, content), content)


class ReaderRestarted(Exception):
    """The reader has been restarted since the trainer's handshake, so the signature is stale."""


class Verifier:
    """Checks the signed messages that a reader receives. Without a token, it accepts them all."""

    def __init__(self, instance: str) -> None:
        self._instance = instance.encode()
        self._key = _derive_signing_key(instance) if shared_token() else None
        # For each session, the lowest count that is still accepted, and the counts seen since.
        self._sessions: dict[bytes, tuple[int, set[int]]] = {}
        self._lock = threading.Lock()

    def verify(self, message: bytes) -> bytes | None:
        """Returns a message's content, or None if its signature is wrong or it is a replay.

        Raises:
            ReaderRestarted: The message is for another instance.
        """
        line, _, content = message.partition(b"\n")
        if self._key is None:
            return content
        words = line.split(b" ")
        if len(words) != 4:
            return None
        instance, session, count, signature = words
        if instance != self._instance:
            raise ReaderRestarted
        header = b" ".join(words[:3])
        is_signed = hmac.compare_digest(signature, _signature(self._key, header, content))
        return content if is_signed and self._record_count(session, int(count)) else None

    def _record_count(self, session: bytes, count: int) -> bool:
        """Records a session's count, and returns False if it has been seen or is too old."""
        with self._lock:
            lowest, seen = self._sessions.get(session, (0, set()))
            if count < lowest or count in seen:
                return False
            seen.add(count)
            if len(seen) > 2 * _REPLAY_WINDOW:
                lowest = max(seen) - _REPLAY_WINDOW
                seen = {other for other in seen if other >= lowest}
            self._sessions[session] = (lowest, seen)
            return True
