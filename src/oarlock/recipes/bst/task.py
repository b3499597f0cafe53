"""The task of the `bst` recipe, which reports the model's scores and generates text for a gap.

The gap lies between a prompt and a goal, and either may be empty. There are four modes to fill it:

    greedy   Takes the likeliest token each time.
    sample   Draws each token at random.
    search   Ranks the rollouts of a best-first search by their mean log-probability.
    plan     Ranks the same rollouts by how likely the goal is after them.

`goal_score` says how planning measures that. With `continuation`, the goal is scored like text that
continues the rollout. With `infill`, the model also sees the rest of the goal after each token.
"""

from collections.abc import Iterable, Iterator
from typing import Literal

import torch
from torch import Tensor

import oarlock
from oarlock.recipes.bst.base import Network, Scores
from oarlock.recipes.bst.belief import BeliefStateTransformer
from oarlock.recipes.bst.generation import (
    Gap,
    GapDecoder,
    Rollout,
    best_first_search,
    goal_scores,
    infill_scores,
    sample_rollout,
)
from oarlock.text import Sampler, TextTask, text_pieces
from oarlock.text.tokenizers import Tokenizer

Mode = Literal["greedy", "sample", "search", "plan"]
GoalScore = Literal["continuation", "infill"]
Metrics = dict[str, oarlock.Mean | oarlock.Sum]
EncodedRequest = tuple[list[int], list[int], int]
"""The tokens before a gap, the tokens after it, and the most tokens that may fill it."""
Generated = Iterator[str | dict[str, object]]
"""Pieces of text as they are generated, and after each whole sample a dict that describes it."""

# The options of `generate` that have an effect in each mode.
_MODE_OPTIONS = {
    "greedy": (),
    "sample": ("temperature", "top_k", "top_p", "seed", "samples"),
    "search": ("top_k", "top_p", "rollouts", "samples"),
    "plan": ("top_k", "top_p", "rollouts", "samples", "goal_score"),
}
_DEFAULT_TOKENS = 200
_DEFAULT_ROLLOUTS = 16
_DEFAULT_SEARCH_TOP_K = 4
# Planning ranks rollouts only by how likely the goal is after them, and could pick one that is
# itself very unlikely. So by default the search leaves out the least likely tokens.
_DEFAULT_PLAN_TOP_P = 0.95


class FillTheGap(TextTask):
    """The task for all three models of the `bst` recipe.

    The arguments describe the text sample that a run logs at each evaluation. `mode`,
    `temperature`, `sample_tokens` and `goal_score` are also the defaults of `generate`.

    Args:
        tokenizer: The data's tokenizer. Without one, no sample is logged.
        prompt: The text before the gap.
        goal: The text after the gap.
        mode: How to fill the gap.
        reverse: Whether to write backward, from the goal to the prompt.
        sample_tokens: The most tokens to generate. With 0, no sample is logged.
        temperature: Divides the logits in the mode `sample`.
        goal_score: How the mode `plan` scores the goal. A baseline always uses `continuation`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None = None,
        *,
        prompt: str | None = None,
        goal: str | None = None,
        mode: Mode = "sample",
        reverse: bool = False,
        sample_tokens: int = _DEFAULT_TOKENS,
        temperature: float = 0.8,
        goal_score: GoalScore = "continuation",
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
        self._goal_score = goal_score
        if tokenizer is not None and sample_tokens:
            # A mistake in the prompt or the goal should show now, and not after training.
            self._encode_request(self._prompt, self._goal, None, mode, reverse)

    def __call__(self, output: Scores, batch: dict[str, Tensor]) -> Metrics:
        """Returns the model's scores as means, and the number of pairs or tokens as `targets`."""
        metrics: Metrics = {}
        for name, (total, count) in output.items():
            if not name.endswith("all_right"):
                metrics[name] = oarlock.Mean(total, count)
        targets = output["pairs"][0] if "pairs" in output else output["loss"][1]
        metrics["targets"] = oarlock.Sum(targets, rate=True)
        return metrics

    def sample(self, model: Network) -> dict[str, str]:
        """Returns the text sample to log. Oarlock calls this method at each evaluation."""
        if not self.has_tokenizer or not self._sample_tokens:
            return {}
        # A baseline cannot write in reverse, and may be unable to read a goal. Those options are
        # then dropped, so that trying a baseline takes no other change than `model.kind`.
        reverse = self._reverse and model.reads_backward
        mode = "search" if self._mode == "plan" and reverse != self._reverse else self._mode
        goal = self._goal if model.reads_goals or mode == "plan" else ""
        items = self.generate(model, self._prompt, goal, mode, reverse)
        return {"sample": "".join(item for item in items if isinstance(item, str))}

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
        goal_score: GoalScore | None = None,
    ) -> Generated:
        """Fills the gap between `prompt` and `goal`. `oarlock generate` calls this method.

        The arguments are that command's options. `tokens` limits the length of the gap, `samples`
        is the number of results, and `rollouts` is how many candidates a search chooses them from.

        Yields:
            For each sample, the pieces of its whole text, and then a dict that describes it.
        """
        options = {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "seed": seed,
            "samples": samples,
            "rollouts": rollouts,
            "goal_score": goal_score,
        }
        given_options = [name for name, value in options.items() if value is not None]
        mode = _choose_mode(mode, self._mode, given_options)
        if any(count is not None and count < 1 for count in (tokens, top_k, samples, rollouts)):
            raise oarlock.InputError("tokens, top_k, samples and rollouts should be 1 or more.")
        if reverse and not model.reads_backward:
            raise oarlock.InputError("Only model.kind=belief can write in reverse.")
        if goal and not model.reads_goals and mode != "plan":
            raise oarlock.InputError(
                "A forward-only model cannot read a goal. --mode plan ranks its rollouts by one."
            )
        if mode == "plan":
            goal_score = _choose_goal_score(goal_score, self._goal_score, model)
        samples = samples or 1
        before, after, max_tokens = self._encode_request(prompt, goal, tokens, mode, reverse)
        end_of_text = model.shape.end_of_text
        gap = Gap([end_of_text, *before], [*after, end_of_text], max_tokens)
        decoder = GapDecoder(model, gap, reverse, self.tokenizer.size)

        if mode in ("greedy", "sample"):
            if temperature is None:
                temperature = self._temperature
            sampler = Sampler(0 if mode == "greedy" else temperature, top_k, top_p)
            generator = torch.Generator().manual_seed((seed or 0) % 2**64)
            for _ in range(samples):
                rollout = Rollout()
                uniforms = torch.rand(max_tokens, generator=generator, device="cpu")
                new_tokens = sample_rollout(decoder.copy(), rollout, uniforms, sampler, end_of_text)
                yield from self._stream_sample(gap, reverse, new_tokens, rollout, {})
            return

        if top_p is None and mode == "plan":
            top_p = _DEFAULT_PLAN_TOP_P
        sampler = Sampler(1, top_k or _DEFAULT_SEARCH_TOP_K, top_p)
        count = max(rollouts or _DEFAULT_ROLLOUTS, samples)
        candidates = best_first_search(decoder, max_tokens, sampler, count, end_of_text)
        if goal_score == "infill":
            score_name = "infill_log_probability"
            scores = infill_scores(model, gap, reverse, self.tokenizer.size, candidates)
        elif mode == "plan":
            score_name = "goal_log_probability"
            scores = goal_scores(model, gap, reverse, self.tokenizer.size, candidates)
        else:
            score_name = "mean_log_probability"
            scores = [rollout.mean_log_probability() for rollout in candidates]
        ranked = sorted(zip(scores, candidates, strict=True), key=lambda pair: -pair[0])
        for score, rollout in ranked[:samples]:
            ranking = {score_name: score}
            yield from self._stream_sample(gap, reverse, rollout.tokens, rollout, ranking)

    def _encode_request(
        self, prompt: str, goal: str, tokens: int | None, mode: Mode, reverse: bool
    ) -> EncodedRequest:
        """Checks and tokenizes the prompt and the goal, and decides how long the gap may be."""
        if mode == "plan":
            far_side = prompt if reverse else goal
            if not far_side:
                needed = "in reverse needs a prompt" if reverse else "needs a goal"
                raise oarlock.InputError(f"The mode plan {needed}, to rank its rollouts by.")
        tokenizer = self.tokenizer
        before = tokenizer.encode(prompt).tolist()
        after = tokenizer.encode(goal).tolist()
        has_start_token = tokenizer.start not in (None, tokenizer.end_of_text)
        # In reverse and with an empty prompt, the model is left to generate the start token.
        if has_start_token and (prompt or not reverse):
            before = [tokenizer.start, *before]
        return before, after, tokens or self._sample_tokens or _DEFAULT_TOKENS

    def _stream_sample(
        self,
        gap: Gap,
        reverse: bool,
        new_tokens: Iterable[int],
        rollout: Rollout,
        ranking: dict[str, float],
    ) -> Generated:
        """Yields the prompt, the generated text and the goal in pieces, and then a summary dict.

        Args:
            new_tokens: The rollout's tokens. This may be a generator that is still sampling them,
                in which case `rollout` is complete only once the generator is exhausted.
            ranking: The score by which a search ranked the rollout, to add to that dict.
        """
        tokenizer = self.tokenizer
        before = [token for token in gap.prefix[1:] if token != tokenizer.start]
        after = gap.suffix[:-1]
        if reverse:
            new_tokens = list(new_tokens)[::-1]
        shown_tokens = (token for token in new_tokens if token != tokenizer.start)
        prompt = tokenizer.decode(before)
        goal = tokenizer.decode(after)

        yield prompt
        text = ""
        for piece in text_pieces(tokenizer, shown_tokens, before):
            text += piece
            yield piece
        middle = rollout.tokens[::-1] if reverse else rollout.tokens
        yield from text_pieces(tokenizer, after, before + middle)
        yield {
            "prompt": prompt,
            "text": text,
            "goal": goal,
            "tokens": len(middle),
            "log_probability": rollout.log_probability,
            **ranking,
            "stopped": rollout.stopped,
            **self._extra_fields(before + middle + after),
        }

    def _extra_fields(self, tokens: list[int]) -> dict[str, object]:
        """Lets a subclass add fields to the dict that describes the sample with these `tokens`."""
        return {}


def _choose_mode(requested: Mode | None, default: Mode, options: list[str]) -> Mode:
    """Returns the mode to generate in, and refuses `options` that would have no effect in it.

    `options` are the names of the options that the user gave. If no mode is `requested`, the result
    is the first of `default`, `sample`, `search` and `plan` that uses all of them. For example,
    `temperature` implies `sample`.
    """
    modes: tuple[Mode, ...] = (requested,) if requested else (default, "sample", "search", "plan")
    for mode in modes:
        if set(options) <= set(_MODE_OPTIONS[mode]):
            return mode
    unused = next(name for name in options if name not in _MODE_OPTIONS[modes[0]])
    raise oarlock.InputError(f"{unused} has no effect in the mode {modes[0]}.")


def _choose_goal_score(
    requested: GoalScore | None, default: GoalScore, model: Network
) -> GoalScore:
    """Returns how to score the goal, and refuses `infill` for a model that has not learned it."""
    if not isinstance(model, BeliefStateTransformer):
        if requested == "infill":
            raise oarlock.InputError("Only model.kind=belief can use goal_score=infill.")
        return "continuation"
    goal_score = requested or default
    if goal_score == "infill" and (model.shape.min_gap > 2 or model.max_gap == 1):
        raise oarlock.InputError(
            "goal_score=infill predicts at a gap of 2, which model.min_gap and model.max_gap leave "
            "out of training. Use goal_score=continuation."
        )
    return goal_score
