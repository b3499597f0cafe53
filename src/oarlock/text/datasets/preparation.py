"""Tokenises text once, into the cache.

Tokenizers that are made from the corpus: its characters, or a BPE.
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

# Raise it with any change to what the same files and settings give.
_VERSION = 1
_BATCH_CHARACTERS = 1 << 20
_BATCH_ITEMS = 4096
_THREADS = 2
_WARNINGS_KEPT = 10


class PreparedData(NamedTuple):
    folder: Path
    notes: dict[str, Any]


def prepare(
    title: str,
    key: Sequence[object],
    files: Sequence[DataFile],
    build: Callable[[Path, ReadCallbacks], dict[str, Any]],
) -> PreparedData:
    """Keeps the notes that `build` returns. Its warnings are shown again at each later use."""

    def build_with_notes(folder: Path, advance: Callable[[int], None]) -> None:
        warnings: list[str] = []
        notes = build(folder, ReadCallbacks(advance, warnings.append))
        if len(warnings) > _WARNINGS_KEPT:
            (folder / "warnings.txt").write_text("\n".join(warnings) + "\n", "utf-8", "replace")
        shown = {"warnings": warnings[:_WARNINGS_KEPT], "more": len(warnings[_WARNINGS_KEPT:])}
        (folder / "notes.json").write_text(json.dumps(notes | shown | {"guesses": False}))

    def load(*more: object) -> PreparedData:
        ways = [(f.format, f.is_loose, *filter(None, [f.encoding])) for f in files]
        paths = [file.path for file in files]
        folder = oarlock.cached(title, [_VERSION, *key, ways, *more], paths, build_with_notes)
        return PreparedData(folder, json.loads((folder / "notes.json").read_text()))

    folder, notes = load()
    # Version 0.1.0 warned of each guess, so its entries without a warning are still right.
    if notes["warnings"] and notes.get("guesses", True):
        folder, notes = load("without guesses")
    for warning in notes["warnings"]:
        log.warning("%s", warning)
    if notes["more"]:
        log.warning("%d more warnings are in %s.", notes["more"], folder / "warnings.txt")
    return PreparedData(folder, notes)


def map_batches(
    work: Callable[[list[Item]], Result], items: Iterable[Item], size: Callable[[Item], int]
) -> Iterator[Result]:
    """The results in order, while the next batches are read.

    A tokenizer spreads each batch over all cores, outside Python's lock. A second batch keeps them
    busy while the first is being converted.
    """
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        batch = []
        characters = 0
        for item in items:
            batch.append(item)
            characters += size(item)
            if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_ITEMS:
                pending.append(pool.submit(work, batch))
                batch = []
                characters = 0
                if len(pending) > _THREADS:
                    yield pending.popleft().result()
        if batch:
            pending.append(pool.submit(work, batch))
        while pending:
            yield pending.popleft().result()


def token_dtype(tokenizer: Tokenizer) -> np.dtype[Any]:
    return np.min_scalar_type(tokenizer.size - 1).newbyteorder("<")


def tokenize_files(
    name: str, files: list[DataFile], field: str | None, separator: str | None, tokenizer: Tokenizer
) -> TokenFile:
    """The documents one after another, each between the tokenizer's start and end tokens."""
    dtype = token_dtype(tokenizer)

    def build(folder: Path, watcher: ReadCallbacks) -> dict[str, Any]:
        digest = hashlib.sha256()
        found = (piece for file in files for piece in read_chunks(file, field, separator, watcher))
        stream = _open_if_alone(found)
        batches = map_batches(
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
    return TokenFile(
        FileArray.at(folder / "tokens.bin", dtype), tokenizer.size, digest=notes["digest"]
    )


def _open_if_alone(found: Iterator[DocumentChunk]) -> Iterator[DocumentChunk]:
    """The end of the only document is a token that would occur once, in the validation split."""
    for piece in found:
        if piece.is_last:
            following = next(found, None)
            yield from [piece, following] if following else [piece._replace(is_last=False)]
            break
        yield piece
    yield from found


def _encoded(batch: list[DocumentChunk], tokenizer: Tokenizer) -> TokenIds:
    """A later piece is tokenised behind what came before, or it would be taken for a new text."""
    start = tokenizer.start
    end = tokenizer.end_of_text
    dtype = token_dtype(tokenizer)
    opening = np.array([] if start in (None, end) else [start], dtype)
    closing = np.array([] if end is None else [end], dtype)
    texts = [piece.before + piece.text for piece in batch]
    encoded = tokenizer.encode_batch(texts + [piece.before for piece in batch if piece.before])
    contexts = iter(encoded[len(batch) :])
    parts = []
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


TRAINED_TOKENIZER = re.compile(r"characters|bpe(:\d+)?")
_BPE_SIZE = 8192
_SAMPLE_CHARACTERS = 100_000_000


def train_tokenizer(name: str, sources: list[TextSource]) -> Tokenizer:
    if name == "characters":
        return _learn_characters(sources)
    return _learn_subwords(sources, int(name.partition(":")[2] or _BPE_SIZE))


def _refuse_token_files(files: list[DataFile], tokenizer: str) -> list[DataFile]:
    if found := next((file for file in files if file.format == "tokens"), None):
        raise oarlock.InputError(
            f"The tokenizer '{tokenizer}' is made from text, but {found.path} holds token ids. "
            "Name the tokenizer that made them in vars.tokenizer."
        )
    return files


def _learn_characters(sources: list[TextSource]) -> Characters:
    """Validation files count too. There is an end-of-text token if there are several documents."""

    def build(folder: Path, watcher: ReadCallbacks) -> dict[str, Any]:
        characters = set[str]()
        documents = 0
        for source in sources:
            for file in source.train + source.validation:
                for piece in read_chunks(file, source.field, source.separator, watcher.quiet()):
                    characters.update(piece.text)
                    documents += piece.is_last and file not in source.validation
        return {"characters": "".join(sorted(characters)), "ends_texts": documents > 1}

    files = _refuse_token_files([f for s in sources for f in s.train + s.validation], "characters")
    key = ["characters", [(s.field, s.separator, len(s.train), len(s.validation)) for s in sources]]
    notes = prepare("Listing characters", key, files, build).notes
    return Characters(notes["characters"], notes["ends_texts"])


def _learn_subwords(sources: list[TextSource], size: int) -> Subwords:
    """From the start of each training file, with an equal allowance for each source."""

    def sample(watcher: ReadCallbacks) -> Iterator[str]:
        for source in sources:
            left = _SAMPLE_CHARACTERS // len(sources)
            for number, file in enumerate(source.train):
                for_later = left - left // (len(source.train) - number)
                for piece in read_chunks(file, source.field, source.separator, watcher.quiet()):
                    yield piece.text
                    if (left := left - len(piece.text)) <= for_later:
                        break

    def build(folder: Path, watcher: ReadCallbacks) -> dict[str, Any]:
        Subwords.train(sample(watcher), size).save(folder)
        return {}

    files = _refuse_token_files([file for source in sources for file in source.train], "bpe")
    key = ["bpe", size, [(s.field, s.separator, len(s.train)) for s in sources]]
    folder = prepare("Training a BPE", key, files, build).folder
    return Subwords.load(folder)
