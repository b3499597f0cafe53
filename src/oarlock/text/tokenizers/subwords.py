"""A byte-level BPE that is trained on the corpus."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType

import numpy as np

import oarlock
from oarlock.extras import import_extra
from oarlock.text.tokenizers.base import END_OF_TEXT, TokenIds, Tokenizer

_LEAST_SIZE, _MOST_SIZE = 257, 10_000_000


def _library() -> ModuleType:
    return import_extra("tokenizers", "text", "A BPE tokenizer")


class Subwords(Tokenizer):
    """The end of one text is the start of the next."""

    start = end_of_text = 0

    def __init__(self, definition: str) -> None:
        self._backend = _library().Tokenizer.from_str(definition)
        self.size = self._backend.get_vocab_size()

    @classmethod
    def load(cls, folder: Path) -> "Subwords":
        return cls((folder / "tokenizer.json").read_text("utf-8"))

    @classmethod
    def train(cls, texts: Iterable[str], size: int) -> "Subwords":
        """It is smaller than `size` if the texts run out of pairs to merge."""
        if not _LEAST_SIZE <= size <= _MOST_SIZE:
            raise oarlock.InputError(
                f"A BPE needs a vocabulary of {_LEAST_SIZE} or more, for the bytes and the end of "
                f"a text, and of {_MOST_SIZE:,} at most, but {size} was given."
            )
        library = _library()
        byte_level = library.pre_tokenizers.ByteLevel
        backend = library.Tokenizer(library.models.BPE())
        backend.pre_tokenizer = byte_level(add_prefix_space=False)
        backend.decoder = library.decoders.ByteLevel()
        backend.post_processor = library.processors.TemplateProcessing(
            single=f"{END_OF_TEXT} $A", special_tokens=[(END_OF_TEXT, cls.start)]
        )
        trainer = library.trainers.BpeTrainer(
            vocab_size=size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=byte_level.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        return cls(backend.to_str())

    def encode(self, text: str) -> TokenIds:
        return np.array(self._backend.encode(text, add_special_tokens=False).ids, np.int64)

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [e.ids for e in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(map(int, ids)), skip_special_tokens=False)

    def definition(self) -> str:
        return self._backend.to_str()
