"""Proves to a reader that a trainer has the token, without sending it or anything reusable.

A signed message is a line with the reader's instance, a session, a count and an HMAC, and then the
content. The HMAC covers all the rest, and a reader takes each count of a session once.
"""

import hashlib
import hmac
import itertools
import os
import threading
import uuid

from oarlock.settings.schema.readers import TOKEN

# A trainer's threads may overtake each other by fewer requests than this.
_WINDOW = 4096


def token() -> bytes:
    return os.fsencode(os.environ.get(TOKEN, "").strip())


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
