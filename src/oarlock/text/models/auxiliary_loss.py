"""The losses that a `transformers` config adds to the cross-entropy, computed over a whole batch.

These are the load-balancing loss of a mixture of experts, and the z-loss on the logits. The library
computes the balance from one forward pass, so its value would depend on how a batch is divided into
micro-batches and among ranks. Here each pass returns only sums for each sample, and the task
computes the loss from the sums of the whole batch.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import oarlock
from oarlock.text.datasets.base import IGNORED
from oarlock.text.models.configs import TransformersConfig


class AuxiliaryLoss:
    """Computes the auxiliary losses that a config asks for. An instance is falsy if it has none."""

    def __init__(self, config: TransformersConfig) -> None:
        text = config.get_text_config()
        experts = getattr(text, "ffn_config", text)
        self._model_type = config.model_type
        self._top_k = _first_entry(experts, "num_experts_per_tok", "moe_top_k", "moe_topk") or 1
        weight = _first_entry(text, "router_aux_loss_coef", "aux_loss_coef")
        if weight is None:
            weight = getattr(experts, "moe_loss_weight", 0)
        self._balance_weight = weight if getattr(text, "output_router_logits", False) else 0
        self._z_weight = getattr(text, "z_loss_coefficient", None) or 0

    def __bool__(self) -> bool:
        return bool(self._balance_weight or self._z_weight)

    def sample_sums(self, output: Any, labels: Tensor, is_real: Tensor) -> dict[str, Tensor]:
        """Reduces the model's output to sums over each sample's tokens, with a row for each sample.

        `is_real` is False for padding, which is left out as it would be under an attention mask.

        Returns:
            A dict with these keys.

            - `loss`: the summed cross-entropy.
            - `count`: the number of labels.
            - `tokens`: the number of tokens that are not padding.
            - `z`, with a z-loss: the summed square of the logits' `logsumexp`.
            - `chances`, with a balancing loss: each expert's summed router probability.
            - `chosen`, with a balancing loss: the number of tokens that went to each expert.

            `chances` and `chosen` are averaged over the layers.
        """
        logits = output.logits.to(torch.promote_types(output.logits.dtype, torch.float32))
        losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        sums = {
            "loss": losses.view_as(labels).sum(1),
            "count": (labels != IGNORED).sum(1),
            "tokens": is_real.sum(1),
        }
        if self._z_weight:
            sums["z"] = (logits.logsumexp(-1).square() * is_real).sum(1)
        router_logits = getattr(output, "router_logits", None)
        if self._balance_weight and router_logits and getattr(output, "aux_loss", None) is not None:
            # The shapes are `[layers, batch, length, experts]`.
            scores = torch.stack([layer.view(*labels.shape, -1) for layer in router_logits])
            probabilities = scores.to(logits.dtype).softmax(-1)
            chosen = torch.zeros_like(probabilities)
            chosen.scatter_(-1, probabilities.topk(self._top_k).indices, 1)
            sums["chances"] = (probabilities * is_real[..., None]).sum(2).mean(0)
            sums["chosen"] = (chosen * is_real[..., None]).sum(2).mean(0)
        return sums

    def compute(self, sums: Mapping[str, Tensor]) -> Tensor:
        """Returns the weighted auxiliary loss of a batch, from the `sample_sums` of all of it."""
        tokens = sums["tokens"].sum().clamp(min=1)
        if "z" in sums:
            loss = self._z_weight * sums["z"].sum() / tokens
        else:
            loss = sums["loss"].new_zeros(())
        if "chosen" in sums:
            load = sums["chosen"].sum(0) / tokens
            mean_probability = sums["chances"].sum(0) / tokens
            loss = loss + self._balance_weight * len(load) * (load * mean_probability).sum()
        return loss

    @torch.no_grad()
    def check_against_library(self, output: Any, tokens: Tensor) -> None:
        """Raises if the model's own auxiliary loss differs from the one that is computed here.

        `output` comes from a pass with `labels=tokens`, so it includes the library's total loss.
        """
        labels = F.pad(tokens[:, 1:], (0, 1), value=IGNORED)
        sums = self.sample_sums(output, labels, torch.ones_like(tokens, dtype=torch.bool))
        ours = self.compute(sums)
        theirs = output.loss - sums["loss"].sum() / sums["count"].sum()
        if (ours - theirs).abs() > 0.02 * theirs.abs() + 1e-5 * output.loss.abs():
            raise oarlock.InputError(
                f"{self._model_type} has an auxiliary loss of its own kind, which Oarlock cannot "
                "take over a whole batch. To train without, add "
                "model.config.output_router_logits=false."
            )


def _first_entry(config: TransformersConfig, *names: str) -> Any:
    """Returns the value of the first of `names` that the config has, or None.

    Model families use different names for the same setting.
    """
    return next((getattr(config, name) for name in names if hasattr(config, name)), None)
