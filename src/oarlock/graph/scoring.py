"""The relation operators. Each turns one end of an edge into a query for the other end."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Name = Literal["translation", "transe", "distmult", "complex"]


@dataclass(frozen=True)
class Scoring:
    """An edge's score is its query's bias, plus a dot product or minus a distance.

    With `reciprocal`, the second half of the relations' vectors are those of their inverses.
    """

    name: Name
    reciprocal: bool = False
    margin: float = 0.0

    @property
    def is_distance(self) -> bool:
        return self.name == "transe"

    @property
    def only_shifts(self) -> bool:
        """Whether a score is `source . target`, plus a term that the source has no part in."""
        return self.name == "translation" and not self.reciprocal

    def vectors(self, relations: Tensor, rel: Tensor) -> dict[str, Tensor]:
        """For each end that is asked for, the edges' rows of `relations`."""
        forth = relations.index_select(0, rel)
        back = relations.index_select(0, rel + len(relations) // 2) if self.reciprocal else forth
        return {"lhs": back, "rhs": forth}

    def query(self, given: Tensor, vectors: Tensor, end: str) -> tuple[Tensor, Tensor]:
        """The query for `end`, from the other one, and its bias."""
        goes_back = end == "lhs" and not self.reciprocal
        bias = given.new_full(given.shape[:1], self.margin)
        if self.name == "distmult":
            return given * vectors, bias
        if self.name == "complex":
            (a, b) = given.chunk(2, -1)
            (c, d) = vectors.chunk(2, -1)
            d = -d if goes_back else d
            return torch.cat([a * c - b * d, a * d + b * c], -1), bias
        if not goes_back:
            return given + vectors, bias
        return (given - vectors, bias) if self.is_distance else (given, (given * vectors).sum(-1))

    def size(self, rows: Tensor, power: float) -> Tensor:
        """Each row's sum of moduli to the `power`."""
        if self.name != "complex":
            return rows.abs().pow(power).sum(-1)
        real, imaginary = rows.chunk(2, -1)
        return (real.square() + imaginary.square()).pow(power / 2).sum(-1)


def paired(queries: Tensor, rows: Tensor, is_distance: bool) -> Tensor:
    """Each query's score with its own row, without the bias."""
    if is_distance:
        return -torch.linalg.vector_norm(queries - rows, dim=-1)
    return (queries * rows).sum(-1)


def crossed(queries: Tensor, rows: Tensor, is_distance: bool) -> Tensor:
    """Each query's score with every row, by one matrix product and without the bias."""
    if not is_distance:
        return (queries @ rows.mT).to(queries.dtype)
    # A small difference of large terms, which 16 bits would lose.
    with torch.autocast(queries.device.type, enabled=False):
        squares = queries.square().sum(-1)[..., None] + rows.square().sum(-1)[..., None, :]
        return -squares.sub(queries @ rows.mT, alpha=2).clamp(min=1e-12).sqrt()
