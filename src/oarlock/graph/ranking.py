"""Scores queries against all entities, for the full softmax and for the ranking metrics.

The embedding tables may be sharded over the ranks, so no table is ever gathered whole. Each is
looked up a block of rows at a time. A lookup is a collective, so every rank makes the same lookups,
even for a table that none of its own queries needs.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oarlock.graph.losses import logsumexp
from oarlock.graph.scoring import score_all
from oarlock.nn import Table

_ROWS_PER_BLOCK = 2048


class Queries(NamedTuple):
    """Queries, each of which asks for one end of an edge.

    Attributes:
        vectors: The query vectors, as `[queries, width]`.
        types: The index of the entity type that each query asks for.
        is_distance: Whether candidates are scored by distance, and not by a dot product.
    """

    vectors: Tensor
    types: Tensor
    is_distance: bool


def summarise_scores(tables: Sequence[Table], queries: Queries) -> tuple[Tensor, Tensor]:
    """Returns the log-sum-exp and the mean of each query's scores with all entities of its type."""
    normalisers = queries.vectors.new_zeros(len(queries.vectors))
    means = torch.zeros_like(normalisers)
    for type_number, table in enumerate(tables):
        (selected,) = (queries.types == type_number).nonzero(as_tuple=True)
        vectors = queries.vectors.index_select(0, selected)
        by_block = []
        sums = []
        for ids in _candidate_blocks(table, None, vectors.device):
            rows = table(ids)
            scores = score_all(vectors, rows, queries.is_distance)
            by_block.append(logsumexp(scores))
            if queries.is_distance:
                sums.append(scores.sum(-1))
            else:  # This spares the backward pass a second matrix of the size of the scores.
                sums.append((vectors * rows.sum(0)).sum(-1))
        normalisers = normalisers.index_copy(0, selected, torch.stack(by_block).logsumexp(0))
        means = means.index_copy(0, selected, torch.stack(sums).sum(0) / table.rows)
    return normalisers, means


@torch.no_grad()
def count_rivals_and_wins(
    tables: Sequence[Table],
    queries: Queries,
    answers: Tensor,
    true_pairs: Tensor,
    max_candidates: int | None,
) -> tuple[Tensor, Tensor]:
    """Returns how many rivals each query's answer has, and how many of them it outscores.

    A rival is a candidate that is not a true answer. A tie counts as half a win, so the rank of an
    answer is `1 + rivals - wins`.

    Args:
        answers: The vector of each query's answer, as `[queries, width]`.
        true_pairs: `[pairs, 2]`. Each pair is the index of a query, and the table row of a true
            answer to that query. The pairs must include the entities of `answers`.
        max_candidates: How many entities of each type to compare with, or None for all.
    """
    device = answers.device
    rivals, half_wins = torch.zeros(2, len(answers), dtype=torch.long, device=device)
    # Up to a constant for each query, q . x - |x|^2 / 2 is minus half the squared distance. So it
    # ranks the candidates x as the distance does.
    norm_weight = -0.5 if queries.is_distance else 0.0
    answer_norms = answers.norm(dim=-1)
    answer_scores = (queries.vectors * answers).sum(-1) + norm_weight * answer_norms.square()
    # A candidate with the same vector as the answer must tie with it. But the matrix product below
    # rounds differently from the sum above, so scores within `tolerance` count as equal.
    rounding = torch.finfo(answer_scores.dtype).eps * answers.shape[-1] ** 0.5
    query_norms = queries.vectors.norm(dim=-1)
    tolerance = rounding * answer_norms * (query_norms - norm_weight * answer_norms)

    for type_number, table in enumerate(tables):
        is_selected = queries.types == type_number
        (selected,) = is_selected.nonzero(as_tuple=True)
        # Sorted by entity, the true pairs of any block of rows are a slice.
        pairs = true_pairs[is_selected[true_pairs[:, 0]]]
        true_entities, order = pairs[:, 1].sort()
        true_queries = torch.searchsorted(selected, pairs[order, 0])
        vectors = queries.vectors[selected]
        tie_low = (answer_scores - tolerance)[selected]
        tie_high = (answer_scores + tolerance)[selected]
        for ids in _candidate_blocks(table, max_candidates, device):
            rows = table(ids)
            with torch.autocast(device.type, enabled=False):
                scores = torch.addmm(norm_weight * rows.square().sum(-1), vectors, rows.T)
            id_range = torch.stack([ids[0], ids[-1] + 1])
            start, stop = torch.searchsorted(true_entities, id_range).tolist()
            columns = torch.searchsorted(ids, true_entities[start:stop])
            is_candidate = ids[columns] == true_entities[start:stop]
            filtered_queries = true_queries[start:stop][is_candidate]
            # Every comparison with NaN is false, so a filtered entity adds no win. For the same
            # reason, a model that has diverged ranks last.
            scores[filtered_queries, columns[is_candidate]] = torch.nan
            rivals[selected] += len(ids) - filtered_queries.bincount(minlength=len(selected))
            beaten = (scores < tie_low[:, None]).sum(-1)
            beaten_or_tied = (scores <= tie_high[:, None]).sum(-1)
            half_wins[selected] += beaten + beaten_or_tied
    return rivals, half_wins.double() / 2  # fp32 could not hold large counts exactly.


def _candidate_blocks(
    table: Table, max_candidates: int | None, device: torch.device
) -> Iterator[Tensor]:
    """Yields the row numbers of a table's candidates, in increasing order and a block at a time.

    If the table has more rows than `max_candidates`, it is cut into that many equal ranges, and one
    row is drawn from each. The seed is fixed, so every rank and evaluation gets the same rows.
    """
    count = min(max_candidates or table.rows, table.rows)
    generator = torch.Generator().manual_seed(0)
    for start in range(0, count, _ROWS_PER_BLOCK):
        bounds = torch.arange(start, min(start + _ROWS_PER_BLOCK, count) + 1, device="cpu")
        if count == table.rows:
            yield bounds[:-1].to(device)
        else:
            bounds = bounds * table.rows // count
            draws = torch.randint(2**62, (len(bounds) - 1,), generator=generator, device="cpu")
            yield (bounds[:-1] + draws % bounds.diff()).to(device)
