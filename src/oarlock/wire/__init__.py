"""Values as bytes, for another process: their structure as JSON, and then their tensors' memory.

Lists and scalars are JSON's own. Anything else is `{form: [what it is made from]}`. No function
travels, no constructor of the user's runs at the receiving end, and nothing is unpickled.
"""

from typing import Any

from torch import Tensor

from oarlock.wire.classes import LENGTH_BYTES
from oarlock.wire.decoder import WireDecoder
from oarlock.wire.encoder import encode

__all__ = ["LENGTH_BYTES", "WireDecoder", "encode", "from_bytes", "to_bytes"]


def to_bytes(value: Any, name: str, held: list[Tensor] | None = None) -> bytes:
    """Returns what ranks send each other. With `held`, tensors go into that list instead."""
    return b"".join(encode(value, name, between_ranks=True, held=held))


def from_bytes(content: bytes | bytearray | memoryview, held: list[Tensor] | None = None) -> Any:
    return WireDecoder([memoryview(content)], between_ranks=True, held=held).decode_next()
