"""Next-token prediction, with a sample of text at each evaluation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import oarlock
from oarlock.text.corpus import IGNORED
from oarlock.text.generation import generate
from oarlock.text.tokenizers import Tokenizer


class NextToken:
    """For a model that gives logits, or that takes `labels` and gives their summed loss."""

    def __init__(
        self,
        tokenizer: Tokenizer | None = None,
        length: int = 256,
        prompt: str | None = None,
        sample_tokens: int = 200,
        temperature: float = 0.8,
    ) -> None:
        if sample_tokens < 0 or temperature < 0:
            raise ValueError("sample_tokens and temperature cannot be negative")
        self._tokenizer, self._length = tokenizer, length
        self._sample_tokens, self._temperature = sample_tokens, temperature
        self._prompt = [] if tokenizer is None else _encoded(tokenizer, prompt)

    def __call__(self, output: Tensor, batch: dict[str, Tensor]) -> dict[str, Any]:
        labels = batch["labels"]
        if output.ndim:
            output = F.cross_entropy(output.flatten(0, 1), labels.flatten(), reduction="sum")
        count = (labels != IGNORED).sum()
        return {"loss": oarlock.Mean(output, count), "tokens": oarlock.Sum(count, rate=True)}

    def sample(self, model: torch.nn.Module, context: oarlock.Context) -> dict[str, str]:
        if self._tokenizer is None or not self._sample_tokens:
            return {}
        draws = context.rand(self._sample_tokens)
        prompt = torch.tensor([self._prompt], device=draws.device)
        tokens = generate(
            model, prompt, draws, self._length, self._tokenizer.size, self._temperature
        )
        return {"sample": self._tokenizer.decode(tokens[0].tolist())}


def _encoded(tokenizer: Tokenizer, prompt: str | None) -> list[int]:
    """Without a prompt, a sample starts on a new line, if the tokenizer knows of such a thing."""
    try:
        return tokenizer.encode(prompt or "\n").tolist()
    except oarlock.InputError:
        if prompt:
            raise
        return [0]
