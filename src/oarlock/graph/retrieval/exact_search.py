"""Finds the best candidates for many queries by scoring them all."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from oarlock.graph.retrieval.saved_table import SavedTable
from oarlock.graph.scoring import score_all

_SCORES_AT_ONCE = 1 << 23


class Hits(NamedTuple):
    """The best candidates of each query, as two tensors `[queries, top]` with the best first.

    If a query has too few candidates, its last rows are -1 and their scores are minus infinity.
    """

    scores: Tensor
    rows: Tensor

    @classmethod
    def none(cls, queries: Tensor, top: int) -> "Hits":
        """Returns hits that have no candidate yet."""
        scores = queries.new_full((len(queries), top), -torch.inf)
        return cls(scores, torch.full_like(scores, -1, dtype=torch.long))


class Search(Protocol):
    """A way to find the rows of a table that score highest with queries."""

    def search(self, queries: Tensor, top: int, excluded: Tensor) -> Hits:
        """Returns each query's `top` best rows.

        Each of the `[pairs, 2]` in `excluded` is the index of a query, and a row that it must not
        return. They are sorted by query.
        """


class ExactSearch:
    """Reads the table once for each search, and never holds more than a block of it."""

    def __init__(self, table: SavedTable, is_distance: bool) -> None:
        self._table = table
        self._is_distance = is_distance

    def search(self, queries: Tensor, top: int, excluded: Tensor) -> Hits:
        """Returns each query's `top` best rows, apart from those that are `excluded` for it."""
        best = Hits.none(queries, top)
        for first_row, block in self._table.blocks():
            is_in_block = (excluded[:, 1] >= first_row) & (excluded[:, 1] < first_row + len(block))
            owners, rows = excluded[is_in_block].T.contiguous()
            count = max(1, _SCORES_AT_ONCE // len(block))
            for start in range(0, len(queries), count):
                span = slice(start, start + count)
                scores = score_all(queries[span], block.to(queries.dtype), self._is_distance)
                low, high = torch.searchsorted(owners, owners.new_tensor([start, start + count]))
                scores[owners[low:high] - start, rows[low:high] - first_row] = -torch.inf
                scores, columns = scores.topk(min(top, len(block)))
                best.scores[span], order = torch.cat([best.scores[span], scores], 1).topk(top)
                merged_rows = torch.cat([best.rows[span], columns + first_row], 1)
                best.rows[span] = merged_rows.gather(1, order)
        best.rows[best.scores.isneginf()] = -1
        return best
