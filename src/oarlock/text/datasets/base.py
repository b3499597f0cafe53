"""What the text datasets have in common: mixed sources, a validation split and padded batches.

A batch has `tokens` and `labels`, both shaped `[batch, length]`. Each label is the id that follows
its token, or `IGNORED` where there is no loss. If attention must stay within each document, the
batch also has `documents`, which numbers each token's document, and `positions`.
"""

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
"""The label of a token that has no loss. It is the default `ignore_index` of `cross_entropy`."""

TokenSample = dict[str, NDArray[np.int64]]
"""The fields of one sample, before padding."""


class SourceSplit(Protocol):
    """The training or validation samples of one source."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any: ...

    def fingerprint(self) -> str:
        """Returns a text that changes if the samples do."""

    def summary(self) -> str:
        """Returns the split's size in words, for the log."""


class _PaddedMixture(oarlock.Mixture, abc.ABC):
    """A mixture that has one `SourceSplit` for each source, and pads samples into batches."""

    _mixing_fingerprint = ""
    _pads = True
    """Whether `__getitems__` returns a padded batch. If not, it returns a list of samples."""
    _tags_source = False
    """Whether a batch whose samples all come from one source has that name in a field `source`."""

    def _padded_length(self, longest: int) -> int:
        """Returns the length of a batch whose longest sample has `longest` tokens."""
        return longest

    @abc.abstractmethod
    def describe(self, sample: Mapping[str, torch.Tensor]) -> str:
        """Returns a sample as text, for `oarlock samples`."""

    @property
    def data_files(self) -> list[Path]:
        """The user's token files, so that a resume can check them for changes.

        `fingerprint` is not enough for that, because it reads only a sample of each file's ids.
        """
        return [file for split in self.datasets for file in getattr(split, "data_files", ())]

    def fingerprint(self) -> str:
        """Returns a text that identifies the samples and their mixing, which a resume compares."""
        fingerprints = [split.fingerprint() for split in self.datasets]
        return "; ".join([*fingerprints, self._mixing_fingerprint])

    def __getitems__(self, indices: list[int]) -> Any:
        """Returns a batch. Labels are padded with `IGNORED`, other fields with their last value."""
        locations = [self.locate(index) for index in indices]
        samples: list[TokenSample] = [self.datasets[source][index] for source, index in locations]
        if not self._pads:
            return samples
        length = self._padded_length(max(len(sample["tokens"]) for sample in samples))
        batch: dict[str, Any] = {}
        for name in samples[0]:
            field = np.full((len(samples), length), IGNORED)
            for row, sample in zip(field, samples, strict=True):
                values = sample[name]
                row[: len(values)] = values
                if name != "labels":
                    row[len(values) :] = values[-1]
            batch[name] = torch.from_numpy(field)
        if self._tags_source and len({source for source, _ in locations}) == 1:
            batch["source"] = self.names[locations[0][0]]
        return batch

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        batch = self.__getitems__([index])
        if not self._pads:
            return batch[0]
        return {name: field[0] for name, field in batch.items() if name != "source"}


class TextDataset(_PaddedMixture):
    """The base of the text datasets. Its samples are the training splits of all sources.

    It also holds the validation splits. Settings can refer to the dataset as `${facts.corpus}`, and
    pass it to `HeldOut`, which serves those splits.

    Args:
        splits: For each source's name, its training split, and its validation split or None.
        weights: The sources' weights, as for `oarlock.Mixture`.
        repeats: The sources' repeats, as for `oarlock.Mixture`.
        tokenizer: The tokenizer, or None for token files that are used without one.
        facts: Further facts to publish, which settings can refer to as `${facts.NAME}`.
    """

    def __init__(
        self,
        splits: Mapping[str, tuple[SourceSplit, SourceSplit | None]],
        weights: Sequence[float] | None,
        repeats: Sequence[float] | None,
        tokenizer: Tokenizer | None,
        facts: Mapping[str, object],
    ) -> None:
        super().__init__({name: train for name, (train, _) in splits.items()}, weights, repeats)
        self._validation_splits: Mapping[str, SourceSplit] = {
            name: validation for name, (_, validation) in splits.items() if validation is not None
        }
        self.tokenizer = tokenizer
        self._facts = facts
        self._mixing_fingerprint = f"{weights} {repeats}"
        for (name, (train, validation)), share in zip(splits.items(), self.shares, strict=True):
            share_text = f", {share:.1%} of the mix" if len(splits) > 1 else ""
            validation_text = f"; validation {validation.summary()}" if validation else ""
            log.info("%s: %s%s%s", name, train.summary(), share_text, validation_text)

    def default_path(self) -> Location | None:
        """Returns the path to read when none is given. A subclass may download its data here."""
        return None

    @property
    def facts(self) -> dict[str, Any]:
        """The values that settings can refer to as `${facts.NAME}`."""
        return {"tokenizer": self.tokenizer, "corpus": self, **self._facts}

    def _decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids) if self.tokenizer else " ".join(map(str, ids))


class HeldOut(_PaddedMixture):
    """The validation split of a text dataset, which settings give as `${facts.corpus}`."""

    def __init__(self, corpus: TextDataset) -> None:
        if not corpus._validation_splits:
            raise oarlock.InputError(
                "held_out is 0, and there are no validation files. Set data.validation=null."
            )
        super().__init__(corpus._validation_splits)
        self.tokenizer = corpus.tokenizer
        self._corpus = corpus
        self._pads = corpus._pads
        self._tags_source = len(corpus.names) > 1

    def _padded_length(self, longest: int) -> int:
        return self._corpus._padded_length(longest)

    def describe(self, sample: Mapping[str, torch.Tensor]) -> str:
        """Returns a sample as text, in the way that the training split does."""
        return self._corpus.describe(sample)


def source_losses(loss: oarlock.Mean, batch: Mapping[str, Any]) -> dict[str, oarlock.Mean]:
    """Returns the metric `loss/<source>` for a validation batch of a mix, for a task to report.

    When several sources are mixed, each validation batch comes from one of them, and names it in
    `batch["source"]`. For a batch without that field, the result is empty.
    """
    return {f"loss/{batch['source']}": loss} if "source" in batch else {}


def next_token_sample(
    ids: NDArray[np.int64], starts_document: NDArray[np.bool_] | None = None
) -> TokenSample:
    """Makes a sample of `len(ids) - 1` tokens, each labelled with the id that follows it.

    `starts_document` says of each token whether a document begins there. If it is given, the sample
    also has `documents` and `positions`.
    """
    sample = {"tokens": ids[:-1], "labels": ids[1:].copy()}
    if starts_document is not None:
        offsets = np.arange(len(starts_document))
        sample["documents"] = np.cumsum(starts_document) - starts_document[0]
        sample["positions"] = offsets - np.maximum.accumulate(offsets * starts_document)
    return sample
