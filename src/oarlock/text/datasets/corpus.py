"""`Corpus`, the dataset for pretraining on text files or token files.

The documents of each source form one long sequence of tokens. A sample is a window of fixed length
in that sequence, so it may hold several documents, or a part of one.
"""

import hashlib
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

import oarlock
from oarlock.io.records.formats import RECORD_FORMATS, TEXT_FORMATS, DataFile, Format
from oarlock.text.datasets.base import IGNORED, TextDataset, TokenSample, next_token_sample
from oarlock.text.datasets.preparation import TRAINED_TOKENIZER, tokenize_files, train_tokenizer
from oarlock.text.datasets.sources import Location, TextSource, check_settings_apply, find_sources
from oarlock.text.datasets.token_files import TokenSequence, open_token_file
from oarlock.text.tokenizers import Pretrained, Tokenizer, load_tokenizer

# The validation split grows by this many tokens at most, so as to begin with a whole document.
_MAX_BOUNDARY_SHIFT = 1 << 16
# These folders hold other packages, tests and generated tables, which are not typical code.
_SKIPPED_STDLIB_FOLDERS = {
    "site-packages",
    "dist-packages",
    "test",
    "tests",
    "idle_test",
    "encodings",
    "pydoc_data",
}


class Corpus(TextDataset):
    """A dataset of windows of tokens, from text files or token files.

    Where `path` is a list, an argument that is a list has an entry for each path.

    Args:
        path: A file, a folder, a glob or an `hf://` address, or a list of them to mix. Without a
            path, the text is the source of Python's standard library.
        length: The number of tokens in a sample.
        tokenizer: `bytes`, `characters`, `bpe`, `bpe:SIZE`, or a Hugging Face tokenizer's name or
            folder. Token files can do without one.
        vocabulary: The size of the vocabulary. Token files without a tokenizer need it. With a
            tokenizer, a larger size pads the vocabulary.
        held_out: The fraction at the end of a source to validate on, if it has no validation files.
        validation: The files to validate on, if their names do not show it.
        weights: Each source's weight in the mix, as for `oarlock.Mixture`.
        repeats: How often each source is repeated, as for `oarlock.Mixture`.
        names: What the log and the metrics call each source.
        format: The format of the files, if their suffixes do not show it.
        subset: The configuration of a data set on the hub.
        encoding: The character encoding of text files.
        field: The field of a record that holds its text. By default it is `text` or `content`.
        separator: The text between the documents of a plain text file.
        confine: Whether attention and positions stay within each document.
        stride: The distance between the starts of two training samples. By default it is `length`.
        dtype: The type of the ids in a token file that has no header.
        end_of_text: The id that ends a document. It is written after each document of a text, and
            token files must have it already. By default it is the tokenizer's.
    """

    _validation_splits: Mapping[str, "CorpusSplit"]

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
        if path is None:
            path = self.default_path()
        if path is None:
            how_to_read = (validation, names, format, subset, encoding, separator)
            if any(setting is not None for setting in how_to_read):
                raise oarlock.InputError("The settings say how to read a path, but give none.")
            sources = [TextSource("standard library", standard_library_files(), [])]
        else:
            sources = find_sources(
                path,
                names=names,
                validation=validation,
                encoding=encoding,
                format=format,
                subset=subset,
                field=field,
                separator=separator,
            )
        self.check([source.name for source in sources], weights, repeats)
        check_settings_apply(
            sources,
            {
                "field": (field, RECORD_FORMATS),
                "separator": (separator, ["text"]),
                "encoding": (encoding, TEXT_FORMATS),
                "dtype": (dtype, ["tokens"]),
            },
        )

        tokenizer, size = _resolve_tokenizer(tokenizer, vocabulary, sources)
        if end_of_text is None and tokenizer:
            end_of_text = tokenizer.end_of_text
        if end_of_text is not None and not 0 <= end_of_text < size:
            raise oarlock.InputError(f"end_of_text is {end_of_text}, in a vocabulary of {size}.")
        has_text = any(source.train[0].format != "tokens" for source in sources)
        if tokenizer and has_text and end_of_text is not None:
            tokenizer = _tokenizer_for_end(tokenizer, end_of_text)
        delimiters = DocumentDelimiters(tokenizer.start if tokenizer else None, end_of_text)

        def make_split(tokens: TokenSequence, span: range, stride: int) -> CorpusSplit:
            return CorpusSplit(tokens, span, length, stride, delimiters if confine else None)

        splits = {}
        for source in sources:
            tokens = _load_tokens(source, source.train, tokenizer, size, dtype, end_of_text)
            if not len(tokens):
                more = f" and {len(source.train) - 1:,} more files" if len(source.train) > 1 else ""
                raise oarlock.InputError(f"There is no text in {source.train[0].path}{more}.")
            train_end = len(tokens)
            validation_split = None
            if source.validation:
                own_tokens = _load_tokens(
                    source, source.validation, tokenizer, size, dtype, end_of_text
                )
                validation_split = make_split(own_tokens, range(len(own_tokens)), length)
            elif held_out:
                train_end = validation_start(tokens, held_out, delimiters)
                validation_split = make_split(tokens, range(train_end, len(tokens)), length)
            train_split = make_split(tokens, range(train_end), stride or length)
            train_split.check(f"The training split of {source.name}")
            if validation_split is not None:
                validation_split.check(f"The validation split of {source.name}")
            splits[source.name] = train_split, validation_split

        self._length = length
        prompt = "\n\ndef " if path is None else None
        facts = {"vocabulary": size, "end_of_text": end_of_text, "prompt": prompt}
        super().__init__(splits, weights, repeats, tokenizer, facts)

    def _padded_length(self, longest: int) -> int:
        return self._length

    def verify(self) -> None:
        """Checks every id in the users' token files, for `oarlock prepare`.

        A run checks only the ids that it reads.
        """
        splits = [*self.datasets, *self._validation_splits.values()]
        for file in dict.fromkeys(file for split in splits for file in split.tokens.files):
            file.verify()

    def describe(self, sample: Mapping[str, Tensor]) -> str:
        """Returns a window's text, without its padding and with the token that follows it."""
        tokens = sample["tokens"].tolist()
        scored = (sample["labels"] != IGNORED).nonzero()
        if not len(scored):
            return self._decode(tokens[:1])
        last = int(scored.max())
        return self._decode([*tokens[: last + 1], int(sample["labels"][last])])


def _resolve_tokenizer(
    choice: str | Tokenizer | None, vocabulary: int | None, sources: list[TextSource]
) -> tuple[Tokenizer | None, int]:
    """Returns the tokenizer that the setting `choice` names, and the size of the vocabulary.

    The tokenizer may be None, because token files need only the size.
    """
    are_token_files = all(source.train[0].format == "tokens" for source in sources)
    # `bytes` is only the default, so it gives way to a vocabulary that is given for token files.
    if choice is None or (choice == "bytes" and are_token_files and vocabulary):
        if not vocabulary:
            raise oarlock.InputError("Without a tokenizer, give data.train.vocabulary.")
        return None, vocabulary
    tokenizer: Tokenizer
    if isinstance(choice, str) and TRAINED_TOKENIZER.fullmatch(choice):
        tokenizer = train_tokenizer(choice, sources)
    elif isinstance(choice, str | Path):
        tokenizer = load_tokenizer(choice)
    else:
        tokenizer = choice
    if vocabulary is not None and vocabulary < tokenizer.size:
        raise oarlock.InputError(
            f"vocabulary is {vocabulary}, but the tokenizer has {tokenizer.size}."
        )
    return tokenizer, vocabulary or tokenizer.size


def _tokenizer_for_end(tokenizer: Tokenizer, end_of_text: int) -> Tokenizer:
    """Returns the tokenizer for text whose documents are to end with `end_of_text`.

    If that is a special token, the tokenizer adopts it, so that generation and exports stop at it.
    An ordinary token stays ordinary, because declaring it special would change how text is split.
    """
    if end_of_text >= tokenizer.size:
        raise oarlock.InputError(
            f"end_of_text is {end_of_text}, but the tokenizer has only {tokenizer.size} tokens. "
            "To end the documents of a text, give the id of one of those."
        )
    if end_of_text == tokenizer.end_of_text:
        return tokenizer
    if isinstance(tokenizer, Pretrained) and end_of_text in tokenizer.added_ids:
        return tokenizer.with_end_of_text(end_of_text)
    return tokenizer


def _load_tokens(
    source: TextSource,
    files: list[DataFile],
    tokenizer: Tokenizer | None,
    vocabulary: int,
    dtype: str | None,
    end_of_text: int | None,
) -> TokenSequence:
    """Returns the tokens of some of a source's files. Text is tokenised unless it is cached."""
    if files[0].format == "tokens":
        return TokenSequence([open_token_file(file.path, vocabulary, dtype) for file in files])
    if tokenizer is None:
        raise oarlock.InputError(f"{files[0].path} is text, and needs a tokenizer.")
    file = tokenize_files(
        source.name, files, source.field, source.separator, tokenizer, end_of_text
    )
    return TokenSequence([file])


@dataclass(frozen=True)
class DocumentDelimiters:
    """The ids that start and end a document. Either may be absent, and they may be the same."""

    start: int | None
    end: int | None

    def find_starts(
        self, tokens: TokenSequence, offset: int, ids: NDArray[np.int64]
    ) -> NDArray[np.bool_]:
        """Returns a mask of the `ids` that begin a document. `ids[0]` is at `offset` in `tokens`.

        A document without a start token begins with the previous document's end token, because that
        is the position at which the new document's first token is predicted.
        """
        is_start = ids == self.start
        is_end = ids == self.end
        start_follows = np.append(is_start[1:] & ~is_end[1:], False)
        starts = is_start | (is_end & ~start_follows)
        # Megatron's index also knows of documents that no token delimits.
        for start in tokens.document_starts(offset + 1, offset + len(ids)):
            starts[start - offset] |= not is_end[start - offset - 1]
        return starts


@dataclass(frozen=True)
class CorpusSplit:
    """The training or validation samples of one source, as windows over a range of its tokens.

    Attributes:
        tokens: The source's tokens.
        span: The range of offsets in `tokens` that belongs to this split.
        length: The number of tokens in a sample. The last sample is kept even if it is shorter.
        stride: The distance between the starts of two samples.
        delimiters: The ids that delimit documents, if attention and positions are confined to each
            document. Otherwise it is None.
    """

    tokens: TokenSequence
    span: range
    length: int
    stride: int
    delimiters: DocumentDelimiters | None

    def __len__(self) -> int:
        beyond_first_window = max(0, len(self.span) - 1 - self.length)
        if self.stride > self.length:  # Tokens are skipped anyway, so a short window is not added.
            return 1 + beyond_first_window // self.stride
        return 1 + (beyond_first_window + self.stride - 1) // self.stride

    def __getitem__(self, index: int) -> TokenSample:
        offset = self.span[index * self.stride]
        ids = self.tokens.read(offset, min(offset + self.length + 1, self.span.stop))
        if self.delimiters is None:
            return next_token_sample(ids)
        starts = self.delimiters.find_starts(self.tokens, offset, ids)
        sample = next_token_sample(ids, starts[:-1])
        # A document is scored on its own end token, but never on how the next document begins.
        sample["labels"][starts[1:] & (ids[1:] != self.delimiters.end)] = IGNORED
        return sample

    def check(self, name: str) -> None:
        """Raises if the split is too short, or if `confine` is set but no documents are marked.

        `name` is what the error message calls this split.
        """
        if len(self.span) < 2:
            raise oarlock.InputError(f"{name} has {len(self.span)} tokens, which is too few.")
        if self.delimiters == DocumentDelimiters(None, None) and not self.tokens.files[0].index:
            raise oarlock.InputError(
                f"confine has no effect. {name} has no token that ends a document. For token "
                "files, give it in data.train.end_of_text."
            )

    @property
    def data_files(self) -> list[Path]:
        """The token files that are the user's own, and not in the cache."""
        return [file.ids.path for file in self.tokens.files if not file.digest]

    def fingerprint(self) -> str:
        """Returns a text that changes if the tokens or the windows do."""
        files = " ".join(file.fingerprint() for file in self.tokens.files)
        content = hashlib.sha256(files.encode()).hexdigest()
        return f"{content} {self.span}, {self.length} tokens every {self.stride}"

    def summary(self) -> str:
        """Returns the number of tokens, for the log."""
        return f"{len(self.span):,} tokens"


def validation_start(tokens: TokenSequence, fraction: float, delimiters: DocumentDelimiters) -> int:
    """Returns the offset at which the last `fraction` of the tokens begins.

    If a document starts shortly before that offset, its start is returned instead, so that the
    document is not divided between training and validation.
    """
    boundary = min(int(len(tokens) * (1 - fraction)), max(len(tokens) - 2, 0))
    earliest = boundary - min(len(tokens) - boundary, boundary // 2, _MAX_BOUNDARY_SHIFT)
    ids = tokens.read(earliest, boundary + 2)
    starts = np.flatnonzero(delimiters.find_starts(tokens, earliest, ids)[:-1])
    return earliest + int(starts[-1]) if len(starts) else boundary


def standard_library_files() -> list[DataFile]:
    """Returns the source files of Python's standard library, a corpus that needs no download."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = []
    for entry in sorted(root.iterdir()):
        if entry.name not in _SKIPPED_STDLIB_FOLDERS:
            paths += sorted(entry.rglob("*.py")) if entry.is_dir() else [entry]
    files = [
        DataFile(path, "text", is_loose=True)
        for path in paths
        if path.suffix == ".py" and _SKIPPED_STDLIB_FOLDERS.isdisjoint(path.relative_to(root).parts)
    ]
    if not files:
        raise oarlock.InputError("This Python has no source files. Give data.path some text.")
    return files
