"""The model's scores as metrics, and text that leads from a prompt to a goal."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor

import oarlock
from oarlock.recipes.bst.base import Network, Scores
from oarlock.recipes.bst.generation import (
    Gap,
    GapDecoder,
    Rollout,
    best_first_search,
    draw,
    goal_scores,
)
from oarlock.text import Sampler, TextTask, text_pieces
from oarlock.text.tokenizers import Tokenizer

Mode = Literal["greedy", "sample", "search", "plan"]
Sides = tuple[list[int], list[int], int]
"""The tokens before a gap and after it, and the most that it may take."""
Generated = Iterator[str | dict[str, Any]]

_OPTIONS = {
    "greedy": (),
    "sample": ("temperature", "top_k", "top_p", "seed", "samples"),
    "search": ("top_k", "top_p", "rollouts", "samples"),
    "plan": ("top_k", "top_p", "rollouts", "samples"),
}
_TOP_K = 4
_ROLLOUTS = 16
_TOKENS = 200
# Planning does not ask how likely a rollout is, so it must not be offered what the model rules out.
_TOP_P_OF_PLANS = 0.95


class FillTheGap(TextTask):
    """The arguments describe the sample at each evaluation.

    `mode`, `temperature` and `sample_tokens` are also the defaults of `generate`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None = None,
        *,
        prompt: str | None = None,
        goal: str | None = None,
        mode: Mode = "sample",
        reverse: bool = False,
        sample_tokens: int = _TOKENS,
        temperature: float = 0.8,
    ) -> None:
        if sample_tokens < 0 or temperature < 0:
            raise ValueError("sample_tokens and temperature cannot be negative")
        super().__init__(tokenizer)
        self._prompt = prompt or ""
        self._goal = goal or ""
        self._mode = mode
        self._reverse = reverse
        self._sample_tokens = sample_tokens
        self._temperature = temperature
        if tokenizer is not None and sample_tokens:  # A mistake shows now, not after training.
            self._sides(self._prompt, self._goal, None, mode, reverse)

    def __call__(self, output: Scores, batch: dict[str, Tensor]) -> dict[str, Any]:
        means = {n: oarlock.Mean(*s) for n, s in output.items() if not n.endswith("all_right")}
        return means | {"targets": oarlock.Sum(output["loss"][1], rate=True)}

    def sample(self, model: Network) -> dict[str, str]:
        if not self.has_tokenizer or not self._sample_tokens:
            return {}
        # A baseline does what it can of the request, so that one setting still swaps it in.
        reverse = self._reverse and model.reads_backward
        mode = "search" if self._mode == "plan" and reverse != self._reverse else self._mode
        goal = self._goal if model.reads_goals or mode == "plan" else ""
        made = self.generate(model, self._prompt, goal, mode, reverse)
        return {"sample": "".join(piece for piece in made if isinstance(piece, str))}

    def generate(
        self,
        model: Network,
        prompt: str,
        goal: str = "",
        mode: Mode | None = None,
        reverse: bool = False,
        tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        samples: int | None = None,
        rollouts: int | None = None,
    ) -> Generated:
        """Pieces of the whole text, and after each sample a record of what filled the gap."""
        options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        options |= {"samples": samples, "rollouts": rollouts}
        mode = _checked_mode(mode, self._mode, [n for n, v in options.items() if v is not None])
        if min(n for n in (tokens, top_k, samples, rollouts, 1) if n is not None) < 1:
            raise oarlock.InputError("tokens, top_k, samples and rollouts should be 1 or more.")
        if reverse and not model.reads_backward:
            raise oarlock.InputError("Only model.kind=belief can write in reverse.")
        if goal and not model.reads_goals and mode != "plan":
            raise oarlock.InputError(
                "A forward-only model cannot read a goal. --mode plan ranks its rollouts by one."
            )
        before, after, most = self._sides(prompt, goal, tokens, mode, reverse)
        end = model.shape.end_of_text
        gap = Gap([end, *before], [*after, end], most)
        reader = GapDecoder(model, gap, reverse, self.tokenizer.size)
        if mode in ("greedy", "sample"):
            temperature = self._temperature if temperature is None else temperature
            sampler = Sampler(0 if mode == "greedy" else temperature, top_k, top_p)
            generator = torch.Generator().manual_seed((seed or 0) % 2**64)
            for _ in range(samples or 1):
                rollout = Rollout()
                draws = torch.rand(gap.most, generator=generator, device="cpu")
                made = draw(reader.copy(), rollout, draws, sampler, end)
                yield from self._shown(gap, reverse, made, rollout, {})
            return
        count = max(rollouts or _ROLLOUTS, samples or 1)
        top_p = _TOP_P_OF_PLANS if top_p is None and mode == "plan" else top_p
        found = best_first_search(reader, gap.most, Sampler(1, top_k or _TOP_K, top_p), count, end)
        name = "mean_log_probability"
        scores = [rollout.mean_score() for rollout in found]
        if mode == "plan":
            name = "goal_log_probability"
            scores = goal_scores(model, gap, reverse, self.tokenizer.size, found)
        ranked = sorted(zip(scores, found, strict=True), key=lambda scored: -scored[0])
        for score, rollout in ranked[: samples or 1]:
            yield from self._shown(gap, reverse, rollout.tokens, rollout, {name: score})

    def _sides(
        self, prompt: str, goal: str, tokens: int | None, mode: Mode, reverse: bool
    ) -> Sides:
        if mode == "plan" and not (prompt if reverse else goal):
            needed = "in reverse needs a prompt" if reverse else "needs a goal"
            raise oarlock.InputError(f"The mode plan {needed}, to rank its rollouts by.")
        tokenizer = self.tokenizer
        most = tokens or self._sample_tokens or _TOKENS
        before, after = (tokenizer.encode(text).tolist() for text in (prompt, goal))
        # In reverse, an empty prompt leaves the start token to the model.
        if tokenizer.start not in (None, tokenizer.end_of_text) and (prompt or not reverse):
            before = [tokenizer.start, *before]
        return before, after, most

    def _shown(
        self, gap: Gap, reverse: bool, made: Iterable[int], rollout: Rollout, rank: dict[str, float]
    ) -> Generated:
        """`made` gives the rollout's tokens, and may still be making them."""
        tokenizer = self.tokenizer
        before = gap.prefix[1:]
        after = gap.suffix[:-1]
        before = [token for token in before if token != tokenizer.start]
        made = (t for t in (list(made)[::-1] if reverse else made) if t != tokenizer.start)
        prompt = tokenizer.decode(before)
        text = ""
        goal = tokenizer.decode(after)
        yield prompt
        for piece in text_pieces(tokenizer, made, before):
            text += piece
            yield piece
        middle = rollout.tokens[::-1] if reverse else rollout.tokens
        yield from text_pieces(tokenizer, after, before + middle)
        figures = {"tokens": len(middle), "log_probability": rollout.log_probability, **rank}
        record = {"prompt": prompt, "text": text, "goal": goal, **figures}
        yield record | {"stopped": rollout.stopped} | self._verdict(before + middle + after)

    def _verdict(self, tokens: list[int]) -> dict[str, Any]:
        """What else a record says of its whole text."""
        return {}


def _checked_mode(asked: Mode | None, default: Mode, options: list[str]) -> Mode:
    """Where none is asked for, the options may imply another than the default."""
    modes: tuple[Mode, ...] = (asked,) if asked else (default, "sample", "search")
    for mode in modes:
        if set(options) <= set(_OPTIONS[mode]):
            return mode
    unused = next(name for name in options if name not in _OPTIONS[modes[0]])
    raise oarlock.InputError(f"{unused} has no effect in the mode {modes[0]}.")
