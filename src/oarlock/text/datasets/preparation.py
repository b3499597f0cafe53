"""The slow work that is done on text only once, and is then kept in the cache.

`prepare` is the common wrapper around `oarlock.cached`. On top of it, `tokenize_files` turns
documents into a file of token ids, and `train_tokenizer` makes a tokenizer from the corpus itself.
"""

import hashlib
import json
import logging
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

import oarlock
from oarlock.io.records.formats import DataFile
from oarlock.io.records.streams import ReadCallbacks
from oarlock.text.datasets.documents import DocumentChunk, read_chunks
from oarlock.text.datasets.sources import TextSource
from oarlock.text.datasets.token_files import FileArray, TokenFile
from oarlock.text.tokenizers import Characters, Subwords, Tokenizer
from oarlock.text.tokenizers.base import TokenIds

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

TRAINED_TOKENIZER = re.compile(r"characters|bpe(:\d+)?")
"""Matches the names of the tokenizers that `train_tokenizer` makes."""

# Raise this number with any change that makes the same files and settings give another result.
_CACHE_VERSION = 1
_BATCH_CHARACTERS = 1 << 20
_BATCH_ITEMS = 4096
_THREADS = 2
_WARNINGS_SHOWN = 10
_DEFAULT_BPE_SIZE = 8192
_BPE_TRAINING_CHARACTERS = 100_000_000


class PreparedData(NamedTuple):
    """An entry of the cache: its folder, and the JSON object that its `build` function returned."""

    folder: Path
    notes: dict[str, Any]


def prepare(
    title: str,
    key: Sequence[object],
    files: Sequence[DataFile],
    build: Callable[[Path, ReadCallbacks], dict[str, object]],
) -> PreparedData:
    """Returns the cache's entry for a key and some files, and builds it if it does not exist.

    Warnings from the build are stored with the entry, and are logged each time that it is used.

    Args:
        title: What the progress bar calls the work.
        key: Everything apart from the files that the result depends on, as plain data.
        files: The files that `build` reads.
        build: Fills an empty folder, and returns notes to be stored with it as JSON.
    """

    def build_with_notes(folder: Path, advance: Callable[[int], None]) -> None:
        warnings: list[str] = []
        notes = build(folder, ReadCallbacks(advance, warnings.append))
        if len(warnings) > _WARNINGS_SHOWN:
            (folder / "warnings.txt").write_text("\n".join(warnings) + "\n", "utf-8", "replace")
        notes = notes | {
            "warnings": warnings[:_WARNINGS_SHOWN],
            "more": len(warnings[_WARNINGS_SHOWN:]),
            "guesses": False,
        }
        (folder / "notes.json").write_text(json.dumps(notes))

    def load(*extra_key: object) -> PreparedData:
        full_key = [_CACHE_VERSION, *key, list(map(_reading_key, files)), *extra_key]
        folder = oarlock.cached(title, full_key, [file.path for file in files], build_with_notes)
        return PreparedData(folder, json.loads((folder / "notes.json").read_text()))

    folder, notes = load()
    # Entries from Oarlock 0.1.0 have no `guesses`, and may rest on a guess about a file. That
    # version warned of each guess, so only its entries with warnings have to be built again.
    if notes["warnings"] and notes.get("guesses", True):
        folder, notes = load("without guesses")
    for warning in notes["warnings"]:
        log.warning("%s", warning)
    if notes["more"]:
        log.warning("%d more warnings are in %s.", notes["more"], folder / "warnings.txt")
    return PreparedData(folder, notes)


def _reading_key(file: DataFile) -> tuple[object, ...]:
    """Returns the part of a cache key that says how a file is read."""
    if file.encoding:
        return file.format, file.is_loose, file.encoding
    return file.format, file.is_loose


def map_batches(
    function: Callable[[list[Item]], Result], items: Iterable[Item], size: Callable[[Item], int]
) -> Iterator[Result]:
    """Groups `items` into batches, and yields `function(batch)` for each batch in order.

    The calls run in threads while the next batches are read. A tokenizer already spreads one batch
    over all cores, outside the GIL, so two threads are enough: the second keeps the cores busy
    while the first converts its results. `size` returns the number of characters in an item.
    """
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        batch = []
        characters = 0
        for item in items:
            batch.append(item)
            characters += size(item)
            if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_ITEMS:
                pending.append(pool.submit(function, batch))
                batch = []
                characters = 0
                if len(pending) > _THREADS:
                    yield pending.popleft().result()
        if batch:
            pending.append(pool.submit(function, batch))
        while pending:
            yield pending.popleft().result()


def token_dtype(tokenizer: Tokenizer) -> np.dtype[np.generic]:
    """Returns the smallest little-endian integer type that holds all of a tokenizer's ids."""
    return np.min_scalar_type(tokenizer.size - 1).newbyteorder("<")


def tokenize_files(
    name: str,
    files: list[DataFile],
    field: str | None,
    separator: str | None,
    tokenizer: Tokenizer,
    end_of_text: int | None,
) -> TokenFile:
    """Tokenises the documents of the source `name` into one cached file of ids.

    The documents follow one another, each between the tokenizer's start token and `end_of_text`. If
    those are the same token, it is written only once between two documents.
    """
    dtype = token_dtype(tokenizer)
    start_is_end = tokenizer.start is not None and tokenizer.start == end_of_text

    def build(folder: Path, callbacks: ReadCallbacks) -> dict[str, object]:
        digest = hashlib.sha256()
        chunks = (
            chunk for file in files for chunk in read_chunks(file, field, separator, callbacks)
        )
        batches = map_batches(
            lambda batch: _encode_chunks(batch, tokenizer, end_of_text),
            _leave_only_document_open(chunks),
            size=lambda chunk: len(chunk.text),
        )
        with (folder / "tokens.bin").open("wb") as out:
            for ids in batches:
                if start_is_end and not out.tell():  # No end token precedes the first document.
                    out.write(np.array([tokenizer.start], dtype).data)
                digest.update(ids.data)
                out.write(ids.data)
        return {"digest": digest.hexdigest()}

    key: list[object] = ["documents", field, separator, tokenizer.fingerprint]
    if end_of_text != tokenizer.end_of_text:
        key.append(end_of_text)
    folder, notes = prepare(f"Tokenising {name}", key, files, build)
    ids = FileArray.from_file(folder / "tokens.bin", dtype)
    return TokenFile(ids, tokenizer.size, digest=notes["digest"])


def _leave_only_document_open(chunks: Iterator[DocumentChunk]) -> Iterator[DocumentChunk]:
    """Yields the chunks, but clears `is_last` if they all belong to a single document.

    That document then gets no end token. The token would occur just once, in the validation split,
    so the model could not learn it.
    """
    for chunk in chunks:
        if not chunk.is_last:
            yield chunk
            continue
        following = next(chunks, None)
        if following is None:
            yield chunk._replace(is_last=False)
        else:
            yield chunk
            yield following
        break
    yield from chunks


def _encode_chunks(batch: list[DocumentChunk], tokenizer: Tokenizer, end: int | None) -> TokenIds:
    """Returns the ids of the chunks, joined, with the tokens that start and end each document.

    Some tokenizers treat the start of a text specially, for example by adding a space. A chunk that
    continues a document is therefore encoded with its `context`, the end of the previous chunk, in
    front of it. The context's ids are then cut off again.
    """
    start = tokenizer.start
    dtype = token_dtype(tokenizer)
    opening = np.array([] if start in (None, end) else [start], dtype)
    closing = np.array([] if end is None else [end], dtype)
    texts = [chunk.context + chunk.text for chunk in batch]
    contexts = [chunk.context for chunk in batch if chunk.context]
    encoded = tokenizer.encode_batch(texts + contexts)
    encoded_contexts = iter(encoded[len(batch) :])
    parts = []
    for chunk, encoded_text in zip(batch, encoded, strict=False):
        ids = np.asarray(encoded_text, dtype)
        if chunk.context:
            context_ids = next(encoded_contexts)
            if np.array_equal(ids[: len(context_ids)], context_ids):
                ids = ids[len(context_ids) :]
            else:  # A token spans the cut, so the context's ids cannot be told from the chunk's.
                ids = tokenizer.encode(chunk.text).astype(dtype)
        else:
            parts.append(opening)
        parts.append(ids)
        if chunk.is_last:
            parts.append(closing)
    return np.concatenate(parts)


def train_tokenizer(name: str, sources: list[TextSource]) -> Tokenizer:
    """Makes the tokenizer `characters`, `bpe` or `bpe:SIZE` from the text of the sources."""
    if name == "characters":
        return _collect_characters(sources)
    _, _, size = name.partition(":")
    return _train_bpe(sources, int(size or _DEFAULT_BPE_SIZE))


def _collect_characters(sources: list[TextSource]) -> Characters:
    """Makes a tokenizer of all the characters in the training and validation files.

    It has an end-of-text token if there are several training documents.
    """

    def build(folder: Path, callbacks: ReadCallbacks) -> dict[str, object]:
        quiet = callbacks.without_warnings()
        characters = set[str]()
        documents = 0
        for source in sources:
            for file in source.train + source.validation:
                for chunk in read_chunks(file, source.field, source.separator, quiet):
                    characters.update(chunk.text)
                    if chunk.is_last and file not in source.validation:
                        documents += 1
        return {"characters": "".join(sorted(characters)), "ends_texts": documents > 1}

    files = [file for source in sources for file in source.train + source.validation]
    _check_no_token_files(files, "characters")
    key = ["characters", [(s.field, s.separator, len(s.train), len(s.validation)) for s in sources]]
    notes = prepare("Listing characters", key, files, build).notes
    return Characters(notes["characters"], notes["ends_texts"])


def _train_bpe(sources: list[TextSource], size: int) -> Subwords:
    def build(folder: Path, callbacks: ReadCallbacks) -> dict[str, object]:
        Subwords.train(_bpe_training_texts(sources, callbacks), size).save(folder)
        return {}

    files = [file for source in sources for file in source.train]
    _check_no_token_files(files, "bpe")
    key = ["bpe", size, [(s.field, s.separator, len(s.train)) for s in sources]]
    folder = prepare("Training a BPE", key, files, build).folder
    return Subwords.load(folder)


def _bpe_training_texts(sources: list[TextSource], callbacks: ReadCallbacks) -> Iterator[str]:
    """Yields the start of each training file, within a budget of characters.

    Every source has an equal budget, which is divided equally among its files. What a short file
    does not use goes to the source's later files.
    """
    quiet = callbacks.without_warnings()
    for source in sources:
        budget = _BPE_TRAINING_CHARACTERS // len(sources)
        for index, file in enumerate(source.train):
            for_later_files = budget - budget // (len(source.train) - index)
            for chunk in read_chunks(file, source.field, source.separator, quiet):
                yield chunk.text
                budget -= len(chunk.text)
                if budget <= for_later_files:
                    break


def _check_no_token_files(files: list[DataFile], tokenizer: str) -> None:
    for file in files:
        if file.format == "tokens":
            raise oarlock.InputError(
                f"The tokenizer '{tokenizer}' is made from text, but {file.path} holds token ids. "
                "Name the tokenizer that made them in vars.tokenizer."
            )
