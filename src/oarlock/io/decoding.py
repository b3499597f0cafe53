"""Turns a file's bytes into text. The encoding is never guessed."""

import codecs
import io
import itertools
import os
import select
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

import webencodings

from oarlock.errors import InputError

MOST_BYTES = 4 << 20

_SECONDS_FOR_A_WRITER = 2
_SAVE_AGAIN = "Save it as UTF-8."


def read_small_file(path: Path, kind: str) -> str:
    try:
        with open(path, "rb", opener=_without_waiting) as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the {kind} {path}: {error.strerror}.") from None
    if len(content) > MOST_BYTES:
        raise InputError(f"{path} is too large for a {kind}: the limit is 4 MiB.")
    return decode_text(content, path)


def _without_waiting(path: str, flags: int) -> int:
    """A pipe that nobody writes to is then empty, and not a wait without end."""
    descriptor = os.open(path, flags | os.O_NONBLOCK)
    if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
        select.select([descriptor], [], [], _SECONDS_FOR_A_WRITER)
    os.set_blocking(descriptor, True)
    return descriptor


def decode_text(content: bytes, source: object, *, encoding: str | None = None) -> str:
    """Returns a file's bytes as text, as `decode_blocks` reads them."""
    return "".join(decode_blocks([content], source, encoding=encoding))


def decode_blocks(
    blocks: Iterable[bytes],
    source: object,
    *,
    encoding: str | None = None,
    advice: str = _SAVE_AGAIN,
) -> Iterator[str]:
    """Turns blocks of a file's bytes into text, with every line end as a newline.

    They are in UTF-8 or the `encoding`, unless a byte-order mark says otherwise. An error names the
    `source` and the line, and ends with the `advice`.
    """
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    try:
        for block in itertools.chain(_decoded(blocks, encoding or "utf-8"), [None]):
            text = newlines.decode(block or "", final=block is None)
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise InputError(f"{source}, line {line}: not text, but NUL bytes. {advice}")
            line += text.count("\n")
            if text:
                yield text
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            before = error.object[: error.start].decode(error.encoding, "replace")
            line += newlines.decode(before, final=True).count("\n")
        name = encoding or getattr(error, "encoding", "utf-8").upper()
        raise InputError(f"{source}, line {line}: not text in {name}. {advice}") from None


def _decoded(blocks: Iterable[bytes], encoding: str) -> Iterator[str]:
    try:
        "a".encode(encoding)
    except LookupError:
        raise InputError(
            f"encoding is '{encoding}', which Python does not know. Name one such as cp1252."
        ) from None
    codec = codecs.lookup(encoding)
    if codec.name.startswith("utf-32"):  # The web has no UTF-32, and takes its mark for UTF-16's.
        return codecs.iterdecode(blocks, encoding)
    return webencodings.iter_decode(blocks, webencodings.Encoding(encoding, codec), "strict")[0]
