"""Chooses tokens from logits. The caller brings the randomness, so a choice can be repeated.

Continues a prompt one token at a time, and turns the tokens into text as they come.
"""

import inspect
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import oarlock
from oarlock.text.blocks import Cache
from oarlock.text.tokenizers import Tokenizer


@dataclass(frozen=True)
class Sampler:
    """Chooses tokens from logits and uniform draws.

    A temperature of 0 is greedy. `top_k` applies first, and `top_p` to what it leaves.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise oarlock.InputError(f"temperature is {self.temperature}. It should be 0 or more.")
        if self.top_k is not None and self.top_k < 1:
            raise oarlock.InputError(f"top_k is {self.top_k}. It should be 1 or more.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise oarlock.InputError(f"top_p is {self.top_p}. It should be above 0, and at most 1.")

    def probabilities(self, logits: Tensor) -> Tensor:
        """Each token's chance of being chosen, in fp64, from `[..., vocabulary]`."""
        logits = logits.double()
        if not self.temperature:
            return F.one_hot(logits.argmax(-1), logits.shape[-1]).double()
        if self.top_k is not None and self.top_k < logits.shape[-1]:
            logits = logits.masked_fill(
                logits < logits.topk(self.top_k).values[..., -1:], -math.inf
            )
        chances = (logits / self.temperature).softmax(-1)
        if self.top_p is None or self.top_p == 1:
            return chances
        ranked, order = chances.sort(dim=-1, descending=True, stable=True)
        chances = chances.scatter(-1, order, ranked * (ranked.cumsum(-1) - ranked < self.top_p))
        return chances / chances.sum(-1, keepdim=True)

    def __call__(self, logits: Tensor, draws: Tensor) -> Tensor:
        """A token for each row of `[..., vocabulary]`, from one uniform draw for each."""
        if not self.temperature:
            return logits.argmax(-1)
        reached = self.probabilities(logits).cumsum(-1)
        # Kept inside the total, so that rounding never picks a token that has no chance.
        marks = draws.to(reached).clamp(1e-300, 1).unsqueeze(-1) * reached[..., -1:]
        return (reached < marks).sum(-1)


# A long prompt enters the cache in runs of this many tokens, which bounds the logits in memory.
_RUN = 512
_UNFINISHED = "\ufffd"


def generate_tokens(
    model: nn.Module,
    prompt: Sequence[int],
    draws: Iterable[Tensor],
    sampler: Sampler,
    length: int,
    vocabulary: int,
) -> Iterator[tuple[int, float]]:
    """A token for each uniform draw, with the log of the probability that the model gave it.

    The model sees the last `length` tokens. Until there are more, it gets a cache if its `forward`
    names one. That of a pipeline names none. A model with `new_cache` makes its own.
    """
    takes_cache = "cache" in inspect.signature(model.forward).parameters
    cache = getattr(model, "new_cache", Cache)() if takes_cache else None
    tokens = list(prompt)
    cached = 0
    for draw in draws:
        if cache is None or len(tokens) > length:
            logits = model(torch.tensor([tokens[-length:]], device=draw.device))
        else:
            new = torch.tensor([tokens[cached:]], device=draw.device)
            for run in new.split(_RUN, 1) if isinstance(cache, Cache) else [new]:
                logits = model(run, cache=cache)
            cached = len(tokens)
        logits = logits[0, -1, :vocabulary].double()
        tokens.append(int(sampler(logits, draw)))
        yield tokens[-1], logits.log_softmax(-1)[tokens[-1]].item()


def text_pieces(
    tokenizer: Tokenizer, tokens: Iterable[int], before: Sequence[int] = ()
) -> Iterator[str]:
    """The text that the tokens add to those `before`. A character waits for its last byte."""
    shown = list(before)
    waiting = list[int]()

    def added() -> str:  # How a token is spelled can depend on the one before.
        return tokenizer.decode(shown + waiting)[len(tokenizer.decode(shown)) :]

    for token in tokens:
        waiting.append(token)
        if (piece := added()) and not piece.endswith(_UNFINISHED):
            yield piece
            shown = waiting
            waiting = []
    if piece := added():
        yield piece
