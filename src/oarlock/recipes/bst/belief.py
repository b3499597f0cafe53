"""The head that reads a prefix's and a suffix's encoding, and predicts a token beside each.

The Belief State Transformer: an encoder for each direction, and a head for pairs of places.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import oarlock
import oarlock.nn
from oarlock.recipes.bst.base import DecodingState, Network, Scores, Shape, Stack, token_scores
from oarlock.recipes.bst.pairs import Pairs
from oarlock.recipes.bst.windows import TokenWindows
from oarlock.text.blocks import RMSNorm

Chunk = tuple[Tensor, Tensor, Tensor]
"""Of some pairs: their prefixes' rows, their suffixes' rows, and `[pairs, 2]` targets."""


class PairHead(oarlock.nn.Fused):
    """`y = Norm(z + W2 SwiGLU(W1 z))` for `z = [f; b]`. Its halves predict the next and previous.

    `[z; W1 z]` is the sum of a term of `f` and a term of `b`, so a place's term is made only once.
    """

    def __init__(self, width: int, hidden: int, vocabulary: int) -> None:
        super().__init__()
        self.from_prefix = nn.Linear(width, 2 * hidden, bias=False)
        self.from_suffix = nn.Linear(width, 2 * hidden, bias=False)
        self.down = nn.Linear(hidden, 2 * width, bias=False)
        self.norm = RMSNorm(2 * width)
        self.vocabulary = oarlock.nn.LinearCrossEntropy(width, vocabulary)
        self._parts = [2 * width, hidden, hidden]
        self.compiled_halves: Callable[[PairHead, Tensor], Tensor] | None = None

    def compile_kernels(self, compile: Callable[[Any], Callable[..., Any]]) -> None:
        self.compiled_halves = compile(PairHead.halves)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "compiled_halves": None}  # It cannot be pickled.

    def prefix_terms(self, f: Tensor) -> Tensor:
        projected = self.from_prefix(f)
        return torch.cat([F.pad(f.to(projected.dtype), (0, f.shape[-1])), projected], -1)

    def suffix_terms(self, b: Tensor) -> Tensor:
        projected = self.from_suffix(b)
        return torch.cat([F.pad(b.to(projected.dtype), (b.shape[-1], 0)), projected], -1)

    def halves(self, terms: Tensor) -> Tensor:
        """`y` as `[..., 2, width]`, from the sum of a prefix's term and a suffix's."""
        z, gate, up = terms.split(self._parts, -1)
        return self.norm(z + self.down(F.silu(gate) * up)).unflatten(-1, (2, -1))

    def forward(self, f: Tensor, b: Tensor) -> Tensor:
        """`y` as `[..., 2, width]`, for encodings that broadcast against each other."""
        return self.halves(self.prefix_terms(f) + self.suffix_terms(b))

    def summed_loss(self, f: Tensor, b: Tensor, chunks: Iterable[Chunk]) -> Tensor:
        """Over pairs of rows of `f` and `b`. A pair's is the mean of its two cross-entropies."""
        layers = self.down, self.norm, self.vocabulary
        weights = [p for layer in layers for p in layer.parameters() if p.requires_grad]
        tensors = self.prefix_terms(f), self.suffix_terms(b), *weights
        return _ChunkedPairs.apply(self, chunks, torch.is_grad_enabled(), *tensors) / 2


class _ChunkedPairs(torch.autograd.Function):
    """Differentiates each chunk at once, and so keeps nothing that grows with the pairs' number."""

    @staticmethod
    def forward(
        ctx: Any, head: PairHead, chunks: Iterable[Chunk], is_training: bool, *tensors: Tensor
    ) -> Tensor:
        prefixes, suffixes, *weights = tensors
        exact = torch.promote_types(prefixes.dtype, torch.float32)
        total = prefixes.new_zeros((), dtype=exact)
        sums = [torch.zeros_like(tensor, dtype=exact) for tensor in tensors if is_training]
        halves = (is_training and head.compiled_halves) or PairHead.halves
        for i, j, targets in chunks:
            terms = prefixes.index_select(0, i).add_(suffixes.index_select(0, j))
            with torch.set_grad_enabled(is_training):
                loss = head.vocabulary(halves(head, terms.requires_grad_(is_training)), targets)
            total += loss
            if is_training:
                to_terms, *to_weights = torch.autograd.grad(loss, [terms, *weights])
                to_terms = to_terms.to(exact)
                sums[0].index_add_(0, i, to_terms)
                sums[1].index_add_(0, j, to_terms)
                for summed, gradient in zip(sums[2:], to_weights, strict=True):
                    summed += gradient
        ctx.save_for_backward(*sums)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(gradient * factor for gradient in ctx.saved_tensors)


# Pairs in a chunk: about what a CPU's cache holds, and enough to keep a GPU busy.
_CHUNK_ON_CPU = 512
_CHUNK = 16384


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
        self.max_gap = max_gap
        self.pair_rate = pair_rate
        self.chunk = chunk
        self.prefixes = Stack(shape, shape.depth, shape.length)
        self.suffixes = Stack(shape, backward_depth, shape.length)
        self.head = PairHead(shape.width, head_hidden, shape.vocabulary)
        self.reset_parameters()

    def _scores(self, windows: TokenWindows, context: oarlock.Context | None) -> Scores:
        # No pair's suffix starts before this place, so the backward stack stops there.
        first = min(self.shape.context_length + self.shape.min_gap, windows.tokens.shape[1] - 1)
        x = self.embed(windows.tokens)
        f = self.prefixes(x[:, :-1], windows.is_end[:, :-1])
        b = self.suffixes(x[:, first:].flip(1), windows.stops[:, first:].flip(1)).flip(1)
        scores: Scores = {"loss": self._pair_loss(windows, f, b, context)}
        return scores if self.training else scores | self._one_sided(windows, f, b)

    def _pair_loss(
        self, windows: TokenWindows, f: Tensor, b: Tensor, context: oarlock.Context | None
    ) -> tuple[Tensor, int]:
        tokens = windows.tokens.flatten()
        draws = windows.on_host.draws(context) if self.pair_rate < 1 else None
        pairs = Pairs(windows.on_host, self.shape.min_gap, self.max_gap, self.pair_rate, draws)
        count, is_used = pairs.count_and_usage()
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

    def _one_sided(self, windows: TokenWindows, f: Tensor, b: Tensor) -> Scores:
        """The next token with an empty suffix, and the previous with nothing after the context."""
        shape = self.shape
        start = self.shape.context_length
        vocabulary = self.head.vocabulary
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

    def _logits(self, tokens: Tensor, reading: DecodingState) -> Tensor:
        if reading.encoded is None:
            reading.encoded = self._encoded(reading.other, is_suffix=not reading.reverse)
        if reading.reverse:
            b = self.suffixes(self.embed(tokens), cache=reading.cache)
            return self.head.vocabulary(self.head(reading.encoded, b)[..., 1, :])
        f = self.prefixes(self.embed(tokens), cache=reading.cache)
        return self.head.vocabulary(self.head(f, reading.encoded)[..., 0, :])
