"""Chooses tokens from logits. The caller brings the randomness, so a choice can be repeated."""

import math
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

import oarlock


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
