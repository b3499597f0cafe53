"""Tokenises text once, into the cache."""

import hashlib
import json
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

import oarlock
from oarlock.text.datasets.corpus.documents import Piece, pieces
from oarlock.text.datasets.token_files import Array, TokenFile
from oarlock.text.readers.formats import File
from oarlock.text.readers.streams import Watcher
from oarlock.text.tokenizers.base import TokenIds, Tokenizer

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

# Raise it with any change to what the same files and settings give.
_VERSION = 1
_BATCH_CHARACTERS, _BATCH_ITEMS = 1 << 20, 4096
_THREADS = 2
_WARNINGS_KEPT = 10


class Prepared(NamedTuple):
    folder: Path
    notes: dict[str, Any]


def prepare(
    title: str,
    key: Sequence[object],
    files: Sequence[File],
    build: Callable[[Path, Watcher], dict[str, Any]],
) -> Prepared:
    """Keeps the notes that `build` returns. Its warnings are shown again at each later use."""

    def build_with_notes(folder: Path, advance: Callable[[int], None]) -> None:
        warnings: list[str] = []
        notes = build(folder, Watcher(advance, warnings.append))
        if len(warnings) > _WARNINGS_KEPT:
            (folder / "warnings.txt").write_text("\n".join(warnings) + "\n", "utf-8", "replace")
        shown = {"warnings": warnings[:_WARNINGS_KEPT], "more": len(warnings[_WARNINGS_KEPT:])}
        (folder / "notes.json").write_text(json.dumps(notes | shown | {"guesses": False}))

    def load(*more: object) -> Prepared:
        ways = [(f.format, f.is_loose, *filter(None, [f.encoding])) for f in files]
        paths = [file.path for file in files]
        folder = oarlock.cached(title, [_VERSION, *key, ways, *more], paths, build_with_notes)
        return Prepared(folder, json.loads((folder / "notes.json").read_text()))

    folder, notes = load()
    # Version 0.1.0 warned of each guess, so its entries without a warning are still right.
    if notes["warnings"] and notes.get("guesses", True):
        folder, notes = load("without guesses")
    for warning in notes["warnings"]:
        log.warning("%s", warning)
    if notes["more"]:
        log.warning("%d more warnings are in %s.", notes["more"], folder / "warnings.txt")
    return Prepared(folder, notes)


def in_batches(
    work: Callable[[list[Item]], Result], items: Iterable[Item], size: Callable[[Item], int]
) -> Iterator[Result]:
    """The results in order, while the next batches are read.

    A tokenizer spreads each batch over all cores, outside Python's lock. A second batch keeps them
    busy while the first is being converted.
    """
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        batch, characters = [], 0
        for item in items:
            batch.append(item)
            characters += size(item)
            if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_ITEMS:
                pending.append(pool.submit(work, batch))
                batch, characters = [], 0
                if len(pending) > _THREADS:
                    yield pending.popleft().result()
        if batch:
            pending.append(pool.submit(work, batch))
        while pending:
            yield pending.popleft().result()


def id_type(tokenizer: Tokenizer) -> np.dtype[Any]:
    return np.min_scalar_type(tokenizer.size - 1).newbyteorder("<")


def tokenized(
    name: str, files: list[File], field: str | None, separator: str | None, tokenizer: Tokenizer
) -> TokenFile:
    """The documents one after another, each between the tokenizer's start and end tokens."""
    dtype = id_type(tokenizer)

    def build(folder: Path, watcher: Watcher) -> dict[str, Any]:
        digest = hashlib.sha256()
        found = (piece for file in files for piece in pieces(file, field, separator, watcher))
        stream = _open_if_alone(found)
        batches = in_batches(
            lambda batch: _encoded(batch, tokenizer), stream, lambda p: len(p.text)
        )
        with (folder / "tokens.bin").open("wb") as out:
            for ids in batches:
                if not out.tell() and tokenizer.start == tokenizer.end_of_text is not None:
                    out.write(np.array([tokenizer.start], dtype).data)
                digest.update(ids.data)
                out.write(ids.data)
        return {"digest": digest.hexdigest()}

    key = ["documents", field, separator, tokenizer.fingerprint]
    folder, notes = prepare(f"Tokenising {name}", key, files, build)
    return TokenFile(Array.at(folder / "tokens.bin", dtype), tokenizer.size, digest=notes["digest"])


def _open_if_alone(found: Iterator[Piece]) -> Iterator[Piece]:
    """The end of the only document is a token that would occur once, in the validation split."""
    for piece in found:
        if piece.is_last:
            following = next(found, None)
            yield from [piece, following] if following else [piece._replace(is_last=False)]
            break
        yield piece
    yield from found


def _encoded(batch: list[Piece], tokenizer: Tokenizer) -> TokenIds:
    """A later piece is tokenised behind what came before, or it would be taken for a new text."""
    start, end, dtype = tokenizer.start, tokenizer.end_of_text, id_type(tokenizer)
    opening = np.array([] if start in (None, end) else [start], dtype)
    closing = np.array([] if end is None else [end], dtype)
    texts = [piece.before + piece.text for piece in batch]
    encoded = tokenizer.encode_batch(texts + [piece.before for piece in batch if piece.before])
    contexts, parts = iter(encoded[len(batch) :]), []
    for piece, found in zip(batch, encoded, strict=False):
        ids = np.asarray(found, dtype)
        if piece.before:
            context = next(contexts)
            is_clean = np.array_equal(ids[: len(context)], context)
            ids = ids[len(context) :] if is_clean else tokenizer.encode(piece.text).astype(dtype)
        else:
            parts.append(opening)
        parts += [ids, closing] if piece.is_last else [ids]
    return np.concatenate(parts)
