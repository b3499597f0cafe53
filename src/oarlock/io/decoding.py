"""Decodes a file's bytes as text, with errors that name the line. The encoding is never guessed."""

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

# This is enough for a settings file that lists tens of thousands of data files.
MAX_SMALL_FILE_BYTES = 4 << 20

_PIPE_WAIT_SECONDS = 2
_DEFAULT_ADVICE = "Save it as UTF-8."


def read_small_file(path: Path, kind: str) -> str:
    """Returns the text of a file of at most 4 MiB.

    `kind` is what error messages call the file, such as "settings file".
    """
    try:
        with open(path, "rb", opener=_open_without_hanging) as file:
            content = file.read(MAX_SMALL_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the {kind} {path}: {error.strerror}.") from None
    if len(content) > MAX_SMALL_FILE_BYTES:
        raise InputError(f"{path} is too large for a {kind}: the limit is 4 MiB.")
    return decode_text(content, path)


def _open_without_hanging(path: str, flags: int) -> int:
    """Opens a file as `os.open` does, but waits at most 2 seconds for a pipe to get a writer.

    A plain `open` of a named pipe would wait forever. Here a pipe that still has no writer reads as
    empty. If it has a writer, reads block as usual until the writer closes it.
    """
    descriptor = os.open(path, flags | os.O_NONBLOCK)
    if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
        select.select([descriptor], [], [], _PIPE_WAIT_SECONDS)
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
    advice: str = _DEFAULT_ADVICE,
) -> Iterator[str]:
    """Turns blocks of a file's bytes into text, with every line end as a newline.

    Args:
        blocks: The file's bytes, in consecutive blocks of any size.
        source: The file's name, which an error gives together with the line.
        encoding: The encoding, which is UTF-8 by default. A byte-order mark overrides it.
        advice: A sentence with which an error ends.
    """
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    try:
        # The final None flushes a carriage return that was waiting for a line feed.
        for block in itertools.chain(_iter_decode(blocks, encoding or "utf-8"), [None]):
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


def _iter_decode(blocks: Iterable[bytes], encoding: str) -> Iterator[str]:
    """Decodes the blocks, and raises for invalid bytes. A byte-order mark overrides `encoding`."""
    try:
        "a".encode(encoding)
    except LookupError:
        raise InputError(
            f"encoding is '{encoding}', which Python does not know. Name one such as cp1252."
        ) from None
    codec = codecs.lookup(encoding)
    if codec.name.startswith("utf-32"):  # webencodings mistakes UTF-32's mark for UTF-16's.
        return codecs.iterdecode(blocks, encoding)
    return webencodings.iter_decode(blocks, webencodings.Encoding(encoding, codec), "strict")[0]
