"""What corpora and chat data have in common: sources, a validation split and padded batches."""

import copy
import logging
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray

import oarlock
from oarlock.text.tokenizers import Tokenizer

log = logging.getLogger(__name__)

IGNORED = -100

Row = dict[str, NDArray[np.int64]]


class Part(Protocol):
    """One split of one source."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row: ...

    def fingerprint(self) -> str: ...

    def summary(self) -> str: ...


class TextDataset(oarlock.Mixture):
    """The training split. It publishes itself as the fact `corpus`, for `validation_of`."""

    default_path: str | None = None
    """For a recipe to set."""

    def __init__(
        self,
        parts: Mapping[str, tuple[Part, Part | None]],
        weights: Sequence[float] | None,
        repeats: Sequence[float] | None,
        tokenizer: Tokenizer | None,
        facts: Mapping[str, Any],
    ) -> None:
        super().__init__({name: train for name, (train, _) in parts.items()}, weights, repeats)
        self._held = {name: held for name, (_, held) in parts.items() if held is not None}
        self._mixing, self._names_source = f"{weights} {repeats}", False
        self.tokenizer, self._facts = tokenizer, facts
        for (name, (train, held)), share in zip(parts.items(), self.shares, strict=True):
            mixed = f", {share:.1%} of the mix" if len(parts) > 1 else ""
            validation = f"; validation {held.summary()}" if held else ""
            log.info("%s: %s%s%s", name, train.summary(), mixed, validation)

    @property
    def facts(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer, "corpus": self, **self._facts}

    def validation(self) -> Self:
        if not self._held:
            raise oarlock.InputError(
                "held_out is 0, and there are no validation files. Set data.validation=null."
            )
        held = copy.copy(self)
        oarlock.Mixture.__init__(held, self._held)
        held._mixing, held._names_source = "", len(self.names) > 1
        return held

    def fingerprint(self) -> str:
        return "; ".join([*(part.fingerprint() for part in self.datasets), self._mixing])

    def width(self, longest: int) -> int:
        """That of a batch whose longest sample is so long."""
        return longest

    def __getitems__(self, indices: list[int]) -> dict[str, Any]:
        places = [self.locate(index) for index in indices]
        rows: list[Row] = [self.datasets[number][index] for number, index in places]
        width = self.width(max(len(row["tokens"]) for row in rows))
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

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids) if self.tokenizer else " ".join(map(str, ids))


def validation_of(corpus: TextDataset) -> TextDataset:
    return corpus.validation()


def source_losses(loss: oarlock.Mean, batch: Mapping[str, Any]) -> dict[str, oarlock.Mean]:
    """`loss/<source>`, for a task to return. Each validation batch of a mix is of one source."""
    return {f"loss/{batch['source']}": loss} if "source" in batch else {}


def shifted(ids: NDArray[np.int64], opens: NDArray[np.bool_] | None = None) -> Row:
    """A sample from one more id than it has tokens. `opens` marks each token that begins anew."""
    row = {"tokens": ids[:-1], "labels": ids[1:].copy()}
    if opens is not None:
        places = np.arange(len(opens))
        row["documents"] = np.cumsum(opens) - opens[0]
        row["positions"] = places - np.maximum.accumulate(places * opens)
    return row
