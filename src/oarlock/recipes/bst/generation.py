"""Fills the gap between a prefix and a suffix with generated tokens.

A `GapDecoder` runs any of the recipe's models from one side of the gap towards the other. The model
predicts end-of-text to say that the gap is closed. One attempt to fill the gap is a `Rollout`, and
there are three ways to get one:

- `sample_rollout` draws one token after another, or takes the likeliest each time.
- `best_first_search` finds several likely rollouts.
- Planning ranks the rollouts of a search by `goal_scores` or `infill_scores`, which ask how well
  each one leads to the other side of the gap.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from oarlock.recipes.bst.base import DecodingState, Network
from oarlock.text import Sampler


@dataclass(frozen=True)
class Gap:
    """A text with a missing middle.

    Attributes:
        prefix: The tokens before the gap, starting with the end-of-text that opens the text.
        suffix: The tokens after the gap, ending with the end-of-text that closes the text.
        max_tokens: The most tokens that may be generated for the gap.
    """

    prefix: list[int]
    suffix: list[int]
    max_tokens: int


class GapDecoder:
    """Feeds tokens to a model, with a key-value cache, and holds its prediction of the next one.

    A new decoder has already read the gap's prefix, and the model knows the suffix. With `reverse`,
    it has read the suffix from its last token to its first, and the model knows the prefix. Only
    token ids below `vocabulary` are ever predicted.

    Attributes:
        log_probs: For each token, the log-probability that it is the next one to be read.
    """

    log_probs: Tensor

    def __init__(self, model: Network, gap: Gap, reverse: bool, vocabulary: int) -> None:
        self._model = model
        self._vocabulary = vocabulary
        self._device = model.embed.weight.device
        near_side = gap.suffix[::-1] if reverse else gap.prefix
        far_side = gap.prefix if reverse else gap.suffix
        self._state = DecodingState(torch.tensor([far_side], device=self._device), reverse)
        self._window: list[int] = []  # The tokens that are in the cache.
        self.read(near_side)

    def copy(self) -> "GapDecoder":
        """Returns a decoder that can read further tokens without changing this one."""
        other = copy.copy(self)
        other._state = self._state.copy()
        return other

    def replace_far_side(self, tokens: list[int]) -> None:
        """Shows a Belief State Transformer another text beyond the gap, from the next `read` on."""
        far_side = torch.tensor([tokens], device=self._device)
        self._state = DecodingState(far_side, self._state.reverse, self._state.cache)

    def read(self, tokens: Sequence[int]) -> float:
        """Feeds `tokens` to the model, and returns their total log-probability.

        The very first token of a text is not scored, since nothing predicts it.
        """
        total = 0.0
        remaining = list(tokens)
        window_length = self._model.shape.length
        while remaining:
            replayed = self._restart_window() if len(self._window) == window_length else []
            room = window_length - len(self._window) - len(replayed)
            piece = remaining[:room]
            remaining = remaining[room:]

            ids = torch.tensor([replayed + piece], device=self._device)
            logits = self._model(ids, decoding=self._state)[0, len(replayed) :, : self._vocabulary]
            log_probs = logits.double().log_softmax(-1)
            if self._window or replayed:  # The previous call predicted the piece's first token.
                total += float(self.log_probs[piece[0]])
            total += float(log_probs[:-1].gather(1, ids[0, len(replayed) + 1 :, None]).sum())

            self._window = self._window + replayed + piece  # A new list: copies share the old one.
            self.log_probs = log_probs[-1].clone()
        return total

    def _restart_window(self) -> list[int]:
        """Empties the full key-value cache, and returns the tokens to feed to the model again.

        Those are the newer half of the cached tokens. Going forward, the leading context (the
        `context_length` tokens that every prefix includes) is kept in front of them.
        """
        shape = self._model.shape
        has_context = shape.context_length and not self._state.reverse
        context_end = shape.context_length + 1 if has_context else 0
        newer_half_start = context_end + (shape.length - context_end + 1) // 2
        replayed = self._window[:context_end] + self._window[newer_half_start:]
        self._window = []
        self._state = DecodingState(self._state.far_side, self._state.reverse)
        return replayed[: shape.length - 1]


@dataclass
class Rollout:
    """One attempt to fill a gap.

    Attributes:
        tokens: The generated tokens in the order of their generation, which in reverse is from the
            last to the first.
        log_probability: The log-probability of `tokens`, and of the end-of-text if one came.
        stopped: Whether the model produced end-of-text, and so said that nothing more is missing.
    """

    tokens: list[int] = field(default_factory=list)
    log_probability: float = 0.0
    stopped: bool = False

    def add(self, token: int, log_prob: float, end_of_text: int) -> None:
        """Appends a token, or stops the rollout if the token is `end_of_text`."""
        self.log_probability += log_prob
        self.stopped = token == end_of_text
        if not self.stopped:
            self.tokens.append(token)

    def copy(self) -> "Rollout":
        """Returns a rollout that can be extended without changing this one."""
        return Rollout(self.tokens.copy(), self.log_probability, self.stopped)

    def mean_log_probability(self) -> float:
        """Returns the mean log-probability per token. A final end-of-text counts as a token."""
        return self.log_probability / max(1, len(self.tokens) + self.stopped)


def sample_rollout(
    decoder: GapDecoder,
    rollout: Rollout,
    uniforms: Iterable[Tensor],
    sampler: Sampler,
    end_of_text: int,
) -> Iterator[int]:
    """Samples tokens, and both adds each to `rollout` and yields it, so that it can be streamed.

    Each token uses up one of the random numbers in `uniforms`. Sampling ends when those run out, or
    at end-of-text.
    """
    for uniform in uniforms:
        decoder.read(rollout.tokens[-1:])
        token = int(sampler(decoder.log_probs, uniform))
        rollout.add(token, float(decoder.log_probs[token]), end_of_text)
        if rollout.stopped:
            return
        yield token


@dataclass(frozen=True)
class _Branch:
    """An unfinished rollout from which the search may go on later.

    Attributes:
        regret: The sum, over the rollout's steps, of the likeliest token's log-probability minus
            that of the token that was taken. It is 0 for the greedy rollout.
        decoder: A decoder that has read all of the rollout but its last token.
    """

    regret: float
    decoder: GapDecoder
    rollout: Rollout


def best_first_search(
    decoder: GapDecoder, max_tokens: int, sampler: Sampler, count: int, end_of_text: int
) -> list[Rollout]:
    """Returns up to `count` distinct rollouts, of which the first is the greedy one.

    A rollout takes the likeliest token at each step, and leaves a branch for each other token that
    `sampler` could have chosen there. The next rollout starts from the branch of least regret.
    """
    rollouts: list[Rollout] = []
    branches = [_Branch(0.0, decoder, Rollout())]
    while branches and len(rollouts) < count:
        branch = branches.pop(0)
        decoder = branch.decoder.copy()
        rollout = branch.rollout
        rollouts.append(rollout)
        while not rollout.stopped and len(rollout.tokens) < max_tokens:
            decoder.read(rollout.tokens[-1:])
            choices = int(sampler.probabilities(decoder.log_probs).count_nonzero())
            best = decoder.log_probs.topk(min(choices, count))
            log_probs = best.values.tolist()
            tokens = best.indices.tolist()
            fork = decoder.copy()
            for token, log_prob in zip(tokens[1:], log_probs[1:], strict=True):
                alternative = rollout.copy()
                alternative.add(token, log_prob, end_of_text)
                regret = branch.regret + log_probs[0] - log_prob
                branches.append(_Branch(regret, fork, alternative))
            rollout.add(tokens[0], log_probs[0], end_of_text)
            # Each branch holds a key-value cache, so drop those that would never get their turn.
            branches.sort(key=lambda branch: branch.regret)
            del branches[count - len(rollouts) :]
    return rollouts


def goal_scores(
    model: Network, gap: Gap, reverse: bool, vocabulary: int, rollouts: list[Rollout]
) -> list[float]:
    """Returns, for each rollout, the log-probability that the gap's far side comes right after it.

    The far side is the suffix, or in reverse the prefix. The model is given an empty far side for
    this, and the real one is scored like ordinary text. In reverse, the model still sees the
    prefix's first `context_length` tokens, because it never learned to predict them.
    """
    if reverse:
        opening_length = model.shape.context_length + 1
        gap_without_goal = Gap(gap.prefix[:opening_length], gap.suffix, 0)
        goal = gap.prefix[opening_length:][::-1]
    else:
        gap_without_goal = Gap(gap.prefix, gap.suffix[-1:], 0)
        goal = gap.suffix[:-1]
    start = GapDecoder(model, gap_without_goal, reverse, vocabulary)
    scores = []
    for rollout in rollouts:
        decoder = start.copy()
        decoder.read(rollout.tokens)
        scores.append(decoder.read(goal))
    return scores


def infill_scores(
    model: Network, gap: Gap, reverse: bool, vocabulary: int, rollouts: list[Rollout]
) -> list[float]:
    """Returns, for each rollout, the mean log-probability of the far side's tokens at a gap of 2.

    This is the score of the Belief State Transformer's authors. The rollout is put into the gap.
    Each token of the far side is then predicted from all the text before it and all the text after
    it. End-of-text and the leading context are not scored.
    """
    if reverse:
        positions = range(len(gap.prefix) - 1, model.shape.context_length, -1)
        targets = [gap.prefix[position] for position in positions]
        far_sides = [gap.prefix[:position] for position in positions]
        newest = gap.suffix[0]
        without_newest = Gap(gap.prefix, gap.suffix[1:], 0)
    else:
        targets = gap.suffix[:-1]
        far_sides = [gap.suffix[position + 1 :] for position in range(len(targets))]
        newest = gap.prefix[-1]
        without_newest = Gap(gap.prefix[:-1], gap.suffix, 0)
    # A prediction is made when the token before it is read, so the decoder stays one token behind.
    start = GapDecoder(model, without_newest, reverse, vocabulary)
    scores = []
    for rollout in rollouts:
        *earlier, previous = [newest, *rollout.tokens]
        decoder = start.copy()
        decoder.read(earlier)
        total = 0.0
        for target, far_side in zip(targets, far_sides, strict=True):
            decoder.replace_far_side(far_side)
            decoder.read([previous])
            total += float(decoder.log_probs[target])
            previous = target
        scores.append(total / max(1, len(targets)))
    return scores
