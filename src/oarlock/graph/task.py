"""Tells each end of an edge from negatives, and reports how it ranks."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import oarlock
from oarlock.graph.model import ENDS, Negatives
from oarlock.graph.scoring import crossed, paired

End = Mapping[str, Tensor]

_CHUNK = 128


class PredictLinks:
    """`negatives` is the model's. Each `chunk` consecutive edges of the batch share theirs."""

    def __init__(
        self,
        negatives: Negatives = "both",
        loss: Literal["logistic", "softmax"] = "softmax",
        chunk: int | None = None,
        unseen: Literal["miss", "skip"] = "miss",
    ) -> None:
        if negatives == "all" and (loss != "softmax" or chunk is not None):
            raise oarlock.InputError(
                "negatives=all is a softmax over all entities, with no chunk. For another loss or "
                "a chunk, set model.negatives to batch, uniform or both."
            )
        if chunk is not None and chunk < 1 + (negatives == "batch"):
            raise oarlock.InputError(f"A chunk of {chunk} leaves an edge no negative.")
        self._negatives, self._loss, self._unseen = negatives, loss, unseen
        self.coupled = 1 if negatives == "all" else chunk or _CHUNK

    def __call__(self, output: Mapping[str, Any], batch: Mapping[str, Tensor]) -> dict[str, Any]:
        ends = [output[name] for name in ENDS]
        given = "normaliser" in ends[0], "drawn" in ends[0]
        if given != (self._negatives == "all", self._negatives in ("uniform", "both")):
            raise oarlock.InputError(f"task.negatives is {self._negatives}, unlike the model's.")
        lhs, rhs = (self._losses(end, output["is_distance"]) for end in ends)
        losses = {"loss": (lhs + rhs) / 2}
        if "penalty" in output:
            losses = {"loss": losses["loss"] + output["penalty"], "penalty": output["penalty"]}
        if "wins" not in ends[0]:
            means = {name: oarlock.Mean(each.sum(), len(each)) for name, each in losses.items()}
            return means | {"edges": oarlock.Sum(len(lhs), rate=True)}
        is_seen = ~batch.get("unseen", torch.zeros_like(lhs, dtype=torch.bool))
        means = {n: oarlock.Mean(each[is_seen].sum(), is_seen.sum()) for n, each in losses.items()}
        return means | self._metrics(ends, is_seen, "sampled_" * ("candidates" in batch))

    def _losses(self, end: End, is_distance: bool) -> Tensor:
        positive = paired(end["query"], end["answer"], is_distance)
        if self._negatives == "all":
            return end["normaliser"] - positive
        # Only the last chunk of a validation set can be short.
        end, whole = {**end, "positive": positive}, len(positive) // self.coupled * self.coupled
        if whole in (0, len(positive)):
            return self._within_chunks(end, is_distance)
        parts = (
            {n: t[span] for n, t in end.items()} for span in (slice(whole), slice(whole, None))
        )
        return torch.cat([self._within_chunks(part, is_distance) for part in parts])

    def _within_chunks(self, end: End, is_distance: bool) -> Tensor:
        size = min(self.coupled, len(end["id"]))
        end = {name: tensor.unflatten(0, (-1, size)) for name, tensor in end.items()}
        pools = [(end["answer"], end["id"], end["type"])] * (self._negatives != "uniform")
        if "drawn" in end:
            types = end["type"].repeat_interleave(end["drawn"].shape[2], 1)
            pools.append((end["drawn"].flatten(1, 2), end["drawn_ids"].flatten(1), types))
        rows, ids, types = (
            torch.cat(p, 1) if len(p) > 1 else p[0] for p in zip(*pools, strict=True)
        )
        is_barred = (ids[:, None] == end["id"][..., None]) | (
            types[:, None] != end["type"][..., None]
        )
        scores = crossed(end["query"], rows, is_distance)
        if self._loss == "softmax":
            scores = scores.masked_fill(is_barred, torch.finfo(scores.dtype).min)
            return F.softplus(scores.logsumexp(-1) - end["positive"], threshold=40).flatten()
        scores = (scores + end["bias"][..., None]).masked_fill(is_barred, -torch.inf)
        counts = (~is_barred).sum(-1)
        negative = F.softplus(scores, threshold=40).sum(-1) / counts.clamp(min=1)
        return (
            (negative - F.logsigmoid(end["positive"] + end["bias"])) * (counts > 0) / 2
        ).flatten()

    def _metrics(self, ends: list[End], is_seen: Tensor, prefix: str) -> dict[str, Any]:
        rivals, wins = (torch.stack([end[key] for end in ends]) for key in ("rivals", "wins"))
        ranks = 1 + rivals - wins
        each = {
            f"{prefix}mrr": 1 / ranks,
            **{f"{prefix}hits@{k}": ranks <= k for k in (1, 3, 10)},
            "auc": torch.where(rivals > 0, wins / rivals, 1),
        }
        count = 2 * (is_seen.sum() if self._unseen == "skip" else len(is_seen))
        means = {name: oarlock.Mean(found[:, is_seen].sum(), count) for name, found in each.items()}
        return means | {"unseen": oarlock.Sum((~is_seen).sum())}

    def predict(self, output: Mapping[str, Any], batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Each edge's score and ranks, which are NaN if it names an unseen entity."""
        end = output["rhs"]
        found = {"score": paired(end["query"], end["answer"], output["is_distance"]) + end["bias"]}
        found |= {
            f"{name}_rank": 1 + output[name]["rivals"] - output[name]["wins"] for name in ENDS
        }
        is_unseen = batch.get("unseen", torch.zeros_like(end["id"], dtype=torch.bool))
        return {name: values.masked_fill(is_unseen, torch.nan) for name, values in found.items()}
