"""Bytes as text, however an editor or a spreadsheet saved them."""

import codecs
import io
import itertools
import logging
import os
import select
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from oarlock.errors import InputError
from oarlock.settings.limits import MOST_BYTES

log = logging.getLogger(__name__)

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_SECONDS_FOR_A_WRITER = 2
_PLAIN = bytes(range(32, 127)) + b"\t\n\r"
_NOT_IN_WINDOWS_1252 = b"\0\x81\x8d\x8f\x90\x9d"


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


def decode_text(content: bytes, source: object) -> str:
    """A file's bytes as text, as `decode_blocks` reads them. `source` names it in messages."""
    return "".join(decode_blocks([content], source))


def decode_blocks(
    blocks: Iterable[bytes], source: object, warn: Callable[[str], None] = log.warning
) -> Iterator[str]:
    """Turns blocks of a file's bytes into text, in any of the usual encodings.

    UTF-8, Windows-1252 or what a byte-order mark says, with every line end as a newline.
    """
    blocks, head = iter(blocks), b""
    while len(head) < 4 and (more := next(blocks, None)) is not None:
        head += more
    mark = next((mark for mark in _MARKS if head.startswith(mark)), b"")
    encoding = _MARKS.get(mark, "utf-8")
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, is_ascii, size = 1, not mark, 0
    for block in itertools.chain([head[len(mark) :]], blocks, [None]):
        is_last, size = block is None, size + len(block or b"")
        try:
            text = decoder.decode(block or b"", is_last)
        except UnicodeDecodeError as error:
            if not (is_ascii and _is_western(error.object, size)):
                line += newlines.decode(error.object[: error.start].decode(encoding)).count("\n")
                name = encoding.removesuffix("-le").removesuffix("-be").upper()
                raise InputError(
                    f"{source}, line {line}: not text in {name}. Save it as UTF-8."
                ) from None
            warn(f"{source} is not UTF-8, and was read as Windows-1252.")
            encoding, is_ascii = "windows-1252", False
            decoder = codecs.getincrementaldecoder(encoding)()
            text = decoder.decode(error.object)
        text = newlines.decode(text, is_last)
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(f"{source}, line {line}: not text, but NUL bytes. Save it as UTF-8.")
        line, is_ascii = line + text.count("\n"), is_ascii and text.isascii()
        if text:
            yield text


def _is_western(content: bytes, size: int) -> bool:
    """Text from an older editor has a few accents among plain letters, and nothing in UTF-8."""
    unusual = content.translate(None, _PLAIN)
    return (
        len(unusual) <= size // 5
        and not any(byte in unusual for byte in _NOT_IN_WINDOWS_1252)
        and content.decode(errors="ignore").isascii()
    )
