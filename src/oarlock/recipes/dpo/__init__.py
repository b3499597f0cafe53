"""The `dpo` recipe: direct preference optimisation of a pretrained language model.

The model learns to favour each chosen answer over the rejected one by more than its reference, the
model before training, does. The variant `dpo-lora` trains low-rank adapters.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import oarlock
from oarlock import text
from oarlock.text.tokenizers import Tokenizer

__all__ = ["DPO", "Pairs"]


class Pairs(text.Preferences):
    """A preference dataset that reads UltraFeedback unless it is given a `path`."""

    def default_path(self) -> str:
        """Returns the address of the binarised UltraFeedback on the Hugging Face Hub."""
        return "hf://trl-lib/ultrafeedback_binarized"


class DPO(text.NextToken):
    """The task of direct preference optimisation. The loss is a mean over pairs.

    Args:
        tokenizer: The tokenizer or its name.
        beta: The weight of the implicit penalty for leaving the reference.
        loss_type: `sigmoid` is DPO's loss, and `hinge` is SLiC's. `ipo` is IPO's, on
            log-probabilities that are means over an answer's tokens.
        prompt: The prompt of the sample that each evaluation logs.
        sample_tokens: The number of tokens in that sample. With 0 there is no sample.
    """

    needs_reference = True

    def __init__(
        self,
        tokenizer: Tokenizer | str,
        *,
        beta: float = 0.1,
        loss_type: Literal["sigmoid", "hinge", "ipo"] = "sigmoid",
        prompt: str | None = None,
        sample_tokens: int = 64,
    ) -> None:
        if not beta > 0:
            raise ValueError(f"beta is {beta}. It should be above 0")
        super().__init__(tokenizer, prompt=prompt, sample_tokens=sample_tokens)
        self.beta = beta
        self.loss_type = loss_type

    def prepare_model(self, model: nn.Module, facts: Mapping[str, Any]) -> None:
        """Fits the vocabulary, and turns off dropout, which the reference would not have."""
        text.TextTask.prepare_model(self, model, facts)
        text.disable_dropout(model)

    def prepare_samples(
        self,
        pairs: list[dict[str, Tensor]],
        reference: Callable[[Tensor], Tensor],
        ranks: oarlock.DataRanks,
    ) -> list[dict[str, Tensor]]:
        """Adds the reference's log-probability of each answer to its pair."""
        scores = text.score_groups(reference, pairs, ranks)
        return [pair | {"reference": each.sum(1)} for pair, each in zip(pairs, scores, strict=True)]

    def __call__(self, logits: Tensor, batch: dict[str, Tensor]) -> dict[str, Any]:
        """Returns the loss, and the implicit rewards of the chosen and the rejected answers."""
        lengths = (batch["targets"] != text.IGNORED).sum(1)
        log_probabilities = text.token_log_probabilities(logits, batch["targets"]).sum(1)
        log_ratios = log_probabilities - batch["reference"]
        chosen, rejected = (self.beta * log_ratios).view(-1, 2).unbind(1)
        if self.loss_type == "sigmoid":
            losses = -F.logsigmoid(chosen - rejected)
        elif self.loss_type == "hinge":
            losses = torch.relu(1 - (chosen - rejected))
        else:
            per_token = (log_ratios / lengths).view(-1, 2)
            losses = (per_token[:, 0] - per_token[:, 1] - 1 / (2 * self.beta)).square()
        count = len(losses)
        return {
            "loss": oarlock.Mean(losses.sum(), count),
            "accuracy": oarlock.Mean((chosen > rejected).sum(), count),
            "margin": oarlock.Mean((chosen - rejected).sum(), count),
            "reward/chosen": oarlock.Mean(chosen.sum(), count),
            "reward/rejected": oarlock.Mean(rejected.sum(), count),
            "tokens": oarlock.Sum(lengths.sum(), rate=True),
        }

    def predict(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the log-probabilities of each pair's chosen and rejected answers."""
        scores = text.token_log_probabilities(model(batch["tokens"]), batch["targets"])
        chosen, rejected = scores.sum(1).view(-1, 2).unbind(1)
        return {"chosen": chosen, "rejected": rejected}
