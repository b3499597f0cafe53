"""Reads the documents of a text file or a file of records, in chunks.

A long document is cut into chunks so that they can be tokenised in parallel, and in bounded memory.
The cuts fall where tokenizers end a word anyway, so that they seldom change the tokens.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from oarlock.io.records import read_records
from oarlock.io.records.formats import DataFile
from oarlock.io.records.streams import ReadCallbacks, read_text_blocks, split_blocks
from oarlock.text.tokenizers import END_OF_TEXT

CHUNK_CHARACTERS = 1 << 14
"""Every chunk but the last of a document has between this many characters and twice as many."""

_CONTEXT_CHARACTERS = 16
# If no separator is given, this many characters at the start of a file are searched for a line that
# has only `<|endoftext|>`. If there is one, that token separates the file's documents.
_HEAD_CHARACTERS = 1 << 18
_END_OF_TEXT_LINE = re.compile(rf"^{re.escape(END_OF_TEXT)}[ \t]*$", re.MULTILINE)
_DEFAULT_FIELDS = ("text", "content")
_FIELD_ADVICE = "Name the one that holds the text in data.train.field"
# Where to cut, the safest first: before a space, at the start of a line, or before punctuation.
_CUT_PATTERNS = [
    re.compile(r"(?<=\S)(?= \S)"),
    re.compile(r"(?<=\S\n)(?=\S)"),
    re.compile(r"(?<=\w)[\n,.()\uff0c\u3002]"),
]


class DocumentChunk(NamedTuple):
    """A document, or a part of a long one.

    Attributes:
        text: The chunk's text.
        context: The last few characters of the previous chunk. It is empty for a document's first.
        is_last: Whether the document ends with this chunk.
    """

    text: str
    context: str
    is_last: bool


def read_chunks(
    file: DataFile, field: str | None, separator: str | None, callbacks: ReadCallbacks
) -> Iterator[DocumentChunk]:
    """Yields the chunks of each document in a file.

    In a file of records, a document is the `field` of one record. In plain text, it is the text
    between two `separator`s, or else the whole file.
    """
    if file.format == "text":
        return _read_plain_text(file, separator, callbacks)
    return _read_record_texts(file, field, callbacks)


def _read_record_texts(
    file: DataFile, field: str | None, callbacks: ReadCallbacks
) -> Iterator[DocumentChunk]:
    if field:
        choices = [[field]]
        optional = []
    else:
        # A record may have both default fields. Both are read, so that no text is lost unnoticed.
        choices = [[name] for name in _DEFAULT_FIELDS]
        optional = list(_DEFAULT_FIELDS[1:])
    hint = f"{_FIELD_ADVICE}."
    empty_count = 0
    first_empty = ""
    for record in read_records(file, *choices, optional=optional, hint=hint, watcher=callbacks):
        name, *others = record.values
        texts = {record.text(name)}
        texts.update(record.values[other] for other in others if type(record.values[other]) is str)
        texts = {text for text in texts if text and not text.isspace()}
        if len(texts) > 1:
            raise record.error(f"both '{name}' and '{others[0]}' have text. {_FIELD_ADVICE}")
        if texts:
            yield from _cut_into_chunks(texts)
        else:
            empty_count += 1
            first_empty = first_empty or record.where
    if empty_count:
        callbacks.warn(
            f"Records without text were left out: {empty_count:,}. The first is {first_empty}."
        )


def _read_plain_text(
    file: DataFile, separator: str | None, callbacks: ReadCallbacks
) -> Iterator[DocumentChunk]:
    blocks = _tidy_blocks(read_text_blocks(file, callbacks))
    head = ""
    while len(head) < _HEAD_CHARACTERS and (block := next(blocks, "")):
        head += block
    if separator is None and _END_OF_TEXT_LINE.search(head, 0, _HEAD_CHARACTERS):
        separator = END_OF_TEXT
    all_blocks = itertools.chain([head], blocks)
    if not separator:
        yield from _cut_into_chunks(all_blocks)
        return
    for document in split_blocks(separator, all_blocks, file.path):
        if document and not document.isspace():
            yield from _cut_into_chunks([_strip_blank_lines(document)])


def _tidy_blocks(blocks: Iterator[str]) -> Iterator[str]:
    """Removes the byte-order marks of files that were joined, and adds a missing final newline."""
    block = "\n"
    is_line_start = False
    for block in blocks:
        tidy = block.replace("\n\ufeff", "\n")
        yield tidy.removeprefix("\ufeff") if is_line_start else tidy
        is_line_start = block.endswith("\n")
    if not block.endswith("\n"):
        yield "\n"


def _strip_blank_lines(text: str) -> str:
    """Removes blank lines from both ends of a text. The first line keeps its indentation."""
    start = text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1
    end = text.find("\n", len(text.rstrip()))
    return text[start:end] if end >= 0 else text[start:]


def _cut_into_chunks(blocks: Iterable[str]) -> Iterator[DocumentChunk]:
    """Cuts one document, whose text arrives in consecutive `blocks`, into chunks.

    The cuts depend only on the text, and not on where the blocks end.
    """
    rest = ""
    context = ""
    for block in blocks:
        rest += block
        start = 0
        while len(rest) - start > 2 * CHUNK_CHARACTERS:
            end = _find_cut(rest, start + CHUNK_CHARACTERS, start + 2 * CHUNK_CHARACTERS)
            yield DocumentChunk(rest[start:end], context, is_last=False)
            start = end
            context = rest[end - _CONTEXT_CHARACTERS : end]
        rest = rest[start:]
    if rest:
        yield DocumentChunk(rest, context, is_last=True)


def _find_cut(text: str, earliest: int, latest: int) -> int:
    """Returns the safest offset in the range at which to cut, or `latest` if none is safe."""
    for pattern in _CUT_PATTERNS:
        if match := pattern.search(text, earliest, latest):
            return match.start()
    return latest
