"""Continues a prompt, one token at a time."""

from collections.abc import Callable

import torch
from torch import Tensor


def generate(
    model: Callable[[Tensor], Tensor],
    prompt: Tensor,
    draws: Tensor,
    length: int,
    vocabulary: int,
    temperature: float,
) -> Tensor:
    """Appends a token for each column of uniform `draws`. The model sees the last `length`."""
    tokens = prompt
    for draw in draws.unbind(1):
        logits = model(tokens[:, -length:])[:, -1, :vocabulary].double()
        if temperature:
            below = (logits / temperature).softmax(-1).cumsum(-1) < draw[:, None]
            chosen = below.sum(-1).clamp(max=vocabulary - 1)
        else:
            chosen = logits.argmax(-1)
        tokens = torch.cat([tokens, chosen[:, None]], 1)
    return tokens
