"""A token for each byte or character. These need no library."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import oarlock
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
