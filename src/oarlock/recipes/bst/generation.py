"""A model as it reads from one side of a gap towards the other, with a key-value cache.

Ways to fill a gap: token by token, by a best-first search, and by planning for a goal.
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
    """Up to `most` tokens are missing. Each side includes its bounding end-of-text."""

    prefix: list[int]
    suffix: list[int]
    most: int


class GapDecoder:
    """It has read the gap's prefix, or in `reverse` its suffix, and knows of the other side."""

    scores: Tensor
    """The log of each token's probability of being read next."""

    def __init__(self, model: Network, gap: Gap, reverse: bool, vocabulary: int) -> None:
        self._model = model
        self._vocabulary = vocabulary
        self._device = model.embed.weight.device
        near, far = (gap.suffix[::-1], gap.prefix) if reverse else (gap.prefix, gap.suffix)
        self._reading = DecodingState(torch.tensor([far], device=self._device), reverse)
        self._window: list[int] = []
        self.read(near)

    def copy(self) -> "GapDecoder":
        """One that goes its own way from here."""
        other = copy.copy(self)
        other._reading = self._reading.copy()
        return other

    def read(self, tokens: Sequence[int]) -> float:
        """Returns the log of the tokens' probability. Those that open the text are not scored."""
        total = 0.0
        left = list(tokens)
        length = self._model.shape.length
        while left:
            again = self._make_room() if len(self._window) == length else []
            room = length - len(self._window) - len(again)
            run = left[:room]
            left = left[room:]
            ids = torch.tensor([again + run], device=self._device)
            logits = self._model(ids, reading=self._reading)[0, len(again) :, : self._vocabulary]
            scores = logits.double().log_softmax(-1)
            total += float(self.scores[run[0]]) if self._window or again else 0.0
            total += float(scores[:-1].gather(1, ids[0, len(again) + 1 :, None]).sum())
            self._window = self._window + again + run
            self.scores = scores[-1].clone()
        return total

    def _make_room(self) -> list[int]:
        """Empties the full window. Returns what to read again: the context, and the newer half."""
        shape = self._model.shape
        reading = self._reading
        kept = shape.context_length + 1 if shape.context_length and not reading.reverse else 0
        older = kept + (shape.length - kept + 1) // 2
        again = (self._window[:kept] + self._window[older:])[: shape.length - 1]
        self._window = []
        self._reading = DecodingState(reading.other, reading.reverse)
        return again


@dataclass
class Rollout:
    tokens: list[int] = field(default_factory=list)
    """In the order of their making."""
    log_probability: float = 0.0
    """Of the tokens, and of the end-of-text that stopped them if one did."""
    stopped: bool = False
    """The model said that nothing more is missing."""

    def add(self, token: int, score: float, end_of_text: int) -> None:
        self.log_probability += score
        self.stopped = token == end_of_text
        self.tokens += [] if self.stopped else [token]

    def copy(self) -> "Rollout":
        return Rollout(self.tokens.copy(), self.log_probability, self.stopped)

    def mean_score(self) -> float:
        return self.log_probability / max(1, len(self.tokens) + self.stopped)


def draw(
    reader: GapDecoder,
    rollout: Rollout,
    draws: Iterable[Tensor],
    sampler: Sampler,
    end_of_text: int,
) -> Iterator[int]:
    """Adds a token to the rollout for each uniform draw, and yields it, until one ends the text."""
    for uniform in draws:
        reader.read(rollout.tokens[-1:])
        token = int(sampler(reader.scores, uniform))
        rollout.add(token, float(reader.scores[token]), end_of_text)
        if rollout.stopped:
            return
        yield token


@dataclass(frozen=True)
class _Branch:
    regret: float
    """The log of how much less likely its turns were than the best ones."""
    reader: GapDecoder
    """It has read all of the rollout but the last token."""
    rollout: Rollout


def best_first_search(
    reader: GapDecoder, most: int, sampler: Sampler, count: int, end_of_text: int
) -> list[Rollout]:
    """Up to `count` distinct rollouts. The first is greedy.

    Each leaves a branch at every other token that the sampler could have chosen, and the next
    goes on greedily from the branch that has the least regret.
    """
    found: list[Rollout] = []
    branches = [_Branch(0.0, reader, Rollout())]
    while branches and len(found) < count:
        branch = branches.pop(0)
        reader = branch.reader.copy()
        rollout = branch.rollout
        found.append(rollout)
        while not rollout.stopped and len(rollout.tokens) < most:
            reader.read(rollout.tokens[-1:])
            choices = int(sampler.probabilities(reader.scores).count_nonzero())
            scores, tokens = (t.tolist() for t in reader.scores.topk(min(choices, count)))
            here = reader.copy()
            for token, score in zip(tokens[1:], scores[1:], strict=True):
                other = rollout.copy()
                other.add(token, score, end_of_text)
                branches.append(_Branch(branch.regret + scores[0] - score, here, other))
            rollout.add(tokens[0], scores[0], end_of_text)
            # The others would never have their turn, and each holds a cache.
            branches = sorted(branches, key=lambda b: b.regret)[: count - len(found)]
    return found


def goal_scores(
    model: Network, gap: Gap, reverse: bool, vocabulary: int, rollouts: list[Rollout]
) -> list[float]:
    """The log of the probability of the gap's far side after each rollout, if it were not known."""
    shape = model.shape
    if reverse:
        opening = shape.context_length + 1
        blind = Gap(gap.prefix[:opening], gap.suffix, 0)
        goal = gap.prefix[opening:][::-1]
    else:
        blind = Gap(gap.prefix, gap.suffix[-1:], 0)
        goal = gap.suffix[:-1]
    start = GapDecoder(model, blind, reverse, vocabulary)
    scores = []
    for rollout in rollouts:
        reader = start.copy()
        reader.read(rollout.tokens)
        scores.append(reader.read(goal))
    return scores
