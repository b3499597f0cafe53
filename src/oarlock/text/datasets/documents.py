"""A file's documents, in pieces that are small enough to tokenise side by side."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from oarlock.io.records import read_records
from oarlock.io.records.formats import DataFile
from oarlock.io.records.streams import ReadCallbacks, read_text_blocks, split_blocks
from oarlock.text.tokenizers import END_OF_TEXT

CHUNK_CHARACTERS = 1 << 14

_CONTEXT = 16
_HEAD = 1 << 18
_END_LINE = re.compile(rf"^{re.escape(END_OF_TEXT)}[ \t]*$", re.MULTILINE)
_USUAL_FIELDS = ("text", "content")
# Where tokenizers end a word anyway, the surest first.
_CUTS = [
    re.compile(cut)
    for cut in (r"(?<=\S)(?= \S)", r"(?<=\S\n)(?=\S)", r"(?<=\w)[\n,.()\uff0c\u3002]")
]


class DocumentChunk(NamedTuple):
    text: str
    before: str
    """The end of the document's previous piece. It is empty for the first."""
    is_last: bool


def read_chunks(
    file: DataFile, field: str | None, separator: str | None, watcher: ReadCallbacks
) -> Iterator[DocumentChunk]:
    if file.format == "text":
        return _of_plain_text(file, separator, watcher)
    return _of_records(file, field, watcher)


def _of_records(
    file: DataFile, field: str | None, watcher: ReadCallbacks
) -> Iterator[DocumentChunk]:
    choices = [[name] for name in ([field] if field else _USUAL_FIELDS)]
    hint = "Name the one that holds the text in data.train.field."
    empty = 0
    first = ""
    rival = [] if field else _USUAL_FIELDS[1:]
    for record in read_records(file, *choices, optional=rival, hint=hint, watcher=watcher):
        name, *others = record.values
        texts = {record.text(name), *(v for n in others if type(v := record.values[n]) is str)}
        texts = {text for text in texts if text and not text.isspace()}
        if len(texts) > 1:
            raise record.error(f"both '{name}' and '{others[0]}' have text. {hint[:-1]}")
        if texts:
            yield from _cut(texts)
        else:
            empty = empty + 1
            first = first or record.where
    if empty:
        watcher.warn(f"Records without text were left out: {empty:,}. The first is {first}.")


def _of_plain_text(
    file: DataFile, separator: str | None, watcher: ReadCallbacks
) -> Iterator[DocumentChunk]:
    blocks = _with_final_newline(read_text_blocks(file, watcher))
    head = ""
    while len(head) < _HEAD and (more := next(blocks, "")):
        head += more
    if separator is None and _END_LINE.search(head, 0, _HEAD):
        separator = END_OF_TEXT
    whole = itertools.chain([head], blocks)
    if not separator:
        yield from _cut(whole)
        return
    for part in split_blocks(separator, whole, file.path):
        if part and not part.isspace():
            yield from _cut([_without_blank_edges(part)])


def _without_blank_edges(text: str) -> str:
    """The first line keeps its indentation."""
    start = text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1
    end = text.find("\n", len(text.rstrip()))
    return text[start : end if end >= 0 else None]


def _with_final_newline(blocks: Iterator[str]) -> Iterator[str]:
    block = "\n"
    for block in blocks:
        yield block.replace("\n\ufeff", "\n")  # Files that were joined keep their marks.
    if not block.endswith("\n"):
        yield "\n"


def _cut(blocks: Iterable[str]) -> Iterator[DocumentChunk]:
    """One document. The cuts depend on its text alone, and not on how that arrives."""
    rest = before = ""
    for block in blocks:
        rest = rest + block
        start = 0
        while len(rest) - start > 2 * CHUNK_CHARACTERS:
            found = (
                cut.search(rest, start + CHUNK_CHARACTERS, start + 2 * CHUNK_CHARACTERS)
                for cut in _CUTS
            )
            end = next((match.start() for match in found if match), start + 2 * CHUNK_CHARACTERS)
            yield DocumentChunk(rest[start:end], before, False)
            start = end
            before = rest[end - _CONTEXT : end]
        rest = rest[start:]
    if rest:
        yield DocumentChunk(rest, before, True)
