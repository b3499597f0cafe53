"""A model as it reads from one side of a gap towards the other, with a key-value cache."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from oarlock.recipes.bst.stack import Network, Reading


@dataclass(frozen=True)
class Gap:
    """Up to `most` tokens are missing. Each side includes its bounding end-of-text."""

    prefix: list[int]
    suffix: list[int]
    most: int


class Reader:
    """It has read the gap's prefix, or in `reverse` its suffix, and knows of the other side."""

    scores: Tensor
    """The log of each token's probability of being read next."""

    def __init__(self, model: Network, gap: Gap, reverse: bool, vocabulary: int) -> None:
        self._model, self._vocabulary, self._device = model, vocabulary, model.embed.weight.device
        near, far = (gap.suffix[::-1], gap.prefix) if reverse else (gap.prefix, gap.suffix)
        self._reading = Reading(torch.tensor([far], device=self._device), reverse)
        self._window: list[int] = []
        self.read(near)

    def copy(self) -> "Reader":
        """One that goes its own way from here."""
        other = copy.copy(self)
        other._reading = self._reading.copy()
        return other

    def read(self, tokens: Sequence[int]) -> float:
        """Returns the log of the tokens' probability. Those that open the text are not scored."""
        total, left, length = 0.0, list(tokens), self._model.shape.length
        while left:
            again = self._make_room() if len(self._window) == length else []
            room = length - len(self._window) - len(again)
            run, left = left[:room], left[room:]
            ids = torch.tensor([again + run], device=self._device)
            logits = self._model(ids, reading=self._reading)[0, len(again) :, : self._vocabulary]
            scores = logits.double().log_softmax(-1)
            total += float(self.scores[run[0]]) if self._window or again else 0.0
            total += float(scores[:-1].gather(1, ids[0, len(again) + 1 :, None]).sum())
            self._window, self.scores = self._window + again + run, scores[-1].clone()
        return total

    def _make_room(self) -> list[int]:
        """Empties the full window. Returns what to read again: the context, and the newer half."""
        shape, reading = self._model.shape, self._reading
        kept = shape.context_length + 1 if shape.context_length and not reading.reverse else 0
        older = kept + (shape.length - kept + 1) // 2
        again = (self._window[:kept] + self._window[older:])[: shape.length - 1]
        self._window, self._reading = [], Reading(reading.other, reading.reverse)
        return again
