"""Conversations in the cache, whole, with a mark on each token that is scored.

Examples as samples: truncated, and packed if asked.
"""

import bisect
import hashlib
import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import oarlock
from oarlock.io.records.formats import DataFile
from oarlock.io.records.streams import ReadCallbacks
from oarlock.text.datasets.base import IGNORED, TokenSample, next_token_sample
from oarlock.text.datasets.chat.conversations import ChatFields, read_conversations
from oarlock.text.datasets.chat.spans import RenderedExample, render_examples
from oarlock.text.datasets.preparation import map_batches, prepare, token_dtype
from oarlock.text.datasets.token_files import FileArray
from oarlock.text.tokenizers import Pretrained

# For each example: where it starts, and the places in it of its first and last scored token.
_INDEX = np.dtype([("start", "<i8"), ("first", "<i4"), ("last", "<i4")])


@dataclass(frozen=True)
class TokenizedExamples:
    ids: FileArray
    scored: FileArray
    index: FileArray
    firsts: FileArray
    """For each example, whether it is the first of its conversation."""
    digest: str

    def read(self, number: int, most: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """It ends with its last scored token, or after `most`."""
        start, _, last = self.index.whole()[number].item()
        span = slice(start, start + min(last + 1, most))
        return self.ids.whole()[span].astype(np.int64), self.scored.whole()[span]


def tokenize_conversations(
    name: str, files: list[DataFile], layout: ChatFields, tokenizer: Pretrained
) -> TokenizedExamples:
    dtypes = {"ids": token_dtype(tokenizer), "scored": np.dtype(bool), "index": _INDEX}
    dtypes["firsts"] = np.dtype(bool)

    def build(folder: Path, watcher: ReadCallbacks) -> dict[str, Any]:
        digest = hashlib.sha256()
        start = 0
        texts = (each for file in files for each in _rendered(file, layout, tokenizer, watcher))
        batches = map_batches(
            lambda batch: _encoded(batch, tokenizer), texts, lambda r: len(r.text)
        )
        with (
            (folder / "ids").open("wb") as all_ids,
            (folder / "scored").open("wb") as all_scored,
            (folder / "index").open("wb") as index,
            (folder / "firsts").open("wb") as firsts,
        ):
            for ids, scored, is_first in itertools.chain.from_iterable(batches):
                firsts.write(bytes([is_first]))
                places = np.flatnonzero(scored)
                ends = (places[0], places[-1]) if len(places) else (np.iinfo("i4").max, 0)
                index.write(np.array((start, *ends), _INDEX).tobytes())
                for file, array in ((all_ids, ids), (all_scored, scored)):
                    file.write(array.data)
                    digest.update(array.data)
                start += len(ids)
        return {"digest": digest.hexdigest()}

    key = ["chat 3", layout, tokenizer.fingerprint, tokenizer.template_inputs]
    folder, notes = prepare(f"Tokenising {name}", key, files, build)
    arrays = {file: FileArray.at(folder / file, dtype) for file, dtype in dtypes.items()}
    return TokenizedExamples(**arrays, digest=notes["digest"])


def _rendered(
    file: DataFile, layout: ChatFields, tokenizer: Pretrained, watcher: ReadCallbacks
) -> Iterator[RenderedExample]:
    unmarked = 0
    for conversation in read_conversations(file, layout, watcher):
        for example in render_examples(conversation, tokenizer):
            unmarked += example.has_unmarked
            yield example
    if unmarked:
        watcher.warn(
            f"{file.path}: in {unmarked:,} examples, the template's generation blocks leave some "
            "of the assistant's text or reasoning unscored."
        )


def _encoded(batch: list[RenderedExample], tokenizer: Pretrained) -> list[tuple[Any, Any, bool]]:
    encoded = tokenizer.encode_with_places([each.text for each in batch])
    dtype = token_dtype(tokenizer)
    results = []
    for (_, spans, _, is_first), (ids, places) in zip(batch, encoded, strict=True):
        starts, ends = np.array(places).reshape(-1, 2).T
        scored = np.zeros(len(ids), bool)
        for start, end in spans:
            scored |= (ends > start) & (starts < end)
        scored[:1] = False  # Nothing comes before it to predict it from.
        results.append((np.array(ids, dtype), scored, is_first))
    return results


log = logging.getLogger(__name__)


class ChatSplit:
    """One split of a source: an example in each sample, or as many as fit."""

    def __init__(
        self,
        examples: TokenizedExamples,
        numbers: NDArray[np.int64],
        length: int,
        pack: bool,
        name: str,
    ) -> None:
        index = examples.index.whole()[numbers]
        is_kept = index["first"] <= length
        if not is_kept.any():
            cause = f"answers within {length} tokens. Raise length" if len(index) else "is left"
            raise oarlock.InputError(f"{name}: no example {cause}.")
        self.truncated = int((index["last"] > length).sum())
        if self.truncated:
            lost = len(index) - int(is_kept.sum())
            log.warning(
                "%s",
                f"{name}: {self.truncated:,} of {len(index):,} examples are truncated to {length} "
                f"tokens. The longest has {index['last'].max():,}."
                + (f" {lost:,} of them have no answer left, and are left out." if lost else ""),
            )
        self._examples = examples
        self._length = length
        self._is_packed = pack
        self._numbers = numbers[is_kept]
        sizes = np.minimum(index["last"][is_kept], length)
        self._tokens = int(sizes.sum())
        self._bounds = np.arange(len(sizes) + 1)
        if pack:
            rows = _best_fit(sizes.tolist(), length)
            self._numbers = self._numbers[np.argsort(rows, kind="stable")]
            self._bounds = np.append(0, np.bincount(rows).cumsum())

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> TokenSample:
        rows = []
        for number in self._numbers[self._bounds[index] : self._bounds[index + 1]]:
            ids, scored = self._examples.read(number, self._length + 1)
            rows.append(next_token_sample(ids))
            rows[-1]["labels"][~scored[1:]] = IGNORED
            if self._is_packed:
                rows[-1]["documents"] = np.full(len(ids) - 1, len(rows) - 1)
                rows[-1]["positions"] = np.arange(len(ids) - 1)
        return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}

    def fingerprint(self) -> str:
        return f"{self._examples.digest}, {len(self._numbers)} in {len(self)} of {self._length}"

    def summary(self) -> str:
        packed = f" in {len(self):,} samples" if self._is_packed else ""
        return (
            f"{len(self._numbers):,} examples{packed} "
            f"({self._tokens:,} tokens, {self.truncated:,} truncated)"
        )


def _best_fit(sizes: list[int], length: int) -> list[int]:
    """Each example's row: of those so far, the one that it leaves the least room in."""
    rows_with_room: dict[int, list[int]] = {}
    rooms: list[int] = []
    new_rows = itertools.count()
    rows = []
    for size in sizes:
        place = bisect.bisect_left(rooms, size)
        if place == len(rooms):
            row = next(new_rows)
            room = length
        else:
            room = rooms[place]
            row = rows_with_room[room].pop()
            if not rows_with_room[room]:
                del rooms[place]
        rows.append(row)
        if not rows_with_room.setdefault(room - size, []):
            bisect.insort(rooms, room - size)
        rows_with_room[room - size].append(row)
    return rows
