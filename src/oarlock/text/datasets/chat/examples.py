"""Tokenises conversations into the cache, and turns the cached examples into samples.

The cache has every example at its full length, with a flag on each token that is scored. Truncating
and packing come later, in `ChatSplit`, so a change of `length` or `pack` tokenises nothing again.
"""

import bisect
import hashlib
import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import oarlock
from oarlock.io.records.formats import DataFile
from oarlock.io.records.streams import ReadCallbacks
from oarlock.text.datasets.base import IGNORED, TokenSample, next_token_sample
from oarlock.text.datasets.chat.conversations import ChatFields, read_conversations
from oarlock.text.datasets.chat.pieces import (
    PiecewiseExample,
    encode_pieces,
    holds_pieces,
    read_pieces,
)
from oarlock.text.datasets.chat.spans import RenderedExample, render_examples
from oarlock.text.datasets.preparation import map_batches, prepare, token_dtype
from oarlock.text.datasets.token_files import FileArray
from oarlock.text.tokenizers import Pretrained
from oarlock.text.tokenizers.base import TokenIds

log = logging.getLogger(__name__)

# `start` is an example's offset among all ids. `first` and `last` are the offsets of its first and
# last scored token, counted from `start`.
_INDEX_DTYPE = np.dtype([("start", "<i8"), ("first", "<i4"), ("last", "<i4")])
# An example with no scored token gets a `first` beyond any length, so that it is always left out.
_NOTHING_SCORED = (np.iinfo("i4").max, 0)


@dataclass(frozen=True)
class TokenizedExamples:
    """The cached examples of some files.

    Attributes:
        ids: The token ids of all examples, one example after another.
        scored: For each of those tokens, whether it has a loss.
        index: For each example, an entry of `_INDEX_DTYPE`.
        is_first: For each example, whether it is the first of its conversation.
        digest: A hash of `ids` and `scored`.
    """

    ids: FileArray
    scored: FileArray
    index: FileArray
    is_first: FileArray
    digest: str

    def read(self, example: int, max_tokens: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Returns an example's ids, and whether each is scored.

        They end with the example's last scored token, or after `max_tokens` if that comes first.
        """
        start, _, last = self.index.numpy()[example].item()
        span = slice(start, start + min(last + 1, max_tokens))
        return self.ids.numpy()[span].astype(np.int64), self.scored.numpy()[span]


def tokenize_conversations(
    name: str, files: list[DataFile], fields: ChatFields, tokenizer: Pretrained
) -> TokenizedExamples:
    """Returns the examples in the files of the source `name`, and caches them the first time."""

    def build(folder: Path, callbacks: ReadCallbacks) -> dict[str, object]:
        digest = hashlib.sha256()
        start = 0
        rendered = (
            example
            for file in files
            for example in _render_file(file, fields, tokenizer, callbacks)
        )
        batches = map_batches(
            lambda batch: _encode_examples(batch, tokenizer),
            rendered,
            size=lambda example: len(example.text),
        )
        with (
            (folder / "ids").open("wb") as ids_file,
            (folder / "scored").open("wb") as scored_file,
            (folder / "index").open("wb") as index_file,
            (folder / "firsts").open("wb") as is_first_file,
        ):
            for ids, scored, is_first in itertools.chain.from_iterable(batches):
                is_first_file.write(bytes([is_first]))
                offsets = np.flatnonzero(scored)
                first, last = (offsets[0], offsets[-1]) if len(offsets) else _NOTHING_SCORED
                index_file.write(np.array((start, first, last), _INDEX_DTYPE).tobytes())
                ids_file.write(ids.data)
                scored_file.write(scored.data)
                digest.update(ids.data)
                digest.update(scored.data)
                start += len(ids)
        return {"digest": digest.hexdigest()}

    key = ["chat 3", fields, tokenizer.fingerprint, tokenizer.template_fingerprint]
    folder, notes = prepare(f"Tokenising {name}", key, files, build)
    return TokenizedExamples(
        ids=FileArray.from_file(folder / "ids", token_dtype(tokenizer)),
        scored=FileArray.from_file(folder / "scored", bool),
        index=FileArray.from_file(folder / "index", _INDEX_DTYPE),
        is_first=FileArray.from_file(folder / "firsts", bool),
        digest=notes["digest"],
    )


def _render_file(
    file: DataFile, fields: ChatFields, tokenizer: Pretrained, callbacks: ReadCallbacks
) -> Iterator[RenderedExample | PiecewiseExample]:
    if holds_pieces(file):
        if any(fields):
            raise oarlock.InputError(
                f"{file.path} has pieces of text with has_loss, and no fields or roles. So field, "
                "prompt_field, response_field and system have no effect on it."
            )
        yield from read_pieces(file, callbacks)
        return
    unmarked = 0
    for conversation in read_conversations(file, fields, callbacks):
        for example in render_examples(conversation, tokenizer):
            unmarked += example.has_unmarked
            yield example
    if unmarked:
        callbacks.warn(
            f"{file.path}: in {unmarked:,} examples, the template's generation blocks leave some "
            "of the assistant's text or reasoning unscored."
        )


class _EncodedExample(NamedTuple):
    ids: TokenIds
    scored: NDArray[np.bool_]
    is_first: bool


def _encode_examples(
    batch: list[RenderedExample | PiecewiseExample], tokenizer: Pretrained
) -> list[_EncodedExample]:
    """Tokenises examples. A token is scored if any of its characters lies in a scored span."""
    rendered = [example.text for example in batch if isinstance(example, RenderedExample)]
    encoded = iter(tokenizer.encode_with_offsets(rendered))
    dtype = token_dtype(tokenizer)
    results = []
    for example in batch:
        if isinstance(example, PiecewiseExample):
            ids, has_loss = encode_pieces(example, tokenizer)
            scored = np.array(has_loss, bool)
            is_first = True
        else:
            ids, offsets = next(encoded)
            token_starts, token_ends = np.array(offsets).reshape(-1, 2).T
            scored = np.zeros(len(ids), bool)
            for start, end in example.spans:
                scored |= (token_ends > start) & (token_starts < end)
            is_first = example.is_first
        scored[:1] = False  # The first token has nothing before it to be predicted from.
        results.append(_EncodedExample(np.array(ids, dtype), scored, is_first))
    return results


class ChatSplit:
    """The training or validation samples of one source.

    Args:
        examples: The source's examples.
        selected: The indices of the examples that belong to this split.
        length: The most tokens in a sample. A longer example is truncated, and is left out if none
            of its scored tokens remain.
        pack: Whether a sample holds as many examples as fit, or only one.
        name: What warnings and errors call this split.
    """

    def __init__(
        self,
        examples: TokenizedExamples,
        selected: NDArray[np.int64],
        length: int,
        pack: bool,
        name: str,
    ) -> None:
        index = examples.index.numpy()[selected]
        is_kept = index["first"] <= length
        if not is_kept.any():
            cause = f"answers within {length} tokens. Raise length" if len(index) else "is left"
            raise oarlock.InputError(f"{name}: no example {cause}.")
        self._truncated = int((index["last"] > length).sum())
        if self._truncated:
            warning = (
                f"{name}: {self._truncated:,} of {len(index):,} examples are truncated to {length} "
                f"tokens. The longest has {index['last'].max():,}."
            )
            dropped = len(index) - int(is_kept.sum())
            if dropped:
                warning += f" {dropped:,} of them have no answer left, and are left out."
            log.warning("%s", warning)
        self._examples = examples
        self._length = length
        self._is_packed = pack
        sizes = np.minimum(index["last"][is_kept], length)
        self._token_count = int(sizes.sum())
        # Sample `i` consists of the examples `_order[_bounds[i] : _bounds[i + 1]]`.
        self._order = selected[is_kept]
        self._bounds = np.arange(len(sizes) + 1)
        if pack:
            bins = _pack_best_fit(sizes.tolist(), length)
            self._order = self._order[np.argsort(bins, kind="stable")]
            self._bounds = np.append(0, np.bincount(bins).cumsum())

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> TokenSample:
        parts: list[TokenSample] = []
        for example in self._order[self._bounds[index] : self._bounds[index + 1]]:
            ids, scored = self._examples.read(example, self._length + 1)
            part = next_token_sample(ids)
            part["labels"][~scored[1:]] = IGNORED
            if self._is_packed:
                part["documents"] = np.full(len(ids) - 1, len(parts))
                part["positions"] = np.arange(len(ids) - 1)
            parts.append(part)
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def fingerprint(self) -> str:
        """Returns a text that changes if the examples, their number or their packing do."""
        return f"{self._examples.digest}, {len(self._order)} in {len(self)} of {self._length}"

    def summary(self) -> str:
        """Returns the numbers of examples and tokens, for the log."""
        packed = f" in {len(self):,} samples" if self._is_packed else ""
        return (
            f"{len(self._order):,} examples{packed} "
            f"({self._token_count:,} tokens, {self._truncated:,} truncated)"
        )


def _pack_best_fit(sizes: list[int], capacity: int) -> list[int]:
    """Returns a bin for each item: the fullest so far that has room for it, or else a new one."""
    bins_by_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # The distinct amounts of room that the bins have left, sorted.
    new_bins = itertools.count()
    assignment = []
    for size in sizes:
        index = bisect.bisect_left(rooms, size)
        if index == len(rooms):
            chosen = next(new_bins)
            room = capacity
        else:
            room = rooms[index]
            chosen = bins_by_room[room].pop()
            if not bins_by_room[room]:
                del rooms[index]
        assignment.append(chosen)
        room -= size
        bins = bins_by_room.setdefault(room, [])
        if not bins:
            bisect.insort(rooms, room)
        bins.append(chosen)
    return assignment
