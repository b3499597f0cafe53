"""The Belief State Transformer: a forward encoder, a backward encoder, and a head for their pairs.

Throughout this file, `f` holds encodings of prefixes and `b` holds encodings of suffixes.

The encoders run once over a window of T tokens, but the head runs once for each of O(T^2) pairs.
Two things make that affordable:

- The head's first layer is linear in `[f; b]`, so it splits into a term for `f` and a term for `b`.
  Each term is computed once for a position, so a pair costs this layer only one addition.
- The rest of the head runs on a chunk of pairs at a time, and each chunk's backward pass follows
  its forward pass immediately. The chunk's gradients are added up by position, and its activations
  are freed. Memory therefore grows with T and not with T^2, and the encoders still get a single
  backward pass.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import oarlock
import oarlock.nn
from oarlock.recipes.bst.base import (
    DecodingState,
    ModelShape,
    Network,
    Scores,
    Stack,
    token_scores,
)
from oarlock.recipes.bst.pairs import Pairs
from oarlock.recipes.bst.windows import TokenWindows
from oarlock.text.blocks import RMSNorm

ClosedGap = Literal["end_of_text", "next_token"]
LossMean = Literal["pairs", "sequences"]

# The default number of pairs in a chunk: about what a CPU's cache holds, or enough to fill a GPU.
_CPU_CHUNK_SIZE = 512
_GPU_CHUNK_SIZE = 16384

# The head gives two states for each pair. These are their indices in its second-last dimension.
_NEXT = 0
_PREVIOUS = 1


class PairChunk(NamedTuple):
    """Some pairs that go through the head together.

    Attributes:
        prefix_rows: Each pair's row of `f`.
        suffix_rows: Each pair's row of `b`.
        targets: The next and the previous token of each pair, as `[pairs, 2]`.
        run_lengths: The lengths of the runs of consecutive pairs whose losses have one divisor.
        divisors: What the losses of each run are divided by.
    """

    prefix_rows: Tensor
    suffix_rows: Tensor
    targets: Tensor
    run_lengths: list[int]
    divisors: list[int]


class BeliefStateTransformer(Network):
    """Predicts the token after a prefix and the token before a suffix, given both texts.

    `network` builds this model, and says what the arguments mean.

    Attributes:
        prefixes: The forward encoder.
        suffixes: The backward encoder, which is run on flipped sequences.
    """

    reads_goals = True
    reads_backward = True

    def __init__(
        self,
        shape: ModelShape,
        backward_depth: int,
        head_hidden: int,
        max_gap: int | None,
        pair_rate: float,
        chunk: int | None,
        closed_gap: ClosedGap,
        loss_mean: LossMean,
    ) -> None:
        super().__init__(shape)
        self.max_gap = max_gap
        self.pair_rate = pair_rate
        self.chunk = chunk
        self.closed_gap = closed_gap
        self.loss_mean = loss_mean
        self.prefixes = Stack(shape, shape.depth, shape.length, shape.loops)
        self.suffixes = Stack(shape, backward_depth, shape.length)
        self.head = PairHead(shape.width, head_hidden, shape.vocabulary)
        self.reset_parameters()

    def _compute_scores(self, windows: TokenWindows, context: oarlock.Context | None) -> Scores:
        # No suffix starts before this position, so the backward encoder need not read further.
        last_position = windows.tokens.shape[1] - 1
        first_suffix = min(self.shape.context_length + self.shape.min_gap, last_position)
        x = self.embed(windows.tokens)
        f = self.prefixes(x[:, :-1], windows.is_end[:, :-1], skip=self.shape.context_length)
        flipped_stops = windows.is_stop[:, first_suffix:].flip(1)
        b = self.suffixes(x[:, first_suffix:].flip(1), flipped_stops).flip(1)
        scores = self._pair_scores(windows, f, b, context)
        if not self.training:
            scores |= self._one_sided_scores(windows, f, b)
        return scores

    def _pair_scores(
        self, windows: TokenWindows, f: Tensor, b: Tensor, context: oarlock.Context | None
    ) -> Scores:
        """Returns the `loss`, and if that is a mean over sequences, their number of `pairs`.

        `f` covers the windows from position `context_length` to the last but one, and `b` covers
        their last `b.shape[1]` positions.
        """
        tokens = windows.tokens.flatten()
        uniforms = windows.on_host.draw_uniforms(context) if self.pair_rate < 1 else None
        pairs = Pairs(windows.on_host, self.shape.min_gap, self.max_gap, self.pair_rate, uniforms)
        count, is_used = pairs.count_and_usage()
        # The head gets only the encodings that some pair uses, as `used_f` and `used_b`. These two
        # tensors map a position in the flattened windows to its row in `used_f` and in `used_b`.
        prefix_rows, suffix_rows = windows.to_device(is_used.cumsum(1) - 1)
        default_chunk_size = _CPU_CHUNK_SIZE if f.is_cpu else _GPU_CHUNK_SIZE
        sample_counts = pairs.counts_by_sample() if self.loss_mean == "sequences" else None

        def chunks() -> Iterator[PairChunk]:
            for chunk in pairs.chunks(self.chunk or default_chunk_size):
                i, j = windows.to_device(chunk).T
                targets = tokens[torch.stack([i + 1, j - 1], 1)]
                if self.closed_gap == "end_of_text":
                    is_closed = j - i == 1
                    targets.masked_fill_(is_closed[:, None], self.shape.end_of_text)
                run_lengths = [len(chunk)]
                divisors = [1]
                if sample_counts is not None:
                    pair_divisors = sample_counts[pairs.samples_of(chunk)]
                    values, lengths = pair_divisors.unique_consecutive(return_counts=True)
                    run_lengths = lengths.tolist()
                    divisors = values.tolist()
                yield PairChunk(prefix_rows[i], suffix_rows[j], targets, run_lengths, divisors)

        def select_rows(encodings: Tensor, mask: Tensor) -> Tensor:
            positions = windows.to_device(mask.flatten().nonzero().flatten())
            return encodings.flatten(0, 1).index_select(0, positions)

        is_prefix, is_suffix = is_used.view(2, *windows.tokens.shape)
        used_f = select_rows(f, is_prefix[:, self.shape.context_length : -1])
        used_b = select_rows(b, is_suffix[:, -b.shape[1] :])
        total = self.head.total_loss(used_f, used_b, chunks())
        if sample_counts is None:
            return {"loss": (total, count)}
        sequences = int(sample_counts.count_nonzero())
        return {"loss": (total, sequences), "pairs": (count, sequences)}

    def _one_sided_scores(self, windows: TokenWindows, f: Tensor, b: Tensor) -> Scores:
        """Returns the validation metrics of each direction, when the other side is empty.

        The `next_*` metrics use an empty suffix, so they are comparable with a next-token model's.
        The `previous_*` metrics use an empty prefix. If `context_length` is set, the document that
        holds the leading context uses that context as its prefix instead.
        """
        context_length = self.shape.context_length
        min_gap = self.shape.min_gap
        vocabulary = self.head.vocabulary

        labels = windows.next_labels(min_gap)
        empty_suffix = self._encode_side(None, is_suffix=True)
        hidden = self.head(f, empty_suffix)[..., _NEXT, :]
        scores = token_scores("next", vocabulary, hidden, labels[:, context_length:])

        prefix = self._encode_side(None, is_suffix=False)
        if context_length:
            # The context belongs to only one of a window's documents.
            documents = windows.is_end[:, :-1].cumsum(1)
            has_context = documents[:, -b.shape[1] :] == documents[:, context_length, None]
            prefix = torch.where(has_context[..., None], f[:, :1], prefix)
        labels = windows.previous_labels(min_gap)[:, -b.shape[1] :]
        hidden = self.head(prefix, b)[..., _PREVIOUS, :]
        return scores | token_scores("previous", vocabulary, hidden, labels)

    def _encode_side(self, tokens: Tensor | None, is_suffix: bool) -> Tensor:
        """Returns the encoding of a whole prefix or suffix, as `[samples, 1, width]`.

        `tokens=None` stands for an empty text. If the text is longer than the model's window, only
        the tokens nearest to the gap are read.
        """
        if tokens is None:
            tokens = torch.full((1, 1), self.shape.end_of_text, device=self.embed.weight.device)
        if is_suffix:
            tokens = tokens.flip(1)
        encoder = self.suffixes if is_suffix else self.prefixes
        return encoder(self.embed(tokens[:, -self.shape.length :]))[:, -1:]

    def _compute_logits(self, tokens: Tensor, decoding: DecodingState) -> Tensor:
        if decoding.encoded_far_side is None:
            decoding.encoded_far_side = self._encode_side(
                decoding.far_side, is_suffix=not decoding.reverse
            )
        if decoding.reverse:
            b = self.suffixes(self.embed(tokens), cache=decoding.cache)
            hidden = self.head(decoding.encoded_far_side, b)[..., _PREVIOUS, :]
        else:
            f = self.prefixes(self.embed(tokens), cache=decoding.cache)
            hidden = self.head(f, decoding.encoded_far_side)[..., _NEXT, :]
        return self.head.vocabulary(hidden)


class PairHead(oarlock.nn.Fused):
    """Turns the encodings of a prefix and a suffix into states for the next and previous token.

    For `z = [f; b]`, it computes `y = Norm(z + W2 SwiGLU(W1 z))`. Through the output layer
    `vocabulary`, the first half of `y` predicts the next token, and the second half the previous.

    `W1` is stored as two matrices, `from_prefix` and `from_suffix`, and `W2` is `down`. The vector
    `[z; W1 z]` is then the sum of `prefix_terms(f)` and `suffix_terms(b)`.
    """

    def __init__(self, width: int, hidden: int, vocabulary: int) -> None:
        super().__init__()
        self.from_prefix = nn.Linear(width, 2 * hidden, bias=False)
        self.from_suffix = nn.Linear(width, 2 * hidden, bias=False)
        self.down = nn.Linear(hidden, 2 * width, bias=False)
        self.norm = RMSNorm(2 * width)
        self.vocabulary = oarlock.nn.LinearCrossEntropy(width, vocabulary)
        self._split_sizes = [2 * width, hidden, hidden]
        self.compiled_states: Callable[[PairHead, Tensor], Tensor] | None = None

    def compile_kernels(self, compile: Callable[[Any], Callable[..., Any]]) -> None:
        """Compiles the part of the head that runs on every chunk of pairs."""
        self.compiled_states = compile(PairHead.states)

    def __getstate__(self) -> dict[str, object]:
        """Returns the state without the compiled function, which cannot be pickled."""
        return {**super().__getstate__(), "compiled_states": None}

    def prefix_terms(self, f: Tensor) -> Tensor:
        """Returns the prefix's term in `[z; W1 z]`, which is `[f; 0; from_prefix(f)]`."""
        projected = self.from_prefix(f)
        padded = F.pad(f.to(projected.dtype), (0, f.shape[-1]))
        return torch.cat([padded, projected], -1)

    def suffix_terms(self, b: Tensor) -> Tensor:
        """Returns the suffix's term in `[z; W1 z]`, which is `[0; b; from_suffix(b)]`."""
        projected = self.from_suffix(b)
        padded = F.pad(b.to(projected.dtype), (b.shape[-1], 0))
        return torch.cat([padded, projected], -1)

    def states(self, terms: Tensor) -> Tensor:
        """Returns `y` as `[..., 2, width]`, from the sum of a prefix's and a suffix's terms."""
        z, gate, up = terms.split(self._split_sizes, -1)
        y = self.norm(z + self.down(F.silu(gate) * up))
        return y.unflatten(-1, (2, -1))

    def forward(self, f: Tensor, b: Tensor) -> Tensor:
        """Returns `y` as `[..., 2, width]`, for encodings that broadcast against each other."""
        return self.states(self.prefix_terms(f) + self.suffix_terms(b))

    def total_loss(self, f: Tensor, b: Tensor, chunks: Iterable[PairChunk]) -> Tensor:
        """Returns the sum of the losses of the pairs in `chunks`, which index rows of `f` and `b`.

        The loss of a pair is the mean of its two cross-entropies, divided by its run's divisor.
        """
        layers = self.down, self.norm, self.vocabulary
        weights = [p for layer in layers for p in layer.parameters() if p.requires_grad]
        inputs = self.prefix_terms(f), self.suffix_terms(b), *weights
        return _ChunkedPairLoss.apply(self, chunks, torch.is_grad_enabled(), *inputs) / 2


def _chunk_loss(vocabulary: nn.Module, states: Tensor, chunk: PairChunk) -> Tensor:
    """Returns the sum of a chunk's cross-entropies, each divided by its run's divisor."""
    if chunk.divisors == [1]:
        return vocabulary(states, chunk.targets)
    lengths = chunk.run_lengths
    runs = zip(states.split(lengths), chunk.targets.split(lengths), chunk.divisors, strict=True)
    losses = [vocabulary(rows, targets) / divisor for rows, targets, divisor in runs]
    return torch.stack(losses).sum()


class _ChunkedPairLoss(torch.autograd.Function):
    """Sums the head's cross-entropies over chunks of pairs, and keeps nothing for each pair.

    The forward pass already computes the gradients, a chunk at a time. The backward pass only
    scales them. The `inputs` are `head.prefix_terms(f)`, `head.suffix_terms(b)`, and then the
    trainable weights of the head's remaining layers.
    """

    @staticmethod
    def forward(
        ctx: Any, head: PairHead, chunks: Iterable[PairChunk], needs_grad: bool, *inputs: Tensor
    ) -> Tensor:
        prefix_terms, suffix_terms, *weights = inputs
        sum_dtype = torch.promote_types(prefix_terms.dtype, torch.float32)
        total = prefix_terms.new_zeros((), dtype=sum_dtype)
        grads: list[Tensor] = []
        states: Callable[[PairHead, Tensor], Tensor] = PairHead.states
        if needs_grad:
            grads = [torch.zeros_like(tensor, dtype=sum_dtype) for tensor in inputs]
            if head.compiled_states is not None:
                states = head.compiled_states
        for chunk in chunks:
            i = chunk.prefix_rows
            j = chunk.suffix_rows
            terms = prefix_terms.index_select(0, i).add_(suffix_terms.index_select(0, j))
            with torch.set_grad_enabled(needs_grad):
                terms.requires_grad_(needs_grad)
                loss = _chunk_loss(head.vocabulary, states(head, terms), chunk)
            total += loss
            if needs_grad:
                terms_grad, *weight_grads = torch.autograd.grad(loss, [terms, *weights])
                terms_grad = terms_grad.to(sum_dtype)
                grads[0].index_add_(0, i, terms_grad)
                grads[1].index_add_(0, j, terms_grad)
                for accumulated, grad in zip(grads[2:], weight_grads, strict=True):
                    accumulated += grad
        ctx.save_for_backward(*grads)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(grad * grad_output for grad in ctx.saved_tensors)
