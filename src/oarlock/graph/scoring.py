"""The functions that score an edge from the vectors of its source, relation and target.

    translation    (s + r) . t
    transe         margin - norm(s + r - t)
    distmult       sum(s * r * t)
    complex        real(sum(s * r * conj(t)))

Each is computed in two steps. The relation and one end of the edge are first combined into a
*query* vector and a scalar *bias*. The score of any candidate for the other end is then the bias
plus the candidate's dot product with the query, or for `transe`, minus its distance from the query.
In that form, one matrix product scores many edges against many candidates.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

ScoringName = Literal["translation", "transe", "distmult", "complex"]


@dataclass(frozen=True)
class Scoring:
    """One of the scoring functions, with its options. Checkpoints store these fields by name.

    Attributes:
        name: Which function. For `complex`, the first half of a vector holds the real parts, and
            the second half the imaginary parts.
        reciprocal: Whether each relation has a second vector, for its inverse, with which sources
            are scored. Those vectors are the second half of the relations' matrix.
        margin: A constant that is added to the scores.
    """

    name: ScoringName
    reciprocal: bool = False
    margin: float = 0.0

    @property
    def is_distance(self) -> bool:
        """Whether candidates are scored by their distance from the query."""
        return self.name == "transe"

    @property
    def is_shifted_dot_product(self) -> bool:
        """Whether a score is `source . target`, plus a term that does not involve the source."""
        return self.name == "translation" and not self.reciprocal

    def relation_vectors(self, relations: Tensor, rel: Tensor) -> dict[str, Tensor]:
        """Returns each edge's relation vector for scoring sources (`lhs`) and targets (`rhs`).

        The two are the same unless `reciprocal` is set.
        """
        forward = relations.index_select(0, rel)
        backward = forward
        if self.reciprocal:
            backward = relations.index_select(0, rel + len(relations) // 2)
        return {"lhs": backward, "rhs": forward}

    def query(self, given: Tensor, relation: Tensor, end: str) -> tuple[Tensor, Tensor]:
        """Returns the query and the bias with which to score candidates for one end of each edge.

        Args:
            given: The vectors of the entities at the other end, as `[edges, width]`.
            relation: The edges' `relation_vectors` for `end`.
            end: The end to be scored, `lhs` or `rhs`.
        """
        must_invert = end == "lhs" and not self.reciprocal
        bias = given.new_full(given.shape[:1], self.margin)
        if self.name == "distmult":
            return given * relation, bias
        if self.name == "complex":
            # This is the product (a + bi)(c + di). The inverse of a relation is its conjugate.
            a, b = given.chunk(2, -1)
            c, d = relation.chunk(2, -1)
            if must_invert:
                d = -d
            return torch.cat([a * c - b * d, a * d + b * c], -1), bias
        if not must_invert:
            return given + relation, bias
        if self.is_distance:
            return given - relation, bias
        # In (s + r) . t = s . t + r . t, the query for s is t, and the rest is the bias.
        return given, (given * relation).sum(-1)

    def penalty(self, rows: Tensor, power: float) -> Tensor:
        """Returns, for each row, the sum of its elements' moduli raised to the `power`."""
        if self.name != "complex":
            return rows.abs().pow(power).sum(-1)
        real, imaginary = rows.chunk(2, -1)
        return (real.square() + imaginary.square()).pow(power / 2).sum(-1)


def score_paired(queries: Tensor, rows: Tensor, is_distance: bool) -> Tensor:
    """Returns the score of each query with the row at the same index, without the bias."""
    if is_distance:
        return -torch.linalg.vector_norm(queries - rows, dim=-1)
    return (queries * rows).sum(-1)


def sum_scores(queries: Tensor, rows: Tensor, pairs: Tensor, is_distance: bool) -> Tensor:
    """Returns, for each query, the sum of its scores with some of the rows, without the bias.

    Each of the `pairs` is the index of a query and that of a row. They are sorted by query.
    """
    owners, indices = pairs.T.contiguous()
    if is_distance:
        scores = score_paired(queries.index_select(0, owners), rows.index_select(0, indices), True)
        return scores.new_zeros(len(queries)).index_add(0, owners, scores)
    offsets = torch.searchsorted(owners, torch.arange(len(queries), device=owners.device))
    return score_paired(queries, F.embedding_bag(indices, rows, offsets, mode="sum"), False)


def score_all(queries: Tensor, rows: Tensor, is_distance: bool) -> Tensor:
    """Returns the score of every query with every row, as `[..., queries, rows]`, without the bias.

    Distances too are computed with one matrix product.
    """
    if not is_distance:
        return (queries @ rows.mT).to(queries.dtype)
    # The squared distance is a small difference of large terms, which 16 bits would lose.
    with torch.autocast(queries.device.type, enabled=False):
        # |q - x|^2 = |q|^2 + |x|^2 - 2 q . x
        squared = queries.square().sum(-1)[..., None] + rows.square().sum(-1)[..., None, :]
        squared = squared.sub(queries @ rows.mT, alpha=2)
        return -squared.clamp(min=1e-12).sqrt()
