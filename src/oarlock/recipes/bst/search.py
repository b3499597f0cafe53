"""Ways to fill a gap: token by token, by a best-first search, and by planning for a goal."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torch import Tensor

from oarlock.recipes.bst.reader import Gap, Reader
from oarlock.recipes.bst.stack import Network
from oarlock.text import Sampler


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
    reader: Reader, rollout: Rollout, draws: Iterable[Tensor], sampler: Sampler, end_of_text: int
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
    reader: Reader
    """It has read all of the rollout but the last token."""
    rollout: Rollout


def search(
    reader: Reader, most: int, sampler: Sampler, count: int, end_of_text: int
) -> list[Rollout]:
    """Up to `count` distinct rollouts. The first is greedy.

    Each leaves a branch at every other token that the sampler could have chosen, and the next
    goes on greedily from the branch that has the least regret.
    """
    found: list[Rollout] = []
    branches = [_Branch(0.0, reader, Rollout())]
    while branches and len(found) < count:
        branch = branches.pop(0)
        reader, rollout = branch.reader.copy(), branch.rollout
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
        blind, goal = Gap(gap.prefix[:opening], gap.suffix, 0), gap.prefix[opening:][::-1]
    else:
        blind, goal = Gap(gap.prefix, gap.suffix[-1:], 0), gap.suffix[:-1]
    start, scores = Reader(model, blind, reverse, vocabulary), []
    for rollout in rollouts:
        reader = start.copy()
        reader.read(rollout.tokens)
        scores.append(reader.read(goal))
    return scores
