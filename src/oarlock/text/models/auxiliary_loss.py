"""The losses that a `transformers` config adds to the cross-entropy, taken over a whole batch.

The library computes its routers' balance from one forward pass, so its value depends on how a batch
is cut. Here a pass gives sums for each sample, and the task makes the loss from those of all.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import oarlock
from oarlock.text.datasets.base import IGNORED


def _first(config: Any, *names: str) -> Any:
    return next((getattr(config, name) for name in names if hasattr(config, name)), None)


class AuxiliaryLoss:
    def __init__(self, config: Any) -> None:
        text = config.get_text_config()
        experts = getattr(text, "ffn_config", text)
        self._name = config.model_type
        self._top_k = _first(experts, "num_experts_per_tok", "moe_top_k", "moe_topk") or 1
        weight = _first(text, "router_aux_loss_coef", "aux_loss_coef")
        weight = getattr(experts, "moe_loss_weight", 0) if weight is None else weight
        self._balance = weight if getattr(text, "output_router_logits", False) else 0
        self._z = getattr(text, "z_loss_coefficient", None) or 0

    def __bool__(self) -> bool:
        return bool(self._balance or self._z)

    def sums(self, output: Any, labels: Tensor, is_real: Tensor) -> dict[str, Tensor]:
        """Returns a row for each sample. Padding is left out, as an attention mask would."""
        logits = output.logits.to(torch.promote_types(output.logits.dtype, torch.float32))
        losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        sums = {"loss": losses.view_as(labels).sum(1), "count": (labels != IGNORED).sum(1)}
        sums["tokens"] = is_real.sum(1)
        if self._z:
            sums["z"] = (logits.logsumexp(-1).square() * is_real).sum(1)
        routers = getattr(output, "router_logits", None)
        if self._balance and routers and getattr(output, "aux_loss", None) is not None:
            scores = torch.stack([layer.view(*labels.shape, -1) for layer in routers])
            chances = scores.to(logits.dtype).softmax(-1)
            chosen = torch.zeros_like(chances).scatter_(-1, chances.topk(self._top_k).indices, 1)
            sums["chances"] = (chances * is_real[..., None]).sum(2).mean(0)
            sums["chosen"] = (chosen * is_real[..., None]).sum(2).mean(0)
        return sums

    def extra_loss(self, sums: Mapping[str, Tensor]) -> Tensor:
        tokens = sums["tokens"].sum().clamp(min=1)
        loss = self._z * sums["z"].sum() / tokens if "z" in sums else sums["loss"].new_zeros(())
        if "chosen" in sums:
            chosen, chances = (sums[name].sum(0) / tokens for name in ("chosen", "chances"))
            loss = loss + self._balance * len(chosen) * (chosen * chances).sum()
        return loss

    @torch.no_grad()
    def confirm(self, output: Any, tokens: Tensor) -> None:
        """Compares with the loss that the library has made, with the tokens as their own labels."""
        labels = F.pad(tokens[:, 1:], (0, 1), value=IGNORED)
        sums = self.sums(output, labels, torch.ones_like(tokens, dtype=torch.bool))
        extra = self.extra_loss(sums)
        theirs = output.loss - sums["loss"].sum() / sums["count"].sum()
        if (extra - theirs).abs() > 0.02 * theirs.abs() + 1e-5 * output.loss.abs():
            raise oarlock.InputError(
                f"{self._name} has an auxiliary loss of its own kind, which Oarlock cannot take "
                "over a whole batch. To train without, add model.config.output_router_logits=false."
            )
