"""The Belief State Transformer: an encoder for each direction, and a head for pairs of places."""

from collections.abc import Iterator

import torch
from torch import Tensor

import oarlock
from oarlock.recipes.bst.head import Chunk, PairHead
from oarlock.recipes.bst.pairs import Pairs
from oarlock.recipes.bst.stack import Network, Reading, Scores, Shape, Stack, token_scores
from oarlock.recipes.bst.windows import Windows

# Pairs in a chunk: about what a CPU's cache holds, and enough to keep a GPU busy.
_CHUNK_ON_CPU, _CHUNK = 512, 16384


class BeliefStateTransformer(Network):
    reads_goals = reads_backward = True

    def __init__(
        self,
        shape: Shape,
        backward_depth: int,
        head_hidden: int,
        max_gap: int | None,
        pair_rate: float,
        chunk: int | None,
    ) -> None:
        super().__init__(shape)
        self.max_gap, self.pair_rate, self.chunk = max_gap, pair_rate, chunk
        self.prefixes = Stack(shape, shape.depth, shape.length)
        self.suffixes = Stack(shape, backward_depth, shape.length)
        self.head = PairHead(shape.width, head_hidden, shape.vocabulary)
        self.reset_parameters()

    def _scores(self, windows: Windows, context: oarlock.Context | None) -> Scores:
        # No pair's suffix starts before this place, so the backward stack stops there.
        first = min(self.shape.context_length + self.shape.min_gap, windows.tokens.shape[1] - 1)
        x = self.embed(windows.tokens)
        f = self.prefixes(x[:, :-1], windows.is_end[:, :-1])
        b = self.suffixes(x[:, first:].flip(1), windows.stops[:, first:].flip(1)).flip(1)
        scores: Scores = {"loss": self._pair_loss(windows, f, b, context)}
        return scores if self.training else scores | self._one_sided(windows, f, b)

    def _pair_loss(
        self, windows: Windows, f: Tensor, b: Tensor, context: oarlock.Context | None
    ) -> tuple[Tensor, int]:
        tokens = windows.tokens.flatten()
        draws = windows.on_host.draws(context) if self.pair_rate < 1 else None
        pairs = Pairs(windows.on_host, self.shape.min_gap, self.max_gap, self.pair_rate, draws)
        count, is_used = pairs.survey()
        prefix_rows, suffix_rows = windows.to_device(is_used.cumsum(1) - 1)

        def chunks() -> Iterator[Chunk]:
            for chunk in pairs.chunks(self.chunk or (_CHUNK_ON_CPU if f.is_cpu else _CHUNK)):
                i, j = windows.to_device(chunk).T
                targets = tokens[torch.stack([i + 1, j - 1], 1)]
                targets.masked_fill_((j - i == 1)[:, None], self.shape.end_of_text)
                yield prefix_rows[i], suffix_rows[j], targets

        def used_rows(encodings: Tensor, is_wanted: Tensor) -> Tensor:
            places = windows.to_device(is_wanted.flatten().nonzero().flatten())
            return encodings.flatten(0, 1).index_select(0, places)

        is_prefix, is_suffix = is_used.view(2, *windows.tokens.shape)
        f = used_rows(f, is_prefix[:, :-1])
        b = used_rows(b, is_suffix[:, -b.shape[1] :])
        return self.head.summed_loss(f, b, chunks()), count

    def _one_sided(self, windows: Windows, f: Tensor, b: Tensor) -> Scores:
        """The next token with an empty suffix, and the previous with nothing after the context."""
        shape, start, vocabulary = self.shape, self.shape.context_length, self.head.vocabulary
        labels = windows.next_labels(shape.min_gap)
        hidden = self.head(f[:, start:], self._encoded(None, is_suffix=True))[..., 0, :]
        scores = token_scores("next", vocabulary, hidden, labels[:, start:])

        empty = self._encoded(None, is_suffix=False)
        if start:
            documents = windows.is_end[:, :-1].cumsum(1)
            has_context = documents[:, -b.shape[1] :] == documents[:, start, None]
            empty = torch.where(has_context[..., None], f[:, start, None], empty)
        labels = windows.previous_labels(shape.min_gap)[:, -b.shape[1] :]
        hidden = self.head(empty, b)[..., 1, :]
        return scores | token_scores("previous", vocabulary, hidden, labels)

    def _encoded(self, tokens: Tensor | None, is_suffix: bool) -> Tensor:
        """A whole prefix or suffix, as `[samples, 1, width]`. None stands for an empty one."""
        if tokens is None:
            tokens = torch.full((1, 1), self.shape.end_of_text, device=self.embed.weight.device)
        stack, tokens = (self.suffixes, tokens.flip(1)) if is_suffix else (self.prefixes, tokens)
        return stack(self.embed(tokens[:, -self.shape.length :]))[:, -1:]

    def _logits(self, tokens: Tensor, reading: Reading) -> Tensor:
        if reading.encoded is None:
            reading.encoded = self._encoded(reading.other, is_suffix=not reading.reverse)
        if reading.reverse:
            b = self.suffixes(self.embed(tokens), cache=reading.cache)
            return self.head.vocabulary(self.head(reading.encoded, b)[..., 1, :])
        f = self.prefixes(self.embed(tokens), cache=reading.cache)
        return self.head.vocabulary(self.head(f, reading.encoded)[..., 0, :])
