"""Generates text: samples one token at a time, and decodes the tokens as they come.

Nothing here draws random numbers. The caller passes in a uniform draw for each token, so a sample
can be repeated exactly, and is the same on every rank.
"""

import inspect
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import oarlock
from oarlock.text.blocks import Cache
from oarlock.text.tokenizers import Tokenizer

# A long prompt enters the cache in chunks of this many tokens, which bounds the logits in memory.
_PREFILL_TOKENS = 512
# This is what the first bytes of an incomplete character decode to.
_REPLACEMENT_CHARACTER = "\ufffd"


@dataclass(frozen=True)
class Sampler:
    """Chooses tokens from logits and uniform draws.

    A temperature of 0 is greedy. `top_k` applies first, and `top_p` to the tokens that it leaves.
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
        """Returns each token's probability of being chosen, in fp64, from `[..., vocabulary]`."""
        logits = logits.double()
        if not self.temperature:
            return F.one_hot(logits.argmax(-1), logits.shape[-1]).double()
        if self.top_k is not None and self.top_k < logits.shape[-1]:
            lowest_kept = logits.topk(self.top_k).values[..., -1:]
            logits = logits.masked_fill(logits < lowest_kept, -math.inf)
        probabilities = (logits / self.temperature).softmax(-1)
        if self.top_p is None or self.top_p == 1:
            return probabilities
        ranked, order = probabilities.sort(dim=-1, descending=True, stable=True)
        mass_before = ranked.cumsum(-1) - ranked
        probabilities = probabilities.scatter(-1, order, ranked * (mass_before < self.top_p))
        return probabilities / probabilities.sum(-1, keepdim=True)

    def __call__(self, logits: Tensor, draws: Tensor) -> Tensor:
        """Returns a token for each row of `[..., vocabulary]`, given a uniform draw for each."""
        if not self.temperature:
            return logits.argmax(-1)
        cumulative = self.probabilities(logits).cumsum(-1)
        # A threshold is above 0 and at most the total, so that rounding can never pick a token
        # whose probability is 0.
        thresholds = draws.to(cumulative).clamp(1e-300, 1).unsqueeze(-1) * cumulative[..., -1:]
        return (cumulative < thresholds).sum(-1)


def new_cache(model: nn.Module) -> Any:
    """Returns an empty key-value cache for a model, or None if it is to generate without one.

    A model gets a cache if its `forward` has a parameter `cache`, unless it is split into pipeline
    stages. The cache comes from the model's method `new_cache`, or else is a `Cache`.
    """
    is_pipelined = getattr(model.forward, "is_pipelined", False)
    if is_pipelined or "cache" not in inspect.signature(model.forward).parameters:
        return None
    return getattr(model, "new_cache", Cache)()


def extend_cache(model: nn.Module, tokens: Tensor, cache: Any) -> Tensor:
    """Gives the model the tokens that follow those in its cache, and returns the last logits."""
    chunks = tokens.split(_PREFILL_TOKENS, 1) if isinstance(cache, Cache) else [tokens]
    for chunk in chunks:
        logits = model(chunk, cache=cache)
    return logits


def generate_tokens(
    model: nn.Module,
    prompt: Sequence[int],
    draws: Iterable[Tensor],
    sampler: Sampler,
    length: int,
    vocabulary: int,
) -> Iterator[tuple[int, float]]:
    """Continues a prompt, and yields each new token with the model's log-probability for it.

    Args:
        model: Returns logits, shaped `[1, tokens, classes]`.
        prompt: The ids to continue.
        draws: A uniform number for each token to generate, on the model's device.
        sampler: Chooses each token.
        length: The most tokens that the model can see. Once the sequence is longer, the model is
            given only the last `length` tokens, without a cache.
        vocabulary: The tokenizer's size. Any classes beyond it are padding, and are never chosen.
    """
    cache = new_cache(model)
    tokens = list(prompt)
    cached_count = 0
    for draw in draws:
        if cache is None or len(tokens) > length:
            logits = model(torch.tensor([tokens[-length:]], device=draw.device))
        else:
            new_tokens = torch.tensor([tokens[cached_count:]], device=draw.device)
            logits = extend_cache(model, new_tokens, cache)
            cached_count = len(tokens)
        logits = logits[0, -1, :vocabulary].double()
        token = int(sampler(logits, draw))
        tokens.append(token)
        yield token, logits.log_softmax(-1)[token].item()


def text_pieces(
    tokenizer: Tokenizer, tokens: Iterable[int], before: Sequence[int] = ()
) -> Iterator[str]:
    """Decodes a stream of tokens, and yields each piece of text as soon as it is complete.

    A character that spans several tokens is held back until its last byte has come. `before` has
    the tokens that precede the stream, because a token's spelling can depend on the one before it.
    """
    context = list(before)
    pending: list[int] = []

    def pending_text() -> str:
        return tokenizer.decode(context + pending)[len(tokenizer.decode(context)) :]

    for token in tokens:
        pending.append(token)
        piece = pending_text()
        if piece and not piece.endswith(_REPLACEMENT_CHARACTER):
            yield piece
            context = pending
            pending = []
    if piece := pending_text():
        yield piece
