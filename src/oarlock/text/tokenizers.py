"""Text as token ids, and back."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

import oarlock


class Tokenizer(Protocol):
    size: int

    def encode(self, text: str) -> NDArray[Any]: ...

    def decode(self, ids: Sequence[int]) -> str: ...


class Bytes:
    size = 256

    def encode(self, text: str) -> NDArray[np.uint8]:
        return np.frombuffer(text.encode(), np.uint8)

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(ids).decode(errors="replace")


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), np.dtype("<u4"))


class Characters:
    """The distinct characters of a text, in the order of their code points."""

    def __init__(self, text: str) -> None:
        self._alphabet = "".join(sorted(set(text)))
        self.size = len(self._alphabet)

    def encode(self, text: str) -> NDArray[Any]:
        if unknown := set(text) - set(self._alphabet):
            raise oarlock.InputError(f"The training text has no character {min(unknown)!r}.")
        ids = np.searchsorted(_code_points(self._alphabet), _code_points(text))
        return ids.astype(np.min_scalar_type(self.size))

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self._alphabet[token] for token in ids)
