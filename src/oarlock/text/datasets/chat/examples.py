"""Conversations in the cache, whole, with a mark on each token that is scored."""

import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.text.datasets.chat.conversations import Layout, conversations
from oarlock.text.datasets.chat.spans import Rendered, rendered
from oarlock.text.datasets.preparation import id_type, in_batches, prepare
from oarlock.text.datasets.token_files import Array
from oarlock.text.readers.formats import File
from oarlock.text.readers.streams import Watcher
from oarlock.text.tokenizers import Pretrained

# For each example: where it starts, and the places in it of its first and last scored token.
_INDEX = np.dtype([("start", "<i8"), ("first", "<i4"), ("last", "<i4")])


@dataclass(frozen=True)
class Examples:
    ids: Array
    scored: Array
    index: Array
    firsts: Array
    """For each example, whether it is the first of its conversation."""
    digest: str

    def read(self, number: int, most: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """It ends with its last scored token, or after `most`."""
        start, _, last = self.index.whole()[number].item()
        span = slice(start, start + min(last + 1, most))
        return self.ids.whole()[span].astype(np.int64), self.scored.whole()[span]


def examples(name: str, files: list[File], layout: Layout, tokenizer: Pretrained) -> Examples:
    dtypes = {"ids": id_type(tokenizer), "scored": np.dtype(bool), "index": _INDEX}
    dtypes["firsts"] = np.dtype(bool)

    def build(folder: Path, watcher: Watcher) -> dict[str, Any]:
        digest, start = hashlib.sha256(), 0
        texts = (each for file in files for each in _rendered(file, layout, tokenizer, watcher))
        batches = in_batches(lambda batch: _encoded(batch, tokenizer), texts, lambda r: len(r.text))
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
    arrays = {file: Array.at(folder / file, dtype) for file, dtype in dtypes.items()}
    return Examples(**arrays, digest=notes["digest"])


def _rendered(
    file: File, layout: Layout, tokenizer: Pretrained, watcher: Watcher
) -> Iterator[Rendered]:
    unmarked = 0
    for conversation in conversations(file, layout, watcher):
        for example in rendered(conversation, tokenizer):
            unmarked += example.has_unmarked
            yield example
    if unmarked:
        watcher.warn(
            f"{file.path}: in {unmarked:,} examples, the template's generation blocks leave some "
            "of the assistant's text or reasoning unscored."
        )


def _encoded(batch: list[Rendered], tokenizer: Pretrained) -> list[tuple[Any, Any, bool]]:
    encoded, dtype = tokenizer.encode_with_places([each.text for each in batch]), id_type(tokenizer)
    results = []
    for (_, spans, _, is_first), (ids, places) in zip(batch, encoded, strict=True):
        starts, ends = np.array(places).reshape(-1, 2).T
        scored = np.zeros(len(ids), bool)
        for start, end in spans:
            scored |= (ends > start) & (starts < end)
        scored[:1] = False  # Nothing comes before it to predict it from.
        results.append((np.array(ids, dtype), scored, is_first))
    return results
