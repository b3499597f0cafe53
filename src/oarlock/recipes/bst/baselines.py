"""Two decoders to compare the Belief State Transformer with.

`ForwardOnly` is a plain next-token model. `FillInTheMiddle` is the usual way to let such a model
see a suffix: it moves the suffix to the front of the text. Both are scored on the same tokens as
the Belief State Transformer, so that the `next_loss` of all three can be compared.
"""

import torch
from torch import Tensor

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
from oarlock.recipes.bst.windows import TokenWindows, next_true_index
from oarlock.text import IGNORED

DecoderInputs = tuple[Tensor, Tensor]
"""Tokens in the order in which the decoder reads them, and the label of each."""

# `FillInTheMiddle` sorts the tokens of each document into these sections.
_OPENING = 0
_SUFFIX = 1
_MARKER = 2
_REST = 3
_SECTIONS = 4


class ForwardOnly(Network):
    """A next-token model, which never sees a suffix."""

    def __init__(self, shape: ModelShape, extra_tokens: int = 0, length: int | None = None) -> None:
        super().__init__(shape, extra_tokens)
        self.prefixes = Stack(shape, shape.depth, length or shape.length, shape.loops)
        self.vocabulary = oarlock.nn.LinearCrossEntropy(shape.width, shape.vocabulary)
        self.reset_parameters()

    def _compute_scores(self, windows: TokenWindows, context: oarlock.Context | None) -> Scores:
        hidden, labels = self._encode_batch(*self._training_inputs(windows, context))
        scores: Scores = {"loss": (self.vocabulary(hidden, labels), (labels != IGNORED).sum())}
        if self.training:
            return scores
        if self.reads_goals:  # The `next_*` metrics are always those for an empty suffix.
            hidden, labels = self._encode_batch(*self._inputs_without_suffixes(windows))
        return scores | token_scores("next", self.vocabulary, hidden, labels)

    def _compute_logits(self, tokens: Tensor, decoding: DecodingState) -> Tensor:
        return self.vocabulary(self._encode_incrementally(tokens, decoding))

    def _training_inputs(
        self, windows: TokenWindows, context: oarlock.Context | None
    ) -> DecoderInputs:
        """Returns the tokens and labels on which the `loss` is computed."""
        return self._inputs_without_suffixes(windows)

    def _inputs_without_suffixes(self, windows: TokenWindows) -> DecoderInputs:
        """Returns the tokens and labels for predicting each token from its prefix alone."""
        return windows.tokens[:, :-1], windows.next_labels(self.shape.min_gap)

    def _encode_batch(self, tokens: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the hidden states and the labels, without the first `context_length` of each."""
        context_length = self.shape.context_length
        is_start = tokens == self.shape.end_of_text
        hidden = self.prefixes(self.embed(tokens), is_start, skip=context_length)
        return hidden, labels[:, context_length:]

    def _encode_incrementally(self, tokens: Tensor, decoding: DecodingState) -> Tensor:
        """Returns the hidden states of `tokens`, which follow those in the key-value cache."""
        return self.prefixes(self.embed(tokens), cache=decoding.cache)


class FillInTheMiddle(ForwardOnly):
    """A next-token model that reads each document's suffix before the rest of the document.

    A document is reordered into its opening, a suffix, a marker token, and the rest. The opening is
    the end-of-text before the document, plus the leading context (the `context_length` tokens that
    are never predicted) if there is one. With `.` for end-of-text and the suffix `d e`:

        . a b c d e .    is read as    . d e <marker> a b c .

    A fraction `rate` of the documents get a suffix that starts at a random position. The other
    documents get an empty suffix.
    """

    reads_goals = True

    def __init__(self, shape: ModelShape, rate: float) -> None:
        super().__init__(shape, extra_tokens=1, length=2 * shape.length + 2)
        self.rate = rate
        self.marker = shape.vocabulary

    def _training_inputs(
        self, windows: TokenWindows, context: oarlock.Context | None
    ) -> DecoderInputs:
        # For each position, find where its document starts and stops.
        positions = torch.arange(windows.tokens.shape[1], device=windows.tokens.device)
        starts = (positions * self._opening_ends(windows)).cummax(1).values
        next_stops = next_true_index(windows.is_stop)
        stops = next_stops.gather(1, (starts + 1).clamp(max=len(positions) - 1))
        # All positions of a document use the two random numbers at its start. The first number
        # decides whether the document gets a suffix, and the second where that suffix begins.
        chances, fractions = windows.draw_uniforms(context).unbind(1)
        chances = chances.gather(1, starts)
        fractions = fractions.gather(1, starts)
        cuts = starts + 2 + (fractions.double() * (stops - starts - 1).clamp(min=0)).long()
        is_suffix = (chances < self.rate) & (cuts <= positions) & (positions <= stops)
        return self._reorder(windows, is_suffix & (positions > self.shape.context_length))

    def _inputs_without_suffixes(self, windows: TokenWindows) -> DecoderInputs:
        return self._reorder(windows, torch.zeros_like(windows.is_end))

    def _opening_ends(self, windows: TokenWindows) -> Tensor:
        """Returns a mask of the positions after which a suffix and a marker are inserted.

        These are the last token of the leading context, and every end-of-text after it.
        """
        context_length = self.shape.context_length
        mask = windows.is_end.clone()
        mask[:, :context_length] = False
        mask[:, context_length] = True
        return mask

    def _reorder(self, windows: TokenWindows, is_suffix: Tensor) -> DecoderInputs:
        """Moves each document's suffix to its front, and inserts a marker after the suffix.

        To avoid a loop over documents, one marker is appended for every position, and then tokens
        and markers are sorted together, by document and by section. The spare markers sort last.
        """
        tokens = windows.tokens
        is_opening_end = self._opening_ends(windows)
        # `targets[:, n]` is token n itself, and not the token after it, so the same permutation can
        # reorder both. The shift by one is done afterwards. Markers are not scored.
        next_labels = windows.next_labels(self.shape.min_gap)
        unscored = torch.full_like(tokens, IGNORED)
        targets = torch.cat([unscored[:, :1], next_labels, unscored], 1)

        document_keys = _SECTIONS * is_opening_end.cumsum(1)
        sections = torch.where(is_opening_end, _OPENING, torch.where(is_suffix, _SUFFIX, _REST))
        token_keys = document_keys + sections
        spare_key = _SECTIONS * (tokens.shape[1] + 1)
        marker_keys = torch.where(is_opening_end, document_keys + _MARKER, spare_key)
        order = torch.cat([token_keys, marker_keys], 1).argsort(dim=1, stable=True)
        max_markers = int(self._opening_ends(windows.on_host).sum(1).max())
        order = order[:, : tokens.shape[1] + max_markers]

        tokens_and_markers = torch.cat([tokens, torch.full_like(tokens, self.marker)], 1)
        return tokens_and_markers.gather(1, order[:, :-1]), targets.gather(1, order[:, 1:])

    def _encode_incrementally(self, tokens: Tensor, decoding: DecodingState) -> Tensor:
        """Returns the hidden states of `tokens`. The first call inserts the suffix and marker."""
        if decoding.encoded_far_side is not None:
            return super()._encode_incrementally(tokens, decoding)
        opening_length = min(self.shape.context_length + 1, tokens.shape[1])
        suffix = tokens[:, :0]
        if decoding.far_side is not None:
            without_end_of_text = decoding.far_side[:, :-1]
            suffix = without_end_of_text[:, : self.shape.length].expand(len(tokens), -1)
        inserted = torch.cat([suffix, torch.full_like(tokens[:, :1], self.marker)], 1)
        decoding.encoded_far_side = inserted
        reordered = torch.cat([tokens[:, :opening_length], inserted, tokens[:, opening_length:]], 1)
        hidden = super()._encode_incrementally(reordered, decoding)
        # The marker predicts what follows the opening, so it replaces the opening's last state.
        marker_position = opening_length + suffix.shape[1]
        return torch.cat([hidden[:, : opening_length - 1], hidden[:, marker_position:]], 1)
