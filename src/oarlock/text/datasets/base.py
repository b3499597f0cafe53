"""What corpora and chat data have in common: sources, a validation split and padded batches."""

import abc
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

import oarlock
from oarlock.text.datasets.sources import Location
from oarlock.text.tokenizers import Tokenizer

log = logging.getLogger(__name__)

IGNORED = -100

TokenSample = dict[str, NDArray[np.int64]]


class SourceSplit(Protocol):
    """One split of one source."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> TokenSample: ...

    def fingerprint(self) -> str: ...

    def summary(self) -> str: ...


class _Batches(oarlock.Mixture, abc.ABC):
    """The parts of one split, whose samples are fetched as padded batches."""

    _mixing = ""
    _names_source = False

    @abc.abstractmethod
    def _width(self, longest: int) -> int:
        """That of a batch whose longest sample is so long."""

    @abc.abstractmethod
    def describe(self, sample: Mapping[str, torch.Tensor]) -> str: ...

    @property
    def data_files(self) -> list[Path]:
        """Files of token ids, of which the fingerprint reads only a part."""
        return [file for part in self.datasets for file in getattr(part, "data_files", ())]

    def fingerprint(self) -> str:
        return "; ".join([*(part.fingerprint() for part in self.datasets), self._mixing])

    def __getitems__(self, indices: list[int]) -> dict[str, Any]:
        places = [self.locate(index) for index in indices]
        rows: list[TokenSample] = [self.datasets[number][index] for number, index in places]
        width = self._width(max(len(row["tokens"]) for row in rows))
        batch: dict[str, Any] = {}
        for name in rows[0]:
            field = np.full((len(rows), width), IGNORED)
            for padded, row in zip(field, rows, strict=True):
                padded[: len(row[name])] = row[name]
                if name != "labels":
                    padded[len(row[name]) :] = row[name][-1]
            batch[name] = torch.from_numpy(field)
        if self._names_source and len({number for number, _ in places}) == 1:
            batch["source"] = self.names[places[0][0]]
        return batch

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        batch = self.__getitems__([index])
        return {name: field[0] for name, field in batch.items() if name != "source"}


class TextDataset(_Batches):
    """The training split. It publishes itself as the fact `corpus`, for `HeldOut`."""

    def __init__(
        self,
        parts: Mapping[str, tuple[SourceSplit, SourceSplit | None]],
        weights: Sequence[float] | None,
        repeats: Sequence[float] | None,
        tokenizer: Tokenizer | None,
        facts: Mapping[str, Any],
    ) -> None:
        super().__init__({name: train for name, (train, _) in parts.items()}, weights, repeats)
        self._held = {name: held for name, (_, held) in parts.items() if held is not None}
        self.tokenizer = tokenizer
        self._facts = facts
        self._mixing = f"{weights} {repeats}"
        for (name, (train, held)), share in zip(parts.items(), self.shares, strict=True):
            mixed = f", {share:.1%} of the mix" if len(parts) > 1 else ""
            validation = f"; validation {held.summary()}" if held else ""
            log.info("%s: %s%s%s", name, train.summary(), mixed, validation)

    def default_path(self) -> Location | None:
        """What is read where no path is given. A subclass may have one."""
        return None

    @property
    def facts(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer, "corpus": self, **self._facts}

    def _decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids) if self.tokenizer else " ".join(map(str, ids))


class HeldOut(_Batches):
    """The validation split of a `Corpus` or a `Chat`, which settings give as `${facts.corpus}`."""

    def __init__(self, corpus: TextDataset) -> None:
        if not corpus._held:
            raise oarlock.InputError(
                "held_out is 0, and there are no validation files. Set data.validation=null."
            )
        super().__init__(corpus._held)
        self.tokenizer = corpus.tokenizer
        self._corpus = corpus
        self._names_source = len(corpus.names) > 1

    def _width(self, longest: int) -> int:
        return self._corpus._width(longest)

    def describe(self, sample: Mapping[str, torch.Tensor]) -> str:
        return self._corpus.describe(sample)


def source_losses(loss: oarlock.Mean, batch: Mapping[str, Any]) -> dict[str, oarlock.Mean]:
    """`loss/<source>`, for a task to return. Each validation batch of a mix is of one source."""
    return {f"loss/{batch['source']}": loss} if "source" in batch else {}


def next_token_sample(
    ids: NDArray[np.int64], opens: NDArray[np.bool_] | None = None
) -> TokenSample:
    """A sample from one more id than it has tokens. `opens` marks each token that begins anew."""
    row = {"tokens": ids[:-1], "labels": ids[1:].copy()}
    if opens is not None:
        places = np.arange(len(opens))
        row["documents"] = np.cumsum(opens) - opens[0]
        row["positions"] = places - np.maximum.accumulate(places * opens)
    return row
