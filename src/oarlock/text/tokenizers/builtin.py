"""The tokenizers for training from scratch: bytes, characters, and a BPE trained on the corpus.

Only the BPE needs the `tokenizers` library. Each can describe itself as a `tokenizer.json`, so an
export loads in `transformers`. Each has a `load`, with which a run's saved copy is read back.
"""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType

import numpy as np

import oarlock
from oarlock.extras import import_extra
from oarlock.text.tokenizers.base import END_OF_TEXT, TokenIds, Tokenizer

_MIN_BPE_SIZE = 257
_MAX_BPE_SIZE = 10_000_000


class Bytes(Tokenizer):
    """A token for each byte of UTF-8. The byte 255, which UTF-8 never uses, ends a text."""

    size = 256
    end_of_text = 255

    @classmethod
    def load(cls, folder: Path) -> "Bytes":
        """Returns the tokenizer. It has no state, so nothing is read from `folder`."""
        return cls()

    def encode(self, text: str) -> TokenIds:
        """Returns the bytes of a text."""
        return np.frombuffer(text.encode().replace(END_OF_TEXT.encode(), b"\xff"), np.uint8)

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of some bytes, with U+FFFD wherever they are not valid UTF-8."""
        content = bytes(map(int, ids)).replace(b"\xff", END_OF_TEXT.encode())
        return content.decode(errors="replace")

    def definition(self) -> str:
        """Returns the `tokenizer.json` of a byte-level BPE that has no merges."""
        # A byte-level vocabulary spells the unprintable bytes as the characters from 256 up.
        unprintable = [*range(33), *range(127, 161), 173]
        tokens = [
            chr(256 + unprintable.index(byte) if byte in unprintable else byte)
            for byte in range(255)
        ]
        flags = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
        stage = {"type": "ByteLevel", **flags}
        return _bpe_without_merges([*tokens, END_OF_TEXT], 255, pre_tokenizer=stage, decoder=stage)


class Characters(Tokenizer):
    """A token for each of the given characters, in the order of their code points.

    With `ends_texts`, the vocabulary also has an end-of-text token, after all the characters.
    """

    def __init__(self, characters: Iterable[str], ends_texts: bool = False) -> None:
        alphabet = sorted(set(characters))
        self._tokens = [*alphabet, END_OF_TEXT] if ends_texts else alphabet
        self.size = len(self._tokens)
        self.end_of_text = len(alphabet) if ends_texts else None
        # This table maps a code point to its id, or to -1 if the character is unknown. Code points
        # beyond the table are clipped to its last entry, which is always -1.
        points = _code_points("".join(alphabet))
        self._id_of_code_point = np.full(int(points.max(initial=0)) + 2, -1, np.int32)
        self._id_of_code_point[points] = np.arange(len(points))

    @classmethod
    def load(cls, folder: Path) -> "Characters":
        """Loads the tokenizer that `save` wrote."""
        tokens = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
        return cls(tokens.keys() - {END_OF_TEXT}, END_OF_TEXT in tokens)

    def encode(self, text: str) -> TokenIds:
        """Returns an id for each character, and raises for a character that has none."""
        if self.end_of_text is not None and END_OF_TEXT in text:
            end = np.array([self.end_of_text])
            parts = []
            for part in text.split(END_OF_TEXT):
                parts += [self.encode(part), end]
            return np.concatenate(parts[:-1])
        ids = self._id_of_code_point.take(_code_points(text), mode="clip")
        if ids.min(initial=0) < 0:
            raise oarlock.InputError(f"The training text has no character {text[ids.argmin()]!r}.")
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of some ids."""
        return "".join(self._tokens[token] for token in ids)

    def definition(self) -> str:
        """Returns the `tokenizer.json` of a BPE that has no merges."""
        return _bpe_without_merges(self._tokens, self.end_of_text, decoder={"type": "Fuse"})


def _code_points(text: str) -> TokenIds:
    return np.frombuffer(text.encode("utf-32-le"), np.dtype("<u4"))


def _bpe_without_merges(tokens: list[str], end_of_text: int | None, **stages: object) -> str:
    """Returns a `tokenizer.json` for these tokens, with further `stages` such as `decoder`."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    end_token = {"id": end_of_text, "content": END_OF_TEXT, "special": True, **flags}
    added_tokens = [] if end_of_text is None else [end_token]
    model = {"type": "BPE", "vocab": {token: n for n, token in enumerate(tokens)}, "merges": []}
    return json.dumps({"version": "1.0", "added_tokens": added_tokens, "model": model, **stages})


class Subwords(Tokenizer):
    """A byte-level BPE, made from the content of a `tokenizer.json`.

    The token 0 both ends one text and starts the next.
    """

    start = 0
    end_of_text = 0

    def __init__(self, definition: str) -> None:
        self._backend = _import_tokenizers().Tokenizer.from_str(definition)
        self.size = self._backend.get_vocab_size()

    @classmethod
    def load(cls, folder: Path) -> "Subwords":
        """Loads the tokenizer that `save` wrote."""
        return cls((folder / "tokenizer.json").read_text("utf-8"))

    @classmethod
    def train(cls, texts: Iterable[str], size: int) -> "Subwords":
        """Trains a BPE of `size` tokens. It has fewer if the texts run out of pairs to merge."""
        if not _MIN_BPE_SIZE <= size <= _MAX_BPE_SIZE:
            raise oarlock.InputError(
                f"A BPE needs a vocabulary of {_MIN_BPE_SIZE} or more, for the bytes and the end "
                f"of a text, and of {_MAX_BPE_SIZE:,} at most, but {size} was given."
            )
        tokenizers = _import_tokenizers()
        byte_level = tokenizers.pre_tokenizers.ByteLevel
        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        backend.pre_tokenizer = byte_level(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{END_OF_TEXT} $A", special_tokens=[(END_OF_TEXT, cls.start)]
        )
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=byte_level.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        return cls(backend.to_str())

    def encode(self, text: str) -> TokenIds:
        """Returns a text's ids, without a start token."""
        return np.array(self._backend.encode(text, add_special_tokens=False).ids, np.int64)

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """Encodes several texts, on all cores."""
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of some ids, with any end-of-text token written out."""
        return self._backend.decode(list(map(int, ids)), skip_special_tokens=False)

    def definition(self) -> str:
        """Returns the content of this tokenizer's `tokenizer.json`."""
        return self._backend.to_str()


def _import_tokenizers() -> ModuleType:
    return import_extra("tokenizers", "text", "A BPE tokenizer")
