"""Reads the chat files of Aleph Alpha's scaling, in which each line is a list of pieces of text.

A piece is `{"type": "text", "content": ..., "has_loss": ...}`. It has no role, because the file
spells out any markers of turns itself. So, as in scaling, each piece is tokenised on its own, and
the pieces are joined with no chat template and no special tokens.
"""

import contextlib
import functools
import importlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from oarlock.io.records.fields import Record
from oarlock.io.records.formats import DataFile
from oarlock.io.records.streams import ReadCallbacks, read_lines, read_text_blocks
from oarlock.text.tokenizers import Pretrained

_KEYS = ("content", "type", "has_loss")
_START_OF_LIST = re.compile(r"\s*\[\s*")


class Piece(NamedTuple):
    """A text, and whether its tokens are scored."""

    text: str
    has_loss: bool


class PiecewiseExample(NamedTuple):
    """The pieces of one line."""

    pieces: list[Piece]

    @property
    def text(self) -> str:
        """The text of all the pieces."""
        return "".join(piece.text for piece in self.pieces)


def holds_pieces(file: DataFile) -> bool:
    """Returns whether a file begins with a list whose first item is a piece."""
    if file.format != "json":
        return False
    head = next(iter(read_text_blocks(file, ReadCallbacks())), "")
    start = _START_OF_LIST.match(head)
    if start is None:
        return False
    with contextlib.suppress(ValueError, RecursionError):
        first, _ = json.JSONDecoder().raw_decode(head, start.end())
        if isinstance(first, dict) and "content" in first:
            return "has_loss" in first or first.keys() == {"content", "type"}
    return False


def read_pieces(file: DataFile, callbacks: ReadCallbacks) -> Iterator[PiecewiseExample]:
    """Yields an example for each line. Lines without a loss are skipped and counted."""
    callbacks.warn(
        f"{file.path} marks its losses with has_loss, so its texts are joined as they are, without "
        "the chat template or an end-of-text token."
    )
    unscored = []
    for number, line in enumerate(read_lines(file, callbacks), 1):
        line = line.lstrip("\ufeff").strip()
        if not line:
            continue
        record = Record({}, file.path, number)
        try:
            items = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise record.error(f"not a list of pieces in JSON, on one line ({cause})") from None
        if not isinstance(items, list):
            raise record.error(f"{items!r:.60} is not a list of pieces, as the first line is")
        pieces = [_parse_piece(record, item, f"piece {n}") for n, item in enumerate(items, 1)]
        if any(piece.has_loss and piece.text for piece in pieces):
            yield PiecewiseExample(pieces)
        else:
            unscored.append(record.where)
    if unscored:
        callbacks.warn(
            f"Lines in which no text has a loss were left out: {len(unscored):,}. "
            f"The first is {unscored[0]}."
        )


def _parse_piece(record: Record, item: object, what: str) -> Piece:
    if not isinstance(item, dict):
        raise record.error(f"{what} is {item!r:.60}, not an object with content and has_loss")
    for key in item:
        if key not in _KEYS:
            raise record.error(f"{what} has the key {key!r:.40}, not content, type or has_loss")
    if item.get("type", "text") != "text":
        raise record.error(f"{what} has the type {item['type']!r:.40}, and only text can be read")
    has_loss = item.get("has_loss", False)
    if has_loss not in (True, False):
        raise record.error(f"has_loss of {what} is {has_loss!r:.40}, not true or false")
    return Piece(record.as_text(item.get("content"), f"the content of {what}"), bool(has_loss))


def encode_pieces(example: PiecewiseExample, tokenizer: Pretrained) -> tuple[list[int], list[bool]]:
    """Returns an example's ids, and whether each has a loss."""
    first, *others = example.pieces
    ids: list[int] = tokenizer.encode(first.text).tolist()
    scored = [first.has_loss] * len(ids)
    for piece in others:
        more = _continuing_backend(tokenizer).encode(piece.text, add_special_tokens=False).ids
        ids += more
        scored += [piece.has_loss] * len(more)
    return ids, scored


@functools.lru_cache(maxsize=4)
def _continuing_backend(tokenizer: Pretrained) -> Any:
    """Returns a copy of the Rust tokenizer, without the space that some put in front of a text."""
    definition = json.loads(tokenizer.definition())
    _remove_prefix_space(definition["normalizer"])
    _remove_prefix_space(definition["pre_tokenizer"])
    return importlib.import_module("tokenizers").Tokenizer.from_str(json.dumps(definition))


def _remove_prefix_space(stage: dict[str, Any] | None) -> None:
    """Changes a normalizer or a pre-tokenizer of a `tokenizer.json` in place."""
    if stage is None:
        return
    if "add_prefix_space" in stage:
        stage["add_prefix_space"] = False
    if "prepend_scheme" in stage:
        stage["prepend_scheme"] = "never"
    if stage["type"] == "Prepend":
        stage["prepend"] = ""
    for inner in stage.get("normalizers") or stage.get("pretokenizers") or []:
        _remove_prefix_space(inner)
