"""Serialises Python values for another rank or for a remote data reader, without pickle.

A message has three parts: the length of its JSON, the JSON that describes the value's structure,
and the raw memory of the value's tensors and arrays. Lists and scalars are written as plain JSON.
Anything else is written as `{tag: [parts]}`, so that `(1, 2)` becomes
`{"collection": ["tuple", [1, 2]]}`.

Decoding is safe in the ways that unpickling is not: no function is sent, and no constructor of the
user's runs at the receiving end.
"""

from collections.abc import Callable
from typing import Any

from oarlock.wire.classes import LENGTH_BYTES
from oarlock.wire.decoder import WireDecoder
from oarlock.wire.encoder import encode

__all__ = ["LENGTH_BYTES", "WireDecoder", "encode", "from_bytes", "to_bytes"]


def to_bytes(
    value: object,
    name: str,
    held: list[Any] | None = None,
    also_held: Callable[[object], bool] | None = None,
) -> bytes:
    """Encodes a value as one message from one rank to another.

    Args:
        value: The value to send.
        name: What an error calls the value, if it cannot be sent.
        held: If it is given, the value's tensors are appended to this list, and the message only
            refers to them. The caller sends them in some other way.
        also_held: Picks further objects for `held`. Any part that cannot be sent then goes there
            too.
    """
    return b"".join(encode(value, name, between_ranks=True, held=held, also_held=also_held))


def from_bytes(content: bytes | bytearray | memoryview, held: list[Any] | None = None) -> Any:
    """Decodes a message of `to_bytes`. `held` has the objects that were kept out of the message."""
    return WireDecoder([memoryview(content)], between_ranks=True, held=held).decode_next()
