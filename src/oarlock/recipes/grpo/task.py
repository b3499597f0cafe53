"""The task of group relative policy optimisation. Its arguments have the names that TRL uses."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

import oarlock
from oarlock import text
from oarlock.recipes.grpo.rewards import Reward, Rewards
from oarlock.text.tokenizers import Tokenizer

Group = dict[str, Tensor]

_SHOWN_PROMPTS = 2
_STD_EPSILON = 1e-4


class GRPO(text.NextToken):
    """Samples a group of completions for each prompt, and follows their clipped advantages.

    Args:
        tokenizer: The tokenizer or its name.
        reward: A function `(prompts, completions, **fields)` that returns a number for each
            completion, or a list of such functions.
        reward_weights: The weight of each function in the sum. The default is 1.
        num_generations: The number of completions for each prompt.
        max_completion_length: The most tokens in a completion.
        temperature: Divides the logits, in sampling and in the loss.
        top_k: Samples only among this many of the likeliest tokens.
        top_p: Samples only among the likeliest tokens that have this probability together.
        loss_type: What divides the summed loss. `dapo` is the number of completion tokens in the
            batch, and `dr_grpo` the most that there could be. With `grpo`, each completion is a
            mean over its own tokens, and the batch a mean over completions.
        scale_rewards: Whether advantages are divided by the standard deviation of the rewards in
            the `group` or in the `batch`, or by `none`.
        epsilon: A token's probability ratio is clipped to within this of 1.
        epsilon_high: The limit above 1, if it is not `epsilon`.
        beta: The weight of the KL divergence from the reference. With 0 there is no reference.
        mask_truncated_completions: Whether completions that were cut off have no loss.
        prompts_at_once: The most prompts whose completions a rank samples together, which bounds
            its key-value cache. The default is all that it has.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | str,
        reward: Reward | Sequence[Reward],
        *,
        reward_weights: list[float] | None = None,
        num_generations: int = 8,
        max_completion_length: int = 256,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        loss_type: Literal["dapo", "dr_grpo", "grpo"] = "dapo",
        scale_rewards: Literal["group", "batch", "none"] = "group",
        epsilon: float = 0.2,
        epsilon_high: float | None = None,
        beta: float = 0.0,
        mask_truncated_completions: bool = False,
        prompts_at_once: int | None = None,
    ) -> None:
        if num_generations < 2:
            raise ValueError("num_generations should be at least 2, so that a group can differ")
        if max_completion_length < 1 or (prompts_at_once is not None and prompts_at_once < 1):
            raise ValueError("max_completion_length and prompts_at_once should be above 0")
        if not temperature > 0:
            raise ValueError("temperature should be above 0, so that a group can differ")
        if min(beta, epsilon, epsilon_high or 0) < 0:
            raise ValueError("beta, epsilon and epsilon_high cannot be negative")
        super().__init__(tokenizer, sample_tokens=max_completion_length, temperature=temperature)
        self.needs_reference = beta > 0
        self.rewards = Rewards(reward, reward_weights)
        self.num_generations = num_generations
        self.max_completion_length = max_completion_length
        self.sampler = text.Sampler(temperature, top_k, top_p)
        self.loss_type = loss_type
        self.scale_rewards = scale_rewards
        self.ratio_limits = (1 - epsilon, 1 + (epsilon if epsilon_high is None else epsilon_high))
        self.beta = beta
        self.mask_truncated_completions = mask_truncated_completions
        self.prompts_at_once = prompts_at_once
        self._examples = ""

    def prepare_model(self, model: nn.Module, facts: Mapping[str, Any]) -> None:
        """Fits the vocabulary, and turns off dropout, which sampling would not have."""
        text.TextTask.prepare_model(self, model, facts)
        text.disable_dropout(model)

    def prepare_samples(
        self,
        samples: list[dict[str, Any]],
        model: nn.Module,
        reference: Callable[[Tensor], Tensor],
        context: oarlock.Context,
        ranks: oarlock.DataRanks,
    ) -> list[Group]:
        """Turns each prompt into a group of completions with their advantages."""
        prompts = [sample["tokens"][0].tolist() for sample in samples]
        records = [json.loads(sample["record"]) for sample in samples]
        completions = self.complete(prompts, model, context, ranks)
        texts = [[self._decode(each) for each in group] for group in completions]

        def reward(index: int) -> Tensor:
            ids = [each.ids for each in completions[index]]
            return self.rewards.of_group(records[index], texts[index], ids, context)

        by_function = torch.stack(ranks.map_without_model(reward, range(len(samples))))
        rewards = self.rewards.total(by_function)
        advantages = self._advantages(rewards)
        groups = []
        for index, prompt in enumerate(prompts):
            group = _group_of(prompt, completions[index])
            group["advantages"] = advantages[index]
            group["reward"] = rewards[index]
            group["reward_std"] = rewards[index].std().expand(self.num_generations)
            if len(self.rewards.names) > 1:
                for name, column in zip(self.rewards.names, by_function[index].T, strict=True):
                    group[f"reward/{name}"] = column
            groups.append(group)
        if self.needs_reference:
            scores = text.score_groups(reference, groups, ranks, self.sampler.temperature)
            for group, score in zip(groups, scores, strict=True):
                group["reference"] = score
        if context.mode == "train" or context.positions[0] == 0:
            self._examples = _describe(records, texts, rewards)
        return groups

    def complete(
        self,
        prompts: list[list[int]],
        model: nn.Module,
        context: oarlock.Context,
        ranks: oarlock.DataRanks,
    ) -> list[list[text.Completion]]:
        """Samples each prompt's completions. The draws are keyed on the prompt's position."""
        draws = context.rand(self.num_generations, self.max_completion_length)
        stops = self.stop_tokens(model)

        def sample(indices: list[int]) -> list[list[text.Completion]]:
            return text.sample_completions(
                model,
                [prompts[index] for index in indices],
                draws[indices],
                self.sampler,
                stops,
                self.tokenizer.size,
                ranks.keep_going,
            )

        # Prompts of like length are sampled together, because the shortest sets the pace.
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        groups = dict(zip(order, ranks.map(sample, order, self.prompts_at_once), strict=True))
        return [groups[index] for index in range(len(prompts))]

    def _decode(self, completion: text.Completion) -> str:
        ids = completion.ids
        return self.tokenizer.decode(ids[:-1] if completion.has_stopped else ids)

    def _advantages(self, rewards: Tensor) -> Tensor:
        """Returns how far each of `[prompts, completions]` rewards is above its group's mean."""
        advantages = rewards - rewards.mean(1, keepdim=True)
        if self.scale_rewards == "none":
            return advantages
        std = rewards.std(1, keepdim=True) if self.scale_rewards == "group" else rewards.std()
        return advantages / (std + _STD_EPSILON)

    def __call__(  # type: ignore[override]
        self, logits: Tensor, batch: Group, context: oarlock.Context
    ) -> dict[str, Any]:
        """Returns the loss, the rewards and what else describes the completions."""
        targets = batch["targets"]
        is_scored = targets != text.IGNORED
        lengths = is_scored.sum(1)
        if self.mask_truncated_completions:
            is_scored = is_scored & batch["stopped"].bool()[:, None]
        current = text.token_log_probabilities(logits, targets, self.sampler.temperature)
        # Without `updates`, a batch is used once, so the model is still the one that sampled it.
        sampled = batch["sampled"] if context.update else current.detach()
        ratios = (current - sampled).exp()
        advantages = batch["advantages"][:, None]
        gains = ratios * advantages
        clipped_gains = ratios.clamp(*self.ratio_limits) * advantages
        losses = -torch.minimum(gains, clipped_gains)
        tokens = is_scored.sum()
        metrics = {"clipped": oarlock.Mean(((clipped_gains < gains) & is_scored).sum(), tokens)}
        if self.beta:
            log_ratios = batch["reference"] - current
            # With the factor `ratios`, the gradient too is an unbiased estimate of the KL's.
            divergences = (log_ratios.exp() - log_ratios - 1) * ratios
            losses = losses + self.beta * divergences
            metrics["kl"] = oarlock.Mean((divergences * is_scored).sum(), tokens)
        rewards = {
            name: oarlock.Mean(values.nansum(), (~values.isnan()).sum())
            for name, values in batch.items()
            if name.startswith("reward")
        }
        count = len(targets)
        return {
            "loss": self._mean_loss((losses * is_scored).sum(1), is_scored.sum(1)),
            **rewards,
            **metrics,
            "length": oarlock.Mean(lengths.sum(), count),
            "truncated": oarlock.Mean(count - batch["stopped"].sum(), count),
            "tokens": oarlock.Sum(lengths.sum(), rate=True),
        }

    def _mean_loss(self, totals: Tensor, lengths: Tensor) -> oarlock.Mean:
        """Normalises each completion's summed loss. Oarlock adds up the counts of the batch."""
        if self.loss_type == "dapo":
            return oarlock.Mean(totals.sum(), lengths.sum())
        if self.loss_type == "dr_grpo":
            return oarlock.Mean(totals.sum(), len(totals) * self.max_completion_length)
        return oarlock.Mean((totals / lengths.clamp(min=1)).sum(), len(totals))

    def predict(self, model: nn.Module, batch: Group) -> dict[str, Tensor]:
        """Refuses, because a prompt has nothing to score until completions have been sampled."""
        raise oarlock.InputError(
            "grpo makes no predictions. Use oarlock eval for rewards, or oarlock generate for text."
        )

    def sample(self, model: nn.Module, context: oarlock.Context) -> dict[str, str]:
        """Returns some of the latest completions with their rewards, for an evaluation to log."""
        return {"completions": self._examples} if self._examples else {}


def _group_of(prompt: list[int], completions: list[text.Completion]) -> Group:
    group = text.group_of(prompt, [each.ids for each in completions])
    scores = [score for each in completions for score in each.log_probabilities]
    sampled = torch.zeros_like(group["targets"], dtype=torch.float64)
    sampled[group["targets"] != text.IGNORED] = sampled.new_tensor(scores)
    stopped = sampled.new_tensor([each.has_stopped for each in completions])
    return group | {"sampled": sampled, "stopped": stopped}


def _describe(records: list[Any], texts: list[list[str]], rewards: Tensor) -> str:
    lines = []
    for record, group, values in zip(records[:_SHOWN_PROMPTS], texts, rewards, strict=False):
        prompt = record["prompt"]
        lines.append(prompt if isinstance(prompt, str) else prompt[-1]["content"])
        lines += [f"  [{value:g}] {each}" for value, each in zip(values, group, strict=True)]
    return "\n".join(lines)
