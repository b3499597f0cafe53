"""Continues a prompt one token at a time, and turns the tokens into text as they come."""

import inspect
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from oarlock.text.blocks import Cache
from oarlock.text.tasks.sampling import Sampler
from oarlock.text.tokenizers import Tokenizer

# A long prompt enters the cache in runs of this many tokens, which bounds the logits in memory.
_RUN = 512
_UNFINISHED = "\ufffd"


def continuation(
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
    tokens, cached = list(prompt), 0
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
    shown, waiting = list(before), list[int]()

    def added() -> str:  # How a token is spelled can depend on the one before.
        return tokenizer.decode(shown + waiting)[len(tokenizer.decode(shown)) :]

    for token in tokens:
        waiting.append(token)
        if (piece := added()) and not piece.endswith(_UNFINISHED):
            yield piece
            shown, waiting = waiting, []
    if piece := added():
        yield piece
