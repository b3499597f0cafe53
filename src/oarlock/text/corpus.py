"""A text as a dataset of windows, each with the tokens that follow its own."""

import functools
import hashlib
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import oarlock
from oarlock.text import files
from oarlock.text.tokenizers import Bytes, Characters, Tokenizer

IGNORED = -100

Split = Literal["train", "validation"]
TokenizerName = Literal["bytes", "characters"]


@functools.lru_cache(maxsize=1)
def _tokenized(path: Path | None, name: str, _changed: object) -> tuple[NDArray[Any], Tokenizer]:
    """Remembered, because both splits ask for it."""
    text = files.standard_library() if path is None else files.read_text(path)
    tokenizer: Tokenizer = Bytes() if name == "bytes" else Characters(text)
    return tokenizer.encode(text), tokenizer


def _last_change(path: Path | None) -> object:
    found = [path, *path.rglob("*")] if path else []
    return tuple((s.st_mtime_ns, s.st_size) for s in (p.stat() for p in found if p.exists()))


class Corpus:
    """The end of the text, a fraction `held_out`, is the validation split.

    Windows start every `stride` tokens. By default they follow one another, and so cover each
    token once; a last one that is short is padded, and its padding is not scored.
    """

    def __init__(
        self,
        path: Path | None = None,
        split: Split = "train",
        length: int = 256,
        stride: int | None = None,
        tokenizer: TokenizerName = "bytes",
        held_out: float = 0.02,
    ) -> None:
        if length < 1 or (stride is not None and stride < 1) or not 0 <= held_out < 1:
            raise ValueError("length and stride should be above 0, and held_out from 0 to below 1")
        tokens, made = _tokenized(path, tokenizer, _last_change(path))
        boundary = int(len(tokens) * (1 - held_out))
        boundary = min(boundary, max(len(tokens) - 2, 0)) if held_out else boundary
        self._tokens = tokens[:boundary] if split == "train" else tokens[boundary:]
        if len(self._tokens) < 2:
            raise oarlock.InputError(
                f"{path} has {len(tokens)} tokens, which leaves too few for the {split} split."
            )
        self._length, self._stride = length, stride or length
        self._settings = f"{self._length} tokens every {self._stride}"
        prompt = "\n\ndef " if path is None else None
        self.facts = {"vocabulary": made.size, "tokenizer": made, "prompt": prompt}

    def fingerprint(self) -> str:
        return f"{hashlib.sha256(self._tokens.data).hexdigest()}, {self._settings}"

    def __len__(self) -> int:
        beyond_first = max(0, len(self._tokens) - 1 - self._length)
        padded = self._stride <= self._length
        return 1 + (-(-beyond_first // self._stride) if padded else beyond_first // self._stride)

    def __getitems__(self, indices: list[int]) -> dict[str, Tensor]:
        places = np.array(indices)[:, None] * self._stride + np.arange(self._length + 1)
        windows = torch.from_numpy(self._tokens.take(places, mode="clip").astype(np.int64))
        is_padding = torch.from_numpy(places[:, 1:] >= len(self._tokens))
        tokens = windows[:, :-1].contiguous()
        return {"tokens": tokens, "labels": windows[:, 1:].masked_fill(is_padding, IGNORED)}

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        index = range(len(self))[index]
        return {name: field[0] for name, field in self.__getitems__([index]).items()}
