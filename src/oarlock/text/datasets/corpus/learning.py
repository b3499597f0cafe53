"""Tokenizers that are made from the corpus: its characters, or a BPE."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import oarlock
from oarlock.text.datasets.corpus.documents import pieces
from oarlock.text.datasets.preparation import prepare
from oarlock.text.datasets.sources import Source
from oarlock.text.readers.formats import File
from oarlock.text.readers.streams import Watcher
from oarlock.text.tokenizers import Characters, Subwords, Tokenizer

LEARNED = re.compile(r"characters|bpe(:\d+)?")
_BPE_SIZE = 8192
_SAMPLE_CHARACTERS = 100_000_000


def learn(name: str, sources: list[Source]) -> Tokenizer:
    if name == "characters":
        return _learn_characters(sources)
    return _learn_subwords(sources, int(name.partition(":")[2] or _BPE_SIZE))


def _refuse_token_files(files: list[File], tokenizer: str) -> list[File]:
    if found := next((file for file in files if file.format == "tokens"), None):
        raise oarlock.InputError(
            f"The tokenizer '{tokenizer}' is made from text, but {found.path} holds token ids. "
            "Name the tokenizer that made them in vars.tokenizer."
        )
    return files


def _learn_characters(sources: list[Source]) -> Characters:
    """Validation files count too. There is an end-of-text token if there are several documents."""

    def build(folder: Path, watcher: Watcher) -> dict[str, Any]:
        characters, documents = set[str](), 0
        for source in sources:
            for file in source.train + source.validation:
                for piece in pieces(file, source.field, source.separator, watcher.quiet()):
                    characters.update(piece.text)
                    documents += piece.is_last and file not in source.validation
        return {"characters": "".join(sorted(characters)), "ends_texts": documents > 1}

    files = _refuse_token_files([f for s in sources for f in s.train + s.validation], "characters")
    key = ["characters", [(s.field, s.separator, len(s.train), len(s.validation)) for s in sources]]
    notes = prepare("Listing characters", key, files, build).notes
    return Characters(notes["characters"], notes["ends_texts"])


def _learn_subwords(sources: list[Source], size: int) -> Subwords:
    """From the start of each training file, with an equal allowance for each source."""

    def sample(watcher: Watcher) -> Iterator[str]:
        for source in sources:
            left = _SAMPLE_CHARACTERS // len(sources)
            for number, file in enumerate(source.train):
                for_later = left - left // (len(source.train) - number)
                for piece in pieces(file, source.field, source.separator, watcher.quiet()):
                    yield piece.text
                    if (left := left - len(piece.text)) <= for_later:
                        break

    def build(folder: Path, watcher: Watcher) -> dict[str, Any]:
        Subwords.train(sample(watcher), size).save(folder)
        return {}

    files = _refuse_token_files([file for source in sources for file in source.train], "bpe")
    key = ["bpe", size, [(s.field, s.separator, len(s.train)) for s in sources]]
    folder = prepare("Training a BPE", key, files, build).folder
    return Subwords.load(folder)
