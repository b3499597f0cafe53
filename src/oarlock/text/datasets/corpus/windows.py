"""Cuts a span of tokens into samples."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import oarlock
from oarlock.text.datasets.base import IGNORED, Row, shifted
from oarlock.text.datasets.token_files import Tokens

_FURTHEST_MOVE = 1 << 16


@dataclass(frozen=True)
class Marks:
    """The ids that stand between documents."""

    start: int | None
    end: int | None

    def opens(self, tokens: Tokens, first: int, ids: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which of the `ids`, read at `first`, begin a document.

        Without a start token of its own, a document begins with the end of the one before, which is
        where its first token is predicted.
        """
        is_start, is_end = ids == self.start, ids == self.end
        opens = is_start | (is_end & ~np.append(is_start[1:] & ~is_end[1:], False))
        for place in tokens.document_starts(first + 1, first + len(ids)):
            opens[place - first] |= not is_end[place - first - 1]
        return opens


@dataclass(frozen=True)
class Windows:
    """Each holds `length` tokens and the one after. A last one that is short is kept."""

    tokens: Tokens
    span: range
    length: int
    stride: int
    marks: Marks | None
    """Given if attention and positions are confined to each document."""

    def __len__(self) -> int:
        beyond_first = max(0, len(self.span) - 1 - self.length)
        padded = self.stride <= self.length
        return 1 + (-(-beyond_first // self.stride) if padded else beyond_first // self.stride)

    def __getitem__(self, index: int) -> Row:
        first = self.span[index * self.stride]
        ids = self.tokens.read(first, min(first + self.length + 1, self.span.stop))
        if self.marks is None:
            return shifted(ids)
        opens = self.marks.opens(self.tokens, first, ids)
        row = shifted(ids, opens[:-1])
        # A document is scored on its own end, and never on how the next begins.
        row["labels"][opens[1:] & (ids[1:] != self.marks.end)] = IGNORED
        return row

    def check(self, name: str) -> None:
        if len(self.span) < 2:
            raise oarlock.InputError(f"{name} has {len(self.span)} tokens, which is too few.")
        if self.marks == Marks(None, None) and not self.tokens.files[0].index:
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


def hold_out(tokens: Tokens, fraction: float, marks: Marks) -> int:
    """Where the last `fraction` begins, or the start of that document if it is near."""
    if not fraction:
        return len(tokens)
    boundary = min(int(len(tokens) * (1 - fraction)), max(len(tokens) - 2, 0))
    first = boundary - min(len(tokens) - boundary, boundary // 2, _FURTHEST_MOVE)
    starts = np.flatnonzero(marks.opens(tokens, first, tokens.read(first, boundary + 2))[:-1])
    return first + int(starts[-1]) if len(starts) else boundary
