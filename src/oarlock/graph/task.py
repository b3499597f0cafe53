"""Tells each end of an edge from negatives, and reports how it ranks."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

import oarlock
from oarlock.graph.losses import (
    End,
    NegativePool,
    exclusion_mask,
    from_batch,
    from_draws,
    logistic,
    softmax,
)
from oarlock.graph.model import ENDS, Negatives
from oarlock.graph.schema import Graph

_CHUNK = 128


class PredictLinks:
    """The task of telling true edges from negatives.

    `negatives` is the model's. Each `chunk` consecutive edges of the batch share theirs.
    """

    def __init__(
        self,
        *,
        negatives: Negatives = "both",
        loss: Literal["logistic", "softmax"] = "softmax",
        chunk: int | None = None,
        unseen: Literal["miss", "skip"] = "miss",
        graph: Graph | None = None,
    ) -> None:
        if negatives == "all" and (loss != "softmax" or chunk is not None):
            raise oarlock.InputError(
                "negatives=all is a softmax over all entities, with no chunk. For another loss or "
                "a chunk, set model.negatives to batch, uniform or both."
            )
        if chunk is not None and chunk < 1 + (negatives == "batch"):
            raise oarlock.InputError(f"A chunk of {chunk} leaves an edge no negative.")
        self._negatives = negatives
        self._unseen = unseen
        self._graph = graph
        self._loss = softmax if loss == "softmax" else logistic
        self.coupled = 1 if negatives == "all" else chunk or _CHUNK

    def __call__(self, output: Mapping[str, Any], batch: Mapping[str, Tensor]) -> dict[str, Any]:
        ends = [output[name] for name in ENDS]
        given = "normaliser" in ends[0], "drawn" in ends[0]
        if given != (self._negatives == "all", self._negatives in ("uniform", "both")):
            raise oarlock.InputError(f"task.negatives is {self._negatives}, unlike the model's.")
        losses = {"loss": self._losses(output)}
        if "penalty" in output:
            losses = {"loss": losses["loss"] + output["penalty"], "penalty": output["penalty"]}
        if "wins" not in ends[0]:
            means = {name: oarlock.Mean(each.sum(), len(each)) for name, each in losses.items()}
            return means | {"edges": oarlock.Sum(len(losses["loss"]), rate=True)}
        is_seen = ~_unseen(batch)
        means = {n: oarlock.Mean(each[is_seen].sum(), is_seen.sum()) for n, each in losses.items()}
        return means | self._metrics(ends, is_seen, "sampled_" * ("candidates" in batch))

    def _losses(self, output: Mapping[str, Any]) -> Tensor:
        """Each edge's, as the mean over its two ends."""
        ends = [output[name] for name in ENDS]
        if self._negatives == "all":
            lhs, rhs = (end["normaliser"] + end["bias"] - end["score"] for end in ends)
            return (lhs + rhs) / 2
        whole, rest = divmod(len(ends[0]["id"]), self.coupled)
        if not (whole and rest):
            return self._within_chunks(ends, output)
        # Only the last chunk of a validation set is short.
        spans = slice(-rest), slice(-rest, None)
        parts = ([{n: t[span] for n, t in end.items()} for end in ends] for span in spans)
        return torch.cat([self._within_chunks(part, output) for part in parts])

    def _within_chunks(self, ends: Sequence[End], output: Mapping[str, Any]) -> Tensor:
        shape = -1, min(self.coupled, len(ends[0]["id"]))
        ends = [{name: tensor.unflatten(0, shape) for name, tensor in e.items()} for e in ends]
        pools: list[list[NegativePool]] = [[], []]
        if self._negatives != "uniform":
            pools = [[pool] for pool in from_batch(ends[0], ends[1], output["is_distance"])]
        if self._negatives != "batch":
            for found, end in zip(pools, ends, strict=True):
                found.append(from_draws(end, output["is_distance"]))
        lhs, rhs = (
            self._loss(
                end, [(pool.scores, exclusion_mask(end, pool, output["sizes"])) for pool in found]
            )
            for end, found in zip(ends, pools, strict=True)
        )
        return (lhs + rhs).flatten() / 2

    def _metrics(self, ends: list[End], is_seen: Tensor, prefix: str) -> dict[str, Any]:
        rivals, wins = (torch.stack([end[key] for end in ends]) for key in ("rivals", "wins"))
        ranks = torch.stack([_ranks(end) for end in ends])
        each = {
            f"{prefix}mrr": 1 / ranks,
            **{f"{prefix}hits@{k}": ranks <= k for k in (1, 3, 10)},
            "auc": torch.where(rivals > 0, wins / rivals, 1),
        }
        count = 2 * (is_seen.sum() if self._unseen == "skip" else len(is_seen))
        means = {name: oarlock.Mean(found[:, is_seen].sum(), count) for name, found in each.items()}
        return means | {"unseen": oarlock.Sum((~is_seen).sum())}

    def predict(self, output: Mapping[str, Any], batch: Mapping[str, Tensor]) -> dict[str, Any]:
        """Each edge with its score and ranks, which are NaN if it names an unseen entity."""
        found = {"score": output["rhs"]["score"]}
        found |= {f"{name}_rank": _ranks(output[name]) for name in ENDS}
        found = {name: each.masked_fill(_unseen(batch), torch.nan) for name, each in found.items()}
        return (_named(self._graph, batch) if self._graph else {}) | found


def _named(graph: Graph, batch: Mapping[str, Tensor]) -> dict[str, Any]:
    """An unseen entity has no row, and so no id that is known here."""
    relations = [graph.relations[n] for n in batch["rel"].tolist()]
    ids = graph.ids()

    def names(end: str) -> Any:
        edges = zip(relations, batch[end].tolist(), _unseen(batch).tolist(), strict=True)
        return [None if unseen else ids[getattr(r, end)].at(row) for r, row, unseen in edges]

    lhs, rhs = (names(end) if ids else batch[end] for end in ENDS)
    return {"lhs": lhs, "rel": [relation.name for relation in relations], "rhs": rhs}


def _ranks(end: End) -> Tensor:
    return 1 + end["rivals"] - end["wins"]


def _unseen(batch: Mapping[str, Tensor]) -> Tensor:
    return batch.get("unseen", torch.zeros_like(batch["rel"], dtype=torch.bool))
