"""Decoders to compare with. They are scored on the tokens that the pairs are."""

import torch
from torch import Tensor

import oarlock
import oarlock.nn
from oarlock.recipes.bst.base import DecodingState, Network, Scores, Shape, Stack, token_scores
from oarlock.recipes.bst.windows import TokenWindows, next_marked
from oarlock.text import IGNORED

Arranged = tuple[Tensor, Tensor]
"""Tokens as the decoder reads them, and their labels."""


class ForwardOnly(Network):
    def __init__(self, shape: Shape, extra_tokens: int = 0, length: int | None = None) -> None:
        super().__init__(shape, extra_tokens)
        self.prefixes = Stack(shape, shape.depth, length or shape.length)
        self.vocabulary = oarlock.nn.LinearCrossEntropy(shape.width, shape.vocabulary)
        self.reset_parameters()

    def _logits(self, tokens: Tensor, reading: DecodingState) -> Tensor:
        return self.vocabulary(self._continued(tokens, reading))

    def _scores(self, windows: TokenWindows, context: oarlock.Context | None) -> Scores:
        hidden, labels = self._read(*self._for_training(windows, context))
        scores: Scores = {"loss": (self.vocabulary(hidden, labels), (labels != IGNORED).sum())}
        if self.training:
            return scores
        if self.reads_goals:
            hidden, labels = self._read(*self._without_suffixes(windows))
        return scores | token_scores("next", self.vocabulary, hidden, labels)

    def _read(self, tokens: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.prefixes(self.embed(tokens), tokens == self.shape.end_of_text)
        return hidden[:, self.shape.context_length :], labels[:, self.shape.context_length :]

    def _without_suffixes(self, windows: TokenWindows) -> Arranged:
        return windows.tokens[:, :-1], windows.next_labels(self.shape.min_gap)

    def _for_training(self, windows: TokenWindows, context: oarlock.Context | None) -> Arranged:
        return self._without_suffixes(windows)

    def _continued(self, tokens: Tensor, reading: DecodingState) -> Tensor:
        return self.prefixes(self.embed(tokens), cache=reading.cache)


class FillInTheMiddle(ForwardOnly):
    """Reads each document as its opening and context, a suffix, a marker, and then the rest.

    A share `rate` of them have a suffix that starts at a random place, and the others an empty one.
    """

    reads_goals = True

    def __init__(self, shape: Shape, rate: float) -> None:
        super().__init__(shape, extra_tokens=1, length=2 * shape.length + 2)
        self.rate = rate
        self.marker = shape.vocabulary

    def _without_suffixes(self, windows: TokenWindows) -> Arranged:
        return self._arranged(windows, torch.zeros_like(windows.is_end))

    def _for_training(self, windows: TokenWindows, context: oarlock.Context | None) -> Arranged:
        places = torch.arange(windows.tokens.shape[1], device=windows.tokens.device)
        starts = (places * self._marked(windows)).cummax(1).values
        stops = next_marked(windows.stops).gather(1, (starts + 1).clamp(max=len(places) - 1))
        chance, where = (draws.gather(1, starts) for draws in windows.draws(context).unbind(1))
        cuts = starts + 2 + (where.double() * (stops - starts - 1).clamp(min=0)).long()
        is_suffix = (chance < self.rate) & (cuts <= places) & (places <= stops)
        return self._arranged(windows, is_suffix & (places > self.shape.context_length))

    def _marked(self, windows: TokenWindows) -> Tensor:
        """The places that a suffix and a marker follow: one in each document that is scored."""
        marked = windows.is_end.clone()
        start = self.shape.context_length
        marked[:, :start] = False
        marked[:, start] = True
        return marked

    def _arranged(self, windows: TokenWindows, is_suffix: Tensor) -> Arranged:
        tokens = windows.tokens
        marked = self._marked(windows)
        targets = windows.next_labels(self.shape.min_gap)
        unscored = torch.full_like(tokens, IGNORED)
        targets = torch.cat([unscored[:, :1], targets, unscored], 1)
        # Every place brings a marker. Those that are not needed are sorted to the end.
        documents = 4 * marked.cumsum(1)
        token_keys = documents + torch.where(marked, 0, torch.where(is_suffix, 1, 3))
        marker_keys = torch.where(marked, documents + 2, 4 * tokens.shape[1] + 4)
        order = torch.cat([token_keys, marker_keys], 1).argsort(dim=1, stable=True)
        most_markers = int(self._marked(windows.on_host).sum(1).max())
        order = order[:, : tokens.shape[1] + most_markers]
        tokens = torch.cat([tokens, torch.full_like(tokens, self.marker)], 1)
        return tokens.gather(1, order[:, :-1]), targets.gather(1, order[:, 1:])

    def _continued(self, tokens: Tensor, reading: DecodingState) -> Tensor:
        if reading.encoded is not None:
            return super()._continued(tokens, reading)
        start = min(self.shape.context_length + 1, tokens.shape[1])
        suffix = tokens[:, :0]
        if reading.other is not None:
            suffix = reading.other[:, :-1][:, : self.shape.length].expand(len(tokens), -1)
        reading.encoded = torch.cat([suffix, torch.full_like(tokens[:, :1], self.marker)], 1)
        arranged = torch.cat([tokens[:, :start], reading.encoded, tokens[:, start:]], 1)
        hidden = super()._continued(arranged, reading)
        # The marker predicts what follows the context.
        return torch.cat([hidden[:, : start - 1], hidden[:, start + suffix.shape[1] :]], 1)
