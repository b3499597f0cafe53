"""Documents and token files, packed into windows.

Text that every machine with Python has.

Cuts a span of tokens into samples.

Text or token files as a dataset of packed windows, each with the tokens that follow its own.
"""

import hashlib
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

import oarlock
from oarlock.io.records.formats import RECORD_FORMATS, TEXT_FORMATS, DataFile, Format
from oarlock.text.datasets.base import IGNORED, TextDataset, TokenSample, next_token_sample
from oarlock.text.datasets.preparation import TRAINED_TOKENIZER, tokenize_files, train_tokenizer
from oarlock.text.datasets.sources import Location, TextSource, check_settings_apply, find_sources
from oarlock.text.datasets.token_files import TokenSequence, open_token_file
from oarlock.text.tokenizers import Tokenizer, load_tokenizer

# Tests, and tables that programs wrote.
_NOT_TYPICAL = {
    "site-packages",
    "dist-packages",
    "test",
    "tests",
    "idle_test",
    "encodings",
    "pydoc_data",
}


def standard_library_files() -> list[DataFile]:
    root = Path(sysconfig.get_path("stdlib"))
    tops = [top for top in sorted(root.iterdir()) if top.name not in _NOT_TYPICAL]
    files = [f for top in tops for f in (sorted(top.rglob("*.py")) if top.is_dir() else [top])]
    files = [
        f for f in files if f.suffix == ".py" and not _NOT_TYPICAL & set(f.relative_to(root).parts)
    ]
    if not files:
        raise oarlock.InputError("This Python has no source files. Give data.path some text.")
    return [DataFile(file, "text", is_loose=True) for file in files]


_FURTHEST_MOVE = 1 << 16


@dataclass(frozen=True)
class DocumentDelimiters:
    """The ids that stand between documents."""

    start: int | None
    end: int | None

    def opens(self, tokens: TokenSequence, first: int, ids: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which of the `ids`, read at `first`, begin a document.

        Without a start token of its own, a document begins with the end of the one before, which is
        where its first token is predicted.
        """
        is_start = ids == self.start
        is_end = ids == self.end
        opens = is_start | (is_end & ~np.append(is_start[1:] & ~is_end[1:], False))
        for place in tokens.document_starts(first + 1, first + len(ids)):
            opens[place - first] |= not is_end[place - first - 1]
        return opens


@dataclass(frozen=True)
class CorpusSplit:
    """Each holds `length` tokens and the one after. A last one that is short is kept."""

    tokens: TokenSequence
    span: range
    length: int
    stride: int
    marks: DocumentDelimiters | None
    """Given if attention and positions are confined to each document."""

    def __len__(self) -> int:
        beyond_first = max(0, len(self.span) - 1 - self.length)
        padded = self.stride <= self.length
        return 1 + (-(-beyond_first // self.stride) if padded else beyond_first // self.stride)

    def __getitem__(self, index: int) -> TokenSample:
        first = self.span[index * self.stride]
        ids = self.tokens.read(first, min(first + self.length + 1, self.span.stop))
        if self.marks is None:
            return next_token_sample(ids)
        opens = self.marks.opens(self.tokens, first, ids)
        row = next_token_sample(ids, opens[:-1])
        # A document is scored on its own end, and never on how the next begins.
        row["labels"][opens[1:] & (ids[1:] != self.marks.end)] = IGNORED
        return row

    def check(self, name: str) -> None:
        if len(self.span) < 2:
            raise oarlock.InputError(f"{name} has {len(self.span)} tokens, which is too few.")
        if self.marks == DocumentDelimiters(None, None) and not self.tokens.files[0].index:
            raise oarlock.InputError(
                f"confine has no effect. {name} has no token that ends a document. For token "
                "files, give it in data.train.end_of_text."
            )

    @property
    def data_files(self) -> list[Path]:
        return [file.ids.path for file in self.tokens.files if not file.digest]

    def fingerprint(self) -> str:
        files = " ".join(file.fingerprint() for file in self.tokens.files)
        content = hashlib.sha256(files.encode()).hexdigest()
        return f"{content} {self.span}, {self.length} tokens every {self.stride}"

    def summary(self) -> str:
        return f"{len(self.span):,} tokens"


def validation_start(tokens: TokenSequence, fraction: float, marks: DocumentDelimiters) -> int:
    """Where the last `fraction` begins, or the start of that document if it is near."""
    if not fraction:
        return len(tokens)
    boundary = min(int(len(tokens) * (1 - fraction)), max(len(tokens) - 2, 0))
    first = boundary - min(len(tokens) - boundary, boundary // 2, _FURTHEST_MOVE)
    starts = np.flatnonzero(marks.opens(tokens, first, tokens.read(first, boundary + 2))[:-1])
    return first + int(starts[-1]) if len(starts) else boundary


class Corpus(TextDataset):
    """A dataset of windows of tokens, from text files or token files.

    docs/text-data.md describes the arguments. Lists have an entry for each path.

    Without any path, the text is Python's standard library.
    """

    def __init__(
        self,
        path: Location | list[Location] | None = None,
        length: int = 256,
        tokenizer: str | Tokenizer | None = "bytes",
        *,
        vocabulary: int | None = None,
        held_out: float = 0.02,
        validation: Location | list[Location | None] | None = None,
        weights: list[float] | None = None,
        repeats: list[float] | None = None,
        names: str | list[str | None] | None = None,
        format: Format | list[Format | None] | None = None,
        subset: str | list[str | None] | None = None,
        encoding: str | list[str | None] | None = None,
        field: str | list[str | None] | None = None,
        separator: str | list[str | None] | None = None,
        confine: bool = False,
        stride: int | None = None,
        dtype: Literal["uint16", "uint32"] | None = None,
        end_of_text: int | None = None,
    ) -> None:
        if length < 1 or (stride is not None and stride < 1) or not 0 <= held_out < 1:
            raise ValueError("length and stride should be above 0, and held_out from 0 to below 1")
        path = self.default_path() if path is None else path
        if path is None:
            if (validation, names, format, subset, encoding, separator) != (None,) * 6:
                raise oarlock.InputError("The settings say how to read a path, but give none.")
            sources = [TextSource("standard library", standard_library_files(), [])]
        else:
            reading = {"format": format, "subset": subset, "field": field, "separator": separator}
            sources = find_sources(
                path, names=names, validation=validation, encoding=encoding, **reading
            )
        self.check([source.name for source in sources], weights, repeats)
        idle: dict[str, Any] = {
            "field": (field, RECORD_FORMATS),
            "separator": (separator, ["text"]),
        }
        idle |= {"encoding": (encoding, TEXT_FORMATS), "dtype": (dtype, ["tokens"])}
        check_settings_apply(sources, idle)
        made, size = _tokenizer(tokenizer, vocabulary, sources)
        if end_of_text is None and made:
            end_of_text = made.end_of_text
        if end_of_text is not None and not 0 <= end_of_text < size:
            raise oarlock.InputError(f"end_of_text is {end_of_text}, in a vocabulary of {size}.")
        marks = DocumentDelimiters(made.start if made else None, end_of_text)

        def tokens(source: TextSource, files: list[DataFile]) -> TokenSequence:
            if files[0].format == "tokens":
                return TokenSequence([open_token_file(file.path, size, dtype) for file in files])
            if made is None:
                raise oarlock.InputError(f"{files[0].path} is text, and needs a tokenizer.")
            return TokenSequence(
                [tokenize_files(source.name, files, source.field, source.separator, made)]
            )

        def windows(tokens: TokenSequence, span: range, step: int) -> CorpusSplit:
            return CorpusSplit(tokens, span, length, step, marks if confine else None)

        parts = {}
        for source in sources:
            train = tokens(source, source.train)
            held = None
            if not len(train):
                more = f" and {len(source.train) - 1:,} more files" if source.train[1:] else ""
                raise oarlock.InputError(f"There is no text in {source.train[0].path}{more}.")
            boundary = len(train) if source.validation else validation_start(train, held_out, marks)
            if source.validation:
                apart = tokens(source, source.validation)
                held = windows(apart, range(len(apart)), length)
            elif held_out:
                held = windows(train, range(boundary, len(train)), length)
            parts[source.name] = windows(train, range(boundary), stride or length), held
            for split, part in zip(("training", "validation"), parts[source.name], strict=True):
                if part is not None:
                    part.check(f"The {split} split of {source.name}")
        self._length = length
        prompt = "\n\ndef " if path is None else None
        facts = {"vocabulary": size, "end_of_text": end_of_text, "prompt": prompt}
        super().__init__(parts, weights, repeats, made, facts)

    def _width(self, longest: int) -> int:
        return self._length

    def verify(self) -> None:
        """Reads all of each token file that is used in place. A run checks only what it reads."""
        parts: list[Any] = [*self.datasets, *self._held.values()]
        for file in dict.fromkeys(file for part in parts for file in part.tokens.files):
            file.verify()

    def describe(self, sample: Mapping[str, Tensor]) -> str:
        """The window's text, with the token that follows it."""
        tokens = sample["tokens"].tolist()
        scored = (sample["labels"] != IGNORED).nonzero()
        if not len(scored):
            return self._decode(tokens[:1])
        last = int(scored.max())
        return self._decode([*tokens[: last + 1], int(sample["labels"][last])])


def _tokenizer(
    choice: Any, vocabulary: int | None, sources: list[TextSource]
) -> tuple[Tokenizer | None, int]:
    """With the size of the vocabulary. Token files need no more than that."""
    are_ids = all(source.train[0].format == "tokens" for source in sources)
    if choice is None or (choice == "bytes" and are_ids and vocabulary):
        if not vocabulary:
            raise oarlock.InputError("Without a tokenizer, give data.train.vocabulary.")
        return None, vocabulary
    if TRAINED_TOKENIZER.fullmatch(str(choice)):
        made = train_tokenizer(choice, sources)
    else:
        made = load_tokenizer(choice) if isinstance(choice, str | Path) else choice
    if vocabulary is not None and vocabulary < made.size:
        raise oarlock.InputError(f"vocabulary is {vocabulary}, but the tokenizer has {made.size}.")
    return made, vocabulary or made.size
