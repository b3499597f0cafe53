"""Scores queries against whole tables, a block of rows at a time, so that the tables stay sharded.

Every rank makes the same lookups, whichever queries it has.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oarlock.graph.losses import logsumexp
from oarlock.graph.scoring import crossed
from oarlock.nn import Table

_ROWS_PER_BLOCK = 2048


class Questions(NamedTuple):
    queries: Tensor
    types: Tensor
    """Of the answers."""
    is_distance: bool


def _blocks(table: Table, most: int | None, device: torch.device) -> Iterator[Tensor]:
    """Row numbers in order: all, or one from each of `most` equal stretches, always the same."""
    count = min(most or table.rows, table.rows)
    draws = torch.Generator().manual_seed(0)
    for start in range(0, count, _ROWS_PER_BLOCK):
        bounds = torch.arange(start, min(start + _ROWS_PER_BLOCK, count) + 1, device="cpu")
        if count == table.rows:
            yield bounds[:-1].to(device)
        else:
            bounds = bounds * table.rows // count
            shifts = torch.randint(2**62, (len(bounds) - 1,), generator=draws, device="cpu")
            yield (bounds[:-1] + shifts % bounds.diff()).to(device)


def normalisers(tables: Sequence[Table], asked: Questions) -> Tensor:
    """The log of the softmax's denominator over all entities of the answer's type."""
    found = asked.queries.new_zeros(len(asked.queries))
    for number, table in enumerate(tables):
        (mine,) = (asked.types == number).nonzero(as_tuple=True)
        queries = asked.queries.index_select(0, mine)
        parts = [
            logsumexp(crossed(queries, table(ids), asked.is_distance))
            for ids in _blocks(table, None, queries.device)
        ]
        found = found.index_copy(0, mine, torch.stack(parts).logsumexp(0))
    return found


@torch.no_grad()
def standings(
    tables: Sequence[Table], asked: Questions, answers: Tensor, true: Tensor, most: int | None
) -> tuple[Tensor, Tensor]:
    """How many rivals each answer has, and how many of them it beats. A tie is half a win.

    `true` has pairs of a question and an entity that is no rival, the answer among them.
    """
    device = answers.device
    rivals, halves = torch.zeros(2, len(answers), dtype=torch.long, device=device)
    # Less a constant for each query, this is half the squared distance, and ranks alike.
    offset = -0.5 if asked.is_distance else 0.0
    lengths = answers.norm(dim=-1)
    score = (asked.queries * answers).sum(-1) + offset * lengths.square()
    # Equal rows must tie, though a matrix product rounds in another way than that sum.
    rounding = torch.finfo(score.dtype).eps * answers.shape[-1] ** 0.5
    slack = rounding * lengths * (asked.queries.norm(dim=-1) - offset * lengths)
    for number, table in enumerate(tables):
        is_mine = asked.types == number
        (mine,) = is_mine.nonzero(as_tuple=True)
        pairs = true[is_mine[true[:, 0]]]
        entities, order = pairs[:, 1].sort()
        places = torch.searchsorted(mine, pairs[order, 0])
        queries = asked.queries[mine]
        low = (score - slack)[mine]
        high = (score + slack)[mine]
        for ids in _blocks(table, most, device):
            rows = table(ids)
            with torch.autocast(device.type, enabled=False):
                scores = torch.addmm(offset * rows.square().sum(-1), queries, rows.T)
            first, last = torch.searchsorted(entities, torch.stack([ids[0], ids[-1] + 1])).tolist()
            columns = torch.searchsorted(ids, entities[first:last])
            is_here = ids[columns] == entities[first:last]
            hidden = places[first:last][is_here]
            # Nothing beats NaN, and it beats nothing: a model that has diverged ranks last.
            scores[hidden, columns[is_here]] = torch.nan
            rivals[mine] += len(ids) - hidden.bincount(minlength=len(mine))
            halves[mine] += (scores < low[:, None]).sum(-1) + (scores <= high[:, None]).sum(-1)
    return rivals, halves.double() / 2  # fp32 cannot count so many.
