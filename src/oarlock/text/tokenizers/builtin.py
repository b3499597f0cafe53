"""A token for each byte or character. These need no library.

A byte-level BPE that is trained on the corpus.
"""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

import oarlock
from oarlock.extras import import_extra
from oarlock.text.tokenizers.base import END_OF_TEXT, TokenIds, Tokenizer


def _definition(tokens: list[str], end_of_text: int | None, **stages: Any) -> str:
    """A BPE without merges."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = {"id": end_of_text, "content": END_OF_TEXT, "special": True, **flags}
    model = {"type": "BPE", "vocab": {token: n for n, token in enumerate(tokens)}, "merges": []}
    added_tokens = [] if end_of_text is None else [added]
    return json.dumps({"version": "1.0", "added_tokens": added_tokens, "model": model, **stages})


class Bytes(Tokenizer):
    """UTF-8 never uses the byte 255, so that one ends a text."""

    size = 256
    end_of_text = 255

    @classmethod
    def load(cls, folder: Path) -> "Bytes":
        return cls()

    def encode(self, text: str) -> TokenIds:
        return np.frombuffer(text.encode().replace(END_OF_TEXT.encode(), b"\xff"), np.uint8)

    def decode(self, ids: Sequence[int]) -> str:
        content = bytes(map(int, ids)).replace(b"\xff", END_OF_TEXT.encode())
        return content.decode(errors="replace")

    def definition(self) -> str:
        # Byte-level vocabularies spell the bytes that do not print as characters from 256 up.
        hidden = [*range(33), *range(127, 161), 173]
        tokens = [chr(256 + hidden.index(n) if n in hidden else n) for n in range(255)]
        flags = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
        stage = {"type": "ByteLevel", **flags}
        return _definition([*tokens, END_OF_TEXT], 255, pre_tokenizer=stage, decoder=stage)


def _code_points(text: str) -> TokenIds:
    return np.frombuffer(text.encode("utf-32-le"), np.dtype("<u4"))


class Characters(Tokenizer):
    """Distinct characters in the order of their code points, then the end of a text if asked."""

    def __init__(self, characters: Iterable[str], ends_texts: bool = False) -> None:
        alphabet = sorted(set(characters))
        self._tokens = [*alphabet, END_OF_TEXT] if ends_texts else alphabet
        self.size = len(self._tokens)
        self.end_of_text = len(alphabet) if ends_texts else None
        # The last entry stands for all the code points above those known.
        points = _code_points("".join(alphabet))
        self._ids = np.full(int(points.max(initial=0)) + 2, -1, np.int32)
        self._ids[points] = np.arange(len(points))

    @classmethod
    def load(cls, folder: Path) -> "Characters":
        tokens = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
        return cls(tokens.keys() - {END_OF_TEXT}, END_OF_TEXT in tokens)

    def encode(self, text: str) -> TokenIds:
        if self.end_of_text is not None and END_OF_TEXT in text:
            end = np.array([self.end_of_text])
            parts = [ids for part in text.split(END_OF_TEXT) for ids in (self.encode(part), end)]
            return np.concatenate(parts[:-1])
        ids = self._ids.take(_code_points(text), mode="clip")
        if ids.min(initial=0) < 0:
            raise oarlock.InputError(f"The training text has no character {text[ids.argmin()]!r}.")
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self._tokens[token] for token in ids)

    def definition(self) -> str:
        return _definition(self._tokens, self.end_of_text, decoder={"type": "Fuse"})


_LEAST_SIZE = 257
_MOST_SIZE = 10_000_000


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
