"""The link-prediction task, which turns the output of `Embeddings` into a loss and metrics."""

from collections.abc import Mapping, Sequence
from typing import Literal, cast

import torch
from torch import Tensor

import oarlock
from oarlock.graph.losses import (
    End,
    NegativePool,
    exclusion_mask,
    full_softmax_loss,
    in_batch_negatives,
    logistic_loss,
    softmax_loss,
    uniform_negatives,
)
from oarlock.graph.model import Negatives
from oarlock.graph.outputs import EdgeOutput, QuestionOutput
from oarlock.graph.schema import Graph

Metrics = dict[str, oarlock.Mean | oarlock.Sum]
Column = Tensor | Sequence[str | None]

_DEFAULT_CHUNK = 128


class PredictLinks:
    """The task of telling true edges from negatives.

    Args:
        negatives: Where the negatives come from. It must be the same as the model's.
        loss: `softmax` is the cross-entropy of the true entity among the negatives, and `logistic`
            is a binary cross-entropy for the true entity and for each negative.
        label_smoothing: The share of each target that is spread evenly over the candidates, or
            under the logistic loss over the two labels. It applies only in training.
        chunk: How many consecutive edges of the batch share their negatives. The default is 128.
        unseen: What the ranking metrics make of a held-out edge with an entity that is in no
            training edge: `miss` counts it as a miss, and `skip` leaves it out.
        graph: If given, `predict` also returns each edge's entities and relation.

    Attributes:
        coupled: How many consecutive samples have losses that depend on each other, which is the
            size of a chunk. Oarlock always gives the task all the samples of a chunk together,
            however the batch was split over ranks.
    """

    def __init__(
        self,
        *,
        negatives: Negatives = "both",
        loss: Literal["logistic", "softmax"] = "softmax",
        label_smoothing: float = 0.0,
        chunk: int | None = None,
        unseen: Literal["miss", "skip"] = "miss",
        graph: Graph | None = None,
    ) -> None:
        if negatives == "all" and (loss != "softmax" or chunk is not None):
            raise oarlock.InputError(
                "negatives=all is a softmax over all entities, with no chunk. For another loss or "
                "a chunk, set model.negatives to batch, uniform or both."
            )
        min_chunk = 2 if negatives == "batch" else 1
        if chunk is not None and chunk < min_chunk:
            raise oarlock.InputError(f"A chunk of {chunk} leaves an edge no negative.")
        if not 0 <= label_smoothing < 1:
            raise oarlock.InputError(
                f"label_smoothing is {label_smoothing}. Give a share from 0 to below 1."
            )
        self._negatives = negatives
        self._label_smoothing = label_smoothing
        self._unseen = unseen
        self._graph = graph
        self._loss = softmax_loss if loss == "softmax" else logistic_loss
        self.coupled = 1 if negatives == "all" else (chunk or _DEFAULT_CHUNK)

    def __call__(self, output: EdgeOutput | QuestionOutput, batch: Mapping[str, Tensor]) -> Metrics:
        """Returns the mean loss of the edges, and in evaluation also the ranking metrics."""
        if "asked" in output:
            return self._question_metrics(cast(QuestionOutput, output))
        self._check_model_negatives(output["lhs"])
        is_training = "wins" not in output["lhs"]
        smoothing = self._label_smoothing if is_training else 0.0
        losses = _with_penalties(self._edge_losses(output, smoothing), output["penalties"])

        metrics: Metrics = {}
        if is_training:
            for name, values in losses.items():
                metrics[name] = oarlock.Mean(values.sum(), len(values))
            metrics["edges"] = oarlock.Sum(len(losses["loss"]), rate=True)
            return metrics
        is_seen = ~_has_unseen_entity(batch)
        for name, values in losses.items():
            metrics[name] = oarlock.Mean(values[is_seen].sum(), is_seen.sum())
        prefix = "sampled_" if "candidates" in batch else ""
        return metrics | self._ranking_metrics(output, is_seen, prefix)

    def predict(self, output: EdgeOutput, batch: Mapping[str, Tensor]) -> dict[str, Column]:
        """Returns the columns that `oarlock predict` writes: each edge, its score and its ranks.

        The score and the ranks are NaN for an edge with an entity that is in no training edge.
        """
        results = {
            "score": output["rhs"]["score"],
            "lhs_rank": _ranks(output["lhs"]),
            "rhs_rank": _ranks(output["rhs"]),
        }
        columns = _edge_columns(self._graph, batch) if self._graph else {}
        is_unseen = _has_unseen_entity(batch)
        for name, values in results.items():
            columns[name] = values.masked_fill(is_unseen, torch.nan)
        return columns

    def _question_metrics(self, output: QuestionOutput) -> Metrics:
        """Returns the mean loss of the questions, each weighted by its number of answers."""
        asked = output["asked"]
        self._check_model_negatives(asked)
        counts = asked["answer_count"]
        losses = _with_penalties(
            full_softmax_loss(asked, self._label_smoothing), output["penalties"]
        )
        metrics: Metrics = {
            name: oarlock.Mean((values * counts).sum(), counts.sum())
            for name, values in losses.items()
        }
        metrics["edges"] = oarlock.Sum(counts.sum() / 2, rate=True)  # An edge gives two answers.
        return metrics

    def _check_model_negatives(self, end: End) -> None:
        """Raises an `InputError` if the model's `negatives` setting does not fit the task's."""
        provided = ("normaliser" in end, "drawn" in end)
        needed = (self._negatives == "all", self._negatives in ("uniform", "both"))
        if provided != needed:
            raise oarlock.InputError(f"task.negatives is {self._negatives}, unlike the model's.")

    def _edge_losses(self, output: EdgeOutput, smoothing: float) -> Tensor:
        """Returns the loss of each edge, which is the mean over its two ends."""
        ends = [output["lhs"], output["rhs"]]
        if self._negatives == "all":
            lhs_loss, rhs_loss = (full_softmax_loss(end, smoothing) for end in ends)
            return (lhs_loss + rhs_loss) / 2
        whole_chunks, remainder = divmod(len(ends[0]["id"]), self.coupled)
        if not whole_chunks or not remainder:
            return self._chunk_losses(ends, output, smoothing)
        # The last chunk of a validation set may be short, and is then scored on its own.
        losses = []
        for span in (slice(-remainder), slice(-remainder, None)):
            sliced = [{key: tensor[span] for key, tensor in end.items()} for end in ends]
            losses.append(self._chunk_losses(sliced, output, smoothing))
        return torch.cat(losses)

    def _chunk_losses(self, ends: Sequence[End], output: EdgeOutput, smoothing: float) -> Tensor:
        """Returns the loss of each edge, for edges that form whole chunks or one short chunk."""
        shape = (-1, min(self.coupled, len(ends[0]["id"])))
        lhs, rhs = ({key: value.unflatten(0, shape) for key, value in end.items()} for end in ends)
        lhs_pools = []
        rhs_pools = []
        if self._negatives != "uniform":
            sources, targets = in_batch_negatives(lhs, rhs, output["is_distance"])
            lhs_pools.append(sources)
            rhs_pools.append(targets)
        if self._negatives != "batch":
            lhs_pools.append(uniform_negatives(lhs, output["is_distance"]))
            rhs_pools.append(uniform_negatives(rhs, output["is_distance"]))
        lhs_loss = self._end_loss(lhs, lhs_pools, output["sizes"], smoothing)
        rhs_loss = self._end_loss(rhs, rhs_pools, output["sizes"], smoothing)
        return (lhs_loss + rhs_loss).flatten() / 2

    def _end_loss(
        self, end: End, pools: list[NegativePool], sizes: Mapping[str, int], smoothing: float
    ) -> Tensor:
        masked = [(pool.scores, exclusion_mask(end, pool, sizes)) for pool in pools]
        return self._loss(end, masked, smoothing)

    def _ranking_metrics(self, output: EdgeOutput, is_seen: Tensor, prefix: str) -> Metrics:
        """Returns the mean reciprocal rank, the hits at 1, 3 and 10, and the AUC of both ends."""
        ends = [output["lhs"], output["rhs"]]
        rivals = torch.stack([end["rivals"] for end in ends])
        wins = torch.stack([end["wins"] for end in ends])
        ranks = torch.stack([_ranks(end) for end in ends])
        per_end = {
            f"{prefix}mrr": 1 / ranks,
            **{f"{prefix}hits@{k}": ranks <= k for k in (1, 3, 10)},
            "auc": torch.where(rivals > 0, wins / rivals, 1),
        }
        # An edge with an unseen entity adds nothing to a metric's numerator. With `unseen=miss` it
        # still counts in the denominator, and with `unseen=skip` it does not.
        edge_count = is_seen.sum() if self._unseen == "skip" else len(is_seen)
        count = 2 * edge_count
        metrics: Metrics = {
            name: oarlock.Mean(values[:, is_seen].sum(), count) for name, values in per_end.items()
        }
        metrics["unseen"] = oarlock.Sum((~is_seen).sum())
        return metrics


def _with_penalties(losses: Tensor, penalties: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns each sample's `loss`, which includes its penalties, and each penalty by itself."""
    return {"loss": sum(penalties.values(), losses), **penalties}


def _edge_columns(graph: Graph, batch: Mapping[str, Tensor]) -> dict[str, Column]:
    """Returns the columns `lhs`, `rel` and `rhs`, with the ids and names of the user's files.

    Both text ids are None for an edge with an unseen entity, which has no row and so no known id.
    """
    relations = [graph.relations[index] for index in batch["rel"].tolist()]
    ids = graph.ids()

    def entity_column(end: str) -> Column:
        if not ids:
            return batch[end]
        entity_types = [getattr(relation, end) for relation in relations]
        is_unseen = _has_unseen_entity(batch).tolist()
        edges = zip(entity_types, batch[end].tolist(), is_unseen, strict=True)
        return [None if unseen else ids[entity_type].at(row) for entity_type, row, unseen in edges]

    return {
        "lhs": entity_column("lhs"),
        "rel": [relation.name for relation in relations],
        "rhs": entity_column("rhs"),
    }


def _ranks(end: End) -> Tensor:
    """Returns the rank of each true entity among its rivals, where 1 is the best."""
    return 1 + end["rivals"] - end["wins"]


def _has_unseen_entity(batch: Mapping[str, Tensor]) -> Tensor:
    """Returns whether each edge has an entity that is in no training edge."""
    return batch.get("unseen", torch.zeros_like(batch["rel"], dtype=torch.bool))
