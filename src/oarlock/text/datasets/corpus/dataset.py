"""Text or token files as a dataset of packed windows, each with the tokens that follow its own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

import oarlock
from oarlock.text.datasets.base import IGNORED, TextDataset
from oarlock.text.datasets.corpus.learning import LEARNED, learn
from oarlock.text.datasets.corpus.standard_library import standard_library
from oarlock.text.datasets.corpus.windows import Marks, Windows, hold_out
from oarlock.text.datasets.preparation import tokenized
from oarlock.text.datasets.sources import Location, Source, find_sources, refuse_idle
from oarlock.text.datasets.token_files import Tokens, open_token_file
from oarlock.text.readers.formats import ENCODED, RECORDS, File, Format
from oarlock.text.tokenizers import Tokenizer, load_tokenizer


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
            sources = [Source("standard library", standard_library(), [])]
        else:
            reading = {"format": format, "subset": subset, "field": field, "separator": separator}
            sources = find_sources(
                path, names=names, validation=validation, encoding=encoding, **reading
            )
        self.check([source.name for source in sources], weights, repeats)
        idle: dict[str, Any] = {"field": (field, RECORDS), "separator": (separator, ["text"])}
        idle |= {"encoding": (encoding, ENCODED), "dtype": (dtype, ["tokens"])}
        refuse_idle(sources, idle)
        made, size = _tokenizer(tokenizer, vocabulary, sources)
        if end_of_text is None and made:
            end_of_text = made.end_of_text
        if end_of_text is not None and not 0 <= end_of_text < size:
            raise oarlock.InputError(f"end_of_text is {end_of_text}, in a vocabulary of {size}.")
        marks = Marks(made.start if made else None, end_of_text)

        def tokens(source: Source, files: list[File]) -> Tokens:
            if files[0].format == "tokens":
                return Tokens([open_token_file(file.path, size, dtype) for file in files])
            if made is None:
                raise oarlock.InputError(f"{files[0].path} is text, and needs a tokenizer.")
            return Tokens([tokenized(source.name, files, source.field, source.separator, made)])

        def windows(tokens: Tokens, span: range, step: int) -> Windows:
            return Windows(tokens, span, length, step, marks if confine else None)

        parts = {}
        for source in sources:
            train, held = tokens(source, source.train), None
            if not len(train):
                more = f" and {len(source.train) - 1:,} more files" if source.train[1:] else ""
                raise oarlock.InputError(f"There is no text in {source.train[0].path}{more}.")
            boundary = len(train) if source.validation else hold_out(train, held_out, marks)
            if source.validation:
                apart = tokens(source, source.validation)
                held = windows(apart, range(len(apart)), length)
            elif held_out:
                held = windows(train, range(boundary, len(train)), length)
            parts[source.name] = windows(train, range(boundary), stride or length), held
            for split, part in zip(("training", "validation"), parts[source.name], strict=True):
                if part is not None:
                    part.check(f"The {split} split of {source.name}")
        self._length, prompt = length, "\n\ndef " if path is None else None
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
        tokens, scored = sample["tokens"].tolist(), (sample["labels"] != IGNORED).nonzero()
        if not len(scored):
            return self._decode(tokens[:1])
        last = int(scored.max())
        return self._decode([*tokens[: last + 1], int(sample["labels"][last])])


def _tokenizer(
    choice: Any, vocabulary: int | None, sources: list[Source]
) -> tuple[Tokenizer | None, int]:
    """With the size of the vocabulary. Token files need no more than that."""
    are_ids = all(source.train[0].format == "tokens" for source in sources)
    if choice is None or (choice == "bytes" and are_ids and vocabulary):
        if not vocabulary:
            raise oarlock.InputError("Without a tokenizer, give data.train.vocabulary.")
        return None, vocabulary
    if LEARNED.fullmatch(str(choice)):
        made = learn(choice, sources)
    else:
        made = load_tokenizer(choice) if isinstance(choice, str | Path) else choice
    if vocabulary is not None and vocabulary < made.size:
        raise oarlock.InputError(f"vocabulary is {vocabulary}, but the tokenizer has {made.size}.")
    return made, vocabulary or made.size
